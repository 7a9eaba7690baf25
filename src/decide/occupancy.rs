//! Whether the processes on a GPU that a scheduler has chosen would hurt the next job.

use super::health;
use crate::model::{
    inventory::Gpu,
    reading::{GpuProcess, Mode, Reading},
};

pub struct Occupant {
    pub process: GpuProcess,
    pub description: String,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// No submitter could have started it.
    Service,
    /// It is in a job that runs, or nothing is known of it.
    Job,
    /// A login, or what a job has left behind.
    Outside,
}

pub enum Occupancy {
    Empty,
    /// The job starts as it would have without us, and is told.
    Bearable(String),
    Unusable(String),
}

impl Occupant {
    /// Whether it belongs on the GPU. `has_server` says that the site keeps an MPS server there,
    /// which runs as whichever user came last.
    pub fn is_resident(&self, gpu: &Gpu, has_server: bool) -> bool {
        let is_small = self.process.memory_mib.unwrap_or(0) <= health::small_mib(gpu);
        is_small
            && (self.origin == Origin::Service || (has_server && self.origin == Origin::Outside))
    }
}

/// "in use by pid 7 (python, user ada) and 2 more".
fn in_use_by(occupants: &[&Occupant]) -> Option<String> {
    Some(match occupants {
        [] => return None,
        [only] => format!("in use by {}", only.description),
        [first, more @ ..] => format!("in use by {} and {} more", first.description, more.len()),
    })
}

pub fn judge(gpu: &Gpu, reading: &Reading, occupants: &[Occupant], has_server: bool) -> Occupancy {
    let strangers: Vec<&Occupant> =
        occupants.iter().filter(|occupant| !occupant.is_resident(gpu, has_server)).collect();
    let outsiders: Vec<&Occupant> =
        strangers.iter().copied().filter(|occupant| occupant.origin == Origin::Outside).collect();
    if let Some(who) = in_use_by(&outsiders) {
        let mib: u64 = outsiders.iter().filter_map(|occupant| occupant.process.memory_mib).sum();
        if gpu.memory_mib().is_some_and(|total| mib > total / 4) {
            return Occupancy::Unusable(format!("{mib} MiB {who} from outside any job"));
        }
        if reading.mode == Some(Mode::ExclusiveProcess)
            && outsiders.iter().any(|occupant| !occupant.process.graphics)
        {
            return Occupancy::Unusable(format!("its only context is {who} from outside any job"));
        }
    }
    let stray = health::stray_memory_mib(gpu, reading);
    match in_use_by(&strangers).or(stray.map(|mib| format!("{mib} MiB in use with no process"))) {
        Some(reason) => Occupancy::Bearable(reason),
        None => Occupancy::Empty,
    }
}
