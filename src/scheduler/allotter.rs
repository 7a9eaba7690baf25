//! A scheduler that allots GPUs from a roster of its own, tells each task of them itself, and can't
//! count one out. We check what it chose, and a GPU that won't do costs the whole node.

use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;

use crate::{
    model::{
        config::Config,
        drain::Service,
        ids::{ProcessId, SchedulerIndex, Uuid},
        job::{Job, JobKey},
        roster::Roster,
    },
    os::{command::Clients, system::Environment},
};

pub struct Allotter {
    /// The daemon that runs this hook or node check. `None` if the scheduler did not start it.
    pub daemon: FindDaemon,
    /// `None` unless the scheduler is about to start a task with this environment.
    pub starting_task: fn(&Environment) -> Option<StartingTask>,
    /// The ids of the jobs that its listings call by a name, such as that of an array.
    pub ids_of: fn(&str, &Clients) -> Vec<String>,
    pub is_running: fn(&str, &Clients) -> Result<bool>,
}

pub type FindDaemon = fn(&Environment) -> Option<Result<Box<dyn Daemon>>>;

pub struct StartingTask {
    /// A job of several parts has an id for each, and its tasks don't say which is theirs.
    pub jobs: Vec<JobKey>,
    /// The GPUs of the task's step, and those of its job. Either may be missing or inherited.
    pub of_step: Vec<SchedulerIndex>,
    pub of_job: Vec<SchedulerIndex>,
    /// It is a batch script, whose output is a file for people to read.
    pub is_script: bool,
}

/// The scheduler's daemon on this node.
pub trait Daemon {
    fn node_name(&self) -> &str;

    fn process(&self) -> ProcessId;

    /// False inside a job's fence, where it would detect only that job's GPUs.
    fn can_be_asked(&self) -> bool;

    /// The roster that it would have if it started now.
    fn roster(&self, deadline: Instant) -> Result<Roster>;

    fn files_changed(&self) -> Option<Timestamp>;

    /// When it last read them, to the second. The error says what to do if that can't be told.
    fn files_read(&self, deadline: Instant) -> Result<Timestamp>;

    /// Whether it keeps each job from opening the GPUs that it has not allotted to that job.
    fn constrains_devices(&self, deadline: Instant) -> Result<bool>;

    /// Returns the GPUs of this node that it has allotted to jobs, whether or not their prolog has run.
    fn list_allocated_gpus(&self, deadline: Instant) -> Result<Vec<SchedulerIndex>>;

    fn query_run_state(&self, job: &JobKey, deadline: Instant) -> Result<RunState>;

    /// The name that means this one job to the scheduler's commands.
    fn name_of(&self, job: &str, deadline: Instant) -> Result<String>;

    /// `our_reason` is the last that we gave to [`Self::drain`], if we know of one.
    fn service(&self, our_reason: Option<&str>, deadline: Instant) -> Result<Service>;

    fn drain(&self, reason: &str, deadline: Instant) -> Result<()>;

    /// Changes the reason of a drain to one that is not ours, since the site's own epilog has
    /// failed.
    fn blame_site(&self, deadline: Instant) -> Result<()>;

    fn undrain(&self, deadline: Instant) -> Result<()>;
}

/// One call of its prolog.
pub trait Launch {
    fn key(&self) -> &JobKey;

    fn owner(&self) -> &str;

    /// True if the scheduler has allotted GPUs of any vendor, or if the site's prolog requests some.
    fn has_gpus(&self) -> bool;

    fn daemon(&self) -> Result<&dyn Daemon>;

    fn allotment(
        &self,
        roster: &Roster,
        config: &Config,
        list_other_jobs_gpus: &dyn Fn() -> Vec<SchedulerIndex>,
        deadline: Instant,
    ) -> Allotment;

    /// How long the scheduler has been waiting for this prolog, and the site's own before it.
    fn waited(&self) -> Duration;

    /// How long it waits in all before it fails the job. Zero if that may be only seconds.
    fn time_limit(&self, deadline: Instant) -> Result<Duration>;

    /// A job may have been running on other nodes for hours before its first step here.
    fn has_job_started(&self, deadline: Instant) -> Result<bool>;

    fn requeue(&self, deadline: Instant) -> Result<Requeue>;

    /// Reaches the terminal of a job that has one.
    fn notify(&self, message: &str, deadline: Instant) -> Result<()>;
}

/// What the scheduler has given a job on this node.
pub struct Allotment {
    /// With no GPUs yet.
    pub job: Job,
    pub numbers: Vec<SchedulerIndex>,
    /// Those of them that it names by UUID too.
    pub uuids: Vec<Uuid>,
    pub sets_variable: bool,
    /// Why there may be more.
    pub doubt: Option<String>,
    /// What the job asked for in vain.
    pub warnings: Vec<String>,
}

/// The state of one run of a job.
#[derive(Clone, Copy, PartialEq)]
pub enum RunState {
    Running,
    Suspended,
    Ended,
}

pub enum Requeue {
    Done,
    /// The job is interactive, or has forbidden it.
    Impossible,
}
