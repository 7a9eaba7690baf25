//! Jobs that ran before the hooks came still run, whatever goes wrong with those.

use gpu_hooks::model::reading::Mode;

use super::{assert_requeued, assert_runs_on, four_cards, held, run_requeued, show, usual};
use crate::{
    harness::{
        cluster::Cluster,
        eventually,
        faults::Effect,
        slurm::{Release, Slurm},
    },
    on_each_slurm,
};

on_each_slurm!(
    another_vendors_cards_pass_through,
    a_bad_configuration_keeps_only_new_gpu_jobs_waiting,
    what_a_job_asks_of_us_never_stops_it,
    the_history_knows_an_arrays_names,
    a_node_without_our_programs_runs_its_jobs,
    a_bad_configuration_spares_a_job_that_has_begun_on_another_node,
    a_job_that_has_the_whole_node_keeps_its_gpus,
);

/// One more step of a running job.
fn step(cluster: &Cluster, job: u32) -> crate::harness::Run {
    cluster.user(&format!("srun --jobid {job} --overlap env")).ok()
}

fn another_vendors_cards_pass_through(release: Release) {
    let node = four_cards();
    node.shell("mkdir /dev/dri").ok();
    (128..130).for_each(|minor| node.make_device(&format!("dri/renderD{minor}"), 4001, minor));
    let mut cluster = Slurm::new(release)
        .with_gres("gpu:2", "Name=gpu File=/dev/dri/renderD[128-129]")
        .wired(node);
    let assert_untouched = |cluster: &Cluster| {
        cluster.health_check();
        let run =
            cluster.user("srun --gres=gpu:2 env").lacks("GPU_HOOKS").lacks("CUDA_DEVICE_ORDER");
        assert_eq!([run.devices(), run.variable("ROCR_VISIBLE_DEVICES")], ["0,1", "0,1"]);
        cluster.user("srun env").ok().lacks("CUDA_");
        cluster.root("gpu-check history").says("No event");
        assert_eq!(cluster.drain_reason(), None);
    };
    assert_untouched(&cluster);
    cluster
        .root("rm -r /dev/nvidia[0-9c]* /proc/driver/nvidia* lib/libnvidia-ml.so.1 state/*")
        .ok();
    cluster.restart();
    assert_untouched(&cluster);
}

fn a_job_that_began_unwired_or_watched_goes_on(release: Release) {
    let cluster = usual(release).fenced().start(four_cards());
    cluster.user("salloc --no-shell --gres=gpu:1 && srun --jobid 1 true && salloc --no-shell --gres=gpu:1").ok();
    cluster.node.configure("enforce = false");
    cluster.root("gpu-check setup slurm | sh").ok();
    cluster.reconfigure();
    cluster.sbatch("watched", "--gres=gpu:1", "").lacks("GPU_HOOKS");
    cluster.root("gpu-check history").says("would grant GPU 0");
    cluster.node.configure("");
    assert_eq!(cluster.user("srun env").devices(), "");
    for job in [1, 2, 3] {
        assert_eq!(step(&cluster, job).devices(), "0");
    }
    // Its first step came after the wiring.
    assert_eq!(held(&cluster, "2"), "nvidia1");
    assert_eq!(cluster.drain_reason(), None);
}

fn a_bad_configuration_keeps_only_new_gpu_jobs_waiting(release: Release) {
    let node = four_cards();
    node.configure("also_export = [\"MY_GPUS\"]");
    let cluster = usual(release).wired(node);
    cluster.root("chmod 600 etc/config.toml").ok();
    assert_eq!(
        cluster.sbatch("old", "--gres=gpu:1 --comment=gpu_mode=exclusive", "").devices(),
        "2"
    );

    cluster.node.configure("enforce = ture");
    cluster.health_check();
    assert_eq!(step(&cluster, 1).variable("MY_GPUS"), "2");
    cluster.user("sbatch --gres=gpu:1 --wrap 'touch ran'").ok();
    assert_requeued(&cluster, "2");
    cluster.user("srun true && test ! -e ran").ok();
    cluster.root("cat state/history.jsonl").says("enforce = ture");
    // It can't wait, and would have run without us.
    assert_eq!(cluster.user("srun --gres=gpu:1 env").devices(), "3");
    cluster.user("scancel 1").ok();
    eventually("the mode is restored", || cluster.node.reading(2).mode == Some(Mode::Shared));
    assert_eq!(cluster.drain_reason(), None);

    // A job that has been sent here in vain for ten minutes may run on another node.
    let first_try = (jiff::Timestamp::now() - jiff::SignedDuration::from_mins(11)).to_string();
    let aged = format!(r#"s/"first":"[^"]*"/"first":"{first_try}"/g; s/"times":1/"times":5/g"#);
    cluster
        .root(&format!("sed -i '{aged}' state/bounces.json; scontrol update job=2 starttime=now+2"))
        .ok();
    eventually("the node drains", || cluster.drain_reason().is_some_and(|it| it.contains("ture")));
    assert_requeued(&cluster, "2");

    cluster.node.configure("");
    cluster.health_check();
    run_requeued(&cluster, "2");
    cluster.user("test -e ran").ok();
}

fn what_a_job_asks_of_us_never_stops_it(release: Release) {
    let node = four_cards();
    node.configure("resources.p2p = { model = \"K20\" }");
    let cluster = usual(release).wired(node);
    assert_runs_on(&cluster, "--gres=gpu:1 --comment='try gpu_mode=exclusive.'", "nvidia0")
        .says("gpu_mode is ignored");
    assert_runs_on(&cluster, "--gres=gpu:1 --constraint=p2p", "nvidia0").says("wants 1 x K20");
    cluster.node.fault("nvmlDeviceSetComputeMode", None, Effect::Error(3));
    assert_runs_on(&cluster, "--gres=gpu:1 --comment=gpu_mode=exclusive", "nvidia0")
        .says("it has no exclusive_process mode");
    assert_eq!(cluster.drain_reason(), None);
}

fn the_history_knows_an_arrays_names(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster
        .user("sbatch --array=1-3 --gres=gpu:1 --wrap 'touch $SLURM_ARRAY_TASK_ID; sleep 600'")
        .ok();
    eventually("all three run", || cluster.user("ls 1 2 3").code == 0);
    cluster.root("gpu-check release 1_1").denied(2, "is still running");
    cluster.user("scancel 1").ok();
    cluster.wait_until_no_job();
    assert_eq!(
        [held(&cluster, "1"), held(&cluster, "1_1")],
        ["nvidia0 nvidia1 nvidia2", "nvidia0"]
    );
}

fn a_node_without_our_programs_runs_its_jobs(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster.root("rm bin/gpu-*").ok();
    assert_eq!(cluster.user("srun --gres=gpu:1 env").devices(), "0");
    cluster.wait_until_no_job();
    assert_eq!(cluster.drain_reason(), None);
}

/// Slurm 22.05 has the least patience.
#[test]
#[ignore = "needs root and Slurm"]
fn only_a_batch_job_waits_for_a_cold_driver() {
    let cluster = usual(Release::Installed).wired(four_cards());
    let show = show(&cluster);
    cluster.node.fault("nvmlInit", None, Effect::DelayMilliseconds(22_000));
    let mode = format!("grep -c exclusive_process {}/lib/node.json >mode", cluster.node.dir());
    cluster
        .user(&format!("sbatch --gres=gpu:1 --comment=gpu_mode=exclusive --wrap '{mode}; {show}'"))
        .ok();
    assert_eq!(cluster.user("srun --gres=gpu:1 env").devices(), "3");
    eventually("the batch job starts", || cluster.user("test -s mode").code == 0);
    assert_eq!(cluster.user("cat mode").out, "1\n");
    eventually("the other is checked too", || held(&cluster, "2") == "nvidia1");
    assert_eq!(cluster.drain_reason(), None);
}

fn a_job_that_has_the_whole_node_keeps_its_gpus(release: Release) {
    let cluster = usual(release).wired(four_cards());
    assert_runs_on(&cluster, "--exclusive", "nvidia0 nvidia1 nvidia2 nvidia3");
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_slow_prolog_of_the_sites_leaves_less_time_for_a_cold_driver() {
    let node = four_cards();
    let prolog = node.script("site-prolog", "/bin/sleep 13");
    let site =
        usual(Release::Installed).with_lines(&format!("Prolog={prolog}\nPrologEpilogTimeout=18"));
    let mut cluster = site.wired(node);
    assert!(cluster.node.read("lab/slurm.conf").contains("\nPrologEpilogTimeout=108\n"));
    cluster.root("sed -i s/Timeout=108/Timeout=18/ $SLURM_CONF").ok();
    cluster.restart();
    cluster.node.fault("nvmlInit", None, Effect::DelayMilliseconds(9000));
    cluster.user("sbatch --gres=gpu:1 --wrap 'touch ran' && srun --gres=gpu:1 true").ok();
    eventually("the batch job runs", || cluster.user("test -e ran").code == 0);
    assert_eq!(cluster.drain_reason(), None);
}

fn a_bad_configuration_spares_a_job_that_has_begun_on_another_node(release: Release) {
    let cluster = Slurm { nodes: 2, ..usual(release) }.wired(four_cards());
    let later = "(until [ -e go ]; do sleep 0.1; done; srun hostname >new; mv new hosts) &";
    cluster.sbatch("job", "-N2 --gres=gpu:1", later);
    cluster.node.configure("enforse = true");
    let hosts = cluster
        .user("touch go; timeout 20 sh -c 'until [ -e hosts ]; do sleep 0.1; done'; sort hosts");
    assert_eq!(hosts.out, "node1\nnode2\n");
}

mod cgroup_v1 {
    use super::*;

    on_each_slurm!(a_job_that_began_unwired_or_watched_goes_on);
}
