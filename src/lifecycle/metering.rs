//! Looking at what jobs do with their GPUs: from the node check, from the job, and at its end.

use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;

use super::host::Host;
use crate::{
    decide::{
        figures,
        metering::{self, Circumstance, Look},
        summary,
    },
    model::{
        event::{Event, Kind},
        grant::{Grant, Phase},
        ids::GpuId,
        inventory::Gpu,
        job::JobKey,
        meter::{Activity, Meter},
        reading::Reading,
        state::State,
        survey::{Liveness, Survey, Surveyed, User},
        tenure::Tenure,
        text::{joined, span},
        usage::{GpuUse, Statement},
    },
    os::{log::OrWarn, system},
    scheduler::{
        self,
        allotter::{Daemon, RunState},
        call::Node,
    },
};

/// Asks the driver what has been done on those of `gpus` that have a meter.
fn looks<'a>(
    host: &mut Host,
    grant: &Grant,
    gpus: &[(&'a Gpu<'a>, &'a Reading)],
    time: Timestamp,
) -> Vec<Look<'a>> {
    let (at, origin) = (grant.age_at(time), grant.since.as_microsecond());
    let mut looks = Vec::new();
    for (gpu, reading) in gpus {
        let Some(meter) = grant.meters.get(&gpu.id.uuid) else {
            continue;
        };
        // The driver has no such figures for a MIG instance, and after a hang it is not asked again.
        let mut activity = Activity::default();
        if gpu.id.part_of.is_none() && host.session.is_started() && !host.is_avoided(&gpu.id) {
            let since = metering::records_since(meter, origin);
            activity = host.session.activity(&gpu.id, since).unwrap_or_default();
        }
        let circumstance = Circumstance::Running;
        looks.push(Look { gpu, at, origin, reading, activity, circumstance, sees_ended: false });
    }
    let shows_ended = |look: &Look| look.activity.records.as_ref().is_some_and(|it| it.shows_ended);
    let sees_ended = looks.iter().any(shows_ended) || system::sees_every_process();
    looks.iter_mut().for_each(|look| look.sees_ended = sees_ended);
    looks
}

fn observe(grant: &mut Grant, looks: &[Look]) {
    for look in looks {
        if let Some(meter) = grant.meters.get_mut(&look.gpu.id.uuid) {
            metering::observe(meter, look);
        }
    }
}

/// The last look, which only `grant` learns of.
pub(super) fn finish(
    host: &mut Host,
    grant: &mut Grant,
    gpus: &[(&Gpu, &Reading)],
    now: Timestamp,
) {
    let mut looks = looks(host, grant, gpus, now);
    looks.iter_mut().for_each(|look| look.circumstance = Circumstance::JustEnded);
    observe(grant, &looks);
}

/// For the job itself. It changes nothing.
pub fn so_far(host: &mut Host, survey: &Survey, grant: &Grant) -> Statement {
    let (mut grant, now, gpus) = (grant.clone(), Timestamp::now(), survey.inventory.gpus());
    let looks = surveyed_looks(host, survey, &gpus, &grant, now);
    observe(&mut grant, &looks);
    summary::statement_of(&grant, &survey.inventory.gpus_of(&grant.gpus), survey.host.clone(), now)
}

/// With their figures as of the last node check.
pub fn visit_running_jobs(host: &Host, visit: &mut dyn FnMut(&Tenure)) -> Result<()> {
    let (inventory, now) = (host.cards_without_driver(), Timestamp::now());
    for grant in host.state()?.grants.iter().filter(|grant| grant.phase == Phase::Active) {
        let gpus = inventory.gpus_of(&grant.gpus);
        let statement = summary::statement_of(grant, &gpus, system::host_name(), now);
        let uuids: Vec<&str> = gpus.iter().map(|gpu| gpu.id.uuid.as_str()).collect();
        visit(&Tenure::of_running_job(&statement, &grant.owner, &uuids));
    }
    Ok(())
}

/// `gpus` are all of the survey's.
fn surveyed_looks<'a>(
    host: &mut Host,
    survey: &'a Survey,
    gpus: &'a [Gpu<'a>],
    grant: &Grant,
    time: Timestamp,
) -> Vec<Look<'a>> {
    let held = || gpus.iter().zip(&survey.gpus).filter(|(gpu, _)| grant.gpus.contains(&gpu.id));
    let read = held().filter_map(|(gpu, surveyed)| Some((gpu, surveyed.reading.as_ref()?)));
    let mut looks = looks(host, grant, &read.collect::<Vec<_>>(), time);
    for (gpu, surveyed) in held() {
        if let Some(look) = looks.iter_mut().find(|look| look.gpu.id == gpu.id) {
            look.circumstance = circumstance(host, grant, surveyed);
        }
    }
    looks
}

fn circumstance(host: &Host, grant: &Grant, gpu: &Surveyed) -> Circumstance {
    // The job's owner may have logged in to use its GPUs.
    let is_anothers =
        |user: &User| user.job.is_some() || user.user.as_ref().is_some_and(|it| *it != grant.owner);
    let is_stopped = |user: &User| host.machine.process(user.pid).is_some_and(|it| it.stopped);
    if gpu.holders.len() > 1 || gpu.intruders().any(is_anothers) {
        Circumstance::Disturbed
    } else if gpu.holders.iter().any(|holder| holder.liveness == Liveness::Suspended)
        || (!gpu.users.is_empty() && gpu.users.iter().all(is_stopped))
    {
        Circumstance::Suspended
    } else {
        Circumstance::Running
    }
}

/// For the node check: one look at every job. `daemon` is the allotter that started the check.
pub(super) fn sample_all(
    host: &mut Host,
    survey: &mut Survey,
    daemon: Option<&dyn Daemon>,
) -> Result<()> {
    let (now, gpus) = (Timestamp::now(), survey.inventory.gpus());
    let deadline = host.query_deadline();
    let mut all_looks = Vec::new();
    for grant in host.state()?.grants.iter().filter(|grant| grant.phase == Phase::Active) {
        let mut looks = surveyed_looks(host, survey, &gpus, grant, now);
        let is_allotted = scheduler::adapter(grant.key.scheduler).allotter.is_some();
        let is_still = |look: &Look| look.activity.percent_now == Some(0);
        if is_allotted && !looks.is_empty() && looks.iter().all(is_still) {
            // It may freeze a job, which then shows no stopped process.
            let circumstance =
                match daemon.map(|daemon| daemon.query_run_state(&grant.key, deadline)) {
                    Some(Ok(RunState::Suspended)) => Circumstance::Suspended,
                    Some(Ok(_)) | None => Circumstance::Running,
                    Some(Err(_)) => Circumstance::Unclear,
                };
            for look in looks.iter_mut().filter(|look| look.circumstance == Circumstance::Running) {
                look.circumstance = circumstance;
            }
        }
        all_looks.extend((!looks.is_empty()).then(|| (grant.nonce.clone(), looks)));
    }
    if all_looks.is_empty() {
        return Ok(());
    }
    let limit = u64::from(host.config.idle_minutes) * 60_000;
    let add_looks = |state: &mut State| {
        let mut events = Vec::new();
        for (nonce, looks) in &all_looks {
            if let Some(grant) = state.with_nonce(nonce) {
                observe(grant, looks);
                events.extend(idle_event(grant, limit, now));
            }
        }
        (events, state.grants.clone())
    };
    let (events, grants) = host.store.update_state(add_looks)?;
    for event in events {
        let name = event.key().and_then(|job| exact_name(&job, daemon, deadline));
        host.record(&Event { name, ..event });
    }
    for gpu in &mut survey.gpus {
        for holder in &mut gpu.holders {
            if let Some(sampled) = grants.iter().find(|grant| grant.nonce == holder.grant.nonce) {
                holder.grant.meters.clone_from(&sampled.meters);
            }
        }
    }
    Ok(())
}

/// To an allotter, the id of an array's last task means the whole array.
fn exact_name(job: &JobKey, daemon: Option<&dyn Daemon>, deadline: Instant) -> Option<String> {
    if scheduler::adapter(job.scheduler).allotter.is_none() {
        return Some(job.id.clone());
    }
    daemon?.name_of(&job.id, deadline).or_warn("an idle event lacks the job's name")
}

/// Once a GPU has been idle for `limit`, unless that is 0. It names all of the job's that have.
fn idle_event(grant: &mut Grant, limit: u64, now: Timestamp) -> Option<Event> {
    let age = grant.age_at(now);
    let idle_time = |meter: &Meter| {
        let time = age.saturating_sub(meter.sums.idle_since?);
        (limit > 0 && time >= limit && meter.sums.last_look == age).then_some(time)
    };
    let (mut idle, mut uses, mut is_news, mut shortest) = (Vec::new(), Vec::new(), false, age);
    for gpu in &grant.gpus {
        if let Some(meter) = grant.meters.get_mut(&gpu.uuid)
            && let Some(time) = idle_time(meter)
        {
            is_news |= !std::mem::replace(&mut meter.sums.idleness_is_told, true);
            shortest = shortest.min(time);
            idle.push(gpu.clone());
            uses.push(GpuUse { figures: figures::of(meter, age), ..GpuUse::default() });
        }
    }
    let labels = joined(idle.iter().map(|gpu: &GpuId| &gpu.label), ",");
    let (time, held) = (span(shortest as i64 / 1000), grant.gpus.len());
    let message = format!("GPU {labels} of the job's {held} here: idle for {time}");
    let event = Event::new(Kind::Idle, now, &idle, message).of_job(&grant.key, Some(&grant.owner));
    let event = Event { run: grant.key.run.clone(), held: Some(held), ..event };
    is_news.then(|| event.with_uses(&uses))
}
