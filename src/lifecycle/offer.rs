//! Having a scheduler count only the GPUs that this node could grant.

use anyhow::Result;

use super::{cleanup, host::Host, members, occupants};
use crate::{
    decide::offer::{Room, suits_all},
    model::{
        grant::{Grant, Phase},
        lowered::Value,
        survey::{GpuState, Holder, Liveness, Survey},
    },
    os::log::OrWarn,
    scheduler::books::{Books, Page},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Periodic,
    /// The scheduler has just sent a job that had to be turned away, and is about to send it again.
    TurnedAway,
}

pub struct Offered {
    /// See [`Room::bars_own_numbers`].
    pub bars_own_numbers: bool,
    /// The scheduler's counts are too high, and could not be lowered.
    pub has_failed: bool,
}

/// On a node that is well, this asks the scheduler nothing.
pub fn update(host: &mut Host, survey: &Survey, books: &dyn Books, occasion: Occasion) -> Offered {
    if host.mode().is_dry_run() {
        return Offered { bars_own_numbers: false, has_failed: false };
    }
    let least = host.config.min_gpus as usize;
    let bars_own_numbers = least > 1
        && survey.expects_gpus
        && (occasion == Occasion::TurnedAway
            || !books.waiting(host).is_ok_and(|waiting| suits_all(least, &waiting)));
    let update = Update { survey, books, occasion, bars_own_numbers };
    let mut has_failed = false;
    if update.is_needed(host)
        && let Some(page) = books.read(host).or_warn("the scheduler's counts are unknown")
    {
        has_failed = update.apply(host, &*page).or_warn("the scheduler's counts stay").is_none();
    }
    Offered { bars_own_numbers, has_failed }
}

/// Returns the names under which the scheduler lists this host, or none if they must be queried.
pub fn read_vnode_names(host: &Host) -> Vec<String> {
    host.store.vnode_names().read().unwrap_or_default()
}

pub fn keep_vnode_names(host: &Host, names: Vec<String>) {
    if names != read_vnode_names(host) {
        host.store.vnode_names().replace(&names).or_warn("the next node check lists every vnode");
    }
}

struct Update<'a> {
    survey: &'a Survey,
    books: &'a dyn Books,
    occasion: Occasion,
    bars_own_numbers: bool,
}

impl Update<'_> {
    fn its_grants(&self) -> impl Iterator<Item = &Grant> {
        let holders = self.survey.gpus.iter().flat_map(|gpu| &gpu.holders);
        let grants = holders.map(|holder| &holder.grant);
        grants.filter(|it| it.key.scheduler == self.books.scheduler() && it.phase == Phase::Active)
    }

    fn is_needed(&self, host: &Host) -> bool {
        self.occasion == Occasion::TurnedAway
            || self.bars_own_numbers
            || (self.survey.expects_gpus && !self.survey.trouble.is_empty())
            || !self.room(host, &|_| true).out.is_empty()
            || self.its_grants().any(|grant| !members::shows_life(grant))
            || !host.store.lowered.read().is_ok_and(|lowered| lowered.is_empty())
    }

    fn apply(&self, host: &mut Host, page: &dyn Page) -> Result<()> {
        let jobs = page.jobs();
        let is_dropped =
            |grant: &Grant| jobs.as_ref().is_some_and(|ids| !ids.contains(&grant.key.id));
        // It was deleted as it started, so no epilog comes.
        let never_began = |grant: &&Grant| is_dropped(grant) && !members::shows_life(grant);
        let released: Vec<&Grant> = self.its_grants().filter(never_began).collect();
        for grant in &released {
            cleanup::reclaim_one(host, grant)?;
        }
        let is_counted = |holder: &Holder| {
            // Counted out for good, a suspended job's GPUs would never be there for it to resume.
            let may_resume =
                holder.liveness == Liveness::Suspended && self.occasion == Occasion::Periodic;
            let grant = &holder.grant;
            may_resume || !is_dropped(grant) || grant.key.is_upkeep() || released.contains(&grant)
        };
        let (room, current) = (self.room(host, &is_counted), page.values());
        let wanted = host.store.lowered.update(|lowered| {
            let site = current.iter().map(|value| lowered.as_site_set(value)).collect();
            let wanted = page.lowered(site, &room);
            *lowered = lowered.after(&current, &wanted);
            wanted
        })?;
        let changed: Vec<Value> = wanted.into_iter().filter(|it| !current.contains(it)).collect();
        page.write(&changed, host)
    }

    /// `is_counted` says whether the scheduler knows of a holder.
    fn room<'a>(&'a self, host: &'a Host, is_counted: &dyn Fn(&Holder) -> bool) -> Room<'a> {
        let picks_any_card = self.books.picks_any_card();
        let (mut gpus, mut taken, mut out) = (Vec::new(), Vec::new(), Vec::new());
        for (gpu, surveyed) in self.survey.rows().filter(|(_, it)| it.state != GpuState::Excluded) {
            let is_unknown = |holder: &Holder| holder.is_uncounted() || !is_counted(holder);
            let is_unfit = if picks_any_card {
                occupants::obstacle(host, &gpu, surveyed, None).is_some()
            } else {
                surveyed.state.is_sick() || surveyed.state == GpuState::Occupied
            };
            if !is_unfit && !surveyed.holders.iter().any(is_unknown) {
                gpus.push(gpu);
                continue;
            }
            if !surveyed.state.is_sick() {
                taken.push(gpu.clone());
            }
            out.push(gpu);
        }
        if !self.survey.trouble.is_empty() || (picks_any_card && !out.is_empty()) {
            out.append(&mut gpus);
        }
        let bars_own_numbers = self.bars_own_numbers;
        Room { config: &host.config, gpus, taken, out, bars_own_numbers }
    }
}
