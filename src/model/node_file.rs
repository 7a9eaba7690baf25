//! A whole node in one file: what `gpu-check snapshot` writes and `--simulate` reads.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    ids::Uuid,
    inventory::Card,
    reading::{Change, Failure, Reading, Xid},
};

pub const SCHEMA: u32 = 1;
pub const MAX_CARDS: usize = 248;
pub const MAX_GPUS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeFile {
    pub schema: u32,
    pub driver_version: String,
    pub cards: Vec<Card>,
    /// By the UUID of a card or an instance.
    #[serde(default)]
    pub readings: BTreeMap<Uuid, Reading>,
    #[serde(default)]
    pub failures: BTreeMap<Uuid, Failure>,
    #[serde(default)]
    pub xids: Vec<Xid>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub switch_errors: Vec<Xid>,
}

impl NodeFile {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}');
        let node: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        if node.schema != SCHEMA {
            return Err(format!("its schema is {}, and this version reads {SCHEMA}", node.schema));
        }
        let instances = node.cards.iter().flat_map(|card| card.mig.iter().flatten());
        let uuids: Vec<&Uuid> = node
            .cards
            .iter()
            .map(|card| &card.uuid)
            .chain(instances.map(|instance| &instance.uuid))
            .collect();
        if node.cards.len() > MAX_CARDS || uuids.len() > MAX_GPUS {
            return Err(format!("it has more than {MAX_CARDS} cards or {MAX_GPUS} GPUs"));
        }
        if (1..uuids.len()).any(|at| uuids[..at].contains(&uuids[at])) {
            return Err("two of its GPUs have one UUID".to_owned());
        }
        if !node.cards.is_sorted_by(|a, b| a.pci < b.pci) {
            return Err("its cards are not in rising order of PCI address".to_owned());
        }
        Ok(node)
    }

    /// Does what the driver would. False if the card does not support it.
    pub fn apply(&mut self, uuid: &Uuid, change: Change) -> bool {
        let whole = self.cards.iter().any(|card| &card.uuid == uuid && card.mig.is_none());
        let Some(reading) = self.readings.get_mut(uuid) else {
            return false;
        };
        match (change, &mut reading.ecc) {
            (Change::Mode(mode), _) if whole && reading.mode.is_some() => reading.mode = Some(mode),
            (Change::ClearVolatileEcc, Some(ecc)) => {
                (ecc.volatile, reading.corrected_ecc) = (0, Some(0))
            }
            (Change::PersistenceOn, _) => reading.persistence = Some(true),
            _ => return false,
        }
        true
    }
}
