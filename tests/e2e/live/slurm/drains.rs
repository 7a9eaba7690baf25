//! A GPU that won't do costs the node, and never a job.

use gpu_hooks::model::reading::Fabric;

use super::{assert_requeued, four_cards, run_requeued, usual};
use crate::{
    harness::{cluster::Cluster, eventually, faults::Effect, slurm::Release},
    on_each_slurm,
};

on_each_slurm!(
    the_epilog_drains_before_the_next_job_is_sent,
    the_prolog_drains_and_requeues_with_no_task_prolog,
    only_the_task_that_meets_the_card_is_requeued,
    only_our_own_drains_end_and_only_once_they_are_cured,
    a_resumed_node_stays_in_until_there_is_news,
    a_gpu_held_by_hand_keeps_jobs_waiting,
    a_card_that_slurm_does_not_hand_out_drains_nothing,
    a_drain_that_others_have_come_to_rely_on_stays,
);

/// Slurm's first GPU, nvidia0, is the third card.
const FIRST: usize = 2;

fn set_sick(cluster: &Cluster, card: usize, is_sick: bool) {
    cluster.node.set(card, |it| it.remap_pending = Some(is_sick));
    if !is_sick {
        cluster.root(&format!("gpu-check resume {card}")).ok();
    }
}

#[track_caller]
fn assert_drained_for(cluster: &Cluster, words: &str) {
    let reason = cluster.drain_reason().expect("the node is not drained");
    assert!(reason.starts_with("gpu-hooks: ") && reason.contains(words), "{reason}");
}

fn the_epilog_drains_before_the_next_job_is_sent(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster.sbatch("first", "--gres=gpu:4", "");
    cluster.user("sbatch --gres=gpu:4 --wrap 'touch ran'").ok();
    cluster.node.xid(FIRST, 48);
    cluster.user("scancel --name first; while squeue --noheader --name first | grep .; do sleep 0.1; done").ok();
    assert_drained_for(&cluster, "GPU 2 at 0000:2f:00.0: quarantined, Xid 48");
    cluster.root("scontrol show job 2").says("JobState=PENDING").says("Restarts=0").lacks("held");

    cluster.root("gpu-check resume 2").ok();
    cluster.health_check();
    cluster.wait_until_no_job();
    cluster.user("test -e ran").ok();
}

fn the_prolog_drains_and_requeues_with_no_task_prolog(release: Release) {
    for flags in ["", "PrologFlags=Alloc"] {
        let mut cluster = usual(release).with_lines(flags).wired(four_cards());
        cluster.root("sed -i /^TaskProlog/d $SLURM_CONF").ok();
        cluster.restart();
        set_sick(&cluster, FIRST, true);
        cluster.user("sbatch --gres=gpu:1 --wrap 'echo ran >>runs'").ok();
        assert_requeued(&cluster, "1");
        assert_drained_for(&cluster, "GPU 2: quarantined, a memory row waits");
        cluster.user("test ! -e runs").ok();

        set_sick(&cluster, FIRST, false);
        cluster.health_check();
        run_requeued(&cluster, "1");
        assert_eq!(cluster.user("cat runs").out, "ran\n");

        // It can't wait, but it is told why, and does not compute on that card.
        set_sick(&cluster, FIRST, true);
        cluster.user("srun --gres=gpu:1 touch ran; test ! -e ran").ok().says("a memory row waits");
        assert_drained_for(&cluster, "GPU 2");
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_diskless_node_stays_out_for_a_card_that_it_has_forgotten() {
    let cluster = usual(Release::Installed).wired(four_cards());
    cluster.root("gpu-check quarantine 1 --reason 'away for repair'").ok();
    cluster.health_check();
    cluster.root("rm -r state/*").ok();
    for fabric in [Fabric::Ready, Fabric::Starting, Fabric::Ready] {
        cluster.node.set(0, |it| it.fabric = Some(fabric));
        cluster.health_check();
        assert_drained_for(&cluster, "away for repair");
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn cuda_that_does_not_start_drains_the_node_and_a_killed_job_is_followed_by_the_proof() {
    let cluster = usual(Release::Installed).wired(four_cards());
    cluster.node.fault("cuInit", None, Effect::Error(802));
    cluster.health_check();
    assert_drained_for(&cluster, "fabric manager");
    cluster.node.mend_driver();
    cluster.root("gpu-check init").ok();
    cluster.health_check();
    assert_eq!(cluster.drain_reason(), None);

    cluster.node.fault("flipBit", Some(FIRST), Effect::Error(1));
    cluster.user("sbatch --wait --gres=gpu:1 --wrap true").ok();
    cluster.wait_until_no_job();
    assert_eq!(cluster.drain_reason(), None);
    cluster.user("sbatch --wait --gres=gpu:1 --wrap 'kill -9 $$'");
    cluster.wait_until_no_job();
    assert_drained_for(&cluster, "results wrong");
}

/// An array's last task has the id of the whole array.
fn only_the_task_that_meets_the_card_is_requeued(release: Release) {
    let cluster = usual(release).wired(four_cards());
    let script = "touch started; exec sleep 600";
    cluster.user(&format!("sbatch --array=1-2%1 --gres=gpu:1 --wrap '{script}'")).ok();
    eventually("the first task runs", || cluster.user("test -e started").code == 0);
    set_sick(&cluster, FIRST + 1, true);
    cluster.root("scontrol update job=1 arraytaskthrottle=2").ok();
    assert_requeued(&cluster, "1_2");
    cluster.root("scontrol show job 1_1").says("JobState=RUNNING").says("Restarts=0");
}

fn only_our_own_drains_end_and_only_once_they_are_cured(release: Release) {
    let cluster = usual(release).wired(four_cards());
    // Some versions keep the first reason after the undrain.
    for card in [0, 1] {
        set_sick(&cluster, card, true);
        cluster.health_check();
        assert_drained_for(&cluster, &format!("GPU {card}"));
        set_sick(&cluster, card, false);
        cluster.health_check();
        assert_eq!(cluster.drain_reason(), None);
    }

    cluster.node.set(0, |it| it.slowdown = Some(0x40));
    cluster.health_check();
    cluster.node.set(0, |it| it.slowdown = Some(0));
    cluster.root("mv lib/libnvidia-ml.so.1 away").ok();
    cluster.health_check();
    assert_drained_for(&cluster, "too hot");
    cluster.root("mv away lib/libnvidia-ml.so.1; mv state/drains.json forgotten").ok();
    cluster.health_check();
    assert_drained_for(&cluster, "too hot");

    cluster.root("mv forgotten state/drains.json; scontrol update nodename=node1 state=drain reason=upgrade").ok();
    set_sick(&cluster, 3, true);
    cluster.health_check();
    assert_eq!(cluster.drain_reason().unwrap(), "upgrade");
    cluster.root("scontrol update nodename=node1 state=resume").ok();
    cluster.health_check();
    assert_drained_for(&cluster, "GPU 3");
}

fn a_resumed_node_stays_in_until_there_is_news(release: Release) {
    let cluster = usual(release).wired(four_cards());
    set_sick(&cluster, 0, true);
    cluster.health_check();
    cluster.root("scontrol update nodename=node1 state=resume").ok();
    cluster.health_check();
    cluster.user("srun --gres=gpu:2 true").ok();
    cluster.wait_until_no_job();
    assert_eq!(cluster.drain_reason(), None);

    set_sick(&cluster, 1, true);
    cluster.health_check();
    assert_drained_for(&cluster, "GPU 1");
    set_sick(&cluster, 1, false);
    cluster.health_check();
    assert_eq!(cluster.drain_reason(), None);

    cluster.user("sbatch --gres=gpu:3 --wrap true").ok();
    assert_requeued(&cluster, "2");
    cluster.health_check();
    assert_drained_for(&cluster, "GPU 0");
}

fn a_gpu_held_by_hand_keeps_jobs_waiting(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster.root("gpu-prolog --job admin --gpus 4").ok();
    cluster.user("sbatch --gres=gpu:1 --wrap 'touch ran'").ok();
    assert_requeued(&cluster, "1");
    assert_drained_for(&cluster, "held by job admin");
    cluster.root("gpu-epilog --job admin").ok();
    cluster.health_check();
    run_requeued(&cluster, "1");
    cluster.user("test -e ran").ok();
}

fn a_card_that_slurm_does_not_hand_out_drains_nothing(release: Release) {
    let site = usual(release).with_gres("gpu:3", "Name=gpu File=/dev/nvidia[1-3]");
    let cluster = site.wired(four_cards());
    cluster.node.xid(FIRST, 48);
    cluster.user("srun --gres=gpu:3 true").ok();
    cluster.health_check();
    assert_eq!(
        (cluster.drain_reason(), cluster.states().as_str()),
        (None, "free free quarantined free")
    );
}

fn a_drain_that_others_have_come_to_rely_on_stays(release: Release) {
    let node = four_cards();
    let epilog = node.script("site-epilog", &format!("test ! -e {}/broken", node.dir()));
    let lines = format!("Epilog={epilog}\nRebootProgram=/bin/true");
    let cluster = usual(release).with_lines(&lines).wired(node);
    let drain_then = |script: &str| {
        set_sick(&cluster, 0, true);
        cluster.health_check();
        assert_drained_for(&cluster, "GPU 0");
        cluster.root(script).ok();
        set_sick(&cluster, 0, false);
        cluster.health_check();
        cluster.root("scontrol show node node1").says("DRAIN");
    };
    drain_then(
        "scontrol update nodename=node1 reason=\"$(sinfo --noheader --format %E); keep out\"",
    );
    cluster.root("scontrol update nodename=node1 state=resume").ok();

    cluster.sbatch("first", "--gres=gpu:1", "");
    drain_then(
        "touch broken; scancel 1; while squeue --noheader | grep .; do sleep 0.1; done; rm broken",
    );
    cluster.root("scontrol update nodename=node1 state=resume").ok();
    cluster.health_check();

    cluster.sbatch("second", "--gres=gpu:1", "");
    drain_then("scontrol reboot ASAP node1");
}
