//! One call of the prolog: check what the scheduler has allotted, and brief the job's tasks.

use anyhow::Result;
use jiff::Timestamp;

use super::{
    drain, extend_deadline,
    patience::{self, Work},
    roster::{self, IfDoubtful},
    stop,
};
use crate::{
    decide::{adoption, briefing},
    lifecycle::{
        cleanup,
        fencing::Fencing,
        grant::{self, Granted},
        host::Host,
        inventory::Age,
        members,
        mode::HostMode,
        unmanaged_jobs::register_unmanaged_jobs,
    },
    model::{
        briefing::Briefing,
        event::{Event, Kind},
        grant::Phase,
        ids::{GpuId, SchedulerIndex},
        inventory::{Gpu, Inventory},
        job::{Choice, DeviceName, Job, Shortfall},
        outcome::{Denial, Outcome},
        request::Count,
        roster::{Device, Roster, Sharing},
        text::joined,
        view::View,
    },
    os::{devices, log::OrWarn, system::Environment},
    scheduler::{
        self,
        adapter::Surroundings,
        allotter::{Allotment, Launch, RunState},
        call::Node,
    },
};

/// The result is a fault only if the node is drained and the job can't be held for it.
pub fn run(host: &mut Host, launch: &dyn Launch) -> Result<(), Denial> {
    if launch.has_gpus() {
        return run_patiently(host, launch, Box::new(|host| Prolog::new(host, launch).run()));
    }
    if host.config_error.is_some() || devices::minors().next().is_none() {
        return Ok(());
    }
    if roster::is_kept(host) {
        brief_job_without_gpus(host, launch);
        return Ok(());
    }
    // Only on a node that has just been wired, and has had no node check yet.
    let ask_and_brief = |host: &mut Host| {
        let asked = launch.daemon().and_then(|it| roster::current(host, it, IfDoubtful::Keep));
        asked.or_warn("the scheduler's list of GPUs is unknown");
        brief_job_without_gpus(host, launch);
        Ok(())
    };
    run_patiently(host, launch, Box::new(ask_and_brief))
}

fn run_patiently(host: &mut Host, launch: &dyn Launch, work: Work) -> Result<(), Denial> {
    // Find it while it is still this process's ancestor.
    let _ = launch.daemon();
    patience::run(host, launch, work).unwrap_or_else(|error| {
        record(host, launch, Kind::Unchecked, &[], format!("{error:#}"));
        Ok(())
    })
}

/// It needs no driver, and nothing can stop the job.
fn brief_job_without_gpus(host: &Host, launch: &dyn Launch) {
    if let Some(roster) = roster::last_known(host)
        && let Ok(Some(inventory)) = host.stored_inventory()
    {
        brief(host, launch, &roster, &inventory, None);
    }
}

fn brief(
    host: &Host,
    launch: &dyn Launch,
    roster: &Roster,
    inventory: &Inventory,
    allotment: Option<&Allotment>,
) {
    if !roster.has_nvidia() {
        return;
    }
    let ledger = host.ledger().unwrap_or_default();
    let briefing = Briefing {
        devices: briefing::devices(roster, inventory, &ledger, &host.config),
        own: allotment.map(|allotment| allotment.numbers.clone()).unwrap_or_default(),
        sets_variable: allotment.is_some_and(|allotment| allotment.sets_variable),
        visible_ids: host.config.visible_ids,
        also_export: host.config.also_export.clone(),
        warnings: allotment.map(|allotment| allotment.warnings.clone()).unwrap_or_default(),
    };
    (host.store.briefing(&launch.key().id).update(|stored| *stored = Some(briefing)))
        .or_warn(format_args!("the tasks of {} keep the scheduler's variables", launch.key()));
}

fn record(host: &Host, launch: &dyn Launch, kind: Kind, gpus: &[GpuId], message: String) {
    let event = Event::new(kind, Timestamp::now(), gpus, message);
    host.record(&event.of_job(launch.key(), Some(launch.owner())));
}

/// For a job that has GPUs.
struct Prolog<'a> {
    host: &'a mut Host,
    launch: &'a dyn Launch,
    /// Empty if it is unknown.
    roster: Roster,
    allotment: Allotment,
    /// Why some of the job's GPUs may go unchecked.
    doubts: Vec<String>,
}

impl<'a> Prolog<'a> {
    fn new(host: &'a mut Host, launch: &'a dyn Launch) -> Self {
        let mut doubts = Vec::new();
        let asked = launch.daemon().and_then(|it| roster::current(host, it, IfDoubtful::Keep));
        let roster = asked.unwrap_or_else(|error| {
            doubts.push(format!("the scheduler's list of GPUs is unknown: {error:#}"));
            Roster::default()
        });
        // Where no GPU is NVIDIA's, nothing is worth asking the scheduler.
        let of_interest = if roster.has_nvidia() { &roster } else { &Roster::default() };
        let list_other_jobs_gpus = || {
            let other_jobs = host.store.list_briefed_jobs().filter(|job| *job != launch.key().id);
            let briefings = other_jobs.filter_map(|job| host.store.briefing(&job).read().ok()?);
            briefings.flat_map(|briefing| briefing.own).collect()
        };
        let mut allotment = launch.allotment(
            of_interest,
            &host.config,
            &list_other_jobs_gpus,
            host.query_deadline(),
        );
        doubts.extend(allotment.doubt.take());
        Self { host, launch, roster, allotment, doubts }
    }

    fn run(mut self) -> Result<(), Denial> {
        self.host.store.denial(&self.launch.key().id).remove();
        // Before the driver starts, in case the job can't wait for that.
        self.brief();
        let granted = match &self.host.config_error {
            Some(error) if self.may_have_nvidia() => Err(Denial::fault(error)),
            _ => self.grant(),
        };
        if *self.host.mode() == HostMode::WatchOnly {
            self.record_what_would_be(&granted);
            return Ok(());
        }
        match granted {
            Ok(granted) => {
                self.renumber_roster(&granted);
                self.allotment.warnings.extend(granted.shortfalls);
            }
            Err(denial) if self.is_ours_to_choose() => {
                self.record(denial.outcome.into(), denial.reason.clone());
                return Err(stop::requeue_without_drain(self.host, self.launch, denial));
            }
            Err(denial) => match stop::job(self.host, self.launch, &denial) {
                Ok(outcome) => {
                    self.record(denial.outcome.into(), denial.reason.clone());
                    return Err(Denial { outcome, ..denial });
                }
                Err(error) => self.doubts.push(format!("{denial}; {error:#}")),
            },
        }
        self.let_start();
        Ok(())
    }

    fn may_have_nvidia(&self) -> bool {
        let may_be_nvidia = |number: &SchedulerIndex| match self.roster.get(*number) {
            Some(entry) => entry.device != Device::OtherVendor,
            None => self.roster.has_nvidia(),
        };
        !self.allotment.uuids.is_empty() || self.allotment.numbers.iter().any(may_be_nvidia)
    }

    fn brief(&self) {
        if let Ok(Some(inventory)) = self.host.stored_inventory() {
            brief(self.host, self.launch, &self.roster, &inventory, Some(&self.allotment));
        }
    }

    /// The job's GPUs, and the numbers of those that are not in the inventory.
    fn find<'b>(&self, inventory: &'b Inventory) -> (Vec<Gpu<'b>>, Vec<SchedulerIndex>) {
        let (mut gpus, Allotment { numbers, uuids, .. }) = (inventory.gpus(), &self.allotment);
        let mut unmatched = numbers.clone();
        unmatched.retain(|number| self.roster.get(*number).is_none_or(|it| it.is_unmatched(&gpus)));
        gpus.retain(|gpu| {
            numbers.iter().filter_map(|number| self.roster.get(*number)).any(|entry| entry.is(gpu))
                || uuids.iter().any(|uuid| uuid.same_as(&gpu.id.uuid))
        });
        // With no roster, the UUIDs may still name them all.
        if self.roster.0.is_empty() && gpus.len() == numbers.len() {
            unmatched.clear();
        }
        (gpus, unmatched)
    }

    /// Returns true if the site's prolog requests GPUs on a node where the scheduler counts none.
    fn is_ours_to_choose(&self) -> bool {
        self.allotment.numbers.is_empty() && self.doubts.is_empty() && !self.roster.has_nvidia()
    }

    fn grant(&mut self) -> Result<Granted, Denial> {
        if self.is_ours_to_choose() {
            return grant::grant(self.host, &self.allotment.job, Fencing::NotWanted);
        }
        if !self.may_have_nvidia() {
            return Ok(Granted::default());
        }
        let (mut inventory, age) = self.host.inventory()?;
        if age == Age::Stored && !self.find(&inventory).1.is_empty() {
            inventory = self.host.take_inventory()?;
        }
        let (gpus, unmatched) = self.find(&inventory);
        if !unmatched.is_empty() {
            let numbers = joined(&unmatched, ",");
            self.doubts.push(format!("the scheduler's GPU {numbers} is none of this node's GPUs"));
        }
        if gpus.is_empty() {
            return Ok(Granted::default());
        }
        let mut job = self.job_on(&gpus);
        if self.allotment.uuids.is_empty() {
            self.register_unmanaged_jobs(&inventory).map_err(Denial::fault)?;
            job.may_get_others = inventory.has_one_model() && unmatched.is_empty();
        }
        if let Err(unmet) = adoption::check_request(&job, &gpus) {
            self.allotment.warnings.push(unmet.reason);
        }
        self.end_forgotten_jobs(&gpus).map_err(Denial::fault)?;
        match grant::grant(self.host, &job, Fencing::NotWanted) {
            Err(Denial { outcome: Outcome::Busy, .. })
                if self.launch.has_job_started(self.host.deadline).unwrap_or(false) =>
            {
                grant::grant(self.host, &Job { has_started: true, ..job }, Fencing::NotWanted)
            }
            result => result,
        }
    }

    /// A job from before the hooks may be using the GPUs that the scheduler has chosen for this one,
    /// if the scheduler's numbers are not CUDA's, or if the site's script set its variables.
    fn register_unmanaged_jobs(&mut self, inventory: &Inventory) -> Result<()> {
        let (key, deadline) = (self.launch.key(), self.host.query_deadline());
        let (config, view) = (self.host.config.clone(), View::Everything);
        let has_cuda_numbering = self.roster.has_cuda_numbering(inventory);
        let is_shared = self.roster.0.iter().any(|entry| entry.sharing != Sharing::Never);
        let is_accounted_for = |environment: &Environment, gpus: &[GpuId]| {
            let job =
                Surroundings { job: key, environment, config: &config, inventory, view: &view };
            let inside = scheduler::adapter(key.scheduler).inside.iter();
            let devices: Vec<_> = inside.flat_map(|inside| (inside.devices)(&job)).collect();
            let allocated = inventory.named_by(&devices);
            has_cuda_numbering && (is_shared || gpus.iter().all(|gpu| allocated.contains(gpu)))
        };
        let are_jobs_fenced = || self.launch.daemon()?.constrains_devices(deadline);
        register_unmanaged_jobs(self.host, key, inventory, &is_accounted_for, are_jobs_fenced)
    }

    fn job_on(&self, gpus: &[Gpu]) -> Job {
        let entries = || gpus.iter().map(|gpu| (gpu, self.roster.entry_of(gpu)));
        // By its files where possible, which still name it in a fresh inventory.
        let names = entries().map(|(gpu, entry)| match entry.map(|entry| &entry.device) {
            Some(Device::Nvidia(name)) => name.clone(),
            _ => DeviceName::Uuid(gpu.id.uuid.clone()),
        });
        let has_server = entries()
            .any(|(_, entry)| entry.is_some_and(|it| it.sharing == Sharing::ThroughServer));
        let mut job = self.allotment.job.clone();
        job.request.gpus = Count::Exactly(gpus.len());
        Job {
            choice: Choice::Named(names.collect()),
            shortfall: Shortfall::Warn { has_server },
            ..job
        }
    }

    /// The scheduler gives one GPU to two jobs either to share, or because the first has ended with
    /// no epilog. Only it knows which.
    fn end_forgotten_jobs(&mut self, gpus: &[Gpu]) -> Result<()> {
        let key = self.launch.key();
        let mut earlier = self.host.state()?.grants;
        earlier.retain(|grant| {
            grant.key.scheduler == key.scheduler
                && grant.phase == Phase::Active
                && !grant.key.same_job(key)
                && gpus.iter().any(|gpu| grant.holds(&gpu.id))
                && !members::shows_life(grant)
        });
        for grant in &earlier {
            let deadline = self.host.query_deadline();
            let state = self
                .launch
                .daemon()
                .and_then(|daemon| daemon.query_run_state(&grant.key, deadline));
            if state.or_warn(format_args!("{} is taken to be running", grant.key))
                == Some(RunState::Ended)
            {
                cleanup::reclaim_one(self.host, grant)?;
                self.host.store.briefing(&grant.key.id).remove();
            }
        }
        Ok(())
    }

    /// If the job was granted other GPUs than the scheduler chose, changes the roster for its
    /// briefing, so that the scheduler's numbers for the job name the granted GPUs.
    fn renumber_roster(&mut self, granted: &Granted) {
        let (chosen, _) = self.find(&granted.inventory);
        if chosen.iter().all(|gpu| granted.gpus.contains(&gpu.id)) {
            return;
        }
        let entries = &mut self.roster.0;
        let gpus = granted.inventory.gpus_of(&granted.gpus);
        for (number, gpu) in self.allotment.numbers.iter().zip(&gpus) {
            match entries.iter().position(|entry| entry.is(gpu)) {
                Some(index) => entries.swap(index, number.0 as usize),
                None => {
                    let name = DeviceName::Uuid(gpu.id.uuid.clone());
                    entries[number.0 as usize].device = Device::Nvidia(name);
                }
            }
        }
    }

    fn record(&self, kind: Kind, message: String) {
        record(self.host, self.launch, kind, &[], message);
    }

    fn record_what_would_be(&self, granted: &Result<Granted, Denial>) {
        let (gpus, mut lines) = match granted {
            Ok(granted) if granted.gpus.is_empty() => (&[][..], Vec::new()),
            Ok(granted) => {
                (&granted.gpus[..], vec![format!("would grant {}", joined(&granted.gpus, ", "))])
            }
            Err(denial) => (&[][..], vec![format!("would turn it away: {denial}")]),
        };
        lines.extend(self.doubts.iter().map(|doubt| format!("would leave it unchecked: {doubt}")));
        if !lines.is_empty() {
            record(self.host, self.launch, Kind::Watch, gpus, lines.join("; "));
        }
    }

    fn let_start(&self) {
        if !self.doubts.is_empty() {
            self.record(Kind::Unchecked, self.doubts.join("; "));
        }
        self.brief();
        let deadline = extend_deadline(self.host);
        for warning in &self.allotment.warnings {
            stop::notify(self.launch, warning, deadline);
        }
        // The kernel log tells of the other cards too.
        if let Ok(daemon) = self.launch.daemon() {
            drain::for_quarantines(self.host, daemon, &self.roster);
        }
    }
}
