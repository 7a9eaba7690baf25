//! PBS, by replaying the events of OpenPBS 23.06 through the hook that `setup` installs.

use gpu_hooks::model::reading::Mode;
use serde_json::{Value, json};

use crate::{
    harness::fake_mom::Mom,
    harness::{Cgroups, Node, Run, cluster::LIST_OPENABLE, faults::Effect},
};

const CHUNKS: &str =
    "(node1:ncpus=1:ngpus=1)+(node10:ngpus=4)+(numa0:ngpus=1+numa1:ncpus=2:ngpus=1)";
const HOSTS: &str = "node1:15002/0+node10:15002/0+node1.example:15002/1*2";

fn pbs(node: &str, options: &str) -> Mom {
    Mom::new(Node::named(node).in_cgroup(Cgroups::Native), &format!("pbs {options}"))
}

/// The `ngpus` that the hook has set, by vnode.
fn counts(done: &Value) -> Value {
    let vnodes = done["vnodes"].as_object().unwrap().iter();
    let set = vnodes.filter_map(|(name, it)| {
        Some((name.clone(), it["resources_available"].get("ngpus")?.clone()))
    });
    Value::Object(set.collect())
}

impl Mom {
    fn hook_call(&self, mut event: Value) -> String {
        if event["exec_vnode"] == CHUNKS {
            event["exec_host"] = HOSTS.into();
        }
        let modules = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pbs");
        format!(
            "(cd hooks/tmp; EVENT='{event}' PYTHONPATH={modules} python3 -B {}/etc/pbs/hook.py)",
            self.node.dir()
        )
    }

    pub fn hook(&self, event: Value) -> Value {
        self.daemon(&self.hook_call(event)).ok().json()
    }

    /// What `pbsnodes` lists from now on: this host's vnodes with their `ngpus`, and its jobs.
    pub fn server_has(&self, vnodes: &[(&str, u32)], jobs: &[&str]) {
        let mut nodes =
            json!({ "node10": { "Mom": "node10", "resources_available": { "ngpus": 8 } } });
        for (name, count) in vnodes {
            nodes[name] = json!({ "Mom": "node1.lab", "jobs": jobs, "resources_available": { "ngpus": count } });
        }
        self.node.script("mom/bin/pbsnodes", &format!("echo '{}'", json!({ "nodes": nodes })));
    }

    fn periodic(&self) -> Value {
        counts(&self.hook(json!({ "type": "periodic" })))
    }

    /// What the launch hook did, and what the job that follows it can open.
    pub fn launch(&self, exec_vnode: &str, environment: Value) -> (Value, Run) {
        let call = self
            .hook_call(json!({ "type": "launch", "exec_vnode": exec_vnode, "env": environment }));
        let run =
            self.daemon(&Self::fork(&format!("{call} >../../launched; {LIST_OPENABLE}"))).ok();
        (serde_json::from_str(&self.node.read("launched")).unwrap(), run)
    }
}

#[test]
#[ignore = "needs root"]
fn the_hook_sums_this_hosts_chunks_fences_each_task_and_escapes_commas() {
    let mom = pbs("pcie-8", "");
    assert!(mom.node.read("server-calls").contains("set node node1 resources_available.ngpus=8"));
    let resources = json!({ "ngpus": 7, "gpu_mode": "exclusive_process", "place": "scatter" });
    assert_eq!(
        mom.hook(json!({ "type": "begin", "exec_vnode": CHUNKS, "resources": resources }))["rejected"],
        Value::Null
    );
    assert_eq!(mom.node.reading(2).mode, Some(Mode::ExclusiveProcess));
    for _task in 0..2 {
        let (done, job) = mom.launch(CHUNKS, json!({ "CUDA_VISIBLE_DEVICES": "7" }));
        assert_eq!(
            (done["env"]["CUDA_VISIBLE_DEVICES"].as_str(), job.variable("OPENS").as_str()),
            (Some("0\\,1\\,2"), "1,2,3")
        );
    }
    assert_eq!(mom.node.states().matches("held").count(), 3, "between two tasks");
    mom.hook(json!({ "type": "end" }));
    assert_eq!(
        (mom.node.states().matches("free").count(), mom.node.reading(2).mode),
        (8, Some(Mode::Shared))
    );

    let (done, job) = mom.launch("(node1:ncpus=1)", json!({}));
    assert_eq!(
        (done["env"]["CUDA_VISIBLE_DEVICES"].as_str(), job.variable("OPENS").as_str()),
        (Some(""), "")
    );
}

#[test]
#[ignore = "needs root"]
fn beside_pbs_cgroups_its_choice_is_adopted() {
    let mom = pbs("m2070-3", "");
    mom.node.write(
        "mom/aux/13.node1.env",
        &format!("CUDA_VISIBLE_DEVICES={}\nCUDA_DEVICE_ORDER=PCI_BUS_ID\n", mom.node.uuid(1)),
    );
    mom.hook(json!({ "type": "begin", "exec_vnode": "(node1:ngpus=1)" }));
    assert_eq!(mom.node.states(), "free held free");
    // A later hook rejected that run, so no end hook came. The next run has another card.
    mom.node.write("mom/aux/13.node1.env", &format!("CUDA_VISIBLE_DEVICES={}\n", mom.node.uuid(2)));
    mom.hook(json!({ "type": "begin", "exec_vnode": "(node1:ngpus=1)", "run": 2 }));
    assert_eq!(mom.node.states(), "free free held");
}

#[test]
#[ignore = "needs root"]
fn a_job_is_held_only_if_it_is_refused_and_the_counts_drop_to_what_can_be_had() {
    let mom = pbs("k20c-2", "");
    mom.server_has(&[("node1", 2)], &[]);
    let begin = |exec_vnode: &str| mom.hook(json!({ "type": "begin", "exec_vnode": exec_vnode }));
    let refused = begin("(node1:ngpus=3)");
    assert!(
        refused["hold"] == "u"
            && refused["rejected"].as_str().unwrap().contains("this node has 2 x K20c")
    );

    mom.node.grant("admin", "1");
    let busy = begin("(node1:ngpus=2)");
    // A rerun that is asked for at begin sticks to the job, and undoes each of its later runs.
    assert!(busy["rejected"].is_string() && busy["hold"].is_null() && busy["rerun"] == false);
    assert_eq!((counts(&busy), &busy["tries"]), (json!({ "node1": 1 }), &json!(4)));

    mom.node.fault("nvmlInit", None, Effect::Error(9));
    let fault = begin("(node1:ngpus=1)");
    assert!(counts(&fault) == json!({ "node1": 0 }) && fault["vnode"]["state"].is_null());
    assert!(begin("(node1:ncpus=1)")["rejected"].is_null());
    mom.server_has(&[("node1", 0)], &[]);
    mom.node.faults(&Default::default());
    mom.node.epilog("admin").ok();
    assert_eq!(mom.periodic(), json!({ "node1": 2 }));
}

#[test]
#[ignore = "needs root"]
fn vnodes_of_any_name_lose_a_sick_card_and_an_admins_count_is_kept() {
    let mom = pbs("pcie-8", "");
    let (first, second) = ("gpu02.lab[0]", "gpu02.lab[1]");
    mom.server_has(&[(first, 4), (second, 4)], &[]);
    mom.node.check("quarantine 1 --reason fan").ok();
    assert_eq!(mom.periodic(), json!({ second: 3 }));
    mom.server_has(&[(first, 1), (second, 3)], &[]);
    mom.node.check("resume 1").ok();
    assert_eq!(mom.periodic(), json!({ second: 4 }));
    mom.server_has(&[(first, 1), (second, 4)], &[]);
    assert_eq!(mom.periodic(), json!({}));
    // A node that is well does not ask the server at all.
    mom.node.script("mom/bin/pbsnodes", &format!("touch {}/asked", mom.node.dir()));
    assert!(mom.periodic() == json!({}) && !mom.node.path("asked").exists());
    // Nor does one that has never had a GPU.
    mom.node.shell("rm -r state/* lib/libnvidia-ml.so.1 /dev/nvidia[0-9]*").ok();
    assert!(mom.periodic() == json!({}) && !mom.node.path("asked").exists());
}

#[test]
#[ignore = "needs root"]
fn a_job_that_the_server_has_dropped_is_taken_back_or_counted_out() {
    let mom = pbs("k20c-2", "");
    let begin =
        |id| mom.hook(json!({ "type": "begin", "id": id, "exec_vnode": "(node1:ngpus=2)" }));
    begin("13.node1");
    mom.server_has(&[("node1", 2)], &["13.node1"]);
    assert_eq!((mom.periodic(), mom.node.states().as_str()), (json!({}), "held held"));
    mom.server_has(&[("node1", 2)], &["14.node1"]);
    assert_eq!((counts(&begin("14.node1")), mom.node.states().as_str()), (json!({}), "free free"));

    // This one has begun. A suspended job is such a one.
    assert!(begin("14.node1")["rejected"].is_null());
    mom.node.write("mom/mom_priv/jobs/14.node1.JB", "");
    mom.server_has(&[("node1", 2)], &["15.node1"]);
    assert_eq!(counts(&begin("15.node1")), json!({ "node1": 0 }));
    assert!(mom.node.read("server-calls").contains("restrict_res_to_release_on_suspend = 'ncpus,"));
}

#[test]
#[ignore = "needs root"]
fn a_job_never_starts_with_fewer_gpus_than_it_asked_for() {
    let mom = pbs("pcie-8", "");
    let begin = |run: u32| {
        let (exec_vnode, exec_host) =
            ("(a:ncpus=1)+(b:ncpus=1:ngpus=2)+(c:ncpus=1)", "node1/0+node1/1+node1/2");
        let select = "3:ncpus=1:ngpus=2";
        mom.hook(json!({ "type": "begin", "exec_vnode": exec_vnode, "exec_host": exec_host, "select": select, "run": run }))
    };
    begin(1);
    assert_eq!(mom.node.states().matches("held").count(), 6);
    mom.node.write("mom/aux/13.node1.env", &format!("CUDA_VISIBLE_DEVICES={}\n", mom.node.uuid(7)));
    assert!(
        begin(2)["rejected"].as_str().unwrap().contains("needs 6 GPUs, and pbs_cgroups gave it 1")
    );
}

#[test]
#[ignore = "needs root"]
fn a_sites_own_text_under_one_of_our_names_stops_no_job() {
    let mom = pbs("k20c-2", "");
    let event = json!({
        "type": "begin", "exec_vnode": "(node1:ngpus=1)", "select": "1:ngpus=1:gpu=a40",
        "resources": { "gpu_mode": "compute" },
    });
    assert_eq!(
        (&mom.hook(event)["rejected"], mom.node.states().as_str()),
        (&Value::Null, "held free")
    );
}

#[test]
#[ignore = "needs root"]
fn no_job_takes_a_node_offline() {
    let mom = pbs("k20c-2", "");
    mom.server_has(&[("node1", 2)], &[]);
    mom.node.check("quarantine 1 --reason fan").ok();
    let begin =
        |_| mom.hook(json!({ "type": "begin", "exec_vnode": "(node1:ngpus=2)" }))["vnode"].take();
    let tries: Vec<Value> = (0..8).map(begin).collect();
    assert!(tries.iter().all(|vnode| vnode["state"].is_null()), "{tries:?}");
}

#[test]
#[ignore = "needs root"]
fn a_task_of_a_job_from_before_the_hook_is_left_alone() {
    let mom = pbs("k20c-2", "");
    let (done, job) = mom.launch("(node1:ngpus=1)", json!({ "CUDA_VISIBLE_DEVICES": "1" }));
    assert_eq!(
        (&done["env"], job.variable("OPENS").as_str()),
        (&json!({ "CUDA_VISIBLE_DEVICES": "1" }), "0,1")
    );
}

#[test]
#[ignore = "needs root"]
fn beside_pbs_cgroups_gpu_jobs_run_and_wait_while_it_could_pick_a_sick_card() {
    let mut mom = pbs("k20c-2", "");
    let with_devices = |mom: &Mom, is_on: bool| {
        mom.node.write("mom/mom_priv/hooks/pbs_cgroups.HK", "type=site\n");
        let config = json!({ "cgroup": { "devices": { "enabled": is_on } } });
        mom.node.write("mom/mom_priv/hooks/pbs_cgroups.CF", &config.to_string());
    };
    with_devices(&mom, true);
    mom.server_has(&[("node1", 2)], &[]);
    mom.node.check("quarantine 1 --reason fan").ok();
    assert_eq!(mom.periodic(), json!({ "node1": 0 }));

    with_devices(&mom, false);
    mom = Mom::new(mom.node, "pbs");
    let calls = mom.node.read("server-calls");
    assert!(
        calls.contains("resources_available.gpus=2")
            && calls.contains("import hook gpu_hooks_submit")
    );
    let asked = json!({ "select": "2:ncpus=1:ngpus=1", "ngpus": null });
    let submit = mom
        .hook_call(json!({ "type": "queuejob", "resources": asked }))
        .replace("hook.py", "submit.py");
    assert_eq!(mom.daemon(&submit).ok().json()["resources"]["select"], "2:ncpus=1:gpus=1");
}

#[test]
#[ignore = "needs root"]
fn the_classic_prologue_reads_the_jobs_file_and_the_profile_does_the_rest() {
    let mom = pbs("m2070-3", "--classic");
    let job = |variables: &str| {
        let attributes = format!(
            "run_version = 1\neuser = user1\nexec_host2 = node1:15002/0\nVariable_List = {variables}\nResource_List.ncpus = 1\nexec_vnode = (node1:ngpus=2:ncpus=1)"
        );
        mom.node.script("mom/bin/printjob.bin", &format!("echo '{attributes}'"));
        mom.daemon(&Mom::fork("./prologue 29.node1 user1 user1 || exit; export PBS_JOBID=29.node1 GPU_HOOKS_JOB=28.node1; . /etc/profile.d/gpu-hooks.sh; env"))
    };
    job("A=1\nexec_vnode = (node1:ngpus=3)").denied(2, "exec_vnode exactly once");
    assert_eq!(job("A=1").devices(), "0,1");
    mom.daemon("./epilogue 29.node1 user1 user1 job.sh 20329 ncpus=3 cput=0 workq null 0").ok();
    assert_eq!(mom.node.states(), "free free free");
}

#[test]
#[ignore = "needs root"]
fn the_epilogue_hook_adds_the_summary_only_to_the_owners_separate_error_file() {
    let mom = pbs("m2070-3", "").with_summaries();
    mom.node.write("users", "user1:x:4001:4001::/:/bin/sh\n");
    mom.node
        .shell("mount --bind users /etc/passwd; for file in err joined; do install -o 4001 /dev/null $file; done; touch roots")
        .ok();
    for (id, join, name) in
        [("1.node1", "n", "err"), ("2.node1", "n", "roots"), ("3.node1", "eo", "joined")]
    {
        mom.hook(json!({ "type": "begin", "id": id, "exec_vnode": "(node1:ngpus=2)" }));
        let done = mom.hook(
            json!({ "type": "epilogue", "id": id, "join": join, "stderr": mom.node.path(name) }),
        );
        assert_eq!(done["used"], json!({}));
    }
    assert!(mom.node.read("err").starts_with("gpu-epilog: job 1.node1: 2 x M2070"));
    assert_eq!(
        (mom.node.read("roots") + &mom.node.read("joined"), mom.node.states()),
        (String::new(), "free free free".into())
    );
}

mod cgroup_v1 {
    use super::*;

    #[test]
    #[ignore = "needs root and the v1 devices controller"]
    fn an_interactive_job_is_fenced_in_a_cgroup_v1_that_allows_every_device() {
        let mom = pbs("pcie-8", "");
        mom.hook(json!({ "type": "begin", "exec_vnode": "(node1:ngpus=1)" }));
        let cgroup = mom.node.cgroup.as_ref().unwrap().directory.join("pbs_jobs/13.node1");
        let as_pbs_cgroups = format!(
            "mkdir -p {0}; echo a >{0}/devices.deny; echo 'c *:* rwm' >{0}/devices.allow; echo $$ >{0}/cgroup.procs",
            cgroup.display()
        );
        let launch = mom.hook_call(json!({ "type": "launch", "exec_vnode": "(node1:ngpus=1)" }));
        let shell = format!(
            "{launch} >/dev/null; {LIST_OPENABLE}; head -c 1 /dev/zero | wc -c; : </dev/nvidiactl"
        );
        // For `qsub -I` the hook runs one fork lower.
        let run = mom.daemon(&Mom::fork(&format!("{as_pbs_cgroups}\n({shell})\ntrue")));
        assert_eq!(run.lacks("not permitted").out, "OPENS=3\n1\n");
    }
}
