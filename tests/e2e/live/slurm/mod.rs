//! A live Slurm, wired by what `gpu-check setup slurm` prints.

mod cgroups;
mod choice;
mod comparison;
mod drains;
mod occupants;
mod running_jobs;
pub mod safety;
mod wiring;

use gpu_hooks::{
    driver::built_in,
    model::{ids::Minor, node_file::NodeFile},
};

use crate::harness::{
    Node, Run,
    cluster::Cluster,
    eventually,
    slurm::{Release, Slurm},
};

/// Their minors run 2, 3, 0, 1 in PCI order, so that Slurm's numbers are not CUDA's.
fn shuffled(mut file: NodeFile) -> Node {
    for (card, minor) in file.cards.iter_mut().zip([2, 3, 0, 1]) {
        card.minor = Some(Minor(minor));
        card.cpus =
            std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap().parse().unwrap();
    }
    Node::new(file).with_kernel_module()
}

fn four_cards() -> Node {
    shuffled(built_in::nvswitch(4))
}

/// The four cards by minor, as most sites list them.
fn usual(release: Release) -> Slurm {
    Slurm::new(release).with_gres("gpu:4", "Name=gpu File=/dev/nvidia[0-3]")
}

/// A task that prints its variables, and what CUDA shows it.
fn show(cluster: &Cluster) -> String {
    cluster.job("show.sh", "env; echo CUDA_SEES=$(gpu-check --cuda --json | tr -d ' \\n' | sed 's/.*\"cuda\"://; s/].*//')")
}

/// The names of the GPUs whose UUIDs are in `text`: `nvidia0`, or a MIG profile.
fn names_in(cluster: &Cluster, text: &str) -> String {
    let mut names = Vec::new();
    for card in cluster.node.file().cards {
        let instances = card.mig.iter().flatten();
        let instances =
            instances.map(|it| (&it.uuid, it.model.rsplit(' ').next().unwrap().to_owned()));
        let whole =
            card.mig.is_none().then(|| (&card.uuid, format!("nvidia{}", card.minor.unwrap())));
        let all = instances.chain(whole);
        names.extend(
            all.filter(|(uuid, _)| text.contains(&uuid.as_str()[4..])).map(|(_, name)| name),
        );
    }
    names.sort();
    names.join(" ")
}

/// What CUDA showed the tasks of [`show`].
fn sees(cluster: &Cluster, run: &Run) -> String {
    names_in(cluster, &run.variable("CUDA_SEES"))
}

/// What the history says that a job was granted.
fn held(cluster: &Cluster, job: &str) -> String {
    let events =
        cluster.root(&format!("gpu-check history --job {job} --json")).json()["events"].take();
    let grants = events.as_array().unwrap().iter().filter(|event| event["event"] == "grant");
    let gpus = grants.flat_map(|grant| grant["gpus"].as_array().unwrap());
    names_in(cluster, &gpus.map(|gpu| gpu["uuid"].to_string()).collect::<String>())
}

/// Runs a job that must use just `gpus`, and be granted just those.
#[track_caller]
fn assert_runs_on(cluster: &Cluster, options: &str, gpus: &str) -> Run {
    let run = cluster.user(&format!("srun {options} {}", show(cluster))).ok();
    assert_eq!([sees(cluster, &run), held(cluster, &run.variable("SLURM_JOB_ID"))], [gpus, gpus]);
    cluster.wait_until_no_job();
    run
}

/// Waits until Slurm has requeued the job. It must not be held.
#[track_caller]
pub fn assert_requeued(cluster: &Cluster, job: &str) {
    let record = || cluster.root(&format!("scontrol show job {job}"));
    eventually("the job is requeued", || {
        let record = record().out;
        record.contains("JobState=PENDING") && !record.contains("Restarts=0")
    });
    record().lacks("Priority=0").lacks("held");
}

/// Spares a requeued job Slurm's wait of two minutes, and waits for the queue to empty.
pub fn run_requeued(cluster: &Cluster, job: &str) {
    // slurmd takes a job back only in a later second than it gave it up in.
    cluster.root(&format!("scontrol update job={job} starttime=now+2")).ok();
    cluster.wait_until_no_job();
}
