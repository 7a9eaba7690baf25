//! Making claimed GPUs ready for their job: check each, then set its mode and clear its counters.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{claim::Claim, host::Host, occupants};
use crate::{
    decide::{
        health, metering,
        occupancy::{self, Occupancy},
    },
    model::{
        event::{Event, Kind},
        ids::{GpuId, Uuid},
        inventory::Gpu,
        job::{Job, Shortfall},
        ledger::Ledger,
        meter::Meter,
        outcome::Denial,
        reading::{Change, Depth, Failure, Mode, Reading},
        state::{Baseline, State},
    },
    os::log::OrWarn,
};

pub enum Readiness {
    Ready(Prepared),
    /// Some GPU is now withheld or quarantined.
    Unfit,
    /// The inventory no longer describes this GPU.
    Changed(Uuid),
}

#[derive(Default)]
pub struct Prepared {
    pub meters: BTreeMap<Uuid, Meter>,
    pub warnings: Vec<String>,
    /// Under [`Shortfall::Warn`], what would otherwise have turned the job away.
    pub shortfalls: Vec<String>,
}

/// `others` is the state without this claim.
pub fn prepare(
    host: &mut Host,
    claim: &mut Claim,
    gpus: &[Gpu],
    others: &State,
) -> Result<Readiness, Denial> {
    // Read after the claim, so that what an epilog quarantined before it let go is in it.
    let ledger = host.ledger().map_err(Denial::fault)?;
    if gpus.iter().any(|gpu| ledger.quarantine_of(&gpu.id).is_some()) {
        return Ok(Readiness::Unfit);
    }
    // Found just now, as the driver started.
    if let Some(gpu) = gpus.iter().find(|gpu| host.keeps_away_from(gpu.id.card(), &ledger)) {
        let reason = ledger.doubt_of(gpu.id.card()).map(|doubt| doubt.reason.clone());
        claim.withheld.insert(gpu.id.uuid.clone(), reason.unwrap_or_default());
        return Ok(Readiness::Unfit);
    }
    let mut prepared = Prepared::default();
    let mut fit: Vec<(&Gpu, Reading)> = Vec::new();
    // One GPU has no use for its links.
    let depth = if gpus.len() > 1 && gpus.iter().any(|it| it.instance.is_none()) {
        Depth::Links
    } else {
        Depth::BeforeJob
    };
    let examine_all =
        |host: &mut Host| Vec::from_iter(gpus.iter().map(|it| host.examine(it, &ledger, depth)));
    let all =
        host.with_readings(gpus.iter().map(|gpu| (gpu.id.clone(), depth)).collect(), examine_all);
    for (gpu, examined) in gpus.iter().zip(all) {
        let unfit = examined.unfit().map(|finding| finding.reason.clone());
        let reading = match examined.reading {
            Ok(reading) => reading,
            Err(Failure::Changed) => return Ok(Readiness::Changed(gpu.id.uuid.clone())),
            Err(failure @ (Failure::NoDriver(_) | Failure::Stalled(_))) => {
                return Err(Denial::of_driver(failure));
            }
            Err(failure) => {
                claim.withheld.insert(gpu.id.uuid.clone(), unfit.unwrap_or(failure.to_string()));
                continue;
            }
        };
        let in_the_way = || match claim.job.shortfall {
            Shortfall::TurnAway => obstacle(host, claim.job, gpu, &reading, others),
            Shortfall::WarnOfOccupants if others.is_held(&gpu.id) => {
                obstacle(host, claim.job, gpu, &reading, others)
            }
            Shortfall::Warn { .. } if others.is_held(&gpu.id) => None,
            Shortfall::WarnOfOccupants | Shortfall::Warn { .. } => {
                let has_server = claim.job.shortfall == Shortfall::Warn { has_server: true };
                let mut occupants = occupants::of(host, gpu, &reading);
                if claim.job.has_started {
                    let get_user = |pid| host.machine.process(pid)?.user();
                    occupants.retain(|occupant| {
                        get_user(occupant.process.pid).as_ref() != Some(&claim.job.owner)
                    });
                }
                match occupancy::judge(gpu, &reading, &occupants, has_server) {
                    Occupancy::Empty => None,
                    Occupancy::Bearable(reason) => {
                        prepared.shortfalls.push(format!("{}: {reason}", gpu.id));
                        None
                    }
                    Occupancy::Unusable(reason) => Some(reason),
                }
            }
        };
        if let Some(reason) = unfit.or_else(in_the_way) {
            claim.withheld.insert(gpu.id.uuid.clone(), reason);
            continue;
        }
        for finding in &examined.findings {
            prepared.warnings.push(format!("{}: {}", gpu.id, finding.reason));
        }
        fit.push((gpu, reading));
    }
    host.save_ecc_counts(&ledger, fit.iter().map(|(gpu, reading)| (&gpu.id, reading)));
    if fit.len() < gpus.len() {
        return Ok(Readiness::Unfit);
    }

    for (gpu, reading) in &fit {
        if !claim.job.request.share && !others.is_held(&gpu.id) {
            prepared.meters.insert(gpu.id.uuid.clone(), metering::start(reading));
        }
    }

    // Whoever joins a shared GPU, or has only an instance of a card, changes nothing on it.
    fit.retain(|(gpu, _)| gpu.instance.is_none() && !others.is_held(&gpu.id));
    if let Some((gpu, reason)) = set_modes(host, claim, &fit, others, &mut prepared.shortfalls)? {
        claim.withheld.insert(gpu, reason);
        return Ok(Readiness::Unfit);
    }
    for (gpu, reading) in &fit {
        if claim.job.request.reseterr
            && let Err(error) = reset_errors(host, claim.job, &gpu.id, reading)
        {
            let warning = format!("{}: its error counters were not cleared: {error:#}", gpu.id);
            prepared.warnings.push(warning);
        }
    }
    Ok(Readiness::Ready(prepared))
}

/// The job's mode, else the site's, else the one that an earlier job's epilog failed to restore.
fn wanted_mode(
    host: &Host,
    job: &Job,
    gpu: &GpuId,
    now: Option<Mode>,
    others: &State,
) -> Option<Mode> {
    if job.scheduler_sets_mode {
        let unbarred =
            if now == Some(Mode::Prohibited) { others.mode_before_bar(gpu) } else { None };
        return job.request.mode.or(unbarred);
    }
    let baseline = others.baselines.get(&gpu.uuid).map(|baseline| baseline.mode);
    job.request.mode_or(host.config.default_mode.0).or(baseline)
}

/// Why a healthy GPU still won't do for this job.
fn obstacle(
    host: &Host,
    job: &Job,
    gpu: &Gpu,
    reading: &Reading,
    others: &State,
) -> Option<String> {
    let wanted = wanted_mode(host, job, &gpu.id, reading.mode, others);
    if !others.is_held(&gpu.id) {
        let describe = |pid| host.machine.describe_process(pid);
        return health::of_idle(gpu, reading, wanted, describe).map(|finding| finding.reason);
    }
    match (wanted, reading.mode) {
        (Some(wanted), Some(now)) if wanted != now && gpu.instance.is_none() => {
            Some(format!("shared with a job that has it in {now} mode"))
        }
        _ => None,
    }
}

struct ModeChange<'a> {
    gpu: &'a GpuId,
    from: Option<Mode>,
    to: Mode,
}

/// Stops at a GPU that does not take its mode, and returns it with the reason.
fn set_modes(
    host: &mut Host,
    claim: &mut Claim,
    gpus: &[(&Gpu, Reading)],
    others: &State,
    shortfalls: &mut Vec<String>,
) -> Result<Option<(Uuid, String)>, Denial> {
    let (job, mut changes) = (claim.job, Vec::new());
    for (gpu, reading) in gpus {
        let wanted = wanted_mode(host, job, &gpu.id, reading.mode, others);
        let Some(to) = wanted.filter(|to| reading.mode.unwrap_or(Mode::Shared) != *to) else {
            continue;
        };
        let is_in_use =
            !reading.residents.is_empty() || health::users(gpu, reading).next().is_some();
        if to == Mode::ExclusiveProcess && is_in_use {
            shortfalls.push(format!("{}: {to} mode is not set, since it is in use", gpu.id));
        } else {
            changes.push(ModeChange { gpu: &gpu.id, from: reading.mode, to });
        }
    }
    if !changes.is_empty() && !job.scheduler_sets_mode {
        // Before the change, so that a hook that is killed leaves a record of what to put back.
        host.store.update_state(|state| save_baselines(state, &changes)).map_err(Denial::fault)?;
    }
    for ModeChange { gpu, to, .. } in changes {
        match host.apply(gpu, Change::Mode(to)) {
            Ok(()) => {}
            Err(Failure::NoPermission) if job.shortfall.insists_on_request() => {
                let reason = format!("the driver won't set {to} mode on {gpu}; that takes root");
                // Other jobs still run, so it is the node's fault only if the site asks for the
                // mode.
                let is_sites = Some(to) == host.config.default_mode.0;
                return Err(if is_sites { Denial::fault(reason) } else { Denial::refused(reason) });
            }
            // The site's default is for the cards that have it.
            Err(Failure::Unsupported) => {
                let reason = format!("it has no {to} mode");
                if job.request.mode.is_some() && job.shortfall.insists_on_request() {
                    claim.lack_mode.push(gpu.uuid.clone());
                    return Ok(Some((gpu.uuid.clone(), reason)));
                }
                shortfalls.push(format!("{gpu}: {reason}"));
            }
            Err(failure) => {
                let finding = host.blame(gpu, &failure);
                let reason = format!("cannot set {to} mode: {}", finding.reason);
                if job.shortfall.insists_on_request()
                    || finding.calls_for_quarantine()
                    || finding.unresponsive
                {
                    return Ok(Some((gpu.uuid.clone(), reason)));
                }
                shortfalls.push(format!("{gpu}: {reason}"));
            }
        }
    }
    Ok(None)
}

/// A baseline that is there already is the older, and stays.
fn save_baselines(state: &mut State, changes: &[ModeChange]) {
    for ModeChange { gpu, from, .. } in changes {
        if let Some(mode) = *from {
            state
                .baselines
                .entry(gpu.uuid.clone())
                .or_insert(Baseline { gpu: (*gpu).clone(), mode });
        }
    }
}

/// The counters are on disk before they are cleared.
fn reset_errors(host: &mut Host, job: &Job, gpu: &GpuId, reading: &Reading) -> anyhow::Result<()> {
    let Some(ecc) = reading.ecc else {
        return Ok(());
    };
    if ecc.volatile == 0 && reading.corrected_ecc == Some(0) {
        return Ok(());
    }
    let counters = Event::of_gpu(Kind::Counters, Timestamp::now(), gpu, reading.ecc_in_words());
    host.record_evidence(&counters.of_job(&job.key, Some(&job.owner)))?;
    host.apply(gpu, Change::ClearVolatileEcc)?;
    if ecc.volatile > 0 {
        let start_from_zero = |ledger: &mut Ledger| {
            if let Some(seen) = ledger.ecc_seen.get_mut(gpu.card()) {
                seen.volatile = 0;
            }
        };
        host.store.update_ledger(start_from_zero).or_warn("the ECC counts are not saved");
    }
    Ok(())
}
