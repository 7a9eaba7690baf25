//! A live job's figures reach its output, `gpu-check why` and `gpu-check usage`, under each scheduler.

use serde_json::Value;

use crate::{
    harness::{
        Node, Run,
        cluster::Cluster,
        eventually,
        load::{PID, assert_near},
        slurm::{Release, Slurm},
    },
    on_each_slurm,
};

on_each_slurm!(slurm_tells_each_host, slurm_suspends_and_the_job_is_not_idle);

fn node() -> Node {
    let node =
        Node::new(gpu_hooks::driver::built_in::nvswitch(4)).with_kernel_module().with_loads();
    node.configure("job_summary = true");
    node.enable_accounting();
    node.check("init").ok();
    node
}

/// Three seconds' full use of the job's first GPU.
fn work(cluster: &Cluster) -> String {
    cluster.node.work_from_shell(0, (3.0, 100, 10 << 10))
}

/// The job's own start and end take a time that only its figures show.
#[track_caller]
fn assert_true_figures(cluster: &Cluster, id: &str, output: &Run) {
    let why = || cluster.user(&format!("gpu-check why --json '{id}'")).json()["used"].take();
    eventually("the figures reach the login node", || why()[0].is_object());
    let used = why()[0].take();
    let (seconds, percent) =
        (used["seconds"].as_f64().unwrap(), &used["gpus"][0]["utilization_percent"]);
    let bounds = [300.0 / (seconds + 1.0), (300.0 / (seconds - 1.0)).min(100.0)];
    assert_near(percent, (bounds[0] + bounds[1]) / 2.0, (bounds[1] - bounds[0]) / 2.0 + 1.0);
    let words = format!("{percent}% busy, peak 10 of 79.6 GiB");
    output.clone().says(&words).says("never used. Ask for 1 GPU");
    cluster
        .user(&format!("gpu-check why '{id}'"))
        .ok()
        .says("2 x H100")
        .says(&words)
        .says("never used");
    let usage = cluster.user("gpu-check usage --by job --json").ok().json();
    let is_it = |row: &&Value| row["job"].as_str().unwrap().starts_with(id);
    let row = usage["rows"].as_array().unwrap().iter().find(is_it).unwrap();
    assert_near(&row["used_hours"], 3.0 / 3600.0, 1.1 / 3600.0);
}

fn wait_for_summary(cluster: &Cluster, file: &str) -> Run {
    let read = || cluster.user(&format!("cat {file}"));
    eventually("the summary is in the file", || read().out.contains("gpu-epilog:"));
    read()
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn under_grid_engine() {
    let cell = Cluster::sge(node(), 1, "NONE");
    cell.set_up_sge("");
    cell.qsub("-l gpu=2", &work(&cell)).ok();
    assert_true_figures(&cell, "1", &wait_for_summary(&cell, "err"));

    cell.qsub("-l gpu=1 -j y", "printf data").ok();
    cell.wait_until_all_free();
    assert_eq!(cell.user("sleep 1; cat out").out, "data");

    cell.node.configure("job_summary = true\nidle_minutes = 1");
    cell.start_job("idler", "-l gpu=3 -e idler.err", "");
    // The sensor writes the state too, and may undo this.
    eventually("the login node sees idle cards", || {
        cell.node.let_pass(10);
        cell.user("sleep 1; gpu-check nodes").text().contains(" 3 for ")
    });
    // The sensor, or the next job's prolog, may be quicker to clean up than the job's watcher.
    cell.root("pkill -STOP -x gpu-prolog").ok();
    cell.end_job("idler");
    cell.wait_until_all_free();
    cell.root("pkill -CONT -x gpu-prolog").ok();
    wait_for_summary(&cell, "idler.err").says("job 3: 3 x H100").says("GPU 0-2 never used");
}

fn slurm(release: Release) -> Slurm {
    Slurm::new(release).with_gres("gpu:4", "Name=gpu File=/dev/nvidia[0-3]")
}

fn slurm_tells_each_host(release: Release) {
    let cluster = Slurm { nodes: 2, ..slurm(release) }.wired(node());
    let sbatch = |options: &str, body: &str| {
        let job = cluster.job("job.sh", body);
        let id =
            cluster.user(&format!("sbatch --parsable {options} {job}")).ok().out.trim().to_owned();
        cluster.wait_until_no_job();
        id
    };
    let id = sbatch("-w node1 --gres=gpu:2 -o out -e 'my %N %3j.err'", &work(&cluster));
    cluster.health_check();
    assert_true_figures(&cluster, &id, &wait_for_summary(&cluster, "'my node1 001.err'"));
    assert_eq!(cluster.user("cat out").out, "");

    let id = sbatch("--gres=gpu:1 --array 7 -e 'p%3a_%5A.%s.%%'", "printf unfinished >&2");
    let output = wait_for_summary(&cluster, &format!("p007_0000{id}.batch.%")).out;
    assert!(output.starts_with(&format!("unfinished\ngpu-epilog: job {id}_7: ")), "{output}");

    // A file that has the job's output may be its data, under any name.
    for options in [
        "-o data",
        "-o data -e data",
        "-o data -e ./data",
        "-o data -e alias",
        r"-o 'da\ta' -e data",
    ] {
        cluster.user("rm -f data; ln -sf data alias").ok();
        sbatch(&format!("--gres=gpu:1 {options}"), "printf result");
        assert_eq!(cluster.user("cat data").out, "result", "{options}");
    }
    cluster.user("srun --gres=gpu:1 -o data echo result").ok();
    cluster.wait_until_no_job();
    assert_eq!(cluster.user("cat data").out, "result\n");

    cluster.user("echo precious >x-b.out; touch -d yesterday x-b.out").ok();
    sbatch("--gres=gpu:1 -J a -e x-%x.out", "scontrol update job $SLURM_JOB_ID name=b");
    assert_eq!(cluster.user("cat x-b.out").out, "precious\n");

    // Root adds nothing to a file that the owner could not, and does not wait for a pipe.
    cluster.root("echo secret >lab/roots").ok();
    sbatch("--gres=gpu:1 -e link", "ln -sf ../../roots link");
    sbatch("--gres=gpu:1 -e pipe", "rm pipe; mkfifo pipe");
    assert_eq!(cluster.node.read("lab/roots"), "secret\n");
    assert_eq!(cluster.drain_reason(), None);

    let id = sbatch("-N 2 --gres=gpu:1 -e both", "srun true");
    wait_for_summary(&cluster, "both").says(" on node1: 1 x");
    cluster.health_check();
    cluster.root("nsenter --target $(cat lab/node2.pid) --uts --mount env -i SLURM_CONF=$SLURM_CONF SLURMD_NODENAME=node2 $PWD/etc/slurm/health").ok();
    cluster
        .user(&format!("gpu-check why {id}"))
        .ok()
        .says("2 x H100 80GB HBM3 on 2 hosts")
        .says("node2:");
}

fn slurm_suspends_and_the_job_is_not_idle(release: Release) {
    let cluster = slurm(release).with_lines("HealthCheckNodeState=IDLE").wired(node());
    cluster.root("gpu-check setup slurm --cluster --check").says("skips busy nodes");
    cluster.node.configure("idle_minutes = 1");
    cluster.sbatch("a", "--gres=gpu:1 --array 5", "");
    cluster.node.run_on(0, PID, 0.0, &[(9000.0, 0, 500)]);
    let idle_after_a_minute = || {
        cluster.node.let_pass(60);
        cluster.health_check();
        cluster.root("gpu-check status --json").json()["gpus"][0]["idle_seconds"].take()
    };
    assert!(idle_after_a_minute().is_u64());
    idle_after_a_minute();
    let event = cluster.root("gpu-check history -n 1 --json").json()["events"][0].take();
    assert_eq!((&event["job"], &event["name"]), (&"1".into(), &"1_5".into()));
    cluster.root("scontrol suspend 1").ok();
    assert_eq!(idle_after_a_minute(), Value::Null);
    cluster.root("scancel 1").ok();
}

mod torque {
    use super::*;

    #[test]
    #[ignore = "needs root and TORQUE_PREFIX"]
    fn under_torque_live() {
        let torque = Cluster::torque(node());
        crate::live::torque::wire(&torque);
        let id =
            torque.submit("job", "-l nodes=node1:ppn=1:gpus=2 -j n -e job.err", &work(&torque));
        assert_true_figures(&torque, &id, &wait_for_summary(&torque, "job.err"));
        torque.run_job("-l nodes=node1:ppn=1:gpus=1", "true");
        assert_eq!(torque.user("cat job.log").ok().out, "");
    }
}

mod pbs {
    use super::*;

    #[test]
    #[ignore = "needs root and PBS_PREFIX"]
    fn under_pbs_live() {
        let pbs = Cluster::pbs(node());
        let epilogue = pbs.node.script("epilogue", "echo the site was here");
        pbs.root(&format!("install -m 500 {epilogue} /var/spool/pbs/mom_priv/")).ok();
        crate::live::pbs::wire(&pbs);
        let id = pbs.submit("job", "-l select=1:ngpus=2:host=node1 -j n -e job.err", &work(&pbs));
        assert_true_figures(&pbs, &id, &wait_for_summary(&pbs, "job.err"));
        pbs.run_job("-l select=1:ngpus=1:host=node1", "true");
        assert_eq!(pbs.user("cat job.log").ok().out, "the site was here\n");

        // Once the site has a hook for the epilogue, ours has one too.
        pbs.root("echo 'import pbs' >site.py; qmgr -c 'create hook site event=execjob_epilogue'; qmgr -c 'import hook site application/x-python default site.py'").ok();
        crate::live::pbs::wire(&pbs);
        pbs.root("sleep 3");
        let id = pbs.submit("next", "-l select=1:ngpus=2:host=node1 -j n -e next.err", &work(&pbs));
        assert_true_figures(&pbs, &id, &wait_for_summary(&pbs, "next.err"));
        pbs.run_job("-l select=1:ngpus=1:host=node1", "true");
        assert_eq!(pbs.user("cat job.log").ok().out, "");
        assert_eq!(pbs.attribute(&id, "resources_used.gpus_used"), "");

        pbs.root("qmgr -c 'set hook site enabled=false'").ok();
        crate::live::pbs::wire(&pbs);
        pbs.root("qmgr -c 'list hook gpu_hooks'").ok().lacks("execjob_epilogue");
    }
}
