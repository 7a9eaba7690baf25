//! Grid Engine's execd as a systemd service. These tests are in no tier: `system::virtual_machine`
//! runs them in its emulated machine.

use crate::harness::{Node, cluster::Cluster, slurm::is_under_systemd};

#[test]
#[ignore = "runs in the emulated machine"]
fn systemd_never_puts_a_job_on_another_card() {
    assert!(is_under_systemd(), "this test changes systemd units, so run it only in the VM");
    let cell = Cluster::sge(Node::shuffled(), 1, "none");
    cell.make_execd_a_service();
    cell.set_up_sge("");
    cell.root("rm /etc/systemd/system/execd.service.d/* && systemctl daemon-reload && gpu-prolog --job first --gpus 1").ok();
    assert_eq!(cell.root("gpu-check setup sge --check --json").traps(), ["delegate"]);

    let (probe, is_fenced) = (cell.probe(), "grep -q devices:.*gpu-hooks /proc/$$/cgroup");
    let across_the_move = format!(
        "(while {is_fenced}; do sleep 0.1; done; {probe} >seen; touch moved
              until {is_fenced}; do sleep 0.1; done; sleep 1; {probe} >>seen; touch back) &"
    );
    cell.start_job("job", "-l gpu=1", &across_the_move);
    let wait = |name| format!("until [ -e lab/home/user1/{name} ]; do sleep 0.1; done");
    cell.root("pkill -STOP -f 'sensor$'").ok();
    cell.have_systemd_redo_cgroups();
    cell.root(&wait("moved")).ok();
    cell.root(&format!("pkill -CONT -f 'sensor$'; {}", wait("back"))).ok();
    let seen = cell.seen(&cell.user("cat seen"));
    assert_eq!([&seen[0].uses, &seen[1].uses, &seen[1].opens], [&[1]; 3]);
    assert_eq!(seen[0].opens.len(), 4);
    cell.root("gpu-check history").says("execd.service lacks Delegate=yes");
    cell.root("systemctl stop execd; rm -r /etc/systemd/system/execd.service*");
}

#[test]
#[ignore = "runs in the emulated machine"]
fn ocs_gives_each_job_a_scope_and_each_is_fenced_there() {
    assert!(is_under_systemd(), "this test changes systemd units, so run it only in the VM");
    let cell = Cluster::ocs(Node::shuffled(), 1);
    cell.node.write("lab/cell/default/common/slice_name", "ocs\n");
    cell.make_execd_a_service();
    cell.set_up_sge("");
    let probe = cell.probe();
    let in_scope = "grep -q 'ocs-jobs.*scope/gpu-hooks' /proc/$$/cgroup";
    let body = format!("{probe}; until {in_scope}; do sleep 0.1; done; {probe}");
    cell.start_job("first", "-l gpu=1", "");
    for (request, cards) in [("-l gpu=2", vec![1, 2]), ("", vec![])] {
        let seen = cell.seen(&cell.qsub(request, &body).ok());
        assert_eq!([&seen[0].uses, &seen[1].uses, &seen[1].opens], [&cards; 3]);
    }
    cell.end_job("first");
    cell.wait_until_all_free();
}
