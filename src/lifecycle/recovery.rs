//! Starting again from files that are damaged or missing, without giving a running job's GPUs away.

use std::{ops::ControlFlow, path::PathBuf};

use anyhow::Result;
use jiff::Timestamp;

use super::host::Host;
use crate::{
    model::{
        event::{Event, Kind},
        grant::{Grant, Phase},
        ids::{GpuId, Uuid},
        inventory::Inventory,
        job::{Job, JobKey},
        request::{Count, Request},
        state::State,
        text::joined,
    },
    os::{log::OrWarn, system},
    scheduler,
};

/// Keeps a copy of each file that can't be read, and puts a fresh one in its place.
pub fn recover(host: &mut Host) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    let mut report = |kept: Option<PathBuf>, loss: &str| {
        if let Some(kept) = kept {
            lines.push(format!("Kept the old file as {}. {loss}", kept.display()));
        }
    };
    report(host.store.bounces.recover(&Default::default())?, "Nothing that matters is lost.");
    report(host.store.drains.recover(&Vec::new())?, "A drain of ours now waits for an admin.");
    report(host.store.lowered.recover(&Default::default())?, "A count that we lowered stays low.");
    report(host.store.cards.recover(&Vec::new())?, "The cards, as they now are, become the norm.");
    report(host.store.inventory.recover(&None)?, "Cards that were lost are forgotten.");
    report(
        host.store.ledger.recover(&Default::default())?,
        "Quarantines are lost; `gpu-check history` shows what they were.",
    );
    if host.store.state.read().is_err() {
        let state = rebuilt_state(host)?;
        report(host.store.state.recover(&state)?, "Compute modes that jobs set stay as they are.");
        for Grant { key, gpus, .. } in &state.grants {
            let gpus = joined(gpus, ", ");
            lines
                .push(format!("{key} keeps {gpus}. If it has ended: gpu-check release {}", key.id));
        }
    }
    for line in &lines {
        host.record(&Event::new(Kind::Recover, Timestamp::now(), &[], line.clone()));
    }
    Ok(lines)
}

/// With no state file, as after a boot, finds the jobs that hold GPUs all the same.
pub fn restore_missing_state(host: &mut Host) -> Result<()> {
    if !host.state()?.may_lack_grants {
        return Ok(());
    }
    let found = running_jobs(host)?;
    let restored = host.store.update_state(|state| {
        // Another hook may have been quicker.
        let is_first = std::mem::take(&mut state.may_lack_grants);
        if is_first {
            state.grants.extend(found.iter().cloned());
        }
        is_first
    })?;
    for grant in found.iter().filter(|_| restored) {
        let message = "the state was missing, and the job keeps its GPUs".to_owned();
        host.record(&Event::of_grant(Kind::Recover, Timestamp::now(), grant, message));
    }
    Ok(())
}

fn rebuilt_state(host: &mut Host) -> Result<State> {
    host.inventory()?;
    let grants = running_jobs(host)?;
    Ok(State { boot: host.store.boot().to_owned(), grants, ..State::default() })
}

/// Only the history says which jobs have GPUs, since a job's owner can set its variables.
fn running_jobs(host: &mut Host) -> Result<Vec<Grant>> {
    let events =
        grant_events(host).or_warn("cannot restore grants from the history").unwrap_or_default();
    if events.is_empty() {
        return Ok(Vec::new());
    }
    let (inventory, _) = host.inventory()?;
    Ok(events.into_iter().filter_map(|event| grant_of_event(host, &inventory, event)).collect())
}

fn rebuilt_grant(host: &Host, key: JobKey, owner: String, gpus: Vec<GpuId>) -> Grant {
    let job =
        Job::new(key, owner, Request { gpus: Count::Exactly(gpus.len()), ..Request::default() });
    let adopted = scheduler::adapter(job.key.scheduler).allotter.is_some();
    Grant { gpus, adopted, ..Grant::new(&job, host.nonce(), Phase::Active, Timestamp::now()) }
}

fn gpus_where(inventory: &Inventory, is_wanted: impl Fn(&Uuid) -> bool) -> Vec<GpuId> {
    inventory.gpus().into_iter().map(|gpu| gpu.id).filter(|id| is_wanted(&id.uuid)).collect()
}

/// Those of this boot that the history shows no end of.
fn grant_events(host: &Host) -> Result<Vec<Event>> {
    let boot_time = system::boot_time()?;
    let mut released_later: Vec<JobKey> = Vec::new();
    let mut open: Vec<Event> = Vec::new();
    host.store.history.scan_back("", |event| {
        if event.time < boot_time {
            return ControlFlow::Break(());
        }
        let Some(key) = event.key() else {
            return ControlFlow::Continue(());
        };
        if event.event == Kind::Release {
            released_later.push(key);
        } else if event.event == Kind::Grant {
            if let Some(at) = released_later.iter().position(|released| *released == key) {
                released_later.swap_remove(at);
            } else if open.iter().all(|later| later.key().as_ref() != Some(&key)) {
                open.push(event);
            }
        }
        ControlFlow::Continue(())
    })?;
    Ok(open)
}

fn grant_of_event(host: &Host, inventory: &Inventory, event: Event) -> Option<Grant> {
    let gpus = gpus_where(inventory, |uuid| event.gpus.iter().any(|gpu| gpu.uuid == *uuid));
    let grant = rebuilt_grant(host, event.key()?, event.user.unwrap_or_default(), gpus);
    Some(Grant { since: event.time, anchors: event.anchors, marker: event.marker, ..grant })
}
