//! A job as a scheduler presents it, in terms that are the same for all of them.

use std::{fmt, path::PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use super::{
    ids::{Minor, ProcessId, SchedulerIndex, Uuid},
    index_set::IndexSet,
    inventory::Gpu,
    request::Request,
    text::quoted,
};

pub const MAX_JOB_ID_LENGTH: usize = 256;
/// The variables in which a site's own prologue commonly names a job's GPUs.
pub const DEVICE_VARIABLES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "SGE_GPU"];

/// The name under which a job is stored. All else is in the scheduler's own module. Where a
/// process has the variables of two schedulers, the later one here is believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, VariantArray)]
#[serde(rename_all = "snake_case")]
pub enum Scheduler {
    Hand,
    Sge,
    Torque,
    Pbs,
    Slurm,
    /// gpu-hooks itself, holding a GPU for a moment to work on it.
    Upkeep,
}

/// How a user asks a scheduler for something, as the fix in a note.
#[derive(Clone, Copy)]
pub struct Hints {
    pub gpu: &'static str,
    pub shared_mode: &'static str,
    pub peer_access: &'static str,
    /// `None` if the user has to bind the job's cores themselves.
    pub near_cores: Option<&'static str>,
    /// The command that starts a shell with a GPU.
    pub interactive: Option<&'static str>,
}

impl Hints {
    /// For where the scheduler is not known.
    pub const GENERAL: Self = Self {
        gpu: "ask with: gpu-prolog --job ID --gpus 1",
        shared_mode: "ask with: gpu-prolog --mode shared",
        peer_access: "ask for the site's peer-to-peer resource, or for the whole node",
        near_cores: None,
        interactive: None,
    };
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobKey {
    pub scheduler: Scheduler,
    /// With the array task, as the scheduler writes it: `4711`, `4711.3`, `19[1].head`.
    pub id: String,
    /// Tells the runs of a requeued job apart. `None` stands for whichever run is here.
    pub run: Option<String>,
}

impl JobKey {
    /// Ids end up in shells, files and logs, so they keep to characters that are safe in all three.
    pub fn new(scheduler: Scheduler, id: &str, run: Option<String>) -> Result<Self> {
        let id = id.trim();
        let plain = id.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-+:@[]".contains(&b));
        let starts_well = id.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_');
        ensure!(
            plain && starts_well && id.len() <= MAX_JOB_ID_LENGTH,
            "{} is not a job id: use up to {MAX_JOB_ID_LENGTH} letters, digits and ._-+:@[], \
             starting with a letter or digit",
            quoted(id)
        );
        Ok(Self { scheduler, id: id.to_owned(), run })
    }

    pub fn is_by_hand(&self) -> bool {
        self.scheduler == Scheduler::Hand
    }

    pub fn is_upkeep(&self) -> bool {
        self.scheduler == Scheduler::Upkeep
    }

    pub fn same_job(&self, other: &Self) -> bool {
        self.scheduler == other.scheduler && self.id == other.id
    }

    /// Whether `held` is this job, and this run if one is named.
    pub fn means(&self, held: &Self) -> bool {
        self.same_job(held) && (self.run.is_none() || self.run == held.run)
    }
}

/// Whether `name`, which may lack the server or the array task, means the job `id`.
pub fn is_called(id: &str, name: &str) -> bool {
    id.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

impl fmt::Display for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", if self.is_upkeep() { "gpu-hooks" } else { "job" }, self.id)
    }
}

/// The job that a process is in, as far as this process can tell.
#[derive(Clone, Debug, PartialEq)]
pub enum FoundJob {
    Named(JobKey),
    /// It runs under that scheduler, and nothing that may be read gives its id.
    Unnamed(Scheduler),
}

impl FoundJob {
    pub fn key(&self) -> Option<&JobKey> {
        match self {
            Self::Named(key) => Some(key),
            Self::Unnamed(_) => None,
        }
    }

    pub fn scheduler(&self) -> Scheduler {
        match self {
            Self::Named(key) => key.scheduler,
            Self::Unnamed(scheduler) => *scheduler,
        }
    }

    /// For showing only.
    pub fn label(&self) -> &str {
        self.key().map_or("unknown", |key| &key.id)
    }

    pub fn same_job(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Named(one), Self::Named(other)) => one.same_job(other),
            _ => self == other,
        }
    }
}

impl fmt::Display for FoundJob {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "job {}", self.label())
    }
}

/// A process that outlives the job's own, and the marks by which those are known.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Anchor {
    pub process: ProcessId,
    /// The anchor leads a session, and the job runs in it.
    pub leads_session: bool,
    /// The additional group that the scheduler gives the job's processes.
    pub group: Option<u32>,
    pub fence: Option<Cgroup>,
    /// Something may move the job out of its fence, so no index may rely on that.
    #[serde(default)]
    pub fence_is_loose: bool,
}

impl Anchor {
    pub fn new(process: ProcessId) -> Self {
        Self { process, leads_session: false, group: None, fence: None, fence_is_loose: false }
    }

    pub fn firm_fence(&self) -> Option<&Cgroup> {
        if self.fence_is_loose { None } else { self.fence.as_ref() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    /// As `/proc/PID/cgroup` shows it.
    pub name: String,
    pub directory: PathBuf,
}

/// The scheduler's own file or directory for the job, for where no process spans its life.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    pub path: PathBuf,
    /// How long after the grant the scheduler may take to create it.
    pub grace_seconds: i64,
}

/// A device as a scheduler names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DeviceName {
    Minor(Minor),
    /// A MIG instance of the card with that minor.
    Instance {
        card: Minor,
        gpu_instance: u32,
        compute_instance: u32,
    },
    /// Counts cards in PCI order.
    Index(SchedulerIndex),
    Uuid(Uuid),
}

impl DeviceName {
    /// A UUID is accepted wherever a number is.
    pub fn parse(text: &str, number: fn(u32) -> Self) -> Result<Self, String> {
        if let Ok(value) = text.trim().parse() {
            return Ok(number(value));
        }
        text.parse().map(Self::Uuid).map_err(|_| {
            format!("the scheduler's GPU {} is neither a number nor a UUID", quoted(text))
        })
    }

    pub fn means(&self, gpu: &Gpu) -> bool {
        match self {
            Self::Uuid(uuid) => uuid.same_as(&gpu.id.uuid),
            Self::Instance { card, gpu_instance, compute_instance } => {
                let ids = gpu.instance.and_then(|it| it.gpu_instance.zip(it.compute_instance));
                gpu.card.minor == Some(*card) && ids == Some((*gpu_instance, *compute_instance))
            }
            // A number says which card, and nothing of which instance.
            _ if gpu.instance.is_some() => false,
            Self::Minor(minor) => gpu.card.minor == Some(*minor),
            Self::Index(index) => gpu.index.0 == index.0,
        }
    }

    pub fn index(number: u32) -> Self {
        Self::Index(SchedulerIndex(number))
    }

    pub fn minor(number: u32) -> Self {
        Self::Minor(Minor(number))
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Minor(minor) => write!(f, "/dev/nvidia{minor}"),
            Self::Instance { card, gpu_instance, compute_instance } => {
                write!(f, "instance {gpu_instance}/{compute_instance} of /dev/nvidia{card}")
            }
            Self::Index(index) => write!(f, "GPU {index}"),
            Self::Uuid(uuid) => uuid.fmt(f),
        }
    }
}

/// Who picks the GPUs.
#[derive(Clone, Debug, PartialEq)]
pub enum Choice {
    Ours,
    /// The scheduler has, and names them.
    Named(Vec<DeviceName>),
    /// The scheduler has, and the hook runs in a cgroup that shows only those.
    Visible,
}

impl Shortfall {
    /// Whether a job is turned away if its GPUs are not of the kind or in the mode that it asked for.
    pub fn insists_on_request(self) -> bool {
        matches!(self, Self::TurnAway | Self::WarnOfOccupants)
    }
}

/// What becomes of a job whose GPUs work, but are not empty or not as it asked.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortfall {
    TurnAway,
    /// The scheduler can't be kept off one card, so the job starts beside an occupant that leaves
    /// it room.
    WarnOfOccupants,
    /// The scheduler would only give it the same GPUs again, so it starts. `has_server` says that
    /// the site's MPS server belongs on them.
    Warn {
        has_server: bool,
    },
}

#[derive(Clone, Debug)]
pub struct Job {
    pub key: JobKey,
    /// Another id, by which the scheduler may name the job's cgroup.
    pub alias: Option<String>,
    pub owner: String,
    pub request: Request,
    pub choice: Choice,
    /// The scheduler does not know of the GPUs that we choose for its other jobs, and does not hold
    /// this one to its choice.
    pub may_get_others: bool,
    /// Turned away, it would be lost. The last good configuration then has to do for it.
    pub cannot_wait: bool,
    /// It is already running on another node, so its owner's processes on its GPUs are its own.
    pub has_started: bool,
    pub shortfall: Shortfall,
    /// The scheduler sets compute modes itself, so we verify them and restore nothing.
    pub scheduler_sets_mode: bool,
    pub anchor: Option<Anchor>,
    pub marker: Option<Marker>,
    /// The cores that the job may run on. Empty if unknown.
    pub cores: IndexSet,
    /// The nodes that the job has, where the scheduler says.
    pub hosts: Vec<String>,
}

impl Job {
    pub fn new(key: JobKey, owner: String, request: Request) -> Self {
        Self {
            key,
            owner,
            request,
            alias: None,
            choice: Choice::Ours,
            may_get_others: false,
            cannot_wait: false,
            has_started: false,
            shortfall: Shortfall::TurnAway,
            scheduler_sets_mode: false,
            anchor: None,
            marker: None,
            cores: IndexSet::default(),
            hosts: Vec::new(),
        }
    }
}
