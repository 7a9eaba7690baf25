//! A scheduler's periodic check of the node. A GPU that it counts out gets no prolog, so nothing
//! else would put that GPU right, or write down what is wrong with it.

use anyhow::Result;
use jiff::Timestamp;

use super::{
    allotment::{
        drain,
        roster::{self, IfDoubtful},
    },
    checkup, cleanup, compute_mode, cuda_start, doubt,
    host::Host,
    inventory::Age,
    metering,
    mode::HostMode,
    proof_rounds, quarantine, strays, survey,
};
use crate::{
    decide::node_notes,
    model::{
        concern::{Concern, Topic},
        config::Config,
        inventory::Gpu,
        ledger::Ledger,
        survey::{GpuState, Survey, Surveyed},
    },
    os::{
        log::OrWarn,
        system::{self, Environment},
    },
    scheduler::{self, allotter::Daemon},
};

pub fn mode(config: &Config) -> HostMode {
    if config.enforce && system::is_root() { HostMode::NodeCheck } else { HostMode::DryRun }
}

/// The survey, and whether a scheduler that picks GPUs itself should keep jobs off the node.
/// `environment` shows whether an allotter has started this check. We then drain it ourselves.
pub fn run(host: &mut Host, environment: &Environment) -> (Survey, bool) {
    let mut allotters = scheduler::allotters().filter(|_| !host.mode().is_dry_run());
    let daemon = allotters.find_map(|allotter| (allotter.daemon)(environment));
    let Some(daemon) = daemon.and_then(|daemon| daemon.or_warn("the node can't be drained")) else {
        let survey = survey_and_tidy(host, None);
        let must_drain = host.config.enforce && node_notes::must_drain(&survey);
        return (survey, must_drain);
    };
    let began = Timestamp::now();
    let roster = roster::current(host, &*daemon, IfDoubtful::AskAgain).ok();
    let survey = survey_and_tidy(host, Some(&*daemon));
    // A typo that has reached every node must not drain them all.
    if host.config_error.is_none() {
        drain::for_survey(host, &*daemon, roster.as_ref(), &survey, began);
    }
    (survey, drain::is_wanted(host, &*daemon))
}

pub fn survey_and_tidy(host: &mut Host, daemon: Option<&dyn Daemon>) -> Survey {
    if host.mode().is_dry_run() {
        return survey::take(host);
    }
    let survey = survey_and_follow_up(host, daemon);
    if survey.expects_gpus {
        let mut trouble = survey.trouble.join("; ");
        if trouble.is_empty() && survey.has_too_few_well() && survey.count(GpuState::is_sick) > 0 {
            trouble = node_notes::verdict(&survey, &node_notes::of_node(&survey)).1;
        }
        host.note_node_fault(Some(&trouble[..]).filter(|trouble| !trouble.is_empty()));
    }
    survey
}

fn survey_and_follow_up(host: &mut Host, daemon: Option<&dyn Daemon>) -> Survey {
    let before = host.ledger().unwrap_or_default();
    let tidied = tidy(host);
    let mut survey = survey::take_and_record(host);
    // A node with no GPU has no driver to tidy up with, and needs none.
    if survey.rows().next().is_none() {
        return survey;
    }
    tidied.or_warn("the node check could not tidy up");
    metering::sample_all(host, &mut survey, daemon).or_warn("the jobs' use is not sampled");
    let has_changed = follow_up(host, &before, &survey).or_warn("the node check was cut short");
    if has_changed == Some(true) { survey::take_and_record(host) } else { survey }
}

/// Looks more closely at the cards that need it. True if `survey` is then out of date. `before` is
/// the ledger as this command found it.
fn follow_up(host: &mut Host, before: &Ledger, survey: &Survey) -> Result<bool> {
    let has_new_links = |(gpu, surveyed): (Gpu, &Surveyed)| {
        surveyed.reading.as_ref().and_then(|reading| reading.nvlinks_up) > Some(gpu.card.nvlinks)
    };
    // Links to a switch come up only once the fabric manager has started.
    if survey.rows().any(has_new_links) {
        host.take_inventory()?;
    }
    let remembered = checkup::remember(host, survey).or_warn("the cards' records are not kept");
    let mut has_changed = remembered == Some(true);
    if survey.node_faults.is_empty() {
        cuda_start::check(host, &survey.inventory)?;
        has_changed |= host.ledger()?.concern(Topic::CudaDown, None).is_some();
    }
    for card in survey.inventory.whole_cards() {
        has_changed |= doubt::look_again(host, &survey.inventory, &card)?;
    }
    has_changed |= doubt::quarantine_repeat(host, before, survey)?;
    has_changed |= quarantine::recheck(host, &survey.inventory)?;
    if has_changed {
        compute_mode::restore_all(host)?;
    }
    if survey.trouble.is_empty() {
        has_changed |= proof_rounds::of_free_cards(host, survey)?;
    }
    Ok(has_changed)
}

/// All that a prolog would put right in passing.
pub(super) fn tidy(host: &mut Host) -> Result<()> {
    let (mut inventory, age) = host.inventory()?;
    host.store.ledger.keep_reserve().or_warn("a full disk would lose a quarantine");
    if age == Age::Stored && host.is_outdated(&inventory) == Ok(true) {
        inventory = host.take_inventory()?;
    } else if age == Age::Stored {
        let asked = host.ask_silent_cards(&inventory).or_warn("a card stays unknown");
        inventory = asked.flatten().unwrap_or(inventory);
    }
    cleanup::reclaim(host)?;
    if let Some(load) = host.judge_kernel_log(&inventory)?.and_then(|log| log.load_sequence) {
        forget_earlier_loads(host, load)?;
        quarantine::retry_after_reload(host, &inventory, load)?;
    }
    quarantine::retry_after_reboot(host, &inventory)?;
    compute_mode::restore_all(host)?;
    strays::fence_all(host)?;
    host.remove_empty_fences();
    Ok(())
}

/// What the kernel log said before the driver was loaded again is no longer true.
fn forget_earlier_loads(host: &Host, load: u64) -> Result<()> {
    let is_past = |concern: &Concern| {
        matches!(concern.topic, Topic::SwitchDown | Topic::SwitchError(_) | Topic::Xid(_))
            && concern.log_sequence.is_some_and(|sequence| sequence < load)
    };
    if host.ledger()?.concerns.iter().any(is_past) {
        host.store.update_ledger(|ledger| ledger.concerns.retain(|concern| !is_past(concern)))?;
    }
    Ok(())
}
