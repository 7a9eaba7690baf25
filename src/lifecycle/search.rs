//! Finding GPUs that are fit for a job: claim some, check them, and claim again if one fails.

use std::time::Instant;

use super::{
    claim::{Attempt, Claim},
    cleanup, cuda_start, doubt,
    host::Host,
    inventory::Age,
    prepare::{Prepared, Readiness, prepare},
    proof, quarantine,
    unmanaged_jobs::register_unmanaged_jobs,
};
use crate::{
    decide::{availability::Facts, placement},
    model::{
        concern::Topic,
        grant::Grant,
        ids::{GpuId, Uuid},
        inventory::{Gpu, Inventory},
        job::Choice,
        outcome::{Culprit, Denial, Outcome},
        reading::Failure,
        state::State,
    },
};

pub enum Found {
    /// Claimed, checked and set up. The claim is not yet active.
    Ready(Ready),
    /// An earlier call made the job's grant.
    Granted(Box<Grant>),
}

pub struct Ready {
    pub gpus: Vec<GpuId>,
    pub prepared: Prepared,
    /// Where the kernel log stood, if it could be read.
    pub log_sequence: Option<u64>,
    /// Why these GPUs, in a dry run.
    pub reasons: Option<String>,
}

/// What comes of one round of the search.
enum Next {
    Done(Found),
    ClaimAgain,
    RetakeInventory,
}

struct Search<'a, 'job> {
    host: &'a mut Host,
    claim: &'a mut Claim<'job>,
    inventory: Inventory,
    age: Age,
    /// How long to wait for another hook to let go of a GPU.
    wait_until: Instant,
    has_read_log: bool,
    doubts_seen: Vec<Uuid>,
}

/// Also returns the inventory that the GPUs were found in. Each round withholds a GPU, waits or
/// takes the one fresh inventory, so the search ends.
pub fn find_gpus(host: &mut Host, claim: &mut Claim) -> Result<(Found, Inventory), Denial> {
    cleanup::reclaim(host).map_err(Denial::fault)?;
    cleanup::reclaim_earlier_runs(host, &claim.job.key).map_err(Denial::fault)?;
    let (inventory, age) = host.inventory()?;
    quarantine::retry_after_reboot(host, &inventory).map_err(Denial::fault)?;
    if !claim.job.key.is_by_hand() && (claim.job.choice == Choice::Ours || claim.job.may_get_others)
    {
        register_unmanaged_jobs(host, &claim.job.key, &inventory, &|_, _| false, || Ok(false))
            .map_err(Denial::fault)?;
    }
    let wait_until = Instant::now() + host.config.timeout() / 2;
    let mut search = Search {
        host,
        claim,
        inventory,
        age,
        wait_until,
        has_read_log: false,
        doubts_seen: Vec::new(),
    };
    loop {
        match search.round()? {
            Next::Done(found) => return Ok((found, search.inventory)),
            Next::ClaimAgain => {}
            Next::RetakeInventory => {
                search.inventory = search.host.take_inventory()?;
                search.age = Age::Fresh;
            }
        }
    }
}

impl Search<'_, '_> {
    fn round(&mut self) -> Result<Next, Denial> {
        match self.claim.attempt(self.host, &self.inventory)? {
            Attempt::Claimed { gpus, other_grants, ousted } => {
                ousted.iter().for_each(|hold| proof::end_early(self.host, &self.inventory, hold));
                self.check(gpus, &other_grants)
            }
            Attempt::AlreadyGranted(grant) => Ok(Next::Done(Found::Granted(grant))),
            Attempt::SoonFree(_) if self.may_wait() => {
                self.host.pause(self.wait_until);
                cleanup::reclaim(self.host).map_err(Denial::fault)?;
                Ok(Next::ClaimAgain)
            }
            Attempt::SoonFree(state) => {
                let denial = self.claim.busy(self.host, &self.inventory, &state);
                self.deny_unless_stale(denial)
            }
            Attempt::Denied(denial) => self.deny_unless_stale(denial),
        }
    }

    fn may_wait(&self) -> bool {
        !self.host.mode().is_dry_run() && Instant::now() < self.wait_until
    }

    fn deny_unless_stale(&mut self, denial: Denial) -> Result<Next, Denial> {
        if denial.outcome == Outcome::Busy && self.clears_a_doubt(&denial)? {
            return Ok(Next::ClaimAgain);
        }
        if self.age == Age::Fresh {
            return Err(denial);
        }
        if let Some(inventory) = self.host.ask_silent_cards(&self.inventory)? {
            (self.inventory, self.age) = (inventory, Age::Fresh);
            return Ok(Next::ClaimAgain);
        }
        if self.fresh_inventory_may_help(&denial)? {
            return Ok(Next::RetakeInventory);
        }
        Err(denial)
    }

    /// A card in doubt is looked at again only for a job that can't do without it.
    fn clears_a_doubt(&mut self, denial: &Denial) -> Result<bool, Denial> {
        let ledger = self.host.ledger().map_err(Denial::fault)?;
        for gpu in self.inventory.whole_cards() {
            let card = &gpu.id.uuid;
            let is_wanted = !matches!(&denial.culprit, Culprit::Card(other) if other != card);
            if is_wanted
                && ledger.doubt_of(card).is_some()
                && !self.doubts_seen.contains(card)
                && Instant::now() < self.wait_until
            {
                self.doubts_seen.push(card.clone());
                if doubt::look_again(self.host, &self.inventory, &gpu).map_err(Denial::fault)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// A node that is merely full is not worth a look at every card.
    fn fresh_inventory_may_help(&mut self, denial: &Denial) -> Result<bool, Denial> {
        let inventory = &self.inventory;
        if denial.outcome != Outcome::Busy || self.host.may_have_other_instances(inventory) {
            return Ok(true);
        }
        let has_lost_card = inventory.cards.iter().any(|card| card.lost);
        if has_lost_card {
            self.host.start_driver();
        }
        Ok(has_lost_card && self.host.is_outdated(inventory).map_err(Denial::of_driver)?)
    }

    fn check(&mut self, ids: Vec<GpuId>, other_grants: &State) -> Result<Next, Denial> {
        // The log is read while the driver starts.
        self.host.start_driver_on(&ids);
        if !self.has_read_log {
            self.host.judge_kernel_log(&self.inventory).map_err(Denial::fault)?;
            self.has_read_log = true;
        }
        let mut ledger = self.host.ledger().map_err(Denial::fault)?;
        if ledger.concern(Topic::CudaDown, None).is_some() {
            cuda_start::check(self.host, &self.inventory).map_err(Denial::fault)?;
            ledger = self.host.ledger().map_err(Denial::fault)?;
        }
        if let Some(fault) = ledger.concerns_of(None).find(|it| it.topic.is_node_fault()) {
            return Err(Denial::fault(fault).because_of(Culprit::Driver));
        }
        let is_outdated = match self.host.is_outdated(&self.inventory) {
            // The card hangs the driver's start, and is now in doubt.
            Err(Failure::Unresponsive(_)) => false,
            answer => answer.map_err(Denial::of_driver)?,
        };
        if is_outdated && self.age == Age::Stored {
            return Ok(Next::RetakeInventory);
        }
        let gpus = self.inventory.gpus_of(&ids);
        match prepare(self.host, self.claim, &gpus, other_grants)? {
            Readiness::Ready(prepared) => {
                let reasons = self.reasons(&gpus, other_grants)?;
                let ready =
                    Ready { gpus: ids, prepared, log_sequence: self.host.log_sequence, reasons };
                Ok(Next::Done(Found::Ready(ready)))
            }
            Readiness::Unfit => Ok(Next::ClaimAgain),
            Readiness::Changed(_) if self.age == Age::Stored => Ok(Next::RetakeInventory),
            Readiness::Changed(uuid) => {
                self.claim.withheld.insert(uuid, Failure::Changed.to_string());
                Ok(Next::ClaimAgain)
            }
        }
    }

    fn reasons(&self, gpus: &[Gpu], state: &State) -> Result<Option<String>, Denial> {
        let Claim { job, withheld, .. } = &self.claim;
        if !self.host.mode().is_dry_run() || job.choice != Choice::Ours {
            return Ok(None);
        }
        let (ledger, view) =
            (&self.host.ledger().map_err(Denial::fault)?, &self.host.machine.view());
        let facts = Facts { config: &self.host.config, state, ledger, view, withheld };
        Ok(Some(placement::explain(job, gpus, &self.inventory, facts)))
    }
}
