//! Facts about this host and its users.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt};

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::unistd::{Uid, User, geteuid, gethostname};

pub fn boot_id() -> Result<String> {
    let path = "/proc/sys/kernel/random/boot_id";
    Ok(fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?.trim().to_owned())
}

pub fn boot_time() -> Result<Timestamp> {
    Ok(Timestamp::now() - nix::sys::sysinfo::sysinfo()?.uptime())
}

pub fn host_name() -> String {
    gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// Schedulers mix short and qualified names for one host.
pub fn same_host(a: &str, b: &str) -> bool {
    let short = |name: &str| name.split('.').next().unwrap_or(name).trim().to_ascii_lowercase();
    short(a) == short(b)
}

pub fn is_root() -> bool {
    geteuid().is_root()
}

pub fn user_name(uid: u32) -> String {
    if uid == 0 {
        return "root".to_owned();
    }
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

pub type Environment = BTreeMap<String, String>;

pub fn environment() -> Environment {
    let lossy = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(|(name, value)| (lossy(name), lossy(value))).collect()
}

/// Empties the environment, so that no library or child takes a setting from it, and returns it.
/// Call it before any thread starts.
pub fn take_environment() -> Environment {
    let inherited = environment();
    // SAFETY: the process has one thread, and holds no pointer into the environment.
    unsafe { nix::libc::clearenv() };
    inherited
}

/// False in a container with pids of its own. The kernel gives its first namespace a fixed number.
pub fn sees_every_process() -> bool {
    const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
    std::fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() == FIRST_PID_NAMESPACE)
}
