//! Where the processes on a GPU have come from, and whether the next job could bear them.

use super::{current_job, host::Host};
use crate::{
    decide::{
        health,
        occupancy::{self, Occupancy, Occupant, Origin},
    },
    model::{
        inventory::Gpu,
        reading::{GpuProcess, Reading},
        roster::Sharing,
        survey::{GpuState, Liveness, Surveyed},
    },
    os::{cgroup, process::Process},
};

/// Where accounts for people begin.
const FIRST_USER_ID: u32 = 1000;

pub fn of(host: &Host, gpu: &Gpu, reading: &Reading) -> Vec<Occupant> {
    let processes: Vec<&GpuProcess> = health::users(gpu, reading).collect();
    if processes.is_empty() {
        return Vec::new();
    }
    let state = host.state().unwrap_or_default();
    let occupant = |on_gpu: &GpuProcess| {
        let process = host.machine.process(on_gpu.pid);
        let job = process.as_ref().and_then(|process| current_job::running_job_of(process, &state));
        Occupant {
            description: host.machine.describe_process(on_gpu.pid),
            origin: process
                .filter(|_| job.is_none())
                .map_or(Origin::Job, |process| origin(&process)),
            process: on_gpu.clone(),
        }
    };
    processes.into_iter().map(occupant).collect()
}

/// Notes which processes are the site's own, so that they count as no occupants. `has_server` says
/// that the site keeps an MPS server on the GPU.
pub fn mark_residents(host: &Host, gpu: &Gpu, reading: &mut Reading, has_server: bool) {
    let occupants = of(host, gpu, reading).into_iter();
    let residents = occupants.filter(|occupant| occupant.is_resident(gpu, has_server));
    reading.residents.extend(residents.map(|resident| resident.process.pid));
}

/// Why a prolog would turn away the next job that its scheduler gives this GPU.
pub fn obstacle(
    host: &Host,
    gpu: &Gpu,
    surveyed: &Surveyed,
    sharing: Option<Sharing>,
) -> Option<String> {
    if surveyed.state == GpuState::Excluded {
        return Some("excluded in the configuration, but the scheduler hands it out".to_owned());
    }
    if let Some(quarantine) = &surveyed.quarantine {
        return Some(format!("quarantined, {}", quarantine.reason));
    }
    if surveyed.state.is_sick() {
        return Some(surveyed.findings.first()?.reason.clone());
    }
    let mut holders = surveyed.holders.iter().filter(|holder| holder.liveness != Liveness::Gone);
    if let Some(holder) = holders.clone().find(|holder| holder.grant.key.is_by_hand()) {
        return Some(format!("held by {}, by hand", holder.grant.key));
    }
    if let Some(holder) = holders.clone().find(|holder| holder.grant.is_forgotten) {
        return Some(format!("held by {}, which the scheduler has dropped", holder.grant.key));
    }
    if holders.next().is_some() {
        return None;
    }
    let reading = surveyed.reading.as_ref()?;
    let occupants = of(host, gpu, reading);
    match occupancy::judge(gpu, reading, &occupants, sharing == Some(Sharing::ThroughServer)) {
        Occupancy::Unusable(reason) => Some(reason),
        Occupancy::Empty | Occupancy::Bearable(_) => None,
    }
}

/// Of a process that is in no job.
fn origin(process: &Process) -> Origin {
    // Root's processes include those of its logins, and of the containers that users start.
    let is_service =
        |name: &String| name.starts_with("/system.slice/") && name.ends_with(".service");
    match process.uid() {
        None => Origin::Job,
        Some(0) if cgroup::names(process.id.pid).iter().any(is_service) => Origin::Service,
        Some(1..FIRST_USER_ID) => Origin::Service,
        Some(_) => Origin::Outside,
    }
}
