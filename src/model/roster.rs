//! The GPUs that a scheduler hands out on this node, in the order in which it numbers them.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    ids::{ProcessId, SchedulerIndex},
    inventory::{Gpu, Inventory},
    job::DeviceName,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roster(pub Vec<Entry>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The site's name for this kind of GPU.
    pub kind: String,
    /// What the scheduler's fence lets in for it.
    pub files: Vec<PathBuf>,
    pub device: Device,
    pub sharing: Sharing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Device {
    Nvidia(DeviceName),
    /// Its files are missing, or are not those of one GPU.
    Unclear,
    OtherVendor,
}

/// How the scheduler can give one GPU to several jobs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sharing {
    Never,
    /// Each has a context of its own.
    Directly,
    /// Through the site's MPS server, which may stay on the GPU between jobs.
    ThroughServer,
}

impl Entry {
    pub fn is(&self, gpu: &Gpu) -> bool {
        matches!(&self.device, Device::Nvidia(name) if name.means(gpu)) && !gpu.is_mig_parent()
    }

    /// Whether it may be NVIDIA's, and is none of the node's GPUs.
    pub fn is_unmatched(&self, gpus: &[Gpu]) -> bool {
        self.device != Device::OtherVendor && !gpus.iter().any(|gpu| self.is(gpu))
    }
}

impl Roster {
    pub fn get(&self, number: SchedulerIndex) -> Option<&Entry> {
        self.0.get(number.0 as usize)
    }

    pub fn numbered(&self) -> impl Iterator<Item = (SchedulerIndex, &Entry)> {
        (0..).map(SchedulerIndex).zip(&self.0)
    }

    pub fn entry_of(&self, gpu: &Gpu) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.is(gpu))
    }

    pub fn has_nvidia(&self) -> bool {
        self.0.iter().any(|entry| entry.device != Device::OtherVendor)
    }

    /// Returns true if CUDA, outside any fence, numbers the node's cards as the scheduler does.
    pub fn has_cuda_numbering(&self, inventory: &Inventory) -> bool {
        let mut pairs = self.0.iter().zip(inventory.whole_cards());
        inventory.has_one_model() && pairs.all(|(entry, card)| entry.is(&card))
    }

    pub fn unmatched(&self, inventory: &Inventory) -> Vec<(SchedulerIndex, &Entry)> {
        let gpus = inventory.gpus();
        self.numbered().filter(|(_, entry)| entry.is_unmatched(&gpus)).collect()
    }
}

/// What a scheduler's daemon said when it was last asked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeptRoster {
    /// One host can be several of a scheduler's nodes.
    pub node: String,
    pub daemon: ProcessId,
    pub asked: Timestamp,
    pub answer: Result<Roster, String>,
    /// Why the daemon may no longer be working from that answer.
    pub doubt: Option<String>,
}
