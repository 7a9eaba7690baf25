//! A GPU that Slurm chose, and that somebody is on.

use gpu_hooks::model::reading::Mode;

use super::{assert_requeued, assert_runs_on, four_cards, run_requeued, usual};
use crate::{
    harness::{
        cluster::Cluster,
        slurm::{Release, Slurm},
    },
    on_each_slurm,
};

on_each_slurm!(
    another_jobs_process_is_a_warning,
    a_small_outsider_is_a_warning_and_a_service_is_nothing,
    an_outsider_that_leaves_no_room_drains_the_node_until_it_has_gone,
    an_mps_server_stays_between_jobs,
    shards_share_and_a_job_that_slurm_has_forgotten_does_not,
);

/// Starts a process on nvidia0, which is Slurm's first GPU.
fn occupy(cluster: &Cluster, mib: u32) -> String {
    let (uuid, dir) = (cluster.node.uuid(2), cluster.node.dir());
    format!("setsid sleep 601 </dev/null >/dev/null 2>&1 & echo {uuid} {mib} >{dir}/lib/clients/$!")
}

fn another_jobs_process_is_a_warning(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster.sbatch("cpu", "", &occupy(&cluster, 70_000));
    cluster.health_check();
    let run = cluster.user("srun --gres=gpu:1 --comment=gpu_mode=exclusive echo ran").ok();
    assert_eq!(run.out, "ran\n");
    run.says("GPU 2: in use by pid").says("(sleep, user user1)").says("mode is not set");
    cluster.sbatch("batch", "--no-requeue --gres=gpu:4", "");
    cluster.user("cat batch.out").says("gpu-prolog: GPU 2: in use by pid");
    assert_eq!(cluster.drain_reason(), None);
}

fn a_small_outsider_is_a_warning_and_a_service_is_nothing(release: Release) {
    let cluster = usual(release).wired(four_cards());
    let service = format!("setpriv --reuid daemon sh -c '{}'", occupy(&cluster, 28));
    cluster.root(&format!("{service}; gpu-check health")).ok();
    assert_runs_on(&cluster, "--gres=gpu:1", "nvidia0").lacks("in use");

    // One from a login, and one that a job leaves behind.
    cluster.user(&occupy(&cluster, 300)).ok();
    cluster
        .user(&format!(
            "srun --gres=gpu:1 sh -c '(sleep 602 & echo {} 300 >{}/lib/clients/$!) >&- 2>&-'",
            cluster.node.uuid(2),
            cluster.node.dir()
        ))
        .ok();
    cluster.wait_until_no_job();
    cluster.health_check();
    assert_runs_on(&cluster, "--gres=gpu:1", "nvidia0").says("(sleep, user user1) and 1 more");
    assert_eq!(cluster.drain_reason(), None);
}

fn an_outsider_that_leaves_no_room_drains_the_node_until_it_has_gone(release: Release) {
    let cluster = usual(release).wired(four_cards());
    cluster
        .user(&format!("{}; sbatch --gres=gpu:1 --wrap 'touch ran'", occupy(&cluster, 40_000)))
        .ok();
    assert_requeued(&cluster, "1");
    cluster.health_check();
    assert!(cluster.drain_reason().unwrap().contains("40000 MiB in use by pid"));
    cluster.user("pkill -f '^sleep 601'").ok();
    cluster.health_check();
    run_requeued(&cluster, "1");

    cluster.node.set(2, |it| it.mode = Some(Mode::ExclusiveProcess));
    cluster.user(&format!("test -e ran && {{ {}; }}", occupy(&cluster, 300))).ok();
    cluster.health_check();
    assert!(cluster.drain_reason().unwrap().contains("its only context is in use by pid"));
}

fn an_mps_server_stays_between_jobs(release: Release) {
    let site = usual(release)
        .with_gres("gpu:4,mps:400", "Name=gpu File=/dev/nvidia[0-3]\nName=mps Count=400");
    let node = four_cards();
    node.configure("default_mode = \"shared\"");
    let cluster = site.wired(node);
    // As Slurm's sample Prolog leaves it: in exclusive mode, with a server under the last job's user.
    cluster.node.set(2, |it| it.mode = Some(Mode::ExclusiveProcess));
    cluster.user(&occupy(&cluster, 30)).ok();
    cluster.health_check();
    cluster.sbatch("first", "--gres=mps:50", "");
    let second =
        cluster.user("srun --gres=mps:50 sh -c 'env; gpu-check'").lacks("gpu-prolog").lacks("kill");
    assert_eq!(second.variable("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"), "50");
    assert_eq!(cluster.node.cards(&second), [2]);
    assert_eq!(
        (cluster.drain_reason(), cluster.node.reading(2).mode),
        (None, Some(Mode::ExclusiveProcess))
    );
    cluster.root("gpu-check health").ok();
}

fn shards_share_and_a_job_that_slurm_has_forgotten_does_not(release: Release) {
    let site = Slurm::new(release)
        .with_gres("gpu:1,shard:2", "Name=gpu File=/dev/nvidia0\nName=shard Count=2");
    let cluster = site.wired(four_cards());
    // It would lock the second job out.
    cluster.sbatch("first", "--gres=shard:1 --comment=gpu_mode=exclusive", &occupy(&cluster, 2000));
    cluster.user("cat first.out").says("the mode is not set");
    assert_eq!(cluster.sbatch("second", "--gres=shard:1", "").devices(), "2");
    assert_eq!(cluster.node.reading(2).mode, Some(Mode::Shared));
    assert_eq!(cluster.states(), "free free shared free");

    cluster.root("printf '#!/bin/sh\n' >etc/slurm/epilog; scancel --user user1").ok();
    cluster.wait_until_no_job();
    assert_eq!(cluster.states(), "free free shared free");
    cluster.sbatch("third", "--gres=gpu:1", "");
    assert_eq!(cluster.states(), "free free held free");
}
