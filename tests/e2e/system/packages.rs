//! What `scripts/package` builds. `scripts/test` runs that first.

use crate::{
    harness::checkout::{in_checkout, readme_block},
    harness::{Cgroups, Node, cluster::Cluster, eventually, faults::Effect},
};

/// With a `/usr`, `/var` and `/run` that are thrown away, and none of our programs yet.
fn bare_cell() -> Cluster {
    let cell = Cluster::sge(Node::named("pcie-8").in_cgroup(Cgroups::Native), 1, "none");
    let scratch_root = "for top in usr var; do mkdir $top $top.work; mount -t overlay overlay -o lowerdir=/$top,upperdir=$top,workdir=$top.work /$top; done
         mount -t tmpfs -o mode=755 tmpfs /run; rm path/*; cp -RL lib/* /usr/lib/";
    cell.root(&format!("set -e; {scratch_root}")).ok();
    cell
}

#[test]
#[ignore = "needs root, Grid Engine and scripts/package"]
fn the_deb_serves_a_grid_engine_job_as_the_readme_says() {
    let cell = bare_cell();
    let install = format!(
        "cd {}; {}",
        in_checkout("").display(),
        readme_block("dpkg -i").replace("scripts/package", "")
    );
    let wiring = cell.root("qconf -sconf; qconf -sc; ls /etc/profile.d").out;
    cell.root(&install).ok();
    assert_eq!(cell.root("qconf -sconf; qconf -sc; ls /etc/profile.d").out, wiring);

    let set_up = ["--node | sh", "--cluster | sh"].map(readme_block).concat();
    cell.root(&format!("set -e; unset LD_LIBRARY_PATH; {set_up}")).ok();
    eventually("it is wired", || {
        cell.root("gpu-check setup sge --check --test-job=user1").code == 0
    });
    cell.user("unset LD_LIBRARY_PATH; qsub -cwd -sync y -b y -l gpu=2 gpu-check; cat gpu-check.o*")
        .says("(Grid Engine) on node1: 2 GPUs, fenced");
    cell.root("test -s /run/gpu-hooks/state.json -a -s /var/lib/gpu-hooks/history.jsonl").ok();
}

#[test]
#[ignore = "needs root, Grid Engine, scripts/package and the last release"]
fn the_deb_goes_over_the_last_releases_under_running_jobs() {
    let cell = bare_cell();
    let root = |script: &str| cell.root(&format!("set -e; unset LD_LIBRARY_PATH; {script}")).ok();
    root(&format!(
        "dpkg -i {}; gpu-check setup sge | sh",
        in_checkout("target/released/gpu-hooks.deb").display()
    ));
    cell.wait_for_sensor("node1");
    let old = cell.start_job("old", "-l gpu=3", "");

    root(&format!("dpkg -i {}/*.deb", in_checkout("target/packages").display()))
        .says("over (0.2.0)");
    let between = cell.start_job("between", "-l gpu=3", "");
    root("gpu-check setup sge | sh");
    let new = cell.qsub("-l gpu=2", "env");
    let mut cards = [old, between, new].map(|job| cell.node.cards(&job)).concat();
    cards.sort();
    assert_eq!(cards, Vec::from_iter(0..8));
    ["old", "between"].iter().for_each(|job| cell.end_job(job));
    eventually("all three are in the history", || {
        root("gpu-check usage --json").json()["total"]["jobs"] == 3
            && !root("gpu-check status").out.contains("held")
    });
    eventually("it is wired", || cell.root("gpu-check setup sge --check").code == 0);
}

#[test]
#[ignore = "needs root and scripts/package"]
fn the_rpm_installs_into_a_private_root_runs_and_goes_without_a_trace() {
    let node = Node::named("k20c-2");
    let script = format!(
        "set -e; rpm() {{ command rpm --root $PWD/root \"$@\"; }}
         rpm -U --nodeps {}/*.rpm; rpm -V --nodeps gpu-hooks
         root/usr/bin/gpu-prolog --state-dir state --nvml-library $PWD/lib/libnvidia-ml.so.1 --job a --gpus 1
         rpm -e gpu-hooks; ! find root/usr -name 'gpu-*' | grep .",
        in_checkout("target/packages").display()
    );
    assert_eq!(node.shell(&script).devices(), "0");
}

#[test]
#[ignore = "needs scripts/package"]
fn all_three_hold_the_same_files_and_need_no_glibc_after_2_17() {
    let node = Node::named("k20c-2");
    let packages = in_checkout("target/packages").display().to_string();
    let names = |list: String| {
        node.shell(&format!(
            "set -o pipefail; {list} | sed 's|.*/||' | grep -E '[.-]' | grep -vx gpu-hooks | sort"
        ))
        .ok()
        .out
    };
    let tarball = names(format!("tar -tf {packages}/*.tar.gz"));
    assert_eq!(names(format!("dpkg-deb --fsys-tarfile {packages}/*.deb | tar -t")), tarball);
    assert_eq!(names(format!("rpm -qlp {packages}/*.rpm")).replace("profile.d\n", ""), tarball);
    for name in [
        "gpu-check.1.gz",
        "gpu-hooks-init.service",
        "gpu-hooks.csh",
        "hook.py",
        "config.toml",
        "gpu-check.fish",
    ] {
        assert!(tarball.lines().any(|line| line == name), "{name}");
    }
    let newest = node.shell(&format!("tar -xf {packages}/*.tar.gz; objdump -T gpu-hooks-*/bin/* | grep -o 'GLIBC_2\\.[0-9]*' | cut -d . -f 2 | sort -n | tail -n 1"));
    assert!(newest.out.trim().parse::<u32>().unwrap() <= 17);
}

fn packaged(program: &str) -> Node {
    let node = Node::named("k20c-2");
    let packages = in_checkout("target/packages").display().to_string();
    node.shell(&format!("tar -xf {packages}/*.tar.gz && install gpu-hooks-*/bin/{program} bin/"))
        .ok();
    node
}

#[test]
#[ignore = "needs scripts/package"]
fn a_packaged_prolog_that_aborts_counts_as_busy() {
    let node = packaged("gpu-prolog");
    node.fault("nvmlInit", None, Effect::Hang);
    node.write("lib/calls.log", "");
    let abort = "until [ -s lib/calls.log ]; do sleep 0.05; done; kill -ABRT $!; wait $!";
    node.shell(&format!("gpu-prolog --job a --gpus 1 & {abort}")).denied(75, "crashed");
}
