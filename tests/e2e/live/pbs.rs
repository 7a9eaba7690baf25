//! The OpenPBS that `PBS_PREFIX` names, on two hosts.

use crate::harness::{Node, cluster::Cluster, eventually, faults::Effect};

const HUP_MOM: &str = "kill -HUP $(head -n 1 /var/spool/pbs/mom_priv/mom.lock)";

/// As the manual says, but that the node check comes every two seconds.
pub fn wire(pbs: &Cluster) {
    let set_up = "gpu-check setup pbs | sed s/freq=30/freq=2/ >setup.sh && sh setup.sh";
    pbs.root(&format!("{set_up} && pkill -HUP pbs_sched")).ok();
    let has_hook = "until [ -e /var/spool/pbs/mom_priv/hooks/gpu_hooks.PY ]; do sleep 0.1; done";
    pbs.root_on_node2(&format!("gpu-check setup pbs | sh && {has_hook}")).ok();
    pbs.root(&format!("{has_hook}; sleep 1")).ok();
}

fn wired() -> Cluster {
    let pbs = Cluster::pbs(Node::shuffled());
    wire(&pbs);
    pbs.root("gpu-check setup pbs --check").ok();
    pbs
}

/// The sum over node1's vnodes.
fn offered(pbs: &Cluster) -> usize {
    let nodes = pbs.root("pbsnodes -av -F json").json()["nodes"].take();
    let here = nodes.as_object().unwrap().values().filter(|vnode| vnode["Mom"] == "node1");
    let counts = here.flat_map(|vnode| {
        ["ngpus", "gpus"].map(|name| vnode["resources_available"][name].as_u64())
    });
    counts.flatten().sum::<u64>() as usize
}

#[track_caller]
fn wait_until_it_offers(pbs: &Cluster, count: usize) {
    eventually(&format!("node1 offers {count}"), || offered(pbs) == count);
}

#[track_caller]
fn assert_waits_unheld(pbs: &Cluster, id: &str) {
    pbs.root("sleep 5");
    assert!(["Q", "W"].contains(&&*pbs.attribute(id, "job_state")));
    assert_eq!(pbs.attribute(id, "Hold_Types"), "n");
    assert!(pbs.attribute(id, "run_count").parse().unwrap_or(0) <= 1);
}

fn assert_tasks_are_fenced(pbs: &Cluster) {
    let probe = pbs.probe();
    let (_, holder) =
        pbs.submit_and_stay("holder", "-l select=1:ncpus=0:ngpus=1:host=node2", &probe);
    let tasks = format!("{probe}; pbsdsh -- sh -c '{probe} >>~/job.out'");
    let select = "-l select=1:ncpus=1:ngpus=1:host=node1+1:ncpus=1:ngpus=2:host=node2";
    let cards = pbs.fenced_cards(&pbs.run_job(select, &tasks));
    assert_eq!(cards.iter().map(Vec::len).collect::<Vec<_>>(), [1, 1, 2]);
    assert!(cards[0] == cards[1] && !cards[2].contains(&pbs.fenced_cards(&holder)[0][0]));
    pbs.end_job("holder");
    assert_eq!(pbs.fenced_cards(&pbs.run_job("-l select=1:ncpus=1", &probe)), [[0; 0]]);
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn batch_and_interactive_jobs_are_fenced_on_both_hosts() {
    let pbs = wired();
    assert_tasks_are_fenced(&pbs);
    let leftover = format!("setsid sleep 608 <&- >&- 2>&- & {}", pbs.node.occupy_from_shell());
    let job = pbs.job("login.sh", &format!("{} >seen; {leftover}; touch done", pbs.probe()));
    let session = "until [ -e done ]; do sleep 0.1; done | script -qec 'qsub -I -l select=1:ngpus=2:host=node1' /dev/null";
    let run = pbs.user(&format!("echo 'exec {job}' >.bash_profile; {session} >&2; cat seen"));
    assert_eq!(pbs.fenced_cards(&run)[0].len(), 2);
    pbs.wait_until_all_free();
    pbs.root("pgrep -f 'sleep 60[8]'").exits(1);
}

fn with_pbs_cgroups(devices: bool) -> Cluster {
    let pbs = Cluster::pbs(Node::shuffled());
    let edit = format!(
        "import json, sys; c = json.load(sys.stdin); c['nvidia-smi'] = '{}/path/nvidia-smi'
for name, on in [('memory', False), ('cpuset', False), ('devices', {})]: c['cgroup'][name]['enabled'] = on
json.dump(c, sys.stdout)",
        pbs.node.dir(),
        if devices { "True" } else { "False" }
    );
    pbs.node.write("edit.py", &edit);
    pbs.root(
        "qmgr -c 'export hook pbs_cgroups application/x-config default' | python3 edit.py >cgroups.json &&
         qmgr -c 'import hook pbs_cgroups application/x-config default cgroups.json' &&
         qmgr -c 'set hook pbs_cgroups enabled=true'",
    )
    .ok();
    let take_up = format!(
        "while grep -q enabled=false /var/spool/pbs/mom_priv/hooks/pbs_cgroups.HK; do sleep 0.1; done; sleep 1; {HUP_MOM}; sleep 2"
    );
    pbs.root(&take_up).ok();
    pbs.root_on_node2(&take_up).ok();
    wire(&pbs);
    pbs
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn beside_pbs_cgroups_with_its_own_list_of_devices_we_fence() {
    let pbs = with_pbs_cgroups(true);
    assert_tasks_are_fenced(&pbs);
    pbs.root("gpu-check quarantine 1 --reason fan").ok();
    wait_until_it_offers(&pbs, 0);
    pbs.run_job("-l select=1:ncpus=1:host=node1", "echo ran").says("ran");
    pbs.root("gpu-check resume 1").ok();
    wait_until_it_offers(&pbs, 4);
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn beside_pbs_cgroups_without_devices_gpu_jobs_run() {
    let pbs = with_pbs_cgroups(false);
    assert_tasks_are_fenced(&pbs);
    assert_eq!(pbs.fenced_cards(&pbs.run_job("-l ngpus=2", &pbs.probe()))[0].len(), 2);
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn a_fault_keeps_off_only_gpu_jobs_and_an_admins_count_is_kept() {
    let pbs = wired();
    pbs.node.fault("nvmlInit", None, Effect::Error(9));
    let id = pbs.submit("waits", "-l select=1:ngpus=1:host=node1", "true");
    wait_until_it_offers(&pbs, 0);
    pbs.run_job("-l select=1:ncpus=1:host=node1", "echo ran").says("ran");
    assert_waits_unheld(&pbs, &id);
    pbs.node.faults(&Default::default());
    pbs.wait_for_end(&id);

    pbs.root("gpu-check quarantine 1 --reason fan").ok();
    wait_until_it_offers(&pbs, 3);
    pbs.root("qmgr -c 'set node node1 resources_available.ngpus=2'; gpu-check resume 1; sleep 6")
        .ok();
    assert_eq!(offered(&pbs), 2);
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn a_suspended_job_keeps_its_cards_and_gets_nobody_held() {
    let pbs = wired();
    let all = "-l select=1:ngpus=4:host=node1";
    for is_released in [false, true] {
        if is_released {
            pbs.root("qmgr -c 'unset server restrict_res_to_release_on_suspend'").ok();
        }
        let (first, _) = pbs.submit_and_stay("first", all, "");
        pbs.root(&format!("qsig -s suspend {first}")).ok();
        let next = pbs.submit("next", all, "true");
        pbs.root("sleep 12");
        assert_eq!(pbs.attribute(&next, "Hold_Types"), "n");
        assert!(pbs.attribute(&next, "run_count").parse().unwrap_or(0) <= 1);
        pbs.root(&format!("qsig -s resume {first}")).ok();
        pbs.end_job("first");
        pbs.wait_for_end(&next);
        assert_eq!(pbs.attribute(&next, "Exit_status"), "0");
    }
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn a_job_that_a_later_hook_deletes_leaves_its_cards_to_the_next() {
    let pbs = wired();
    let hook = "import pbs\ne = pbs.event()\nif e.job.id.startswith('0.'):\n    e.job.delete()\n    e.reject('no')\n";
    pbs.node.write("later.py", hook);
    pbs.root(
        "qmgr -c 'create hook later event=execjob_begin,order=300' && qmgr -c 'import hook later application/x-python default later.py' &&
         until [ -e /var/spool/pbs/mom_priv/hooks/later.PY ]; do sleep 0.1; done; sleep 1",
    )
    .ok();
    let all = "-l select=1:ngpus=4:host=node1";
    pbs.submit("doomed", all, "true");
    assert_eq!(pbs.fenced_cards(&pbs.run_job(all, &pbs.probe())), [[0, 1, 2, 3]]);
    pbs.root("gpu-check history --job 0.node1").says("grant").says("found with no epilog");
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn a_node_with_another_name_or_with_vnodes_has_sick_cards_counted_out() {
    let pbs = Cluster::pbs(Node::shuffled());
    let vnodes = "$configversion 2\ngpu02: resources_available.ncpus = 0\n".to_owned()
        + &["gpu02[0]", "gpu02[1]"]
            .map(|name| {
                format!(
                    "{name}: resources_available.ncpus = 4\n{name}: resources_available.ngpus = 2\n"
                )
            })
            .concat();
    pbs.node.write("vnodes", &vnodes);
    pbs.root(&format!(
        "set -e; qmgr -c 'create resource ngpus type=long,flag=nh'; qmgr -c 'delete node node1'
         qmgr -c 'create node gpu02 Mom=node1'; pbs_mom -s insert numa vnodes; {HUP_MOM}"
    ))
    .ok();
    wait_until_it_offers(&pbs, 4);
    wire(&pbs);
    pbs.root("pbsnodes -o node2; gpu-check setup pbs --check").ok();
    let probe = pbs.probe();
    for select in ["1:ncpus=1:ngpus=4", "4:ncpus=1:ngpus=1", "1:ncpus=1:ngpus=3+1:ncpus=1:ngpus=1"]
    {
        assert_eq!(
            pbs.fenced_cards(&pbs.run_job(&format!("-l select={select}"), &probe)),
            [[0, 1, 2, 3]]
        );
    }
    pbs.root("gpu-check quarantine 1 --reason fan").ok();
    let all = pbs.submit("all", "-l select=1:ngpus=4", &probe);
    wait_until_it_offers(&pbs, 3);
    assert_waits_unheld(&pbs, &all);
    pbs.root("gpu-check resume 1").ok();
    pbs.wait_for_end(&all);
    assert_eq!(pbs.fenced_cards(&pbs.user("cat all.out")), [[0, 1, 2, 3]]);
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn a_node_that_gives_out_only_pairs_gets_no_job_for_one() {
    let pbs = wired();
    pbs.node.configure("min_gpus = 2");
    wait_until_it_offers(&pbs, 0);
    let probe = pbs.probe();
    assert_eq!(pbs.seen(&pbs.run_job("-l select=1:ngpus=1", &probe))[0].host, "node2");
    assert_eq!(
        pbs.fenced_cards(&pbs.run_job("-l select=1:ngpus=2:host=node1", &probe))[0].len(),
        2
    );
    pbs.root("gpu-check history").lacks("busy").lacks("refused");
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn a_job_gets_its_gpus_while_the_scheduler_does_not_count_them() {
    let pbs = Cluster::pbs(Node::shuffled());
    pbs.root("gpu-check setup pbs | sh; until [ -e /var/spool/pbs/mom_priv/hooks/gpu_hooks.PY ]; do sleep 0.1; done; sleep 1").ok();
    let run = pbs.run_job("-l select=2:ngpus=1:host=node1+1:ngpus=1:host=node1", &pbs.probe());
    assert_eq!(pbs.fenced_cards(&run), [[0, 1, 2]]);
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn a_job_in_a_reservation_waits_unheld_for_its_second_host() {
    let pbs = wired();
    let select = "-l select=1:ngpus=4:host=node1+1:ngpus=4:host=node2";
    let reserve =
        format!("pbs_rsub -R $(date -d '+6 seconds' +%Y%m%d%H%M.%S) -D 900 {select} && sleep 8");
    let queue = pbs.user(&reserve).ok().out.split('.').next().unwrap().to_owned();
    pbs.root_on_node2("gpu-check quarantine 3 --reason fan").ok();
    let id = pbs.submit("job", &format!("-q {queue} {select}"), "true");
    eventually("node2 rejects it", || pbs.root_on_node2("gpu-check history").text().contains(&id));
    pbs.root("sleep 15; pbsnodes node2").lacks("offline");
    assert_eq!(pbs.attribute(&id, "Hold_Types"), "n");
    assert!(pbs.attribute(&id, "run_count").parse::<u32>().unwrap() <= 7);
    pbs.root_on_node2("gpu-check resume 3").ok();
    pbs.wait_for_end(&id);
    assert_eq!(pbs.attribute(&id, "Exit_status"), "0");
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn a_node_that_is_not_the_servers_host_is_wired_and_its_rules_are_written() {
    let pbs = Cluster::pbs(Node::shuffled());
    let set_up = "gpu-check setup pbs --gpus-per-user 2 >wire.sh && sh wire.sh";
    pbs.root_on_node2(set_up).ok().says("setup pbs --cluster");
    pbs.root("gpu-check setup pbs --cluster | sh && qstat -Bf").ok().says("max_run_res.ngpus");
    eventually("it is wired", || pbs.root_on_node2("gpu-check setup pbs --check").code == 0);
    pbs.root("gpu-check setup pbs >own.sh && sh own.sh").ok();
    pbs.root_on_node2("sh wire.sh undo").ok();
    pbs.root("sh own.sh undo && qstat -Bf").ok().lacks("restrict_res");
}

#[test]
#[ignore = "needs root and PBS_PREFIX"]
fn undoing_puts_back_a_count_that_is_lowered() {
    let pbs = Cluster::pbs(Node::shuffled());
    pbs.root("qmgr -c 'create resource ngpus type=long,flag=nh'; qmgr -c 'set node node1 resources_available.ngpus=4'").ok();
    pbs.root("set -e; gpu-check setup pbs --node | sh; gpu-check setup pbs --cluster | sed s/freq=30/freq=2/ | sh").ok();
    pbs.root("for gpu in 0 1 2 3 4; do gpu-check quarantine $gpu --reason fan; done");
    eventually("the count is lowered", || offered(&pbs) < 4);
    pbs.root("gpu-check setup pbs --cluster | sh -s undo").ok();
    assert_eq!(offered(&pbs), 4);
}
