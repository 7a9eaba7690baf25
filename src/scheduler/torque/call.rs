//! What Torque's prologue can learn of a job: from its arguments, the daemon's files and the
//! server.

use std::{
    io::IsTerminal,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use super::{
    is_sister, qstat,
    request::{self, Asked},
};
use crate::{
    model::{
        job::{Anchor, Choice, DeviceName, Job, JobKey, Marker, Scheduler, Shortfall},
        outcome::{Culprit, Denial, Outcome},
        request::{Count, Request},
    },
    os::{
        affinity, cgroup, command,
        files::{self, Trust},
        process::Process,
        system::{self, same_host},
    },
    scheduler::{
        adapter::Invocation,
        call::{Call, Node, Retry, ToFence},
        distinct, is_fenced_by_scheduler, mom, xml,
    },
};

/// Longer than the default `$prologalarm`, after which the job's file is there.
const GRACE_SECONDS: i64 = 360;
const MAX_FILE_BYTES: u64 = 16 << 20;

pub struct Torque {
    key: JobKey,
    /// `None` if the site's prologue has discarded its arguments.
    owner: Option<String>,
    resources: String,
    /// See [`Invocation::request`].
    script_request: Option<Result<Request, String>>,
    script: Option<PathBuf>,
    mom_priv: PathBuf,
    is_sister: bool,
    anchor: Option<Anchor>,
    fenced_by_torque: bool,
    to_enter: Option<PathBuf>,
}

/// What Torque has given a job.
struct Assignment {
    owner: String,
    hosts: Vec<String>,
    /// As in the GPU file or in `exec_gpus`.
    gpus: String,
    asked: Asked,
}

/// The one that a build with cgroups has made for the job. A sister's prologue starts outside it.
fn cgroup_of(job: &str, hook: i32) -> Option<PathBuf> {
    let (_, own) = cgroup::for_devices(hook).ok()?;
    own.directory.ancestors().map(|above| above.join("torque").join(job)).find(|it| it.is_dir())
}

impl Torque {
    /// The arguments are job id, user, group, job name, resources, queue, account and, from
    /// Torque 6, the script. The working directory is the daemon's.
    pub fn new(invocation: &Invocation) -> Result<Self> {
        let arguments = &invocation.operands;
        let (id, owner, resources) = match &arguments[..] {
            [id, owner, _, _, resources, ..] => (id, Some(owner.clone()), resources.clone()),
            [id] if invocation.request.is_some() => (id, None, String::new()),
            _ => bail!(
                "`torque` takes a prologue's arguments, and got {} of at least 5",
                arguments.len()
            ),
        };
        let (me, is_sister) = (Process::this()?.id, is_sister(&invocation.environment));
        // On a sister no process lasts as long as the job, and the fence is for tasks yet to come.
        let anchor = if is_sister { Some(Anchor::new(me)) } else { mom::forked_for_job() };
        // Torque gives a run no number, but runs one prologue for each.
        let run = anchor.as_ref().map_or(me, |anchor| anchor.process);
        let to_enter = if is_sister { cgroup_of(id, me.pid) } else { None };
        Ok(Self {
            key: JobKey::new(Scheduler::Torque, id, Some(format!("{}.{}", run.pid, run.started)))?,
            owner,
            resources,
            script_request: invocation.request.clone(),
            script: arguments.get(7).filter(|script| script.ends_with(".SC")).map(PathBuf::from),
            fenced_by_torque: is_fenced_by_scheduler(me.pid) || to_enter.is_some(),
            to_enter,
            mom_priv: invocation.directory.clone(),
            is_sister,
            anchor,
        })
    }

    fn aux_file(&self, suffix: &str) -> Result<Option<String>, Denial> {
        let path = self.mom_priv.with_file_name("aux").join(format!("{}{suffix}", self.key.id));
        let bytes =
            files::read(&path, MAX_FILE_BYTES, Some(Trust::default())).map_err(Denial::fault)?;
        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// Job `19[1].head` has the file `19-1.head.JB`. With several daemons a host, the port is in
    /// the name too, and only the script's name shows that.
    fn job_file(&self) -> PathBuf {
        let of_script =
            self.script.as_deref().and_then(Path::file_stem).map(|stem| stem.to_string_lossy());
        let stem = match of_script {
            // An array's tasks may share one script.
            Some(stem) if !self.key.id.contains('[') || stem.contains('-') => stem.into_owned(),
            _ => self.key.id.replace('[', "-").replace(']', ""),
        };
        self.mom_priv.join("jobs").join(format!("{stem}.JB"))
    }

    fn assignment(&self, node: &dyn Node, asked: Asked) -> Result<Assignment, Denial> {
        let key = &self.key;
        let hosts = distinct(self.aux_file("")?.unwrap_or_default().lines());
        let gpu_file = self.aux_file("gpu")?;
        // A sister has no GPU file, and a `-L` request is not among the arguments.
        let lacks_gpus = asked.gpus > 0 && gpu_file.is_none();
        let lacks_request = !asked.has_nodes && (self.is_sister || gpu_file.is_some());
        if let Some(owner) = self.owner.clone()
            && !lacks_gpus
            && !lacks_request
        {
            return Ok(Assignment { owner, hosts, gpus: gpu_file.unwrap_or_default(), asked });
        }
        let on_server = self.ask_server(node).map_err(|error| {
            Denial::busy(format!("cannot learn which GPUs {key} has: {error:#}"))
        })?;
        if asked.gpus > 0 && on_server.gpus.is_empty() {
            return Err(Denial::busy(format!(
                "{key} asks for GPUs, but Torque has assigned none; \
                 check gpus= in the server's nodes file"
            )));
        }
        Ok(if asked.has_nodes { Assignment { asked, ..on_server } } else { on_server })
    }

    fn ask_server(&self, node: &dyn Node) -> Result<Assignment> {
        let mut qstat = qstat(node)?;
        let output = command::output(qstat.args(["-x", &self.key.id]), node.query_deadline())?;
        let output = xml::cleaned(&output);
        let document = xml::parse(&output).context("qstat")?;
        let job = xml::child(document.root_element(), "Job")
            .context("the server does not know the job")?;
        let slots = xml::text(job, "exec_host").unwrap_or("").split('+');
        let tasks = xml::items(job, "req_information")
            .map(|entry| (entry.tag_name().name(), entry.text().unwrap_or("")));
        let owner = self.owner.as_deref().or(xml::text(job, "euser"));
        Ok(Assignment {
            owner: owner.context("the server does not name the job's user")?.to_owned(),
            hosts: distinct(slots.filter_map(|slot| slot.split('/').next())),
            gpus: xml::text(job, "exec_gpus").unwrap_or("").to_owned(),
            asked: request::of_tasks(tasks),
        })
    }

    fn devices_here(
        &self,
        node: &dyn Node,
        assignment: &Assignment,
    ) -> Result<Vec<DeviceName>, String> {
        let here = match assignment.hosts.first() {
            Some(first) if !self.is_sister => first.clone(),
            _ => system::host_name(),
        };
        request::assigned(&assignment.gpus)?
            .iter()
            .filter(|(host, _)| same_host(host, &here))
            .map(|(_, gpu)| node.config().torque.gpu_numbers.device(gpu))
            .collect()
    }
}

impl Call for Torque {
    fn key(&self) -> &JobKey {
        &self.key
    }

    fn owner(&self) -> Option<String> {
        self.owner.clone()
    }

    fn to_fence(&self) -> Option<ToFence> {
        if self.fenced_by_torque {
            return None;
        }
        self.anchor.as_ref().map(|anchor| ToFence::new(anchor.process))
    }

    fn cgroup_to_enter(&self) -> Option<&Path> {
        self.to_enter.as_deref()
    }

    fn job(&self, node: &mut dyn Node) -> Result<Job, Denial> {
        let refused = |reason| Denial::wrong_request(&self.key, reason);
        let asked = request::parse(&self.resources).map_err(refused)?;
        let request = match &self.script_request {
            Some(request) => request.clone(),
            None => node.config().request(&asked.amounts, asked.slots),
        };
        let request = request.map_err(refused)?;
        let assignment = self.assignment(node, asked)?;
        let devices = self.devices_here(node, &assignment).map_err(refused)?;

        let mut job = Job {
            anchor: self.anchor.clone(),
            cores: affinity::own_cores(),
            hosts: assignment.hosts,
            // The prologue writes to the job's own output.
            cannot_wait: std::io::stderr().is_terminal(),
            ..Job::new(self.key.clone(), assignment.owner, request)
        };
        if self.is_sister || job.anchor.is_none() {
            job.marker = Some(Marker { path: self.job_file(), grace_seconds: GRACE_SECONDS });
        }
        if !devices.is_empty() {
            job.request.gpus = Count::Exactly(devices.len());
            job.request.mode = assignment.asked.mode.or(job.request.mode);
            job.request.reseterr |= assignment.asked.reseterr;
            job.scheduler_sets_mode = true;
            job.may_get_others = !self.fenced_by_torque;
            job.shortfall = Shortfall::WarnOfOccupants;
            // What Torque's cgroup lets through is certain, whatever the numbers mean.
            job.choice = if self.fenced_by_torque && node.view().hides_any() {
                Choice::Visible
            } else {
                Choice::Named(devices)
            };
        } else if !job.request.wants_no_gpu() && self.fenced_by_torque && node.view().hides_any() {
            if self.script_request.is_some() {
                // The site's line applies to every job, and this one requested no GPU.
                return Ok(Job { request: Request::default(), ..job });
            }
            let reason =
                "Torque has given it no GPU, and fences them all; ask with -l nodes=1:gpus=N";
            return Err(Denial::wrong_request(&self.key, reason));
        }
        Ok(job)
    }

    fn retry(&self) -> Retry {
        // A sister's prologue holds up its daemon.
        if self.is_sister { Retry::Later } else { Retry::AtOnce }
    }

    fn has_starter(&self) -> bool {
        true
    }

    /// A sister can have the job requeued only by going down until its next node check. That is
    /// right if the trouble is a card's, and not if a submitter could have caused it.
    fn for_scheduler(&self, denial: Denial) -> Denial {
        if self.is_sister && denial.outcome == Outcome::Busy && denial.culprit != Culprit::Hooks {
            return Denial { outcome: Outcome::Fault, ..denial };
        }
        denial
    }
}
