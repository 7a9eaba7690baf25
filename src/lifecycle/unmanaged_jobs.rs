//! Jobs that were running before the hooks were installed.
//!
//! Such a job may not have opened its GPUs yet, so the driver does not show them as occupied. The
//! first prolog on a node therefore grants it the GPUs that its variables name. The job's owner
//! controls those, so the search is repeated only if an admin runs `gpu-check init` under jobs.

use anyhow::Result;
use jiff::Timestamp;

use super::{current_job, host::Host, recovery};
use crate::{
    decide::{cuda, numbering::PCI_ORDER},
    model::{
        event::Event,
        grant::{Grant, Phase},
        ids::GpuId,
        inventory::Inventory,
        job::{DEVICE_VARIABLES, Job, JobKey},
        request::{Count, Request},
        state::State,
        view::View,
    },
    os::{log::OrWarn, process::Process, system::Environment},
    scheduler,
};

/// Grants the unmanaged jobs of the scheduler of `new_job` their GPUs, unless a prolog already has.
///
/// `is_accounted_for` returns true if the scheduler has allocated those GPUs to the job with that
/// environment. `are_jobs_fenced` returns true if the scheduler fences its jobs, whose variables then
/// count from zero. If either holds for every job, none can collide with a new one, and none is granted.
pub fn register_unmanaged_jobs(
    host: &mut Host,
    new_job: &JobKey,
    inventory: &Inventory,
    is_accounted_for: &dyn Fn(&Environment, &[GpuId]) -> bool,
    are_jobs_fenced: impl FnOnce() -> Result<bool>,
) -> Result<()> {
    if host.ledger()?.has_registered_unmanaged_jobs || host.machine.is_simulated() {
        return Ok(());
    }
    recovery::restore_missing_state(host)?;
    let mut grants =
        find_unmanaged_jobs(host, new_job, inventory, &host.state()?, is_accounted_for);
    if !grants.is_empty() && are_jobs_fenced()? {
        grants.clear();
    }
    host.store.update_state(|state| {
        // A concurrent prolog may have registered them first.
        grants.retain(|grant| state.grant_of(&grant.key).is_none());
        state.grants.extend(grants.iter().cloned());
    })?;
    for grant in &grants {
        let message = "it started without gpu-hooks, and keeps the GPUs that its variables name";
        host.record(&Event::of_new_grant(Timestamp::now(), grant, message.to_owned()));
    }
    host.store
        .update_ledger(|ledger| ledger.has_registered_unmanaged_jobs = true)
        .or_warn("the next prolog searches for unmanaged jobs again");
    Ok(())
}

/// For `gpu-check init`. If jobs are running, as they are during a migration but not at boot, the next
/// prolog searches for unmanaged ones again.
pub fn schedule_search(host: &Host) -> Result<()> {
    let is_in_job = |process: Process| {
        !process.is_roots() && process.has_our_host_name() && scheduler::has_supervisor(&process)
    };
    if host.ledger()?.has_registered_unmanaged_jobs && Process::all().any(is_in_job) {
        host.store.update_ledger(|ledger| ledger.has_registered_unmanaged_jobs = false)?;
    }
    Ok(())
}

fn find_unmanaged_jobs(
    host: &Host,
    new_job: &JobKey,
    inventory: &Inventory,
    state: &State,
    is_accounted_for: &dyn Fn(&Environment, &[GpuId]) -> bool,
) -> Vec<Grant> {
    let mut grants: Vec<Grant> = Vec::new();
    let mut may_collide = false;
    for process in Process::all() {
        let Some((job, environment, gpus)) = inspect_process(&process, new_job, inventory, state)
        else {
            continue;
        };
        may_collide |= !is_accounted_for(&environment, &gpus);
        let index = grants.iter().position(|grant| grant.key == job.key).unwrap_or_else(|| {
            grants.push(Grant::new(&job, host.nonce(), Phase::Active, Timestamp::now()));
            grants.len() - 1
        });
        let grant = &mut grants[index];
        for gpu in gpus {
            if !grant.holds(&gpu) {
                grant.gpus.push(gpu);
            }
        }
        grant.request.gpus = Count::Exactly(grant.gpus.len());
        if let Some(anchor) = job.anchor {
            grant.add_anchor(anchor);
        }
    }
    // A new job may then get other GPUs than the scheduler chose, so every job needs a grant.
    if may_collide { grants } else { Vec::new() }
}

/// Returns the job of `process`, its variables and the GPUs in those, if that job is unmanaged.
fn inspect_process(
    process: &Process,
    new_job: &JobKey,
    inventory: &Inventory,
    state: &State,
) -> Option<(Job, Environment, Vec<GpuId>)> {
    // Other jobs' prologues run as root, and have those jobs' variables.
    if process.is_roots() || !process.has_our_host_name() {
        return None;
    }
    let is_supervisor = |ancestor: &Process| scheduler::is_supervisor(new_job.scheduler, ancestor);
    let supervisor = process.ancestors().find(is_supervisor)?;
    let key = current_job::running_job_of(process, state)?.key()?.clone();
    if state.grant_of(&key).is_some() || key.scheduler != new_job.scheduler {
        return None;
    }

    // The process may have cleared its environment.
    let read_initial_environment = scheduler::adapter(key.scheduler).environment_of_supervisor;
    let mut environment =
        read_initial_environment.and_then(|read| read(&supervisor)).unwrap_or_default();
    environment.extend(process.read_environment_with_timeout()?);
    let gpus = if environment.get("GPU_HOOKS_JOB") == Some(&key.id) {
        // Its grant was lost together with the history. Inside a fence its numbers start at zero.
        let uuids = environment.get("GPU_HOOKS_UUIDS")?;
        let gpus = inventory.gpus().into_iter().map(|gpu| gpu.id);
        gpus.filter(|gpu| uuids.split(',').any(|uuid| uuid == gpu.uuid.as_str())).collect()
    } else {
        resolve_variables(&environment, inventory)
    };
    if gpus.is_empty() {
        return None;
    }

    // An allotter's job may have no process between its steps, so its epilog ends the grant.
    let needs_anchor = scheduler::adapter(key.scheduler).allotter.is_none();
    let first_process = std::iter::once(process.clone())
        .chain(process.ancestors())
        .find(|ancestor| ancestor.parent == supervisor.id.pid)?;
    let anchor = needs_anchor.then(|| first_process.as_anchor());
    Some((Job { anchor, ..Job::new(key, process.user()?, Request::default()) }, environment, gpus))
}

/// Returns the GPUs that a process with `environment` may use outside any fence.
fn resolve_variables(environment: &Environment, inventory: &Inventory) -> Vec<GpuId> {
    let all_gpus = cuda::reachable(inventory, &View::Everything);
    let is_pci_order = inventory.has_one_model()
        || environment.get("CUDA_DEVICE_ORDER").is_some_and(|order| order == PCI_ORDER);

    let lists = DEVICE_VARIABLES.iter().filter_map(|name| environment.get(*name));
    let mut gpus = Vec::new();
    for entry in lists.flat_map(|list| list.split([',', ' '])) {
        // CUDA numbers mixed models fastest first, which can be any order.
        if !is_pci_order && entry.parse::<u32>().is_ok() {
            return all_gpus.into_iter().map(|gpu| gpu.id).collect();
        }
        gpus.extend(cuda::resolve(entry, &all_gpus).0.into_iter().map(|gpu| gpu.id.clone()));
    }
    gpus
}
