//! A job's processes are known by Slurm's cgroups, under v1 here and under v2 in a virtual machine.

use super::{assert_requeued, four_cards, held, sees, show, usual};
use crate::{
    harness::slurm::{Release, Slurm},
    on_each_slurm,
};

mod cgroup_v1 {
    use super::*;

    on_each_slurm!(a_fenced_job_from_start_to_end);
}

fn a_fenced_job_from_start_to_end(release: Release) {
    let site = Slurm { nodes: 2, proctrack: "cgroup", ..usual(release).fenced() };
    let cluster = site.wired(four_cards());
    let parts = format!("-w node2 --gres=gpu:1 true : -w node1 --gres=gpu:2 {}", show(&cluster));
    let second = cluster.user(&format!("srun {parts}")).ok();
    assert_eq!([sees(&cluster, &second), held(&cluster, "2")], ["nvidia0 nvidia1"; 2]);
    cluster.wait_until_no_job();

    // Only its cgroup shows whose this is.
    let daemon = format!("(env -i setsid sleep 601 & {})", cluster.node.occupy_from_shell());
    cluster.sbatch("job", "-w node1 --gres=gpu:1", &daemon);
    let process =
        cluster.root("gpu-check status --json").ok().json()["gpus"][2]["processes"][0].take();
    assert_eq!(process["job"], "3", "{process}");
    cluster.root("gpu-check release 3").denied(2, "is still running");

    cluster.node.set(3, |it| it.remap_pending = Some(true));
    cluster.user("sbatch -w node1 --gres=gpu:1 --wrap true").ok();
    assert_requeued(&cluster, "4");
    assert!(cluster.drain_reason().unwrap().contains("GPU 3"));
    cluster.user("scancel 3 4").ok();
    cluster.wait_until_no_job();
    assert_eq!(cluster.states(), "free free free quarantined");
}
