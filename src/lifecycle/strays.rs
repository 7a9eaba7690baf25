//! Fencing a running job again, after systemd or its scheduler has moved it to another cgroup.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use jiff::Timestamp;

use super::{
    fencing::Fence,
    host::Host,
    members::{self, JobEnd},
};
use crate::{
    model::{
        event::{Event, Kind},
        grant::{Grant, Phase},
        ids::ProcessId,
        inventory::Gpu,
        job::Anchor,
    },
    os::{
        cgroup, fence,
        log::OrWarn,
        process::{self, Process},
    },
    scheduler::call::Node,
};

/// A stray may fork while it is being moved, so each round looks again.
const MAX_ROUNDS: usize = 8;
/// Until then, what ran the job's prolog may still be under its anchor and outside its fence.
const SETTLING: Duration = Duration::from_secs(3);

/// For the node check.
pub fn fence_all(host: &Host) -> Result<()> {
    let Some(controls) = &host.controls else {
        return Ok(());
    };
    let state = host.state()?;
    for grant in state.grants.iter().filter(|grant| grant.phase == Phase::Active) {
        let is_due =
            |anchor: &&Anchor| anchor.fence.is_some() && is_older(anchor.process, SETTLING);
        for anchor in grant.anchors.iter().filter(is_due) {
            let has_strayed = fence_job(host, grant, anchor)
                .or_warn(format_args!("{} is outside its fence", grant.key));
            if has_strayed == Some(true) {
                let message = "it had left its fence, and is in one again".to_owned();
                host.record(&Event::of_grant(Kind::Recover, Timestamp::now(), grant, message));
            }
        }
    }
    let anchors = || state.grants.iter().flat_map(|grant| &grant.anchors);
    for id in fence::anchors(&controls.fence_registry) {
        // Once its prolog is over, a job that has a fence and no grant has no GPU.
        if anchors().all(|anchor| anchor.process != id) && is_older(id, host.config.timeout()) {
            fence_job_without_gpus(host, id).or_warn("a job without GPUs is outside its fence");
        }
    }
    Ok(())
}

fn is_older(id: ProcessId, age: Duration) -> bool {
    Process::find(id.pid).is_some_and(|process| process.id == id && process.age() > age)
}

/// True if any of the processes under `anchor` had strayed.
pub fn fence_job(host: &Host, grant: &Grant, anchor: &Anchor) -> Result<bool> {
    if !process::is_alive(anchor.process) {
        return Ok(false);
    }
    let inventory = host.stored_inventory()?.unwrap_or_default();
    let gpus = inventory.gpus_of(&grant.gpus);
    // Or the new fence would shut the job out of a card of its own.
    anyhow::ensure!(gpus.len() == grant.gpus.len(), "its GPUs are not in the inventory");
    let is_jobs = |process: &Process| members::is_under(grant, anchor, process, JobEnd::Unknown);
    let fences = fence_strays(host, anchor.process, &gpus, &is_jobs)?;
    if fences.is_empty() {
        return Ok(false);
    }
    host.store.update_state(|state| {
        if let Some(grant) = state.with_nonce(&grant.nonce) {
            fences.iter().for_each(|fence| grant.add_anchor(fence.around(anchor)));
        }
    })?;
    Ok(true)
}

pub fn fence_job_without_gpus(host: &Host, anchor: ProcessId) -> Result<()> {
    fence_strays(host, anchor, &[], &|process| process.descends_from(anchor)).map(drop)
}

/// Each new fence is a child of the cgroup that the strays are in, so the limits of that still hold.
fn fence_strays(
    host: &Host,
    anchor: ProcessId,
    gpus: &[Gpu],
    is_jobs: &dyn Fn(&Process) -> bool,
) -> Result<Vec<Fence>> {
    let Some(controls) = &host.controls else {
        return Ok(Vec::new());
    };
    let is_stray = |process: &Process| {
        process.id.started >= anchor.started
            && fence::anchor_around(process.id.pid).is_none()
            && is_jobs(process)
            && !process.is_exiting()
    };
    let mut by_parent: BTreeMap<String, Fence> = BTreeMap::new();
    for _ in 0..MAX_ROUNDS {
        let strays: Vec<Process> = Process::all().filter(is_stray).collect();
        if strays.is_empty() {
            break;
        }
        for Process { id, .. } in strays {
            // It may have ended since.
            let Ok((_, parent)) = cgroup::for_devices(id.pid) else {
                continue;
            };
            if !by_parent.contains_key(&parent.name) {
                let cgroup = controls.fence_beside(&parent, id.pid, anchor, gpus)?;
                let fence = Fence::holding(cgroup, id.pid, host.query_deadline());
                by_parent.insert(parent.name.clone(), fence);
            }
            if let Some(cgroup) = by_parent[&parent.name].cgroup() {
                controls.move_into(cgroup, id).or_warn("a process stays outside its job's fence");
            }
        }
    }
    Ok(by_parent.into_values().collect())
}
