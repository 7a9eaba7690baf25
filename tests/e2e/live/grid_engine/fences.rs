//! A fence holds for as long as its job runs, and admits nothing afterwards. On a live Grid Engine.

use crate::{
    harness::{
        Cgroups, Node,
        cluster::{Cluster, LIST_OPENABLE},
        eventually,
    },
    live::grid_engine::shepherd,
};

/// Starts a process that has the first card's file open, and that the driver does not list.
const HOLD_CARD: &str = "setsid python3 -c \"import os, time; os.open('/dev/nvidia0', os.O_PATH); open('opened', 'w'); time.sleep(606)\" &
    until [ -e opened ]; do sleep 0.05; done; rm opened";

/// Leaves a process behind that answers each `ask` with what it can open.
fn start_reporter(cell: &Cluster) -> String {
    let body = format!(
        "while :; do until rm ~/ask 2>/dev/null; do sleep 0.05; done; {LIST_OPENABLE} >~/new; mv ~/new ~/answer; done"
    );
    format!(
        "touch ~/ask; setsid {} & while [ -e ~/ask ]; do sleep 0.05; done",
        cell.job("reporter", &body)
    )
}

fn reporter_opens(cell: &Cluster) -> String {
    cell.user("until rm answer; do sleep 0.05; done; touch ask; until [ -e answer ]; do sleep 0.05; done; cat answer")
        .variable("OPENS")
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_leftover_that_the_driver_does_not_list_is_ended() {
    for cgroups in [Cgroups::Native, Cgroups::None] {
        let cell = shepherd::cell_in(cgroups, Node::named("k20c-2"), "");
        cell.qsub("-l gpu=1", HOLD_CARD).ok();
        cell.wait_until_all_free();
        cell.root("pgrep -f 'sleep.60[6]'").exits(1);
        cell.root("gpu-check history").says("ended 1 leftover process (python3");
    }
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_reused_group_makes_no_process_a_jobs() {
    for cgroups in [Cgroups::Native, Cgroups::None] {
        let cell = shepherd::cell_in(cgroups, Node::named("k20c-2"), "");
        cell.root("qconf -sconf | sed '/^#/d; s/^gid_range.*/gid_range 20000-20000/' >global; qconf -Mconf global").ok();
        let next_has_that_group = || cell.qsub("", "id -G").out.contains("20000");
        eventually("execd has one group to give", next_has_that_group);
        // The first job's supervisor starts a worker on the card while the second job has it.
        let worker = format!(
            "until [ -e ~/go ]; do sleep 0.05; done; sleep 607 & echo {} 200 >{}/lib/clients/$!; touch ~/working; wait",
            cell.node.uuid(0),
            cell.node.dir()
        );
        let supervisor = cell.job("supervisor", &format!("touch ~/supervising; {worker}"));
        cell.qsub(
            "",
            &format!("setsid {supervisor} & until [ -e supervising ]; do sleep 0.05; done"),
        )
        .ok();
        let second = "id -G; touch go; until [ -e working ]; do sleep 0.05; done";
        cell.qsub("-l gpu=1", second).ok().says("20000");
        eventually("it is released", || cell.root("gpu-check history").out.contains("release"));
        cell.root("pgrep -f 'sleep 60[7]'").ok();
    }
}

/// Debian's shepherd stands in for Open Cluster Scheduler's, which gives each job a scope.
#[test]
#[ignore = "needs root and Grid Engine"]
fn a_job_that_its_shepherd_moves_gets_uuids_and_is_fenced_where_it_lands() {
    let cell = Cluster::sge(Node::shuffled().in_cgroup(Cgroups::Native), 1, "none");
    let scope =
        cell.node.cgroup.as_ref().unwrap().directory.join("job.scope").display().to_string();
    cell.set_up_sge("");
    cell.root(&format!(
        "mkdir {scope}; chmod 666 {scope}/cgroup.procs; sed -i '1a echo enable_systemd=1 >>config' etc/sge/shepherd"
    ))
    .ok();
    // A submitter can add that line too, so it counts only in a cell that is installed for systemd.
    let probe = cell.probe();
    assert_eq!(cell.fenced_cards(&cell.qsub("-l gpu=1", &probe)), [[0]]);
    cell.root("gpu-check history").lacks("its fence may not hold");
    cell.wait_until_all_free();
    cell.root("touch $SGE_ROOT/default/common/slice_name").ok();
    cell.start_job("first", "-l gpu=1", "");
    let moved = format!(
        "echo $$ >{scope}/cgroup.procs; {probe}; until grep -q job.scope/gpu-hooks /proc/$$/cgroup; do sleep 0.05; done
         {probe}; until gpu-check | grep -q ', fenced'; do sleep 0.05; done"
    );
    let seen = cell.seen(&cell.qsub("-l gpu=1", &moved).ok());
    assert_eq!([&seen[0].uses, &seen[1].uses, &seen[1].opens], [&[1]; 3]);
    cell.root("gpu-check history").says("its fence may not hold");
}

mod cgroup_v2 {
    use super::*;

    #[test]
    #[ignore = "needs root, Grid Engine and cgroup v2"]
    fn an_ended_jobs_fence_admits_nothing_natively_and_on_cgroup_v2() {
        let queue_hooks = crate::live::grid_engine::queue_hooks::cell("k20c-2", Cgroups::Native);
        let wrapper = || shepherd::cell_in(Cgroups::V2, Node::named("k20c-2"), "");
        let check = |cell: Cluster| {
            cell.start_job("job", "-l gpu=1", &start_reporter(&cell));
            assert_eq!(reporter_opens(&cell), "0");
            cell.end_job("job");
            cell.wait_until_all_free();
            assert_eq!(reporter_opens(&cell), "");
        };
        check(queue_hooks);
        check(wrapper());
    }

    #[test]
    #[ignore = "needs root, Grid Engine and cgroup v2"]
    fn the_node_check_fences_a_job_that_was_moved_out_natively_and_on_cgroup_v2() {
        for cgroups in [Cgroups::Native, Cgroups::V2] {
            let node = Node::shuffled();
            node.configure("timeout_seconds = 5");
            let cell = shepherd::cell_in(cgroups, node, "");
            let top = cell.node.cgroup.as_ref().unwrap().directory.display().to_string();
            for (request, opens) in [("-l gpu=1", "2"), ("", "")] {
                cell.start_job("job", request, &start_reporter(&cell));
                assert_eq!(reporter_opens(&cell), opens);
                // As systemd does.
                let move_out = format!(
                    "cat {top}/gpu-hooks.*/cgroup.procs | while read pid; do echo $pid >{top}/cgroup.procs; done"
                );
                cell.root(&format!(
                    "pkill -STOP -f 'sensor$'; {move_out}; {move_out}; rmdir {top}/gpu-hooks.*"
                ));
                assert_eq!(reporter_opens(&cell), "0,1,2,3");
                cell.root("pkill -CONT -f 'sensor$'").ok();
                eventually("it is fenced again", || reporter_opens(&cell) == opens);
                cell.end_job("job");
                cell.root("pkill reporter; while pgrep sge_shepherd; do sleep 0.1; done; rm lab/home/user1/{job.*,answer}");
            }
            cell.root("gpu-check history").says("it had left its fence");
        }
    }
}
