//! OpenPBS and PBS Professional, through the Python hook or the classic prologue.

pub mod books;
mod call;
mod cgroups_hook;
mod listing;
mod outlet;
mod request;
pub(super) mod setup;

use std::path::Path;

use anyhow::Context;

pub use self::request::amounts_on;
use self::{
    call::{Pbs, Stage},
    cgroups_hook::CgroupsHook,
};
use super::{
    adapter::{
        Adapter, Epilog, Exit, ExitCodes, InsideJob, Operands, Prolog, PrologKind, Subcommand,
        trust_only_root,
    },
    mom,
};
use crate::{
    model::{
        job::{Hints, JobKey, Scheduler},
        survey::BlindSpot,
    },
    os::files::Trust,
};

/// The Python hook turns these into a requeue or a hold.
const FOR_THE_HOOK: ExitCodes = ExitCodes {
    busy: Exit::meaning(75, "Requeued."),
    refused: Exit::meaning(65, "The job is held."),
    fault: Exit::meaning(69, "Requeued."),
};

pub static ADAPTER: Adapter = Adapter {
    title: "PBS",
    hints: Hints {
        gpu: "submit with: -l select=1:ngpus=1",
        shared_mode: "submit with: -l gpu_mode=shared",
        interactive: Some("qsub -I with a GPU"),
        ..Hints::GENERAL
    },
    prologs: &[Prolog {
        subcommand: Subcommand {
            name: "pbs",
            about: "From the PBS hook, or from the classic prologue, followed by its arguments",
            operands: Operands::Data,
        },
        exit_codes: |operands, _| match Stage::of(operands) {
            Stage::Begin | Stage::Launch => FOR_THE_HOOK,
            Stage::ClassicPrologue => mom::EXIT_CODES,
        },
        kind: PrologKind::Script {
            trust: trust_only_root,
            read_call: |invocation, node| Ok(Box::new(Pbs::new(invocation, node)?)),
        },
        report_denial: |_, _| Ok(()),
    }],
    epilog: Some(Epilog {
        subcommand: Subcommand {
            name: "pbs",
            about: "From the PBS hook, or from the classic epilogue, followed by its arguments",
            operands: Operands::Data,
        },
        read_call: |invocation| {
            let (id, _) =
                outlet::read_call(&invocation.operands).context("the job's id is missing")?;
            Ok((JobKey::new(Scheduler::Pbs, id, None)?, Trust::default()))
        },
        was_killed: mom::was_killed,
        job_still_runs: None,
        outlet: |invocation| Some(Box::new(outlet::read_call(&invocation.operands)?.1?)),
    }),
    short_id: mom::without_server,
    supervisor: Some(mom::DAEMON),
    environment_of_supervisor: None,
    job_of_supervisor: None,
    job_in_cgroup: Some(|parts| match parts {
        ["pbs_jobs.service" | "pbspro.service", "jobid", id, ..]
        | ["pbspro" | "pbs_jobs", id, ..] => Some(id),
        _ => None,
    }),
    allotter: None,
    inside: Some(InsideJob {
        job_in_environment: |environment| {
            if mom::is_torques(environment) { None } else { environment.get("PBS_JOBID").cloned() }
        },
        devices: |job| job.devices_listed_in(&["CUDA_VISIBLE_DEVICES"]),
        blind_spot: |_| Some(BlindSpot::NonePicked),
        has_starter: false,
        share_of_task: None,
        hosts: mom::hosts,
        looks_like: Some(Scheduler::Torque),
    }),
};

/// The hook works in a directory below it, and the classic prologue in it.
fn mom_priv(directory: &Path) -> anyhow::Result<&Path> {
    let mom_priv = directory.ancestors().find(|above| above.ends_with("mom_priv"));
    mom_priv.context("`pbs` must be started by pbs_mom")
}

/// The resource that counts GPUs here.
fn count_name(mom_priv: &Path) -> &'static str {
    match cgroups_hook::read(mom_priv) {
        CgroupsHook::WithoutDevices => "gpus",
        CgroupsHook::Off | CgroupsHook::ChoosesGpus => "ngpus",
    }
}
