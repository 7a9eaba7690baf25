//! Grid Engine. It runs the prolog either as a queue's, or in place of the shepherd.

pub mod books;
mod call;
mod error_file;
mod listing;
pub mod load_report;
pub mod request;
pub(super) mod setup;
mod shepherd;
mod spool;

use std::path::PathBuf;

use anyhow::{Result, ensure};

use self::{call::GridEngine, spool::Spool};
use super::{
    adapter::{
        Adapter, Epilog, Exit, ExitCodes, InsideJob, Invocation, Operands, Prolog, PrologKind,
        Subcommand, hosts_in_file,
    },
    call::Call,
};
use crate::{
    model::{job::Hints, outcome::Denial, survey::BlindSpot},
    os::{process::Process, system::Environment},
};

/// Grid Engine runs one for each job, as the parent of the job's first process.
const SHEPHERD: &str = "sge_shepherd";

const REQUEUED: &str = "Requeued.";
const HELD: &str = "The job is held; qalter it and run qmod -cj, or delete it.";
const QUEUE_IN_ERROR: &str = "The queue is put in error; when mended, run qmod -cq.";

const PROLOG_EXIT_CODES: ExitCodes = ExitCodes {
    busy: Exit::meaning(99, REQUEUED),
    refused: Exit::meaning(100, HELD),
    fault: Exit::meaning(1, QUEUE_IN_ERROR),
};
const SHEPHERD_EXIT_CODES: ExitCodes = ExitCodes {
    busy: Exit::meaning(25, REQUEUED),
    refused: Exit::meaning(30, HELD),
    fault: Exit::meaning(7, QUEUE_IN_ERROR),
};

pub static ADAPTER: Adapter = Adapter {
    title: "Grid Engine",
    hints: Hints {
        gpu: "submit with: -l gpu=1",
        shared_mode: "submit with: -l gpu_mode_shared",
        interactive: Some("qrsh -l gpu=1"),
        ..Hints::GENERAL
    },
    prologs: &[QUEUE_PROLOG, SHEPHERD_WRAPPER],
    epilog: Some(Epilog {
        subcommand: Subcommand {
            name: "sge",
            about: "As a Grid Engine queue's epilog: root@/usr/bin/gpu-epilog sge",
            operands: Operands::None,
        },
        read_call: |invocation| {
            let call = GridEngine::under_shepherd(invocation)?;
            Ok((call.key().clone(), call.spool.trust))
        },
        // Only a file of the job's owner says so.
        was_killed: |_| false,
        job_still_runs: None,
        outlet: |_| None,
    }),
    short_id: |id| id,
    supervisor: Some(SHEPHERD),
    environment_of_supervisor: Some(read_job_environment),
    job_of_supervisor: Some(job_of_shepherd),
    job_in_cgroup: None,
    allotter: None,
    inside: Some(InsideJob {
        job_in_environment,
        devices: |job| job.devices_listed_in(&["SGE_HGR_gpu", "SGE_GPU", "CUDA_VISIBLE_DEVICES"]),
        blind_spot: |_| Some(BlindSpot::NonePicked),
        has_starter: false,
        share_of_task: None,
        hosts: |environment| hosts_in_file(environment, "PE_HOSTFILE"),
        looks_like: None,
    }),
};

const QUEUE_PROLOG: Prolog = Prolog {
    subcommand: Subcommand {
        name: "sge",
        about: "As a Grid Engine queue's prolog: root@/usr/bin/gpu-prolog sge",
        operands: Operands::None,
    },
    exit_codes: |_, _| PROLOG_EXIT_CODES,
    kind: PrologKind::Script {
        trust: |invocation| {
            call::shepherd_above()
                .and_then(|shepherd| spool::trust_of(shepherd.id.pid))
                .map_err(|error| unreadable(invocation, error))
        },
        read_call: |invocation, _| match GridEngine::under_shepherd(invocation) {
            Ok(call) => Ok(Box::new(call)),
            Err(error) => Err(unreadable(invocation, error)),
        },
    },
    report_denial: report_denial_to_shepherd,
};

const SHEPHERD_WRAPPER: Prolog = Prolog {
    subcommand: Subcommand {
        name: "sge-shepherd",
        about: "From Grid Engine's shepherd_cmd: serves every task on every host, \
                then becomes the shepherd",
        operands: Operands::Optional {
            name: "NEXT",
            help: "Another wrapper to run in place of sge_shepherd",
        },
    },
    exit_codes: |_, _| SHEPHERD_EXIT_CODES,
    kind: PrologKind::Wrapper { read_call: shepherd::read_call },
    report_denial: shepherd::report_denial,
};

/// A site's script may discard the exit code of `gpu-prolog`. The shepherd also starts no job if the
/// prolog has added a line to `exit_status`, and then exits with the code in the first line.
fn report_denial_to_shepherd(denial: &Denial, _exit_code: u8) -> Result<()> {
    let shepherd = call::shepherd_above()?;
    // In a running job, the line would end that job.
    ensure!(is_running_hook(&shepherd, &Environment::new()), "the job has already started");
    Spool::of(shepherd.id.pid)?.write_denial(denial, SHEPHERD_EXIT_CODES.of(denial.outcome).code)
}

/// Returns true before the job of `shepherd` has started, and after it has ended.
///
/// Only root can read a shepherd's working directory. For other users `environment` names it, which
/// serves only to tell them that a hook must run as root.
pub(super) fn is_running_hook(shepherd: &Process, environment: &Environment) -> bool {
    let directory = spool::directory_of(shepherd.id.pid).ok();
    let directory = directory.or_else(|| environment.get("SGE_JOB_SPOOL_DIR").map(PathBuf::from));
    directory.is_some_and(|directory| {
        let has_file = |name| directory.join(name).exists();
        let has_started = has_file("addgrpid") || has_file("job_pid");
        has_file("config") && (!has_started || has_file("usage"))
    })
}

/// Under the job's limits even its spool may be too much to read, and that is not the node's fault.
fn unreadable(invocation: &Invocation, error: anyhow::Error) -> Denial {
    match invocation.limits_too_low {
        Some(_) => Denial::refused(error),
        None => Denial::fault(error),
    }
}

fn job_in_environment(environment: &Environment) -> Option<String> {
    if !environment.contains_key("SGE_ROOT") {
        return None;
    }
    let id = environment.get("JOB_ID")?;
    Some(match environment.get("SGE_TASK_ID").filter(|task| task.parse::<u64>().is_ok()) {
        Some(task) => format!("{id}.{task}"),
        None => id.clone(),
    })
}

/// A bare qlogin has no `JOB_ID`, and only root can see a shepherd's directory.
fn job_of_shepherd(shepherd: &Process) -> Option<String> {
    Spool::of(shepherd.id.pid).ok().map(|spool| spool.id())
}

fn read_job_environment(shepherd: &Process) -> Option<Environment> {
    let text = Spool::of(shepherd.id.pid).ok()?.read("environment").ok()?;
    let variables = text.lines().filter_map(|line| line.split_once('='));
    Some(variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}
