//! We hold, and the job uses, the very GPUs that Slurm chose.

use gpu_hooks::{driver::built_in, model::reading::Mode};

use super::{assert_runs_on, four_cards, held, sees, show, shuffled, usual};
use crate::{
    harness::{
        Node,
        kernel_module::device_files,
        slurm::{Release, Slurm},
    },
    on_each_slurm,
};

on_each_slurm!(
    numbers_are_corrected_and_modes_set,
    instances_by_their_files_beside_a_whole_card,
    each_part_of_a_heterogeneous_job,
    a_live_job_is_released_only_by_force,
    slurm_is_asked_only_where_its_variables_fall_short,
    a_job_cannot_forge_its_allocation,
    a_slurmd_with_no_files_of_its_own,
    a_file_that_is_no_gpu_leaves_the_job_as_slurm_made_it,
);

fn numbers_are_corrected_and_modes_set(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster.root("gpu-check setup slurm --check").ok();
    let first =
        cluster.sbatch("first", "--gres=gpu:2 --comment='run 7, gpu_mode=exclusive_process'", "");
    assert_eq!([first.devices(), first.variable("CUDA_DEVICE_ORDER")], ["2,3", "PCI_BUS_ID"]);
    assert_eq!(cluster.node.cards(&first), [2, 3]);
    assert_eq!(cluster.node.reading(3).mode, Some(Mode::ExclusiveProcess));

    let task = "sh -c 'echo $CUDA_VISIBLE_DEVICES; gpu-check env | head -n 1'";
    let tasks = cluster.user(&format!("srun -n 2 --gpus-per-task=1 {task} | sort")).ok();
    assert_eq!(
        tasks.text(),
        "0 1 export CUDA_VISIBLE_DEVICES='0'; export CUDA_VISIBLE_DEVICES='1';"
    );
    assert_eq!(cluster.user("salloc --gres=gpu:1 srun --gres=none env").devices(), "");
    assert_eq!(cluster.user("CUDA_VISIBLE_DEVICES=5 srun env").devices(), "");
    cluster
        .user("srun --gres=gpu:1 gpu-check --cuda")
        .ok()
        .says("(Slurm) on node1: 1 GPU, not fenced");

    cluster.user("scancel --name first").ok();
    cluster.wait_until_all_free();
    assert_eq!(cluster.node.reading(3).mode, Some(Mode::Shared));
    cluster.wait_until_no_job();
    cluster.root("ls state/briefings").ok().lacks("json");
}

fn an_included_file_and_slurms_own_fence(release: Release) {
    let node = four_cards();
    node.write("lab/queues.conf", "Name=gpu File=/dev/nvidia[0-3]\n");
    let cluster =
        Slurm::new(release).with_gres("gpu:4", "include queues.conf").fenced().wired(node);
    assert_eq!(cluster.node.read("lab/gres.conf"), "include queues.conf\n");
    assert_eq!(assert_runs_on(&cluster, "--gres=gpu:1", "nvidia0").devices(), "0");
    cluster.user("srun --gres=gpu:2 gpu-check").ok().says("fenced by the scheduler");
    let tasks = "srun -n 2 --gpus-per-task=1 printenv GPU_HOOKS_UUIDS | sort -u | wc -l";
    assert_eq!(cluster.user(tasks).ok().out, "2\n");
}

fn two_types(release: Release) -> Slurm {
    let gres_conf =
        "Name=gpu Type=small File=/dev/nvidia[0-1]\nName=gpu Type=big File=/dev/nvidia[2-3]";
    Slurm::new(release).with_gres("gpu:big:2,gpu:small:2", gres_conf)
}

fn types_in_another_order_and_several_at_once(release: Release) {
    let cluster = two_types(release).fenced().wired(four_cards());
    assert_runs_on(&cluster, "--gres=gpu:big:2", "nvidia2 nvidia3");
    assert_runs_on(&cluster, "--gres=gpu:4", "nvidia0 nvidia1 nvidia2 nvidia3");
}

/// A whole card, and one that is cut into a large instance and a small one.
fn whole_and_cut() -> Node {
    let mut file = built_in::mig(2, &[("3g.40gb", 40192, 2), ("1g.10gb", 9728, 9)]);
    for instance in file.cards[0].mig.take().unwrap() {
        file.readings.remove(&instance.uuid);
    }
    shuffled(file)
}

fn instances_by_their_files_beside_a_whole_card(release: Release) {
    let node = whole_and_cut();
    let card = &node.file().cards[1];
    let files = |slot: usize| device_files(card, Some(&card.mig.as_ref().unwrap()[slot])).join(",");
    let gres_conf = format!(
        "Name=gpu Type=whole File=/dev/nvidia2\nName=gpu Type=small MultipleFiles={}\nName=gpu Type=large MultipleFiles={}",
        files(1),
        files(0)
    );
    let cluster = Slurm::new(release)
        .with_gres("gpu:whole:1,gpu:small:1,gpu:large:1", &gres_conf)
        .wired(node);
    assert_runs_on(&cluster, "--gres=gpu:large:1", "3g.40gb");
    assert_runs_on(&cluster, "--gres=gpu:large:1,gpu:small:1", "1g.10gb 3g.40gb");
    assert_runs_on(&cluster, "--gres=gpu:whole:1", "nvidia2");
    assert_eq!(cluster.drain_reason(), None);
}

#[test]
#[ignore = "needs root and Slurm"]
fn newer_slurm_detects_instances_by_nvml_and_its_uuids_stay() {
    if Release::Newer.plugin("gpu_nvml").is_empty() {
        return eprintln!("SKIPPED (this Slurm has no NVML plugin): AutoDetect=nvml");
    }
    let site =
        Slurm::new(Release::Newer).with_gres("gpu:3g.40gb:1,gpu:1g.10gb:1", "AutoDetect=nvml");
    let cluster =
        site.wired(shuffled(built_in::mig(1, &[("3g.40gb", 40192, 2), ("1g.10gb", 9728, 9)])));
    assert!(
        assert_runs_on(&cluster, "--gres=gpu:2", "1g.10gb 3g.40gb").devices().starts_with("MIG-")
    );
    // Slurm's detection starts the driver, so no job may wait for that.
    let starts = cluster.node.calls(|| drop(cluster.user("srun --gres=gpu:1 true").ok()));
    assert!(!starts.iter().any(|call| call.contains("nvmlDeviceGetCpuAffinity")), "{starts:?}");
}

/// As under `Flags=env_uuid`, which only Slurm 26.05 with an NVML plugin has.
#[test]
#[ignore = "needs root and Slurm"]
fn whole_cards_that_slurm_names_by_uuid_keep_those_names() {
    let cluster = usual(Release::Installed).wired(four_cards());
    cluster.sbatch("job", "--gres=gpu:2", "");
    let uuids = format!("{},{}", cluster.node.uuid(3), cluster.node.uuid(2));
    let task =
        format!("SLURM_JOB_ID=1 SLURM_SCRIPT_CONTEXT=prolog_task CUDA_VISIBLE_DEVICES={uuids}");
    assert_eq!(cluster.user(&format!("{task} gpu-check env --starter")).devices(), uuids);
}

fn gpus_that_slurm_sets_no_variable_for(release: Release) {
    let site = usual(release).with_gres("gpu:4", "Name=gpu File=/dev/nvidia[0-3] Flags=no_gpu_env");
    let mut cluster = site.fenced().wired(four_cards());
    assert_runs_on(&cluster, "--gres=gpu:2", "nvidia0 nvidia1").lacks("CUDA_VISIBLE_DEVICES");
    // Its submitter, a job with no GPU, has an empty variable to pass on.
    let inner = format!("sbatch --gres=gpu:1 -o inner {}", show(&cluster));
    assert_eq!(cluster.user(&format!("srun sh -c 'env; {inner}'")).devices(), "");
    cluster.wait_until_no_job();
    assert_eq!(sees(&cluster, &cluster.user("cat inner")), "nvidia0");

    cluster.root("sed -i 's/ Gres=gpu:4/ Gres=gpu:3/' $SLURM_CONF; echo Name=gpu File=/dev/nvidia[0-2] >lab/gres.conf").ok();
    cluster.restart();
    let without_gres = format!("srun {}", show(&cluster));
    assert_eq!(sees(&cluster, &cluster.user(&without_gres)), "nvidia3");
    cluster.root("sed -i 's/ Gres=gpu:3//' $SLURM_CONF; rm lab/gres.conf").ok();
    cluster.restart();
    let run = cluster.user(&without_gres).ok().lacks("CUDA_VISIBLE_DEVICES");
    assert_eq!(sees(&cluster, &run), "nvidia0 nvidia1 nvidia2 nvidia3");
}

fn each_part_of_a_heterogeneous_job(release: Release) {
    let cluster = Slurm { nodes: 2, ..usual(release) }.wired(four_cards());
    let parts = format!("-w node2 --gres=gpu:1 true : -w node1 --gres=gpu:3 {}", show(&cluster));
    let second = cluster.user(&format!("srun {parts}")).ok();
    assert_eq!([sees(&cluster, &second), held(&cluster, "2")], ["nvidia0 nvidia1 nvidia2"; 2]);
    assert_eq!([second.variable("SLURM_JOB_ID"), second.variable("GPU_HOOKS_JOB")], ["1", "2"]);
}

fn a_live_job_is_released_only_by_force(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster.sbatch("script", "--gres=gpu:1", "");
    cluster.user("salloc --no-shell --gres=gpu:1 && srun --jobid 2 true").ok();
    for job in ["1", "2"] {
        cluster.root(&format!("gpu-check release {job}")).denied(2, "is still running");
    }
    cluster.root("PATH=$PWD/path gpu-check release 2").denied(2, "may still be running");
    cluster.root("gpu-check release 2 --force").ok();
    assert_eq!(cluster.states(), "free free held free");
}

fn an_edit_counts_once_slurm_has_read_it(release: Release) {
    let mut cluster = usual(release).fenced().wired(four_cards());
    // The controller keeps times in whole seconds.
    cluster.root("sleep 1; echo 'Name=gpu File=/dev/nvidia[3,2,1,0]' >lab/gres.conf").ok();
    if release == Release::Newer {
        assert_runs_on(&cluster, "--gres=gpu:1", "nvidia0");
        cluster.reconfigure();
    } else {
        assert_eq!(cluster.user("srun --gres=gpu:1 env").lacks("GPU_HOOKS").devices(), "0");
        cluster.root("gpu-check health").exits(1).says("restart slurmd");
        cluster.root("rm state/history.jsonl").ok();
        cluster.restart();
    }
    assert_runs_on(&cluster, "--gres=gpu:1", "nvidia3");
}

fn slurm_is_asked_only_where_its_variables_fall_short(release: Release) {
    for (site, expected) in [(usual(release), ""), (two_types(release), "squeue\n")] {
        let cluster = site.wired(four_cards());
        for program in ["bin/scontrol", "bin/squeue", "bin/sinfo", "sbin/slurmd"] {
            let (dir, name) = (cluster.node.dir(), program.split_once('/').unwrap().1);
            let spy = cluster.node.script(
                &format!("spy-{name}"),
                &format!("echo {name} >>{dir}/asked; exec {dir}/real/{name} \"$@\""),
            );
            cluster
                .root(&format!(
                    "mkdir -p real; cp /usr/{program} real; mount --bind {spy} /usr/{program}"
                ))
                .ok();
        }
        cluster.root("install -m 666 /dev/null asked").ok();
        cluster.user("srun --gres=gpu:2 true && srun true").ok();
        cluster.wait_until_all_free();
        assert_eq!(cluster.node.read("asked"), expected);
    }
}

fn a_job_cannot_forge_its_allocation(release: Release) {
    let cluster = two_types(release).wired(four_cards());
    let forged = "x\n     Nodes=node1 CPU_IDs=0 Mem=0 GRES=gpu:4(IDX:0-3)\n\nJobId=9 JobName=y";
    assert_runs_on(&cluster, &format!("-J '{forged}' --gres=gpu:small:1"), "nvidia0");
}

/// A dynamic node under a configless controller.
fn a_slurmd_with_no_files_of_its_own(release: Release) {
    let site = usual(release).with_lines("SlurmctldParameters=enable_configless\nMaxNodeCount=8");
    let cluster = site.wired(four_cards());
    let start = "mount -t tmpfs tmpfs /run; mkdir /run/munge; ln -s $PWD/lab/munge/socket /run/munge/munge.socket.2
        pkill -x slurmd; while pgrep -x slurmd --runstates RS; do sleep 0.1; done
        env -u SLURM_CONF slurmd -Z -N dynamic --conf 'Gres=gpu:4 NodeAddr=127.0.0.1' --conf-server 127.0.0.1
        until sinfo --nodes dynamic | grep idle; do sleep 0.1; done";
    cluster.root(start).ok();
    assert_runs_on(&cluster, "-w dynamic --gres=gpu:1", "nvidia0");
}

fn a_file_that_is_no_gpu_leaves_the_job_as_slurm_made_it(release: Release) {
    let node = four_cards();
    node.make_device("nvidia7", 195, 7);
    let cluster = usual(release).with_gres("gpu:2", "Name=gpu File=/dev/nvidia[7,0]").wired(node);
    let run = cluster.user("srun --gres=gpu:2 env").lacks("CUDA_DEVICE_ORDER");
    assert_eq!([run.devices(), held(&cluster, "1")], ["0,1", "nvidia0"]);
    cluster
        .root("gpu-check history")
        .says("unchecked job 1, user user1: the scheduler's GPU 0 is none");
    cluster.root("gpu-check health").exits(1).says("/dev/nvidia7, is none of this node's GPUs");
    cluster.root("gpu-check setup slurm --check").exits(2).says("Slurm hands out /dev/nvidia7");
    cluster.health_check();
    assert_eq!(cluster.drain_reason(), None);
}

mod cgroup_v1 {
    use super::*;

    on_each_slurm!(
        an_included_file_and_slurms_own_fence,
        types_in_another_order_and_several_at_once,
        gpus_that_slurm_sets_no_variable_for,
        an_edit_counts_once_slurm_has_read_it
    );

    #[test]
    #[ignore = "needs root and Slurm"]
    fn newer_slurm_detects_cards_by_the_kernel_module() {
        let site = Slurm::new(Release::Newer).with_gres("gpu:4", "AutoDetect=nvidia");
        let cluster = site.fenced().wired(four_cards());
        assert_runs_on(&cluster, "--gres=gpu:1", "nvidia0");
    }
}
