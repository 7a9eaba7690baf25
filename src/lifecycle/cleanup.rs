//! The one way in which a grant ends, whoever ends it. It works with no driver at all.

use std::time::Instant;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::{
    compute_mode, fencing,
    host::Host,
    leftovers::{self, EndedJob, ReleasedGpu},
    members::{self, JobEnd},
    metering,
    proof::{self, Proof},
    recovery,
};
use crate::{
    decide::{
        figures, health,
        metering::LONGEST_GAP,
        statement,
        summary::{self, GpuSummary, Summary},
    },
    model::{
        concern::Topic,
        event::{Event, Kind},
        finding::Finding,
        grant::{Grant, Phase},
        ids::GpuId,
        inventory::{Card, Gpu, Inventory},
        job::JobKey,
        ledger::Ledger,
        reading::Depth,
        state::State,
        usage::Statement,
        view::Access,
    },
    os::{log::OrWarn, process, system},
    scheduler,
};

/// Who ends a grant.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The scheduler, or the job's owner, says that it has just ended.
    Epilog,
    Admin,
    /// A later hook found the job gone.
    WithoutEpilog,
    /// Its own prolog, before the job has used it.
    TakenBack,
}

/// Ends the job's grant, if it has one.
pub fn release(host: &mut Host, key: &JobKey, ending: Ending) -> Result<Option<Summary>> {
    host.remove_empty_fences();
    recovery::restore_missing_state(host)?;
    let Some(grant) = wait_and_take_over(host, key)? else {
        return Ok(None);
    };
    let summary = clean_up(host, &grant, ending)?;
    // The driver is running anyway.
    reclaim(host)
        .and_then(|()| compute_mode::restore_all(host))
        .or_warn("what other jobs left is left to the next hook");
    Ok(Some(summary))
}

/// Waits while another hook is at work on the job's grant. `None` if there is none, or no more.
fn wait_and_take_over(host: &Host, key: &JobKey) -> Result<Option<Grant>> {
    let Some(mut grant) = host.state()?.grant_of(key).cloned() else {
        return Ok(None);
    };
    loop {
        if grant.phase.actor().is_some_and(|actor| actor != host.me && process::is_alive(actor)) {
            ensure!(host.pause(host.deadline), "another hook is still at work on {key}");
        } else if let Some(taken) = take_over(host, &grant)? {
            return Ok(Some(taken));
        }
        match host.state()?.grant_of(key) {
            Some(current) if current.since == grant.since => grant = current.clone(),
            // A grant from another time belongs to the job's next run.
            _ => return Ok(None),
        }
    }
}

pub fn is_abandoned(grant: &Grant) -> bool {
    match grant.phase.actor() {
        Some(actor) => !process::is_alive(actor),
        None => !members::still_runs(grant),
    }
}

/// Cleans up after jobs that had no epilog, and after hooks that were killed.
pub fn reclaim(host: &mut Host) -> Result<()> {
    recovery::restore_missing_state(host)?;
    for grant in host.state()?.grants.iter().filter(|grant| is_abandoned(grant)) {
        // A clean-up that runs out of time would leave the job's processes with no owner.
        if Instant::now() + host.config.timeout() / 4 > host.deadline {
            break;
        }
        // From inside another job's fence, this job's leftovers can't be seen.
        let view = host.machine.view();
        if grant.gpus.is_empty()
            || grant.gpus.iter().any(|gpu| view.of_minor(gpu.minor) != Access::Denied)
        {
            reclaim_one(host, grant)?;
        }
    }
    Ok(())
}

/// A requeued job comes back under its id, and its last run may have had no epilog. The job's
/// files are the new run's, so only processes can keep the old one alive.
pub(super) fn reclaim_earlier_runs(host: &mut Host, key: &JobKey) -> Result<()> {
    for grant in &host.state()?.grants {
        let is_earlier_run = key.same_job(&grant.key) && !key.means(&grant.key);
        if is_earlier_run && grant.phase == Phase::Active && !members::has_processes(grant) {
            reclaim_one(host, grant)?;
        }
    }
    Ok(())
}

/// For a job that its scheduler has dropped, and that keeps its GPUs while it runs on.
pub fn mark_forgotten(host: &Host, grant: &Grant) -> Result<()> {
    host.store.update_state(|state| {
        if let Some(grant) = state.with_nonce(&grant.nonce) {
            grant.is_forgotten = true;
        }
    })
}

/// For a grant whose job is known to have gone.
pub fn reclaim_one(host: &mut Host, grant: &Grant) -> Result<()> {
    if let Some(grant) = take_over(host, grant)? {
        clean_up(host, &grant, Ending::WithoutEpilog)?;
    }
    Ok(())
}

/// `None` if the grant has changed since it was `seen`.
fn take_over(host: &Host, seen: &Grant) -> Result<Option<Grant>> {
    // The node check may have taken a sample since.
    let is_as_seen =
        |grant: &Grant| Grant { meters: seen.meters.clone(), ..grant.clone() } == *seen;
    host.store.update_state(|state| {
        let grant = state.grants.iter_mut().find(|grant| is_as_seen(grant))?;
        if matches!(grant.phase, Phase::Claiming(_)) {
            // The job was never told of these GPUs, so nothing on them is its to end.
            grant.anchors.clear();
        }
        (grant.nonce, grant.phase) = (host.nonce(), Phase::Cleaning(host.me));
        Some(grant.clone())
    })
}

fn clean_up(host: &mut Host, grant: &Grant, ending: Ending) -> Result<Summary> {
    // First, or what the job left could start new workers while we end the old ones.
    fencing::seal(host, grant);
    let known = host.ledger().unwrap_or_default();
    let mut answering = grant.gpus.clone();
    answering.retain(|id| !host.keeps_away_from(id.card(), &known));
    if !answering.is_empty() {
        host.start_driver_on(&answering);
    }
    let inventory = host.stored_inventory().or_warn("cleaning up without the inventory");
    let inventory = inventory.flatten().unwrap_or_default();
    let log = host.judge_kernel_log(&inventory).or_warn("cleaning up without the kernel log");
    let log = log.flatten().unwrap_or_default();
    // Before the ledger is read, since this may put a card in doubt. A failure shows in each reading.
    if !answering.is_empty() {
        let _ = host.driver_info();
    }
    let ledger = host.ledger().or_warn("cleaning up without the quarantines").unwrap_or_default();
    let (view, state) = (host.machine.view(), host.state()?);

    // The inventory may lack them: it isn't stored from a partial view, or on a full disk.
    let stand_ins: Vec<Card> = grant.gpus.iter().map(Card::of).collect();
    let can_read = |host: &Host, id: &GpuId| {
        !host.keeps_away_from(id.card(), &ledger) && view.of_minor(id.minor) != Access::Denied
    };
    let wanted =
        grant.gpus.iter().filter(|id| can_read(host, id)).map(|id| (id.clone(), Depth::AfterJob));
    let mut gpus: Vec<ReleasedGpu> = host.with_readings(wanted.collect(), |host| {
        let examine = |(id, stand_in)| {
            let gpu = inventory.gpu(id).unwrap_or_else(|| Gpu::alone(id, stand_in));
            let mut summary = GpuSummary::new(id, grant, &log);
            let examined = can_read(host, id).then(|| host.examine(&gpu, &ledger, Depth::AfterJob));
            summary.add_findings(examined.as_ref().map_or(&[], |it| &it.findings));
            let reading = examined.and_then(|it| it.reading.ok());
            ReleasedGpu { gpu, reading, summary, saw_kill: false }
        };
        grant.gpus.iter().zip(&stand_ins).map(examine).collect()
    });
    host.save_ecc_counts(
        &ledger,
        gpus.iter().filter_map(|released| Some((&released.gpu.id, released.reading.as_ref()?))),
    );

    let mut statement = measure(host, grant, &gpus, ending);

    let other_grants: Vec<&Grant> =
        state.grants.iter().filter(|other| other.nonce != grant.nonce).collect();
    let end = if ending == Ending::Epilog { JobEnd::JustNow } else { JobEnd::Unknown };
    leftovers::clear(host, &EndedJob { grant, other_grants: &other_grants, end }, &mut gpus);
    for released in &mut gpus {
        prove_after_trouble(host, &inventory, &ledger, released, ending)
            .or_warn(format_args!("the CUDA proof of {} is left undone", released.gpu.id));
    }

    for (gpu, released) in statement.gpus.iter_mut().zip(&gpus) {
        gpu.remarks.extend(released.summary.remarks());
    }
    // A job that was cut short, or met a fault, might have used the rest later.
    let has_run_its_course = matches!(ending, Ending::Epilog | Ending::WithoutEpilog)
        && gpus.iter().all(|released| released.summary.trouble.is_empty());
    let has_remarks = gpus.iter().any(|released| !released.summary.remarks().is_empty());
    let summary = Summary {
        has_incident: has_remarks,
        ..summarise(host, grant, statement, has_run_its_course)
    };
    let may_have_late_epilog = ending == Ending::WithoutEpilog && !grant.key.is_by_hand();
    if may_have_late_epilog && !grant.key.is_upkeep() && summary.is_for_job(host.config.job_summary)
    {
        host.store
            .leave_summary(&grant.key, &summary)
            .or_warn("a late epilog will have no summary");
    }
    restore_modes_and_let_go(host, grant, &state, &gpus)?;
    if !grant.key.is_upkeep() {
        let how = match ending {
            Ending::Epilog => "",
            Ending::TakenBack => "taken back; ",
            Ending::Admin => "by an admin; ",
            Ending::WithoutEpilog => "found with no epilog; ",
        };
        let message = format!("{how}{}", summary.in_one_line());
        let Statement { host: name, gpus, .. } = &summary.statement;
        let event = Event::of_grant(Kind::Release, Timestamp::now(), grant, message);
        let event = Event { host: Some(name.clone()), ..event };
        host.record(&event.with_uses(gpus));
    }
    Ok(summary)
}

fn summarise(host: &Host, grant: &Grant, statement: Statement, may_advise: bool) -> Summary {
    let is_partial = grant.has_other_hosts();
    let advice = statement::advice(&statement, host.config.min_gpus as usize)
        .filter(|_| may_advise && !is_partial);
    Summary {
        statement,
        short_id: scheduler::short_id(&grant.key).to_owned(),
        is_partial,
        advice,
        has_incident: false,
    }
}

fn measure(host: &mut Host, grant: &Grant, gpus: &[ReleasedGpu], ending: Ending) -> Statement {
    let (mut grant, now) = (grant.clone(), Timestamp::now());
    let last_look = grant.meters.values().map(|meter| meter.sums.last_look).max().unwrap_or(0);
    // The time since a job went would count as the job's.
    let may_be_long_gone =
        ending == Ending::WithoutEpilog && grant.age_at(now) > last_look + LONGEST_GAP;
    if !may_be_long_gone {
        let read = gpus.iter().filter_map(|it| Some((&it.gpu, it.reading.as_ref()?)));
        metering::finish(host, &mut grant, &read.collect::<Vec<_>>(), now);
    }
    let gpus: Vec<Gpu> = gpus.iter().map(|released| released.gpu.clone()).collect();
    for Gpu { id, .. } in &gpus {
        if let Some(slowed) = grant.meters.get(&id.uuid).and_then(figures::slowed_enough_to_tell) {
            let remedy = health::or_accept(id, "check its cooling and power");
            let warning = Finding::warning(format!("it was {slowed} under {}", grant.key), remedy);
            host.raise(host.concern(Topic::Slowed, Some(id.card()), &warning));
        }
    }
    summary::statement_of(&grant, &gpus, system::host_name(), now)
}

/// After an Xid or a KILL. A hook that has another job to start leaves it to the node check.
fn prove_after_trouble(
    host: &mut Host,
    inventory: &Inventory,
    ledger: &Ledger,
    released: &mut ReleasedGpu,
    ending: Ending,
) -> Result<()> {
    let gpu = &released.gpu;
    if released.saw_kill {
        host.owe_proof(&gpu.id, "a process on it was killed");
    } else if ledger.concern(Topic::Unproven, Some(gpu.id.card())).is_none() {
        return Ok(());
    }
    if matches!(ending, Ending::Epilog | Ending::Admin)
        && host.mode().limits_too_low().is_none()
        && released.reading.is_some()
        && host.ledger()?.quarantine_of(&gpu.id).is_none()
        && let Proof::Failed(finding) = proof::run(host, inventory, gpu)?
    {
        released.summary.trouble.push(format!("afterwards, {}", finding.reason));
    }
    Ok(())
}

fn restore_modes_and_let_go(
    host: &mut Host,
    grant: &Grant,
    state: &State,
    gpus: &[ReleasedGpu],
) -> Result<()> {
    let mut restored = Vec::new();
    for ReleasedGpu { gpu, reading, .. } in gpus {
        // Sharers who leave together each find the others cleaning, so at least one restores.
        let is_last_holder = state.holders(&gpu.id).all(|holder| holder.phase.is_cleaning());
        if let Some(baseline) = state.baselines.get(&gpu.id.uuid)
            && is_last_holder
            && reading.is_some()
            && compute_mode::restore(host, baseline)
        {
            restored.push(&gpu.id.uuid);
        }
    }
    host.store.update_state(|state| {
        state.remove(&grant.nonce);
        state.baselines.retain(|uuid, _| !restored.contains(&uuid));
    })
}
