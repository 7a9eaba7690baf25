//! The Open Cluster Scheduler that `OCS_PREFIX` names.

use gpu_hooks::os::affinity;

use crate::harness::{Cgroups, Node, cluster::Cluster, eventually};

fn unwired(hosts: u32) -> Cluster {
    let cell = Cluster::ocs(Node::shuffled().in_cgroup(Cgroups::Native), hosts);
    cell.root("qconf -mattr exechost complex_values slots=16 node1").ok();
    cell
}

#[test]
#[ignore = "needs root and OCS_PREFIX"]
fn a_resource_map_is_kept_less_its_sick_id() {
    let cell = unwired(1);
    let map = "gpu=4(gpu0 gpu1 gpu2 gpu3)";
    cell.root(&format!(
        "{{ qconf -sc; echo 'gpu gpu RSMAP <= YES YES NONE 0'; }} >complexes; qconf -Mc complexes
         qconf -mattr exechost complex_values '{map}' node1"
    ))
    .ok();
    cell.set_up_sge("");
    let has_map = |map: &str| cell.root("SGE_SINGLE_LINE=1 qconf -se node1").out.contains(map);
    assert!(has_map(map));
    cell.root("gpu-check setup sge --check && gpu-check quarantine 0 --reason fan").ok();
    eventually("the id is left out", || has_map("gpu=3(gpu1 gpu2 gpu3)"));
    cell.root("gpu-check setup sge --check").ok();
    assert_eq!(cell.fenced_cards(&cell.qsub("-l gpu=3", &cell.probe())), [[1, 2, 3]]);
    cell.root("gpu-check resume 0").ok();
    eventually("the map is as it was", || has_map(map));
    assert_eq!(cell.fenced_cards(&cell.qsub("-l gpu=1", &cell.probe())), [[0]]);
    cell.assert_no_queue_in_error();
}

#[test]
#[ignore = "needs root and OCS_PREFIX"]
fn a_job_gets_what_is_debited_for_its_master_and_other_tasks() {
    let cell = unwired(1);
    cell.set_up_sge("");
    for (setting, value, count) in [
        ("job_is_first_task", "FALSE", 4),
        ("job_is_first_task", "TRUE", 3),
        ("ign_sreq_on_mhost", "TRUE", 1),
    ] {
        cell.root(&format!("qconf -mattr pe {setting} {value} spread")).ok();
        let request = "-pe spread 3 -scope master -l gpu=1 -scope slave -l gpu=1";
        let run = cell.qsub(request, "env; qconf -se node1 >/dev/null; qstat -F gpu").ok();
        assert_eq!(cell.node.cards(&run).len(), count, "{setting} {value}");
        run.says(&format!(":gpu={}", 4 - count));
    }
}

#[test]
#[ignore = "needs root and OCS_PREFIX"]
fn tasks_on_two_hosts_are_fenced() {
    let cell = unwired(2);
    cell.set_up_sge("");
    cell.root_on_node2("gpu-check setup sge | sh").ok();
    cell.wait_for_sensor("node2");
    let tasks = cell.task_on_each_host(&cell.probe());
    let run = cell.qsub("-pe spread 2 -masterq all.q@node1 -l gpu=2", &tasks);
    assert_eq!(cell.fenced_cards(&run), [[0, 1], [0, 1]]);
}

mod two_cores {
    use super::*;

    #[test]
    #[ignore = "needs root, OCS_PREFIX and two cores"]
    fn the_rule_for_cores_binds_a_job() {
        let cell = unwired(1);
        let cores: Vec<u32> =
            affinity::sockets()[0].iter().filter_map(|it| it.iter().next()).collect();
        cell.node.edit(|file| {
            file.cards.truncate(2);
            (0..2).for_each(|at| file.cards[at].cpus = [cores[1 - at]].into_iter().collect());
        });
        cell.set_up_sge("--cores-per-gpu 1");
        let run = cell.qsub("-l gpu=1", "env; echo CORES=$(taskset -cp $$ | sed 's/.*: //')").ok();
        assert_eq!((run.variable("CORES"), cell.node.cards(&run)), (cores[0].to_string(), vec![1]));
    }
}
