//! What Slurm's controller knows of a job. A thousand nodes may start one job at once, so a hook asks
//! only where it has to, and only with commands that fetch one job or one node.

use std::time::Instant;

use anyhow::{Context, Result};

use super::{
    listing::{format_of, gpus_in, rows, total},
    slurmd::Slurmd,
};
use crate::{
    model::{ids::SchedulerIndex, index_set::IndexSet},
    os::command::Clients,
    setup::listing::unless_unknown,
};

pub struct Record {
    /// `13_4` for a task of an array, and `12+1` for a part of a heterogeneous job. The id of an
    /// array's last task is also that of the whole array, so only this means the one job.
    pub name: String,
    pub state: String,
    pub restart_count: String,
    /// In seconds since the epoch.
    pub start_time: Option<i64>,
    /// The job's own setting, which applies only to a batch job.
    pub allows_requeue: bool,
    /// The node of its script, if it is a batch job.
    pub batch_host: Option<String>,
    /// It has its nodes to itself, with all their GPUs.
    pub is_exclusive: bool,
    /// How many GPUs it has on each node, if its request determines that.
    pub gpu_count_per_node: Option<usize>,
    pub has_shards: bool,
}

impl Record {
    pub fn is_pending(&self) -> bool {
        matches!(&*self.state, "PENDING" | "COMPLETING" | "REQUEUED")
    }
}

pub fn record(slurmd: &Slurmd, id: &str, deadline: Instant) -> Result<Record> {
    find_record(slurmd, id, deadline)?.with_context(|| format!("Slurm does not know job {id}"))
}

/// Returns `None` once the controller has forgotten the job.
pub fn find_record(slurmd: &Slurmd, id: &str, deadline: Instant) -> Result<Option<Record>> {
    let format = format_of(&[
        "JobID",
        "JobArrayID",
        "State",
        "RestartCnt",
        "StartTime",
        "Requeue",
        "BatchFlag",
        "BatchHost",
        "OverSubscribe",
        "NumNodes",
        "NumTasks",
        "tres-per-node",
        "tres-per-task",
        "tres-per-job",
    ]);
    let arguments = ["--local", "--noheader", "--all", "--states=all", &format, "--jobs", id];
    let listing = unless_unknown(slurmd.ask("squeue", &arguments, deadline), &["Invalid job id"])?;
    let listing = listing.unwrap_or_default();
    Ok(rows(&listing).into_iter().find(|row| row[0] == id).map(parse_record))
}

fn parse_record(row: [&str; 14]) -> Record {
    let [
        _,
        name,
        state,
        restart_count,
        start_time,
        requeue,
        is_batch,
        batch_host,
        ref resources @ ..,
    ] = row;
    let [oversubscribe, node_count, task_count, ref requests @ ..] = *resources;
    let [per_node, per_task, per_job] = requests.map(|request| total(&gpus_in(request)));
    let on_only_node = per_job.max(per_task * task_count.parse().unwrap_or(0));
    let gpu_count = if per_node == 0 && node_count == "1" { on_only_node } else { per_node };
    Record {
        name: name.to_owned(),
        state: state.to_owned(),
        restart_count: restart_count.to_owned(),
        start_time: start_time.parse().ok(),
        allows_requeue: requeue != "0",
        batch_host: (is_batch != "0").then(|| batch_host.to_owned()),
        is_exclusive: oversubscribe == "NO",
        gpu_count_per_node: Some(gpu_count).filter(|count| *count > 0),
        has_shards: requests.iter().any(|request| request.contains("shard")),
    }
}

/// Returns the lines of the one job. Its owner's text may look like any of them. With `--details`,
/// scontrol would also fetch every node.
pub fn show_job(slurmd: &Slurmd, name: &str, deadline: Instant) -> Result<String> {
    slurmd.ask("scontrol", &["--local", "show", "job", name], deadline)
}

/// Returns the whole GPUs in a node's `GresUsed`, such as `gpu:big:2(IDX:0,3),gpu:small:0(IDX:N/A)`.
pub fn parse_gres_used(text: &str) -> Option<Vec<SchedulerIndex>> {
    let mut numbers = Vec::new();
    for (head, detail) in
        text.replace(":(null)", "").split(')').filter_map(|item| item.split_once('('))
    {
        if head.rsplit(',').next()?.starts_with("gpu:") {
            let list: IndexSet = detail.strip_prefix("IDX:")?.replace("N/A", "").parse().ok()?;
            numbers.extend(list.iter().map(SchedulerIndex));
        }
    }
    Some(numbers)
}

/// The controller forgets a job some minutes after its end, and then only accounting knows it.
pub fn ids_of(name: &str, clients: &Clients) -> Vec<String> {
    if !name.bytes().all(|b| b.is_ascii_digit() || b"_+".contains(&b)) {
        return Vec::new();
    }
    let queries = [
        ("squeue", ["--all", "--states=all", "--format=%A"]),
        ("sacct", ["--allusers", "--allocations", "--format=JobIDRaw%20"]),
    ];
    // Each fails for a job that it doesn't know.
    let answers = queries.iter().filter_map(|(program, options)| {
        clients.output(program, &[&["--noheader", "--jobs", name], &options[..]].concat()).ok()
    });
    answers.collect::<String>().split_whitespace().map(str::to_owned).collect()
}

pub fn is_running(id: &str, clients: &Clients) -> Result<bool> {
    let states = "--states=running,suspended,configuring,stopped";
    let running =
        clients.output("squeue", &["--noheader", "--all", states, "--format=%A", "--jobs", id]);
    let running = unless_unknown(running, &["Invalid job id"])?.unwrap_or_default();
    Ok(running.split_whitespace().any(|running| running == id))
}
