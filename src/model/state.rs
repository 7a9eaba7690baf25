//! What is true of this boot: who holds which GPU, and what must be put back.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    grant::{Grant, Phase},
    ids::{GpuId, Minor, ProcessId, Uuid},
    job::JobKey,
    reading::Mode,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub boot: String,
    pub grants: Vec<Grant>,
    /// Each GPU whose compute mode we have changed and not yet restored.
    pub baselines: BTreeMap<Uuid, Baseline>,
    /// Those of them that are kept in prohibited mode, so that the scheduler counts them out.
    #[serde(default)]
    pub barred: Vec<Uuid>,
    pub stall: Option<Stall>,
    /// The file was missing, and the node has not been searched for running jobs since.
    #[serde(default)]
    pub may_lack_grants: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    pub gpu: GpuId,
    pub mode: Mode,
}

/// The driver hung as it started. Later hooks don't queue up behind it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stall {
    pub child: Option<ProcessId>,
    pub at: Timestamp,
    /// The cards that the child had been kept from.
    pub avoided: Vec<Minor>,
    /// It hung even when it was kept from every card.
    #[serde(default)]
    pub is_general: bool,
    /// The cards that have been found to hang it.
    #[serde(default)]
    pub culprits: Vec<Minor>,
}

impl State {
    pub fn grant_of(&self, key: &JobKey) -> Option<&Grant> {
        self.grants.iter().rfind(|grant| key.means(&grant.key))
    }

    pub fn with_nonce(&mut self, nonce: &str) -> Option<&mut Grant> {
        self.grants.iter_mut().find(|grant| grant.nonce == nonce)
    }

    pub fn remove(&mut self, nonce: &str) {
        self.grants.retain(|grant| grant.nonce != nonce);
    }

    /// A claim that its job has been started on stays.
    pub fn withdraw_claim(&mut self, nonce: &str) {
        self.grants.retain(|grant| grant.nonce != nonce || grant.phase == Phase::Active);
    }

    /// The mode that a barred GPU gets back once it is wanted.
    pub fn mode_before_bar(&self, gpu: &GpuId) -> Option<Mode> {
        if !self.barred.contains(&gpu.uuid) {
            return None;
        }
        Some(self.baselines.get(&gpu.uuid)?.mode)
    }

    pub fn is_held(&self, gpu: &GpuId) -> bool {
        self.holders(gpu).next().is_some()
    }

    pub fn holders<'a>(&'a self, gpu: &GpuId) -> impl Iterator<Item = &'a Grant> {
        self.grants.iter().filter(move |grant| grant.holds(gpu))
    }
}

/// How a job has fared on this node of late.
#[derive(Default)]
pub struct Tries {
    pub earlier: u32,
    /// It has kept coming back for ten minutes.
    pub are_too_many: bool,
}

/// The jobs that this node has been turning away.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bounces(Vec<Bounce>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Bounce {
    job: JobKey,
    first: Timestamp,
    last: Timestamp,
    times: u32,
}

impl Bounces {
    const TOO_LONG_SECONDS: i64 = 600;
    const TOO_MANY_TIMES: u32 = 5;
    const MAX_JOBS: usize = 1024;

    /// Whether some job has come back several times of late.
    pub fn has_regular(&self, now: Timestamp) -> bool {
        let is_recent =
            |then: Timestamp| now.as_second() - then.as_second() < Self::TOO_LONG_SECONDS;
        self.0.iter().any(|bounce| bounce.times >= Self::TOO_MANY_TIMES && is_recent(bounce.last))
    }

    /// Notes one more time that the job is turned away.
    pub fn note(&mut self, job: &JobKey, now: Timestamp) -> Tries {
        let age = |then: Timestamp| now.as_second() - then.as_second();
        self.0.retain(|bounce| age(bounce.last) < Self::TOO_LONG_SECONDS);
        let known = self.0.iter().position(|bounce| bounce.job.same_job(job));
        let (first, times) = match known.map(|at| self.0.remove(at)) {
            Some(bounce) => (bounce.first, bounce.times + 1),
            None => (now, 1),
        };
        let are_too_many = age(first) >= Self::TOO_LONG_SECONDS && times >= Self::TOO_MANY_TIMES;
        if !are_too_many && self.0.len() < Self::MAX_JOBS {
            self.0.push(Bounce { job: job.clone(), first, last: now, times });
        }
        Tries { earlier: times - 1, are_too_many }
    }
}
