//! A cluster's nodes and jobs, from sinfo and squeue, and a node's bulletin in its comment.

use std::{collections::BTreeMap, path::Path, time::Instant};

use anyhow::{Context, Result};

use super::slurmd::FETCHED_CONFIGURATION;
use crate::{
    model::{
        bulletin::Bulletin,
        cluster::{Closed, Demand, JobState, ListedJob, ListedNode},
        config::Config,
        text::joined,
    },
    os::command::Clients,
    scheduler::slurm::slurmd::Slurmd,
    setup::listing::{Listing, unless_unknown},
};

pub const LONGEST_BULLETIN: usize = 900;
/// Between fields. People's own text may have any printable character.
const SEPARATOR: char = '\u{1f}';

pub static LISTING: Listing = Listing {
    client: "sinfo",
    is_configured: |environment| {
        let named = environment.get("SLURM_CONF").map_or("/etc/slurm/slurm.conf", String::as_str);
        Path::new(named).exists() || Path::new(FETCHED_CONFIGURATION).exists()
    },
    nodes,
    job,
    short_id: |id| (super::ADAPTER.short_id)(id),
    // Release 0.2.0 stored a job's usage there.
    record: Some(|clients, id| {
        let options = ["--noheader", "--parsable2", "--allusers", "--allocations"];
        let selection = ["--format=JobIDRaw,SystemComment", "--jobs", id];
        clients.output("sacct", &[&options[..], &selection].concat())
    }),
};

pub(super) fn format_of(fields: &[&str]) -> String {
    format!("--Format={}", joined(fields.iter().map(|name| format!("{name}:{SEPARATOR}")), ","))
}

/// Each field ends in the separator, and may have line breaks of its own.
pub(super) fn rows<const N: usize>(listing: &str) -> Vec<[&str; N]> {
    let fields: Vec<&str> = listing.split(SEPARATOR).map(str::trim).collect();
    fields.as_chunks::<N>().0.to_vec()
}

/// The Type and count of each entry for GPUs in `gpu:a100:2(S:0,1),shard:8` or `gres/gpu=2`.
pub(super) fn gpus_in(list: &str) -> Vec<(String, usize)> {
    let entry = |entry: &str| {
        let entry =
            entry.split('(').next()?.trim_start_matches("gres").trim_start_matches([':', '/']);
        let mut parts = entry.split([':', '=']).filter(|part| !matches!(*part, "no_consume" | ""));
        parts.next().filter(|name| *name == "gpu")?;
        let parts: Vec<&str> = parts.collect();
        Some(match parts.last().and_then(|count| count.parse().ok()) {
            Some(count) => (parts[..parts.len() - 1].concat(), count),
            None => (parts.concat(), 1),
        })
    };
    // A GPU with no Type may be shown with the Type `(null)`.
    list.replace(":(null)", "").split(',').filter_map(entry).collect()
}

pub(super) fn total(gpus: &[(String, usize)]) -> usize {
    gpus.iter().map(|(_, count)| count).sum()
}

fn nodes(clients: &Clients, _: &Config) -> Result<Vec<ListedNode>> {
    let fields = [
        "NodeList",
        "PartitionName",
        "Available",
        "StateLong",
        "Gres",
        "GresUsed",
        "Reason",
        "Comment",
        "Extra",
    ];
    let listing =
        clients.output("sinfo", &["--noheader", "--all", "--Node", &format_of(&fields)])?;
    let (mut nodes, mut places): (Vec<ListedNode>, _) = (Vec::new(), BTreeMap::new());
    // A node has a row for each of its partitions.
    for [name, partition, available, state, gres, used, reason, comment, extra] in rows(&listing) {
        let closed = closed(state, reason).or_else(|| {
            let reason = format!("partition {partition} is {available}");
            (available != "up").then(|| Closed { state: "closed".into(), reason, is_silent: false })
        });
        let at = *places.entry(name).or_insert_with(|| {
            let mut kinds = gpus_in(gres);
            let counted = Some(total(&kinds));
            kinds.retain(|(kind, _)| !kind.is_empty());
            nodes.push(ListedNode {
                name: name.to_owned(),
                closed: closed.clone(),
                counted,
                in_use: Some(total(&gpus_in(used))),
                kinds,
                queues: Vec::new(),
                bulletin: Bulletin::found_in(comment).or_else(|| Bulletin::found_in(extra)),
            });
            nodes.len() - 1
        });
        nodes[at].queues.push(partition.to_owned());
        nodes[at].closed.take_if(|_| closed.is_none());
    }
    Ok(nodes)
}

/// A state may end in a mark, such as `*` for a node that does not answer.
fn closed(state: &str, reason: &str) -> Option<Closed> {
    let word = state.trim_end_matches(|c: char| !c.is_ascii_alphabetic());
    let is_silent = state.ends_with('*');
    let is_open =
        ["idle", "mixed", "allocated", "completing", "planned", "reserved"].contains(&word);
    let reason = if reason == "none" { "" } else { reason }.to_owned();
    let state = if is_open { "down" } else { word }.to_owned();
    (is_silent || !is_open).then_some(Closed { state, reason, is_silent })
}

fn job(clients: &Clients, _: &Config, id: &str) -> Result<Option<ListedJob>> {
    let format = format_of(&[
        "JobID",
        "State",
        "Reason",
        "Partition",
        "NodeList",
        "NumNodes",
        "NumTasks",
        "tres-per-node",
        "tres-per-task",
        "tres-per-job",
    ]);
    let listing =
        clients.output("squeue", &["--noheader", "--all", "--states=all", &format, "--jobs", id]);
    let listing = unless_unknown(listing, &["Invalid job id"])?.unwrap_or_default();
    let all = rows::<10>(&listing);
    let Some(row) = all.iter().find(|row| row[1] == "PENDING").or(all.first()) else {
        return Ok(None);
    };
    let [own_id, state, reason, partitions, nodes, node_count, tasks, per_node, per_task, per_job] =
        *row;
    let least = |range: &str| range.split('-').next().and_then(|it| it.parse().ok()).unwrap_or(1);
    let [per_node, per_task, per_job] = [per_node, per_task, per_job].map(gpus_in);
    let in_all =
        [total(&per_node) * least(node_count), total(&per_task) * least(tasks), total(&per_job)];
    let kinds = [&per_node[..], &per_task, &per_job].concat();
    let demand = Demand {
        together: total(&per_node).max(total(&per_task)).max(1),
        in_all: in_all.into_iter().max().unwrap_or(0),
        nodes: if per_node.is_empty() { 1 } else { least(node_count) },
        kind: Some(kinds.first().map(|(kind, _)| kind.clone()).unwrap_or_default())
            .filter(|kind| !kind.is_empty() && kinds.iter().all(|(other, _)| other == kind)),
    };
    Ok(Some(ListedJob {
        id: own_id.to_owned(),
        state: match state {
            "PENDING" if reason.to_lowercase().contains("held") => JobState::Held,
            "PENDING" | "REQUEUED" => JobState::Waiting,
            "RUNNING" | "CONFIGURING" | "SUSPENDED" | "COMPLETING" => JobState::Running,
            _ => JobState::Ended,
        },
        demand: Ok(demand),
        queues: partitions.split(',').map(str::to_owned).collect(),
        nodes: nodes.to_owned(),
        reason: if reason == "None" { "" } else { reason }.to_owned(),
        is_deferred: !["None", "Resources", "Priority", "ReqNodeNotAvail", "Nodes required"]
            .iter()
            .any(|for_nodes| reason.starts_with(for_nodes)),
        release: format!("scontrol release {id}"),
    }))
}

/// Into the node's comment or else its extra field, but never over the site's own text.
pub fn publish(slurmd: &Slurmd, text: &str, deadline: Instant) -> Result<()> {
    let node = slurmd.query_node(deadline)?;
    let value = |field: &str| if field == "Comment" { &*node.comment } else { &*node.extra };
    let is_ours = |field: &&str| Bulletin::word_in(value(field)) == Some(value(field));
    let is_empty = |field: &&str| matches!(value(field), "" | "(null)");
    let fields = || ["Comment", "Extra"].into_iter();
    let field = fields().find(is_ours).or(fields().find(is_empty));
    if text.is_empty() && field.is_none_or(|field| is_empty(&field)) {
        return Ok(());
    }
    let field = field.context("the site has its own text in both the node's Comment and Extra")?;
    if value(field) == text {
        return Ok(());
    }
    slurmd.update_node(&[&format!("{field}={text}")], deadline)
}
