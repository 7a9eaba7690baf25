//! A live Grid Engine cell, with the hooks as a queue's prolog and epilog.

use std::collections::BTreeSet;

use gpu_hooks::model::reading::Mode;

use crate::harness::{
    Cgroups, Node,
    cluster::{Cluster, LIST_OPENABLE},
    eventually,
    faults::Effect,
};

/// Grid Engine's own killing of leftovers is off, as at many sites, so that ours shows.
pub fn cell(node: &str, cgroups: Cgroups) -> Cluster {
    let cell = Cluster::sge(Node::named(node).in_cgroup(cgroups), 1, "ENABLE_ADDGRP_KILL=false");
    let [prolog, epilog] = ["gpu-prolog", "gpu-epilog"].map(|program| cell.node.call(program));
    cell.root(&format!(
        "set -e; {{ qconf -sc; echo 'gpu gpu INT <= YES YES 0 0'; echo 'gpus gpus INT <= YES JOB 0 0'; }} >complexes; qconf -Mc complexes
         qconf -mattr exechost complex_values gpu={0},gpus=99 node1
         qconf -mattr queue prolog 'root@{prolog} sge' all.q; qconf -mattr queue epilog 'root@{epilog} sge' all.q",
        cell.node.file().cards.len()
    ))
    .ok();
    cell
}

/// Submits a job, and waits for it to be held with an error.
pub fn held(cell: &Cluster, options: &str) -> crate::harness::Run {
    let id = cell.user(&format!("rm -f err; qsub -terse -e err -b y {options} /bin/true")).ok().out;
    eventually("the job is held", || cell.root("qstat -u '*'").out.contains("Eqw"));
    cell.user(&format!("cat err; qstat -j {0} | grep 'error reason'; qdel {0}", id.trim()))
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_job_holds_two_gpus_of_its_own_and_they_come_back() {
    let cell = cell("pcie-8", Cgroups::None);
    cell.node.configure("default_mode = \"exclusive_process\"");
    let first = cell.start_job("first", "-l gpu=2", "");
    assert_eq!((first.devices().as_str(), cell.node.cards(&first)), ("0,1", vec![0, 1]));
    assert_eq!(cell.node.reading(1).mode, Some(Mode::ExclusiveProcess));
    let second = cell.qsub("-l gpu=2", "env; gpu-check").says("2 GPUs, not fenced");
    // With no fence, the numbers go by PCI order although these cards' minors are 1 and 0.
    assert_eq!(second.variable("CUDA_VISIBLE_DEVICES"), "2,3");
    second.lacks("gpu-epilog");
    cell.end_job("first");
    cell.wait_until_all_free();
    assert_eq!(cell.node.reading(1).mode, Some(Mode::Shared));
    cell.root("gpu-check history --job 1")
        .says("user user1")
        .says("not fenced: no cgroup hierarchy");
    cell.root("gpu-check setup sge --check --json").says("queue_hooks");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn the_count_is_what_grid_engine_debits() {
    let cell = cell("dgx-h100", Cgroups::Native);
    let forged = "-o $'out\\nhost_slots=8\\njob_id=1'";
    for (options, count) in [
        ("-l gpu", 1),
        ("-pe smp 2 -l gpu=2", 4),
        ("-pe smp 3 -l gpus=2", 2),
        ("-pe smp 2 -l gpu=0.5", 1),
        ("-l gpu=0", 0),
        (&format!("-l gpu=1 {forged}"), 1),
    ] {
        let run = cell.user(&format!(
            "qsub -sync y {options} {} >&2; cat count",
            cell.job("count.sh", "env >count")
        ));
        assert_eq!(cell.node.cards(&run.ok()).len(), count, "{options}");
    }
    let calls = cell.node.calls(|| {
        let run = cell.qsub("-v CUDA_VISIBLE_DEVICES=0", &format!("env; {LIST_OPENABLE}"));
        assert_eq!([run.devices(), run.variable("OPENS")], ["", ""]);
        run.lacks("gpu-epilog");
    });
    assert!(calls.is_empty());
    held(&cell, "-l gpu=1.5").says("1.5 GPUs, and GPUs come whole");
    held(&cell, "-l gpus=9").says("wants 9 GPUs, this node has 8 x H100");
    cell.assert_no_queue_in_error();
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn overlapping_jobs_and_array_tasks_never_share_a_gpu() {
    let cell = cell("pcie-8", Cgroups::Native);
    // A directory can be made only once, so two jobs on one GPU would be caught in the act.
    let job = cell.job(
        "exclusive.sh",
        "gpus=$(echo $GPU_HOOKS_UUIDS | tr , ' '); mkdir $gpus || touch clash; echo $GPU_HOOKS_JOB $gpus >>log; sleep 0.5; rmdir $gpus",
    );
    cell.user(&format!("for n in 2 3 1; do qsub -sync y -l gpu=$n {job} & done; qsub -sync y -t 1-14 -l gpu=1 {job} && wait; test ! -e clash")).ok();
    let log = cell.user("cat log").out;
    let jobs: BTreeSet<&str> = log.lines().map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!((jobs.len(), log.matches("GPU-").count()), (17, 20));
    cell.wait_until_all_free();
    cell.assert_no_queue_in_error();
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn nothing_that_a_submitter_sets_steers_the_hook_or_takes_the_queue_down() {
    let cell = cell("k20c-2", Cgroups::Native);
    cell.user("mkdir -p trap/active_jobs/9.1; printf '#!/bin/sh\\ntouch ~user1/sprung\\n' >trap/qstat; chmod +x trap/qstat").ok();
    // The shepherd reads the tail of a long value as a line of its own.
    let smuggled = format!("-v LONG={}SGE_ROOT=/nowhere", "x".repeat(9994));
    let hostile = "-wd ~/trap/active_jobs/9.1 -N 'a<b>&c' -v PATH=$HOME/trap:/usr/bin,RUST_BACKTRACE=full,RUST_MIN_STACK=1,SLURM_JOB_ID=1,PBS_NODENUM=1,SGE_HGR_gpu=1,GPU_HOOKS_JOB=7 -v BYTES=$'\\001\\377</x>'";
    for options in [hostile, &smuggled, "-V", "-l h_vmem=300M,h_fsize=1M,h_cpu=10"] {
        let run = cell.user(&format!(
            "qsub -sync y -l gpu=1 {options} {} >&2 && cat seen",
            cell.job("seen.sh", "env >~/seen")
        ));
        assert_eq!(cell.node.cards(&run.ok()), [0], "{options:.40}");
    }
    cell.user("test ! -e sprung").ok();
    // Where root can't raise these, the job is held or tried again. Either way the queue lives.
    for limit in ["h_fsize=2K", "h_vmem=24M", "h_data=2M", "h_stack=128K"] {
        let id = cell.user(&format!("qsub -terse -b y -l gpu=1,{limit} /bin/true")).ok().out;
        let is_settled = format!(
            "gpu-check history --job {0} | grep -q '^20' || qstat -u '*' | grep -q Eqw || ! qstat -j {0}",
            id.trim()
        );
        eventually("the prolog has run", || cell.root(&is_settled).code == 0);
        cell.root(&format!("qdel {0}; while qstat -j {0}; do sleep 0.2; done", id.trim()));
        cell.assert_no_queue_in_error();
    }
    assert_eq!(cell.qsub("-l gpu=2", "env").devices(), "0,1");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_job_is_requeued_and_only_a_fault_that_lasts_with_no_sensor_stops_the_queue() {
    let cell = cell("k20c-2", Cgroups::Native);
    cell.root("gpu-prolog --job admin --gpus 2").ok();
    let waiting = cell.job("waiting.sh", "touch ran");
    cell.user(&format!(
        "qsub -e err -l gpu=1 {waiting}; until grep -qs Requeued err; do sleep 0.1; done; cat err"
    ))
    .says("job 1 needs 1 GPU, none is free (GPU 0,1: job admin). Requeued.");
    // A qstat that fails never means "no GPUs".
    cell.node.configure("[sge]\nqstat = \"/bin/false\"");
    cell.root("gpu-epilog --job admin").ok();
    cell.user("until grep -q 'cannot learn' err; do sleep 0.1; done; test ! -e ran").ok();
    cell.assert_no_queue_in_error();

    cell.node.configure("");
    cell.user("until [ -e ran ]; do sleep 0.1; done").ok();

    cell.wait_until_all_free();
    cell.node.fault("nvmlInit", None, Effect::Error(9));
    cell.qsub("", "true").ok();
    cell.user("qsub -b y -l gpu=1 true").ok();
    eventually("it is turned away", || cell.node.path("state/bounces.json").exists());
    cell.qsub("", "true").ok();
    // Ten minutes on, it may be better off on another node.
    cell.root("flock state/bounces.lock sed -i -E 's/\"first\":\"[0-9]{4}/\"first\":\"2020/; s/\"times\":[0-9]+/\"times\":9/' state/bounces.json").ok();
    eventually("the queue is in error", || cell.root("qstat -f -explain E").out.contains("QERROR"));
}

fn a_fenced_job_opens_only_its_own_device_file(cgroups: Cgroups) {
    let cell = cell("pcie-8", cgroups);
    cell.start_job("first", "-l gpu=4", "");
    let run = cell
        .qsub("-l gpu=1", &format!("env; {LIST_OPENABLE}; gpu-check --cuda"))
        .says("1 GPU, fenced");
    assert_eq!(
        (run.devices().as_str(), cell.node.cards(&run), run.variable("OPENS").as_str()),
        ("0", vec![4], "7")
    );
    // A library that resets the variable still lands on the job's own GPUs.
    let run = cell
        .qsub("-l gpu=4", "CUDA_VISIBLE_DEVICES=0,1,2,3 gpu-check job --cuda --json")
        .ok()
        .json();
    let seen: Vec<String> = run["cuda"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("GPU-{}", it["uuid"].as_str().unwrap()))
        .collect();
    assert_eq!(seen, [4, 5, 6, 7].map(|card| cell.node.uuid(card)));
    let run = cell.qsub(
        "",
        &format!("{LIST_OPENABLE}; (: </dev/nvidiactl) 2>&1 | grep -c 'not permitted'; true"),
    );
    assert_eq!(run.ok().out, "OPENS=\n0\n");

    cell.end_job("first");
    eventually("the shepherds have gone", || cell.root("pgrep sge_shepherd").code == 1);
    cell.root("gpu-epilog --job any").ok();
    assert_eq!(cell.node.cgroup.as_ref().unwrap().children(), [] as [std::path::PathBuf; 0]);
    assert_eq!(cell.root("ls state/fences").ok().out, "");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn the_epilog_ends_the_jobs_own_leftovers_and_nothing_else() {
    for cgroups in [Cgroups::Native, Cgroups::None] {
        let cell = cell("m2070-3", cgroups);
        let occupy = cell.node.occupy_from_shell();
        let other = cell.start_job("other", "-l gpu=1", &format!("sleep 601 & {occupy}"));
        // Four workers escape their session, and one ignores TERM.
        let workers = format!(
            "for n in 1 2 3; do setsid sleep 602 & {occupy}; done; setsid sh -c \"trap '' TERM; exec sleep 602\" & {occupy}"
        );
        let job = cell.start_job("leaky", "-l gpu=1 -e err", &workers);
        // The same user's login, or a container that the job had a daemon start.
        cell.user(&format!(
            "export GPU_HOOKS_UUIDS={} GPU_HOOKS_JOB=2; setsid sleep 603 & {occupy}",
            job.variable("GPU_HOOKS_UUIDS")
        ))
        .ok();
        cell.end_job("leaky");
        cell.user("until grep -qs withheld err; do sleep 0.1; done; cat err")
            .says("ended 4 leftover processes")
            .says("(sleep, user user1), so it is withheld");
        assert_eq!(
            cell.root("pgrep -a sleep | grep -o ' 60[0-9]' | sort | xargs").out,
            "601 603\n"
        );
        let states = cell.states();
        let state = |run| states.split(' ').nth(cell.node.cards(run)[0]).unwrap();
        assert_eq!([state(&other), state(&job)], ["held", "occupied"]);
    }
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_job_with_no_epilog_neither_leaks_its_gpus_nor_loses_them_while_it_runs() {
    for cgroups in [Cgroups::Native, Cgroups::None] {
        let cell = cell("k20c-2", cgroups);
        cell.start_job("orphan", "-l gpu=2", "");
        cell.root("pkill -KILL sge_shepherd; while pgrep sge_shepherd; do sleep 0.1; done").ok();
        cell.root("gpu-prolog --job next --gpus 1").denied(75, "job 1");
        cell.root("gpu-check status").exits(1).says("run on without");
        cell.end_job("orphan");
        eventually("the GPUs come back", || {
            cell.root("gpu-prolog --job next --gpus 2 && gpu-epilog --job next").code == 0
        });

        cell.root("qdel -f 1; qmod -cq all.q");
        let leftover = if cgroups == Cgroups::None {
            String::new()
        } else {
            format!("bash -c 'set -m; sleep 604 & {}'", cell.node.occupy_from_shell())
        };
        cell.user(&format!(
            "mkdir gone; qsub -wd ~/gone -o ~/out -j y -l gpu=2 {}",
            cell.job("gone.sh", &format!("{leftover}\nrmdir ~/gone"))
        ))
        .ok();
        eventually("the job has ended", || cell.root("qstat -u '*'").out.contains("Eqw"));
        assert_eq!(cell.qsub("-l gpu=2", "env").devices(), "0,1");
        cell.root("pgrep -f 'sleep 60[4]'").exits(1);
        cell.root("gpu-check history --job 2").says("found with no epilog");
    }
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_suspended_job_keeps_its_gpu_and_is_named() {
    for cgroups in [Cgroups::Native, Cgroups::None] {
        let cell = cell("k20c-2", cgroups);
        cell.start_job("victim", "-l gpu=2", "");
        cell.root("qmod -sj 1").ok();
        eventually("the job is suspended", || {
            cell.root("gpu-prolog --job urgent --gpus 1")
                .exits(75)
                .err
                .contains("GPU 0,1: job 1, suspended")
        });
    }
}

mod cgroup_v1 {
    use super::*;

    #[test]
    #[ignore = "needs root, Grid Engine and the v1 devices controller"]
    fn the_fence_holds_on_cgroup_v1() {
        assert_eq!(
            gpu_hooks::os::cgroup::for_devices(1).unwrap().0,
            gpu_hooks::os::cgroup::Version::V1
        );
        a_fenced_job_opens_only_its_own_device_file(Cgroups::Native);
    }
}

mod cgroup_v2 {
    use super::*;

    #[test]
    #[ignore = "needs root, Grid Engine and cgroup v2"]
    fn the_fence_holds_on_cgroup_v2() {
        a_fenced_job_opens_only_its_own_device_file(Cgroups::V2);
    }
}
