//! What NVIDIA's kernel module says in `/proc`. Nothing here starts a GPU.

use std::{
    fs,
    io::{self, Write},
    os::fd::AsRawFd,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::sys::{
    signal::{Signal, kill},
    wait::waitpid,
};

use super::{fork, log::OrWarn, pci};
use crate::model::{
    ids::{Minor, PciAddress, Uuid},
    inventory::Card,
};

const CARDS: &str = "/proc/driver/nvidia/gpus";
const TIME_TO_DESCRIBE: Duration = Duration::from_secs(1);

/// Drivers 535 to 580 describe a card only under the lock that a hung call holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Describe {
    Try,
    /// A process is known to be stuck in the driver, and another would join it.
    Skip,
}

/// Of the cards that the module has taken on, in order.
pub fn addresses() -> Vec<PciAddress> {
    let entries = fs::read_dir(CARDS).into_iter().flatten().flatten();
    let mut addresses: Vec<PciAddress> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    addresses.sort();
    addresses
}

/// The cards that should be there, in PCI order, whether or not they answer: those that the module
/// has taken on, and those on the bus that it has not.
pub fn cards(describe: Describe) -> Vec<Card> {
    let taken = addresses();
    let mut texts = String::new();
    if describe == Describe::Try && !taken.is_empty() {
        texts = descriptions(&taken).or_warn("cards are known only by address").unwrap_or_default();
    }
    let mut texts = texts.split('\0');
    let mut cards: Vec<Card> =
        taken.iter().filter_map(|pci| card(*pci, texts.next().unwrap_or(""))).collect();
    for on_bus in pci::cards().into_iter().filter(|card| !taken.contains(&card.pci)) {
        let is_missed = match on_bus.driver.as_deref() {
            None => true,
            // Beside others, it is one that a container hides, or that the site has set apart.
            Some("nvidia" | "nouveau") => taken.is_empty(),
            // It is passed through to a virtual machine.
            Some(_) => false,
        };
        if is_missed {
            cards.push(Card::unknown_at(on_bus.pci));
        }
    }
    cards.sort_by_key(|card| card.pci);
    cards
}

/// Each ends in a NUL. A child reads them, since the read may never return.
fn descriptions(cards: &[PciAddress]) -> Result<String> {
    let (from_child, to_parent) = io::pipe()?;
    let child = fork::disposable(to_parent.as_raw_fd(), move || {
        let read = |pci| fs::read_to_string(format!("{CARDS}/{pci}/information"));
        let texts: String = cards.iter().map(|pci| read(pci).unwrap_or_default() + "\0").collect();
        fork::exit_code((&to_parent).write_all(texts.as_bytes()).ok())
    })?;
    let has_answered = fork::answers_within(TIME_TO_DESCRIBE, &from_child)?;
    if !has_answered {
        kill(child, Signal::SIGKILL)?;
    }
    ensure!(has_answered, "the kernel module does not describe them in time");
    let texts = io::read_to_string(from_child)?;
    waitpid(child, None)?;
    Ok(texts)
}

/// `None` if the module has been told to leave it alone.
fn card(pci: PciAddress, description: &str) -> Option<Card> {
    let field = |name| {
        let mut lines = description.lines();
        lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).map(str::trim)
    };
    if [field("GPU Excluded"), field("Blacklisted")].contains(&Some("Yes")) {
        return None;
    }
    let unknown = Card::unknown_at(pci);
    Some(Card {
        uuid: field("GPU UUID").and_then(|uuid| uuid.parse().ok()).unwrap_or(Uuid::unknown_at(pci)),
        minor: field("Device Minor").and_then(|minor| minor.parse().ok()).map(Minor),
        model: field("Model").unwrap_or(&unknown.model).to_owned(),
        ..unknown
    })
}

pub fn version() -> Option<String> {
    let text = fs::read_to_string("/proc/driver/nvidia/version").ok()?;
    let is_version =
        |word: &&str| word.contains('.') && word.chars().all(|c| c.is_ascii_digit() || c == '.');
    text.lines().next()?.split_whitespace().find(is_version).map(str::to_owned)
}

/// The instances that exist now, such as `gpu0/gi1 gpu0/gi1/ci0`. A change on any card changes
/// how CUDA counts the others, and this shows it with no driver call.
pub fn mig_layout() -> String {
    let entries = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names = Vec::new();
    for card in entries("/proc/driver/nvidia/capabilities".into()) {
        for instance in entries(card.path().join("mig")) {
            let name = format!("{}/{}", card.file_name().display(), instance.file_name().display());
            let parts = entries(instance.path()).filter(|part| part.file_name() != "access");
            names.extend(parts.map(|part| format!("{name}/{}", part.file_name().display())));
            names.push(name);
        }
    }
    names.sort();
    names.join(" ")
}
