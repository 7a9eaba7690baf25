//! `shepherd_cmd`: the prolog runs in place of the shepherd, then becomes it.
//!
//! Unlike a queue's prolog, this runs for every task on every host, and free of the job's
//! environment and limits. Nor does it meet the fault by which the shepherd kills the hooks of
//! interactive jobs.

use std::{os::unix::process::CommandExt, path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result, anyhow};
use nix::{
    sys::inotify::{AddWatchFlags, InitFlags, Inotify},
    unistd::{Uid, geteuid, getuid, seteuid},
};

use super::{SHEPHERD, call::GridEngine, error_file, spool::Spool};
use crate::{
    model::outcome::Denial,
    os::{files::Trust, process::Process},
    scheduler::{
        call::{Call, Wrapper},
        daemon,
    },
};

struct Shepherd {
    call: GridEngine,
    /// The real shepherd, or a wrapper that the site had before.
    program: PathBuf,
    /// execd starts us with its admin user as the effective one, and the shepherd expects the same.
    effective_user: Uid,
}

pub fn read_call(operands: &[String]) -> Result<Box<dyn Wrapper>> {
    let effective_user = geteuid();
    seteuid(getuid())?;
    let execd = daemon::ancestor("sge_execd").context("`sge-shepherd` is for shepherd_cmd")?;
    let call = GridEngine::new(daemon::program_directory(&execd)?, Process::this()?)?;
    let program = operands.first().map_or_else(|| call.programs.join(SHEPHERD), PathBuf::from);
    Ok(Box::new(Shepherd { call, program, effective_user }))
}

/// execd learns how a shepherd ended from these files.
pub fn report_denial(denial: &Denial, code: u8) -> Result<()> {
    // Run by hand in a job's directory, this would end that job.
    daemon::ancestor("sge_execd")?;
    let pid = Process::this()?.id.pid;
    let spool = Spool::of(pid)?;
    spool.append("pid", &format!("{pid}\n"))?;
    spool.write_denial(denial, code)
}

impl Wrapper for Shepherd {
    fn call(&self) -> &dyn Call {
        &self.call
    }

    fn trust(&self) -> Trust {
        self.call.spool.trust
    }

    fn become_supervisor(&self) -> anyhow::Error {
        if let Err(error) = seteuid(self.effective_user) {
            return error.into();
        }
        let name = format!("{SHEPHERD}-{}", self.call.spool.job);
        let error = Command::new(&self.program).arg0(name).arg("-bg").exec();
        anyhow!(error).context(format!("cannot run {}", self.program.display()))
    }

    /// `qrsh COMMAND` asks qmaster about its job three seconds after submitting it, and from time to
    /// time after that. If the job runs and no shepherd has called yet, it exits as if all was done.
    fn patience(&self) -> Option<Duration> {
        let spool = &self.call.spool;
        let is_qrsh = !spool.is_task() && spool.get_unique_value("script_file") == Some("QRSH");
        is_qrsh.then_some(Duration::from_millis(700))
    }

    fn job_pid(&self) -> Option<i32> {
        self.call.spool.read("job_pid").ok()?.trim().parse().ok()
    }

    /// The shepherd writes `usage` when the job ends, and execd then removes the directory at once.
    fn listen_for_job_end(&self) -> Box<dyn FnOnce() -> bool> {
        let spool = &self.call.spool;
        // A parallel job outlives each of its tasks.
        if spool.is_task() {
            return Box::new(|| false);
        }
        let listener =
            Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).and_then(|listener| {
                listener.add_watch(&spool.directory, AddWatchFlags::IN_CREATE)?;
                Ok(listener)
            });
        Box::new(move || {
            let created = listener.and_then(|listener| listener.read_events()).unwrap_or_default();
            created.iter().any(|event| event.name.as_ref().is_some_and(|name| name == "usage"))
        })
    }

    fn tell_owner(&self, owner: &str, lines: &[String]) -> Result<()> {
        match error_file::locate(&self.call.spool) {
            Some(file) => error_file::append(&file, owner, lines),
            None => Ok(()),
        }
    }
}
