//! Keeping a job from starting, so that it waits where it can and is never held.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;

use super::{drain, extend_deadline};
use crate::{
    lifecycle::host::Host,
    model::outcome::{Culprit, Denial, Outcome},
    os::log::{self, OrWarn},
    scheduler::allotter::{Launch, Requeue},
};

/// After a requeue, for the scheduler to tell its daemon here not to start the job.
const TIME_TO_REVOKE: Duration = Duration::from_secs(2);

/// The outcome is a fault if the node is drained too. An error means that the job is better off
/// starting unchecked.
pub fn job(host: &Host, launch: &dyn Launch, denial: &Denial) -> Result<Outcome> {
    const UNTOLD: &str = "the scheduler can't be told";
    let deadline = extend_deadline(host);
    // Trouble of our own, such as a typo that has reached every node, keeps off only new GPU jobs.
    let is_our_trouble = denial.culprit == Culprit::Hooks;
    let drain = || drain::for_job(host, launch.daemon()?, denial);
    if launch.has_job_started(deadline).context(UNTOLD)? {
        if !is_our_trouble {
            notify(launch, &denial.reason, deadline);
            drain().or_warn("the node is not drained");
        }
        bail!("the job is already running on another node");
    }
    // The job's GPUs stay its own until the epilog, so no other is sent to them meanwhile.
    let requeue = launch.requeue(deadline).context(UNTOLD)?;
    let should_drain = !is_our_trouble || has_bounced(host, launch);
    let is_drained = match requeue {
        Requeue::Done => should_drain && drain().or_warn("the node is not drained").is_some(),
        Requeue::Impossible if should_drain => {
            notify(launch, &denial.reason, deadline);
            drain().context(UNTOLD)?;
            true
        }
        Requeue::Impossible => bail!("the job can't be requeued"),
    };
    store_denial(host, launch, denial);
    if is_drained {
        return Ok(Outcome::Fault);
    }
    sleep(TIME_TO_REVOKE);
    Ok(Outcome::Busy)
}

/// For a job whose GPUs the scheduler does not count. A full node is then normal, so it never
/// drains. A job that cannot be requeued is stopped by its first task.
pub fn requeue_without_drain(host: &Host, launch: &dyn Launch, denial: Denial) -> Denial {
    store_denial(host, launch, &denial);
    let deadline = extend_deadline(host);
    if launch.has_job_started(deadline).is_ok_and(|has_started| !has_started)
        && let Some(Requeue::Done) =
            launch.requeue(deadline).or_warn(format_args!("cannot requeue {}", launch.key()))
    {
        sleep(TIME_TO_REVOKE);
    }
    Denial { outcome: Outcome::Busy, ..denial }
}

/// Stops any task of the job that the scheduler starts regardless.
fn store_denial(host: &Host, launch: &dyn Launch, denial: &Denial) {
    (host.store.denial(&launch.key().id).update(|stored| *stored = Some(denial.clone())))
        .or_warn("its tasks will not learn why the job should not start");
}

/// The scheduler may send the job here for ever, while other nodes could run it.
fn has_bounced(host: &Host, launch: &dyn Launch) -> bool {
    let key = launch.key();
    let tries = host.store.bounces.update(|all| all.note(key, Timestamp::now()));
    tries.or_warn(format_args!("cannot count the tries of {key}")).unwrap_or_default().are_too_many
}

pub fn notify(launch: &dyn Launch, message: &str, deadline: Instant) {
    // A batch job has no terminal, and gets its warnings from the briefing.
    if let Err(error) = launch.notify(&format!("gpu-prolog: {message}."), deadline) {
        log::info(&format!("{} was not notified: {error:#}", launch.key()));
    }
}
