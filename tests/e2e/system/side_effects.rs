//! The measurements of side effects must find what release 0.2.0 did to a healthy site.

use crate::{
    harness::{
        Node,
        cluster::Cluster,
        slurm::{Release, Slurm},
    },
    live::{side_effects::list_slurm_side_effects, slurm::safety::count_queries},
};

#[test]
#[ignore = "needs root, Slurm, MariaDB and the last release"]
fn comparison_fails_on_the_last_release() {
    let node = Node::shuffled();
    node.install_release();
    let side_effects = list_slurm_side_effects(node);
    for expected in [
        "File joined.out",
        "File separate.err",
        "Job record AccountingComments",
        "Driver accounting",
        "Login CUDA_VISIBLE_DEVICES",
    ] {
        assert!(side_effects.contains(expected), "no {expected} in:\n{side_effects}");
    }
}

/// Returns the controller's count of queries during `work`, and the KiB that crossed the network.
fn measure_load(cluster: &Cluster, work: impl FnOnce()) -> (u32, u64) {
    let read_bytes = || -> u64 {
        let counter = cluster.root("awk '/lo:/ { print $2 }' /proc/net/dev").ok();
        counter.out.trim().parse().unwrap()
    };
    cluster.root("sdiag --reset").ok();
    let bytes_before = read_bytes();
    work();
    let kib = (read_bytes() - bytes_before) / 1024;
    (count_queries(cluster).iter().map(|(_, count)| count).sum(), kib)
}

/// Returns the load of one batch job, and of one node check beside an idle job.
fn measure_on_2000_nodes(node: Node, is_wired: bool) -> [(u32, u64); 2] {
    let other_nodes = "NodeName=other[1-2000] NodeAddr=10.9.[0-7].[1-250] State=DOWN";
    let slurm = Slurm::new(Release::Installed)
        .with_gres("gpu:4", "NodeName=node1 Name=gpu File=/dev/nvidia[0-3]")
        .with_lines(other_nodes);
    let cluster = if is_wired { slurm.wired(node) } else { slurm.start(node) };
    // slurmd's own node checks would add to the counts.
    cluster.root("[ ! -e etc/slurm/health ] || chmod -x etc/slurm/health").ok();
    let check_node = || {
        if is_wired {
            cluster.node.let_pass(60);
            cluster.root("SLURMD_NODENAME=node1 sh etc/slurm/health").ok();
        }
    };
    let run_job = || drop(cluster.user("sbatch --gres=gpu:1 --wrap true && sleep 5").ok());
    run_job();
    let job = measure_load(&cluster, run_job);
    cluster.sbatch("idle", "--gres=gpu:1", "");
    check_node();
    [job, measure_load(&cluster, check_node)]
}

#[test]
#[ignore = "needs root, Slurm and the last release"]
fn load_on_slurm_does_not_grow_with_the_cluster() {
    let unwired = measure_on_2000_nodes(Node::shuffled().with_loads(), false);
    let current = measure_on_2000_nodes(Node::shuffled().with_loads(), true);
    let node = Node::shuffled().with_loads();
    node.install_release();
    let released = measure_on_2000_nodes(node, true);
    println!("queries and KiB: unwired {unwired:?}, current {current:?}, released {released:?}");

    assert_eq!(current.map(|(query_count, _)| query_count), [0, 1]);
    for ((_, current_kib), (_, released_kib)) in current.into_iter().zip(released) {
        assert!(current_kib < 100 && released_kib > 500);
    }
}
