//! A seeded mix of jobs through the real schedulers.

use std::time::Instant;

use gpu_hooks::model::reading::Mode;

use crate::{
    harness::{
        Node,
        cluster::Cluster,
        eventually, get_numeric_setting,
        slurm::{Release, Slurm},
    },
    live::grid_engine::shepherd,
    on_each_slurm,
};

/// Each job checks that it has as many GPUs as it asked for, and that nobody else has them. Some
/// fail, kill themselves or leave a process behind. `submit` gives a job's command line, and
/// `meddle` is called all along.
fn run(
    cluster: &Cluster,
    queue: &str,
    leftover: &str,
    submit: impl Fn(usize, bool) -> String,
    meddle: &mut dyn FnMut(),
) {
    let job = cluster.job(
        "mixed.sh",
        &format!(
            "gpus=$(echo $GPU_HOOKS_UUIDS | tr , ' '); [ $(echo $gpus | wc -w) = $1 ] || echo $GPU_HOOKS_JOB has $gpus >>wrong
             for gpu in $gpus; do mkdir $gpu || echo $GPU_HOOKS_JOB shares $gpu >>wrong; done
             gpu-check --cuda | grep problem: | grep -v 'is quarantined' >>wrong
             for gpu in $gpus; do rmdir $gpu; done; echo >>done
             case $2 in 0) exit 3 ;; 1) kill -9 $$ ;; 2) {leftover} ;; esac"
        ),
    );
    let (mut random, count) = (
        fastrand::Rng::with_seed(get_numeric_setting("TORTURE_SEED", 1)),
        get_numeric_setting("TORTURE_JOBS", 24) as usize,
    );
    cluster.user("touch done wrong; setsid sleep 60000 &").ok();
    for start in (0..count).step_by(50) {
        meddle();
        let line = |_| {
            let gpus = random.choice([0, 1, 1, 1, 2, 2, 4]).unwrap();
            format!("{} {job} {gpus} {}", submit(gpus, random.bool()), random.u8(..6))
        };
        cluster
            .user(&(start..count.min(start + 50)).map(line).collect::<Vec<_>>().join(" && "))
            .ok();
        let mut left = usize::MAX;
        while left > 0 {
            let before = left;
            eventually("a job ends", || {
                meddle();
                left = cluster.root(queue).out.lines().count();
                left < before
            });
        }
    }
    eventually("no GPU is held", || !cluster.states().contains("held"));
    assert_eq!(cluster.user("cat wrong; wc -l <done").out, format!("{count}\n"));
    assert!(cluster.node.file().readings.values().all(|it| it.mode == Some(Mode::Shared)));
    cluster.user("pgrep -f 'sleep 6000[0]'").ok();
    cluster.root("gpu-check history -n 0").lacks(" refused ");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn mixed_jobs_through_grid_engine() {
    let cell = shepherd::cell(Node::named("pcie-8"), "");
    let leftover = format!("bash -c 'set -m; sleep 604 & {}'", cell.node.occupy_from_shell());
    run(
        &cell,
        "qstat -u '*'",
        &leftover,
        |gpus, exclusive| {
            format!("qsub -o /dev/null -j y -l gpu={gpus},gpu_mode_exclusive={exclusive}")
                .replace(",gpu_mode_exclusive=false", "")
        },
        &mut || (),
    );
    cell.wait_until_all_free();
    cell.root("gpu-check history -n 0").lacks(" fault ").lacks(" quarantine ");
    cell.assert_no_queue_in_error();
}

on_each_slurm!(mixed_jobs_meet_sick_cards);

/// Cards fall sick and are mended while the jobs run. Every job must still run, and only once.
fn mixed_jobs_meet_sick_cards(release: Release) {
    let gres_conf = "Name=gpu File=/dev/nvidia[0-7]";
    let site = Slurm::new(release).with_gres("gpu:8", gres_conf);
    let mut cluster = site.start(Node::named("pcie-8"));
    cluster.root("sed -i '/^AuthInfo/s/$/,cred_expire=5/' $SLURM_CONF").ok();
    cluster.set_up_slurm("");
    let mode = |exclusive| if exclusive { "exclusive_process" } else { "shared" };
    let mut random = fastrand::Rng::with_seed(get_numeric_setting("TORTURE_SEED", 1));
    let (mut sick, mut mended, mut has_begun) = (None, Instant::now(), false);
    let mut meddle = || match sick.take() {
        // Not so often that a job would never get its turn.
        None if mended.elapsed().as_millis() > 1500 || !has_begun => {
            has_begun = true;
            let card = *sick.insert(random.usize(..8));
            if random.bool() {
                cluster.node.xid(card, 48);
            } else {
                cluster.node.set(card, |it| {
                    (it.remap_pending, it.remap_failed) = (Some(true), Some(false))
                });
            }
        }
        None => {}
        Some(card) if cluster.drain_reason().is_none() => {
            sick = Some(card);
            if random.u8(..4) == 0 {
                cluster.health_check();
            }
        }
        Some(card) => {
            let reason = cluster.drain_reason().unwrap();
            assert!(reason.starts_with("gpu-hooks: "), "{reason}");
            cluster.node.set(card, |it| it.remap_pending = Some(false));
            cluster.root(&format!("gpu-check resume {card}")).ok();
            cluster.health_check();
            mended = Instant::now();
        }
    };
    // A busy slurmd 22.05 skips the Prolog of a job that comes back just as its credential expires.
    let queue = "squeue --noheader --states pending --Format JobID,RestartCnt | while read -r job restarts; do
            [ $restarts = 0 ] || ! mkdir put-off-$job-$restarts || scontrol update job=$job starttime=now+10
        done 2>/dev/null; squeue --noheader";
    // Without proctrack/cgroup nothing proves a leftover to be a job's, so these leave none.
    let submit = |gpus, exclusive| {
        format!("sbatch -o /dev/null --gres=gpu:{gpus} --comment=gpu_mode={}", mode(exclusive))
    };
    run(&cluster, queue, "true", submit, &mut meddle);

    let history = cluster.root("gpu-check history -n 0").lacks(" unchecked ").says(" quarantine ");
    let count = |word| history.out.matches(word).count();
    println!("{} quarantines, {} jobs turned away", count(" quarantine "), count(" fault "));
    cluster.root("grep -E 'Prolog error|Epilog error|held' lab/slurmctld.log").exits(1);
}
