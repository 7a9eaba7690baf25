//! The hooks cost a healthy Slurm site no line, no running job and no load.

use super::{assert_requeued, four_cards, usual};
use crate::{
    harness::{cluster::Cluster, site_edits::SiteFile, slurm::Release},
    on_each_slurm,
};

on_each_slurm!(
    a_disabled_health_check_stays_disabled,
    a_job_that_has_started_is_not_stopped_for_its_owners_process,
    a_callers_squeue_filters_do_not_apply,
    a_container_variable_agrees_with_cuda,
    no_request_fetches_every_job_or_node,
);

#[test]
#[ignore = "needs root and Slurm"]
fn no_edit_of_slurm_conf_loses_a_line() {
    let cluster = usual(Release::Installed).with_lines("Prolog=/bin/true").start(four_cards());
    cluster.root("gpu-check setup slurm --node | sh").ok();
    let run_setup =
        |action: &str| cluster.root(&format!("gpu-check setup slurm --cluster | sh -s {action}"));
    let make_line = |number| format!("PartitionName=extra{number} Nodes=node1");
    SiteFile { node: &cluster.node, path: "lab/slurm.conf", make_line, run_setup: &run_setup }
        .assert_no_edit_loses_a_line();
}

fn a_disabled_health_check_stays_disabled(release: Release) {
    let node = four_cards();
    let stale = node.script("stale-check", &format!("touch {}/ran", node.dir()));
    let site = usual(release).with_lines(&format!("HealthCheckProgram={stale}"));
    let mut cluster = site.start(node);
    cluster.root("sed -i /^HealthCheckInterval/d $SLURM_CONF; rm -f ran").ok();
    cluster.restart();
    for _ in 0..2 {
        cluster.set_up_slurm("");
        cluster.health_check();
    }
    assert!(!cluster.node.path("ran").exists());
}

/// Without `PrologFlags=Alloc`, node2's Prolog runs only at the job's first step there.
fn a_job_that_has_started_is_not_stopped_for_its_owners_process(release: Release) {
    let mut site = usual(release);
    site.nodes = 2;
    let cluster = site.wired(four_cards());
    let step = "(until [ -e go ]; do sleep 0.1; done; srun -N 2 true; echo $? >step.new; mv step.new step) &";
    cluster.sbatch("job", "-N 2 --gres=gpu:1", step);
    // As from an ssh login, on the job's own GPU.
    let (uuid, directory) = (cluster.node.uuid(2), cluster.node.dir());
    cluster
        .user(&format!(
            "setsid sleep 600 <&- >&- 2>&- & echo {uuid} 30000 >{directory}/lib/clients/$!"
        ))
        .ok();
    let status = cluster.user("sleep 2; touch go; until [ -e step ]; do sleep 0.1; done; cat step");
    assert_eq!(status.out, "0\n");
    cluster
        .root("scontrol show job 1; sinfo")
        .says("JobState=RUNNING")
        .says("Restarts=0")
        .lacks("drain");
}

#[test]
#[ignore = "needs root and Slurm"]
fn newer_slurm_with_force_requeue_on_fail_lets_the_job_wait() {
    let site = usual(Release::Newer).with_lines("PrologFlags=ForceRequeueOnFail\nJobRequeue=0");
    let cluster = site.wired(four_cards());
    cluster.node.set(2, |it| it.remap_pending = Some(true));
    cluster.user("sbatch --gres=gpu:1 --wrap true").ok();
    assert_requeued(&cluster, "1");
}

fn a_callers_squeue_filters_do_not_apply(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster.user("sbatch --hold --gres=gpu:1 --wrap true").ok();
    cluster.user("SQUEUE_USERS=root SQUEUE_PARTITION=none gpu-check why 1").says("It is held");
}

fn a_container_variable_agrees_with_cuda(release: Release) {
    let cluster = usual(release).wired(four_cards());
    let run = cluster.user("NVIDIA_VISIBLE_DEVICES=all srun --gres=gpu:1 env").ok();
    let uuid = cluster.node.uuid(2);
    assert_eq!([run.devices(), run.variable("NVIDIA_VISIBLE_DEVICES")], [uuid.clone(), uuid]);
}

/// Returns the controller's count of requests for one or all of its jobs or nodes, by type.
pub fn count_queries(cluster: &Cluster) -> Vec<(String, u32)> {
    let statistics = cluster.root("sdiag").ok().out;
    let parse_line = |line: &str| {
        let name = line.split_whitespace().next()?;
        let count = line.split_once("count:")?.1.split_whitespace().next()?.parse().ok()?;
        let is_query =
            ["REQUEST_FED_INFO", "REQUEST_JOB_INFO", "REQUEST_NODE_INFO", "REQUEST_UPDATE"];
        is_query.iter().any(|prefix| name.starts_with(prefix)).then(|| (name.to_owned(), count))
    };
    statistics.lines().filter_map(parse_line).filter(|(_, count)| *count > 0).collect()
}

fn no_request_fetches_every_job_or_node(release: Release) {
    let cluster = usual(release).wired(four_cards().with_loads());
    cluster.user("srun --gres=gpu:1 true").ok();
    cluster.wait_until_no_job();
    cluster.health_check();

    cluster.root("sdiag --reset").ok();
    cluster.user("srun --gres=gpu:1 true").ok();
    cluster.wait_until_all_free();
    assert_eq!(count_queries(&cluster), []);

    cluster.sbatch("idle", "--gres=gpu:1", "");
    cluster.node.let_pass(60);
    cluster.health_check();
    cluster.root("gpu-check quarantine 3 --reason fan").ok();
    cluster.health_check();
    let queries = count_queries(&cluster);
    let is_small = |(name, _): &(String, u32)| name.ends_with("_SINGLE") || name.contains("UPDATE");
    assert!(!queries.is_empty() && queries.iter().all(is_small), "{queries:?}");
}
