//! A head node and two unlike GPU nodes, set up as the README says, and then undone.

use std::thread::scope;

use crate::{
    harness::checkout::readme_block,
    harness::{
        Cgroups, Node, Run,
        cluster::Cluster,
        eventually,
        slurm::{Release, Slurm},
    },
    live::login_node::{AWKWARD, quarantine},
    on_each_slurm,
};

on_each_slurm!(under_slurm);

/// node1 keeps its three cards. node2 has two, of two models.
fn make_node2_unlike(cluster: &Cluster) {
    let mut file = cluster.node.file();
    file.cards.truncate(2);
    file.cards[1].model = "Tesla T4".to_owned();
    for card in &mut file.cards {
        card.links.0.truncate(2);
        card.peers = Default::default();
    }
    cluster.node.write("lab/node2.json", &serde_json::to_string(&file).unwrap());
    let own_copies =
        "for own in lib etc; do cp -a $own lab/$own-of-2; mount --bind lab/$own-of-2 $own; done";
    cluster
        .root_on_node2(&format!("{own_copies}; cp lab/node2.json lib/node.json; rm -rf state/*"))
        .ok();
}

fn on_both_at_once(cluster: &Cluster, script: &str) -> [Run; 2] {
    let mut first = cluster.root_command(script);
    scope(|threads| {
        let first = threads.spawn(move || Run::of(&mut first));
        let second = cluster.root_on_node2(script);
        [first.join().unwrap().ok(), second.ok()]
    })
}

fn from_readme(command: &str, scheduler: &str) -> String {
    format!("set -e -o pipefail; {}", readme_block(command).replace("sge", scheduler))
}

/// Returns what the check said.
fn set_up_twice(cluster: &mut Cluster, scheduler: &str, take_effect: fn(&mut Cluster)) -> Run {
    let [first, second] = on_both_at_once(cluster, &format!("gpu-check setup {scheduler} --node"));
    assert_eq!(first.out, second.out);
    cluster.root_on_head(&format!("gpu-check setup {scheduler} --check")).exits(2).lacks("driver");
    for _ in 0..2 {
        on_both_at_once(cluster, &from_readme("--node | sh", scheduler));
        cluster.root_on_head(&from_readme("--cluster | sh", scheduler)).ok();
    }
    take_effect(cluster);
    eventually("both have reported", || {
        // Torque's nodes report their counts only once pbs_mom has restarted.
        if scheduler == "torque" {
            cluster.root_on_head(&from_readme("--cluster | sh", scheduler)).ok();
        }
        let screen = cluster.root_on_head("gpu-check").text();
        screen.contains("node1 up M2070 3 0 0 node2 up 1 x M2070, 1 x T4 2 0 0")
    });
    let check = format!("gpu-check setup {scheduler} --check");
    cluster.root_on_node2(&check).ok();
    let last_step = cluster.node.script("last-step", &from_readme("--test-job", scheduler));
    let as_user = "HOME=$PWD/lab/home/user1 setpriv --reuid user1 --regid user1 --init-groups bash";
    cluster.root_on_head(&format!("{as_user} {last_step}")).ok().says("with no GPU")
}

fn undo(cluster: &Cluster, scheduler: &str) {
    cluster.root_on_head(&format!("gpu-check setup {scheduler} --cluster | sh -s undo")).ok();
    on_both_at_once(cluster, &format!("gpu-check setup {scheduler} --node | sh -s undo"));
    cluster.root("ls /etc/profile.d").lacks("gpu-hooks");
}

#[track_caller]
fn assert_same(now: &str, before: &str) {
    let first_difference = now.lines().zip(before.lines()).find(|(now, before)| now != before);
    assert_eq!((first_difference, now.len()), (None, before.len()));
}

fn three_cards() -> Node {
    Node::named("m2070-3").in_cgroup(Cgroups::Native)
}

const EXACT: &str = "was told of, and could open, just what it was granted";

#[test]
#[ignore = "needs root and Grid Engine"]
fn under_grid_engine() {
    let mut cell = Cluster::sge(three_cards(), 2, "none");
    make_node2_unlike(&cell);
    cell.root("qconf -dh node2").ok();
    let settings = "qconf -sc; qconf -sconf; qconf -sconfl; qconf -ss; qconf -sul; qconf -srqs
        for host in node1 node2; do qconf -se $host | grep complex_values; done";
    let before = cell.root(settings).out;
    let check = set_up_twice(&mut cell, "sge", |_| ());
    assert_eq!(check.text().matches(EXACT).count(), 4);
    cell.root("qconf -sconf").lacks("load-sensor");
    cell.root_on_head("gpu-check setup sge --cluster --group gpu --gpus-per-user 2 | sh").ok();
    cell.as_user("user2", "qsub -w e -b y -l gpu=1 true").exits(1);
    cell.qsub("-l gpu=1", "true").ok();

    // A hook that does nothing passes every check but the job's.
    cell.root("printf '#!/bin/sh\nexec /usr/lib/gridengine/sge_shepherd -bg # sge-shepherd\n' >etc/sge/shepherd").ok();
    cell.root_on_head("gpu-check setup sge --check --test-job=user1")
        .exits(2)
        .says("no hook had served it");
    undo(&cell, "sge");
    assert_same(&cell.root(settings).out, &before);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn grid_engine_nodes_that_are_admin_hosts_join_by_themselves_or_set_up_all_at_once() {
    let cell = Cluster::sge(three_cards(), 2, "none");
    on_both_at_once(
        &cell,
        "gpu-check setup sge --group gpu --gpus-per-user 2 >both.$HOSTNAME; sh both.$HOSTNAME",
    );
    on_both_at_once(&cell, "sh both.$HOSTNAME undo");
    cell.root("qconf -sconfl; qconf -mattr exechost complex_values gpu=2 node2")
        .ok()
        .says("no config");
    on_both_at_once(&cell, "gpu-check setup sge --node | sh")[1]
        .text()
        .find("keeps its count")
        .unwrap();
    cell.wait_for_sensor("node1");
    cell.qsub("-l gpu=2,h=node1", "env").ok().says("GPU_HOOKS_JOB");
    on_both_at_once(&cell, "gpu-check setup sge --node | sh -s undo");
    cell.root("qconf -se node2 | grep complex_values").says("gpu=2");
}

fn under_slurm(release: Release) {
    let mut cluster = Slurm { nodes: 2, ..Slurm::new(release) }.start(Node::named("m2070-3"));
    make_node2_unlike(&cluster);
    let one_line = "/^NodeName=node2/d; s/^NodeName=node1 .*Port=6821/NodeName=node[1-2] NodeAddr=127.0.0.1,127.0.0.1 Port=6821-6822/";
    cluster.root(&format!("sed -i '{one_line}' $SLURM_CONF")).ok();
    cluster.restart();
    let before = cluster.node.read("lab/slurm.conf");
    on_both_at_once(&cluster, "gpu-check setup slurm --node | sh");
    cluster
        .root_on_head("gpu-check setup slurm --cluster --snippet")
        .ok()
        .says("Gres=gpu:m2070:1,gpu:t4:1")
        .says("NodeName=node2 Name=gpu Type=t4 File=");
    assert_eq!(cluster.node.read("lab/slurm.conf"), before);

    let restart = |cluster: &mut Cluster| {
        cluster.root_on_head("gpu-check setup slurm --check").says("has not read them");
        cluster.restart();
    };
    let check = set_up_twice(&mut cluster, "slurm", restart).says("with 1 t4 on node2");
    assert_eq!(check.text().matches("just what it was granted").count(), 5);
    cluster.root_on_node2("gpu-check setup slurm --check").ok().says("a reboot loses quarantines");
    cluster
        .root("chmod 777 etc; gpu-check setup slurm --check; chmod 755 etc")
        .says("Others than root can write");
    cluster.root("scontrol update nodename=node2 state=drain reason='Prolog error'").ok();
    cluster.root_on_head("gpu-check setup slurm --check").exits(2).says("has failed on node2");
    let as_cpu_node =
        "mv etc/slurm etc/gone; gpu-check setup slurm --cluster --check; mv etc/gone etc/slurm";
    cluster.root_on_node2(as_cpu_node).says("is missing here");
    undo(&cluster, "slurm");
    assert_eq!(cluster.node.read("lab/slurm.conf"), before);
    assert!(!cluster.node.path("lab/gres.conf").exists());
    cluster.root("scontrol show nodes").lacks("gpu-hooks");
}

/// Also what a user then learns, which CI can't see for these two.
fn under_a_mom(mut cluster: Cluster, scheduler: &str, settings: &str, asks: fn(u32) -> String) {
    let before = cluster.root(settings).out;
    let take_effect: fn(&mut Cluster) =
        if scheduler == "torque" { |torque| torque.restart_torque_moms() } else { |_| () };
    let check = set_up_twice(&mut cluster, scheduler, take_effect);
    assert_eq!(check.text().matches(EXACT).count(), 4);
    let why =
        |gpus| cluster.user(&format!("gpu-check why {}", cluster.submit("job", &asks(gpus), "")));
    why(9).exits(2).says("No node has 9 GPUs; the most is 3");
    cluster.root(&quarantine(1)).ok();
    eventually("it is shown", || cluster.user("gpu-check nodes").text().contains(AWKWARD));
    why(3).exits(1).says("out of service").says(AWKWARD);
    cluster.user("gpu-check why 999").exits(3).says("has ended, or never was");
    cluster.root("qdel $(qselect -s Q); gpu-check resume 1; sleep 5").ok();
    for _ in 0..2 {
        cluster
            .root_on_head(&format!("gpu-check setup {scheduler} --cluster --group gpu | sh"))
            .ok();
    }
    undo(&cluster, scheduler);
    assert_same(&cluster.root(settings).out, &before);
}

mod torque {
    use super::*;

    #[test]
    #[ignore = "needs root and TORQUE_PREFIX"]
    fn under_torque_live() {
        let torque = Cluster::torque(Node::named("m2070-3"));
        make_node2_unlike(&torque);
        torque
        .root(
            "set -e; qmgr -c 'set server managers-=root@node2'; qterm; while pgrep -x pbs_server; do sleep 0.1; done
             sed -i 's/ gpus=[0-9]*//' /var/spool/torque/server_priv/nodes; pbs_server
             until [ $(pbsnodes -l free | wc -l) = 2 ]; do sleep 0.2; done",
        )
        .ok();
        let settings = "qmgr -c 'print server' | grep -v next_job; cd /var/spool/torque/mom_priv; cat config; ls *logue*";
        under_a_mom(torque, "torque", settings, |gpus| format!("-l nodes=1:gpus={gpus}"));
    }
}

mod pbs {
    use super::*;

    #[test]
    #[ignore = "needs root and PBS_PREFIX"]
    fn under_pbs_live() {
        let pbs = Cluster::pbs(Node::named("m2070-3"));
        make_node2_unlike(&pbs);
        pbs.root("qmgr -c 'set server managers-=root@node2,job_history_enable=false'").ok();
        // The node check comes every two seconds.
        pbs.root("qmgr -c \"create hook gpu_hooks event='execjob_begin,execjob_launch,execjob_end,exechost_periodic',freq=2\"").ok();
        let settings = "qmgr -c 'print server'; pbsnodes -av | grep -E 'gpu|queue'; cat /var/spool/pbs/sched_priv/sched_config";
        under_a_mom(pbs, "pbs", settings, |gpus| format!("-l select=1:ngpus={gpus}"));
    }
}
