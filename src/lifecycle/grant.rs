//! From a job to its grant: find fit GPUs, fence the job, and only then make the grant active.

use jiff::Timestamp;

use super::{
    claim::Claim,
    compute_mode,
    fencing::{Fence, Fencing},
    host::Host,
    members,
    search::{self, Found, Ready},
};
use crate::{
    model::{
        event::Event,
        grant::{Grant, Phase},
        ids::GpuId,
        index_set::IndexSet,
        inventory::{Gpu, Inventory},
        job::{Anchor, Choice, Job},
        ledger::Ledger,
        outcome::{Culprit, Denial, Outcome},
        request::Count,
        state::State,
        text::joined,
    },
    os::{
        affinity,
        log::OrWarn,
        process::{self, Process},
    },
};

#[derive(Default)]
pub struct Granted {
    pub gpus: Vec<GpuId>,
    /// What the GPUs' numbers depend on.
    pub inventory: Inventory,
    pub ledger: Ledger,
    pub fence: Fence,
    /// Not a repeat, nor one more task of a job that is here already.
    pub is_new: bool,
    pub owner: String,
    /// For the job's owner.
    pub warnings: Vec<String>,
    /// Those of the warnings that say how the GPUs fall short of what the job may expect.
    pub shortfalls: Vec<String>,
    /// Why these GPUs, in a dry run.
    pub reasons: Option<String>,
}

pub(super) fn grant(host: &mut Host, job: &Job, fencing: Fencing) -> Result<Granted, Denial> {
    if job.request.wants_no_gpu() && job.choice == Choice::Ours {
        // Neither the driver nor the state has a part in this, so neither can stop the job.
        return Ok(Granted { fence: fencing.close(&job.key, &[]), ..Granted::default() });
    }
    if let Some(error) = &host.config_error
        && !job.cannot_wait
    {
        return Err(Denial::fault(error));
    }
    let mut claim = Claim::new(job, host.nonce());
    let granted = match search::find_gpus(host, &mut claim) {
        Ok((Found::Ready(ready), inventory)) => activate(host, &claim, ready, inventory, fencing),
        Ok((Found::Granted(grant), inventory)) => rejoin(host, job, &grant, inventory, fencing),
        Err(denial) => Err(denial),
    };
    if granted.is_err() {
        withdraw(host, &claim);
    }
    // A site may have no node check to notice either.
    match &granted {
        Ok(Granted { is_new: true, .. }) if host.config_error.is_none() => {
            host.note_node_fault(None)
        }
        Err(Denial { outcome: Outcome::Fault, culprit: Culprit::Driver, reason })
            if host.mode().limits_too_low().is_none() =>
        {
            host.note_node_fault(Some(reason));
        }
        _ => {}
    }
    granted
}

/// Leaves the node as if the job had not come.
fn withdraw(host: &mut Host, claim: &Claim) {
    if host.state().is_ok_and(|mut state| state.with_nonce(&claim.nonce).is_some()) {
        host.store
            .update_state(|state| state.withdraw_claim(&claim.nonce))
            .or_warn(format_args!("the claim of {} is left to the next hook", claim.job.key));
    }
    compute_mode::restore_all(host).or_warn("compute modes are left to the next hook");
}

fn activate(
    host: &mut Host,
    claim: &Claim,
    ready: Ready,
    inventory: Inventory,
    fencing: Fencing,
) -> Result<Granted, Denial> {
    let Ready { gpus: ids, prepared, log_sequence, reasons } = ready;
    let (job, gpus) = (claim.job, inventory.gpus_of(&ids));
    // Before the fence closes, while this process can still open the other GPUs.
    compute_mode::restore_all(host).map_err(Denial::fault)?;
    let ledger = host.ledger().map_err(Denial::fault)?;
    let fence = fencing.close(&job.key, &gpus);
    let make_active = |state: &mut State| {
        // Whose work is whose can't be told any more.
        for other in &mut state.grants {
            other.meters.retain(|uuid, _| ids.iter().all(|id| id.uuid != *uuid));
        }
        let grant = state.with_nonce(&claim.nonce)?;
        if let Some(anchor) = &job.anchor {
            grant.add_anchor(fence.around(anchor));
        }
        grant.phase = Phase::Active;
        grant.meters = prepared.meters;
        grant.log_sequence = log_sequence;
        Some(grant.clone())
    };
    let Some(grant) = host.store.update_state(make_active).map_err(Denial::fault)? else {
        let reason = format!("{} lost its claim while its GPUs were checked", job.key);
        return Err(Denial::busy(reason));
    };
    bind_cores(host, job, &gpus);

    let mut warnings = [prepared.warnings, prepared.shortfalls.clone()].concat();
    let mut facts = vec![grant.request.to_string()];
    facts.extend(fence.in_words());
    facts.extend(warnings.iter().cloned());
    host.record(&Event::of_new_grant(Timestamp::now(), &grant, facts.join("; ")));
    warnings.extend(left_out(job, &ids, &inventory, &ledger));
    Ok(Granted {
        gpus: ids,
        inventory,
        ledger,
        fence,
        is_new: true,
        owner: grant.owner,
        warnings,
        shortfalls: prepared.shortfalls,
        reasons,
    })
}

/// A job that asks for every GPU gets those in service, and is told of the rest.
fn left_out(
    job: &Job,
    granted: &[GpuId],
    inventory: &Inventory,
    ledger: &Ledger,
) -> Option<String> {
    if job.request.gpus != Count::All || job.choice != Choice::Ours {
        return None;
    }
    let mut out = inventory.gpus();
    out.retain(|gpu| {
        !granted.contains(&gpu.id) && (gpu.card.lost || ledger.quarantine_of(&gpu.id).is_some())
    });
    if out.is_empty() {
        return None;
    }
    let labels = joined(out.iter().map(|gpu| &gpu.id.label), ",");
    Some(format!("GPU {labels}: out of service, and not among this job's"))
}

/// For one more task of the grant's job, which needs no driver.
pub(super) fn join(
    host: &mut Host,
    grant: &Grant,
    anchor: Option<Anchor>,
    cores: IndexSet,
    fencing: Fencing,
) -> Result<Granted, Denial> {
    let job = Job::new(grant.key.clone(), grant.owner.clone(), grant.request.clone());
    let (inventory, _) = host.inventory()?;
    rejoin(host, &Job { anchor, cores, ..job }, grant, inventory, fencing)
}

/// The same grant again, now also anchored to this call's process: a repeat, or one more task.
fn rejoin(
    host: &mut Host,
    job: &Job,
    grant: &Grant,
    inventory: Inventory,
    fencing: Fencing,
) -> Result<Granted, Denial> {
    if job.key.is_by_hand() && job.request != grant.request {
        return Err(Denial::refused(format!(
            "{} wants {}, but holds {} already; first run: gpu-epilog --job {}",
            job.key, job.request, grant.request, job.key.id
        )));
    }
    // A card that has fallen off the bus since changes what the others are called.
    host.judge_kernel_log(&inventory).map_err(Denial::fault)?;
    let ledger = host.ledger().map_err(Denial::fault)?;
    let gpus = inventory.gpus_of(&grant.gpus);
    let fence = fencing.close(&job.key, &gpus);
    // An anchor would shorten a grant that lasts until it is released.
    let new_anchor = match &job.anchor {
        Some(anchor) if !grant.lasts_until_released() => Some(fence.around(anchor)),
        _ => None,
    };
    // A job may run thousands of tasks, one after another, so those that have ended are dropped.
    let later_tasks = grant.anchors.iter().skip(1);
    let ended: Vec<&Anchor> =
        later_tasks.filter(|anchor| !members::holds_anything(anchor)).collect();
    let add_anchor = |state: &mut State| {
        let Some(grant) = state.with_nonce(&grant.nonce) else {
            return Err(Denial::busy(format!("{} was released while it asked again", job.key)));
        };
        if job.key.is_by_hand() {
            check_same_requester(job, grant)?;
        }
        grant.anchors.retain(|anchor| !ended.contains(&anchor));
        if let Some(new) = new_anchor {
            grant.add_anchor(new);
        }
        Ok(())
    };
    host.store.update_state(add_anchor).map_err(Denial::fault)??;
    bind_cores(host, job, &gpus);
    Ok(Granted { gpus: grant.gpus.clone(), inventory, ledger, fence, ..Granted::default() })
}

/// Refuses a repeated manual request from another owner, or for another process while the earlier
/// one runs. Otherwise it records the process of `job` in `grant`.
fn check_same_requester(job: &Job, grant: &mut Grant) -> Result<(), Denial> {
    let refuse = |holder: String| {
        let key = &job.key;
        Err(Denial::refused(format!("{key} already holds GPUs for {holder}; use another --job")))
    };
    if job.owner != grant.owner {
        return refuse(format!("user {}, not {}", grant.owner, job.owner));
    }
    let Some(requester) = job.anchor.as_ref().map(|anchor| anchor.process) else {
        return Ok(());
    };
    // A grant with an anchor has been reclaimed by now, unless its processes still run.
    let earlier = grant.anchors.first().map(|anchor| anchor.process);
    match earlier.or(grant.last_requester.filter(|earlier| process::is_alive(*earlier))) {
        Some(earlier) if earlier != requester => refuse(format!("pid {}", earlier.pid)),
        _ => {
            grant.last_requester = Some(requester);
            Ok(())
        }
    }
}

/// Keeps a job that its scheduler has not bound on the cores beside its GPUs.
fn bind_cores(host: &Host, job: &Job, gpus: &[Gpu]) {
    if !host.config.bind_cpus || job.key.is_by_hand() {
        return;
    }
    let (Some(controls), Some(anchor)) = (&host.controls, &job.anchor) else {
        return;
    };
    // A job is unbound if it may use every core that the scheduler's daemon may.
    let is_unbound = Process::find(anchor.process.pid)
        .is_some_and(|process| job.cores == affinity::cores(process.parent));
    if !is_unbound || gpus.iter().any(|gpu| gpu.card.cpus.is_empty()) {
        return;
    }
    let beside: IndexSet = job
        .cores
        .iter()
        .filter(|core| gpus.iter().any(|gpu| gpu.card.cpus.contains(*core)))
        .collect();
    if !beside.is_empty() {
        controls
            .bind(anchor.process, &beside)
            .or_warn(format_args!("{} is not bound to cores {beside}", job.key));
    }
}
