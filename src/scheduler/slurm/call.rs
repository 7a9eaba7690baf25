//! What Slurm's Prolog is told of a job. Its environment is Slurm's own, not the user's.

use std::{
    cell::OnceCell,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;

use super::{
    controller::{self, Record},
    numbers,
    slurmd::Slurmd,
};
use crate::{
    model::{
        config::{Amount, Config},
        ids::SchedulerIndex,
        job::{Job, JobKey, Scheduler},
        reading::Mode,
        request::Request,
        roster::{Roster, Sharing},
        text::keyword,
    },
    os::{log::OrWarn, process::Process, system::Environment},
    scheduler::{
        adapter::Invocation,
        allotter::{Allotment, Daemon, Launch, Requeue},
    },
    setup::setting,
};

pub struct Slurm {
    key: JobKey,
    environment: Environment,
    /// See [`Invocation::request`].
    script_request: Option<Result<Request, String>>,
    slurmd: OnceCell<Result<Slurmd>>,
}

impl Slurm {
    pub fn new(invocation: &Invocation) -> Result<Self> {
        let environment = invocation.environment.clone();
        let id = environment
            .get("SLURM_JOB_ID")
            .context("`slurm` is for Slurm's Prolog and Epilog, and SLURM_JOB_ID is not set")?;
        let run = environment.get("SLURM_JOB_RESTART_COUNT").map_or("0", String::as_str);
        let key = JobKey::new(Scheduler::Slurm, id, Some(run.to_owned()))?;
        let script_request = invocation.request.clone();
        Ok(Self { key, environment, script_request, slurmd: OnceCell::new() })
    }

    pub(super) fn variable(&self, name: &str) -> &str {
        self.environment.get(name).map_or("", String::as_str)
    }

    pub(super) fn slurmd(&self) -> Result<&Slurmd> {
        let find = || Slurmd::find(self.variable("SLURMD_NODENAME"), &self.environment);
        self.slurmd.get_or_init(find).as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    /// A comment is free text, so what can't be made of it stops no job.
    fn request(&self, config: &Config, warnings: &mut Vec<String>) -> Request {
        match &self.script_request {
            Some(Ok(request)) => return request.clone(),
            Some(Err(reason)) => {
                warnings.push(format!("the Prolog's request is ignored: {reason}"))
            }
            None => {}
        }
        let mut accepted = Vec::new();
        for amount in
            amounts(self.variable("SLURM_JOB_CONSTRAINTS"), self.variable("SLURM_JOB_COMMENT"))
        {
            accepted.push(amount);
            if let Err(reason) = config.request(&accepted, 1)
                && let Some(amount) = accepted.pop()
            {
                warnings.push(format!("{} is ignored: {reason}", amount.name));
            }
        }
        config.request(&accepted, 1).unwrap_or_default()
    }

    /// Such as `node[1-4]`.
    pub(super) fn node_list(&self) -> Option<&str> {
        let names = ["SLURM_JOB_NODELIST", "SLURM_NODELIST"];
        names.iter().find_map(|name| self.environment.get(*name)).map(String::as_str)
    }

    fn is_on_scripts_node(&self, record: &Record) -> bool {
        // The other parts of a heterogeneous job run no script.
        let is_first_part =
            self.environment.get("SLURM_HET_JOB_ID").is_none_or(|id| *id == self.key.id);
        is_first_part && record.batch_host.as_deref() == Some(self.variable("SLURMD_NODENAME"))
    }

    /// Returns all of the job's GPUs on a node with several Types, where the Prolog's variables name
    /// only those of one Type, `known`. The rest are those that are allocated, and to no other job.
    fn complete_allocation(
        &self,
        record: &Record,
        known: &[SchedulerIndex],
        list_other_jobs_gpus: &dyn Fn() -> Vec<SchedulerIndex>,
        deadline: Instant,
    ) -> Result<Vec<SchedulerIndex>> {
        let expected_count = record.gpu_count_per_node;
        if record.has_shards || (!record.is_exclusive && expected_count == Some(known.len())) {
            return Ok(known.to_vec());
        }
        let (mut numbers, of_other_jobs) =
            (self.slurmd()?.list_allocated_gpus(deadline)?, list_other_jobs_gpus());
        numbers.retain(|number| known.contains(number) || !of_other_jobs.contains(number));
        ensure!(
            known.iter().all(|number| numbers.contains(number))
                && (record.is_exclusive || numbers.len() == expected_count.unwrap_or(known.len())),
            "its GPUs cannot be told from those of another job that is starting"
        );
        Ok(numbers)
    }

    fn query_configuration(&self, deadline: Instant) -> Result<String> {
        self.slurmd()?.ask("scontrol", &["show", "config"], deadline)
    }
}

fn has_prolog_flag(configuration: &str, flag: &str) -> bool {
    setting(configuration, "PrologFlags")
        .is_some_and(|flags| flags.split(',').any(|set| set == flag))
}

/// Returns true if every node runs the Prolog before any part of the job starts.
fn runs_prolog_at_allocation(configuration: &str) -> bool {
    has_prolog_flag(configuration, "Alloc") && !has_prolog_flag(configuration, "NoHold")
}

/// The features that the job needs, and `gpu_mode=...` from its comment.
pub fn amounts(constraints: &str, comment: &str) -> Vec<Amount> {
    let mut amounts = Vec::new();
    // With an "or", the node may have any one of them.
    if !constraints.contains('|') {
        for feature in constraints.split(['&', ',']) {
            let feature = feature.trim_matches(['[', ']', '(', ')']);
            let name = feature.split_once('*').map_or(feature, |(name, _count)| name);
            amounts.push(Amount::from_text(name, "true"));
        }
    }
    for (name, mode) in comment.split([' ', ',', ';']).filter_map(|word| word.split_once('=')) {
        if keyword(name) == "gpu_mode" {
            amounts.push(Amount::from_text("gpu_mode", mode));
        }
    }
    amounts.truncate(MAX_AMOUNTS);
    amounts
}

const MAX_AMOUNTS: usize = 64;
/// An allocation that is this much older than its first Prolog on a node was not made by that srun.
const MAX_LAUNCH_DELAY: Duration = Duration::from_secs(5);

impl Launch for Slurm {
    fn key(&self) -> &JobKey {
        &self.key
    }

    fn owner(&self) -> &str {
        self.variable("SLURM_JOB_USER")
    }

    fn has_gpus(&self) -> bool {
        !numbers(self.variable("SLURM_JOB_GPUS")).is_empty()
            || matches!(&self.script_request, Some(Ok(request)) if !request.wants_no_gpu())
    }

    fn daemon(&self) -> Result<&dyn Daemon> {
        Ok(self.slurmd()?)
    }

    fn allotment(
        &self,
        roster: &Roster,
        config: &Config,
        list_other_jobs_gpus: &dyn Fn() -> Vec<SchedulerIndex>,
        deadline: Instant,
    ) -> Allotment {
        let (mut warnings, mut doubt) = (Vec::new(), None);
        let mut request = self.request(config, &mut warnings);
        let (mut numbers, mut has_shards) = (numbers(self.variable("SLURM_JOB_GPUS")), false);
        let uses_server = self.environment.contains_key("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");

        // The variables name only the GPUs of one Type, and don't tell shards from whole GPUs.
        let has_types = roster.0.iter().any(|entry| entry.kind != roster.0[0].kind);
        let would_lock_out = request.mode_or(config.default_mode.0) == Some(Mode::ExclusiveProcess)
            && roster.0.iter().any(|entry| entry.sharing == Sharing::Directly);
        if !uses_server && !numbers.is_empty() && (has_types || would_lock_out) {
            let record =
                self.slurmd().and_then(|slurmd| controller::record(slurmd, &self.key.id, deadline));
            has_shards = record.as_ref().map_or(would_lock_out, |record| record.has_shards);
            let whole = record.and_then(|record| {
                if !has_types {
                    return Ok(numbers.clone());
                }
                self.complete_allocation(&record, &numbers, list_other_jobs_gpus, deadline)
            });
            match whole {
                Ok(whole) => numbers = whole,
                Err(error) => doubt = Some(format!("its whole allocation is unknown: {error:#}")),
            }
        }
        if (uses_server || has_shards) && request.mode.take() == Some(Mode::ExclusiveProcess) {
            warnings.push("the mode is not set, since other jobs may share the GPU".to_owned());
        }
        request.share |= has_shards && would_lock_out;

        let list = self.environment.get("CUDA_VISIBLE_DEVICES");
        let entries = list.into_iter().flat_map(|list| list.split(','));
        let job = Job {
            alias: self.environment.get("SLURM_JOB_SLUID").cloned(),
            hosts: Vec::from_iter(self.node_list().map(str::to_owned)),
            // The mode under an MPS server is for whoever starts that.
            scheduler_sets_mode: uses_server,
            ..Job::new(self.key.clone(), self.owner().to_owned(), request)
        };
        Allotment {
            job,
            numbers,
            uuids: entries.filter_map(|entry| entry.parse().ok()).collect(),
            sets_variable: list.is_some(),
            doubt,
            warnings,
        }
    }

    fn waited(&self) -> Duration {
        let Ok(me) = Process::this() else {
            return Duration::ZERO;
        };
        let mut above: Vec<Process> = me.ancestors().collect();
        let slurms = above.iter().position(|process| process.name.starts_with("slurm"));
        above.truncate(slurms.unwrap_or(0));
        above.last().unwrap_or(&me).age()
    }

    /// srun may give slurmd only 20 seconds to start its tasks. It does not wait for the Prolog on
    /// a batch script's node, nor under `PrologFlags=Alloc`.
    fn time_limit(&self, deadline: Instant) -> Result<Duration> {
        let (slurmd, configuration) = (self.slurmd()?, self.query_configuration(deadline)?);
        let value = |key: &str| setting(&configuration, key)?.split(' ').next();
        if !runs_prolog_at_allocation(&configuration)
            && !self.is_on_scripts_node(&controller::record(slurmd, &self.key.id, deadline)?)
        {
            return Ok(Duration::ZERO);
        }
        let seconds = value("PrologTimeout").or(value("PrologEpilogTimeout"));
        Ok(seconds
            .and_then(|seconds| seconds.parse().ok())
            .map_or(Duration::MAX, Duration::from_secs))
    }

    fn has_job_started(&self, deadline: Instant) -> Result<bool> {
        let record = controller::record(self.slurmd()?, &self.key.id, deadline)?;
        if self.is_on_scripts_node(&record)
            || runs_prolog_at_allocation(&self.query_configuration(deadline)?)
        {
            return Ok(false);
        }
        let launch_time = Timestamp::now() - self.waited() - MAX_LAUNCH_DELAY;
        Ok(record.batch_host.is_some()
            || record.start_time.is_some_and(|start| start < launch_time.as_second()))
    }

    fn requeue(&self, deadline: Instant) -> Result<Requeue> {
        // A heterogeneous job is requeued whole, by its first part.
        let id = self.environment.get("SLURM_HET_JOB_ID").unwrap_or(&self.key.id);
        let slurmd = self.slurmd()?;
        let record = controller::record(slurmd, id, deadline)?;
        // Under this flag, Slurm itself would requeue any batch job after the Prolog, and hold it.
        let is_forced = !record.allows_requeue
            && has_prolog_flag(&self.query_configuration(deadline)?, "ForceRequeueOnFail");
        if record.batch_host.is_none() || !(record.allows_requeue || is_forced) {
            return Ok(Requeue::Impossible);
        }
        if record.is_pending() {
            return Ok(Requeue::Done);
        }
        let name = if record.name.contains('+') { id } else { &record.name };
        let set_requeue = |value: &str| {
            slurmd.ask("scontrol", &["update", &format!("job={name}"), value], deadline)
        };
        if is_forced {
            set_requeue("requeue=1")?;
        }
        let result = slurmd.ask("scontrol", &["requeue", name], deadline);
        if is_forced {
            set_requeue("requeue=0").or_warn(format_args!("job {name} keeps Requeue=1"));
        }
        if let Err(error) = result {
            // Another of its nodes may have been quicker.
            ensure!(controller::record(slurmd, id, deadline)?.is_pending(), error);
        }
        Ok(Requeue::Done)
    }

    fn notify(&self, message: &str, deadline: Instant) -> Result<()> {
        self.slurmd()?.ask("scontrol", &["notify", &self.key.id, message], deadline).map(drop)
    }
}
