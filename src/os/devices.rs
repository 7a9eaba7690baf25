//! NVIDIA's device files. Nothing here starts a GPU.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::{FileTypeExt, MetadataExt},
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    sys::stat::{major, minor},
    unistd::{AccessFlags, access},
};
use procfs_core::{Devices, FromRead};

use crate::model::{
    ids::Minor,
    index_set::IndexSet,
    inventory::Gpu,
    job::DeviceName,
    roster::Device,
    view::{Access, View},
};

const GPU_MAJOR: u32 = 195;
/// Higher minors are the control devices, which every job needs.
const GPU_MINORS: std::ops::Range<u32> = 0..248;

/// Character devices of one major number.
#[derive(Clone, Debug)]
pub struct DeviceSet {
    pub major: u32,
    pub minors: IndexSet,
}

impl DeviceSet {
    pub fn of_cards(minors: impl Iterator<Item = Minor>) -> Self {
        Self { major: GPU_MAJOR, minors: minors.map(|minor| minor.0).collect() }
    }
}

/// Every card's device, whether or not a card is there today.
pub fn every_card() -> DeviceSet {
    DeviceSet::of_cards(GPU_MINORS.map(Minor))
}

/// The cards that have a device file.
pub fn minors() -> impl Iterator<Item = Minor> {
    let minor =
        |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("nvidia")?.parse().ok();
    fs::read_dir("/dev").into_iter().flatten().flatten().filter_map(minor).map(Minor)
}

/// What this process can open.
pub fn view() -> View {
    let files: BTreeMap<_, _> = minors().map(|minor| (minor, access_to(minor))).collect();
    // With no files yet, the driver makes them all at its first use.
    if files.is_empty() { View::Everything } else { View::Files(files) }
}

pub fn access_to(minor: Minor) -> Access {
    match access(format!("/dev/nvidia{minor}").as_str(), AccessFlags::R_OK | AccessFlags::W_OK) {
        Ok(()) => Access::Open,
        Err(Errno::EPERM | Errno::EACCES) => Access::Denied,
        Err(_) => Access::Unknown,
    }
}

/// Whether a cgroup keeps this process from a device file.
pub fn is_fenced_off(file: &Path) -> bool {
    access(file, AccessFlags::R_OK | AccessFlags::W_OK) == Err(Errno::EPERM)
}

/// The GPU that these files open. They are known by their device numbers, whatever their names.
pub fn identify(files: &[PathBuf]) -> Device {
    let (mut cards, mut others) = (Vec::new(), Vec::new());
    for file in files {
        let Ok(metadata) = fs::metadata(file) else {
            return Device::Unclear;
        };
        let (major, minor) = (major(metadata.rdev()) as u32, minor(metadata.rdev()) as u32);
        if major != GPU_MAJOR || !metadata.file_type().is_char_device() {
            others.push(minor);
        } else if GPU_MINORS.contains(&minor) {
            cards.push(Minor(minor));
        }
    }
    match cards[..] {
        [] => Device::OtherVendor,
        [card] => Device::Nvidia(instance_with(card, &others).unwrap_or(DeviceName::Minor(card))),
        _ => Device::Unclear,
    }
}

/// The MIG instance of `card` whose two capability devices are among `minors`.
fn instance_with(card: Minor, minors: &[u32]) -> Option<DeviceName> {
    if minors.len() < 2 {
        return None;
    }
    let mut names = capabilities()?;
    names.retain(|(_, minor)| minors.contains(minor));
    let prefix = format!("gpu{card}/gi");
    names.iter().find_map(|(name, _)| {
        let (gi, ci) = name.strip_prefix(&prefix)?.strip_suffix("/access")?.split_once("/ci")?;
        names.iter().find(|(name, _)| *name == format!("{prefix}{gi}/access"))?;
        let (gpu_instance, compute_instance) = (gi.parse().ok()?, ci.parse().ok()?);
        Some(DeviceName::Instance { card, gpu_instance, compute_instance })
    })
}

/// Each capability device that could exist, such as `gpu0/gi1/access`, with its minor.
fn capabilities() -> Option<Vec<(String, u32)>> {
    let table = fs::read_to_string("/proc/driver/nvidia-caps/mig-minors").ok()?;
    let row = |line: &str| {
        let (name, minor) = line.split_once(' ')?;
        Some((name.to_owned(), minor.trim().parse().ok()?))
    };
    Some(table.lines().filter_map(row).collect())
}

/// Every GPU device but those of `gpus`, whether or not a card is there today.
/// `None` if a GPU's minor number is unknown.
pub fn all_but(gpus: &[Gpu]) -> Option<Vec<DeviceSet>> {
    let own: Vec<Minor> = gpus.iter().map(|gpu| gpu.card.minor).collect::<Option<_>>()?;
    let others = GPU_MINORS.map(Minor).filter(|minor| !own.contains(minor));
    Some(
        [Some(DeviceSet::of_cards(others)), sibling_capabilities(gpus)]
            .into_iter()
            .flatten()
            .collect(),
    )
}

/// A MIG instance is reached through its card's device and two capability devices. These are the
/// capabilities of the other instances on the job's cards.
fn sibling_capabilities(gpus: &[Gpu]) -> Option<DeviceSet> {
    let (mut cards, mut own) = (Vec::new(), Vec::new());
    for (gpu, instance) in gpus.iter().filter_map(|gpu| Some((gpu, gpu.instance?))) {
        let card = format!("gpu{}/", gpu.card.minor?);
        let (gi, ci) = (instance.gpu_instance?, instance.compute_instance?);
        own.extend([format!("{card}gi{gi}/access"), format!("{card}gi{gi}/ci{ci}/access")]);
        cards.push(card);
    }
    if cards.is_empty() {
        return None;
    }
    let majors = Devices::from_file("/proc/devices").ok()?.char_devices;
    let major = majors.iter().find(|device| device.name == "nvidia-caps")?.major;
    let mut siblings = capabilities()?;
    siblings
        .retain(|(name, _)| cards.iter().any(|card| name.starts_with(card)) && !own.contains(name));
    let minors = siblings.into_iter().map(|(_, minor)| minor);
    Some(DeviceSet { major, minors: minors.collect() })
}
