//! One call of an epilog.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    admin,
    allotment::{drain, roster},
    cleanup::{self, Ending},
    gate,
    host::Host,
    members,
};
use crate::{
    decide::summary::Summary,
    model::{grant::Grant, job::JobKey},
    os::{command::Clients, fork, log::OrWarn, system::Environment},
    scheduler,
    scheduler::call::{Node, Outlet},
};

const TIME_TO_TELL: Duration = Duration::from_secs(1);

pub enum Ended {
    /// With its summary, if that is to be shown.
    Released(Option<Box<Summary>>),
    HeldNothing,
    /// The scheduler ran the epilog too early.
    StillRuns,
}

pub fn run(host: &mut Host, key: &JobKey) -> Result<Ended> {
    if let Some(epilog) = &scheduler::adapter(key.scheduler).epilog
        && let Some(still_runs) = epilog.job_still_runs
        && let Some(grant) = host.state()?.grant_of(key)
        && still_runs(grant)
    {
        cleanup::mark_forgotten(host, grant)?;
        return Ok(Ended::StillRuns);
    }
    host.store.denial(&key.id).remove();
    gate::close(host, key);
    if scheduler::adapter(key.scheduler).allotter.is_some() {
        host.store.briefing(&key.id).remove();
    }
    Ok(match cleanup::release(host, key, Ending::Epilog)? {
        Some(summary) => Ended::Released(
            (key.is_by_hand() || summary.is_for_job(host.config.job_summary))
                .then(|| Box::new(summary)),
        ),
        None => left_by_another(host, key)
            .map_or(Ended::HeldNothing, |it| Ended::Released(Some(Box::new(it)))),
    })
}

/// For a scheduler's epilog, when its job `key` held nothing. Returns the key of a grant for the same
/// job that no prolog of this run made: one under `name` from a manual call, or one for a job that
/// started before the hooks.
pub fn find_other_grant(host: &Host, key: &JobKey, name: &str) -> Result<Option<JobKey>> {
    let is_same_job = |grant: &Grant| {
        if grant.key.is_by_hand() {
            grant.key.id == name && !members::has_live_anchor(grant)
        } else {
            grant.key.same_job(key) && grant.key.run.is_none()
        }
    };
    Ok(host.state()?.grants.into_iter().find(is_same_job).map(|grant| grant.key))
}

/// For a manual epilog, when there is no manual grant `name`. Returns the keys of the schedulers'
/// jobs with that id or name, and fails if one of them still runs. `environment` is the caller's.
pub fn find_ended_scheduler_jobs(
    host: &Host,
    name: &str,
    environment: &Environment,
) -> Result<Vec<JobKey>> {
    let clients = Clients { environment, deadline: host.query_deadline() };
    let mut keys = Vec::new();
    for grant in host.state()?.grants {
        if grant.has_id_or_name(name) && !grant.key.is_upkeep() && !grant.key.is_by_hand() {
            ensure!(
                !admin::is_running(&grant, &clients)?,
                "{} is still running; end it first, or run: gpu-check release --force {}",
                grant.key,
                grant.key.id
            );
            keys.push(grant.key);
        }
    }
    Ok(keys)
}

/// The node check, or another job's hook, may have been quicker to end the grant.
pub(super) fn left_by_another(host: &Host, key: &JobKey) -> Option<Summary> {
    let file = host.store.summary(&key.id);
    let (its_key, summary) = file.read().or_warn("a job gets no summary")??;
    file.remove();
    key.means(&its_key).then_some(summary)
}

/// In a process that outlives this one, since the owner's file system or the scheduler may hang.
pub fn tell(host: &Host, outlet: &dyn Outlet, summary: &Summary) -> Result<()> {
    if host.controls.is_none() {
        return Ok(());
    }
    outlet.find_daemon();
    let from_child =
        fork::errand(host.config.timeout(), |deadline, _to_parent| {
            let result = outlet.tell_owner(summary, deadline);
            fork::exit_code(result.or_warn(format_args!(
                "the summary of job {} is not in its output",
                summary.short_id
            )))
        })?;
    // The scheduler may take the file away as soon as we have ended.
    fork::answers_within(TIME_TO_TELL, &from_child)?;
    Ok(())
}

/// Has the clean-up run the CUDA proof on the job's GPUs.
pub fn note_kill(host: &Host, key: &JobKey) {
    for gpu in host.state().unwrap_or_default().grant_of(key).iter().flat_map(|grant| &grant.gpus) {
        host.owe_proof(gpu, "its job was killed");
    }
}

/// Before the scheduler gives the job's GPUs to the next. `environment` is the epilog's.
pub fn drain_if_sick(host: &Host, key: &JobKey, environment: &Environment) {
    if let Some(allotter) = &scheduler::adapter(key.scheduler).allotter
        && host.ledger().is_ok_and(|ledger| !ledger.quarantine.is_empty())
        && let Some(roster) = roster::last_known(host)
        && let Some(daemon) = (allotter.daemon)(environment)
        && let Some(daemon) = daemon.or_warn("the node is not drained")
    {
        drain::for_quarantines(host, &*daemon, &roster);
    }
}

/// For a second call, after the site's own epilog has failed.
pub fn after_site_failed(host: &Host, key: &JobKey, environment: &Environment) -> Result<()> {
    let allotter = scheduler::adapter(key.scheduler).allotter.as_ref();
    match allotter.and_then(|allotter| (allotter.daemon)(environment)) {
        Some(daemon) => drain::for_site(host, &*daemon?),
        None => Ok(()),
    }
}
