//! What is right on a generated site. It goes by the log of the running slurmd, by the controller and
//! by the tests' own model of CUDA, and by nothing that gpu-hooks reads or says.

use std::collections::{BTreeMap, BTreeSet};

use gpu_hooks::model::node_file::NodeFile;

use super::{
    Task,
    site::{Site, Unit},
};
use crate::harness::{cluster::Cluster, cuda_model};

type Uuids = BTreeSet<String>;

pub struct Oracle<'a> {
    site: &'a Site,
    file: &'a NodeFile,
    /// In Slurm's order.
    numbered: Vec<&'a Unit>,
}

fn uuids<'a>(units: impl IntoIterator<Item = &'a &'a Unit>) -> Uuids {
    units.into_iter().map(|unit| unit.uuid.clone()).collect()
}

fn can_open(task: &Task, unit: &Unit) -> bool {
    unit.files.iter().all(|file| task["OPENS"].split(' ').any(|open| open == file))
}

impl<'a> Oracle<'a> {
    /// The log has a line such as `gpu device number 3(/dev/nvidia3):c 195:3 rwm` for each file.
    pub fn new(site: &'a Site, file: &'a NodeFile, log: &str) -> Self {
        let path = |line: &str| {
            let (_, rest) = line.split_once("gpu device number ")?;
            Some(rest.split(['(', ')']).nth(1)?.to_owned())
        };
        let mut files: Vec<String> = log.lines().filter_map(path).collect();
        let mut numbered = Vec::new();
        while numbered.len() < site.total() {
            let unit = site.units.iter().find(|unit| files.starts_with(&unit.listed_as));
            let unit = unit.unwrap_or_else(|| panic!("Slurm lists {files:?} next"));
            files.drain(..unit.listed_as.len());
            numbered.push(unit);
        }
        Self { site, file, numbered }
    }

    /// What CUDA shows the task under these variables.
    fn seen(&self, task: &Task, list: Option<&str>, order: Option<&str>) -> Uuids {
        let mut cards = Vec::new();
        for (at, card) in self.file.cards.iter().enumerate() {
            let open =
                self.site.units.iter().filter(|unit| unit.card == at && can_open(task, unit));
            let open: Vec<String> = open.map(|unit| unit.uuid.clone()).collect();
            if !open.is_empty() {
                let (bus, uuid) = (card.pci.bus, card.uuid.to_string());
                let instances = card.mig.is_some().then_some(open);
                cards.push(cuda_model::Card {
                    bus,
                    uuid,
                    speed: card.memory_mib.unwrap_or(0),
                    instances,
                });
            }
        }
        cuda_model::visible(cards, list, order).into_iter().collect()
    }

    fn sees(&self, task: &Task) -> Uuids {
        let variable = |name: &str| task.get(name).map(String::as_str);
        self.seen(task, variable("CUDA_VISIBLE_DEVICES"), variable("CUDA_DEVICE_ORDER"))
    }

    /// The GPUs that Slurm means by the task's variable. `None` if it set none.
    fn allocated(&self, task: &Task) -> Option<Uuids> {
        let gave =
            Some(&task["SLURM_GAVE"]).filter(|gave| !["unset", ""].contains(&gave.as_str()))?;
        // A step has inherited this from a script with no GPUs.
        if !task.contains_key("SLURM_JOB_GPUS") && !task.contains_key("SLURM_STEP_GPUS") {
            return None;
        }
        if self.site.slurm.constrains_devices {
            return Some(uuids(self.numbered.iter().filter(|unit| can_open(task, unit))));
        }
        let uuid = |entry: &str| {
            entry.parse().map_or(entry.to_owned(), |at: usize| self.numbered[at].uuid.clone())
        };
        Some(gave.split(',').map(uuid).collect())
    }

    pub fn is_misled(&self, task: &Task) -> bool {
        self.allocated(task).is_some_and(|allocated| allocated != self.sees(task))
    }

    pub fn check_task(&self, task: &Task) -> Result<(), String> {
        let ensure = |holds: bool, fault: String| if holds { Ok(()) } else { Err(fault) };
        let gave = task["SLURM_GAVE"].as_str();
        let is_untouched = task.get("CUDA_VISIBLE_DEVICES").map_or("unset", String::as_str) == gave;
        let (sees, listed) = (self.sees(task), uuids(&self.numbered));
        let has_gpus = task.contains_key("SLURM_JOB_GPUS") || task.contains_key("SLURM_STEP_GPUS");
        if self.site.lacks_task_prolog {
            return ensure(is_untouched, "its variable changed".to_owned());
        }
        let Some(allocated) = self.allocated(task) else {
            if !self.site.sets_variable && (has_gpus || is_untouched) {
                return ensure(is_untouched, "the site wants no variable".to_owned());
            }
            // A step that asks for no GPU may use its job's, if those are all that there are.
            let is_unfenced = !self.site.slurm.constrains_devices;
            if is_unfenced
                && (task.contains_key("WHOLE_NODE") || (is_untouched && self.job_has_all(task)))
            {
                return ensure(is_untouched, "it has lost the node's GPUs".to_owned());
            }
            let spare = self
                .site
                .units
                .iter()
                .filter(|unit| !listed.contains(&unit.uuid) && can_open(task, unit));
            let spare: Uuids = spare.map(|unit| unit.uuid.clone()).collect();
            return ensure(
                sees == spare,
                format!("with no GPU it sees {sees:?}, and not {spare:?}"),
            );
        };
        ensure(sees == allocated, format!("it sees {sees:?}, and was given {allocated:?}"))?;

        // No number is sure beside MIG, or under the job's own order.
        let reaches_mig =
            self.site.units.iter().any(|unit| unit.files.len() > 1 && can_open(task, unit));
        let order = task.get("CUDA_DEVICE_ORDER").ok_or("it has no CUDA_DEVICE_ORDER")?;
        let was_right = self.seen(task, Some(gave), Some(order)) == allocated;
        let may_change = !was_right || reaches_mig || order != "PCI_BUS_ID";
        ensure(is_untouched || may_change, "its variable was right, and changed".to_owned())
    }

    fn job_has_all(&self, task: &Task) -> bool {
        task.get("JOB_HAS").is_some_and(|count| *count == self.numbered.len().to_string())
    }

    /// For each job on `host`, from lines such as `Nodes=node[1-2] ... GRES=gpu:2(IDX:0,2-3)`.
    fn allocations(&self, listing: &str, host: &str) -> BTreeMap<String, Uuids> {
        let mut jobs = BTreeMap::new();
        let mut job = "";
        for line in listing.lines().map(str::trim_start) {
            if let Some(rest) = line.strip_prefix("JobId=") {
                job = rest.split(' ').next().unwrap();
            }
            let is_here =
                [host, "node[1-2]"].iter().any(|it| line.starts_with(&format!("Nodes={it} ")));
            let mut numbers = Vec::new();
            for detail in line.split('(').skip(1).filter(|_| is_here) {
                let items = detail.split(')').next().unwrap().trim_start_matches("IDX:").split(',');
                for (at, item) in items.enumerate().filter(|(_, item)| !item.is_empty()) {
                    if let Some((parts, _)) = item.split_once('/') {
                        numbers.extend((parts != "0").then_some(at));
                    } else {
                        let (first, last) = item.split_once('-').unwrap_or((item, item));
                        numbers.extend(first.parse::<usize>().unwrap()..=last.parse().unwrap());
                    }
                }
            }
            if !numbers.is_empty() {
                jobs.insert(job.to_owned(), uuids(numbers.iter().map(|at| &self.numbered[*at])));
            }
        }
        jobs
    }

    /// Each node held exactly what Slurm allocated, checked it all, and has let it go.
    pub fn check_grants(&self, cluster: &Cluster) {
        // The controller shows a job's GPUs only while it runs.
        let listing = cluster.user("cat allocations/*").ok().out;
        for host in ["node1", "node2"].into_iter().take(self.site.slurm.nodes as usize) {
            let command = "gpu-check history -n 0 --json";
            let history = if host == "node1" {
                cluster.root(command)
            } else {
                cluster.root_on_node2(command)
            };
            let (mut granted, mut released) = (BTreeMap::new(), BTreeMap::new());
            for event in history.json()["events"].as_array().unwrap() {
                let gpus = event["gpus"].as_array().unwrap().iter();
                let gpus: Uuids =
                    gpus.map(|gpu| gpu["uuid"].as_str().unwrap().to_owned()).collect();
                let job = event["job"].as_str().unwrap_or("").to_owned();
                match event["event"].as_str().unwrap() {
                    "grant" => granted.insert(job, gpus),
                    "release" => released.insert(job, gpus),
                    _ => panic!("{event}"),
                };
            }
            assert_eq!(granted, self.allocations(&listing, host), "on {host}");
            assert_eq!(released, granted, "on {host}");
        }
    }
}
