//! Each thing that `gpu-check job` can find, and that the fix it offers works.

use gpu_hooks::os::affinity;

use crate::{
    commands::numbering::in_foreign_cgroup,
    harness::{Cgroups, Node, Run, eventually, faults::Effect},
};

const IN_JOB: &str = "eval \"$(gpu-prolog --job a --gpus 2)\"";
/// Prints the diagnosis, applies its first fix, and asks again.
const MEND: &str = "gpu-check --cuda --json >report; cat report; eval \"$(sed -n 's/^ *\"fix\": \"\\(.*\\)\",*$/\\1/p' report | head -n 1 | tr -d '\\\\')\" >&2; gpu-check --cuda >&2";

#[track_caller]
fn is_found_and_mended(run: Run, code: &str) {
    assert_eq!(run.codes().first().map(String::as_str), Some(code), "{}", run.out);
    run.ok();
}

/// Job `first` has GPUs 0 and 1, and job `a` has 2 and 3.
fn busy_node() -> Node {
    let node = Node::named("dgx-h100");
    node.grant("first", "2");
    node.grant("a", "2");
    node
}

#[test]
fn a_wrong_variable_is_named_and_mended() {
    let node = busy_node();
    for (list, code) in [
        ("", "empty"),
        ("9", "out_of_range"),
        ("2,-1", "out_of_range"),
        ("GPU-zz", "out_of_range"),
        ("2,2", "duplicate"),
        ("2-3", "malformed"),
        ("2 3", "malformed"),
        ("0,1", "foreign"),
        ("2,7", "foreign"),
    ] {
        is_found_and_mended(
            node.shell(&format!("{IN_JOB}; export CUDA_VISIBLE_DEVICES='{list}'; {MEND}")),
            code,
        );
    }
    is_found_and_mended(
        node.shell(&format!("{IN_JOB}; unset CUDA_VISIBLE_DEVICES; {MEND}")),
        "unset",
    );
    node.shell(&format!("{IN_JOB}; CUDA_VISIBLE_DEVICES=1 gpu-check"))
        .exits(2)
        .says("names GPU 1, which belongs to job first");
    for own in ["3", "3,2", &node.uuid(2)[..12]] {
        node.shell(&format!("{IN_JOB}; CUDA_VISIBLE_DEVICES={own} gpu-check --cuda")).ok();
    }
}

#[test]
fn an_order_that_changes_the_meaning_is_named_and_mended() {
    let node = Node::named("m2070-3");
    node.edit(|file| {
        (file.cards[2].model, file.cards[2].memory_mib) = ("Faster".to_owned(), Some(99999))
    });
    assert_eq!(
        node.prolog("--job a --gpus 2").devices(),
        format!("{},{}", node.uuid(0), node.uuid(1))
    );
    for order in ["unset CUDA_DEVICE_ORDER", "CUDA_DEVICE_ORDER=FASTEST_FIRST"] {
        is_found_and_mended(
            node.shell(&format!("{IN_JOB}; {order}; CUDA_VISIBLE_DEVICES=0,1; {MEND}")),
            "device_order",
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_host_number_in_a_cgroup_is_mended_on_a_cluster_without_the_hooks() {
    let node = Node::named("titan-x-2").in_cgroup(Cgroups::Native);
    let torque = "export PBS_JOBID=7.head PBS_VERSION=TORQUE-6.1.0 CUDA_VISIBLE_DEVICES=1";
    let run = in_foreign_cgroup(&node, &[0], &format!("{torque}; {MEND}"));
    is_found_and_mended(
        run.says("this job can open one GPU, and CUDA calls it 0").says("Job 7.head (Torque)"),
        "host_number",
    );
    assert_eq!(std::fs::read_dir(node.path("state")).unwrap().count(), 0);
}

#[test]
#[ignore = "needs root"]
fn without_the_hooks_or_a_cgroup_the_schedulers_variables_say_whose_gpus_they_are() {
    let node = Node::named("m2070-3");
    for card in &node.file().cards {
        let information = format!(
            "Model: \t {}\nGPU UUID: \t {}\nDevice Minor: \t {}\n",
            card.model,
            card.uuid,
            card.minor.unwrap()
        );
        node.proc_driver(&format!("nvidia/gpus/{}/information", card.pci), &information);
    }
    node.write("gpufile", "node1-gpu1\nnode2-gpu0\n");
    for scheduler in [
        "SLURM_JOB_ID=5 SLURM_JOB_GPUS=1 SLURM_CONF=/none",
        "PBS_JOBID=5.head PBS_GPUFILE=gpufile",
        "SGE_ROOT=/sge JOB_ID=5 SGE_HGR_gpu=1",
    ] {
        is_found_and_mended(
            node.shell(&format!("export {scheduler} CUDA_VISIBLE_DEVICES=0; {MEND}")),
            "foreign",
        );
    }
}

#[test]
fn exclusive_mode_is_explained_where_it_bites() {
    let node = Node::named("k20c-2");
    let job = |arguments: &str| {
        node.shell(&format!("eval \"$(gpu-prolog --job a {arguments})\"; gpu-check --json"))
    };
    assert_eq!(
        job("--gpus 2 --mode exclusive_process").exits(1).says("--mode shared").codes(),
        ["exclusive_peers"]
    );
    node.epilog("a").ok();
    job("--gpus 2 --mode shared").ok();
    node.epilog("a").ok();
    job("--gpus 1 --mode exclusive_process").ok();
    let first = node.sleeper();
    node.occupy(0, first.pid());
    assert_eq!(job("--gpus 1 --mode exclusive_process").codes(), ["exclusive_in_use"]);
    drop(first);
    job("--gpus 1 --mode exclusive_process").ok();
}

#[test]
fn missing_peer_access_is_noted_and_asking_for_it_helps() {
    let node = Node::named("m2070-3");
    node.check("quarantine 1 --reason fan").ok();
    assert_eq!(
        node.shell(&format!("{IN_JOB}; gpu-check --json")).says("--p2p").codes(),
        ["no_peer_access"]
    );
    let run = node.shell("gpu-epilog --job a; gpu-check resume 1 >&2; eval \"$(gpu-prolog --job a --gpus 2 --p2p)\"; gpu-check --json");
    assert!(run.codes().is_empty());
}

#[test]
fn a_job_on_anothers_gpu_is_named_to_both_and_to_the_admin() {
    let node = busy_node();
    // Its library has reset the variable, and so it landed on the first job's card.
    let stray = node.spawn(&format!("{IN_JOB}; exec sleep 600"));
    eventually("it runs", || {
        std::fs::read_to_string(format!("/proc/{}/comm", stray.pid())).unwrap() == "sleep\n"
    });
    node.occupy(0, stray.pid());
    node.check("status")
        .exits(2)
        .says(&format!("GPU 0: job a runs pid {} (sleep", stray.pid()))
        .says("but was not given it");
    assert_eq!(node.shell(&format!("{IN_JOB}; gpu-check --json")).codes(), ["wrong_gpu"]);
    let victim = "eval \"$(gpu-prolog --job first --gpus 2)\"; gpu-check --json";
    assert_eq!(
        node.shell(victim)
            .says("of job a is on this job's GPU 0")
            .says(&format!("kill {}", stray.pid()))
            .codes(),
        ["stranger"]
    );
    drop(stray);
    node.shell(victim).ok();
    node.check("status").ok();
}

#[test]
fn a_sick_gpu_and_a_failing_cuda_are_problems() {
    let node = busy_node();
    node.set(2, |it| it.remap_failed = Some(true));
    node.shell(&format!("{IN_JOB}; gpu-check"))
        .exits(2)
        .says("could not be remapped")
        .says("submit the job again");
    node.shell("gpu-epilog --job a; eval \"$(gpu-prolog --job a --gpus 2)\"; gpu-check").ok();
    node.fault("cuInit", None, Effect::Error(802));
    node.shell(&format!("{IN_JOB}; gpu-check --cuda"))
        .exits(2)
        .says("CUDA does not start (error 802)");
    node.configure("timeout_seconds = 4");
    node.fault("cuInit", None, Effect::Hang);
    node.shell(&format!("{IN_JOB}; gpu-check --cuda")).exits(3).says("CUDA hung");
}

#[test]
fn a_job_without_gpus_and_a_plain_login_are_told_how_to_ask() {
    let node = busy_node();
    let run = node
        .shell("SLURM_JOB_ID=5 SLURMD_NODENAME=node1 CUDA_VISIBLE_DEVICES= gpu-check --json")
        .exits(1)
        .says("--gres=gpu:1");
    assert_eq!(run.codes(), ["no_gpu"]);
    assert_eq!(node.check("job --json").exits(1).codes(), ["not_a_job"]);
    node.shell("eval \"$(gpu-check env)\"").denied(1, "this is not a batch job");
    assert_eq!(node.check("env --starter").ok().text(), "");
}

#[test]
fn a_gpu_that_is_held_but_idle_is_shown_while_the_job_runs() {
    let node = Node::named("k20c-2");
    node.grant("a", "2");
    let worker = node.sleeper();
    node.occupy(0, worker.pid());
    node.check("status").ok().lacks("runs nothing");
    node.shell("sed -i -E 's/\"since\":\"[0-9]{4}/\"since\":\"2020/' state/state.json").ok();
    node.check("status")
        .ok()
        .says("GPU 1: job a has held it for")
        .says("runs nothing on it now")
        .lacks("GPU 0: job");
}

#[test]
fn a_job_with_two_mig_instances_is_told_that_a_process_may_see_one() {
    let node = Node::named("a100-mig");
    let run = node.shell("eval \"$(gpu-prolog --job a --gpus 2)\"; gpu-check --json").ok();
    assert_eq!(run.codes(), ["several_instances"]);
    node.epilog("typo").ok().says("job typo holds no GPU here");
}

mod two_cores {
    use super::*;

    #[test]
    #[ignore = "needs two cores"]
    fn cores_on_the_far_socket_are_named_and_mended() {
        let node = Node::named("k20c-2");
        let cores: Vec<u32> = affinity::cores(0).iter().collect();
        node.edit(|file| {
            file.cards.iter_mut().for_each(|card| card.cpus = [cores[1]].into_iter().collect())
        });
        is_found_and_mended(
            node.shell(&format!("{IN_JOB}; taskset -cp {} $$ >&2; {MEND}", cores[0])),
            "far_cores",
        );
    }

    #[test]
    #[ignore = "needs two cores"]
    fn mig_instances_on_the_far_socket_are_named_too() {
        let node = Node::named("a100-mig");
        let cores: Vec<u32> = affinity::cores(0).iter().collect();
        node.edit(|file| file.cards[0].cpus = [cores[1]].into_iter().collect());
        let check = format!(
            "eval \"$(gpu-prolog --job a --gpus 2)\"; taskset -c {} gpu-check --json",
            cores[0]
        );
        let mut codes = node.shell(&check).codes();
        codes.sort();
        assert_eq!(codes, ["far_cores", "several_instances"]);
    }
}
