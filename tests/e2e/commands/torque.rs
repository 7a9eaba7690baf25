//! Torque, by replaying the calls of version 6.1.3 against the scripts that `setup` installs.

use gpu_hooks::model::reading::Mode;

use crate::{
    harness::fake_mom::Mom,
    harness::{Cgroups, Node, Run, cluster::LIST_OPENABLE, eventually, faults::Effect},
};

pub fn torque(node: &str) -> Mom {
    Mom::new(Node::named(node).in_cgroup(Cgroups::Native), "torque")
}

impl Mom {
    fn prologue(id: &str, request: &str) -> String {
        format!(
            "PBS_NODENUM=0 setsid ./prologue '{id}' user1 user1 $'--help \\xff;$(x)' '{request},walltime=00:01:00' batch '' jobs/x.SC"
        )
    }

    fn assign(&self, id: &str, gpus: &[&str]) {
        self.node.write(&format!("mom/aux/{id}"), "node1\n");
        if !gpus.is_empty() {
            self.node.write(&format!("mom/aux/{id}gpu"), &(gpus.join("\n") + "\n"));
        }
    }

    /// The prologue, and then the job under the job starter, as on a job's first node.
    pub fn torque_job(
        &self,
        id: &str,
        request: &str,
        gpus: &[&str],
        before: &str,
        job: &str,
    ) -> Run {
        self.assign(id, gpus);
        self.node.write("job.sh", job);
        let dir = self.node.dir();
        let start = format!(
            "PBS_JOBID='{id}' PBS_VERSION=TORQUE-6.1.3 HOME={dir} exec {dir}/etc/torque/job-starter /bin/bash {dir}/job.sh"
        );
        self.node.write(".bash_profile", &format!("export PATH={dir}/path:$PATH PROFILE=read\n"));
        self.daemon(&Self::fork(&format!(
            "{before}\n{} || exit\n{start}",
            Self::prologue(id, request)
        )))
    }

    pub fn epilogue(&self, id: &str) -> Run {
        self.daemon(&format!(
            "./epilogue '{id}' user1 user1 job.sh 25045 nodes=1 cput=0 batch '' 0"
        ))
        .ok()
    }

    fn qstat(&self, attributes: &str) {
        self.node.script("mom/bin/qstat", &format!("echo '<?xml version=\"1.0\"?><Data><Job><Job_Id>18.node2</Job_Id>{attributes}</Job></Data>'"));
    }
}

#[test]
#[ignore = "needs root"]
fn the_gpu_file_is_adopted_by_minor_or_index_and_the_job_keeps_its_login_shell() {
    let mom = torque("pcie-8");
    let gpus = ["node1-gpu1", "my-gpu-node-gpu5", "node10-gpu7", "node1-gpu0"];
    let show = format!("env; {LIST_OPENABLE}");
    let run =
        mom.torque_job("19[1].node1", "nodes=1:ppn=1:gpus=2:EXCLUSIVE_process", &gpus, "", &show);
    assert_eq!(
        [run.devices(), run.variable("OPENS"), run.variable("PROFILE")],
        ["0,1", "0,1", "read"]
    );
    assert_eq!(mom.node.cards(&run), [2, 3]);
    assert_eq!(mom.epilogue("19[1].node1").text(), "");
    assert_eq!(
        mom.node.reading(2).mode,
        Some(Mode::ExclusiveProcess),
        "the mode is Torque's to keep"
    );

    mom.node.configure("[torque]\ngpu_numbers = \"index\"");
    assert_eq!(
        mom.node.cards(&mom.torque_job("20.node1", "nodes=1:gpus=2", &gpus, "", "env")),
        [0, 1]
    );
    let by_uuid = format!("node1-gpu{}", mom.node.uuid(6));
    assert_eq!(
        mom.node.cards(&mom.torque_job("21.node1", "nodes=1:gpus=1", &[&by_uuid], "", "env")),
        [6]
    );
}

#[test]
#[ignore = "needs root"]
fn where_torque_assigns_nothing_we_choose_and_reseterr_really_clears() {
    let mom = torque("k20c-2");
    for (request, count) in
        [("gres=gpus:2", 2), ("ncpus=4,gpus=1", 1), ("nodes=1:gpu:ppn=2", 0), ("mem=1gb", 0)]
    {
        assert_eq!(
            mom.node.cards(&mom.torque_job("1.node1", request, &[], "", "env")).len(),
            count,
            "{request}"
        );
        mom.epilogue("1.node1");
    }
    mom.node.set(0, |it| it.corrected_ecc = Some(4));
    mom.torque_job("2.node1", "nodes=1:reseterr:gpus=1", &["node1-gpu0"], "", "true").ok();
    assert_eq!(mom.node.reading(0).corrected_ecc, Some(4), "before gpus=, it is a node property");
    mom.torque_job("3.node1", "nodes=1:gpus=1:reseterr", &["node1-gpu0"], "", "true").ok();
    assert_eq!(mom.node.reading(0).corrected_ecc, Some(0));

    mom.node.set(1, |it| it.corrected_ecc = Some(4));
    mom.qstat("<exec_host>node1/0</exec_host><exec_gpus>node1-gpu/1</exec_gpus><req_information><gpus.0>1</gpus.0><gpu_mode.0>exclusive_process:reseterr</gpu_mode.0></req_information>");
    assert_eq!(mom.node.cards(&mom.torque_job("4.node1", "", &["node1-gpu1"], "", "env")), [1]);
    assert_eq!(
        (mom.node.reading(1).corrected_ecc, mom.node.reading(1).mode),
        (Some(0), Some(Mode::ExclusiveProcess))
    );
}

#[test]
#[ignore = "needs root"]
fn a_first_node_turns_a_job_away_with_torques_codes() {
    let mom = torque("k20c-2");
    let job = |request: &str, gpus: &[&str]| {
        mom.torque_job(&format!("{}.node1", fastrand::u32(..)), request, gpus, "", "echo started")
            .lacks("started")
    };
    job("nodes=1:gpus=lots", &[]).denied(1, "\"gpus=lots\" is not a whole number");
    assert!(mom.node.check("history --json").json()["events"][0]["user"].is_string());
    job("nodes=1:gpus=4000", &[]).denied(1, "limit of 1024");
    job("nodes=1:gpus=1:prohibited", &[]).denied(1, "shared or exclusive_process");
    job("nodes=1:gpus=1", &[]).denied(2, "cannot learn which GPUs");
    mom.qstat("<exec_host>node1/0</exec_host>");
    job("nodes=1:gpus=1", &[]).denied(2, "Torque has assigned none");
    job("nodes=1:gpus=1", &["node1-gpu9"]).denied(2, "/dev/nvidia9, which this node does not have");
    mom.node.check("quarantine 0 --reason fan").ok();
    job("nodes=1:gpus=1", &["node1-gpu0"]).denied(2, "GPU 0: quarantined, fan");
    assert!(mom.node.shell("etc/torque/node-check").out.starts_with("ERROR gpu-hooks: 1 of 2"));
    assert_eq!(mom.node.states(), "quarantined free");
}

#[test]
#[ignore = "needs root"]
fn a_sister_asks_the_server_and_goes_down_only_for_a_card() {
    let mom = torque("m2070-3");
    let prologue = "PBS_NODENUM=1 ./prologue.parallel 18.node2 user1 user1 job.sh nodes=node2:gpus=1:shared+node1:gpus=2:exclusive_process batch '' $PWD/jobs/18.node215013.SC";
    let task = "PBS_JOBID=18.node2 PBS_VERSION=x PBS_TASKNUM=2 GPU_HOOKS_JOB=18.node2 ../../etc/torque/job-starter env";
    mom.daemon(prologue).ok();
    mom.daemon(task).exits(1).says("cannot learn which GPUs");
    mom.qstat("<exec_host>node2/0+node1/0</exec_host><exec_gpus>node2-gpu/0+node1-gpu/2+node1-gpu/1</exec_gpus>");
    // The second is a requeue whose first run had no epilogue.
    for _ in 0..2 {
        mom.daemon(prologue).ok();
    }
    assert_eq!(mom.node.states(), "free held held");

    // Past the grace period, only the job's file keeps the grant.
    mom.node.shell("sed -i -E 's/\"since\":\"[0-9]{4}/\"since\":\"2020/' state/state.json; touch mom/mom_priv/jobs/18.node215013.JB").ok();
    mom.node.prolog("--job other --gpus 3").exits(75);
    mom.node.check("release 18.node2").denied(2, "still running");
    mom.node.shell("rm mom/mom_priv/jobs/*.JB; gpu-prolog --job other --gpus 3").ok();
    // Only that has the job requeued.
    mom.daemon(prologue).exits(1).says("held by job other");
}

#[test]
#[ignore = "needs root"]
fn an_epilogue_for_a_job_that_still_runs_frees_nothing() {
    let mom = torque("k20c-2");
    let dir = mom.node.dir();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            mom.torque_job(
                "1.node1",
                "gres=gpus:2",
                &[],
                "",
                &format!("touch {dir}/started; until [ -e {dir}/end ]; do sleep 0.05; done"),
            )
        });
        eventually("the job runs", || mom.node.path("started").exists());
        mom.epilogue("1.node1");
        let states = mom.node.states();
        mom.node.write("end", "");
        assert_eq!(states, "held held");
    });
    mom.node.grant("next", "2");
}

#[test]
#[ignore = "needs root"]
fn setup_keeps_the_sites_prologue_and_gives_it_back() {
    let mom = torque("k20c-2");
    mom.node.shell("sh setup.sh undo").ok();
    mom.node.script("mom/mom_priv/prologue", "echo site prologue for $1 # was: gpu-prolog");
    mom.node.write("mom/mom_priv/config", "$prologalarm 15\n$usecp *:/ /");
    mom.node.script("path/qstat", "");
    let traps =
        || mom.node.shell("gpu-check setup torque --check --json --torque-home $PWD/mom").traps();
    assert_eq!(traps()[4..], ["not_wired", "time_limit", "count", "nodect"]);
    mom.node.shell("sh setup.sh && sh setup.sh").ok();
    mom.node.script("path/pbsnodes", "echo '     gpus = 2'");
    mom.node.script("path/qstat", "echo '    resources_available.nodect = 1000000'");
    assert!(traps().is_empty());
    // Or `qsub -T SUFFIX` would run it in place of ours.
    assert_eq!(mom.node.shell("cd mom/mom_priv; echo prologue.*").out, "prologue.parallel\n");
    assert_eq!(
        mom.torque_job("1.node1", "gres=gpu", &[], "", "env")
            .says("site prologue for 1.node1")
            .devices(),
        "0"
    );
    mom.node
        .shell("sh setup.sh undo; mom/mom_priv/prologue 2; ls mom/mom_priv")
        .ok()
        .says("site prologue for 2")
        .lacks("epilogue");
    assert_eq!(mom.node.read("mom/mom_priv/config"), "$prologalarm 15\n$usecp *:/ /\n");
    mom.node.check("setup torque --gpus-per-user 2").denied(2, "Torque has no cap");
}

#[test]
#[ignore = "needs root"]
fn with_no_driver_an_open_device_file_shows_what_the_job_left() {
    let mom = torque("k20c-2");
    let dir = mom.node.dir();
    let holder = format!(
        "import os, time; os.open('/dev/nvidia0', os.O_PATH); open('{dir}/opened', 'w'); time.sleep(600)"
    );
    mom.torque_job(
        "1.node1",
        "gres=gpu",
        &[],
        "",
        &format!("python3 -c \"{holder}\" & until [ -e {dir}/opened ]; do sleep 0.05; done"),
    )
    .ok();
    mom.node.fault("nvmlInit", None, Effect::Error(9));
    mom.epilogue("1.node1").says("ended 1 leftover process (python3");
}

#[test]
#[ignore = "needs root"]
fn a_job_is_released_by_the_id_that_status_shows() {
    let mom = torque("pcie-8");
    mom.torque_job("1234567.head.example", "nodes=1:gpus=1", &["node1-gpu1"], "", "true").ok();
    mom.node.check("release 123").exits(2).says("these do: 1234567.head.example");
    mom.node.check("release 1234567").ok().says("1 x ");
}

const SISTERS_PROLOGUE: &str = "PBS_NODENUM=1 ./prologue.parallel 18.node2 root root job.sh nodes=2:gpus=2 batch '' $PWD/jobs/18.node2.SC";

impl Mom {
    /// One more task of job 18, after `before`.
    fn task(&self, before: &str) -> Run {
        let show = self.node.script("show", &format!("env; {LIST_OPENABLE}"));
        let task = format!(
            "PBS_JOBID=18.node2 PBS_VERSION=x PBS_TASKNUM=2 exec ../../etc/torque/job-starter {show}"
        );
        // The gate moves every process of the owner's above the task, and here all are root's.
        self.daemon(&Self::fork(&format!("{before}\n{task}")))
    }

    /// As the daemon runs it, with a server that has been set up. `build` is how that was configured.
    fn node_check(&self, version: &str, build: &str) -> Run {
        let server =
            format!("    resources_available.nodect = 1000000\n    pbs_version = {version}");
        self.node.script("mom/bin/qstat", &format!("echo '{server}'"));
        let about = self.node.script("about", &format!("echo \"configure: {build}\""));
        let check = format!(
            "mount --bind {about} ../sbin/pbs_mom; ../../etc/torque/node-check; umount -l ../sbin/pbs_mom"
        );
        self.daemon(&check)
    }

    fn modes(&self) -> Vec<Mode> {
        (0..self.node.file().cards.len())
            .map(|card| self.node.reading(card).mode.unwrap())
            .collect()
    }
}

#[test]
#[ignore = "needs root"]
fn the_node_check_gives_up_no_more_than_the_build_needs_and_never_gets_a_job_deleted() {
    use Mode::{Prohibited, Shared};
    let mom = torque("k20c-2");
    let small = mom.node.sleeper();
    mom.node.write(&format!("lib/clients/{}", small.pid()), &format!("{} 300\n", mom.node.uuid(0)));
    mom.node_check("6.1.0.h2", "").lacks("ERROR");
    mom.torque_job("1.node1", "nodes=1:gpus=1", &["node1-gpu0"], "", "true").ok().says("in use by");
    mom.epilogue("1.node1");

    mom.node.check("quarantine 1 --reason fan").ok();
    mom.node.script("mom/bin/qstat", "");
    mom.daemon("../../etc/torque/node-check").lacks("ERROR");
    mom.node_check("6.1.0.h2", "").says("ERROR");
    mom.node_check("6.1.3", "--enable-nvidia-gpus").says("ERROR");
    assert_eq!(mom.modes(), [Shared; 2]);
    mom.node_check("6.1.0.h2", "--enable-nvidia-gpus").lacks("ERROR");
    assert_eq!(mom.modes(), [Shared, Prohibited]);
    drop(small);
    mom.node_check("6.1.0.h2", "--enable-nvidia-gpus --enable-cgroups").lacks("ERROR");
    assert_eq!(
        (mom.modes(), mom.node.states().as_str()),
        (vec![Prohibited; 2], "free quarantined")
    );
    mom.node.check("resume 1").ok().says("in service");
    mom.node_check("6.1.0.h2", "--enable-nvidia-gpus --enable-cgroups").lacks("ERROR");
    assert_eq!(mom.modes(), [Shared; 2]);
}

#[test]
#[ignore = "needs root"]
fn a_card_is_never_given_to_a_second_job_or_run_and_a_job_that_comes_back_waits_longer() {
    let mom = torque("k20c-2");
    let dir = mom.node.dir();
    let stay = format!("env >{dir}/$PBS_JOBID; until [ -e {dir}/end ]; do sleep 0.05; done");
    let request = "nodes=1:gpus=1:exclusive_process";
    std::thread::scope(|scope| {
        let _end = crate::harness::OnDrop(|| mom.node.write("end", ""));
        scope.spawn(|| mom.torque_job("1.node1", "gres=gpu", &[], "", &stay));
        eventually("the first job runs", || mom.node.path("1.node1").exists());
        // Torque does not know that we have given its first card to that job.
        let beside = mom.torque_job("2.node1", request, &["node1-gpu0"], "", "env");
        assert_eq!(mom.node.cards(&beside), [1]);
        mom.epilogue("2.node1");

        scope.spawn(|| mom.torque_job("3.node1", request, &["node1-gpu1"], "", &stay));
        eventually("the third job runs", || mom.node.path("3.node1").exists());
        mom.torque_job("4.node1", request, &["node1-gpu1"], "", "true").denied(2, "held by job 3");
        // As after `pbs_mom -q`.
        mom.epilogue("3.node1");
        mom.torque_job("5.node1", "nodes=1:gpus=1:shared", &["node1-gpu1"], "", "true")
            .denied(2, "held by job 3");
        mom.torque_job("3.node1", request, &["node1-gpu1"], "", "true").denied(2, "held by job 3");
        let sleeps = "SECONDS=0; trap 'echo WAITED=$SECONDS' EXIT";
        let again = mom.torque_job("3.node1", request, &["node1-gpu1"], sleeps, "true").exits(2);
        assert!(again.variable("WAITED").parse::<u32>().unwrap() >= 4);
    });
}

#[test]
#[ignore = "needs root"]
fn setup_keeps_the_sites_choice_of_login_shell_and_runs_no_starter_as_root() {
    let mom = torque("k20c-2");
    let set_up = |config: &str| {
        mom.node.write("mom/mom_priv/config", config);
        mom.node.shell("gpu-check setup torque --torque-home $PWD/mom >again.sh && sh again.sh")
    };
    set_up("$job_starter_run_privileged True\n").denied(2, "would run as root");
    assert_eq!(mom.node.read("mom/mom_priv/config"), "$job_starter_run_privileged True\n");
    set_up("$job_starter_run_privileged false\n$source_login_batch false\n").ok();
    assert!(
        mom.node.read("mom/mom_priv/config").starts_with("$job_starter_run_privileged false\n")
    );
    mom.torque_job("1.node1", "gres=gpu", &[], "", "env").ok().lacks("PROFILE");
}

#[test]
#[ignore = "needs root"]
fn the_sites_scripts_keep_their_names_and_neighbours_or_nothing_is_changed() {
    let mom = torque("k20c-2");
    mom.node.shell("sh setup.sh undo").ok();
    let says_who = "set -e; . ${0%/*}/common; echo $WHO ${0##*/}";
    for folder in ["site", "mom/mom_priv"] {
        mom.node.write(&format!("{folder}/common"), "WHO=I_am\n");
    }
    mom.node.script("mom/mom_priv/prologue", says_who);
    let starter = mom.node.script("site/starter", &format!("{says_who}; exec \"$@\""));
    let check = mom.node.script("site/nhc", &format!("printf 'ERROR %s ' \"$*\"; {says_who}"));
    mom.node.write(
        "mom/mom_priv/config",
        &format!("$job_starter {starter}\n$node_check_script {check} -t 30\n"),
    );
    mom.node.script("mom/mom_priv/site-prologue", "");
    mom.node.shell("sh setup.sh").exits(1).says("Merge them into one");
    assert!(!mom.node.path("mom/mom_priv/epilogue").exists());

    mom.node.shell("rm mom/mom_priv/site-prologue; sh setup.sh && sh setup.sh").ok();
    mom.torque_job("1.node1", "gres=gpu", &[], "", "true").ok().says("I_am prologue I_am starter");
    mom.node.shell("etc/torque/node-check").says("ERROR -t 30 I_am nhc");
}

#[test]
#[ignore = "needs root"]
fn a_typo_keeps_a_batch_job_waiting_and_costs_no_interactive_one() {
    let mom = torque("k20c-2");
    mom.node.configure("fense = true");
    mom.torque_job("1.node1", "gres=gpu", &[], "", "true").denied(2, "fense");
    mom.daemon(
        "script -qec 'PBS_NODENUM=0 ./prologue 2.node1 user1 user1 STDIN gres=gpu batch' /dev/null",
    )
    .ok();
    mom.epilogue("3.node1").lacks("fense");
    mom.node.configure("");
    assert_eq!(mom.node.states(), "held free");
}

#[test]
#[ignore = "needs root"]
fn a_job_that_another_hook_has_cleaned_up_after_still_gets_its_summary_once() {
    let mom = torque("pcie-8").with_summaries();
    mom.torque_job("19.node1", "nodes=1:gpus=1", &["node1-gpu1"], "", "true").ok();
    mom.node.patrol();
    assert_eq!(mom.node.events(&["release"]), "release");
    mom.epilogue("19.node1").says("job 19.node1: 1 x");
    mom.epilogue("19.node1").lacks("1 x");
}

mod cgroup_v1 {
    use super::*;

    #[test]
    #[ignore = "needs root and the v1 devices controller"]
    fn two_card_torque_box() {
        let mom = torque("titan-x-2");
        mom.node.configure(include_str!("../../../examples/sites/two-card-torque.toml"));
        // Torque's cgroup lets card 1 through, and Torque exports the node's number for it.
        let cgroup = mom
            .node
            .cgroup
            .as_ref()
            .unwrap()
            .directory
            .join("torque/2.node1")
            .display()
            .to_string();
        let as_torque = format!(
            "mkdir -p {cgroup}; echo 'c 195:0 rwm' >{cgroup}/devices.deny; echo $$ >{cgroup}/cgroup.procs; export CUDA_VISIBLE_DEVICES=1"
        );
        let request = "nodes=1:ppn=1:gpus=1:reseterr:exclusive_process";
        let run = mom.torque_job(
            "2.node1",
            request,
            &["node1-gpu1"],
            &as_torque,
            "env; gpu-check --cuda && ! CUDA_VISIBLE_DEVICES=1 gpu-check",
        );
        assert_eq!(
            (run.devices().as_str(), mom.node.cards(&run), run.err.as_str()),
            ("0", vec![1], "")
        );
        assert_eq!(mom.node.reading(1).mode, Some(Mode::ExclusiveProcess));
        run.says("fenced by the scheduler")
            .says("this job can open one GPU, and CUDA calls it 0")
            .says("fix: eval \"$(gpu-check env)\"");
    }

    #[test]
    #[ignore = "needs root and the v1 devices controller"]
    fn a_sister_has_the_cards_that_torques_cgroup_v1_lets_in() {
        let mom = Mom::new(Node::shuffled().in_cgroup(Cgroups::Native), "torque");
        let cgroup = mom
            .node
            .cgroup
            .as_ref()
            .unwrap()
            .directory
            .join("torque/18.node2")
            .display()
            .to_string();
        mom.node
        .shell(&format!(
            "mkdir -p {cgroup}; for n in 2 3; do echo \"c 195:$n rwm\" >{cgroup}/devices.deny; done"
        ))
        .ok();
        mom.qstat(
            "<exec_host>node2/0+node1/0</exec_host><exec_gpus>node1-gpu/2+node1-gpu/3</exec_gpus>",
        );
        mom.daemon(SISTERS_PROLOGUE).ok();
        let as_torque = format!("echo $$ >{cgroup}/cgroup.procs");
        let task = mom.task(&as_torque);
        assert_eq!((task.devices().as_str(), mom.node.cards(&task)), ("0,1", vec![2, 3]));

        let all_denied = format!(
            "for n in 0 1; do echo \"c 195:$n rwm\" >{cgroup}/devices.deny; done; {as_torque}"
        );
        mom.torque_job("19.node1", "gres=gpus:2", &[], &all_denied, "true")
            .denied(1, "ask with -l nodes=1:gpus=N");
    }
}

mod cgroup_v2 {
    use super::*;

    #[test]
    #[ignore = "needs root and cgroup v2"]
    fn a_sisters_tasks_are_fenced_natively_and_on_cgroup_v2() {
        for cgroups in [Cgroups::Native, Cgroups::V2] {
            let mom = Mom::new(Node::shuffled().in_cgroup(cgroups), "torque");
            let unwired = mom.task("export CUDA_VISIBLE_DEVICES=3");
            assert_eq!([unwired.devices(), unwired.variable("OPENS")], ["3", "0,1,2,3"]);
            mom.qstat(
            "<exec_host>node2/0+node1/0</exec_host><exec_gpus>node1-gpu/3+node1-gpu/1</exec_gpus>",
        );
            mom.daemon(SISTERS_PROLOGUE).ok();
            mom.node.configure("fense = true");
            let task = mom.task("");
            assert_eq!([task.devices(), task.variable("OPENS")], ["0,1", "1,3"]);
            mom.node.shell("rm -r state/gates state/denials state/state.json").ok();
            eventually("tasks are fenced again", || mom.task("").variable("OPENS") == "1,3");
            mom.epilogue("18.node2");
            let fences = || mom.node.cgroup.as_ref().unwrap().children();
            eventually("the gate has gone", || {
                mom.epilogue("1.node1").code == 0 && fences().is_empty()
            });
        }
    }
}

#[test]
#[ignore = "needs root"]
fn either_epilog_form_releases_either_prolog_form() {
    let mom = torque("k20c-2");
    mom.node.grant("2.node1", "1");
    mom.epilogue("2.node1");
    assert_eq!(mom.node.states(), "free free");
    mom.torque_job("3.node1", "gres=gpu", &[], "", "true").ok();
    mom.node.epilog("3.node1").ok();
    assert_eq!(mom.node.states(), "free free");
}
