//! One module for each scheduler, which supplies everything about it. `entry` is the only place
//! that chooses among them. A module reads its scheduler's files and runs its clients when
//! `lifecycle` asks it to, and never touches the state or a GPU.

pub mod adapter;
pub mod allotter;
pub mod books;
pub mod call;
mod daemon;
pub mod hand;
pub mod hook_script;
mod mom;
pub mod pbs;
pub mod sge;
pub mod slurm;
pub mod torque;
pub mod xml;

use strum::VariantArray;

use self::{adapter::Adapter, allotter::Allotter};
use crate::{
    model::job::{JobKey, Scheduler},
    os::{cgroup, process::Process, system::Environment},
    setup::Wiring,
};

fn entry(scheduler: Scheduler) -> (&'static Adapter, Option<&'static Wiring>) {
    match scheduler {
        Scheduler::Hand => (&hand::ADAPTER, None),
        Scheduler::Sge => (&sge::ADAPTER, Some(&sge::setup::WIRING)),
        Scheduler::Torque => (&torque::ADAPTER, Some(&torque::setup::WIRING)),
        Scheduler::Pbs => (&pbs::ADAPTER, Some(&pbs::setup::WIRING)),
        Scheduler::Slurm => (&slurm::ADAPTER, Some(&slurm::setup::WIRING)),
        Scheduler::Upkeep => (&hand::UPKEEP, None),
    }
}

pub fn adapter(scheduler: Scheduler) -> &'static Adapter {
    entry(scheduler).0
}

pub fn adapters() -> impl DoubleEndedIterator<Item = (Scheduler, &'static Adapter)> {
    Scheduler::VARIANTS.iter().map(|scheduler| (*scheduler, adapter(*scheduler)))
}

pub fn allotters() -> impl Iterator<Item = &'static Allotter> {
    adapters().filter_map(|(_, adapter)| adapter.allotter.as_ref())
}

/// The schedulers that `gpu-check setup` knows, each with its title.
pub fn wirings() -> impl Iterator<Item = (&'static str, &'static Wiring)> {
    Scheduler::VARIANTS.iter().filter_map(|scheduler| {
        let (adapter, wiring) = entry(*scheduler);
        Some((adapter.title, wiring?))
    })
}

/// Those whose clients are on `PATH`. If this host is set up for some of them, only those.
pub fn installed(environment: &Environment) -> Vec<(&'static str, &'static Wiring)> {
    let path = environment.get("PATH").map_or("", String::as_str);
    let has_client = |(_, wiring): &(&str, &Wiring)| {
        std::env::split_paths(path).any(|folder| folder.join(wiring.listing.client).exists())
    };
    let (configured, others): (Vec<_>, _) =
        wirings().filter(has_client).partition(|(_, it)| (it.listing.is_configured)(environment));
    if configured.is_empty() { others } else { configured }
}

pub fn short_id(key: &JobKey) -> &str {
    (adapter(key.scheduler).short_id)(&key.id)
}

/// The job whose cgroup, made by its scheduler, the process is in.
pub fn job_by_cgroup(pid: i32) -> Option<JobKey> {
    cgroup::names(pid).iter().find_map(|name| job_of_cgroup(name))
}

/// The outermost match wins, since a job may be able to name cgroups inside its own.
pub fn job_of_cgroup(name: &str) -> Option<JobKey> {
    let parts: Vec<&str> = name.split('/').collect();
    (0..parts.len()).find_map(|from| {
        adapters().find_map(|(scheduler, adapter)| {
            JobKey::new(scheduler, adapter.job_in_cgroup?(&parts[from..])?, None).ok()
        })
    })
}

/// Whether the scheduler has put the process in a device cgroup of the job's own.
fn is_fenced_by_scheduler(pid: i32) -> bool {
    cgroup::for_devices(pid).is_ok_and(|(_, cgroup)| job_of_cgroup(&cgroup.name).is_some())
}

/// The job that a process is the supervisor of, where that shows.
pub fn job_of_supervisor(scheduler: Scheduler, process: &Process) -> Option<JobKey> {
    let id = adapter(scheduler).job_of_supervisor?(process)?;
    JobKey::new(scheduler, &id, None).ok()
}

/// Whether `process` is one under which that scheduler runs jobs.
pub fn is_supervisor(scheduler: Scheduler, process: &Process) -> bool {
    adapter(scheduler).supervisor == Some(&process.name) && process.is_started_by_root()
}

/// Returns true if a supervisor of any scheduler is among the ancestors of `process`.
pub fn has_supervisor(process: &Process) -> bool {
    process
        .ancestors()
        .any(|ancestor| adapters().any(|(scheduler, _)| is_supervisor(scheduler, &ancestor)))
}

/// How many of a job's hosts are remembered for `gpu-check job`.
const MAX_HOSTS: usize = 64;
/// The longest request that is parsed.
const MAX_REQUEST_BYTES: usize = 1 << 20;

/// Drops repeats, and keeps the order.
fn distinct<'a>(hosts: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut seen = std::collections::BTreeSet::new();
    hosts
        .filter(|host| !host.is_empty() && seen.insert(*host))
        .take(MAX_HOSTS)
        .map(str::to_owned)
        .collect()
}
