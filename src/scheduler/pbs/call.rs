//! What a PBS prolog can learn of a job: from the hook, or from the job's file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::request::{amounts_on, hosts, selected_on};
use crate::{
    model::{
        config::{Amount, Config},
        index_set::IndexSet,
        job::{Anchor, Choice, DeviceName, Job, JobKey, Marker, Scheduler, Shortfall},
        outcome::Denial,
        request::{Count, Request},
    },
    os::{
        affinity, command,
        files::{self, Trust},
        system::{self, same_host},
    },
    report::exports::{Allocation, Format},
    scheduler::{
        MAX_REQUEST_BYTES,
        adapter::Invocation,
        call::{Call, Node, Retry, Task, ToFence, WithoutGrant},
        daemon, distinct, hand, mom,
    },
};

/// The job's file appears once every host's begin hooks have run.
const GRACE_SECONDS: i64 = 180;

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// The hook, once on each host of the job: `begin JOB`.
    Begin,
    /// The hook, for each task: `launch JOB`.
    Launch,
    /// `JOB USER GROUP`.
    ClassicPrologue,
}

impl Stage {
    pub fn of(operands: &[String]) -> Self {
        match operands.first().map(String::as_str) {
            Some("begin") => Self::Begin,
            Some("launch") => Self::Launch,
            _ => Self::ClassicPrologue,
        }
    }
}

/// What the hook knows of a job. It comes as JSON on standard input, which has no limit on length.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    user: String,
    run: String,
    host: String,
    exec_host: String,
    exec_vnode: String,
    /// `schedselect`: what it asked for.
    #[serde(default)]
    select: String,
    /// Job-wide resources.
    resources: Vec<(String, String)>,
    device_order: Option<String>,
}

impl Description {
    fn from_hook() -> Result<Self, Denial> {
        let text =
            files::read_text(Path::new("/dev/stdin"), 16 << 20, None).map_err(Denial::refused)?;
        serde_json::from_str(&text)
            .context("the hook's description of the job")
            .map_err(Denial::fault)
    }

    /// The classic prologue is told nothing of the request, but the job's file holds it.
    fn from_job_file(job_file: &Path, node: &dyn Node) -> Result<Self> {
        let program = daemon::client_program(mom::DAEMON, "printjob.bin")?;
        let mut printjob = command::trusted(&program, Trust::default())?;
        let output = command::output(printjob.arg(job_file), node.query_deadline())?;
        let attributes: Vec<(&str, &str)> =
            output.lines().filter_map(|line| line.split_once(" = ")).collect();
        // A line break in one of the job's variables can forge an attribute, but not remove one.
        let only = |name: &str| {
            let mut found = attributes.iter().filter(|(key, _)| *key == name);
            match (found.next(), found.next()) {
                (Some((_, value)), None) => Ok((*value).to_owned()),
                _ => bail!("printjob does not show {name} exactly once"),
            }
        };
        let resources = attributes.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix("Resource_List.")?.to_owned(), (*value).to_owned()))
        });
        Ok(Self {
            user: only("euser")?,
            run: only("run_version")?,
            host: system::host_name(),
            exec_host: only("exec_host2")?,
            exec_vnode: only("exec_vnode")?,
            select: only("schedselect").unwrap_or_default(),
            resources: resources.collect(),
            device_order: None,
        })
    }
}

pub struct Pbs {
    key: JobKey,
    stage: Stage,
    job: Description,
    /// See [`Invocation::request`].
    script_request: Option<Result<Request, String>>,
    mom_priv: PathBuf,
    anchor: Option<Anchor>,
}

fn job_file(mom_priv: &Path, key: &JobKey) -> PathBuf {
    mom_priv.join("jobs").join(format!("{}.JB", key.id))
}

impl Pbs {
    pub fn new(invocation: &Invocation, node: &dyn Node) -> Result<Self, Denial> {
        let mom_priv = super::mom_priv(&invocation.directory).map_err(Denial::fault)?;
        let stage = Stage::of(&invocation.operands);
        let ((Stage::Begin | Stage::Launch, [_, id]) | (Stage::ClassicPrologue, [id, ..])) =
            (stage, &invocation.operands[..])
        else {
            let usage = "`pbs` takes `begin JOB`, `launch JOB` or a prologue's arguments";
            return Err(Denial::fault(usage));
        };
        let key = JobKey::new(Scheduler::Pbs, id, None).map_err(Denial::fault)?;
        let job = match stage {
            Stage::Begin | Stage::Launch => Description::from_hook()?,
            Stage::ClassicPrologue => Description::from_job_file(&job_file(mom_priv, &key), node)
                .map_err(|error| {
                Denial::busy(format!("cannot learn what {key} asked for: {error:#}"))
            })?,
        };
        let anchor = if stage == Stage::Begin { None } else { mom::forked_for_job() };
        Ok(Self {
            key: JobKey { run: Some(job.run.clone()), ..key },
            script_request: invocation.request.clone(),
            mom_priv: mom_priv.to_owned(),
            stage,
            job,
            anchor,
        })
    }

    fn cores(&self) -> IndexSet {
        let pid = self.anchor.as_ref().map(|anchor| anchor.process.pid);
        pid.map_or_else(affinity::own_cores, affinity::cores)
    }

    fn request(&self, config: &Config) -> Result<Request, Denial> {
        let (key, job) = (&self.key, &self.job);
        if let Some(request) = &self.script_request {
            return request.clone().map_err(|reason| Denial::wrong_request(key, reason));
        }
        if job.exec_vnode.len().max(job.select.len()) > 8 * MAX_REQUEST_BYTES {
            return Err(Denial::wrong_request(key, "its list of chunks is longer than 8 MiB"));
        }
        let is_here =
            |name: &str| same_host(name, &job.host) || same_host(name, &system::host_name());
        let Some(mut amounts) = amounts_on(is_here, &job.exec_host, &job.exec_vnode) else {
            let reason = format!("none of the hosts of {key} is this one, {}", job.host);
            return Err(Denial::fault(reason));
        };
        // PBS leaves out of exec_vnode what its scheduler has not been told to count.
        for asked in selected_on(is_here, &job.exec_host, &job.select) {
            if config.resource(&asked.name).is_some() {
                amounts.push(asked);
            }
        }
        let ncpus = amounts.iter().find(|amount| amount.name == "ncpus");
        let slots = ncpus.and_then(|ncpus| ncpus.on_host).unwrap_or(1.0) as u32;
        // A job-wide `ngpus` is the sum over all hosts, so only the chunks may count GPUs.
        let job_wide = job.resources.iter().filter(|(name, _)| !config.counts_gpus(name));
        amounts.extend(job_wide.map(|(name, value)| Amount::from_text(name, value)));
        amounts.retain(|amount| !config.is_sites_own(amount));
        config.request(&amounts, slots).map_err(|reason| Denial::wrong_request(key, reason))
    }

    /// The UUIDs that the pbs_cgroups hook has given the job, where it manages devices.
    fn chosen_by_pbs_cgroups(&self) -> Result<Vec<DeviceName>, Denial> {
        let path = self.mom_priv.with_file_name("aux").join(format!("{}.env", self.key.id));
        let bytes = files::read(&path, 1 << 20, Some(Trust::default())).map_err(Denial::fault)?;
        let text = String::from_utf8_lossy(bytes.as_deref().unwrap_or_default());
        let list =
            text.lines().find_map(|line| line.strip_prefix("CUDA_VISIBLE_DEVICES=")).unwrap_or("");
        list.split([',', '\\'])
            .filter(|name| !name.trim().is_empty())
            .map(|name| DeviceName::parse(name, DeviceName::index).map_err(Denial::fault))
            .collect()
    }
}

impl Call for Pbs {
    fn key(&self) -> &JobKey {
        &self.key
    }

    fn owner(&self) -> Option<String> {
        Some(self.job.user.clone())
    }

    fn to_fence(&self) -> Option<ToFence> {
        // pbs_cgroups may have made a cgroup, but its own list of devices allows them all.
        self.anchor.as_ref().map(|anchor| ToFence::new(anchor.process))
    }

    fn job(&self, node: &mut dyn Node) -> Result<Job, Denial> {
        let mut job = Job {
            anchor: self.anchor.clone(),
            cores: self.cores(),
            hosts: distinct(hosts(&self.job.exec_host)),
            ..Job::new(self.key.clone(), self.job.user.clone(), self.request(node.config())?)
        };
        // Under the hook, a job may have no process here between two of its tasks.
        if self.stage != Stage::ClassicPrologue || self.anchor.is_none() {
            let path = job_file(&self.mom_priv, &self.key);
            job.marker = Some(Marker { path, grace_seconds: GRACE_SECONDS });
        }
        let devices = self.chosen_by_pbs_cgroups()?;
        if !devices.is_empty() {
            let (key, given) = (&self.key, devices.len());
            if matches!(job.request.gpus, Count::Exactly(count) if count > given) {
                let reason =
                    format!("{key} needs {}, and pbs_cgroups gave it {given}", job.request);
                return Err(Denial::busy(reason));
            }
            job.shortfall = Shortfall::WarnOfOccupants;
            job.request.gpus = Count::Exactly(devices.len());
            job.choice = Choice::Named(devices);
        }
        Ok(job)
    }

    fn deliver(&self, allocation: &Allocation) -> Result<(), Denial> {
        if self.stage != Stage::Launch {
            return Ok(());
        }
        let order = self.job.device_order.as_deref();
        hand::print(&allocation.exports(order).render(Format::Json))
    }

    fn as_task(&self, node: &dyn Node) -> Option<Task> {
        if self.stage != Stage::Launch {
            return None;
        }
        // A job that wants GPUs gets its grant at begin, so one with none had no begin hook.
        let wants_no_gpu = self.request(node.config()).is_ok_and(|request| request.wants_no_gpu());
        let without_grant =
            if wants_no_gpu { WithoutGrant::WantsNoGpu } else { WithoutGrant::Unwired };
        Some(Task { anchor: self.anchor.clone(), cores: self.cores(), without_grant })
    }

    fn retry(&self) -> Retry {
        // The hook holds up its daemon, and lowers the node's counts instead.
        if self.stage == Stage::ClassicPrologue { Retry::AtOnce } else { Retry::Later }
    }
}
