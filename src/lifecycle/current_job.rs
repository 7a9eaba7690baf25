//! Which job a process is in, and which GPUs that job has, with or without the hooks installed.

use anyhow::{Context, Result, ensure};

use super::{
    host::Host,
    members::{self, JobEnd},
};
use crate::{
    decide::cuda,
    model::{
        grant::{Grant, Phase},
        inventory::Inventory,
        job::{Anchor, FoundJob, JobKey, Scheduler},
        state::State,
        survey::{BlindSpot, CurrentJob},
        text::quoted,
    },
    os::{cgroup, process::Process, system::Environment},
    scheduler::{
        self,
        adapter::{InsideJob, Surroundings},
    },
};

/// The newest scheduler first: a site that has moved on may still set the old one's variables.
fn schedulers() -> impl Iterator<Item = (Scheduler, &'static InsideJob)> {
    scheduler::adapters()
        .rev()
        .filter_map(|(scheduler, adapter)| Some((scheduler, adapter.inside.as_ref()?)))
}

/// By grant, ancestry or cgroup; and by the environment last, since anyone can write that.
fn job_of(process: &Process, environment: &Environment, state: &State) -> Option<FoundJob> {
    if let Some(grant) = grant_of(process, environment, state) {
        return Some(FoundJob::Named(grant.key.clone()));
    }
    let claimed = job_in_environment(environment);
    job_by_supervisor(process, claimed.as_ref())
        .or_else(|| scheduler::job_by_cgroup(process.id.pid).map(FoundJob::Named))
        .or(claimed.map(FoundJob::Named))
}

fn grant_of<'a>(
    process: &Process,
    environment: &Environment,
    state: &'a State,
) -> Option<&'a Grant> {
    let is_named = |grant: &&Grant| Some(&grant.key.id) == environment.get("GPU_HOOKS_JOB");
    let is_proven = |grant: &&Grant| members::belongs(grant, process, JobEnd::Unknown);
    let grants = || state.grants.iter();
    // A shell can hold several grants that were made by hand, even inside a scheduler's job.
    grants()
        .filter(is_named)
        .find(is_proven)
        .or_else(|| grants().filter(is_named).find(|grant| grant.key.is_by_hand()))
        .or_else(|| grants().find(is_proven))
}

pub(super) fn job_in_environment(environment: &Environment) -> Option<JobKey> {
    let (scheduler, id) = schedulers().find_map(|(scheduler, inside)| {
        Some((scheduler, (inside.job_in_environment)(environment)?))
    })?;
    JobKey::new(scheduler, &id, None).ok()
}

fn job_by_supervisor(process: &Process, claimed: Option<&JobKey>) -> Option<FoundJob> {
    schedulers().find_map(|(scheduler, _)| {
        scheduler::adapter(scheduler).job_of_supervisor?;
        let supervisor =
            process.ancestors().find(|above| scheduler::is_supervisor(scheduler, above))?;
        let key = scheduler::job_of_supervisor(scheduler, &supervisor)
            .or_else(|| claimed.filter(|key| key.scheduler == scheduler).cloned());
        Some(key.map_or(FoundJob::Unnamed(scheduler), FoundJob::Named))
    })
}

/// Like [`job_of`], but not a job that has ended and only left its variables to this process.
pub(super) fn running_job_of(process: &Process, state: &State) -> Option<FoundJob> {
    // A scheduler's grant proves which job a process is in, so most need no child to read variables.
    let is_proof = |grant: &&Grant| members::belongs(grant, process, JobEnd::Unknown);
    if state.grants.iter().all(|grant| !grant.key.is_by_hand())
        && let Some(grant) = state.grants.iter().find(is_proof)
    {
        return Some(FoundJob::Named(grant.key.clone()));
    }
    let job = job_of(process, &process.read_environment_with_timeout().unwrap_or_default(), state)?;
    let runs = job.key().is_some_and(|key| state.grant_of(key).is_some())
        || scheduler::job_by_cgroup(process.id.pid).is_some()
        || scheduler::has_supervisor(process);
    runs.then_some(job)
}

/// This process's job, or else the one that is `named`.
pub fn find(
    host: &Host,
    inventory: &Inventory,
    environment: &Environment,
    named: Option<&str>,
) -> Result<CurrentJob> {
    let (state, job) = match named {
        Some(id) => {
            let state = host.state()?;
            let key = find_named_grant(&state, id.trim())?.key.clone();
            (state, Some(FoundJob::Named(key)))
        }
        None => {
            // With the state unreadable, the fence and the scheduler's variables still say
            // something.
            let state = host.state().unwrap_or_default();
            let job = job_of(&Process::this()?, environment, &state);
            (state, job)
        }
    };
    let key = job.as_ref().and_then(FoundJob::key);
    if let Some(grant) = key.and_then(|key| active_grant(&state, key)) {
        return Ok(CurrentJob {
            job: Some(FoundJob::Named(grant.key.clone())),
            gpus: grant.gpus.clone(),
            grant: Some(grant.clone()),
            denial: None,
            hosts: if grant.hosts.is_empty() { hosts(environment) } else { grant.hosts.clone() },
            is_loosely_fenced: named.is_none() && is_loosely_fenced(grant, host.me.pid),
            blind_spot: None,
        });
    }

    let denial = key.and_then(|key| host.store.denial(&key.id).read().ok()?);
    let view = host.machine.view();
    let gpus = if denial.is_some() {
        Vec::new()
    } else if view.hides_any() {
        cuda::reachable(inventory, &view).into_iter().map(|gpu| gpu.id).collect()
    } else if let Some(job) = key
        && let Some(inside) = &scheduler::adapter(job.scheduler).inside
    {
        let surroundings =
            Surroundings { job, environment, config: &host.config, inventory, view: &view };
        inventory.named_by(&(inside.devices)(&surroundings))
    } else {
        Vec::new()
    };
    let is_unexplained = gpus.is_empty() && denial.is_none() && !view.hides_any();
    let blind_spot = key.filter(|_| is_unexplained).and_then(|job| blind_spot(job, environment));
    let hosts = hosts(environment);
    Ok(CurrentJob { job, gpus, denial, hosts, blind_spot, ..CurrentJob::default() })
}

/// The tasks of an array may share a name, which then means the caller's own task.
fn find_named_grant<'a>(state: &'a State, id_or_name: &str) -> Result<&'a Grant> {
    let this = Process::this()?;
    let mut grants =
        Vec::from_iter(state.grants.iter().filter(|grant| grant.has_id_or_name(id_or_name)));
    if let Some(own) = grants.iter().rfind(|grant| members::belongs(grant, &this, JobEnd::Unknown))
    {
        return Ok(own);
    }
    let grant =
        grants.pop().with_context(|| format!("job {} holds no GPU here", quoted(id_or_name)))?;
    ensure!(
        grants.iter().all(|other| other.key.id == grant.key.id),
        "several jobs have the name {}; give an id from gpu-check status",
        quoted(id_or_name)
    );
    Ok(grant)
}

fn blind_spot(job: &JobKey, environment: &Environment) -> Option<BlindSpot> {
    if environment.get("GPU_HOOKS_JOB") == Some(&job.id) {
        return None;
    }
    (scheduler::adapter(job.scheduler).inside.as_ref()?.blind_spot)(environment)
}

fn is_loosely_fenced(grant: &Grant, pid: i32) -> bool {
    let mut firm_fences = grant.anchors.iter().filter_map(Anchor::firm_fence);
    grant.fences().next().is_some() && !firm_fences.any(|fence| cgroup::contains(fence, pid))
}

fn active_grant<'a>(state: &'a State, job: &JobKey) -> Option<&'a Grant> {
    let lookalike =
        scheduler::adapter(job.scheduler).inside.as_ref().and_then(|inside| inside.looks_like);
    state.grants.iter().rfind(|grant| {
        let is_lookalike = Some(grant.key.scheduler) == lookalike && grant.key.id == job.id;
        grant.phase == Phase::Active && (job.means(&grant.key) || is_lookalike)
    })
}

fn hosts(environment: &Environment) -> Vec<String> {
    let mut lists = schedulers().map(|(_, inside)| (inside.hosts)(environment));
    lists.find(|hosts| !hosts.is_empty()).unwrap_or_default()
}
