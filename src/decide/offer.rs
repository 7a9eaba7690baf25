//! What some GPUs amount to in each resource of the configuration.

use crate::model::{
    config::{Config, Gpus, Setting},
    inventory::Gpu,
    request::{Count, Request},
};

pub enum Offer {
    /// So many at once, counted for each slot.
    PerSlot(usize),
    /// So many at once, counted for each job.
    PerJob(usize),
    /// A condition that the GPUs do or do not meet.
    Switch(bool),
    /// Asks to share GPUs.
    Sharing,
    /// Its value is text that only the hook reads.
    Text,
}

impl Offer {
    pub fn count(&self) -> Option<usize> {
        match self {
            Self::PerSlot(count) | Self::PerJob(count) => Some(*count),
            _ => None,
        }
    }
}

/// The `built_in` resources and the configured ones. `taken` are in service but not to be had.
pub fn offers<'a>(
    config: &'a Config,
    built_in: &[&'a str],
    gpus: &[Gpu],
    taken: &[Gpu],
) -> Vec<(&'a str, Offer)> {
    let configured =
        config.resources.keys().map(String::as_str).filter(|name| !built_in.contains(name));
    let offer = |name: &'a str| {
        let resource = config.resource(name)?;
        let is_text = matches!(resource.model, Some(Setting::Value))
            || matches!(resource.min_memory, Some(Setting::Value))
            || matches!(resource.mode, Some(Setting::Value));
        let request = Request {
            model: resource.model.and_then(Setting::fixed),
            min_memory: resource.min_memory.and_then(Setting::fixed),
            mode: resource.mode.and_then(Setting::fixed),
            ..Request::default()
        };
        let has_peer = |gpu: &Gpu| gpus.iter().any(|other| gpu.is_peer_of(other));
        let fitting = gpus
            .iter()
            .filter(|gpu| request.accepts(gpu) && (!resource.p2p || has_peer(gpu)))
            .count();
        Some((
            name,
            match resource.gpus {
                _ if resource.share => Offer::Sharing,
                Some(Gpus::Value | Gpus::Slots) => Offer::PerSlot(fitting),
                Some(Gpus::Fixed(Count::All)) => Offer::PerSlot(usize::from(
                    fitting > 0 && !taken.iter().any(|gpu| request.accepts(gpu)),
                )),
                Some(Gpus::Fixed(Count::Exactly(each @ 1..))) => Offer::PerJob(fitting / each),
                _ if is_text => Offer::Text,
                _ => Offer::Switch(fitting > 0),
            },
        ))
    };
    built_in.iter().copied().chain(configured).filter_map(offer).collect()
}

/// The GPUs that a scheduler may count on: those that are free, and those of its own jobs.
pub struct Room<'a> {
    pub config: &'a Config,
    pub gpus: Vec<Gpu<'a>>,
    /// In service, but not to be had.
    pub taken: Vec<Gpu<'a>>,
    /// The rest: sick, occupied, or held with the scheduler unaware.
    pub out: Vec<Gpu<'a>>,
    /// The node has a least number of GPUs a job, and must get no job that names its own number.
    pub bars_own_numbers: bool,
}

impl Room<'_> {
    /// How much of that resource the scheduler may hand out in all. `None` if we count no such.
    pub fn of(&self, resource: &str) -> Option<usize> {
        let offers = offers(self.config, &[resource], &self.gpus, &self.taken);
        let count = offers.iter().find(|(name, _)| *name == resource)?.1.count()?;
        let is_barred = self.bars_own_numbers && self.config.takes_own_number(resource);
        Some(if is_barred { 0 } else { count })
    }
}

/// No scheduler can be told of a least number. So such a node offers its GPUs by number only while
/// some job waits that suits it, and none that doesn't.
pub fn suits_all(least: usize, waiting: &[usize]) -> bool {
    waiting.iter().any(|gpus| *gpus >= least)
        && !waiting.iter().any(|gpus| (1..least).contains(gpus))
}
