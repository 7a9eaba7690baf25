//! An upgrade in place: the last release wires the node and starts jobs, today's programs then
//! replace its own, and its scripts stay until `setup` is run again. `scripts/test` builds it.

use gpu_hooks::model::reading::Mode;
use serde_json::json;

use crate::{
    harness::fake_mom::Mom,
    harness::{
        Cgroups, Node,
        cluster::Cluster,
        eventually,
        slurm::{Release, Slurm},
    },
    live::grid_engine::shepherd,
};

fn released_node(name: &str) -> Node {
    let node = Node::named(name);
    node.install_release();
    node
}

#[test]
#[ignore = "needs root, Grid Engine and the last release"]
fn under_grid_engine() {
    let cell = shepherd::cell(released_node("m2070-3"), "");
    let old = cell.start_job("old", "-l gpu=2,gpu_mode_exclusive", "");
    cell.node.upgrade();
    let new = cell.qsub("-l gpu=1", "env; gpu-check").ok().says("1 GPU, fenced");
    assert_eq!([cell.node.cards(&old), cell.node.cards(&new)], [vec![0, 1], vec![2]]);

    cell.start_job("between", "-l gpu=1", "");
    cell.set_up_sge("");
    cell.root("gpu-check setup sge --check").ok();
    assert!(cell.user("gpu-check nodes --json").json()["nodes"][0]["model"].is_string());
    assert_eq!(cell.states(), "held held held");
    cell.end_job("old");
    cell.end_job("between");
    cell.wait_until_all_free();
    assert_eq!(cell.node.reading(0).mode, Some(Mode::Shared));
    assert_eq!(cell.qsub("-l gpu=3", "env").devices(), "0,1,2");
    cell.assert_no_queue_in_error();
}

fn is_drained(cluster: &Cluster) -> bool {
    cluster.root("sinfo --noheader --format %T").out.contains("drain")
}

#[test]
#[ignore = "needs root, Slurm and the last release"]
fn under_slurm() {
    let cluster = Slurm::new(Release::Installed).wired(released_node("m2070-3"));
    let step = "(until [ -e go ]; do sleep 0.1; done; srun env >step.new; mv step.new step) &";
    let old = cluster.sbatch("old", "--gres=gpu:2 --comment=gpu_mode=exclusive", step);
    cluster.node.upgrade();
    let later_step = cluster.user("touch go; until [ -e step ]; do sleep 0.1; done; cat step");
    assert_eq!([old.devices(), later_step.devices()], ["0,1", "0,1"]);
    assert_eq!(cluster.node.cards(&cluster.user("srun --gres=gpu:1 env")), [2]);
    assert_eq!(cluster.user("srun env").devices(), "");

    let health = "SLURMD_NODENAME=node1 etc/slurm/health";
    cluster.root(&format!("gpu-check quarantine 2 --reason fan; {health}")).ok();
    assert!(is_drained(&cluster));
    cluster.root(&format!("gpu-check resume 2; {health}")).ok();
    assert!(!is_drained(&cluster));

    cluster.root("gpu-check setup slurm | sh && gpu-check setup slurm --check").ok();
    eventually("only the old job is left", || cluster.states() == "held held free");
    cluster.user("scancel --name old").ok();
    cluster.wait_until_all_free();
    assert_eq!(cluster.node.reading(0).mode, Some(Mode::Shared));
    assert_eq!(cluster.user("srun --gres=gpu:3 env").devices(), "0,1,2");
}

#[test]
#[ignore = "needs root and the last release"]
fn under_torque() {
    let mom = Mom::new(released_node("k20c-2").in_cgroup(Cgroups::Native), "torque");
    let dir = mom.node.dir();
    std::thread::scope(|scope| {
        let wait = format!("touch {dir}/started; until [ -e {dir}/end ]; do sleep 0.05; done");
        let mom = &mom;
        scope.spawn(move || mom.torque_job("1.node1", "gres=gpu", &[], "", &wait));
        eventually("the job runs", || mom.node.path("started").exists());
        mom.node.upgrade();
        let new = mom.torque_job("2.node1", "gres=gpu", &[], "", "env");
        mom.node.write("end", "");
        assert_eq!((new.devices().as_str(), mom.node.cards(&new)), ("0", vec![1]));
    });
    mom.epilogue("1.node1");
    assert_eq!(mom.node.states(), "free free");
    mom.node.shell("gpu-check quarantine 0 --reason fan; etc/torque/node-check").says("ERROR");
}

#[test]
#[ignore = "needs root and the last release"]
fn under_pbs() {
    let mom = Mom::new(released_node("m2070-3").in_cgroup(Cgroups::Native), "pbs");
    mom.hook(json!({ "type": "begin", "exec_vnode": "(node1:ngpus=2)" }));
    mom.node.upgrade();
    let (launched, job) = mom.launch("(node1:ngpus=2)", json!({}));
    assert_eq!(launched["env"]["CUDA_VISIBLE_DEVICES"], "0\\,1");
    assert_eq!(job.variable("OPENS"), "0,1");
    mom.hook(json!({ "type": "end" }));
    assert_eq!(mom.node.states(), "free free free");

    // The release's hook still gets a grant that avoids a quarantined GPU.
    mom.node.check("quarantine 1 --reason fan").ok();
    mom.hook(json!({ "type": "begin", "exec_vnode": "(node1:ngpus=2)" }));
    assert_eq!(mom.node.states(), "held quarantined held");
}

#[test]
#[ignore = "needs root, Grid Engine and the last release"]
fn own_prolog_of_the_release_has_its_manual_grant_released() {
    let cell = Cluster::sge(released_node("m2070-3").in_cgroup(Cgroups::Native), 1, "none");
    for (hook, options) in [("prolog", "--gpus 1"), ("epilog", "")] {
        let call = cell.node.call(&format!("gpu-{hook}"));
        let script =
            cell.node.script(hook, &format!("eval \"$({call} --job sge-$JOB_ID {options})\""));
        cell.root(&format!("qconf -mattr queue {hook} root@{script} all.q")).ok();
    }
    cell.start_job("old", "", "");
    cell.node.upgrade();
    cell.start_job("new", "", "");
    assert_eq!(cell.states().matches("held").count(), 2);
    cell.end_job("new");
    cell.end_job("old");
    cell.wait_until_all_free();
}

#[test]
#[ignore = "needs root and the last release"]
fn pbs_node_that_the_release_took_offline_comes_back() {
    let mom = Mom::new(released_node("k20c-2").in_cgroup(Cgroups::Native), "pbs");
    mom.server_has(&[("node1", 2)], &[]);
    mom.node.check("quarantine 1 --reason fan").ok();
    let begin = |_| mom.hook(json!({ "type": "begin", "exec_vnode": "(node1:ngpus=2)" }));
    let comment = (0..5).map(begin).collect::<Vec<_>>()[4]["vnode"]["comment"].take();
    let vnode = json!({ "Mom": "node1", "state": "offline", "comment": comment });
    let listing = json!({ "nodes": { "node1": vnode } });
    mom.node.script("mom/bin/pbsnodes", &format!("echo '{listing}'"));
    mom.node.upgrade();
    mom.node.check("resume 1").ok();
    assert_eq!(mom.hook(json!({ "type": "periodic" }))["vnode"]["state"], 0);
}
