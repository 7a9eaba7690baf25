//! What a meter says.

use jiff::{SignedDuration, Timestamp};

use super::metering::has_missed_a_check;
use crate::model::{
    meter::{Meter, Sums},
    survey::{Holder, Liveness, Surveyed},
    text::span,
    usage::{Basis, Figures},
};

/// In points. The driver cuts each process's mean down to a whole number, and forgets processes.
const EXACT_WITHIN: u64 = 2;
const USEFUL_WITHIN: u64 = 10;

/// The figures for the first `age` milliseconds. If the last look was earlier, they lack the rest.
pub fn of(meter: &Meter, age: u64) -> Figures {
    let (sums, is_current) = (&meter.sums, meter.sums.looks > 0 && meter.sums.last_look >= age);
    let mean = mean(meter, is_current);
    let is_unused = mean.is_some_and(|(basis, ..)| basis == Basis::Unused);
    let seconds = |milliseconds: u64| (milliseconds + 500) / 1000;
    let idle = if is_unused {
        Some(age - sums.suspended)
    } else {
        (sums.samples > 0).then_some(sums.idle)
    };
    let energy = sums.energy_millijoules.zip(meter.energy_millijoules).filter(|_| is_current);
    Figures {
        utilization_percent: mean.map(|(_, percent, _)| percent.min(100) as u32),
        basis: mean.map(|(basis, ..)| basis),
        seen_seconds: mean.map(|(.., seen)| seconds(seen)),
        samples: (sums.samples > 0).then_some(sums.samples),
        peak_memory_mib: if is_unused { Some(0) } else { sums.peak_memory_mib },
        idle_seconds: idle.map(seconds),
        energy_wh: energy.map(|(now, before)| (now.saturating_sub(before) / 3600) as f64 / 1000.0),
        slowed_seconds: slowed(meter).filter(|_| is_current).map(|(seconds, _)| seconds),
    }
}

/// The least and the most that the driver's accounts allow, in percent, and the time that they cover.
fn accounted(meter: &Meter) -> Option<(u64, u64, u64)> {
    let accounts = meter.sums.accounts?;
    let time = accounts.as_of.checked_sub(meter.sums.suspended).filter(|time| *time > 0)?;
    let least = accounts.settled.least + accounts.open.least;
    let most = least + accounts.settled.slack + accounts.open.slack;
    let percent = |work: u64| ((work + time / 2) / time).min(100);
    Some((percent(least), percent(most), time))
}

/// In percent, with the time that it is the mean of.
fn mean(meter: &Meter, is_current: bool) -> Option<(Basis, u64, u64)> {
    let Sums { sampled, sampled_work, was_used, last_look, accounts, .. } = meter.sums;
    let by_samples = (sampled_work + sampled / 2).checked_div(sampled);
    let from_samples = |percent| (Basis::Samples, percent, sampled);
    let is_up_to_date = accounts.is_some_and(|accounts| accounts.as_of == last_look);
    // Accounts that stopped on the way do only while the samples have seen no more.
    let Some((least, most, time)) = accounted(meter).filter(|it| is_up_to_date || it.2 > sampled)
    else {
        return by_samples.map(from_samples);
    };
    match by_samples {
        _ if !was_used && most == 0 && is_up_to_date && is_current => {
            Some((Basis::Unused, 0, time))
        }
        _ if most - least <= EXACT_WITHIN => Some((Basis::Accounting, least, time)),
        _ if most - least <= EXACT_WITHIN * 2 => {
            Some((Basis::Accounting, (least + most) / 2, time))
        }
        Some(percent) => Some(from_samples(percent.clamp(least, most))),
        None if most - least <= USEFUL_WITHIN => {
            Some((Basis::Accounting, (least + most) / 2, time))
        }
        None => None,
    }
}

/// For a GPU with no mean.
pub fn why_unknown(meter: Option<&Meter>, is_instance: bool) -> Option<String> {
    match meter.map(accounted) {
        _ if is_instance => Some("use unknown under MIG".to_owned()),
        None => Some("use unknown, since it was shared or not watched".to_owned()),
        Some(Some((least @ 1.., ..))) => Some(format!("at least {least}% busy")),
        Some(_) => None,
    }
}

/// Seconds, and their cause.
fn slowed(meter: &Meter) -> Option<(u64, &'static str)> {
    let (before, after) = meter.slowed.zip(meter.sums.slowed)?;
    let heat = after.heat_nanoseconds.saturating_sub(before.heat_nanoseconds);
    let brake = after.power_brake_nanoseconds.saturating_sub(before.power_brake_nanoseconds);
    Some((heat.max(brake) / 1_000_000_000, if heat >= brake { "heat" } else { "the power brake" }))
}

/// Only if it was for 10 s, and a twentieth of the job's time.
pub fn slowed_enough_to_tell(meter: &Meter) -> Option<String> {
    let (seconds, cause) = slowed(meter)?;
    (seconds >= (meter.sums.last_look / 20_000).max(10))
        .then(|| format!("slowed by {cause} for {}", span(seconds as i64)))
}

/// Since when its one holder has done nothing on the GPU, if the checks have kept up and its reading
/// agrees.
pub fn idle_since(gpu: &Surveyed) -> Option<Timestamp> {
    let [Holder { grant, seconds, liveness: Liveness::Running | Liveness::Orphaned, .. }] =
        &gpu.holders[..]
    else {
        return None;
    };
    let sums = &grant.meters.get(&gpu.id.uuid)?.sums;
    let gap = ((*seconds).max(0) as u64 * 1000).saturating_sub(sums.last_look);
    let is_known =
        gpu.reading.as_ref()?.utilization_percent == Some(0) && !has_missed_a_check(sums, gap);
    let since = SignedDuration::from_millis(sums.idle_since.filter(|_| is_known)? as i64);
    grant.since.checked_add(since).ok()
}

/// 0 for a GPU that its holder keeps busy.
pub fn idle_seconds(gpu: &Surveyed) -> Option<i64> {
    let holder = gpu.holders.first().filter(|it| it.grant.meters.contains_key(&gpu.id.uuid))?;
    if gpu.reading.as_ref()?.utilization_percent > Some(0) && !gpu.users.is_empty() {
        return Some(0);
    }
    Some((holder.seconds - (idle_since(gpu)?.as_second() - holder.grant.since.as_second())).max(0))
}
