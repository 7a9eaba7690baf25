//! Kinds of site, each with its configuration from examples/sites.

use gpu_hooks::{driver::built_in, model::reading::Mode};

use crate::{
    harness::{
        Cgroups, Node,
        cluster::Cluster,
        eventually,
        slurm::{Release, Slurm},
    },
    live::grid_engine::shepherd::{self, interactive},
};

fn configured(node: Node, site: &str) -> Node {
    node.configure(
        &std::fs::read_to_string(format!("{}/examples/{site}.toml", env!("CARGO_MANIFEST_DIR")))
            .unwrap(),
    );
    node
}

#[test]
#[ignore = "needs root and Slurm"]
fn slurm_with_mixed_cards() {
    let node = configured(Node::named("m2070-3"), "sites/mixed-cards-slurm");
    let cluster = Slurm::new(Release::Installed).wired(node);
    let show = cluster.job("show.sh", "env; gpu-check --cuda");
    let run = cluster.user(&format!("srun --gres=gpu:1 {show}"));
    assert_eq!([run.devices(), run.variable("CUDA_DEVICE_ORDER")], ["0", "PCI_BUS_ID"]);
    cluster.wait_until_all_free();
    let run = cluster.user(&format!("CUDA_DEVICE_ORDER=FASTEST_FIRST srun --gres=gpu:1 {show}"));
    assert_eq!(
        [run.devices(), run.variable("CUDA_DEVICE_ORDER")],
        [cluster.node.uuid(0), "FASTEST_FIRST".to_owned()]
    );
    cluster.wait_until_all_free();

    cluster.node.edit(|file| {
        (file.cards[2].model, file.cards[2].memory_mib) = ("Faster".to_owned(), Some(99999))
    });
    cluster.root("gpu-check init").ok();
    let run = cluster.user(&format!("srun --gres=gpu:1 {show}"));
    assert_eq!([run.devices(), run.variable("CUDA_DEVICE_ORDER")], ["0", "PCI_BUS_ID"]);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn peer_to_peer_pair() {
    let node = configured(Node::named("k20c-2"), "sites/peer-to-peer-pair");
    (0..2).for_each(|card| node.set(card, |it| it.persistence = Some(false)));
    let cell = shepherd::cell(node, "");
    assert_eq!(
        (cell.node.reading(0).persistence, cell.node.reading(0).mode),
        (Some(true), Some(Mode::ExclusiveProcess))
    );
    let more_terminals = "setsid bash -c 'bash -c env'; env -i PATH=$PATH gpu-check env | grep -c \"DEVICES='0,1'\"; gpu-check";
    for run in [
        interactive(&cell, "user1", "qrsh -now n -l k20duo_p2p", more_terminals),
        cell.qsub("-l k20duo_p2p", more_terminals),
    ] {
        assert_eq!(run.devices(), "0,1");
        run.says("1 Job").says("1 1 K20c 0/4.6 shared ok").lacks("no peer access");
    }
    cell.node
        .prolog("--job one --gpus 1")
        .denied(65, "this node gives out no fewer than 2 at a time");
    cell.start_job("running", "-l k20duo_p2p", "");
    cell.user("gpu-check").says("This login is not part of a batch job");
}

#[test]
#[ignore = "needs root and Slurm"]
fn cores_with_each_gpu() {
    let mut file = built_in::nvswitch(4);
    (0..4).for_each(|at| {
        file.cards[at].cpus = if at < 2 { "0-15" } else { "16-31" }.parse().unwrap()
    });
    let node = configured(Node::new(file), "sites/cores-with-each-gpu");
    // The lab has no accounting database.
    node.script(
        "path/sacctmgr",
        &format!("echo \"$@\" >>{}/sacctmgr; echo cpu=9,gres/gpu=6", node.dir()),
    );
    let mut cluster = Slurm::new(Release::Installed).start(node);
    cluster
        .root("gpu-check setup slurm --cores-per-gpu 16")
        .denied(2, "2 GPUs on the socket of GPU 0 x 16 = 32 cores, and it has 16; the most is 8");
    cluster.set_up_slurm("--cores-per-gpu 8 --gpus-per-user 4 --group gpu");
    assert!(cluster.node.read("sacctmgr").contains("MaxTRESPerUser=gres/gpu=4"));
    cluster
        .root("gpu-check setup slurm --check")
        .exits(1)
        .says("anyone can use node1 through another");
    assert!(cluster.node.read("etc/slurm/undo-cluster").contains("gres/gpu=6"));
    let mut seen: Vec<String> = (0..4)
        .map(|job| {
            cluster.sbatch(&format!("job{job}"), "-p gpu --gres=gpu:1", "");
            cluster
                .root(&format!(
                    "scontrol -d show job {} | grep -oE 'CPU_IDs=[^ ]*|IDX:[0-9]' | xargs",
                    job + 1
                ))
                .out
        })
        .collect();
    seen.sort();
    let sockets: Vec<(bool, bool)> = seen
        .iter()
        .map(|it| {
            (
                it.contains("=0-7") || it.contains("=8-15"),
                it.contains("IDX:0") || it.contains("IDX:1"),
            )
        })
        .collect();
    assert!(
        sockets.iter().all(|(cores, gpu)| cores == gpu)
            && seen.iter().any(|it| it.contains("=24-31")),
        "{seen:?}"
    );
    cluster.as_user("user2", "sbatch -p gpu --gres=gpu:1 --wrap true").exits(1);
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn typed_whole_nodes() {
    let cell = Cluster::sge(
        configured(Node::named("m2070-3"), "sites/typed-whole-nodes").in_cgroup(Cgroups::Native),
        2,
        "none",
    );
    cell.set_up_sge("--group gpu");
    cell.root_on_node2("sed -i s/M2070/T10/g lib/node.json; gpu-check setup sge --group gpu | sh")
        .ok();
    cell.wait_for_sensor("node2");
    let typed = cell
        .qsub("-l gpu,M2070,h_rt=3:00:00", "env; gpu-check status --long")
        .says("3 x M2070")
        .says("2.0 0000:03:00.0");
    assert_eq!([typed.devices(), typed.variable("HOSTNAME")], ["0,1,2", "node1"]);
    cell.as_user("user2", "qsub -w e -b y -l gpu true").exits(1);
    cell.start_job("wide", "-l gpu -pe spread 2 -masterq all.q@node1", "gpu-check >~/report");
    cell.user("cat report").says("Hosts: node1, node2");
    eventually("the cluster shows it", || {
        cell.user("gpu-check nodes").text().contains("node1 up M2070 0 3 0 node2 up T10")
    });
    cell.end_job("wide");

    cell.root_on_node2("gpu-check setup sge --group gpu --shared-logins 8 | sh").ok();
    for login in ["first", "second"] {
        let run = cell.start_job(login, "-l i,gpu", "");
        assert_eq!([run.devices(), run.variable("HOSTNAME")], ["0,1,2", "node2"]);
    }
    for _ in 0..2 {
        assert_eq!(cell.qsub("-l gpu", "env").variable("HOSTNAME"), "node1");
    }
    cell.assert_no_queue_in_error();
}
