//! One call of a prolog: the questions that `lifecycle` asks of it, and those that it may ask back.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    decide::summary::Summary,
    model::{
        config::Config,
        ids::ProcessId,
        index_set::IndexSet,
        job::{Anchor, Job, JobKey},
        outcome::Denial,
        view::View,
    },
    os::files::Trust,
    report::exports::Allocation,
};

/// What a scheduler's module may know of the node.
pub trait Node {
    fn config(&self) -> &Config;

    /// By when the scheduler must have answered, so that the driver has time too.
    fn query_deadline(&self) -> Instant;

    fn view(&self) -> View;
}

#[derive(Clone, Copy)]
pub struct ToFence {
    pub process: ProcessId,
    /// The scheduler will move the job from there to a cgroup of its own.
    pub is_moved_later: bool,
}

impl ToFence {
    pub fn new(process: ProcessId) -> Self {
        Self { process, is_moved_later: false }
    }
}

/// One more task of a job that runs already.
pub struct Task {
    pub anchor: Option<Anchor>,
    pub cores: IndexSet,
    pub without_grant: WithoutGrant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum WithoutGrant {
    /// It may be the job's first on this node.
    Ask,
    WantsNoGpu,
    /// The job began before the hooks were wired in, and goes on as it began.
    Unwired,
}

/// What the scheduler does with a job that is turned away, and is not refused.
#[derive(Clone, Copy, PartialEq)]
pub enum Retry {
    Later,
    /// The same, but after a node fault it sends no job of any kind until an admin says so.
    LaterUnlessFault,
    /// It starts the job again at once, and most likely here.
    AtOnce,
}

/// The defaults suit a scheduler that fences its own jobs, and acts on the exit code alone.
pub trait Call {
    fn key(&self) -> &JobKey;

    /// As far as that is known before the request is read.
    fn owner(&self) -> Option<String>;

    /// The process to fence, if there is one and the scheduler has not.
    fn to_fence(&self) -> Option<ToFence> {
        None
    }

    /// The scheduler's own fence around the job, if the prolog starts outside it.
    fn cgroup_to_enter(&self) -> Option<&Path> {
        None
    }

    fn job(&self, node: &mut dyn Node) -> Result<Job, Denial>;

    /// Hands the job its variables, where a prolog can.
    fn deliver(&self, _allocation: &Allocation) -> Result<(), Denial> {
        Ok(())
    }

    /// `None` for a job's first call on this node.
    fn as_task(&self, _node: &dyn Node) -> Option<Task> {
        None
    }

    fn retry(&self) -> Retry {
        Retry::Later
    }

    /// True if the job's tasks begin with a script of ours, as their owner. It learns the outcome
    /// from the disk, and asks its way into the fence.
    fn has_starter(&self) -> bool {
        false
    }

    /// The denial whose exit code has the right effect.
    fn for_scheduler(&self, denial: Denial) -> Denial {
        denial
    }
}

/// A call in the process that goes on to be the job's supervisor. There is no epilog: a watcher
/// waits for that process to end.
pub trait Wrapper {
    fn call(&self) -> &dyn Call;

    fn trust(&self) -> Trust;

    /// Returns only if it fails.
    fn become_supervisor(&self) -> anyhow::Error;

    /// How long the supervisor may be kept waiting, where the job's client would give up.
    fn patience(&self) -> Option<Duration>;

    /// The job's first process, once the supervisor has started it.
    fn job_pid(&self) -> Option<i32>;

    /// Called before the job starts. Once the supervisor has gone, the result says whether the job
    /// ended with it.
    fn listen_for_job_end(&self) -> Box<dyn FnOnce() -> bool>;

    /// Adds lines to the job's own output.
    fn tell_owner(&self, owner: &str, lines: &[String]) -> Result<()>;
}

/// The way to a job's owner, for an epilog whose own output does not reach them.
pub trait Outlet {
    /// Looks up the daemon while it is our ancestor. A detached child would search every process.
    fn find_daemon(&self) {}

    /// Adds it to the job's error output, as the user that the scheduler names. A grant that has
    /// been rebuilt may have root as its owner.
    fn tell_owner(&self, summary: &Summary, deadline: Instant) -> Result<()>;
}
