//! What a scheduler's module has to supply. No field has a default, so none can be forgotten.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{
    allotter::{Allotter, Launch},
    call::{Call, Node, Outlet, Wrapper},
    distinct,
};
use crate::{
    model::{
        config::Config,
        grant::Grant,
        ids::GpuId,
        inventory::Inventory,
        job::{DeviceName, Hints, JobKey, Scheduler},
        outcome::{Denial, Outcome},
        request::Request,
        survey::BlindSpot,
        view::View,
    },
    os::{
        files::{self, Trust},
        process::Process,
        system::Environment,
    },
};

pub struct Adapter {
    /// Its name in messages.
    pub title: &'static str,
    pub hints: Hints,
    /// The ways in which it runs `gpu-prolog`.
    pub prologs: &'static [Prolog],
    pub epilog: Option<Epilog>,
    /// A job's id as the scheduler's own listings show it.
    pub short_id: fn(&str) -> &str,
    /// The name of the process that its jobs run under.
    pub supervisor: Option<&'static str>,
    /// For a scheduler whose supervisor shows which job it runs.
    pub job_of_supervisor: Option<fn(&Process) -> Option<String>>,
    /// For one whose supervisor also shows the variables that the job started with.
    pub environment_of_supervisor: Option<fn(&Process) -> Option<Environment>>,
    /// `None` if it gives jobs no cgroup.
    pub job_in_cgroup: Option<JobInCgroup>,
    /// `None` if its jobs have no variables of its own.
    pub inside: Option<InsideJob>,
    /// For a scheduler whose prolog is [`PrologKind::Launch`].
    pub allotter: Option<Allotter>,
}

/// The job's id, if the parts of a cgroup's name begin as one of this scheduler's does.
pub type JobInCgroup = for<'a> fn(&[&'a str]) -> Option<&'a str>;

/// A subcommand of `gpu-prolog` or `gpu-epilog`.
pub struct Subcommand {
    pub name: &'static str,
    pub about: &'static str,
    pub operands: Operands,
}

pub enum Operands {
    None,
    /// All that follows the subcommand is the scheduler's data, whatever it looks like.
    Data,
    Optional {
        name: &'static str,
        help: &'static str,
    },
}

/// How the scheduler ran a hook.
pub struct Invocation {
    pub operands: Vec<String>,
    pub environment: Environment,
    pub directory: PathBuf,
    /// The job's resource limits that could not be raised.
    pub limits_too_low: Option<String>,
    /// From `--gpus` and its options, in place of what the job requested. It does not override the
    /// GPUs that a scheduler has chosen.
    pub request: Option<Result<Request, String>>,
}

pub struct Prolog {
    pub subcommand: Subcommand,
    /// Needed before anything can fail, so it gets only the operands and the environment.
    pub exit_codes: fn(&[String], &Environment) -> ExitCodes,
    pub kind: PrologKind,
    /// Tells the scheduler of a denial with that exit code, through a channel other than the code.
    pub report_denial: fn(&Denial, u8) -> Result<()>,
}

pub enum PrologKind {
    /// The scheduler waits for the prolog to exit, and then starts the job.
    Script { trust: fn(&Invocation) -> Result<Trust, Denial>, read_call: ReadCall },
    /// The same, but the scheduler is an [`Allotter`].
    Launch { read_call: fn(&Invocation) -> Result<Box<dyn Launch>> },
    /// The prolog runs in place of the job's supervisor, and then becomes it.
    Wrapper { read_call: fn(&[String]) -> Result<Box<dyn Wrapper>> },
}

pub type ReadCall = fn(&Invocation, &dyn Node) -> Result<Box<dyn Call>, Denial>;

/// For a scheduler that has no admin user of its own.
pub fn trust_only_root(_: &Invocation) -> Result<Trust, Denial> {
    Ok(Trust::default())
}

pub struct Epilog {
    pub subcommand: Subcommand,
    /// The job, and whose files may be believed.
    pub read_call: fn(&Invocation) -> Result<(JobKey, Trust)>,
    /// Whether the call says that the job ended by KILL.
    pub was_killed: fn(&Invocation) -> bool,
    /// For a scheduler that may run the epilog of a job that still runs.
    pub job_still_runs: Option<fn(&Grant) -> bool>,
    /// `None` where the call's standard error is the job's, or where it has no way to the job.
    pub outlet: fn(&Invocation) -> Option<Box<dyn Outlet>>,
}

/// What a scheduler takes a prolog's exit code to mean. 0 starts the job.
#[derive(Clone, Copy)]
pub struct ExitCodes {
    pub busy: Exit,
    pub refused: Exit,
    pub fault: Exit,
}

#[derive(Clone, Copy)]
pub struct Exit {
    pub code: u8,
    /// What the scheduler then does, as a sentence for the job's owner.
    pub consequence: Option<&'static str>,
}

impl Exit {
    pub const fn new(code: u8) -> Self {
        Self { code, consequence: None }
    }

    pub const fn meaning(code: u8, consequence: &'static str) -> Self {
        Self { code, consequence: Some(consequence) }
    }
}

impl ExitCodes {
    pub fn of(&self, outcome: Outcome) -> Exit {
        match outcome {
            Outcome::Busy => self.busy,
            Outcome::Refused => self.refused,
            Outcome::Fault => self.fault,
        }
    }
}

/// What a job's own processes can tell of it. Its owner can write most of this, so it serves for
/// advice and for their own variables, and root never acts on it.
pub struct InsideJob {
    pub job_in_environment: fn(&Environment) -> Option<String>,
    /// The GPUs that the job's variables name.
    pub devices: fn(&Surroundings) -> Vec<DeviceName>,
    /// Why a job that no hook has served may have GPUs although they name none.
    pub blind_spot: fn(&Environment) -> Option<BlindSpot>,
    /// See [`Call::has_starter`].
    pub has_starter: bool,
    /// For a scheduler that gives a step or a task only some of the job's GPUs.
    pub share_of_task: Option<ShareOfTask>,
    pub hosts: fn(&Environment) -> Vec<String>,
    /// Whether its jobs can be mistaken for that scheduler's, which never shares a node with it.
    pub looks_like: Option<Scheduler>,
}

pub type ShareOfTask = fn(&Surroundings, Vec<GpuId>) -> Vec<GpuId>;

/// What a process in a job sees.
pub struct Surroundings<'a> {
    pub job: &'a JobKey,
    pub environment: &'a Environment,
    pub config: &'a Config,
    pub inventory: &'a Inventory,
    pub view: &'a View,
}

impl Surroundings<'_> {
    /// The first of these variables that is set, or nothing.
    pub(super) fn first_of(&self, names: &[&str]) -> &str {
        names.iter().find_map(|name| self.environment.get(*name)).map_or("", String::as_str)
    }

    /// Whether our variables in this environment were set for this job.
    pub(super) fn has_our_exports(&self) -> bool {
        self.environment.get("GPU_HOOKS_JOB") == Some(&self.job.id)
    }

    /// The GPUs in the first of these variables that is set, for a scheduler that chooses none.
    pub(super) fn devices_listed_in(&self, names: &[&str]) -> Vec<DeviceName> {
        // Where the hooks ran, a job with no grant has no GPU, whatever it has set.
        if self.has_our_exports() {
            return Vec::new();
        }
        let entries = self.first_of(names).split([',', ' ']);
        entries.filter_map(|entry| DeviceName::parse(entry, DeviceName::index).ok()).collect()
    }
}

/// Empty if the variable is not set, or the file can't be read.
pub(super) fn file_named_by(environment: &Environment, variable: &str) -> String {
    let Some(path) = environment.get(variable) else {
        return String::new();
    };
    files::read_text(Path::new(path), 16 << 20, None).unwrap_or_default()
}

/// From a file that has a host at the start of each line.
pub(super) fn hosts_in_file(environment: &Environment, variable: &str) -> Vec<String> {
    let text = file_named_by(environment, variable);
    distinct(text.lines().filter_map(|line| line.split_whitespace().next()))
}
