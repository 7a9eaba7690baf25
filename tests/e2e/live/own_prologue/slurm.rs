//! Slurm's Prolog, Epilog and TaskProlog scripts.

use super::{Shell, count_events, get_documented_line, write_site_script};
use crate::{
    harness::{
        Node,
        cluster::Cluster,
        eventually,
        slurm::{Release, Slurm},
    },
    live::slurm::{assert_requeued, run_requeued},
    on_each_slurm,
};

on_each_slurm!(
    documented_lines_grant_and_requeue,
    job_option_form_keeps_the_gpus_that_slurm_chose,
    gpus_option_picks_gpus_where_slurm_counts_none,
    job_keeps_the_gpu_that_the_sites_task_prolog_gave_it,
    site_switches_over_under_running_jobs,
);

const SCRIPTS: [&str; 3] = ["Prolog", "Epilog", "TaskProlog"];

/// Starts a cluster whose three scripts do nothing. Its GPUs' minors are not in PCI order.
fn start_cluster(slurm: Slurm) -> Cluster {
    let node = Node::shuffled().with_kernel_module();
    let lines = SCRIPTS.map(|name| format!("{name}={}", node.script(name, "")));
    slurm.with_lines(&lines.join("\n")).start(node)
}

fn start_cluster_with_gres(release: Release) -> Cluster {
    start_cluster(Slurm::new(release).with_gres("gpu:4", "Name=gpu File=/dev/nvidia[0-3]"))
}

fn install_documented_lines(cluster: &Cluster, shell: Shell) {
    for name in SCRIPTS {
        write_site_script(cluster, shell, name, &get_documented_line("Slurm", shell, name));
    }
}

/// Submits an array whose tasks overlap until the file `end` exists. Returns the GPUs that they use.
fn start_array(cluster: &Cluster, task_count: usize, options: &str) -> Vec<usize> {
    let body = format!(
        "{} >>tasks; gpu-check >>tasks; echo >>started; until [ -e end ]; do sleep 0.1; done",
        cluster.probe()
    );
    let job = cluster.job("task.sh", &body);
    let tasks = cluster.user(&format!(
        "rm -f tasks end; : >started; sbatch --array 1-{task_count} -o out {options} {job} &&
         until [ $(wc -l <started) = {task_count} ]; do sleep 0.1; done; cat tasks"
    ));
    assert_eq!(
        tasks.text().matches("(Slurm) on node1: 1 GPU").count(),
        task_count,
        "{}",
        tasks.text()
    );
    let mut gpus = Vec::from_iter(cluster.seen(&tasks).into_iter().flat_map(|task| task.uses));
    gpus.sort();
    gpus
}

fn end_array(cluster: &Cluster) {
    cluster.user("touch end").ok();
    cluster.wait_until_no_job();
    cluster.wait_until_all_free();
}

fn submit_marker_job(cluster: &Cluster, options: &str) -> String {
    let sbatch = format!("rm -f ran; sbatch --parsable {options} --wrap 'touch ran'");
    cluster.user(&sbatch).ok().out.trim().to_owned()
}

/// Slurm's first GPU is the third in PCI order.
fn assert_job_waits_for_quarantined_gpu(cluster: &Cluster) {
    cluster.root("gpu-check quarantine 2 --reason fan").ok();
    let id = submit_marker_job(cluster, "--gres=gpu:1");
    assert_requeued(cluster, &id);
    cluster.user("test ! -e ran").ok();
    cluster.root("gpu-check resume 2; scontrol update nodename=node1 state=resume").ok();
    run_requeued(cluster, &id);
    cluster.user("test -e ran").ok();
}

fn documented_lines_grant_and_requeue(release: Release) {
    let cluster = start_cluster_with_gres(release);
    for shell in [Shell::Sh, Shell::Csh] {
        install_documented_lines(&cluster, shell);
        assert_eq!(start_array(&cluster, 2, "--gres=gpu:1"), [2, 3]);
        end_array(&cluster);
        assert_job_waits_for_quarantined_gpu(&cluster);
    }
}

fn job_option_form_keeps_the_gpus_that_slurm_chose(release: Release) {
    let cluster = start_cluster_with_gres(release);
    install_documented_lines(&cluster, Shell::Csh);
    let prolog = &Shell::Csh.list_eval_forms("--job $SLURM_JOB_ID --gpus 3")[0];
    write_site_script(&cluster, Shell::Csh, "Prolog", prolog);
    write_site_script(&cluster, Shell::Sh, "Epilog", "/usr/bin/gpu-epilog --job $SLURM_JOB_ID");
    assert_eq!(start_array(&cluster, 2, "--gres=gpu:1"), [2, 3]);
    assert_eq!(cluster.user("srun env").devices(), "");
    end_array(&cluster);
    assert_job_waits_for_quarantined_gpu(&cluster);
}

fn gpus_option_picks_gpus_where_slurm_counts_none(release: Release) {
    let cluster = start_cluster(Slurm::new(release));
    install_documented_lines(&cluster, Shell::Sh);
    let prolog = &Shell::Sh.list_eval_forms("--job $SLURM_JOB_ID --gpus 1")[0];
    write_site_script(&cluster, Shell::Sh, "Prolog", prolog);
    assert_eq!(start_array(&cluster, 4, ""), [0, 1, 2, 3]);

    let id = submit_marker_job(&cluster, "");
    assert_requeued(&cluster, &id);
    assert_ne!(cluster.user("srun touch ran").code, 0);
    cluster.user("test ! -e ran && touch end").ok();
    assert_eq!((cluster.drain_reason(), count_events(&cluster, "busy")), (None, 2));
    cluster.wait_until_all_free();
    run_requeued(&cluster, &id);
    cluster.user("test -e ran").ok();
}

fn site_switches_over_under_running_jobs(release: Release) {
    let cluster = start_cluster_with_gres(release);
    // CUDA takes Slurm's 0 and 1 for the first two GPUs in PCI order, which Slurm calls 2 and 3.
    assert_eq!(cluster.sbatch("earlier", "--gres=gpu:2", "").devices(), "0,1");
    write_site_script(&cluster, Shell::Sh, "TaskProlog", "echo export CUDA_VISIBLE_DEVICES=0");
    cluster.root("gpu-check setup slurm | sh").exits(1).says("/TaskProlog assigns GPUs itself");

    install_documented_lines(&cluster, Shell::Sh);
    assert_eq!(start_array(&cluster, 2, "--gres=gpu:1"), [2, 3]);
    // Slurm now frees its 0 and 1, whose GPUs the array is using.
    cluster.user("scancel 1").ok();
    eventually("its GPUs are released", || cluster.states() == "free free held held");
    let later = cluster.user(&format!("srun --gres=gpu:2 {}", cluster.probe())).ok();
    assert_eq!(cluster.seen(&later)[0].uses, [0, 1]);
    end_array(&cluster);
    assert_eq!(start_array(&cluster, 2, "--gres=gpu:1"), [2, 3]);
}

fn job_keeps_the_gpu_that_the_sites_task_prolog_gave_it(release: Release) {
    let slurm = Slurm::new(release).with_gres("gpu:4", "Name=gpu File=/dev/nvidia[2,3,0,1]");
    let cluster = start_cluster(slurm);
    assert_eq!(cluster.sbatch("plain", "--gres=gpu:1", "").devices(), "0");
    write_site_script(&cluster, Shell::Sh, "TaskProlog", "echo export CUDA_VISIBLE_DEVICES=1");
    assert_eq!(cluster.sbatch("earlier", "", "").devices(), "1");

    install_documented_lines(&cluster, Shell::Sh);
    let later = cluster.user(&format!("srun --gres=gpu:1 {}", cluster.probe())).ok();
    assert!(cluster.seen(&later)[0].uses[0] > 1, "{}", later.text());
}
