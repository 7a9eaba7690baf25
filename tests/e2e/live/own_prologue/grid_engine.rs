//! A queue's prolog and epilog scripts.

use super::{Shell, count_events, get_documented_line, list_fenced_gpus, write_site_script};
use crate::harness::{Cgroups, Node, checkout::readme_block, cluster::Cluster, eventually};

/// Starts a cell with four GPUs and no GPU resource, whose queue runs `prolog` and `epilog`.
fn start_cell() -> Cluster {
    let cell = Cluster::sge(Node::shuffled().in_cgroup(Cgroups::Native), 1, "none");
    install_scripts(&cell, Shell::Sh, "", "");
    cell.root("for hook in prolog epilog; do qconf -mattr queue $hook root@$PWD/$hook all.q; done")
        .ok();
    cell
}

fn add_gpu_resource(cell: &Cluster) {
    cell.root(
        "{ qconf -sc; echo 'gpu gpu INT <= YES YES 0 0'; } >complexes; qconf -Mc complexes &&
         qconf -mattr exechost complex_values gpu=4 node1",
    )
    .ok();
}

fn install_scripts(cell: &Cluster, shell: Shell, prolog: &str, epilog: &str) {
    write_site_script(cell, shell, "prolog", prolog);
    write_site_script(cell, shell, "epilog", epilog);
}

/// Submits an array of four tasks, which overlap, while GPU 2 is quarantined. The last must be
/// requeued until the GPU is back.
#[track_caller]
fn assert_array_gets_distinct_gpus(cell: &Cluster, options: &str) {
    let body = format!(
        "{} >>tasks; gpu-check >>tasks; echo >>started
         until [ $(wc -l <started) = 4 ]; do sleep 0.1; done",
        cell.probe()
    );
    let job = cell.job("task.sh", &body);
    let earlier_count = count_events(cell, "busy");
    cell.root("gpu-check quarantine 2 --reason fan").ok();
    cell.user(&format!("rm -f tasks out; : >started; qsub -t 1-4 -o out -e err {options} {job}"))
        .ok();
    eventually("a task is rejected twice", || count_events(cell, "busy") >= earlier_count + 2);
    let wait =
        |count| format!("until [ $(wc -l <started) -ge {count} ]; do sleep 0.1; done; cat tasks");
    assert_eq!(list_fenced_gpus(cell, &cell.user(&wait(3))), [0, 1, 3]);
    cell.assert_no_queue_in_error();

    cell.root("gpu-check resume 2").ok();
    let tasks = cell.user(&wait(4));
    assert_eq!(list_fenced_gpus(cell, &tasks), [0, 1, 2, 3]);
    assert_eq!(tasks.text().matches("(Grid Engine) on node1: 1 GPU, fenced").count(), 4);
    cell.wait_until_all_free();
    assert_eq!(cell.user("cat out").ok().out, "");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn readme_lines_give_an_array_distinct_gpus_and_requeue_for_a_quarantine() {
    let cell = start_cell();
    let block = readme_block("\"$JOB_ID\"");
    let [prolog, epilog] = Vec::from_iter(block.lines())[..] else { panic!("{block}") };
    install_scripts(&cell, Shell::Sh, prolog, epilog);
    // With `--gpus`, the node need not be able to query qmaster.
    cell.node.configure("[sge]\nqstat = \"/bin/false\"");
    assert_array_gets_distinct_gpus(&cell, "");
    for (label, line) in [("prolog", prolog), ("epilog", epilog)] {
        assert!(line.starts_with(&get_documented_line("Giving the number", Shell::Sh, label)));
    }
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn documented_lines_grant_and_requeue() {
    let cell = start_cell();
    add_gpu_resource(&cell);
    for shell in [Shell::Sh, Shell::Csh] {
        let [prolog, epilog] =
            ["prolog", "epilog"].map(|label| get_documented_line("Grid Engine", shell, label));
        install_scripts(&cell, shell, &prolog, &epilog);
        assert_array_gets_distinct_gpus(&cell, "-l gpu=1");
        assert_eq!(cell.fenced_cards(&cell.qsub("", &cell.probe()).ok()), [[0; 0]]);
    }
}

/// Each prolog form is paired with the other epilog form.
fn check_other_forms(shell: Shell) {
    let cell = start_cell();
    add_gpu_resource(&cell);
    let options = "--job $JOB_ID --gpus 1 --pid $$";
    for (prolog, epilog) in [
        (&shell.list_eval_forms(options)[1], "sge"),
        (&shell.list_eval_forms("sge")[0], "--job $JOB_ID"),
        (&format!("/usr/bin/gpu-prolog {options}"), "--job other"),
    ] {
        install_scripts(&cell, shell, prolog, &format!("/usr/bin/gpu-epilog {epilog}"));
        assert_array_gets_distinct_gpus(&cell, "-l gpu=1");
    }
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn other_sh_forms_grant_and_requeue() {
    check_other_forms(Shell::Sh);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn other_csh_forms_grant_and_requeue() {
    check_other_forms(Shell::Csh);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn script_gets_uuids_and_job_gets_its_name() {
    let cell = start_cell();
    let prolog = format!(
        "eval \"$(/usr/bin/gpu-prolog --job train --gpus 1)\"; echo $CUDA_VISIBLE_DEVICES >{}/seen",
        cell.node.dir()
    );
    install_scripts(&cell, Shell::Sh, &prolog, "");
    cell.start_job("first", "", "");
    let second = cell.start_job("second", "", "gpu-check env --job train >exports");
    assert_eq!(cell.node.read("seen").trim(), cell.node.uuid(1));
    assert_eq!([cell.node.cards(&second), cell.node.cards(&cell.user("cat exports"))], [[1], [1]]);

    cell.root("gpu-check env --job train").exits(2).says("several jobs have the name");
    cell.root("gpu-epilog --job 1").denied(69, "job 1 is still running");
    cell.end_job("first");
    eventually("the ended job is released", || cell.root("gpu-epilog --job 1").code == 0);
    assert_eq!(cell.states(), "free held free free");

    // A call from inside a job is a manual one.
    let own_state = "--simulate k20c-2 --state-dir $PWD/own-state";
    let program = cell.node.path("bin/gpu-prolog").display().to_string();
    let run = cell.qsub("", &format!("{program} {own_state} --job inner --gpus 2")).ok();
    assert_eq!(run.variable("GPU_HOOKS_JOB"), "inner");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn invalid_request_holds_the_job_and_unprivileged_prolog_is_explained() {
    let cell = start_cell();
    install_scripts(&cell, Shell::Csh, "/usr/bin/gpu-prolog --job $JOB_ID --gpus $COUNT", "");
    let job = cell.job("job.sh", "touch ran");
    cell.user(&format!("qsub -v COUNT=9 {job}")).ok();
    eventually("the job is held", || cell.user("qstat").out.contains("Eqw"));
    cell.user("qstat -j 1").says("job 1 wants 9 GPUs");
    cell.assert_no_queue_in_error();

    cell.root("qconf -mattr queue prolog sgeadmin@$PWD/prolog all.q").ok();
    install_scripts(&cell, Shell::Sh, "/usr/bin/gpu-prolog --job $JOB_ID --gpus 1", "");
    cell.user(&format!("qsub -e err {job}; until grep -s gpu-prolog err; do sleep 0.1; done"))
        .says("write root@ before their paths");
    cell.user("test ! -e ran").ok();
}

const LOCK_DIRECTORY_PROLOG: &str = r#"for id in 0 1 2 3; do
    if mkdir /dev/shm/lock-gpu$id; then
        echo CUDA_VISIBLE_DEVICES=$id >>$SGE_JOB_SPOOL_DIR/environment
        exit 0
    fi
done
exit 1"#;

#[test]
#[ignore = "needs root and Grid Engine"]
fn site_switches_over_under_a_running_job() {
    let cell = start_cell();
    add_gpu_resource(&cell);
    write_site_script(&cell, Shell::Sh, "pick", LOCK_DIRECTORY_PROLOG);
    install_scripts(&cell, Shell::Sh, &format!("{}/pick", cell.node.dir()), "");
    assert_eq!(cell.start_job("earlier", "-l gpu=1", "").devices(), "0");

    let settings = cell.root("qconf -sconf; qconf -sconfl; qconf -sc; ls etc").out;
    for part in ["", "--node", "--cluster"] {
        cell.root(&format!("gpu-check setup sge {part} | sh"))
            .exits(1)
            .says("/pick assigns GPUs itself")
            .says("line 6: echo CUDA_VISIBLE_DEVICES=$id");
    }
    assert_eq!(cell.root("qconf -sconf; qconf -sconfl; qconf -sc; ls etc").out, settings);
    let has_problem = |code: &str| {
        cell.root("gpu-check setup sge --check --json").traps().contains(&code.to_owned())
    };
    assert!(has_problem("site_assigns_gpus"));
    cell.root("mv prolog away; gpu-check setup sge --cluster | sh")
        .exits(1)
        .says("is not on this host");

    install_scripts(&cell, Shell::Sh, "/usr/bin/gpu-prolog sge", "/usr/bin/gpu-epilog sge");
    assert!(!has_problem("site_assigns_gpus"));
    assert_eq!(list_fenced_gpus(&cell, &cell.qsub("-l gpu=3", &cell.probe())), [1, 2, 3]);
    // The site's lines may stay when `setup` follows.
    cell.set_up_sge("");
    assert_eq!(list_fenced_gpus(&cell, &cell.qsub("-l gpu=3", &cell.probe())), [1, 2, 3]);
    cell.end_job("earlier");
    cell.wait_until_all_free();
    assert_eq!(list_fenced_gpus(&cell, &cell.qsub("-l gpu=4", &cell.probe())), [0, 1, 2, 3]);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn test_job_finds_a_script_that_fails_only_for_concurrent_jobs() {
    let cell = start_cell();
    // It is right for one job, and the search for assignments does not find it.
    let prolog =
        "mkdir /dev/shm/first || echo CUDA_VISIBLE_DEVICE'S=' >>$SGE_JOB_SPOOL_DIR/environment";
    install_scripts(&cell, Shell::Sh, prolog, "rmdir /dev/shm/first || true");
    cell.set_up_sge("");
    cell.root("gpu-check setup sge --check --test-job=user1")
        .exits(2)
        .says("A job with 1 H100 80GB HBM3 on node1 was told of, and could open, just")
        .says("Each of two concurrent jobs with 1 GPU on node1 was told of other GPUs");
}
