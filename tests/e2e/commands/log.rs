//! A failure that a hook goes on after is a line in syslog, and nothing needless is.

use crate::harness::{Cgroups, Node};

#[track_caller]
fn assert_logged(node: &Node, words: &str) {
    let syslog = node.syslog();
    assert!(
        syslog.lines().any(|line| line.starts_with("<28>") && line.contains(words)),
        "{syslog}"
    );
}

#[test]
#[ignore = "needs root"]
fn a_quarantine_that_cannot_be_written() {
    let node = Node::named("k20c-2");
    node.check("init").ok();
    node.xid(0, 48);
    node.shell("rm state/health.reserve; mkdir state/health.new").ok();
    assert_eq!(node.grant("a", "1"), [1]);
    assert_logged(&node, "the quarantine of GPU 0 is not saved: cannot write");
}

#[test]
#[ignore = "needs root"]
fn a_history_that_cannot_be_written() {
    let node = Node::named("k20c-2");
    node.shell("mkdir state/history.jsonl").ok();
    node.grant("a", "1");
    assert_logged(&node, "an event is not in the history: cannot write");
}

#[test]
#[ignore = "needs root"]
fn a_scheduler_that_cannot_be_told() {
    let node = Node::named("k20c-2");
    node.grant("admin", "2");
    let slurm = format!("SLURM_JOB_ID=7 SLURM_JOB_GPUS=0 CUDA_VISIBLE_DEVICES={}", node.uuid(0));
    node.shell(&format!("{slurm} gpu-prolog slurm")).ok();
    assert_logged(&node, "the scheduler can't be told: ");
}

#[test]
#[ignore = "needs root"]
fn a_fence_that_cannot_be_made_even_for_a_job_without_gpus() {
    let mom = crate::harness::fake_mom::Mom::new(
        Node::named("k20c-2").in_cgroup(Cgroups::None),
        "torque",
    );
    mom.torque_job("1.node1", "nodes=1", &[], "", "true").ok();
    assert_logged(&mom.node, "job 1.node1 is not fenced: no cgroup hierarchy");
}

#[test]
#[ignore = "needs root"]
fn not_a_dry_run() {
    let node = Node::named("k20c-2");
    node.grant("a", "1");
    node.write("state/state.json", "{");
    assert!(node.syslog().contains("grant job=a"));
    node.prolog("--job b --gpus 1 --dry-run").says("state.json");
    assert_eq!(node.syslog(), "");
}

#[test]
#[ignore = "needs root"]
fn not_the_check_of_a_node_without_gpus() {
    let node = Node::named("k20c-2");
    let options = "--config etc/config.toml --state-dir state --nvml-library /none.so";
    node.shell(&format!("bin/gpu-check health --patrol {options}")).ok().says("has no GPU");
    assert_eq!(node.syslog(), "");
}
