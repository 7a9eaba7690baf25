//! A queue's prolog runs in the submitter's environment and directory, so all that is known of the
//! job comes from its shepherd and from qmaster.

use std::{
    cell::Cell,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    request::{HostShare, Submission},
    spool::Spool,
};
use crate::{
    model::{
        ids::ProcessId,
        index_set::IndexSet,
        job::{Anchor, Choice, Job, JobKey, Marker, Scheduler},
        outcome::{Denial, Outcome},
        request::Request,
    },
    os::{affinity, command, log::OrWarn, process::Process, system},
    report::exports::{Allocation, Format},
    scheduler::{
        adapter::Invocation,
        call::{Call, Node, Retry, Task, ToFence, WithoutGrant},
        daemon, is_supervisor,
    },
};

pub struct GridEngine {
    key: JobKey,
    /// The shepherd, or the process that is about to become it.
    shepherd: Process,
    pub spool: Spool,
    /// Where Grid Engine's programs are.
    pub programs: PathBuf,
    is_under_job_limits: bool,
    /// See [`Invocation::request`].
    script_request: Option<Result<Request, String>>,
    /// `setup` installs the wrapper and the sensor together. A queue's prolog may have none.
    has_sensor: bool,
    /// qmaster has said that the job wants no GPU here.
    wants_no_gpu: Cell<bool>,
}

/// How long a parallel job's first task here waits for qmaster. `qrsh` gives up after a minute.
const WAIT_FOR_QMASTER: Duration = Duration::from_secs(15);

/// A site's own script may stand between the shepherd and the hook.
pub fn shepherd_above() -> Result<Process> {
    let shepherd = Process::this()?
        .ancestors()
        .find(|process| is_supervisor(Scheduler::Sge, process))
        .context("`sge` is for a queue's prolog and epilog, and no sge_shepherd started this")?;
    ensure!(
        system::is_root(),
        "a queue's prolog and epilog must run as root; with qconf -mq, write root@ before their paths"
    );
    Ok(shepherd)
}

impl GridEngine {
    /// For a queue's prolog or epilog.
    pub fn under_shepherd(invocation: &Invocation) -> Result<Self> {
        let shepherd = shepherd_above()?;
        let call = Self::new(daemon::program_directory(&shepherd)?, shepherd)?;
        Ok(Self {
            is_under_job_limits: invocation.limits_too_low.is_some(),
            script_request: invocation.request.clone(),
            has_sensor: false,
            ..call
        })
    }

    pub fn new(programs: PathBuf, shepherd: Process) -> Result<Self> {
        let spool = Spool::of(shepherd.id.pid)?;
        // The tasks of a parallel job come and go, and share whatever run is here.
        let ProcessId { pid, started } = shepherd.id;
        let run = if spool.is_task() { None } else { Some(format!("{pid}.{started}")) };
        let key = JobKey::new(Scheduler::Sge, &spool.id(), run)?;
        Ok(Self {
            key,
            shepherd,
            spool,
            programs,
            is_under_job_limits: false,
            script_request: None,
            has_sensor: true,
            wants_no_gpu: Cell::new(false),
        })
    }

    fn ask_qmaster(&self, node: &dyn Node, share: &HostShare) -> Result<Submission, Denial> {
        let program = match &node.config().sge.qstat {
            Some(program) => program.0.clone(),
            None => self.programs.join("qstat"),
        };
        let mut qstat = self.client(&program).map_err(Denial::fault)?;
        let environment_named = |name: &str| {
            let mut qconf = self.client(&program.with_file_name("qconf"))?;
            command::output(qconf.args(["-sp", name]), node.query_deadline())
        };
        qstat.args(["-xml", "-j", &self.spool.job.to_string()]);
        command::output(&mut qstat, node.query_deadline())
            .and_then(|xml| Submission::parse(&xml, share, &environment_named).context("qstat"))
            .map_err(|error| {
                Denial::busy(format!("cannot learn what {} asked for: {error:#}", self.key))
            })
    }

    fn client(&self, program: &Path) -> Result<Command> {
        let mut client = command::trusted(program, self.spool.trust)?;
        // The shepherd's environment is execd's. It names the cell, the ports and any libraries.
        client.envs(self.shepherd.environment().context("cannot read the shepherd's environment")?);
        Ok(client)
    }

    /// A task can't be requeued, so it waits a while, and then starts with no GPU. That is all that
    /// most jobs want, and takes nobody else's.
    fn ask_for_task(&self, node: &dyn Node, share: &HostShare) -> Option<Submission> {
        let give_up = Instant::now() + WAIT_FOR_QMASTER;
        loop {
            let answer = self.ask_qmaster(node, share);
            if answer.is_ok() || Instant::now() >= give_up.min(node.query_deadline()) {
                return answer.or_warn("a task starts with no GPU");
            }
            sleep(Duration::from_millis(500));
        }
    }

    /// Returns true if the cell is installed for systemd. Unlike `config`, no submitter can affect this.
    fn has_systemd_slice(&self) -> bool {
        let environment = self.shepherd.environment().unwrap_or_default();
        let cell = environment.get("SGE_CELL").map_or("default", String::as_str);
        let root = environment.get("SGE_ROOT").map(Path::new);
        root.is_some_and(|root| root.join(cell).join("common/slice_name").exists())
    }

    fn anchor(&self) -> Anchor {
        Anchor { group: self.spool.group(), ..Anchor::new(self.shepherd.id) }
    }

    fn cores(&self) -> IndexSet {
        self.spool.bound_cores().unwrap_or_else(|| affinity::cores(self.shepherd.id.pid))
    }

    fn export(&self, allocation: &Allocation) -> Result<()> {
        let order = self.spool.variable("CUDA_DEVICE_ORDER")?;
        if self.wants_no_gpu.get() && self.spool.is_parallel() {
            self.spool.note_no_gpu().or_warn("the job's tasks will have to ask qmaster");
        }
        self.spool.append("environment", &allocation.exports(order.as_deref()).render(Format::Env))
    }
}

impl Call for GridEngine {
    fn key(&self) -> &JobKey {
        &self.key
    }

    fn owner(&self) -> Option<String> {
        self.spool.get_unique_value("job_owner").map(str::to_owned)
    }

    fn to_fence(&self) -> Option<ToFence> {
        // Open Cluster Scheduler then gives the job a scope of its own.
        let is_moved_later = self.spool.values("enable_systemd").any(|value| value != "0")
            && self.has_systemd_slice();
        Some(ToFence { process: self.shepherd.id, is_moved_later })
    }

    fn job(&self, node: &mut dyn Node) -> Result<Job, Denial> {
        let (key, spool) = (&self.key, &self.spool);
        let share = spool.host_share().map_err(Denial::fault)?;
        let refuse = |reason| Denial::wrong_request(key, reason);
        let (owner, request, devices) = if let Some(request) = &self.script_request {
            // qmaster is not queried, so the node need not be a submit host.
            let owner =
                self.owner().ok_or("its paths or arguments contain a job_owner line".into());
            (owner.map_err(refuse)?, request.clone().map_err(refuse)?, Vec::new())
        } else {
            let submission = if !spool.is_task() {
                self.ask_qmaster(node, &share)?
            } else if let Some(submission) = self.ask_for_task(node, &share) {
                submission
            } else {
                return Ok(Job::new(key.clone(), String::new(), Request::default()));
            };
            let (request, devices) = submission.request(node.config()).map_err(refuse)?;
            (submission.owner, request, devices)
        };
        self.wants_no_gpu.set(request.wants_no_gpu());
        // On the other hosts of a parallel job, only this directory lasts from task to task.
        let job_directory = Marker { path: spool.job_directory().to_owned(), grace_seconds: 0 };
        Ok(Job {
            choice: if devices.is_empty() { Choice::Ours } else { Choice::Named(devices) },
            anchor: Some(self.anchor()),
            marker: spool.is_task().then_some(job_directory),
            cores: self.cores(),
            hosts: share.hosts,
            ..Job::new(key.clone(), owner, request)
        })
    }

    fn deliver(&self, allocation: &Allocation) -> Result<(), Denial> {
        match self.export(allocation) {
            Ok(()) => Ok(()),
            // The next try would fail too. A fault under a job's limits holds only that job.
            Err(error) if self.is_under_job_limits => Err(Denial::fault(error)),
            // Users can fill the spool's disk, so this is not worth a queue.
            Err(error) => Err(Denial::busy(error)),
        }
    }

    fn as_task(&self, _: &dyn Node) -> Option<Task> {
        if !self.spool.is_task() {
            return None;
        }
        let without_grant = if self.spool.has_no_gpu_note() {
            WithoutGrant::WantsNoGpu
        } else if self.spool.job_began_unwired() {
            WithoutGrant::Unwired
        } else {
            WithoutGrant::Ask
        };
        Some(Task { anchor: Some(self.anchor()), cores: self.cores(), without_grant })
    }

    fn retry(&self) -> Retry {
        // A job in a reservation comes back whatever the sensor reports.
        if self.has_sensor && !self.spool.is_task() {
            Retry::AtOnce
        } else {
            Retry::LaterUnlessFault
        }
    }

    fn for_scheduler(&self, denial: Denial) -> Denial {
        if self.has_sensor && denial.outcome == Outcome::Fault {
            return Denial { outcome: Outcome::Busy, ..denial };
        }
        denial
    }
}
