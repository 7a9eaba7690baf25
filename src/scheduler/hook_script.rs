//! Recognises, from the ancestors of this process, that a scheduler's prologue or epilogue called it.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use super::{daemon, is_supervisor, mom, sge, slurm};
use crate::{
    model::job::Scheduler,
    os::{
        files,
        process::{self, Process},
        system::Environment,
    },
};

/// The prologue or epilogue that a scheduler has started, with the scheduler's inputs to it.
///
/// They are read from `/proc`, so the script need not pass on its arguments, and may change its
/// directory and environment.
pub struct HookScript {
    pub scheduler: Scheduler,
    pub operands: Vec<String>,
    pub environment: Environment,
    /// The working directory of the scheduler's daemon.
    pub directory: PathBuf,
    /// False if the scheduler started this process, or if the script replaced itself with it.
    pub is_separate_process: bool,
    /// Our standard error is the file of the job's standard output, which may be its data.
    pub writes_to_job_output: bool,
}

/// Returns `None` in a job, in a node check and outside any scheduler.
///
/// `job_option` is the job's id on our own command line. It is the only source of that id if a script
/// under pbs_mom has replaced itself with `exec`.
pub fn find_hook_script(job_option: Option<&str>) -> Option<HookScript> {
    let this = Process::this().ok()?;
    let (script, daemon) = find_child_of_daemon(&this)?;
    let is_separate_process = script.id != this.id;
    let environment = script.environment().unwrap_or_default();
    let mut hook_script = HookScript {
        scheduler: Scheduler::Sge,
        operands: Vec::new(),
        environment,
        directory: PathBuf::new(),
        is_separate_process,
        writes_to_job_output: is_stderr_job_output(&script),
    };
    if is_supervisor(Scheduler::Sge, &daemon) {
        return sge::is_running_hook(&daemon, &hook_script.environment).then_some(hook_script);
    }
    if !script.is_started_by_root() {
        return None;
    }
    if slurm::is_daemon(&daemon) {
        hook_script.scheduler = Scheduler::Slurm;
        return slurm::is_hook_environment(&hook_script.environment).then_some(hook_script);
    }

    hook_script.operands = if is_separate_process {
        mom::find_hook_operands(&script.arguments())?.to_vec()
    } else {
        vec![job_option.filter(|id| mom::is_job_id(id))?.to_owned()]
    };
    // Torque and PBS both call their daemon pbs_mom, and only PBS installs this program.
    let is_pbs = daemon::client_program(mom::DAEMON, "printjob.bin").ok()?.exists();
    hook_script.scheduler = if is_pbs { Scheduler::Pbs } else { Scheduler::Torque };
    // A fork of pbs_mom changes to the job's directory, but the main process stays in mom_priv.
    let forks = daemon.ancestors().take_while(|ancestor| ancestor.name == mom::DAEMON);
    let main_process = forks.last().unwrap_or(daemon);
    hook_script.directory = fs::read_link(process::path(main_process.id.pid, "cwd")).ok()?;
    Some(hook_script)
}

fn is_stderr_job_output(script: &Process) -> bool {
    let output = fs::metadata(process::path(script.id.pid, "fd/1"));
    let errors = fs::metadata("/proc/self/fd/2");
    // The site's own log belongs to root.
    output.is_ok_and(|output| {
        output.is_file()
            && output.uid() != 0
            && errors.is_ok_and(|errors| files::is_same_file(&output, &errors))
    })
}

/// Returns the nearest ancestor of `process` that is a scheduler's daemon, after the child of that
/// daemon from which `process` descends.
fn find_child_of_daemon(process: &Process) -> Option<(Process, Process)> {
    let mut child = process.clone();
    for ancestor in process.ancestors() {
        if is_supervisor(Scheduler::Sge, &ancestor)
            || is_supervisor(Scheduler::Torque, &ancestor)
            || slurm::is_daemon(&ancestor)
        {
            return Some((child, ancestor));
        }
        child = ancestor;
    }
    None
}
