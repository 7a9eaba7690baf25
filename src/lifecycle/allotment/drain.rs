//! Draining the node for a GPU that won't do, and putting it back once we have seen that cured.

use std::{
    cell::LazyCell,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;

use super::extend_deadline;
use crate::{
    decide::drain::{Action, Look, reason_for},
    lifecycle::{host::Host, occupants},
    model::{
        drain::{Cause, Drain, Service, Standing},
        inventory::{Gpu, Inventory},
        outcome::{Culprit, Denial},
        roster::Roster,
        survey::{GpuState, Survey},
    },
    os::log::{self, OrWarn},
    scheduler::allotter::Daemon,
};

/// For the scheduler to hear that a prolog has failed. Were the node back in by then, it would
/// drain it for a reason of its own.
const TIME_TO_FAIL: Duration = Duration::from_secs(2);

fn cause(host: &Host, culprit: Culprit, reason: String) -> Cause {
    let (since, boot) = (Timestamp::now(), host.store.boot().to_owned());
    Cause { culprit, reason, since, boot, standing: Standing::Found }
}

fn cause_in(host: &Host, gpu: &Gpu, reason: &str) -> Cause {
    let reason = format!("{} at {}: {reason}", gpu.id, gpu.id.pci);
    cause(host, Culprit::Card(gpu.id.card().clone()), reason)
}

fn finding(found: Vec<Cause>) -> Look {
    Look { began: Timestamp::now(), found, cured: Vec::new() }
}

/// For a job that is being turned away, whatever an admin has accepted.
pub(super) fn for_job(host: &Host, daemon: &dyn Daemon, denial: &Denial) -> Result<()> {
    let found = cause(host, denial.culprit.clone(), denial.reason.clone());
    act(host, daemon, &finding(vec![Cause { standing: Standing::MetByJob, ..found }]))
}

/// For what a prolog or an epilog has found. It calls no driver.
pub(in crate::lifecycle) fn for_quarantines(host: &Host, daemon: &dyn Daemon, roster: &Roster) {
    let ledger = host.ledger().unwrap_or_default();
    if ledger.quarantine.is_empty() {
        return;
    }
    let inventory = host.cards_without_driver();
    let of_gpu = |gpu: &Gpu| {
        let quarantine = roster.entry_of(gpu).and(ledger.quarantine_of(&gpu.id))?;
        Some(cause_in(host, gpu, &format!("quarantined, {}", quarantine.reason)))
    };
    let found = inventory.gpus().iter().filter_map(of_gpu).collect();
    act(host, daemon, &finding(found)).or_warn("the node is not drained");
}

/// For the node check, whose survey `began` then. `roster` is `None` if it is unknown.
pub(in crate::lifecycle) fn for_survey(
    host: &Host,
    daemon: &dyn Daemon,
    roster: Option<&Roster>,
    survey: &Survey,
    began: Timestamp,
) {
    let mut look = Look { began, ..finding(Vec::new()) };
    if survey.trouble.is_empty() {
        look.cured.push(Culprit::Hooks);
    }
    let offers_nvidia = roster.map_or(survey.expects_gpus, Roster::has_nvidia);
    if survey.node_faults.is_empty() {
        look_at_gpus(host, daemon, roster, survey, &mut look);
    } else if offers_nvidia {
        look.found.push(cause(host, Culprit::Driver, survey.node_faults.join("; ")));
    }
    act(host, daemon, &look).or_warn("the node's state is left to the next check");
}

fn look_at_gpus(
    host: &Host,
    daemon: &dyn Daemon,
    roster: Option<&Roster>,
    survey: &Survey,
    look: &mut Look,
) {
    // A card that has gone may have lost its minor, by which the roster knew it.
    let has_gaps = roster.is_none_or(|roster| !roster.unmatched(&survey.inventory).is_empty());
    if has_gaps && survey.inventory.unidentified() > 0 {
        let reason = "the driver counts a card that it can't name".to_owned();
        look.found.push(cause(host, Culprit::Driver, reason));
    }
    let is_offered = |gpu: &Gpu| match roster {
        Some(roster) => roster.entry_of(gpu).is_some() || (has_gaps && gpu.card.lost),
        None => !gpu.is_mig_parent() && !host.config.excludes(&gpu.id),
    };
    let allocated = LazyCell::new(|| daemon.list_allocated_gpus(host.deadline).unwrap_or_default());
    let mut unread = Vec::new();
    for (gpu, surveyed) in survey.rows().filter(|(gpu, _)| is_offered(gpu)) {
        let sharing = roster.and_then(|roster| roster.entry_of(&gpu)).map(|entry| entry.sharing);
        let obstacle = occupants::obstacle(host, &gpu, surveyed, sharing);
        // A job may use its GPU through ssh before its prolog has run here. That prolog decides.
        let is_allocated = || {
            allocated.iter().any(|number| {
                roster.and_then(|roster| roster.get(*number)).is_some_and(|entry| entry.is(&gpu))
            })
        };
        let is_undecided =
            obstacle.is_some() && surveyed.state == GpuState::Occupied && is_allocated();
        match obstacle {
            Some(reason) if !is_undecided => look.found.push(cause_in(host, &gpu, &reason)),
            None if surveyed.reading.is_some() => {}
            Some(_) | None => unread.push(Culprit::Card(gpu.id.card().clone())),
        }
    }
    // With one of our files damaged, a quarantine or a grant may have been missed.
    if survey.trouble.is_empty() {
        let mut cured = known_causes(host, daemon);
        cured.retain(|known| {
            !unread.contains(&known.culprit)
                && look.found.iter().all(|found| found.culprit != known.culprit)
                && !is_missing(&known.culprit, &survey.inventory, has_gaps)
        });
        look.cured.extend(cured.into_iter().map(|cause| cause.culprit));
    }
}

/// A card that is no longer here is cured only if nothing is missing in its place.
fn is_missing(culprit: &Culprit, inventory: &Inventory, has_gaps: bool) -> bool {
    let Culprit::Card(uuid) = culprit else {
        return false;
    };
    has_gaps && inventory.cards.iter().all(|card| card.uuid != *uuid)
}

fn known_causes(host: &Host, daemon: &dyn Daemon) -> Vec<Cause> {
    let mut drains = host.store.drains.read().unwrap_or_default().into_iter();
    drains
        .find(|drain| drain.node == daemon.node_name())
        .map(|drain| drain.causes)
        .unwrap_or_default()
}

/// Whether we mean the node to be drained.
pub fn is_wanted(host: &Host, daemon: &dyn Daemon) -> bool {
    known_causes(host, daemon).iter().any(|cause| cause.standing != Standing::Accepted)
}

/// Hooks take turns here, under a lock of its own, so that none undrains what another just drained.
fn act(host: &Host, daemon: &dyn Daemon, look: &Look) -> Result<()> {
    if host.mode().is_dry_run() || !look.changes(&known_causes(host, daemon)) {
        return Ok(());
    }
    let (node, deadline) = (daemon.node_name(), extend_deadline(host));
    let mut told = None;
    let saved = host.store.drains.update(|drains| {
        let at = drains.iter().position(|drain| drain.node == node);
        let mut causes = at.map(|at| drains.remove(at).causes).unwrap_or_default();
        told = Some(tell_scheduler(daemon, look, &mut causes, deadline));
        if !causes.is_empty() {
            drains.push(Drain { node: node.to_owned(), causes });
        }
    });
    saved.or_warn("an admin will have to end this drain");
    told.unwrap_or_else(|| tell_scheduler(daemon, look, &mut Vec::new(), deadline))
}

fn service(daemon: &dyn Daemon, known: &[Cause], deadline: Instant) -> Result<Service> {
    daemon.service((!known.is_empty()).then(|| reason_for(known)).as_deref(), deadline)
}

/// The scheduler drains a node whose epilog fails, but keeps any reason that it has already. So
/// the site's fault would be hidden behind ours, and undrained with it.
pub(in crate::lifecycle) fn for_site(host: &Host, daemon: &dyn Daemon) -> Result<()> {
    let (known, deadline) = (known_causes(host, daemon), extend_deadline(host));
    if !known.is_empty() && service(daemon, &known, deadline)? == Service::DrainedByUs {
        daemon.blame_site(deadline)?;
    }
    Ok(())
}

/// `known` changes only if the scheduler has been told.
fn tell_scheduler(
    daemon: &dyn Daemon,
    look: &Look,
    known: &mut Vec<Cause>,
    deadline: Instant,
) -> Result<()> {
    if known.iter().any(|cause| cause.standing == Standing::MetByJob && look.cures(cause)) {
        let newest = known.iter().map(|cause| cause.since).max().unwrap_or(look.began);
        sleep(TIME_TO_FAIL.saturating_sub(Timestamp::now().duration_since(newest).unsigned_abs()));
    }
    let (mut causes, action) = look.decide(known, service(daemon, known, deadline)?);
    match action {
        Some(Action::Drain(reason)) => {
            daemon.drain(&reason, deadline)?;
            log::warn(&format!("drained {}: {reason}", daemon.node_name()));
        }
        Some(Action::Undrain) => {
            daemon.undrain(deadline)?;
            log::info(&format!("undrained {}", daemon.node_name()));
        }
        None => {}
    }
    // Waiting for the lock and for the scheduler may have taken long.
    for cause in causes.iter_mut().filter(|cause| look.found.contains(cause)) {
        cause.since = Timestamp::now();
    }
    *known = causes;
    Ok(())
}
