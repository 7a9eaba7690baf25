//! `gpu-prolog --job ID`, from a shell or a site's own script.

use std::io::{self, Write};

use nix::unistd::getuid;

use super::{
    adapter::{Adapter, Exit, ExitCodes},
    call::{Call, Node},
};
use crate::{
    model::{
        job::{Hints, Job, JobKey},
        outcome::Denial,
        request::Request,
    },
    os::{affinity, process::Process, system},
    report::exports::{Allocation, Format},
};

const NO_SCHEDULER: Adapter = Adapter {
    title: "by hand",
    hints: Hints { peer_access: "ask with: gpu-prolog --p2p", ..Hints::GENERAL },
    prologs: &[],
    epilog: None,
    short_id: |id| id,
    supervisor: None,
    environment_of_supervisor: None,
    job_of_supervisor: None,
    job_in_cgroup: None,
    allotter: None,
    inside: None,
};

pub static ADAPTER: Adapter = NO_SCHEDULER;
/// For the grants that gpu-hooks makes to itself.
pub static UPKEEP: Adapter = Adapter { title: "gpu-hooks", ..NO_SCHEDULER };

/// From sysexits.h.
pub const EXIT_CODES: ExitCodes = ExitCodes {
    busy: Exit::meaning(75, "Try again later."),
    refused: Exit::new(65),
    fault: Exit::new(69),
};
pub const USAGE_ERROR: u8 = 64;

pub struct ByHand {
    pub key: JobKey,
    pub request: Request,
    pub owner: Option<String>,
    pub pid: Option<i32>,
    pub format: Format,
    /// The caller's `CUDA_DEVICE_ORDER`.
    pub order: Option<String>,
}

impl Call for ByHand {
    fn key(&self) -> &JobKey {
        &self.key
    }

    fn owner(&self) -> Option<String> {
        self.owner.clone()
    }

    fn job(&self, _: &mut dyn Node) -> Result<Job, Denial> {
        let find = |pid| {
            Process::find(pid)
                .ok_or_else(|| Denial::refused(format!("--pid {pid}: no such process is running")))
        };
        let process = self.pid.map(find).transpose()?;
        let owner = self.owner.clone().or_else(|| process.as_ref()?.user());
        let owner = owner.unwrap_or_else(|| system::user_name(getuid().as_raw()));
        Ok(Job {
            anchor: process.as_ref().map(Process::as_anchor),
            cores: self.pid.map_or_else(affinity::own_cores, affinity::cores),
            ..Job::new(self.key.clone(), owner, self.request.clone())
        })
    }

    fn deliver(&self, allocation: &Allocation) -> Result<(), Denial> {
        print(&allocation.exports(self.order.as_deref()).render(self.format))
    }
}

pub(super) fn print(exports: &str) -> Result<(), Denial> {
    let mut output = io::stdout().lock();
    let written = output.write_all(exports.as_bytes()).and_then(|()| output.flush());
    written.map_err(|error| Denial::fault(format!("cannot write the exports: {error}")))
}
