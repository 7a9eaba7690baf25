//! Under a live Grid Engine, jobs go on or wait, whatever becomes of qmaster, the driver or our files.

use gpu_hooks::model::reading::Mode;

use crate::{
    harness::{Cgroups, Node, cluster::Cluster, eventually, faults::Effect},
    live::grid_engine::shepherd::{cell, cell_in, two_hosts},
};

fn offers(cell: &Cluster, value: &str) -> bool {
    cell.root("qhost -F -h node1").out.contains(&format!(":{value}"))
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_further_task_needs_neither_qmaster_nor_the_configuration() {
    let cell = two_hosts(Node::shuffled(), "");
    let tasks = cell.task_on_each_host(&cell.probe());
    let later = |name| {
        format!("(until [ -e go ]; do sleep 0.1; done; ({tasks}) >{name}.2; touch {name}.done) &")
    };
    let parallel = "-pe spread 2 -masterq all.q@node1";
    cell.start_job("gpus", &format!("{parallel} -l gpu=2"), &format!("{tasks}; {}", later("gpus")));
    cell.start_job("plain", parallel, &format!("{tasks}; {}", later("plain")));
    cell.start_job("fresh", parallel, &later("fresh"));
    // qstat fails as it does while qmaster is away.
    let spoil = "printf '[sge]\\nqstat = \"/bin/false\"\\n' >etc/config.toml";
    cell.root_on_node2(spoil).ok();
    cell.root("echo 'fense = true' >etc/config.toml; kill -KILL $(pgrep sge_qmaster)").ok();
    let after =
        |name| {
            cell.fenced_cards(&cell.user(&format!(
                "touch go; until [ -e {name}.done ]; do sleep 0.1; done; cat {name}.2"
            )))
        };
    assert_eq!(after("gpus"), [[0, 1], [0, 1]]);
    assert_eq!([after("plain"), after("fresh")], [[[0; 0]; 2]; 2]);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn qrsh_runs_its_command_although_the_driver_is_slow() {
    let cell = cell(Node::shuffled(), "");
    cell.node.fault("nvmlInit", None, Effect::DelayMilliseconds(7000));
    let body = format!(
        "{}; until grep -q exclusive {}/lib/node.json; do sleep 0.1; done",
        cell.probe(),
        cell.node.dir()
    );
    let run =
        cell.user(&format!("qrsh -l gpu=2,gpu_mode_exclusive {}", cell.job("job.sh", &body))).ok();
    assert_eq!(cell.fenced_cards(&run), [[0, 1]]);
    cell.node.faults(&Default::default());
    cell.wait_until_all_free();
    assert_eq!(cell.node.reading(0).mode, Some(Mode::Shared));

    cell.node.configure("enforce = false");
    cell.node.fault("nvmlInit", None, Effect::DelayMilliseconds(7000));
    cell.user("qrsh -l gpu=2 echo ran").ok().says("ran");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_submitters_line_in_the_config_does_not_select_the_unchecked_start() {
    let cell = cell(Node::named("k20c-2"), "");
    // This is longer than a `qrsh` waits, which then starts before its mode is set.
    cell.node.fault("nvmlInit", None, Effect::DelayMilliseconds(2000));
    cell.root("sed -i '1a sed -i 1iscript_file=QRSH config' etc/sge/shepherd").ok();
    let has_mode = format!("grep -q exclusive {}/lib/node.json", cell.node.dir());
    cell.qsub("-l gpu=1,gpu_mode_exclusive", &has_mode).ok();
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_job_keeps_its_card_when_the_state_goes_missing() {
    for (cgroups, lost) in
        [(Cgroups::Native, "state.json fences"), (Cgroups::Native, "*"), (Cgroups::None, "*")]
    {
        let cell = cell_in(cgroups, Node::named("k20c-2"), "");
        // With no variable of ours left in any of its processes.
        let job = cell.job(
            "first",
            "touch started; exec env -i sh -c 'until [ -e end ]; do sleep 0.1; done'",
        );
        cell.user(&format!("qsub -l gpu=1 {job}; until [ -e started ]; do sleep 0.1; done")).ok();
        cell.root(&format!("cd state; rm -r {lost}")).ok();
        assert_eq!(cell.node.cards(&cell.qsub("-l gpu=1", "env")), [1], "{lost}");
        cell.user("touch end").ok();
        cell.wait_until_all_free();
    }
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_failed_driver_or_a_typo_keeps_off_only_gpu_jobs_and_only_while_it_lasts() {
    let node = Node::named("k20c-2");
    let config = "resources.pair = { gpus = 2 }";
    node.configure(config);
    let cell = cell(node, "");
    let break_driver = || cell.node.fault("nvmlInit", None, Effect::Error(9));
    let make_typo = || cell.node.configure("fense = true");
    for spoil in [&break_driver as &dyn Fn(), &make_typo] {
        // The sensor is too late for this job.
        cell.root("pkill -STOP -f 'sensor$'; rm -f state/history.jsonl").ok();
        spoil();
        cell.user(&format!(
            "rm -f ran; qsub -l pair {}",
            cell.job("waits.sh", "env >new; mv new ran")
        ))
        .ok();
        eventually("it is turned away", || cell.node.read("state/history.jsonl").contains("fault"));
        cell.root("pkill -CONT -f 'sensor$'").ok();
        eventually("it is counted out", || offers(&cell, "pair=0"));
        cell.qsub("", "true").ok();
        cell.node.faults(&Default::default());
        cell.node.configure(config);
        assert_eq!(cell.user("until [ -e ran ]; do sleep 0.1; done; cat ran").devices(), "0,1");
        cell.assert_no_queue_in_error();
        cell.wait_until_all_free();
    }
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn an_orphans_cards_are_counted_out() {
    let cell = cell(Node::named("m2070-3"), "");
    cell.start_job("orphan", "-l gpu=2", "");
    cell.root("pkill -KILL sge_shepherd; while qstat -j 1 | grep -q '^usage'; do sleep 0.2; done; qdel -f 1");
    eventually("one is offered", || cell.root("qhost -F gpu").out.contains("hl:gpu=1"));
    cell.end_job("orphan");
    eventually("all are offered", || offers(&cell, "gpu=3"));
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_node_that_gives_out_only_pairs_is_sent_no_job_for_one() {
    let cell = two_hosts(Node::named("k20c-2"), "");
    cell.node.configure("min_gpus = 2");
    eventually("it offers none by number", || offers(&cell, "gpu=0"));
    cell.user(&format!("qsub -sync y -t 1-6 -l gpu=1 {}", cell.job("task.sh", "hostname >>hosts")))
        .ok();
    assert_eq!(cell.user("sort hosts | uniq -c | xargs").out, "6 node2\n");
    assert_eq!(cell.qsub("-l gpu=2,h=node1", "env").devices(), "0,1");
    cell.root("gpu-check history").lacks("busy").lacks("refused");
}
