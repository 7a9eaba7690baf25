//! The start of one task. It reads its job's briefing, and neither the configuration nor the
//! scheduler's files, so that nothing done since the job began can stop it.

use crate::{
    decide::{briefing, task::Task},
    lifecycle::host::Host,
    model::{
        briefing::{Briefing, Role},
        config::VisibleIds,
        job::{DeviceName, JobKey},
        outcome::Denial,
        roster::{Device, Entry, Roster, Sharing},
    },
    os::{devices, system::Environment},
    report::exports::{Allocation, Exports, Visible},
    scheduler::allotter::StartingTask,
};

#[derive(Default)]
pub struct Start {
    pub exports: Exports,
    /// For the job's owner.
    pub warnings: Vec<String>,
}

/// `host` need not have the site's configuration. An error must stop the task.
pub fn start(host: &Host, task: &StartingTask, environment: &Environment) -> Result<Start, Denial> {
    if let Some(denial) = task.jobs.iter().find_map(|job| host.store.denial(&job.id).read().ok()?) {
        return Err(denial);
    }
    let variable = |name: &str| environment.get(name).map(String::as_str);
    // A job inherits its submitter's variables, and a step those of its script on another node.
    let has_inherited = variable("GPU_HOOKS_JOB").is_some();
    let mut list = variable("CUDA_VISIBLE_DEVICES");
    let mut stale = Vec::new();
    if has_inherited {
        stale = vec!["GPU_HOOKS_JOB", "GPU_HOOKS_UUIDS", "NVIDIA_VISIBLE_DEVICES"];
        stale.extend(list.take_if(|list| list.is_empty()).map(|_| "CUDA_VISIBLE_DEVICES"));
    }

    let mut start = Start::default();
    if let Some((job, mut briefing)) = find_briefing(host, task) {
        // A container runtime will show the task only its own GPUs, under other indices.
        if !has_inherited && variable("NVIDIA_VISIBLE_DEVICES").is_some() {
            briefing.visible_ids = VisibleIds::Uuid;
        }
        let order = variable("CUDA_DEVICE_ORDER");
        let is_fenced_off = &devices::is_fenced_off;
        if let Some(told) = (Task { briefing: &briefing, list, order, is_fenced_off }).tell() {
            let visible =
                Visible { job: Some(&job.id), uuids: told.uuids, devices: told.list, order };
            start.exports = Exports::new(visible, &briefing.also_export);
        }
        if task.is_script {
            start.warnings = briefing.warnings;
        }
    }
    if start.exports.is_empty() && list.is_none() {
        start.exports =
            export_own_choice(host, task, variable("CUDA_DEVICE_ORDER")).unwrap_or_default();
    }
    start.exports.unset = stale;
    Ok(start)
}

/// Returns the exports of a job whose GPUs the prolog chose, because the scheduler counts none.
fn export_own_choice(host: &Host, task: &StartingTask, order: Option<&str>) -> Option<Exports> {
    let state = host.state().ok()?;
    let grant =
        task.jobs.iter().find_map(|job| state.grant_of(job).filter(|grant| !grant.adopted))?;
    let allocation = Allocation {
        job: &grant.key.id,
        gpus: &grant.gpus,
        inventory: &host.stored_inventory().ok().flatten().unwrap_or_default(),
        ledger: &host.ledger().unwrap_or_default(),
        view: host.machine.view(),
        config: &host.config,
    };
    Some(allocation.exports(order))
}

/// Of the parts of a job that are on this node, the one that has the step's GPUs.
fn find_briefing<'a>(host: &Host, task: &'a StartingTask) -> Option<(&'a JobKey, Briefing)> {
    let read = |job: &'a JobKey| {
        let briefing = host.store.briefing(&job.id).read().ok().flatten();
        Some((job, briefing.or_else(|| from_grant(host, job, task))?))
    };
    let mut parts: Vec<(&JobKey, Briefing)> = task.jobs.iter().filter_map(read).collect();
    let has_step = |briefing: &Briefing| {
        task.of_step.first().is_some_and(|first| briefing.own.contains(first))
    };
    let at = parts.iter().position(|(_, briefing)| has_step(briefing)).unwrap_or(0);
    (at < parts.len()).then(|| parts.swap_remove(at))
}

/// Version 0.1.0 wrote only the grant. Which of its GPUs has which number is then unknown, but any
/// pairing keeps the job's steps apart, and on its own GPUs.
fn from_grant(host: &Host, job: &JobKey, task: &StartingTask) -> Option<Briefing> {
    let gpus = host.state().ok()?.grant_of(job).filter(|grant| grant.adopted)?.gpus.clone();
    let own = [&task.of_job, &task.of_step].into_iter().find(|own| own.len() == gpus.len())?;
    let inventory = host.stored_inventory().ok()??;
    let entry = |number| {
        let gpu = own.iter().position(|own| own.0 == number).map(|at| &gpus[at]);
        let file = gpu.and_then(|gpu| gpu.minor).map(|minor| format!("/dev/nvidia{minor}").into());
        let device =
            gpu.map_or(Device::Unclear, |it| Device::Nvidia(DeviceName::Uuid(it.uuid.clone())));
        Entry { kind: String::new(), files: Vec::from_iter(file), device, sharing: Sharing::Never }
    };
    let last = own.iter().max().filter(|last| (last.0 as usize) < inventory.gpus().len())?;
    let roster = Roster((0..=last.0).map(entry).collect());
    let mut devices = briefing::devices(&roster, &inventory, &host.ledger().ok()?, &host.config);
    for device in devices.iter_mut().filter(|device| device.role == Role::Spare) {
        device.role = Role::Excluded;
    }
    Some(Briefing {
        devices,
        own: own.clone(),
        sets_variable: true,
        visible_ids: host.config.visible_ids,
        also_export: Vec::new(),
        warnings: Vec::new(),
    })
}
