//! The counts of this host's vnodes, as the server has them. The hook carries our changes there.

use std::{
    cell::RefCell,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value as Json, json};

use super::cgroups_hook::{self, CgroupsHook};
use crate::{
    decide::offer::Room,
    model::{bulletin::Bulletin, config::Config, job::Scheduler, lowered::Value},
    os::{
        command,
        files::Trust,
        system::{self, Environment, same_host},
    },
    scheduler::{
        books::{Books, Page},
        call::Node,
        daemon, hand, mom,
    },
};

/// Release 0.2.0 took vnodes offline, and recorded that with their lowered counts. They are put back.
const STATE: &str = "state";
const ONLINE: &str = "online";
const OFFLINE_BY_US: &str = "offline";
const COMMENT: &str =
    "gpu-hooks: a job keeps coming for GPUs that are not to be had; see gpu-check status";

/// A resource of text, on the host's first vnode.
pub const BULLETIN: &str = "gpus_status";
pub const LONGEST_BULLETIN: usize = 900;

fn state_of(vnode: &Json) -> &'static str {
    if !vnode["state"].as_str().is_some_and(|state| state.contains("offline")) {
        ONLINE
    } else if vnode["comment"] == COMMENT {
        OFFLINE_BY_US
    } else {
        "offline by an admin"
    }
}

pub struct Server {
    mom_priv: PathBuf,
    environment: Environment,
    /// The names of this host's vnodes. If they are unknown, the first query lists every vnode.
    pub vnode_names: RefCell<Vec<String>>,
}

impl Server {
    /// `directory` and `environment` are the hook's.
    pub fn for_hook(
        directory: &Path,
        environment: &Environment,
        vnode_names: Vec<String>,
    ) -> Result<Self> {
        Ok(Self {
            mom_priv: super::mom_priv(directory)?.to_owned(),
            environment: environment.clone(),
            vnode_names: RefCell::new(vnode_names),
        })
    }

    /// It also gives the host each count that none of its vnodes has.
    pub fn publish(&self, text: &str, node: &dyn Node) -> Result<()> {
        let vnodes = self.vnodes(node)?;
        let (name, first) = &vnodes.all[0];
        let change = |resource: &str, value: Json| json!({ "vnode": name, "resource": resource, "value": value });
        let mut changes = Vec::new();
        if first["resources_available"][BULLETIN] != text {
            changes.push(change(BULLETIN, text.into()));
        }
        for (resource, count) in Bulletin::found_in(text).unwrap_or_default().offers {
            let resource =
                if resource == "ngpus" { super::count_name(&self.mom_priv) } else { &resource };
            if vnodes.all.iter().all(|(_, it)| it["resources_available"][resource].is_null()) {
                changes.push(change(resource, count.parse::<u64>()?.into()));
            }
        }
        Ok(hand::print(&format!("{}\n", Json::from(changes)))?)
    }

    fn vnodes(&self, node: &dyn Node) -> Result<Vnodes> {
        let query = |selection: &[&str]| {
            let listing = self.run("pbsnodes", &[&["-F", "json"], selection].concat(), node)?;
            Vnodes::of_host(&system::host_name(), &listing, node.config())
        };
        let names = self.vnode_names.borrow().clone();
        let selection = Vec::from_iter(["-v"].into_iter().chain(names.iter().map(String::as_str)));
        if !names.is_empty()
            && let Ok(vnodes) = query(&selection)
            && vnodes.all.len() == names.len()
        {
            return Ok(vnodes);
        }
        let vnodes = query(&["-av"])?;
        self.vnode_names.replace(vnodes.all.iter().map(|(name, _)| name.clone()).collect());
        Ok(vnodes)
    }

    fn run(&self, client: &str, arguments: &[&str], node: &dyn Node) -> Result<String> {
        let program = daemon::client_program(mom::DAEMON, client)?;
        let mut client = command::trusted(&program, Trust::default())?;
        command::output(client.args(arguments).envs(&self.environment), node.query_deadline())
    }
}

impl Books for Server {
    fn scheduler(&self) -> Scheduler {
        Scheduler::Pbs
    }

    fn picks_any_card(&self) -> bool {
        cgroups_hook::read(&self.mom_priv) == CgroupsHook::ChoosesGpus
    }

    fn waiting(&self, node: &dyn Node) -> Result<Vec<usize>> {
        let (name, least) = (super::count_name(&self.mom_priv), node.config().min_gpus as usize);
        let mut waiting = Vec::new();
        for (lowest, highest) in [(1, least - 1), (least, usize::MAX >> 1)] {
            let range = format!("{name}.ge.{lowest},{name}.le.{highest}");
            if !self.run("qselect", &["-s", "Q", "-l", &range], node)?.trim().is_empty() {
                waiting.push(lowest);
            }
        }
        Ok(waiting)
    }

    fn read(&self, node: &dyn Node) -> Result<Box<dyn Page>> {
        Ok(Box::new(self.vnodes(node)?))
    }
}

/// Each with its name, which need not be like the host's.
pub struct Vnodes {
    all: Vec<(String, Json)>,
    values: Vec<Value>,
}

impl Vnodes {
    /// From the output of `pbsnodes -av -F json`.
    pub fn of_host(host: &str, listing: &str, config: &Config) -> Result<Self> {
        let listing: Json = serde_json::from_str(listing).context("pbsnodes")?;
        let is_here = |vnode: &Json| {
            vnode["Mom"].as_str().is_some_and(|moms| moms.split(',').any(|it| same_host(it, host)))
        };
        let listed = listing["nodes"].as_object().into_iter().flatten();
        let all: Vec<(String, Json)> = listed
            .filter(|(_, vnode)| is_here(vnode))
            .map(|(name, vnode)| (name.clone(), vnode.clone()))
            .collect();
        anyhow::ensure!(!all.is_empty(), "no node of the server's has {host} as its Mom");
        let mut values = Vec::new();
        for (name, vnode) in &all {
            let (node, resource) = (name.clone(), STATE.to_owned());
            values.push(Value { node, resource, text: state_of(vnode).to_owned() });
            for (resource, count) in vnode["resources_available"].as_object().into_iter().flatten()
            {
                if count.is_u64() && config.resource(resource).is_some_and(|it| it.gpus.is_some()) {
                    let (node, resource) = (name.clone(), resource.clone());
                    values.push(Value { node, resource, text: count.to_string() });
                }
            }
        }
        Ok(Self { all, values })
    }

    fn assigned(&self, value: &Value) -> usize {
        let vnode = self.all.iter().find(|(name, _)| *name == value.node);
        vnode.and_then(|(_, it)| it["resources_assigned"][&value.resource].as_u64()).unwrap_or(0)
            as usize
    }
}

pub fn count(value: &Value) -> usize {
    value.text.parse().unwrap_or(0)
}

pub fn total(values: &[Value], resource: &str) -> usize {
    values.iter().filter(|value| value.resource == resource).map(count).sum()
}

impl Page for Vnodes {
    fn values(&self) -> Vec<Value> {
        self.values.clone()
    }

    fn jobs(&self) -> Option<Vec<String>> {
        let listed =
            self.all.iter().flat_map(|(_, it)| it["jobs"].as_array().into_iter().flatten());
        Some(listed.filter_map(|id| Some(id.as_str()?.to_owned())).collect())
    }

    /// We choose among all the host's cards, so only the sum over its vnodes matters.
    fn lowered(&self, mut site: Vec<Value>, room: &Room) -> Vec<Value> {
        let is_short = !room.out.is_empty() || room.gpus.is_empty();
        for resource in self.values.iter().map(|value| &value.resource) {
            // A site may count more than it has, for jobs that share.
            let is_affected =
                is_short || (room.bars_own_numbers && room.config.takes_own_number(resource));
            if !is_affected {
                continue;
            }
            let most = room.of(resource).unwrap_or(usize::MAX);
            for _ in most..total(&site, resource) {
                let unassigned =
                    |value: &&mut Value| count(value) as isize - self.assigned(value) as isize;
                let with_any =
                    site.iter_mut().filter(|it| it.resource == *resource && count(it) > 0);
                if let Some(value) = with_any.max_by_key(unassigned) {
                    value.text = (count(value) - 1).to_string();
                }
            }
        }
        site
    }

    fn write(&self, changed: &[Value], _: &dyn Node) -> Result<()> {
        let entry = |value: &Value| match &*value.text {
            ONLINE => json!({ "vnode": value.node, "offline": null }),
            _ => json!({ "vnode": value.node, "resource": value.resource, "value": count(value) }),
        };
        Ok(hand::print(&format!("{}\n", Json::from_iter(changed.iter().map(entry))))?)
    }
}
