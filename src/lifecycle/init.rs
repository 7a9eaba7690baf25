//! `gpu-check init`, for boot: the inventory, the site's settings and the CUDA proof.

use anyhow::{Result, ensure};

use super::{
    checkup, doubt,
    hold::{self, Length},
    host::Host,
    node_check, proof_rounds, quarantine, survey, unmanaged_jobs,
};
use crate::{
    model::{
        concern::Topic,
        inventory::{Gpu, Inventory},
        reading::{Change, Depth, Failure},
        text::{counted, joined},
    },
    os::log::OrWarn,
};

/// `lines` gets what was done. The error lists what could not be.
pub fn init(host: &mut Host, lines: &mut Vec<String>) -> Result<()> {
    let inventory = host.take_inventory()?;
    // The scheduler's node check bars them again, if there still is one.
    host.store.update_state(|state| state.barred.clear())?;
    host.store.vnode_names().remove();
    unmanaged_jobs::schedule_search(host)?;
    node_check::tidy(host)?;
    let mut failures = Vec::new();
    for gpu in inventory.whole_cards() {
        set_up_card(host, &gpu, lines, &mut failures)?;
    }
    if host.config.enforce {
        let survey = survey::take_and_record(host);
        checkup::remember(host, &survey).or_warn("the cards' records are not kept");
        prove(host, &inventory, lines, &mut failures)?;
    }
    lines.push(headline(host, &inventory)?);
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

/// A sick card is no failure of this command, but a node where no job could compute is.
fn prove(
    host: &mut Host,
    inventory: &Inventory,
    lines: &mut Vec<String>,
    failures: &mut Vec<String>,
) -> Result<()> {
    for card in inventory.whole_cards() {
        doubt::look_again(host, inventory, &card)?;
    }
    quarantine::recheck(host, inventory)?;
    let proofs = proof_rounds::at_boot(host, inventory)?;
    if let Some(fault) = host.ledger()?.concern(Topic::CudaDown, None) {
        failures.push(fault.to_string());
        return Ok(());
    }
    let texts: Vec<(&str, String)> =
        proofs.iter().map(|(gpu, proof)| (&gpu.label[..], proof.to_string())).collect();
    for alike in texts.chunk_by(|a, b| a.1 == b.1) {
        let labels = joined(alike.iter().map(|(label, _)| label), ",");
        lines.push(format!("GPU {labels}: {}.", alike[0].1));
    }
    Ok(())
}

fn headline(host: &Host, inventory: &Inventory) -> Result<String> {
    let (ledger, gpus) = (host.ledger()?, inventory.gpus());
    let is_out = |gpu: &&Gpu| {
        gpu.card.lost
            || ledger.quarantine_of(&gpu.id).is_some()
            || ledger.doubt_of(gpu.id.card()).is_some()
    };
    let (all, out) = (counted(gpus.len(), "GPU"), gpus.iter().filter(is_out).count());
    Ok(format!("{all} on driver {}, {out} out of service.", inventory.driver_version))
}

fn set_up_card(
    host: &mut Host,
    gpu: &Gpu,
    lines: &mut Vec<String>,
    failures: &mut Vec<String>,
) -> Result<()> {
    let (id, ledger) = (&gpu.id, host.ledger()?);
    if gpu.card.lost || host.keeps_away_from(&id.uuid, &ledger) || host.config.excludes(id) {
        return Ok(());
    }
    let Ok(reading) = host.examine(gpu, &ledger, Depth::BeforeJob).reading else {
        return Ok(());
    };
    host.save_ecc_counts(&ledger, [(id, &reading)]);
    if !host.config.enforce {
        return Ok(());
    }
    if host.config.persistence && reading.persistence == Some(false) {
        match host.apply(id, Change::PersistenceOn) {
            Ok(()) => {}
            // As in a container, where it is the host's to set.
            Err(failure @ (Failure::Unsupported | Failure::NoPermission)) => {
                lines.push(format!("{id} stays without persistence: {failure}."));
            }
            Err(failure) => failures.push(format!("cannot set {id}: persistence: {failure}")),
        }
    }
    if let Some(mode) = host.config.default_mode.0
        && gpu.card.mig.is_none()
        && reading.mode != Some(mode)
    {
        let set_mode = |host: &mut Host| host.apply(id, Change::Mode(mode));
        // A card that a job holds keeps the job's mode.
        match hold::while_holding(host, id, "init", Length::Brief, set_mode)? {
            None | Some(Ok(())) => {}
            Some(Err(Failure::Unsupported)) => lines.push(format!("{id} has no {mode} mode.")),
            Some(Err(failure)) => failures.push(format!("cannot set {id}: {mode} mode: {failure}")),
        }
    }
    Ok(())
}
