//! A live Grid Engine cell, configured by what `gpu-check setup sge` prints and nothing else.

use gpu_hooks::{model::reading::Mode, os::affinity};

use crate::{
    harness::{
        Cgroups, Node, Run,
        cluster::{Cluster, LIST_OPENABLE},
        eventually,
        faults::Effect,
    },
    live::grid_engine::queue_hooks::held,
};

pub fn cell(node: Node, options: &str) -> Cluster {
    cell_in(Cgroups::Native, node, options)
}

pub fn cell_in(cgroups: Cgroups, node: Node, options: &str) -> Cluster {
    let cell = Cluster::sge(node.in_cgroup(cgroups), 1, "ENABLE_ADDGRP_KILL=false");
    cell.set_up_sge(options);
    cell
}

pub fn two_hosts(node: Node, options: &str) -> Cluster {
    let cell = Cluster::sge(node.in_cgroup(Cgroups::Native), 2, "ENABLE_ADDGRP_KILL=false");
    cell.set_up_sge(options);
    cell.root_on_node2(&format!("gpu-check setup sge {options} | sh")).ok();
    cell.wait_for_sensor("node2");
    cell
}

/// Runs `script` from the login shell of an interactive job, on a terminal.
pub fn interactive(cell: &Cluster, user: &str, command: &str, script: &str) -> Run {
    let job =
        cell.job("login.sh", &format!("exec >~/seen.new 2>&1; ({script}); mv ~/seen.new ~/seen"));
    // The end of the client's input would end the job, so it stays open until the script is done.
    let session =
        format!("script -qec '{command}' /dev/null >&2 < <(until [ -e seen ]; do sleep 0.1; done)");
    cell.as_user(
        user,
        &format!("rm -f seen; echo 'exec {job}' | tee .bash_profile >.login; {session}; cat seen"),
    )
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn batch_and_interactive_jobs_get_their_gpus_and_are_cleaned_up() {
    let cell = cell(Node::named("pcie-8"), "");
    cell.root("gpu-check setup sge --check").ok().says("the hooks are wired in");
    let script = format!("env; {LIST_OPENABLE}; gpu-check");
    let job = cell.job("show.sh", &script);
    // qrsh_starter makes its child the terminal's foreground process only after the fork. An
    // interactive shell that starts first stops itself with SIGTTIN, and nothing continues it.
    let login_shell = cell.job(
        "foreground-bash",
        "until [ $(ps -o tpgid= -p $$) = $(ps -o pgid= -p $$) ]; do sleep 0.1; done; exec bash -l",
    );
    let runs = [
        cell.qsub("-l gpu=2", &script),
        interactive(&cell, "user1", &format!("qrsh -now n -pty y -l gpu=2 {login_shell}"), &script),
        cell.user(&format!("qrsh -now n -l gpu=2 {job}")),
        interactive(&cell, "user1", "qrsh -now n -l gpu=2", &script),
        interactive(&cell, "user1", "qlogin -now n -l gpu=2", &script),
    ];
    for (number, run) in (1..).zip(runs) {
        assert_eq!((run.devices().as_str(), run.variable("OPENS").split(',').count()), ("0,1", 2));
        run.says(&format!("Job {number} (Grid Engine) on node1: 2 GPUs, fenced"));
    }
    cell.root("chsh -s /usr/bin/tcsh user2").ok();
    assert_eq!(interactive(&cell, "user2", "qlogin -now n -l gpu=1", "env").devices(), "0");
    assert_eq!(
        interactive(&cell, "user1", "qlogin -now n", "env; gpu-check")
            .says("asked for no GPU")
            .devices(),
        ""
    );

    let leaky = format!(
        "setsid sleep 602 & {}; until [ $(ps -o sid= -p $!) = $! ]; do :; done",
        cell.node.occupy_from_shell()
    );
    cell.user(&format!(
        "qsub -N leaky -l gpu=8,gpu_mode_exclusive {}",
        cell.job("leaky.sh", &leaky)
    ))
    .ok();
    cell.user("until grep -qs ended leaky.e8; do sleep 0.1; done; cat leaky.e8")
        .says("ended 1 leftover process");
    cell.wait_until_all_free();
    assert_eq!(cell.node.reading(0).mode, Some(Mode::Shared));
    eventually("no watcher is left", || cell.root("pgrep gpu-prolog").code == 1);
    cell.assert_no_queue_in_error();
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn the_jobs_environment_and_limits_never_reach_the_wrapper() {
    let cell = cell(Node::named("k20c-2"), "");
    // Each of these stops any dynamically linked prolog before it starts.
    for options in [
        "-v GLIBC_TUNABLES=glibc.rtld.optional_static_tls=0xffffffffffff",
        "-l h_vmem=1M",
        "-l h_fsize=1",
    ] {
        let id = cell.user(&format!("qsub -terse -b y -l gpu=1 {options} /bin/true")).ok().out;
        eventually("it was granted and released", || {
            cell.root(&format!("gpu-check history --job {}", id.trim())).out.contains("release")
        });
        cell.root(&format!("qdel {id}"));
    }
    cell.root("gpu-check history").lacks("refused").lacks("fault");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn the_wrapper_holds_requeues_and_keeps_a_killed_shepherds_job() {
    let cell = cell(Node::named("k20c-2"), "");
    held(&cell, "-l gpu=1.5").says("error reason").says("GPUs come whole");
    cell.node.configure("[sge]\nqstat = \"/bin/false\"");
    cell.user(&format!("qsub -l gpu=1 {}", cell.job("ran.sh", "touch ran"))).ok();
    eventually("it is turned away", || cell.root("gpu-check history").out.contains("busy"));
    cell.node.configure("");
    cell.user("until [ -e ran ]; do sleep 0.1; done").ok();
    cell.assert_no_queue_in_error();

    cell.start_job("orphan", "-l gpu=2", "");
    cell.root("pkill -KILL sge_shepherd; sleep 2; gpu-prolog --job next --gpus 1").exits(75);
    cell.end_job("orphan");
    cell.wait_until_all_free();
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn a_job_on_two_hosts_has_a_grant_and_its_mode_on_each() {
    let cell = two_hosts(Node::named("m2070-3"), "");
    cell.root_on_node2(
        "sed -i 's/\"mode\":\"shared\"/\"mode\":\"exclusive_process\"/g' lib/node.json",
    )
    .ok();
    let modes = || {
        cell.root_on_node2("grep -o '\"mode\":\"[a-z]*' lib/node.json | cut -c9- | sort | xargs")
            .out
    };
    cell.job("task.sh", "echo $(hostname) $CUDA_VISIBLE_DEVICES $GPU_HOOKS_UUIDS >>~/tasks; setsid sleep 605 <&- >&- 2>&- & sleep 0.2");
    let tasks = format!(
        "for host in node1 node2 node2 node1; do
             [ $host = node1 ] && export SGE_EXECD_PORT=6445 || export SGE_EXECD_PORT=6446
             qrsh -inherit $host {}/lab/task.sh
         done; gpu-check >~/report",
        cell.node.dir()
    );
    cell.start_job("mpi", "-pe spread 4 -masterq all.q@node1 -l gpu=1,gpu_mode_shared", &tasks);
    let tasks = cell
        .user("sort tasks | uniq -c | cut -d ' ' -f 7-9; cat report")
        .says("Hosts: node1, node2")
        .out;
    assert!(tasks.starts_with("2 node1 0,1\n2 node2 0,1\n"), "{tasks}");
    // No task runs on the second host now, and the job has not ended.
    cell.root_on_node2("gpu-prolog --job other --gpus 2").denied(75, "job 1");
    assert_eq!(modes(), "exclusive shared shared\n");
    cell.end_job("mpi");
    eventually("the second host is put back", || modes() == "exclusive exclusive exclusive\n");
    cell.wait_until_all_free();
    cell.assert_no_queue_in_error();
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn the_sensor_keeps_jobs_from_cards_that_are_not_there_to_be_had() {
    let cell = cell(Node::named("m2070-3"), "");
    cell.start_job("running", "-l gpu=1", "");
    cell.root("gpu-check quarantine 1 --reason 'fan: stuck'").ok();
    eventually("the node shows it", || {
        cell.user("gpu-check nodes").text().contains("node1 up M2070 1 1 1")
    });
    cell.user("gpu-check nodes").exits(1).says("node1: GPU 1 is quarantined");
    cell.user("qsub -w e -now y -b y -l gpu=2 true").exits(1);
    cell.qsub("-l gpu=1", "true").ok();
    cell.node.fault("nvmlInit", None, Effect::Error(9));
    eventually("it offers nothing", || cell.root("qhost -F gpu").out.contains("gpu=0"));
    cell.node.faults(&Default::default());
    cell.root("gpu-check resume 1").ok();
    cell.qsub("-l gpu=2", "true").ok();
    cell.root("gpu-check history").lacks("busy");
}

#[test]
#[ignore = "needs root and Grid Engine"]
fn setup_keeps_what_the_site_has_finds_the_traps_and_undoes_itself() {
    let cell = Cluster::sge(Node::named("k20c-2").in_cgroup(Cgroups::Native), 1, "none");
    let dir = cell.node.dir();
    let wrapper = cell.node.script(
        "site-wrapper",
        &format!("echo wrapper >>{dir}/lab/tmp/site; exec /usr/lib/gridengine/sge_shepherd -bg"),
    );
    let prolog = cell.node.script("site-prolog", &format!("echo prolog >>{dir}/lab/tmp/site"));
    cell.root(&format!("echo 'shepherd_cmd {wrapper}' >node1; qconf -Aconf node1; qconf -mattr queue prolog root@{prolog} all.q")).ok();
    let traps = || cell.root("gpu-check setup sge --check --json").traps();
    assert_eq!(traps(), ["not_wired", "not_wired", "count"]);
    let with_fractions = "qconf -sc >before; { cat before; echo 'gpu gpu DOUBLE <= YES YES 0 0'; } >complexes; qconf -Mc complexes";
    cell.root(&format!("{with_fractions}; gpu-check setup sge | sh"))
        .exits(1)
        .says("gpu is a DOUBLE");
    cell.root("qconf -Mc before").ok();

    cell.root("{ qconf -sc; echo 'gpu gpu INT <= YES JOB 1 0'; } >complexes; qconf -Mc complexes; qconf -mattr exechost complex_values gpu=2 node1").ok();
    cell.start_job("early", "-l gpu=1", "");
    cell.set_up_sge("");
    cell.set_up_sge("");
    cell.root("qconf -mattr exechost complex_values gpu=3 node1").ok();
    assert_eq!(traps(), ["hidden_default", "per_job", "count", "no_grant"]);
    cell.root("qconf -mattr exechost complex_values gpu=2 node1").ok();
    cell.end_job("early");
    assert_eq!(cell.qsub("-l gpu=1", "env").devices(), "0");
    assert!(cell.node.read("lab/tmp/site").ends_with("wrapper\nprolog\n"));

    cell.node.configure("deep_check = ['/no/dcgmi']");
    assert!(traps().contains(&"deep_check".to_owned()));
    cell.node.configure("");

    cell.root("sh setup.sh undo && qconf -sconf node1 && ls /etc/profile.d")
        .ok()
        .says(&format!("shepherd_cmd {wrapper}"))
        .lacks("load-sensor")
        .lacks("gpu-hooks.sh");
    cell.root("qconf -se node1 | grep complex_values").says("gpu=2").lacks("gpu_mode");
    assert_eq!(
        cell.root("SGE_QMASTER_PORT=1 gpu-check setup sge --check --json").traps(),
        ["qstat"]
    );
}

mod two_cores {
    use super::*;

    #[test]
    #[ignore = "needs root, Grid Engine and two cores"]
    fn gpus_and_cores_end_up_on_one_socket() {
        let node = Node::named("k20c-2");
        let cores: Vec<u32> =
            affinity::sockets()[0].iter().filter_map(|threads| threads.iter().next()).collect();
        node.edit(|file| {
            (0..2).for_each(|at| file.cards[at].cpus = [cores[1 - at]].into_iter().collect())
        });
        node.configure("bind_cpus = true");
        let cell = cell(node, "--gpus-per-user 1");
        let show = "env; echo CORES=$(taskset -cp $$ | sed 's/.*: //')";
        let unbound = cell.qsub("-l gpu=1", show);
        assert_eq!(
            (cell.node.cards(&unbound), unbound.variable("CORES")),
            (vec![0], cores[1].to_string())
        );
        cell.wait_until_all_free();
        assert_eq!(cell.node.cards(&cell.qsub("-l gpu=1 -binding explicit:0,0", show)), [1]);
        cell.user("qsub -w e -b y -l gpu=2 true").exits(1);

        cell.node.configure("");
        cell.set_up_sge("--cores-per-gpu 1");
        let by_rule = cell.qsub("-l gpu=1", &format!("{show}; gpu-check")).ok();
        assert!(
            affinity::cores(0).to_string() != by_rule.variable("CORES")
                && cell.node.cards(&by_rule) == [1]
        );
    }
}
