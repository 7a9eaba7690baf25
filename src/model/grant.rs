//! One job's hold on its GPUs.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    ids::{GpuId, ProcessId, Uuid},
    job::{Anchor, Cgroup, Choice, Job, JobKey, Marker},
    meter::Meter,
    request::Request,
};

/// The id of our own hold on a GPU for the CUDA proof.
pub const PROOF: &str = "test";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub key: JobKey,
    /// Another id, by which the scheduler may name the job's cgroup.
    pub alias: Option<String>,
    /// What the site's prologue passed as `--job`, if that is not the job's id.
    pub name: Option<String>,
    /// The last `--pid` of a manual grant that was made without one, and so has no anchor.
    pub last_requester: Option<ProcessId>,
    /// Changes whenever the grant changes hands. Every write compares it.
    pub nonce: String,
    pub phase: Phase,
    pub owner: String,
    pub since: Timestamp,
    pub request: Request,
    pub gpus: Vec<GpuId>,
    /// The scheduler chose the GPUs.
    pub adopted: bool,
    /// With neither anchors nor a marker, the grant lasts until it is released.
    pub anchors: Vec<Anchor>,
    pub marker: Option<Marker>,
    /// The scheduler has dropped the job, whose processes run on.
    #[serde(default)]
    pub is_forgotten: bool,
    pub hosts: Vec<String>,
    /// Where the kernel log stood at the start.
    pub log_sequence: Option<u64>,
    pub meters: BTreeMap<Uuid, Meter>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// This process is checking the GPUs. The job has not been told of them.
    Claiming(ProcessId),
    Active,
    /// The job is over, and this process is cleaning up.
    Cleaning(ProcessId),
}

impl Phase {
    pub fn actor(self) -> Option<ProcessId> {
        match self {
            Self::Claiming(actor) | Self::Cleaning(actor) => Some(actor),
            Self::Active => None,
        }
    }

    pub fn is_cleaning(self) -> bool {
        matches!(self, Self::Cleaning(_))
    }
}

impl Grant {
    /// A grant of nothing yet.
    pub fn new(job: &Job, nonce: String, phase: Phase, since: Timestamp) -> Self {
        Self {
            key: job.key.clone(),
            alias: job.alias.clone(),
            name: None,
            last_requester: None,
            nonce,
            phase,
            owner: job.owner.clone(),
            since,
            request: job.request.clone(),
            gpus: Vec::new(),
            adopted: job.choice != Choice::Ours,
            anchors: job.anchor.iter().cloned().collect(),
            marker: job.marker.clone(),
            is_forgotten: false,
            hosts: job.hosts.clone(),
            log_sequence: None,
            meters: BTreeMap::new(),
        }
    }

    pub fn is_of(&self, job: &JobKey) -> bool {
        job.same_job(&self.key)
            || (job.scheduler == self.key.scheduler && Some(&job.id) == self.alias.as_ref())
    }

    pub fn has_id_or_name(&self, id_or_name: &str) -> bool {
        self.key.id == id_or_name || self.name.as_deref() == Some(id_or_name)
    }

    /// On its meters' clock.
    pub fn age_at(&self, time: Timestamp) -> u64 {
        (time.as_millisecond() - self.since.as_millisecond()).max(0) as u64
    }

    /// One entry of `hosts` may be a list, such as `node[1-4]`.
    pub fn has_other_hosts(&self) -> bool {
        self.hosts.len() > 1 || self.hosts.iter().any(|host| host.contains([',', '[']))
    }

    pub fn holds(&self, gpu: &GpuId) -> bool {
        self.gpus.iter().any(|held| held.overlaps(gpu))
    }

    /// A job may take its GPU at any moment, and then ends its anchor.
    pub fn yields(&self) -> bool {
        self.key.is_upkeep() && self.key.id == PROOF
    }

    pub fn lasts_until_released(&self) -> bool {
        self.anchors.is_empty() && self.marker.is_none()
    }

    pub fn fences(&self) -> impl Iterator<Item = &Cgroup> {
        self.anchors.iter().filter_map(|anchor| anchor.fence.as_ref())
    }

    /// An anchor that has been fenced again is listed once for each fence.
    pub fn is_fenced(&self) -> bool {
        let has_firm_fence = |anchor: &Anchor| {
            let mut entries = self.anchors.iter().filter(|other| other.process == anchor.process);
            entries.any(|entry| entry.firm_fence().is_some())
        };
        !self.anchors.is_empty() && self.anchors.iter().all(has_firm_fence)
    }

    /// In place of an entry for the same process that has this fence or none.
    pub fn add_anchor(&mut self, new: Anchor) {
        let is_same = |old: &&mut Anchor| {
            old.process == new.process
                && (old.fence.is_none() || new.fence.is_none() || old.fence == new.fence)
        };
        match self.anchors.iter_mut().find(is_same) {
            Some(old) if new.fence.is_some() => *old = new,
            Some(_) => {}
            None => self.anchors.push(new),
        }
    }
}
