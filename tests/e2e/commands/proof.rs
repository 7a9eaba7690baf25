//! The CUDA proof: when it runs, and what each result leads to.

use std::process::Command;

use gpu_hooks::model::reading::Mode;

use crate::{
    harness::checkout::in_checkout,
    harness::{
        Cgroups, Node, Run, eventually,
        faults::{Effect, Faults, Rule},
    },
};

/// The cards on which `work` launches the kernel.
fn proven(node: &Node, work: impl FnOnce()) -> String {
    let calls = node.calls(work);
    let cards = calls.iter().filter_map(|call| call.strip_prefix("cuLaunchKernel "));
    cards.collect::<Vec<_>>().join(" ")
}

fn proven_by(node: &Node, script: &str) -> String {
    proven(node, || drop(node.shell(script)))
}

#[test]
fn test_passes_idle_cards_and_leaves_the_rest_alone() {
    let node = Node::h100(3);
    node.grant("a", "1");
    let stranger = node.sleeper();
    node.occupy(1, stranger.pid());
    let cards = proven(&node, || {
        node.check("test")
            .exits(1)
            .says("skip GPU 0: job a holds it")
            .says("skip GPU 1: in use by pid")
            .says("pass GPU 2");
    });
    assert_eq!(cards, "2");
    assert_eq!(node.check("test 2 --json").ok().json()["checks"][0]["result"], "pass");
    node.check("test 2 9").denied(3, "no GPU here is called");
    assert_eq!(node.states(), "held occupied free");

    let mig = Node::named("a100-mig");
    mig.prolog("--job a --gpus 1 --model 3g").ok();
    assert_eq!(proven_by(&mig, "gpu-check init"), "0");
    mig.check("test").says("skip GPU 0:0").says("pass GPU 0:1 pass GPU 0:2 pass GPU 0:3");
}

#[test]
#[ignore = "needs root"]
fn it_runs_at_init_before_a_lift_and_after_trouble_but_in_no_ordinary_hook() {
    let node = Node::h100(2);
    node.configure("timeout_seconds = 4");
    assert_eq!(proven_by(&node, "gpu-check init"), "0 1");
    let job = "gpu-prolog --job a --gpus 2; gpu-check status; gpu-check health; gpu-epilog --job a";
    assert!(!node.calls(|| drop(node.shell(job))).iter().any(|call| call.starts_with("cu")));
    assert_eq!(proven_by(&node, "gpu-check quarantine 1 --reason x; gpu-check resume 1"), "1");

    node.grant("a", "2");
    node.xid(1, 13);
    assert_eq!(proven_by(&node, "gpu-epilog --job a"), "1");

    let owner = node.spawn("trap '' TERM; sleep 600 & echo $! >child; wait");
    eventually("it has a child", || !node.read("child").is_empty());
    node.grant("b", &format!("2 --pid {}", owner.pid()));
    node.occupy(0, node.read("child").trim().parse().unwrap());
    assert_eq!(proven_by(&node, "gpu-epilog --job b"), "0");

    // With no epilog, the prolog that cleans up leaves it to the node check.
    let owner = node.sleeper();
    node.grant("c", &format!("2 --pid {}", owner.pid()));
    drop(owner);
    node.xid(1, 31);
    assert_eq!(proven_by(&node, "gpu-prolog --job d --gpus 1"), "");
    assert_eq!(proven_by(&node, "gpu-check health --patrol; gpu-check health --patrol"), "1");
}

#[test]
#[ignore = "needs root"]
fn the_node_check_proves_one_stale_card_at_a_time_and_any_that_is_busy_with_nothing() {
    let node = Node::h100(3);
    let patrol = || proven(&node, || drop(node.patrol()));
    assert_eq!(patrol(), "");
    node.grant("a", "1");
    node.age("state/health.json");
    assert_eq!([patrol(), patrol(), patrol()], ["1", "2", ""]);
    node.set(2, |it| it.utilization_percent = Some(100));
    assert_eq!((patrol().as_str(), node.states().as_str()), ("2", "held free free"));
    node.fault("cuCtxSynchronize", Some(2), Effect::Error(702));
    node.patrol().exits(1).says("GPU 2: it failed the CUDA proof: CUDA gives error 702");
}

#[test]
fn a_wrong_result_waits_for_an_admin_and_for_a_right_one() {
    let node = Node::h100(2);
    node.fault("flipBit", Some(0), Effect::Error(1));
    node.check("test")
        .exits(2)
        .says("fail GPU 0: it got 1 of 1024 results wrong")
        .says("pass GPU 1");
    node.check("resume 0").denied(2, "results wrong");
    node.mend_driver();
    node.reboot();
    node.check("init").ok().says("1 out of service");
    node.check("resume 0").ok();
}

#[test]
#[ignore = "needs root"]
fn an_error_or_a_hang_on_one_card_is_a_doubt_and_then_a_quarantine_that_passes() {
    for (call, effect) in [
        ("cuInit", Effect::Error(999)),
        ("cuDevicePrimaryCtxRetain", Effect::Error(999)),
        ("cuLaunchKernel", Effect::Crash),
        ("cuCtxSynchronize", Effect::Hang),
    ] {
        let node = Node::h100(2).in_cgroup(Cgroups::Native);
        node.configure("timeout_seconds = 4");
        node.grant("a", "1");
        node.xid(0, 43);
        node.fault(call, Some(0), effect);
        node.epilog("a").ok().says("afterwards, it failed the CUDA proof");
        assert_eq!(node.grant("b", "1"), [1]);
        node.patrol().exits(1).says("GPU 0 is quarantined");
        node.patrol().exits(1);
        node.mend_driver();
        node.patrol().ok().says("2 of 2");
    }
}

#[test]
fn what_only_keeps_it_from_running_is_not_sickness() {
    let node = Node::h100(1);
    for (call, code, why) in [
        ("cuInit", 34, "stub"),
        ("cuDevicePrimaryCtxRetain", 2, "too little memory"),
        ("cuModuleLoadData", 221, "can't compile"),
        ("cuModuleLoadData", 222, "can't compile"),
    ] {
        node.fault(call, None, Effect::Error(code));
        node.check("test").exits(1).says(why);
        node.shell("gpu-check init && gpu-check health --patrol").ok().says("could not test");
    }
    node.fault("cuInit", None, Effect::ErrorOnce(999));
    node.check("test").ok();
    node.set(0, |it| it.mode = Some(Mode::Prohibited));
    node.check("test").exits(1).says("prohibited mode");
    node.set(0, |it| it.mode = Some(Mode::Shared));
    node.drop_symbols(&["cuInit"]);
    node.check("test").exits(1).says("cannot load CUDA's library");
    node.shell("gpu-check quarantine 0 --reason x && gpu-check resume 0 && gpu-check health").ok();
}

#[test]
#[ignore = "needs root"]
fn a_cuda_that_does_not_start_is_a_node_fault_that_ends_by_itself() {
    for (code, cause, finds, looks) in [
        (999, "nvidia-uvm", "gpu-check init", "gpu-prolog --job b --gpus 1"),
        (802, "fabric manager", "gpu-check health --patrol", "gpu-check health"),
        (803, "does not match", "gpu-check test", "gpu-check health --patrol"),
    ] {
        let node = Node::h100(3);
        node.grant("a", "1");
        node.fault("cuInit", None, Effect::Error(code));
        node.shell(finds).exits(2).says(cause);
        node.prolog("--job b --gpus 1").denied(69, cause);
        node.check("health").exits(2).says("0 of 3").says(cause);
        node.mend_driver();
        node.shell(looks).ok();
        assert_eq!(node.events(&["quarantine"]), "");
    }
}

#[test]
fn a_user_is_not_blamed_for_a_cuda_that_does_not_start() {
    let node = Node::h100(1);
    node.fault("cuInit", None, Effect::Error(999));
    node.shell("eval \"$(gpu-prolog --job a --gpus 1)\"; gpu-check --cuda")
        .exits(2)
        .says("nvidia-uvm")
        .says("tell the admins")
        .lacks("gpu-check env");
}

#[test]
fn a_job_takes_its_card_from_under_the_proof() {
    let node = Node::h100(1);
    let hang = Rule { call: "cuCtxSynchronize".to_owned(), card: None, effect: Effect::Hang };
    node.faults(&Faults { rules: vec![hang], linger_milliseconds: 300, ..Faults::default() });
    node.write("lib/calls.log", "");
    let _test = node.spawn("gpu-check test >new; mv new result");
    eventually("it runs", || node.read("lib/calls.log").contains("cuCtxSynchronize"));
    node.check("status").ok();
    node.grant("a", "1 --mode exclusive_process");
    eventually("it has ended", || node.read("result").contains("a job has taken it"));
    assert_eq!(node.states(), "held");
    node.check("health").ok();
}

#[test]
#[ignore = "needs root"]
fn a_faulty_card_stays_out_while_something_keeps_the_proof_from_it() {
    let node = Node::h100(2);
    node.fault("flipBit", Some(1), Effect::Error(1));
    node.check("test 1").exits(2);
    node.set(1, |it| it.mode = Some(Mode::Prohibited));
    node.check("resume 1").denied(2, "it has yet to pass the CUDA proof, but it is in prohibited");

    node.xid(0, 119);
    node.patrol();
    node.reboot();
    node.fault("cuDevicePrimaryCtxRetain", Some(0), Effect::Error(46));
    node.patrol().says("It was tried again: it has yet to pass the CUDA proof");
    node.mend_driver();
    node.patrol().says("1 of 2");
}

#[test]
#[ignore = "needs root"]
fn cuda_losing_sight_of_cards_that_have_computed_is_a_node_fault() {
    let node = Node::h100(2);
    node.fault("cuInit", None, Effect::Error(100));
    node.patrol().exits(2).says("it no longer finds the cards");
    node.mend_driver();
    node.patrol().ok();

    let graphics_only = Node::named("k20c-2");
    graphics_only.fault("cuInit", None, Effect::Error(100));
    graphics_only.check("init").ok().says("could not test: CUDA does not list it");
    graphics_only.patrol().ok();
}

mod external_tools {
    use super::*;

    #[test]
    #[ignore = "needs scripts/test, for NVIDIA's ptxas"]
    fn ptxas_assembles_the_kernel_for_the_oldest_and_the_newest_cards() {
        let assemble = |ptxas: &str, card: &str| {
            let mut command = Command::new(in_checkout("target/ptxas/nvidia").join(ptxas));
            command.args(["--warning-as-error", "--output-file", "/dev/null", "--gpu-name", card]);
            Run::of(command.arg(in_checkout("src/driver/cuda/proof.ptx")))
        };
        assemble("cuda_nvcc/bin/ptxas", "sm_35").ok();
        let help =
            Run::of(Command::new(in_checkout("target/ptxas/nvidia/cu13/bin/ptxas")).arg("-h"));
        let numbers =
            help.out.split("'sm_").filter_map(|rest| rest.split_once('\'')?.0.parse().ok());
        let newest: u32 = numbers.max().unwrap();
        assert!(newest >= 120);
        assemble("cu13/bin/ptxas", &format!("sm_{newest}")).ok();
    }
}
