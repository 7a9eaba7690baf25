//! The Torque that `TORQUE_PREFIX` names, on two hosts. Each test suits any build.

use gpu_hooks::model::reading::Mode;

use crate::harness::{Node, cluster::Cluster, eventually};

const ONE_GPU: &str = "-l nodes=node1:ppn=1:gpus=1";

fn is_built_with(torque: &Cluster, words: &str) -> bool {
    torque.root("pbs_mom --about").text().contains(words)
}

pub fn wire(torque: &Cluster) {
    if is_built_with(torque, "torque 6.1.0") {
        let configure = "printf \"\n[torque]\ngpu_numbers = 'index'\n\" >>etc/config.toml";
        torque.root(configure).ok();
        torque.root_on_node2(configure).ok();
    }
    let set_up = "gpu-check setup torque >setup.sh && sh setup.sh";
    torque.root(set_up).ok().says("Restart pbs_mom");
    torque.root_on_node2(set_up).ok();
    torque.root("gpu-check setup torque --check").says("has changed since pbs_mom started");
    torque.restart_torque_moms();
    torque.root("gpu-check setup torque --check").ok();
}

fn wired(node: Node) -> Cluster {
    let torque = Cluster::torque(node);
    wire(&torque);
    torque
}

/// Whether the server has heard that node1 has a card, or more, out of service.
fn is_counted_out(torque: &Cluster) -> bool {
    let node = torque.root("pbsnodes node1").text();
    node.contains("state = down") || node.contains("gpu_state=Unavailable")
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn every_task_on_both_hosts_uses_its_own_cards_and_opens_no_other() {
    let torque = wired(Node::shuffled());
    let probe = torque.probe();
    let (_, holder) = torque.submit_and_stay("holder", "-l nodes=node2:ppn=1:gpus=1", &probe);
    let tasks = format!("{probe}; pbsdsh sh -c '{probe} >>~/job.out'");
    let cards = torque.fenced_cards(&torque.run_job("-l nodes=2:ppn=1:gpus=2", &tasks));
    assert_eq!(cards.iter().map(Vec::len).collect::<Vec<_>>(), [2, 2, 2]);
    assert!(!cards[2].contains(&torque.fenced_cards(&holder)[0][0]));
    let without = torque.run_job("-l nodes=node1:ppn=1+node2:ppn=1", &tasks);
    assert_eq!(torque.fenced_cards(&without), [[0; 0]; 3]);
    torque.end_job("holder");
    eventually("no gate is left", || torque.root("pgrep gpu-prolog").code == 1);
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn a_job_from_before_the_wiring_goes_on() {
    let torque = Cluster::torque(Node::shuffled());
    let probe = torque.probe();
    let later = format!(
        "(until [ -e go ]; do sleep 0.1; done; pbsdsh sh -c '{probe} >>~/after'; touch done) &"
    );
    let before = format!("pbsdsh sh -c '{probe} >>~/before'; {later}");
    torque.submit_and_stay("old", "-l nodes=2:ppn=1:gpus=1", &before);
    // After a restart Torque starts no more tasks of a running job. With `$usecp`, a HUP is harmless.
    let set_up = "gpu-check setup torque | sh && kill -HUP $(head -n 1 /var/spool/torque/mom_priv/mom.lock) && sleep 1";
    torque.root(set_up).ok();
    torque.root_on_node2(set_up).ok();
    let after = torque.user("touch go; until [ -e done ]; do sleep 0.1; done; cat after").ok();
    assert_eq!(torque.seen(&after), torque.seen(&torque.user("cat before")));
    assert_eq!(torque.seen(&after).len(), 2);
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn a_sick_card_keeps_jobs_waiting_and_none_is_deleted() {
    let torque = wired(Node::shuffled());
    torque.root("pbsnodes -o node2; gpu-check quarantine 2 --reason fan").ok();
    eventually("the server knows", || is_counted_out(&torque));
    let probe = torque.probe();
    let all = torque.submit("all", "-l nodes=1:ppn=1:gpus=4", &probe);
    if is_built_with(&torque, "--enable-nvidia-gpus") && is_built_with(&torque, "torque 6.1.0") {
        torque.run_job("-l nodes=1:ppn=1", "echo ran").says("ran");
        if !is_built_with(&torque, "--enable-cgroups") {
            let rest = torque.run_job("-l nodes=1:ppn=1:gpus=3", &probe);
            assert_eq!(torque.fenced_cards(&rest), [[0, 1, 3]]);
        }
    }
    torque.root("sleep 5");
    assert_eq!(
        [torque.attribute(&all, "job_state"), torque.attribute(&all, "start_count")],
        ["Q", ""]
    );
    torque.root("gpu-check resume 2").ok();
    torque.wait_for_end(&all);
    assert_eq!(torque.fenced_cards(&torque.user("cat all.out")), [[0, 1, 2, 3]]);
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn a_queue_on_two_cards_outlasts_a_stranger_and_a_quarantine() {
    let torque = wired(Node::named("k20c-2"));
    torque.root("pbsnodes -o node2").ok();
    // A directory can be made only once, so two jobs on one card would be caught in the act.
    let body = format!(
        "{} >>~/probes; mkdir $GPU_HOOKS_UUIDS || touch clash; gpu-check --json >~/$PBS_JOBID.json
         sleep 1; rmdir $GPU_HOOKS_UUIDS; echo $PBS_JOBID >>~/ran",
        torque.probe()
    );
    let raise_counters =
        || (0..2).for_each(|card| torque.node.set(card, |it| it.corrected_ecc = Some(4)));
    raise_counters();
    let request = "-l nodes=1:ppn=1:gpus=1:reseterr:exclusive_process";
    let submit =
        |count| (0..count).map(|_| torque.submit("job", request, &body)).collect::<Vec<_>>();
    let have_run = || torque.user("cat ran").out.lines().count();

    let mut ids = submit(4);
    eventually("the first have run", || have_run() == 4);
    assert!((0..2).all(|card| torque.node.reading(card).corrected_ecc == Some(0)));
    torque.start_stranger("stranger", 1);
    ids.extend(submit(5));
    eventually("the stranger is counted out", || is_counted_out(&torque));
    torque.root("sleep 4");
    torque.end_job("stranger");
    eventually("the next have run", || have_run() == 9);

    ids.extend(submit(6));
    torque.root("gpu-check quarantine 0 --reason fan").ok();
    eventually("the card is counted out", || is_counted_out(&torque));
    torque.root("sleep 4").ok();
    raise_counters();
    torque.root("gpu-check resume 0").ok();
    ids.extend(submit(4));
    for id in &ids {
        torque.wait_for_end(id);
        assert_eq!(torque.attribute(id, "exit_status"), "0", "{id}");
        let starts: u32 = torque.attribute(id, "start_count").parse().unwrap();
        assert!(starts <= 4, "{id} started {starts} times");
    }
    assert_eq!(torque.user("test ! -e clash && sort -u ran | wc -l && wc -l <ran").out, "19\n19\n");
    assert!(torque.fenced_cards(&torque.user("cat probes")).iter().all(|cards| cards.len() == 1));
    for card in 0..2 {
        let reading = torque.node.reading(card);
        assert_eq!((reading.corrected_ecc, reading.mode), (Some(0), Some(Mode::ExclusiveProcess)));
    }
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn a_count_that_torque_does_not_assign_is_refused_once_or_runs_beside_its_own_choice() {
    let torque = wired(Node::named("k20c-2"));
    torque.root("pbsnodes -o node2").ok();
    let probe = torque.probe();
    if is_built_with(&torque, "--enable-cgroups") {
        let id = torque.submit("job", "-l gpus=2", &probe);
        torque.wait_for_end(&id);
        assert_eq!(torque.attribute(&id, "start_count"), "1");
        torque.root("gpu-check history").says("refused").says("ask with -l nodes=1:gpus=N");
        return;
    }
    let (_, ours) = torque.submit_and_stay("ours", "-l gpus=1", &probe);
    let (id, torques) = torque.submit_and_stay("torques", ONE_GPU, &probe);
    assert_eq!([torque.fenced_cards(&ours), torque.fenced_cards(&torques)], [[[0]], [[1]]]);
    assert_eq!(torque.attribute(&id, "start_count"), "1");
}

#[test]
#[ignore = "needs root and TORQUE_PREFIX"]
fn a_job_that_a_restarted_daemon_drops_keeps_its_card_from_its_own_rerun() {
    let torque = wired(Node::named("k20c-2"));
    let body = "mkdir $GPU_HOOKS_UUIDS || touch clash; echo >>runs; until [ -e end ]; do sleep 0.1; done; rmdir $GPU_HOOKS_UUIDS";
    let id = torque.submit("job", &format!("{ONE_GPU}:exclusive_process"), body);
    let runs = || torque.user("cat runs").out.len();
    eventually("it runs", || runs() == 1);
    let restart = "kill -KILL $(head -n 1 /var/spool/torque/mom_priv/mom.lock); sleep 1
        for root in /sys/fs/cgroup/*; do echo $$ >$root/cgroup.procs; done; pbs_mom -q";
    torque.root(restart).ok();
    eventually("its epilogue has come", || {
        torque.root("gpu-check status").text().contains("run on without")
    });
    torque.user("sleep 6; test ! -e clash && touch end").ok();
    torque.wait_for_end(&id);
    assert_eq!((runs(), torque.attribute(&id, "exit_status")), (2, "0".to_owned()));
}
