//! Which cores a process may run on.

use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use crate::model::index_set::IndexSet;

/// Empty if unknown.
pub fn cores(pid: i32) -> IndexSet {
    let set = sched_getaffinity(Pid::from_raw(pid)).unwrap_or_default();
    (0..CpuSet::count())
        .filter(|core| set.is_set(*core) == Ok(true))
        .map(|core| core as u32)
        .collect()
}

pub fn own_cores() -> IndexSet {
    cores(0)
}

pub fn bind(pid: i32, cores: &IndexSet) -> nix::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|core| set.set(core as usize))?;
    sched_setaffinity(Pid::from_raw(pid), &set)
}

/// Each socket's cores, hardware threads included, by socket number.
pub fn sockets() -> Vec<Vec<IndexSet>> {
    let mut sockets = std::collections::BTreeMap::<i32, Vec<IndexSet>>::new();
    for cpu in std::fs::read_dir("/sys/devices/system/cpu").into_iter().flatten().flatten() {
        let field = |name| std::fs::read_to_string(cpu.path().join("topology").join(name)).ok();
        let socket = field("physical_package_id").and_then(|text| text.trim().parse().ok());
        if let Some((socket, threads)) =
            socket.zip(field("thread_siblings_list").and_then(|text| text.parse().ok()))
        {
            sockets.entry(socket).or_default().push(threads);
        }
    }
    let in_order = |mut cores: Vec<IndexSet>| {
        cores.sort_by_key(|threads| threads.iter().next());
        cores.dedup();
        cores
    };
    sockets.into_values().map(in_order).collect()
}

/// The cores among `cpus`, numbered socket by socket as schedulers do.
pub fn cores_among(sockets: &[Vec<IndexSet>], cpus: &IndexSet) -> IndexSet {
    let all = || (0..).zip(sockets.iter().flatten());
    let is_known = cpus.iter().all(|cpu| all().any(|(_, threads)| threads.contains(cpu)));
    if is_known {
        all().filter(|(_, threads)| threads.intersects(cpus)).map(|(core, _)| core).collect()
    } else {
        cpus.clone()
    }
}
