//! A seeded site: a node's cards, and one of the many ways to tell Slurm of them.

use fastrand::Rng;
use gpu_hooks::{
    driver::built_in,
    model::{ids::Minor, node_file::NodeFile},
};

use crate::harness::{
    Node,
    kernel_module::device_files,
    slurm::{Release, Slurm},
};

/// A whole card, or a MIG instance.
#[derive(Clone, Debug, PartialEq)]
pub struct Unit {
    pub uuid: String,
    /// Its card's place in the node's file.
    pub card: usize,
    /// What CUDA opens for it.
    pub files: Vec<String>,
    /// What Slurm is told to fence for it.
    pub listed_as: Vec<String>,
    pub kind: Option<String>,
}

#[derive(Debug)]
pub struct Site {
    pub slurm: Slurm,
    pub units: Vec<Unit>,
    /// How many GPUs of each Type a node has. Without Types, one entry.
    pub counts: Vec<(Option<String>, usize)>,
    /// `shard` or `mps`.
    pub shared: Option<&'static str>,
    pub sets_variable: bool,
    /// As under pyxis.
    pub lacks_task_prolog: bool,
    /// The files that gres.conf includes.
    includes: Vec<(String, String)>,
}

fn chance(random: &mut Rng, percent: u8) -> bool {
    random.u8(..100) < percent
}

fn cards(random: &mut Rng, may_have_mig: bool) -> NodeFile {
    let profiles =
        [("3g.40gb", 40192, 2), ("2g.20gb", 19968, 3), ("1g.10gb", 9728, 9), ("1g.10gb", 9728, 10)];
    let count = random.usize(2..=6);
    let mut file = built_in::mig(count, &profiles);
    let mut minors: Vec<u32> = (0..count as u32 + random.u32(..3)).collect();
    if chance(random, 80) {
        random.shuffle(&mut minors);
    }
    // Slurm takes only whole sockets as a GPU's cores.
    let every_cpu = std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap();
    let has_mig = may_have_mig && chance(random, 35);
    let has_two_models = chance(random, 40);
    for (card, minor) in file.cards.iter_mut().zip(minors) {
        (card.minor, card.cpus) = (Some(Minor(minor)), every_cpu.parse().unwrap());
        if has_mig && random.bool() {
            card.mig.as_mut().unwrap().truncate(random.usize(1..=4));
        } else if has_two_models && random.bool() {
            (card.mig, card.memory_mib, card.model) = (None, Some(46068), "NVIDIA L40S".to_owned());
        } else {
            (card.mig, card.memory_mib) = (None, Some(81920));
        }
    }
    let instances = file.cards.iter().flat_map(|card| card.mig.iter().flatten());
    let uuids: Vec<_> =
        instances.map(|it| &it.uuid).chain(file.cards.iter().map(|it| &it.uuid)).cloned().collect();
    file.readings.retain(|uuid, _| uuids.contains(uuid));
    file
}

/// Each has the Type that Slurm's detection would accept for it.
fn units_of(file: &NodeFile) -> Vec<Unit> {
    let mut units = Vec::new();
    for (at, card) in file.cards.iter().enumerate() {
        let instances: Vec<_> = card.mig.iter().flatten().map(Some).collect();
        for instance in if instances.is_empty() { vec![None] } else { instances } {
            let files = device_files(card, instance);
            let kind = match instance {
                Some(instance) => instance.model.rsplit(' ').next().unwrap(),
                None if card.model.contains("L40S") => "l40s",
                None => "a100",
            };
            let uuid = instance.map_or(&card.uuid, |instance| &instance.uuid).to_string();
            units.push(Unit {
                uuid,
                card: at,
                listed_as: files.clone(),
                files,
                kind: Some(kind.to_owned()),
            });
        }
    }
    units
}

/// One of the spellings of several whole cards on one line.
fn file_list(random: &mut Rng, units: &[&Unit]) -> String {
    let files: Vec<&str> = units.iter().map(|unit| unit.listed_as[0].as_str()).collect();
    let minors: Option<Vec<u32>> =
        files.iter().map(|file| file.strip_prefix("/dev/nvidia")?.parse().ok()).collect();
    match minors.filter(|minors| minors.len() > 1 && chance(random, 75)) {
        Some(minors) if minors.windows(2).all(|pair| pair[0] + 1 == pair[1]) => {
            format!("/dev/nvidia[{}-{}]", minors[0], minors[minors.len() - 1])
        }
        Some(minors) => format!("/dev/nvidia{minors:?}").replace(' ', ""),
        None => files.join(","),
    }
}

fn gres_lines(random: &mut Rng, listed: &[Unit], flags: &str) -> Vec<String> {
    let prefix =
        random.choice(["", "NodeName=node[1-2] ", "nodename=node1,node2,node[07-12] "]).unwrap();
    let mut lines = Vec::new();
    let mut rest: Vec<&Unit> = listed.iter().collect();
    while let Some(first) = rest.first().copied() {
        let fits = |unit: &&&Unit| unit.kind == first.kind && unit.listed_as.len() == 1;
        let run = rest.iter().take_while(fits).count().min(random.usize(1..6)).max(1);
        let files = match &first.listed_as[..] {
            [_] => format!("File={}", file_list(random, &rest[..run])),
            several => format!("MultipleFiles={}", several.join(",")),
        };
        let kind = first.kind.as_ref().map_or(String::new(), |kind| format!("Type={kind} "));
        lines.push(format!("{prefix}Name=gpu {kind}{files} {flags}"));
        rest.drain(..run);
    }
    let others = "NodeName=node[3-4] Name=gpu File=/dev/nvidia[0-7] # another kind of node";
    if chance(random, 30) {
        lines.insert(random.usize(..=lines.len()), others.to_owned());
    }
    lines
}

impl Site {
    pub fn generate(random: &mut Rng, release: Release) -> (Self, NodeFile) {
        let detections = ["nvml", "nvidia"].into_iter();
        let detections =
            detections.filter(|name| !release.plugin(&format!("gpu_{name}")).is_empty());
        let detection =
            random.choice(detections.collect::<Vec<_>>()).filter(|_| chance(random, 35));
        let shared =
            random.choice([None, None, None, Some("shard"), Some("shard"), Some("mps")]).unwrap();
        // Slurm 22.05 can't share a GPU that has several files, nor can any use MPS on one.
        let may_have_several_files =
            shared.is_none() || (shared == Some("shard") && release == Release::Newer);
        let file = cards(random, may_have_several_files && detection != Some("nvidia"));
        let mut site = Self {
            slurm: Slurm::new(release),
            units: units_of(&file),
            counts: Vec::new(),
            shared,
            sets_variable: true,
            lacks_task_prolog: chance(random, 15),
            includes: Vec::new(),
        };
        let mut lines = match detection {
            Some(detection) => site.detect(random, detection),
            None => site.list(random, may_have_several_files),
        };
        let mut gres: Vec<String> = (site.counts.iter())
            .map(|(kind, count)| {
                format!("gpu:{}{count}", kind.as_ref().map_or(String::new(), |it| format!("{it}:")))
            })
            .collect();
        if let Some(name) = shared {
            let parts = site.total() * if name == "mps" { 100 } else { 3 };
            gres.push(format!("{name}:{parts}"));
            lines.push(format!("Name={name} Count={parts}"));
        }
        // Each include takes the end of the file, so the second one holds the first.
        for name in ["cards.inc", "queues.conf"] {
            if chance(random, 30) {
                let included = lines.split_off(random.usize(..lines.len()));
                site.includes.push((name.to_owned(), included.join("\n") + "\n"));
                lines.push(format!("{} {name}", random.choice(["include", "Include"]).unwrap()));
            }
        }
        site.slurm = site.slurm.with_gres(&gres.join(","), &lines.join("\n"));
        site.choose_plugins(random);
        (site, file)
    }

    pub fn total(&self) -> usize {
        self.counts.iter().map(|(_, count)| count).sum()
    }

    fn count(&mut self, random: &mut Rng, listed: &[Unit]) {
        for unit in listed {
            match self.counts.iter_mut().find(|(kind, _)| *kind == unit.kind) {
                Some((_, count)) => *count += 1,
                None => self.counts.push((unit.kind.clone(), 1)),
            }
        }
        random.shuffle(&mut self.counts);
    }

    fn detect(&mut self, random: &mut Rng, detection: &str) -> Vec<String> {
        // "a100" is part of every instance's name too.
        let has_mig = self.units.iter().any(|unit| unit.files.len() > 1);
        let has_whole_a100 = self.units.iter().any(|unit| unit.kind.as_deref() == Some("a100"));
        if (has_mig && has_whole_a100) || chance(random, 40) {
            self.units.iter_mut().for_each(|unit| unit.kind = None);
        }
        self.count(random, &self.units.clone());
        let prefix = random.choice(["", "NodeName=node[1-2] "]).unwrap();
        vec![format!("{prefix}AutoDetect={detection}")]
    }

    fn list(&mut self, random: &mut Rng, may_have_several_files: bool) -> Vec<String> {
        let labels = random.choice([&[][..], &["big", "small"], &["x", "y", "z"]]).unwrap();
        let is_by_model = chance(random, 30);
        let (has_links, has_render_nodes) =
            (chance(random, 15), may_have_several_files && chance(random, 20));
        for unit in &mut self.units {
            if !is_by_model {
                unit.kind = random.choice(labels).map(|label| (*label).to_owned());
            }
            if unit.files.len() == 1 && has_links {
                unit.listed_as = vec![format!("/dev/gpus/card{}", 9 - unit.card)];
            }
            if unit.files.len() == 1 && has_render_nodes {
                unit.listed_as.push(format!("/dev/dri/renderD{}", 128 + unit.card));
            }
        }
        let mut listed = self.units.clone();
        if chance(random, 60) {
            random.shuffle(&mut listed);
        } else {
            listed.sort_by_key(|unit| unit.files.clone());
        }
        if listed.len() > 2 && chance(random, 30) {
            listed.remove(random.usize(..listed.len()));
        }
        self.count(random, &listed);
        let flags =
            random.choice(["", "", "", "Flags=nvidia_gpu_env", "Flags=no_gpu_env"]).unwrap();
        self.sets_variable = flags != "Flags=no_gpu_env";
        gres_lines(random, &listed, flags)
    }

    fn choose_plugins(&mut self, random: &mut Rng) {
        let slurm = &mut self.slurm;
        slurm.nodes = if chance(random, 30) { 2 } else { 1 };
        let can_have_cgroups = Slurm::can_have_cgroups();
        slurm.constrains_devices = can_have_cgroups && random.bool();
        slurm.proctrack = random.choice(["linuxproc", "pgid", "cgroup", "cgroup"]).unwrap();
        if slurm.proctrack == "cgroup" && !can_have_cgroups {
            slurm.proctrack = "linuxproc";
        }
        let mut flags = vec!["", "", "Alloc"];
        if slurm.proctrack == "cgroup" {
            flags.push("Contain");
            // With it, 24.11 hangs on a job that spans two nodes of one host, wired or not.
            let last = if slurm.nodes == 1 { "RunInJob" } else { "Contain" };
            flags.extend((slurm.release == Release::Newer).then_some(last));
        }
        if let Some(flag) = random.choice(flags).filter(|flag| !flag.is_empty()) {
            slurm.lines += &format!("PrologFlags={flag}\n");
        }
    }

    /// The node, with every file that this site's configuration names.
    pub fn node(&self, file: NodeFile) -> Node {
        let node = Node::new(file).with_kernel_module();
        node.shell("mkdir -m 755 /dev/gpus /dev/dri").ok();
        for unit in self.units.iter().filter(|unit| unit.files.len() == 1) {
            node.make_device(
                &format!("dri/renderD{}", 128 + unit.card),
                4001,
                128 + unit.card as u32,
            );
            std::os::unix::fs::symlink(&unit.files[0], format!("/dev/gpus/card{}", 9 - unit.card))
                .unwrap();
        }
        for (name, text) in &self.includes {
            node.write(&format!("lab/{name}"), text);
        }
        node
    }
}
