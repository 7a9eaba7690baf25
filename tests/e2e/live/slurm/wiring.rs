//! What `setup` does to a Slurm site.

use super::{assert_runs_on, four_cards, usual};
use crate::{
    harness::{
        Node,
        cluster::Cluster,
        eventually,
        slurm::{Release, Slurm},
    },
    on_each_slurm,
};

on_each_slurm!(gpus_are_listed_only_where_slurm_takes_the_lines, the_sites_scripts_run_as_they_did);

#[test]
#[ignore = "needs root and Slurm"]
fn setup_chains_the_sites_scripts_and_undoes_itself() {
    let node = Node::named("k20c-2");
    let prolog = node.script("site-prolog", &format!("echo ran >{}/site", node.dir()));
    let task_prolog = node.script("site-task-prolog", "echo export SITE=yes");
    let lines = format!("Prolog={prolog}\ntaskprolog={task_prolog}\nPrologEpilogTimeout=20");
    let mut cluster = Slurm::new(Release::Installed).with_lines(&lines).start(node);
    let traps = cluster.root("gpu-check setup slurm --check --json").traps();
    assert_eq!(traps[3..], ["time_limit", "unfenced", "count", "no_task_prolog"]);
    let before = cluster.node.read("lab/slurm.conf");
    cluster.set_up_slurm("");
    cluster.root("sh setup.sh && gpu-check setup slurm | sh && gpu-check setup slurm --check").ok();
    assert_eq!(cluster.node.read("lab/gres.conf").matches("File=").count(), 2);
    let run = cluster.user("srun --gres=gpu:1 env");
    assert_eq!(
        [run.variable("GPU_HOOKS_JOB"), run.variable("SITE"), cluster.node.read("site")],
        ["1", "yes", "ran\n"]
    );

    cluster.root("sh setup.sh undo && [ ! -e lab/gres.conf ]").ok();
    assert_eq!(cluster.node.read("lab/slurm.conf"), before);
    cluster
        .root("sed -i 's/ Features=/ Gres=gpu:2&/' $SLURM_CONF; echo GresTypes=gpu >>$SLURM_CONF")
        .ok();
    cluster.node.write("lab/gres.conf", "Name=gpu File=/dev/nvidia[0-1]\n");
    cluster.restart();
    cluster.sbatch("unhooked", "--gres=gpu:1", "").lacks("GPU_HOOKS");
    assert!(
        cluster
            .root("gpu-check setup slurm --check --json")
            .traps()
            .contains(&"no_grant".to_owned())
    );
}

/// Of pyxis there is only its option here. It runs TaskProlog inside the container.
fn a_site_with_pyxis_gets_no_task_prolog(release: Release) {
    let mut cluster = usual(release).fenced().wired(four_cards());
    cluster.node.script(
        "path/srun",
        "[ $1 != --help ] || echo '  --container-image=IMAGE'; exec /usr/bin/srun \"$@\"",
    );
    assert_eq!(cluster.root("gpu-check setup slurm --check --json").traps(), ["pyxis"]);
    cluster.root("gpu-check setup slurm | sh").ok().says("pyxis");
    cluster.restart();
    cluster.root("scontrol show config").says("TaskProlog = (null)");
    cluster.root("gpu-check setup slurm --check").ok();
    assert_runs_on(&cluster, "--gres=gpu:1", "nvidia0");

    // Now nothing corrects Slurm's numbers, and nothing fences.
    cluster.root("sed -i s/Devices=yes/Devices=no/ lab/cgroup.conf").ok();
    cluster.restart();
    assert_eq!(
        cluster.root("gpu-check setup slurm --check --json").traps(),
        ["unfenced", "numbering"]
    );
}

fn gpus_are_listed_only_where_slurm_takes_the_lines(release: Release) {
    let cluster = Slurm::new(release).wired(four_cards());
    assert_eq!(assert_runs_on(&cluster, "--gres=gpu:1", "nvidia2").devices(), "0");
    drop(cluster);

    // Our lines have no Type, so Slurm would not take them.
    let cluster = Slurm::new(release).start(four_cards());
    cluster
        .root("sed -i 's/ Features=/ Gres=gpu:h100:4&/' $SLURM_CONF; echo '# ours' >lab/gres.conf")
        .ok();
    cluster.root("gpu-check setup slurm | sh").ok().says("Slurm has no device file");
    assert_eq!(cluster.node.read("lab/gres.conf"), "# ours\n");
}

fn the_sites_scripts_run_as_they_did(release: Release) {
    let node = four_cards();
    node.write("site/common.sh", &format!("log={}/ran\n", node.dir()));
    node.script("site/both", "set -e; . ${0%/*}/common.sh; echo ${0##*/} >>$log");
    node.shell("ln -s both site/before; ln -s both site/after").ok();
    let dir = node.dir().to_owned();
    let lines = format!("Prolog = {dir}/site/before\nEpilog=\"{dir}/site/after\"");
    let mut cluster = usual(release).with_lines(&lines).wired(node);
    cluster.user("srun --gres=gpu:1 true").ok();
    cluster.wait_until_no_job();
    assert_eq!(cluster.node.read("ran"), "before\nafter\n");

    // A pattern, in a file that is included by one that is included, on a line that is continued.
    cluster
        .node
        .shell(
            "mkdir site/all; cd site/all; ln -s ../common.sh .; ln -s ../both 1; ln -s ../both 2",
        )
        .ok();
    cluster.node.write("lab/outer.conf", "Include inner.conf\n");
    let mut inner = format!("MinJobAge=301\nprolog=\\\n{dir}/site/all/[12] # all of them\n");
    if release == Release::Newer {
        cluster.node.script("lab/relative", &format!("echo relative >>{dir}/ran"));
        inner += "Prolog=relative\n";
    }
    cluster.node.write("lab/inner.conf", &inner);
    cluster.root("sh setup.sh undo; sed -i /^Prolog/d $SLURM_CONF; echo include outer.conf >>$SLURM_CONF").ok();
    let ran = |cluster: &mut Cluster| {
        cluster.restart();
        cluster.node.write("ran", "");
        let job = cluster.user("srun --gres=gpu:1 env").ok();
        cluster.wait_until_no_job();
        (cluster.node.read("ran"), job.out.contains("GPU_HOOKS_JOB"))
    };
    let (unwired, _) = ran(&mut cluster);
    assert!(unwired.contains('1') && unwired.contains('2'));
    cluster.root("sh setup.sh").exits(1).says("has changed since this script was printed");
    cluster.root("gpu-check setup slurm >setup.sh && sh setup.sh").ok();
    assert_eq!(ran(&mut cluster), (unwired, true));
    cluster
        .root("scontrol show config && gpu-check setup slurm --check")
        .ok()
        .says("MinJobAge = 301");
    cluster
        .root("rm etc/slurm/site-epilog; gpu-check setup slurm --check")
        .exits(2)
        .says("would not run the site's own");
    cluster.root("sh setup.sh undo").ok();
    assert_eq!(cluster.node.read("lab/inner.conf"), inner);
}

#[test]
#[ignore = "needs root and Slurm"]
fn newer_slurm_wires_a_node_by_its_own_name_and_names_one_that_is_invalid() {
    let mut cluster = Slurm::new(Release::Newer).start(four_cards());
    cluster.root("sed -i 's/^NodeName=node1/NodeName=gpu01 NodeHostname=node1/' $SLURM_CONF").ok();
    cluster.restart();
    cluster.set_up_slurm("");
    assert_eq!(cluster.node.read("lab/gres.conf").matches("NodeName=gpu01 ").count(), 4);
    cluster.root("gpu-check setup slurm --check --test-job=user1").ok().says("on gpu01 was told");

    cluster.root("sed -i s/Gres=gpu:4/Gres=gpu:5/ $SLURM_CONF; scontrol reconfigure").ok();
    eventually("it is invalid", || cluster.root("sinfo").out.contains("inval"));
    cluster
        .root("gpu-check setup slurm --cluster --check")
        .exits(2)
        .says("gpu01 is not as slurm.conf");
}

mod cgroup_v1 {
    use super::*;

    on_each_slurm!(a_site_with_pyxis_gets_no_task_prolog);
}
