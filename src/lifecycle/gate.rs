//! The way into a job's fence, for tasks that the scheduler starts with no hook of root's.
//!
//! A small process stays for as long as the job does, and listens on a socket. The job's starter
//! connects to that, and is moved in.

use std::{
    fs::{self, Permissions},
    io::{self, Read},
    os::{
        fd::AsRawFd,
        unix::{
            fs::{MetadataExt, PermissionsExt, lchown},
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use nix::{
    sys::socket::{getsockopt, sockopt::PeerCredentials},
    unistd::User,
};

use super::{controls::Controls, host::Host, members};
use crate::{
    model::{
        grant::{Grant, Phase},
        job::{Cgroup, Job, JobKey},
    },
    os::{cgroup, fence, files, fork, guard, log::OrWarn, process::Process},
    scheduler,
};

/// How soon a gate notices that its job has gone.
const LOOK_AGAIN: Duration = Duration::from_secs(1);
const TIME_TO_ENTER: Duration = Duration::from_secs(10);

fn socket(host: &Host, job: &JobKey) -> PathBuf {
    // A socket's path has to be short.
    host.store.gates().join(scheduler::short_id(job))
}

/// This process must be in `fence`, which the gate then keeps from being swept away.
pub fn open(host: &Host, job: &Job, fence: &Cgroup) -> Result<()> {
    let Some(controls) = &host.controls else {
        return Ok(());
    };
    close(host, &job.key);
    let owner =
        User::from_name(&job.owner)?.with_context(|| format!("there is no user {}", job.owner))?;
    let gate = Socket::bind(socket(host, &job.key), owner.uid.as_raw())?;
    let grant = Grant::new(job, String::new(), Phase::Active, Timestamp::now());
    fork::detached(|| {
        fork::close_descriptors_but(gate.listener.as_raw_fd());
        guard::heed_signals();
        let mut open = Some(gate);
        while let Some(gate) = open {
            if fork::answers_within(LOOK_AGAIN, &gate.listener) == Ok(true)
                && let Ok((task, _)) = gate.listener.accept()
            {
                admit(controls, &task, gate.owner_uid, fence)
                    .or_warn(format_args!("a task of {} is not fenced", job.key));
            }
            open = gate.if_still_wanted();
            if let Some(gate) = &open
                && !members::still_runs(&grant)
            {
                return fork::exit_code(fs::remove_file(&gate.path).ok());
            }
        }
        0
    })
}

struct Socket {
    path: PathBuf,
    listener: UnixListener,
    /// Only this user and root can connect.
    owner_uid: u32,
    /// Of the socket, its directory, ours above that, and the one that ours is in.
    inodes: Vec<Option<u64>>,
}

impl Socket {
    fn bind(path: PathBuf, owner_uid: u32) -> Result<Self> {
        files::own_directory(path.parent().unwrap_or(&path))?;
        let listener =
            UnixListener::bind(&path).with_context(|| format!("cannot make {}", path.display()))?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        lchown(&path, Some(owner_uid), None)?;
        Ok(Self { inodes: inodes_along(&path), path, listener, owner_uid })
    }

    /// The job's epilog removes the socket, and its next run replaces it. If it has gone with its
    /// directory, it is made again.
    fn if_still_wanted(self) -> Option<Self> {
        let now = inodes_along(&self.path);
        if now == self.inodes {
            return Some(self);
        }
        let is_lost =
            now[0].is_none() && now[1] != self.inodes[1] && now.last() == self.inodes.last();
        if is_lost {
            Self::bind(self.path, self.owner_uid).or_warn("a job's later tasks are not fenced")
        } else {
            None
        }
    }
}

fn inodes_along(path: &Path) -> Vec<Option<u64>> {
    path.ancestors().take(4).map(inode_of).collect()
}

fn inode_of(path: &Path) -> Option<u64> {
    Some(fs::metadata(path).ok()?.ino())
}

/// Moves the caller, and the owner's processes above it.
fn admit(controls: &Controls, task: &UnixStream, owner_uid: u32, fence: &Cgroup) -> Result<()> {
    let peer = getsockopt(task, PeerCredentials)?;
    ensure!(peer.uid() == owner_uid, "it is not the job's owner's");
    let caller = Process::find(peer.pid()).context("it has ended")?;
    let is_task = |process: &Process| {
        // Nothing may leave another job's fence, or the limits of a login, this way.
        let is_beside = cgroup::for_devices(process.id.pid)
            .is_ok_and(|(_, own)| Some(&*own.directory) == fence.directory.parent());
        process.uid() == Some(peer.uid()) && is_beside
    };
    for process in [caller.clone()].into_iter().chain(caller.ancestors()).take_while(is_task) {
        controls.move_into(fence, process.id)?;
    }
    Ok(())
}

pub fn close(host: &Host, job: &JobKey) {
    if host.controls.is_some() {
        // Most jobs have none.
        let _ = fs::remove_file(socket(host, job));
    }
}

/// For the job's starter. With no gate, the task stays where it is.
pub fn enter(host: &Host, job: &JobKey) -> io::Result<()> {
    if fence::anchor_around(host.me.pid).is_some() {
        return Ok(());
    }
    let mut gate = UnixStream::connect(socket(host, job))?;
    gate.set_read_timeout(Some(TIME_TO_ENTER))?;
    // It hangs up once it is done.
    gate.read(&mut [0]).map(drop)
}
