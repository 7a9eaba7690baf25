//! Torque 4.2 and 6: `prologue`, `epilogue` and their `.parallel` forms.

mod call;
mod listing;
pub mod node_check;
pub mod request;
pub(super) mod setup;

use std::process::Command;

use anyhow::Context;

use self::call::Torque;
use super::{
    adapter::{
        Adapter, Epilog, Exit, ExitCodes, InsideJob, Operands, Prolog, PrologKind, Subcommand,
        Surroundings, file_named_by, trust_only_root,
    },
    call::Node,
    daemon, mom,
};
use crate::{
    model::{
        grant::Grant,
        job::{DeviceName, Hints, JobKey, Scheduler},
        outcome::Denial,
    },
    os::{
        command,
        files::Trust,
        process::Process,
        system::{self, Environment, same_host},
    },
};

/// Any code but 0 takes a sister down, so unless the node is at fault, the job starter stops the job.
const ON_A_SISTER: ExitCodes =
    ExitCodes { busy: Exit::new(0), refused: Exit::new(0), fault: Exit::new(1) };

pub static ADAPTER: Adapter = Adapter {
    title: "Torque",
    hints: Hints {
        gpu: "submit with: -l nodes=1:gpus=1",
        shared_mode: "submit with: -l nodes=1:gpus=N:shared",
        interactive: Some("qsub -I with a GPU"),
        ..Hints::GENERAL
    },
    prologs: &[Prolog {
        subcommand: Subcommand {
            name: "torque",
            about: "From Torque's prologue or prologue.parallel, followed by its arguments",
            operands: Operands::Data,
        },
        exit_codes: |_, environment| {
            if is_sister(environment) { ON_A_SISTER } else { mom::EXIT_CODES }
        },
        kind: PrologKind::Script {
            trust: trust_only_root,
            read_call: |invocation, _| {
                Ok(Box::new(Torque::new(invocation).map_err(Denial::fault)?))
            },
        },
        report_denial: |_, _| Ok(()),
    }],
    epilog: Some(Epilog {
        subcommand: Subcommand {
            name: "torque",
            about: "From Torque's epilogue or epilogue.parallel, followed by its arguments",
            operands: Operands::Data,
        },
        read_call: |invocation| {
            let id = invocation.operands.first().context("the job's id is missing")?;
            Ok((JobKey::new(Scheduler::Torque, id, None)?, Trust::default()))
        },
        was_killed: mom::was_killed,
        job_still_runs: Some(job_still_runs),
        outlet: |_| None,
    }),
    short_id: mom::without_server,
    supervisor: Some(mom::DAEMON),
    environment_of_supervisor: None,
    job_of_supervisor: None,
    job_in_cgroup: Some(|parts| match parts {
        ["torque", id, ..] => Some(id),
        _ => None,
    }),
    allotter: None,
    inside: Some(InsideJob {
        job_in_environment: |environment| {
            if mom::is_torques(environment) { environment.get("PBS_JOBID").cloned() } else { None }
        },
        devices: devices_in_gpu_file,
        blind_spot: |_| None,
        has_starter: true,
        share_of_task: None,
        hosts: mom::hosts,
        looks_like: Some(Scheduler::Pbs),
    }),
};

fn qstat(node: &dyn Node) -> anyhow::Result<Command> {
    let program = match &node.config().torque.qstat {
        Some(program) => program.0.clone(),
        None => daemon::client_program(mom::DAEMON, "qstat")?,
    };
    command::trusted(&program, Trust::default())
}

/// A sister is any node of the job's but the first.
fn is_sister(environment: &Environment) -> bool {
    environment.get("PBS_NODENUM").is_some_and(|number| number != "0")
}

/// After `pbs_mom -q`, Torque runs the epilogue of a job that is still running. An anchor that
/// still has the daemon's name never became the job.
fn job_still_runs(grant: &Grant) -> bool {
    grant.anchors.iter().any(|anchor| {
        Process::find(anchor.process.pid)
            .is_some_and(|process| process.id == anchor.process && process.name != mom::DAEMON)
    })
}

fn devices_in_gpu_file(job: &Surroundings) -> Vec<DeviceName> {
    let file = file_named_by(job.environment, "PBS_GPUFILE");
    let assigned = request::assigned(&file).unwrap_or_default();
    let here = assigned.iter().filter(|(host, _)| same_host(host, &system::host_name()));
    here.filter_map(|(_, gpu)| job.config.torque.gpu_numbers.device(gpu).ok()).collect()
}
