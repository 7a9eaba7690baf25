//! What any user learns of the cluster through the scheduler, and what an ssh login gets.

use crate::{
    harness::{
        Cgroups, Node,
        cluster::Cluster,
        eventually,
        slurm::{Release, Slurm},
    },
    on_each_slurm,
};

on_each_slurm!(slurm_tells_any_user_of_its_nodes_and_why_a_job_waits);

/// It has something that each scheduler's lists would trip on.
pub const AWKWARD: &str = "fan: a,b=c; <d> & \"e\" 100% é_/~";

pub fn quarantine(gpu: usize) -> String {
    format!("gpu-check quarantine {gpu} --reason '{AWKWARD}'")
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn grid_engine_tells_any_user_of_its_nodes_and_why_a_job_waits() {
    let cell = Cluster::sge(Node::named("m2070-3").in_cgroup(Cgroups::Native), 1, "none");
    cell.set_up_sge("");
    let why = |options: &str| {
        cell.user(&format!("gpu-check why $(qsub -terse -w n -b y {options} sleep 60)"))
    };
    cell.start_job("first", "-l gpu=2", "");
    eventually("it is seen", || cell.user("gpu-check nodes").text().contains("M2070 1 2 0"));
    cell.user("gpu-check why 1").ok().says("runs on node1, and asked for 2 GPUs");
    why("-l gpu=9").exits(2).says("No node has 9 GPUs; the most is 3");
    why("-pe smp 2 -l gpu=2").exits(2).says("No node has 4 GPUs");
    why("-l gpu=2").exits(1).says("The most that are free on one node is 1");
    why("-h").exits(2).says("asks for no GPU").says("qrls 5");
    cell.user("gpu-check why 99").exits(3).says("has ended, or never was");
    cell.user("gpu-check why -- '-u *'").denied(3, "is not a job id");

    cell.user("qsub -b y -l gpu=1,gpu_mode_shared,gpu_mode_exclusive true").ok();
    eventually("it is refused", || cell.user("qstat").out.contains("Eqw"));
    cell.user("gpu-check why 6")
        .exits(2)
        .says("qmod -cj 6")
        .says("asks for both")
        .lacks("is refused");

    why("-l gpu=2 -hold_jid 4").ok().says("it waits for job 4").lacks("qrls");
    why("-l gpu=2 -a 203601010000").ok().says("its start time").lacks("other jobs");

    cell.root(&format!("{} && {}", quarantine(1), quarantine(2))).ok();
    eventually("both are shown", || cell.user("gpu-check nodes").text().contains("M2070 0 1 2"));
    cell.user("gpu-check nodes")
        .says(&format!("node1: GPU 2 is quarantined by an admin: {AWKWARD}."));
    cell.user("gpu-check why 4").exits(1).says("out of service").says("GPU 1 is quarantined");
    cell.root("gpu-check resume 2; qmod -d all.q").ok();
    eventually("one is back", || {
        cell.user("gpu-check nodes").text().contains("disabled M2070 0 1 1")
    });
}

fn slurm_tells_any_user_of_its_nodes_and_why_a_job_waits(release: Release) {
    let cluster = Slurm::new(release)
        .with_gres("gpu:big:2", "Name=gpu Type=big File=/dev/nvidia[0-1]")
        .wired(Node::h100(2));
    cluster.root("scontrol update nodename=node1 comment='rack 4'").ok();
    cluster.node.age("state/posted.json");
    cluster.health_check();
    cluster.sbatch("first", "--gres=gpu:1", "");
    cluster.user("gpu-check nodes").ok().says("node1 up H100 80GB HBM3 1 1 0");
    cluster.root("scontrol show node node1").says("Comment=rack 4").says("Extra=gpu-hooks/1/");
    let posted = cluster.node.read("state/posted.json");
    cluster.health_check();
    assert!(posted.contains("H100") && cluster.node.read("state/posted.json") == posted);

    let why = |options: &str| {
        cluster.user(&format!("gpu-check why $(sbatch --parsable {options} --wrap true)"))
    };
    cluster.user("gpu-check why 1").ok().says("runs on node1, and asked for 1 GPU");
    why("--gres=gpu:big:2").exits(1).says("The most that are free on one node is 1");
    why("--gpus=2").exits(1).says("other jobs' GPUs");
    why("--hold --gpus-per-task=1 -n 1").exits(2).says("scontrol release 4");
    why("--begin=now+1hour --gres=gpu:2 --array=1-2");
    eventually("Slurm has looked at it", || cluster.user("squeue").out.contains("BeginTime"));
    cluster.user("gpu-check why '5_[1-2]'").ok().says("BeginTime").lacks("other jobs");
    cluster.user("gpu-check why 99").exits(3);

    cluster.root(&quarantine(1)).ok();
    cluster.health_check();
    let screen = cluster.user("gpu-check nodes").exits(1).says("draining").says(AWKWARD).text();
    assert_eq!(screen.matches("fan:").count(), 1);
    cluster.user("gpu-check why 2").exits(1).says("out of service").says(AWKWARD);
}
