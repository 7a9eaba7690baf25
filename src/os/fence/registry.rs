//! Each fence is named after its anchor, and has a link in a directory of ours.

use std::{
    fs,
    io::{self, ErrorKind},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
};

use anyhow::{Context, Result};
use nix::{errno::Errno, sys::signal::kill, unistd::Pid};

use crate::{
    model::{ids::ProcessId, job::Cgroup},
    os::{cgroup, files},
};

const PREFIX: &str = "gpu-hooks.";

pub fn name_for(anchor: ProcessId) -> String {
    format!("{PREFIX}{}.{}", anchor.pid, anchor.started)
}

pub fn create(parent: &Cgroup, name: &str, registry: &Path) -> Result<Cgroup> {
    let directory = parent.directory.join(name);
    files::own_directory(registry)?;
    link_and_make(&directory, &registry.join(name))
        .with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(Cgroup { name: format!("{}/{name}", parent.name.trim_end_matches('/')), directory })
}

/// The link comes first, so that no fence is ever made that [`sweep`] can't find.
fn link_and_make(directory: &Path, link: &Path) -> io::Result<()> {
    let allow_existing = |made: io::Result<()>| match made {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    };
    allow_existing(symlink(directory, link))?;
    allow_existing(fs::create_dir(directory))?;
    fs::set_permissions(directory, PermissionsExt::from_mode(0o755))
}

/// Of the fences that may still exist.
pub fn anchors(registry: &Path) -> Vec<ProcessId> {
    let links = fs::read_dir(registry).into_iter().flatten().flatten();
    links.filter_map(|link| anchor_in_name(link.file_name().to_str()?)).collect()
}

pub fn is_fence(cgroup_name: &str) -> bool {
    cgroup_name.split('/').any(|part| part.starts_with(PREFIX))
}

/// The anchor of the fence that a process is in. A job may make cgroups of any name inside it.
pub fn anchor_around(pid: i32) -> Option<ProcessId> {
    cgroup::names(pid).iter().find_map(|name| name.split('/').find_map(anchor_in_name))
}

/// Removes the fences whose anchors have gone. The kernel keeps any that still holds a process.
pub fn sweep(registry: &Path) {
    for link in fs::read_dir(registry).into_iter().flatten().flatten() {
        let name = link.file_name();
        let has_gone =
            |anchor: ProcessId| kill(Pid::from_raw(anchor.pid), None) == Err(Errno::ESRCH);
        if !name.to_str().and_then(anchor_in_name).is_some_and(has_gone) {
            continue;
        }
        let Ok(fence) = fs::read_link(link.path()) else {
            continue;
        };
        if fence.ends_with(&name) && remove_if_empty(&fence) {
            // Another hook may be sweeping too.
            let _ = fs::remove_file(link.path());
        }
    }
}

fn anchor_in_name(name: &str) -> Option<ProcessId> {
    let mut numbers = name.strip_prefix(PREFIX)?.split('.');
    Some(ProcessId { pid: numbers.next()?.parse().ok()?, started: numbers.next()?.parse().ok()? })
}

/// True once the fence is gone. A job may have made cgroups inside it.
fn remove_if_empty(fence: &Path) -> bool {
    if fs::remove_dir(fence).is_ok() {
        return true;
    }
    for directory in cgroup::tree(fence).iter().rev() {
        // One that is still in use stays for a later sweep.
        let _ = fs::remove_dir(directory);
    }
    !fence.exists()
}
