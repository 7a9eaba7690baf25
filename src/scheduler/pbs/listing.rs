//! A complex's hosts and jobs, from pbsnodes and qstat.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::books::BULLETIN;
use crate::{
    model::{
        bulletin::Bulletin,
        cluster::{Closed, Demand, JobState, ListedJob, ListedNode},
        config::{Amount, Config},
        text::joined,
    },
    os::{command::Clients, system::Environment},
    setup::listing::{Listing, unless_unknown},
};

/// The resource in `resources_used` where release 0.2.0 stored a job's usage.
const RECORD: &str = "gpus_used";

pub static LISTING: Listing = Listing {
    client: "pbsnodes",
    is_configured: |environment| Path::new(conf_file(environment)).exists(),
    nodes,
    job,
    short_id: |id| (super::ADAPTER.short_id)(id),
    record: Some(record),
};

pub fn conf_file(environment: &Environment) -> &str {
    environment.get("PBS_CONF_FILE").map_or("/etc/pbs.conf", String::as_str)
}

#[derive(Deserialize)]
struct Vnodes {
    nodes: BTreeMap<String, Vnode>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Vnode {
    #[serde(rename = "Mom")]
    mom: String,
    state: String,
    comment: Value,
    queue: Option<String>,
    resources_available: BTreeMap<String, Value>,
    resources_assigned: BTreeMap<String, Value>,
}

fn nodes(clients: &Clients, config: &Config) -> Result<Vec<ListedNode>> {
    let listing = clients.output("pbsnodes", &["-av", "-F", "json"])?;
    let vnodes: Vnodes = serde_json::from_str(&listing).context("pbsnodes")?;
    let gpus = |resources: &BTreeMap<String, Value>| {
        let counts = resources.iter().filter(|(name, _)| config.counts_gpus(name));
        counts.filter_map(|(_, count)| Some(count.as_u64()? as usize)).max()
    };
    let mut hosts: BTreeMap<&str, ListedNode> = BTreeMap::new();
    for (name, vnode) in &vnodes.nodes {
        // A host's own vnode comes before those that are named after it.
        let host = hosts
            .entry(if vnode.mom.is_empty() { name } else { &vnode.mom })
            .or_insert_with(|| {
                let (name, queues) = (name.clone(), Vec::from_iter(vnode.queue.clone()));
                ListedNode {
                    name,
                    queues,
                    closed: closed(vnode),
                    in_use: Some(0),
                    ..ListedNode::default()
                }
            });
        if let Some(count) = gpus(&vnode.resources_available) {
            *host.counted.get_or_insert(0) +=
                if closed(vnode).is_some() && host.closed.is_none() { 0 } else { count };
        }
        *host.in_use.get_or_insert(0) += gpus(&vnode.resources_assigned).unwrap_or(0);
        if let Some(text) = vnode.resources_available.get(BULLETIN).and_then(Value::as_str) {
            host.bulletin = Bulletin::found_in(text);
        }
    }
    Ok(hosts.into_values().collect())
}

fn closed(vnode: &Vnode) -> Option<Closed> {
    let has = |word: &&str| vnode.state.split(',').any(|state| state.eq_ignore_ascii_case(word));
    let silent = ["down", "state-unknown", "stale", "unresolvable"].into_iter().find(has);
    let state = silent.or(["offline", "maintenance", "provisioning"].into_iter().find(has))?;
    let reason = vnode.comment.as_str().unwrap_or("").to_owned();
    Some(Closed { state: state.to_owned(), reason, is_silent: silent.is_some() })
}

fn job(clients: &Clients, config: &Config, id: &str) -> Result<Option<ListedJob>> {
    let ask = |options: &str| clients.output("qstat", &[options, "-F", "json", id]);
    let answer = match ask("-f") {
        Err(error) if error.to_string().contains("has finished") => ask("-xf"),
        answer => answer,
    };
    let Some(listing) = unless_unknown(answer, &["Unknown Job Id", "illegally formed"])? else {
        return Ok(None);
    };
    let listing: Value = serde_json::from_str(&listing).context("qstat")?;
    let Some((own_id, job)) = listing["Jobs"].as_object().and_then(|jobs| jobs.iter().next())
    else {
        return Ok(None);
    };
    let text = |value: &Value| value.as_str().unwrap_or("").to_owned();
    let resources = &job["Resource_List"];
    let has_dependency = job["Hold_Types"] == "s" && job["depend"].is_string();
    let state = match job["job_state"].as_str() {
        Some("H") if !has_dependency => JobState::Held,
        Some("Q" | "W" | "T" | "H") => JobState::Waiting,
        Some("F" | "X" | "M") => JobState::Ended,
        _ => JobState::Running,
    };
    let mut hosts: Vec<String> =
        super::request::hosts(&text(&job["exec_host"])).map(str::to_owned).collect();
    hosts.dedup();
    Ok(Some(ListedJob {
        id: own_id.clone(),
        state,
        demand: demand(&text(&resources["select"]), &text(&resources["place"]), config),
        queues: Vec::new(),
        nodes: hosts.join(","),
        is_deferred: has_dependency || job["job_state"] == "W",
        reason: match state {
            JobState::Running => String::new(),
            _ if has_dependency => format!("it depends on {}", text(&job["depend"])),
            _ if job["job_state"] == "W" => "it waits for its start time".to_owned(),
            _ => text(&job["comment"]),
        },
        release: format!("qrls {own_id}"),
    }))
}

fn record(clients: &Clients, id: &str) -> Result<String> {
    let listing: Value =
        serde_json::from_str(&clients.output("qstat", &["-xf", "-F", "json", id])?)?;
    let jobs = listing["Jobs"].as_object().into_iter().flatten();
    Ok(joined(jobs.map(|(_, job)| &job["resources_used"][RECORD]), " "))
}

/// From chunks such as `2:ncpus=1:ngpus=1+1:ncpus=4`.
fn demand(select: &str, place: &str, config: &Config) -> Result<Demand, String> {
    let mut demand = Demand::default();
    for chunk in select.split('+') {
        let times: usize = chunk.split(':').next().and_then(|it| it.parse().ok()).unwrap_or(1);
        let pairs = chunk.split(':').filter_map(|pair| pair.split_once('='));
        let amounts: Vec<Amount> =
            pairs.map(|(name, text)| Amount::from_text(name, text)).collect();
        let each = config.request(&amounts, 1)?.gpus.least();
        // Only the largest chunks are sure to need a node of their size.
        if each > demand.together {
            demand = Demand::of_parts(times, each);
            demand.nodes = if place.contains("scatter") { times } else { 1 };
        }
    }
    Ok(if place.contains("pack") { Demand::of_parts(1, demand.in_all) } else { demand })
}
