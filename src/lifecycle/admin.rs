//! What an admin can do to a node. Each returns the lines that say what was done.

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;

use super::{
    allotment::roster,
    cleanup::{self, Ending},
    health::Ground,
    host::Host,
    members,
};
use crate::{
    model::{
        event::{Event, Kind},
        finding::Finding,
        grant::Grant,
        inventory::{Gpu, Inventory, renumbered},
        ledger::Cure,
        text::{joined, printable, quoted},
    },
    os::{command::Clients, system::Environment},
    scheduler::{self, call::Node},
};

const MAX_REASON_LENGTH: usize = 200;

/// The stored inventory will do, so that a card can be named while the driver hangs.
pub(super) fn known_cards(host: &mut Host) -> Result<Inventory> {
    let denial = match host.inventory() {
        Ok((inventory, _)) => return Ok(inventory),
        Err(denial) => denial,
    };
    let inventory = host.last_known_inventory();
    ensure!(!inventory.cards.is_empty(), denial);
    Ok(inventory)
}

/// "job 7, job 8", or nothing.
pub(super) fn holders(host: &Host, gpu: &Gpu) -> Result<String> {
    Ok(joined(host.state()?.holders(&gpu.id).map(|grant| &grant.key), ", "))
}

pub fn quarantine(host: &mut Host, name: &str, reason: &str) -> Result<Vec<String>> {
    let reason = printable(reason.trim());
    ensure!(
        (1..=MAX_REASON_LENGTH).contains(&reason.chars().count()),
        "give a reason of 1 to {MAX_REASON_LENGTH} characters"
    );
    let inventory = known_cards(host)?;
    let gpu = inventory.named(name)?;
    let id = &gpu.id;
    // Fail before the history says that it was done.
    host.store.update_ledger(|_| ())?;
    host.quarantine(
        &id.uuid,
        id,
        &Finding::quarantine(id, Cure::Admin, reason),
        Ground::AdminsWish,
    )?;
    // An earlier admin's reason stands.
    let quarantine = host.ledger()?.quarantine.remove(&id.uuid);
    let reason = quarantine.map(|quarantine| quarantine.reason).unwrap_or_default();
    let mut lines =
        vec![format!("{id} is quarantined: {reason}. To undo: gpu-check resume {}", id.label)];
    let holders = holders(host, &gpu)?;
    if !holders.is_empty() {
        lines.push(format!("It stays with {holders} until that ends."));
    }
    Ok(lines)
}

#[derive(Clone, Copy, PartialEq)]
pub enum IfRunning {
    Refuse,
    Force,
}

/// `environment` is the admin's, for the scheduler's clients.
pub fn release(
    host: &mut Host,
    name: &str,
    if_running: IfRunning,
    environment: &Environment,
) -> Result<Vec<String>> {
    let state = host.state()?;
    let jobs: Vec<&Grant> = state.grants.iter().filter(|grant| !grant.key.is_upkeep()).collect();
    let clients = Clients { environment, deadline: host.query_deadline() };
    let grants = grants_named(&jobs, name).or_else(|error| {
        let ids = other_ids(host, name, environment);
        match jobs.iter().filter(|grant| ids.contains(&grant.key.id)).collect::<Vec<_>>()[..] {
            [only] => Ok(vec![*only]),
            _ => Err(error),
        }
    })?;
    for grant in grants.iter().filter(|_| if_running == IfRunning::Refuse) {
        const OR_FORCE: &str = "add --force to take its GPUs and end its processes on them";
        let runs = is_running(grant, &clients).with_context(|| {
            format!("{} may still be running; if it is not, {OR_FORCE}", grant.key)
        })?;
        ensure!(!runs, "{} is still running; end it first, or {OR_FORCE}", grant.key);
    }
    let mut lines = Vec::new();
    for grant in grants {
        if let Some(summary) = cleanup::release(host, &grant.key, Ending::Admin)? {
            lines.extend(summary.lines());
        }
    }
    Ok(lines)
}

/// An allotter's job may have no process here between its steps.
pub(super) fn is_running(grant: &Grant, clients: &Clients) -> Result<bool> {
    match &scheduler::adapter(grant.key.scheduler).allotter {
        _ if members::shows_life(grant) => Ok(true),
        Some(allotter) => (allotter.is_running)(&grant.key.id, clients),
        None => Ok(false),
    }
}

/// The ids of the jobs that this node's scheduler lists under another name, such as an array's.
pub fn other_ids(host: &Host, name: &str, environment: &Environment) -> Vec<String> {
    if !roster::is_kept(host) {
        return Vec::new();
    }
    let clients = Clients { environment, deadline: host.query_deadline() };
    scheduler::allotters().flat_map(|allotter| (allotter.ids_of)(name.trim(), &clients)).collect()
}

/// The grants of one job, by its whole id or by the short one that `status` shows.
fn grants_named<'a>(jobs: &[&'a Grant], id: &str) -> Result<Vec<&'a Grant>> {
    let mut named: Vec<&Grant> =
        jobs.iter().copied().filter(|grant| grant.key.id == id.trim()).collect();
    if named.is_empty() {
        named.extend(jobs.iter().filter(|grant| scheduler::short_id(&grant.key) == id.trim()));
    }
    let Some(first) = named.first() else {
        ensure!(!jobs.is_empty(), "job {} holds no GPU here; nor does any other", quoted(id));
        let others = joined(jobs.iter().map(|grant| &grant.key.id), ", ");
        bail!("job {} holds no GPU here; these do: {others}", quoted(id));
    };
    if let Some(other) = named.iter().find(|grant| grant.key.id != first.key.id) {
        bail!("that could be {} or {}; give the whole id", first.key, other.key);
    }
    Ok(named)
}

/// Drops a card that has been removed for good.
pub fn forget(host: &mut Host, name: &str) -> Result<Vec<String>> {
    let inventory = host.take_inventory().or_else(|denial| {
        // The kernel module does not load on a node whose last card has gone.
        ensure!(host.cards_without_driver().cards.is_empty(), denial);
        let mut inventory = host.last_known_inventory();
        inventory.cards.iter_mut().for_each(|card| card.lost = true);
        Ok(inventory)
    })?;
    let Gpu { id, card, .. } = inventory.named(name)?;
    ensure!(
        card.lost,
        "{id} is there; to keep jobs off it, quarantine it or list it under `exclude`"
    );
    host.store.inventory.update(|stored| {
        if let Some(inventory) = stored {
            let order: Vec<_> = inventory.cards.iter().map(|card| card.uuid.clone()).collect();
            let kept = inventory.cards.drain(..).filter(|card| &card.uuid != id.card());
            inventory.cards = renumbered(kept.map(|card| (card, &order[..])).collect());
        }
    })?;
    host.store.update_state(|state| state.baselines.remove(id.card()))?;
    host.record(&Event::of_gpu(
        Kind::Forget,
        Timestamp::now(),
        &id,
        format!("it was at {}", id.pci),
    ));
    Ok(vec![format!("{id} ({}) is forgotten. Any card after it has moved down one index.", id.pci)])
}
