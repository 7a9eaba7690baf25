//! What a node has: identity and topology, nothing that changes while it runs.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::{
    ids::{GpuId, Minor, NodeIndex, NvmlIndex, Parent, PciAddress, Uuid},
    index_set::IndexSet,
    job::DeviceName,
    link::{Link, LinkRow},
    text::quoted,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    pub boot: String,
    #[serde(default)]
    pub host: Option<String>,
    pub driver_version: String,
    /// How many cards NVML counted. Another count means that one has come or gone.
    pub counted: u32,
    /// Those among them that would not say who they are.
    pub unanswered: Vec<NvmlIndex>,
    /// Those of them that hung, crashed or were off the bus. They are seldom asked again.
    pub unresponsive: Vec<NvmlIndex>,
    /// As the kernel module lists it.
    pub mig_layout: String,
    /// Likewise its cards, and the last line of its log on one that did not start.
    #[serde(default)]
    pub addresses: Vec<PciAddress>,
    #[serde(default)]
    pub last_failed_start: Option<u64>,
    /// In PCI order.
    pub cards: Vec<Card>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    pub uuid: Uuid,
    pub pci: PciAddress,
    pub minor: Option<Minor>,
    pub model: String,
    pub memory_mib: Option<u64>,
    pub compute_capability: Option<String>,
    /// The cores beside the card.
    #[serde(default)]
    pub cpus: IndexSet,
    #[serde(default)]
    pub display: bool,
    /// The most NVLinks that have been seen up.
    #[serde(default)]
    pub nvlinks: u8,
    #[serde(default)]
    pub nvswitch: bool,
    #[serde(default)]
    pub links: LinkRow,
    /// The cards whose memory this one can read directly.
    #[serde(default)]
    pub peers: IndexSet,
    /// The instances, if the card is in MIG mode.
    pub mig: Option<Vec<Instance>>,
    /// The driver no longer shows this card.
    #[serde(default)]
    pub lost: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Instance {
    pub uuid: Uuid,
    /// NVML's index for it on its card.
    pub slot: u32,
    pub gpu_instance: Option<u32>,
    pub compute_instance: Option<u32>,
    pub model: String,
    pub memory_mib: Option<u64>,
}

impl Card {
    /// A card of which nothing more is known yet.
    pub fn new(uuid: Uuid, pci: PciAddress, model: String) -> Self {
        Self {
            uuid,
            pci,
            model,
            minor: None,
            memory_mib: None,
            compute_capability: None,
            cpus: IndexSet::default(),
            display: false,
            nvlinks: 0,
            nvswitch: false,
            links: LinkRow::default(),
            peers: IndexSet::default(),
            mig: None,
            lost: false,
        }
    }

    pub fn unknown_at(pci: PciAddress) -> Self {
        Self::new(Uuid::unknown_at(pci), pci, "Unknown".to_owned())
    }

    /// A stand-in for a card that is in no inventory, from what a grant says of it.
    pub fn of(gpu: &GpuId) -> Self {
        let card = Self::new(gpu.card().clone(), gpu.pci, "Unknown".to_owned());
        Self { minor: gpu.minor, mig: gpu.part_of.as_ref().map(|_| Vec::new()), ..card }
    }
}

/// What a job can be given: a whole card, or one MIG instance.
#[derive(Clone, Debug)]
pub struct Gpu<'a> {
    pub id: GpuId,
    pub index: NodeIndex,
    pub card: &'a Card,
    pub instance: Option<&'a Instance>,
}

impl<'a> Gpu<'a> {
    fn new(index: usize, card: &'a Card, instance: Option<&'a Instance>) -> Self {
        let id = GpuId {
            uuid: instance.map_or(&card.uuid, |instance| &instance.uuid).clone(),
            label: instance
                .map_or(index.to_string(), |instance| format!("{index}:{}", instance.slot)),
            pci: card.pci,
            minor: card.minor,
            part_of: instance
                .map(|instance| Parent { uuid: card.uuid.clone(), slot: instance.slot }),
        };
        Self { id, index: NodeIndex(index as u32), card, instance }
    }

    /// A GPU that is in no inventory.
    pub fn alone(id: &GpuId, card: &'a Card) -> Self {
        Self { id: id.clone(), ..Self::new(0, card, None) }
    }

    pub fn model(&self) -> &'a str {
        self.instance.map_or(&self.card.model, |instance| &instance.model)
    }

    /// The model without the words that every card has.
    pub fn short_model(&self) -> &'a str {
        let words = ["NVIDIA ", "Tesla ", "GeForce "];
        words.iter().fold(self.model(), |model, word| model.strip_prefix(word).unwrap_or(model))
    }

    pub fn memory_mib(&self) -> Option<u64> {
        self.instance.map_or(self.card.memory_mib, |instance| instance.memory_mib)
    }

    /// A card in MIG mode, as opposed to its instances. It is never granted.
    pub fn is_mig_parent(&self) -> bool {
        self.card.mig.is_some() && self.instance.is_none()
    }

    /// The compute instances of one GPU instance all report its memory.
    pub fn shares_its_memory(&self) -> bool {
        let own = self.instance.and_then(|instance| instance.gpu_instance);
        let alike = self.card.mig.iter().flatten().filter(|other| other.gpu_instance == own);
        own.is_some() && alike.count() > 1
    }

    pub fn link_to(&self, other: &Gpu) -> Link {
        if self.index == other.index {
            return Link::Itself;
        }
        let link = self.card.links.0.get(other.index.0 as usize).copied();
        match link.unwrap_or(Link::Unknown) {
            // MIG switches NVLink off.
            Link::NvLink(_) if self.card.mig.is_some() || other.card.mig.is_some() => Link::Unknown,
            link => link,
        }
    }

    pub fn is_peer_of(&self, other: &Gpu) -> bool {
        self.instance.is_none()
            && other.instance.is_none()
            && self.card.peers.contains(other.index.0)
            && other.card.peers.contains(self.index.0)
    }
}

impl Inventory {
    /// Every card as one GPU, MIG or not.
    pub fn whole_cards(&self) -> impl Iterator<Item = Gpu<'_>> {
        self.cards.iter().enumerate().map(|(index, card)| Gpu::new(index, card, None))
    }

    /// Every GPU in PCI order. A MIG card appears as its instances, or as itself if it has none.
    pub fn gpus(&self) -> Vec<Gpu<'_>> {
        let mut gpus = Vec::with_capacity(self.cards.len());
        for (index, card) in self.cards.iter().enumerate() {
            match card.mig.as_deref() {
                None | Some([]) => gpus.push(Gpu::new(index, card, None)),
                Some(all) => {
                    gpus.extend(all.iter().map(|instance| Gpu::new(index, card, Some(instance))))
                }
            }
        }
        gpus
    }

    pub fn cards_and_instances(&self) -> impl Iterator<Item = Gpu<'_>> {
        self.whole_cards().chain(self.gpus().into_iter().filter(|gpu| gpu.instance.is_some()))
    }

    pub fn gpu(&self, id: &GpuId) -> Option<Gpu<'_>> {
        let index = self.cards.iter().position(|card| &card.uuid == id.card())?;
        let card = &self.cards[index];
        let instance = match id.part_of {
            Some(_) => Some(card.mig.as_ref()?.iter().find(|instance| instance.uuid == id.uuid)?),
            None => None,
        };
        Some(Gpu::new(index, card, instance))
    }

    /// Those of `ids` that are in the inventory.
    pub fn has_one_model(&self) -> bool {
        let gpus = self.gpus();
        gpus.iter().all(|gpu| gpu.model() == gpus[0].model())
    }

    pub fn gpus_of(&self, ids: &[GpuId]) -> Vec<Gpu<'_>> {
        ids.iter().filter_map(|id| self.gpu(id)).collect()
    }

    /// The GPUs that a scheduler means by these names, in PCI order.
    pub fn named_by(&self, names: &[DeviceName]) -> Vec<GpuId> {
        let gpus = self.gpus().into_iter();
        gpus.filter(|gpu| names.iter().any(|name| name.means(gpu))).map(|gpu| gpu.id).collect()
    }

    /// Cards that NVML counts but that the inventory can't name.
    pub fn unidentified(&self) -> usize {
        let lost = self.cards.iter().filter(|card| card.lost).count();
        self.unanswered.len().saturating_sub(lost)
    }

    /// The GPU that an admin means by an index, a UUID prefix or a PCI address.
    pub fn named(&self, name: &str) -> Result<Gpu<'_>> {
        let name = name.trim();
        let mut all: Vec<Gpu> = self.cards_and_instances().collect();
        let pci = name.parse::<PciAddress>().ok();
        if all.iter().any(|gpu| gpu.id.label == name) {
            all.retain(|gpu| gpu.id.label == name);
        } else if pci.is_some() {
            all.retain(|gpu| Some(gpu.id.pci) == pci && gpu.instance.is_none());
        } else {
            // A short number is a mistyped index, not the start of a UUID.
            all.retain(|gpu| name.len() >= 4 && gpu.id.uuid.begins_with(name));
        }
        match all.len() {
            1 => Ok(all.remove(0)),
            0 => bail!(
                "no GPU here is called {}; give an index, a UUID prefix or a PCI address \
                 from `gpu-check status --long`",
                quoted(name)
            ),
            many => bail!("{} fits {many} GPUs; give more of the UUID", quoted(name)),
        }
    }
}

/// Puts cards in PCI order. Their `links` and `peers` count along the list that came with each,
/// and are made to count along the result.
pub fn renumbered(mut cards: Vec<(Card, &[Uuid])>) -> Vec<Card> {
    cards.sort_by_key(|(card, _)| card.pci);
    let order: Vec<Uuid> = cards.iter().map(|(card, _)| card.uuid.clone()).collect();
    let renumber = |(mut card, before): (Card, &[Uuid])| {
        let was: Vec<Option<usize>> =
            order.iter().map(|uuid| before.iter().position(|old| old == uuid)).collect();
        let link = |was: &Option<usize>| was.and_then(|old| card.links.0.get(old).copied());
        card.links = LinkRow(was.iter().map(|was| link(was).unwrap_or(Link::Unknown)).collect());
        let is_peer =
            |new: &u32| was[*new as usize].is_some_and(|old| card.peers.contains(old as u32));
        card.peers = (0..order.len() as u32).filter(is_peer).collect();
        card
    };
    cards.into_iter().map(renumber).collect()
}
