//! Other processes, as `/proc` shows them.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::PathBuf,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    errno::Errno,
    libc,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::{Signal, kill},
    unistd::{Pid, SysconfVar, sysconf},
};
use procfs_core::{FromRead, process::Stat};

use super::{
    fork,
    system::{Environment, user_name},
};
use crate::model::{ids::ProcessId, job::Anchor};

const ENVIRONMENT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct Process {
    pub id: ProcessId,
    pub name: String,
    pub parent: i32,
    pub session: i32,
    pub stopped: bool,
}

pub fn path(pid: i32, file: &str) -> PathBuf {
    format!("/proc/{pid}/{file}").into()
}

/// A process chooses its own name, and a name that isn't UTF-8 must not hide it.
pub fn read(pid: i32, file: &str) -> std::io::Result<String> {
    let mut bytes = Vec::with_capacity(2048);
    File::open(path(pid, file))?.take(8 << 20).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

impl Process {
    /// `None` if it has ended.
    pub fn find(pid: i32) -> Option<Self> {
        Self::from_stat(&read(pid, "stat").ok()?)
    }

    fn from_stat(text: &str) -> Option<Self> {
        let stat = Stat::from_read(text.as_bytes()).ok()?;
        // A process whose first thread has ended shows as a zombie while the others run.
        let ended = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
        (!ended).then_some(Self {
            id: ProcessId { pid: stat.pid, started: stat.starttime },
            name: stat.comm,
            parent: stat.ppid,
            session: stat.session,
            stopped: stat.state == 'T',
        })
    }

    pub fn this() -> Result<Self> {
        Self::find(std::process::id() as i32).context("cannot read this process's entry in /proc")
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::find(entry.file_name().to_str()?.parse().ok()?))
    }

    /// Its parent, that one's parent, and so on.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> + use<> {
        // A "parent" that is younger than its child is another process with a reused pid.
        let parent = |child: &Self| {
            Self::find(child.parent).filter(|parent| parent.id.started <= child.id.started)
        };
        std::iter::successors(parent(self), parent).take(4096)
    }

    /// Or is it.
    pub fn descends_from(&self, other: ProcessId) -> bool {
        self.id == other || self.ancestors().any(|above| above.id == other)
    }

    pub fn age(&self) -> Duration {
        let ticks = sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(100) as f64;
        let uptime = nix::sys::sysinfo::sysinfo().map(|it| it.uptime()).unwrap_or_default();
        uptime.saturating_sub(Duration::from_secs_f64(self.id.started as f64 / ticks))
    }

    pub fn leads_session(&self) -> bool {
        self.session == self.id.pid
    }

    pub fn as_anchor(&self) -> Anchor {
        Anchor { leads_session: self.leads_session(), ..Anchor::new(self.id) }
    }

    /// The numbers on one line of its `status` file. Parsing all of that takes far longer.
    fn status(&self, key: &str) -> Option<Vec<u32>> {
        let text = read(self.id.pid, "status").ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix(key))?;
        line.split_whitespace().map(|number| number.parse().ok()).collect()
    }

    /// The real one.
    pub fn uid(&self) -> Option<u32> {
        self.status("Uid:")?.first().copied()
    }

    pub fn is_in_group(&self, group: u32) -> bool {
        self.status("Groups:").is_some_and(|groups| groups.contains(&group))
    }

    pub fn is_roots(&self) -> bool {
        self.uid() == Some(0)
    }

    /// Returns true if root chose this process's name, arguments and environment. A user chooses them
    /// for a setuid program, which may then make its real uid 0. Only root can see the program's mode,
    /// and only root acts on the answer.
    pub fn is_started_by_root(&self) -> bool {
        let program = fs::metadata(path(self.id.pid, "exe"));
        self.is_roots() && !program.is_ok_and(|program| program.mode() & libc::S_ISUID != 0)
    }

    /// Returns true if it has begun to exit, or has gone. Cgroup v1 then shows it in the root cgroup.
    pub fn is_exiting(&self) -> bool {
        let text = read(self.id.pid, "stat").unwrap_or_default();
        let stat = Stat::from_read(text.as_bytes()).ok();
        stat.is_none_or(|stat| stat.flags & libc::PF_EXITING as u32 != 0)
    }

    pub fn user(&self) -> Option<String> {
        self.uid().map(user_name)
    }

    /// False in a container that is a host of its own, and if that can't be told.
    pub fn has_our_host_name(&self) -> bool {
        let namespace = |pid| fs::read_link(path(pid, "ns/uts")).ok();
        namespace(self.id.pid).is_some_and(|its| Some(its) == namespace(std::process::id() as i32))
    }

    pub fn arguments(&self) -> Vec<String> {
        let text = read(self.id.pid, "cmdline").unwrap_or_default();
        text.split_terminator('\0').map(str::to_owned).collect()
    }

    /// The environment that it started with. For a daemon among our ancestors.
    pub fn environment(&self) -> Option<Environment> {
        Some(parse_environment(&read(self.id.pid, "environ").ok()?))
    }

    /// Like [`Self::environment`], for a user's process. The read takes that process's memory lock,
    /// which it may hold for ever inside the driver, so a child reads with a timeout.
    pub fn read_environment_with_timeout(&self) -> Option<Environment> {
        let from_child = fork::errand(ENVIRONMENT_TIMEOUT, |_, mut to_parent| {
            let text = read(self.id.pid, "environ");
            fork::exit_code(text.and_then(|text| to_parent.write_all(text.as_bytes())).ok())
        });
        let from_child = from_child.ok()?;
        let has_answered = fork::answers_within(ENVIRONMENT_TIMEOUT, &from_child).ok()?;
        Some(parse_environment(&has_answered.then(|| io::read_to_string(from_child))?.ok()?))
    }
}

fn parse_environment(text: &str) -> Environment {
    let pairs = text.split('\0').filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// Errs on the side of life: only proof that the process has gone makes this false.
pub fn is_alive(id: ProcessId) -> bool {
    match read(id.pid, "stat") {
        Ok(text) => Process::from_stat(&text).is_some_and(|process| process.id == id),
        // With hidepid, other users' processes are missing from /proc but still refuse a signal.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            kill(Pid::from_raw(id.pid), None) == Err(Errno::EPERM)
        }
        Err(error) => error.raw_os_error() != Some(libc::ESRCH),
    }
}

/// Returns true if the nearest shell among this process's ancestors is csh or tcsh.
pub fn is_called_from_csh() -> bool {
    // A script's process has the name of the script, not of its interpreter.
    let get_program_name = |ancestor: Process| {
        let program = fs::read_link(path(ancestor.id.pid, "exe")).ok()?;
        Some(program.file_name()?.to_str()?.to_owned())
    };
    let ancestors = Process::this().into_iter().flat_map(|this| this.ancestors());
    let shell = ancestors.map_while(get_program_name).find(|name| name.ends_with("sh"));
    shell.is_some_and(|name| name.ends_with("csh"))
}

/// "pid 4242 (python, user ada)".
pub fn describe(pid: i32) -> String {
    match Process::find(pid).and_then(|process| Some((process.user()?, process.name))) {
        Some((user, name)) => format!("pid {pid} ({name}, user {user})"),
        None => format!("pid {pid}"),
    }
}

/// A descriptor that stays with this process even if its pid is reused.
fn open_pidfd(id: ProcessId) -> nix::Result<OwnedFd> {
    // SAFETY: the call takes two integers, and returns a new descriptor or -1.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, id.pid, 0) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let fd = unsafe { OwnedFd::from_raw_fd(fd as i32) };
    if is_alive(id) { Ok(fd) } else { Err(Errno::ESRCH) }
}

pub fn wait_for_exit(id: ProcessId) {
    if let Ok(pidfd) = open_pidfd(id) {
        // If this is cut short, the loop below takes over.
        let _ = poll(&mut [PollFd::new(pidfd.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
    }
    // Kernels before 5.3 have no pidfd.
    while is_alive(id) {
        sleep(Duration::from_millis(500));
    }
}

/// Signals that very process, and never another that has taken over its pid.
pub fn signal(id: ProcessId, signal: Signal) -> bool {
    match open_pidfd(id) {
        // SAFETY: the descriptor is open, and a null `info` is allowed.
        Ok(fd) => unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, fd.as_raw_fd(), signal as i32, 0usize, 0)
                == 0
        },
        // Kernels before 5.3.
        Err(Errno::ENOSYS) => is_alive(id) && kill(Pid::from_raw(id.pid), signal).is_ok(),
        Err(_) => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_process_that_has_ended_is_exiting() {
        use nix::sys::wait::{Id, WaitPidFlag, waitid};

        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let process = Process::find(child.id() as i32).unwrap();
        assert!(!process.is_exiting());
        child.kill().unwrap();
        let id = Id::Pid(nix::unistd::Pid::from_raw(process.id.pid));
        waitid(id, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT).unwrap();
        assert!(process.is_exiting());
        child.wait().unwrap();
    }
}
