//! The promises, checked from outside the product.

use std::{collections::BTreeMap, time::Duration};

use gpu_hooks::model::{node_file::NodeFile, reading::Mode};

use crate::harness::{Run, cuda_model};

#[derive(Clone, PartialEq, Debug)]
pub struct Told {
    pub uuids: Vec<String>,
    pub shares: bool,
}

#[derive(Default)]
pub struct Oracle {
    /// The jobs that have been told their GPUs, and that have not yet begun to end.
    pub live: BTreeMap<String, Told>,
    /// The cards that no job may be given now.
    pub unfit: Vec<String>,
    pub disk_is_broken: bool,
    pub node_has_fault: bool,
    pub broken: Vec<String>,
    pub grants: u64,
}

impl Oracle {
    pub fn require(&mut self, holds: bool, promise: &str, detail: impl std::fmt::Debug) {
        if !holds {
            self.broken.push(format!("{promise}: {detail:?}"));
        }
    }

    /// `codes` are those that the command may end with while the node is well.
    pub fn ended(&mut self, run: &Run, took: Duration, timeout: Duration, codes: &[i32]) {
        self.require(took < timeout + Duration::from_secs(3), "always an answer", (took, &run.err));
        let is_excused = (self.disk_is_broken || self.node_has_fault) && run.code == 69;
        self.require(codes.contains(&run.code) || is_excused, "no say over root", run);
    }

    /// A prolog has succeeded. `node` is what the driver holds just after.
    pub fn granted(
        &mut self,
        job: &str,
        run: &Run,
        count: usize,
        shares: bool,
        mode: Option<Mode>,
        node: &NodeFile,
    ) {
        let told = Told {
            uuids: run.variable("GPU_HOOKS_UUIDS").split(',').map(str::to_owned).collect(),
            shares,
        };
        if let Some(before) = self.live.get(job).cloned() {
            return self.require(
                before == told,
                "a live job keeps its GPUs",
                (job, &before, &told),
            );
        }
        self.grants += 1;
        self.require(!self.node_has_fault, "a fit GPU", job);
        let clashes = |other: &Told| {
            !(other.shares && shares) && other.uuids.iter().any(|uuid| told.uuids.contains(uuid))
        };
        let rival = self.live.iter().find(|(_, other)| clashes(other)).map(|(job, _)| job.clone());
        self.require(
            rival.is_none() && told.uuids.len() == count,
            "one owner",
            (job, rival, &told),
        );

        let working =
            node.cards.iter().filter(|card| !card.lost && !node.failures.contains_key(&card.uuid));
        let cards = working.map(|card| cuda_model::Card {
            bus: card.pci.bus,
            uuid: card.uuid.to_string(),
            speed: 0,
            instances: None,
        });
        let seen = cuda_model::visible(
            cards.collect(),
            Some(&run.devices()),
            Some(&run.variable("CUDA_DEVICE_ORDER")),
        );
        self.require(seen == told.uuids, "the right number", (&run.out, seen));

        for uuid in &told.uuids {
            let now = node.readings[&uuid.parse().unwrap()].mode;
            self.require(
                !self.unfit.contains(uuid) && mode.is_none_or(|mode| now == Some(mode)),
                "a fit GPU",
                (job, uuid, mode, now),
            );
        }
        self.live.insert(job.to_owned(), told);
    }
}
