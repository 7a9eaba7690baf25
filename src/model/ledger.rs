//! What is known of the cards' health. It outlives a boot.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    concern::{Concern, Topic},
    finding::Finding,
    ids::{GpuId, Uuid},
    reading::EccCounts,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub quarantine: BTreeMap<Uuid, Quarantine>,
    /// The error counts at the last look. Only a rise counts against a card.
    pub ecc_seen: BTreeMap<Uuid, EccCounts>,
    /// The last Xid that has been judged, and the boot whose log it is in.
    pub last_xid: Option<(String, u64)>,
    #[serde(default)]
    pub concerns: Vec<Concern>,
    #[serde(default)]
    pub tallies: Vec<Tally>,
    /// A prolog has searched for jobs that started before the hooks were installed.
    #[serde(default)]
    pub has_registered_unmanaged_jobs: bool,
}

/// So many quarantines in a week make a card wait for an admin.
pub const MAX_RELAPSES: usize = 3;
const WEEK_SECONDS: i64 = 7 * 24 * 3600;

/// What has happened to one card since we first saw it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub card: Uuid,
    /// Each code, and how often it was logged.
    pub xids: Vec<(u32, u64)>,
    /// Those for a fault, and not by an admin.
    pub quarantines: u64,
    /// When the latest of them began.
    pub relapses: Vec<Timestamp>,
    /// The reasons of the warnings that an admin has accepted.
    pub accepted: Vec<String>,
    /// When the CUDA proof last ran, and what came of it.
    pub proof: Option<(Timestamp, String)>,
    /// It has passed the proof at some time.
    #[serde(default)]
    pub has_computed: bool,
}

impl Tally {
    pub fn relapses_of_late(&self, now: Timestamp) -> impl Iterator<Item = Timestamp> {
        let is_recent = move |at: &Timestamp| now.as_second() - at.as_second() < WEEK_SECONDS;
        self.relapses.iter().copied().filter(is_recent)
    }

    pub fn count_xid(&mut self, code: u32, times: u64) {
        match self.xids.iter_mut().find(|(known, _)| *known == code) {
            Some((_, count)) => *count += times,
            None => self.xids.push((code, times)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Quarantine {
    pub reason: String,
    pub since: Timestamp,
    pub cure: Cure,
    /// The boot in which the GPU last failed.
    pub boot: String,
    /// Calls on it fail or hang, so hooks keep away, and CUDA may not count it.
    pub unresponsive: bool,
    /// The fault shows in the card's answers, so the node check can see that it has gone.
    #[serde(default)]
    pub is_rechecked: bool,
    /// Where the kernel log stood when the GPU last failed.
    #[serde(default)]
    pub log_sequence: Option<u64>,
    /// An admin has asked for it, and no fault is known.
    #[serde(default)]
    pub is_admins: bool,
    /// Why it was not lifted when that was last tried.
    #[serde(default)]
    pub obstacle: Option<String>,
}

/// The least that may end a quarantine, mildest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cure {
    Reset,
    Reboot,
    /// Only `gpu-check resume` or `gpu-check reset`.
    Admin,
}

impl Cure {
    pub fn remedy(self, gpu: &GpuId) -> String {
        let label = &gpu.label;
        match self {
            Self::Reset => format!("gpu-check reset {}, or reboot", gpu.card_label()),
            Self::Reboot => "reboot the node".to_owned(),
            Self::Admin => format!("have the card seen to, then: gpu-check resume {label}"),
        }
    }
}

impl Ledger {
    /// A card's quarantine covers its instances.
    pub fn quarantine_of(&self, gpu: &GpuId) -> Option<&Quarantine> {
        self.quarantine.get(gpu.card()).or_else(|| self.quarantine.get(&gpu.uuid))
    }

    /// Whether CUDA may not count the card, and a call on it may hang.
    pub fn is_unresponsive(&self, card: &Uuid) -> bool {
        self.quarantine.get(card).is_some_and(|quarantine| quarantine.unresponsive)
            || self.concern(Topic::NoAnswer, Some(card)).is_some()
    }

    pub fn concern(&self, topic: Topic, card: Option<&Uuid>) -> Option<&Concern> {
        self.concerns.iter().find(|concern| concern.is_on(topic, card))
    }

    pub fn concerns_of(&self, card: Option<&Uuid>) -> impl Iterator<Item = &Concern> {
        self.concerns.iter().filter(move |concern| concern.card.as_ref() == card)
    }

    pub fn doubt_of(&self, card: &Uuid) -> Option<&Concern> {
        let is_its = |concern: &&Concern| concern.card.as_ref() == Some(card);
        self.concerns.iter().filter(is_its).find(|concern| concern.topic.is_doubt())
    }

    /// In place of any on the same topic.
    pub fn raise(&mut self, new: Concern) {
        self.settle(new.topic, new.card.as_ref());
        self.concerns.push(new);
    }

    pub fn settle(&mut self, topic: Topic, card: Option<&Uuid>) {
        self.concerns.retain(|concern| !concern.is_on(topic, card));
    }

    pub fn tally(&self, card: &Uuid) -> Option<&Tally> {
        self.tallies.iter().find(|tally| tally.card == *card)
    }

    /// Whether an admin has accepted this very warning.
    pub fn accepts(&self, card: &Uuid, finding: &Finding) -> bool {
        self.tally(card).is_some_and(|tally| tally.accepted.contains(&finding.reason))
    }

    pub fn tally_mut(&mut self, card: &Uuid) -> &mut Tally {
        let at = self.tallies.iter().position(|tally| tally.card == *card).unwrap_or_else(|| {
            self.tallies.push(Tally {
                card: card.clone(),
                xids: Vec::new(),
                quarantines: 0,
                relapses: Vec::new(),
                accepted: Vec::new(),
                proof: None,
                has_computed: false,
            });
            self.tallies.len() - 1
        });
        &mut self.tallies[at]
    }

    /// Keeps the first time, and the reason that is hardest to cure. True if the reason is new.
    pub fn impose(&mut self, uuid: &Uuid, new: Quarantine) -> bool {
        let Some(old) = self.quarantine.get_mut(uuid) else {
            self.quarantine.insert(uuid.clone(), new);
            return true;
        };
        old.unresponsive |= new.unresponsive;
        old.is_rechecked &= new.is_rechecked;
        (old.boot, old.log_sequence) = (new.boot, new.log_sequence);
        // An admin's reason and a fault hide neither the other.
        if old.is_admins != new.is_admins && !old.reason.contains(&new.reason) {
            old.reason += &format!("; {}", new.reason);
            (old.cure, old.is_admins) = (Cure::Admin, false);
            return true;
        }
        let worse = new.cure > old.cure;
        if worse {
            (old.cure, old.reason) = (new.cure, new.reason);
        }
        worse
    }

    /// Like [`Self::impose`], for a fault of the card's own.
    pub fn impose_for_fault(&mut self, card: &Uuid, mut new: Quarantine) -> bool {
        if self.quarantine.get(card).is_none_or(|old| old.is_admins) {
            let tally = self.tally_mut(card);
            tally.quarantines += 1;
            tally.relapses = tally.relapses_of_late(new.since).chain([new.since]).collect();
            let times = tally.relapses.len();
            if times >= MAX_RELAPSES && new.cure != Cure::Admin {
                new.cure = Cure::Admin;
                new.reason += &format!("; it has failed {times} times in a week");
            }
        }
        self.impose(card, new)
    }

    /// The sequence number of the last Xid judged in `boot`.
    pub fn last_xid_in(&self, boot: &str) -> Option<u64> {
        match &self.last_xid {
            Some((its_boot, sequence)) if its_boot == boot => Some(*sequence),
            _ => None,
        }
    }
}
