//! Slurm's Prolog and Epilog. Slurm chooses the GPUs.

mod call;
mod check;
mod conf;
mod controller;
mod gres_plan;
pub mod listing;
mod outlet;
mod plan;
mod roster;
pub mod setup;
mod slurmd;
mod task;

use self::call::Slurm;
pub use self::{call::amounts, controller::parse_gres_used, slurmd::Slurmd};
use super::{
    adapter::{
        Adapter, Epilog, Exit, ExitCodes, InsideJob, Operands, Prolog, PrologKind, Subcommand,
    },
    allotter::{Allotter, Daemon, Launch},
};
use crate::{
    model::{
        ids::SchedulerIndex,
        job::{Hints, JobKey, Scheduler},
        survey::BlindSpot,
    },
    os::{files::Trust, process::Process, system::Environment},
};

const STEPD: &str = "slurmstepd";

/// Any code but 0 drains the node and holds the job, unless both have been seen to already. So the
/// prolog ends in a fault only after it has drained and requeued.
const EXIT_CODES: ExitCodes =
    ExitCodes { busy: Exit::new(0), refused: Exit::new(0), fault: Exit::new(1) };

pub static ADAPTER: Adapter = Adapter {
    title: "Slurm",
    hints: Hints {
        gpu: "submit with: --gres=gpu:1",
        shared_mode: "submit with: --comment=gpu_mode=shared",
        near_cores: Some("submit with: --gres-flags=enforce-binding"),
        interactive: Some("srun --gres=gpu:1 --pty bash"),
        ..Hints::GENERAL
    },
    prologs: &[Prolog {
        subcommand: Subcommand {
            name: "slurm",
            about: "From Slurm's Prolog",
            operands: Operands::None,
        },
        exit_codes: |_, _| EXIT_CODES,
        kind: PrologKind::Launch { read_call: |invocation| Ok(Box::new(Slurm::new(invocation)?)) },
        report_denial: |_, _| Ok(()),
    }],
    epilog: Some(Epilog {
        subcommand: Subcommand {
            name: "slurm",
            about: "From Slurm's Epilog",
            operands: Operands::None,
        },
        read_call: |invocation| {
            // A requeue has raised the restart count by the time that the epilog runs.
            let key = JobKey { run: None, ..Slurm::new(invocation)?.key().clone() };
            Ok((key, Trust::default()))
        },
        was_killed: |invocation| {
            let status = invocation.environment.get("SLURM_JOB_EXIT_CODE2");
            status.is_some_and(|status| status == "0:9" || status == "137:0")
        },
        job_still_runs: None,
        outlet: |invocation| Some(Box::new(Slurm::new(invocation).ok()?)),
    }),
    short_id: |id| id,
    supervisor: Some(STEPD),
    environment_of_supervisor: None,
    job_of_supervisor: Some(job_of_stepd),
    job_in_cgroup: Some(job_in_cgroup),
    inside: Some(InsideJob {
        job_in_environment: task::job_in_environment,
        devices: task::devices_of_job,
        blind_spot: |environment| {
            (!environment.contains_key("SLURMD_NODENAME")).then_some(BlindSpot::NotOnItsNodes)
        },
        has_starter: false,
        share_of_task: Some(task::share),
        hosts: |environment| environment.get("SLURM_JOB_NODELIST").into_iter().cloned().collect(),
        looks_like: None,
    }),
    allotter: Some(Allotter {
        daemon: |environment| {
            let slurmd = Slurmd::find(environment.get("SLURMD_NODENAME")?, environment);
            Some(slurmd.map(|slurmd| Box::new(slurmd) as Box<dyn Daemon>))
        },
        starting_task: task::starting,
        ids_of: controller::ids_of,
        is_running: controller::is_running,
    }),
};

/// slurmd runs the Prolog and Epilog, or slurmstepd does under `PrologFlags=RunInJob`.
pub(super) fn is_daemon(process: &Process) -> bool {
    slurmd::is_slurmd(process) || super::is_supervisor(Scheduler::Slurm, process)
}

/// Returns false for a task, a TaskProlog and the HealthCheckProgram.
pub(super) fn is_hook_environment(environment: &Environment) -> bool {
    let context = environment.get("SLURM_SCRIPT_CONTEXT");
    context.is_some_and(|context| context == "prolog_slurmd" || context == "epilog_slurmd")
}

/// From a list such as `0,2`.
fn numbers(list: &str) -> Vec<SchedulerIndex> {
    list.split(',').filter_map(|number| number.trim().parse().ok()).map(SchedulerIndex).collect()
}

/// It calls itself `slurmstepd: [4711.batch]`.
fn job_of_stepd(stepd: &Process) -> Option<String> {
    let title = stepd.arguments().into_iter().next()?;
    Some(title.split_once('[')?.1.split_once('.')?.0.to_owned())
}

fn job_in_cgroup<'a>(parts: &[&'a str]) -> Option<&'a str> {
    // From Slurm 26.05, a job's cgroup goes by its SLUID, such as `s94XMBBJPGV000`.
    let is_sluid = |name: &str| name.len() == 14 && name.starts_with('s') && !name.contains('.');
    match parts {
        [scope, job, ..] if scope.ends_with("slurmstepd.scope") => {
            job.strip_prefix("job_").or(is_sluid(job).then_some(job))
        }
        [top, _user, job, ..] if top.starts_with("slurm") => job.strip_prefix("job_"),
        _ => None,
    }
}
