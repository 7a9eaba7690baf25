//! What an epilog ends, waits for and tells.

use crate::harness::{
    Node, Process, eventually,
    faults::{Effect, Faults},
};

/// A job whose shell lives on, with a worker on its first GPU.
fn job_with_worker(node: &Node, arguments: &str) -> (Process, String) {
    let script = format!(
        "eval \"$(gpu-prolog --pid $$ --job {arguments})\"; sleep 600 & {}; echo $! >pid.new; mv pid.new pid.$$; exec sleep 600",
        node.occupy_from_shell()
    );
    let job = node.spawn(&script);
    let file = format!("pid.{}", job.pid());
    eventually("the worker runs", || node.path(&file).exists());
    (job, node.read(&file).trim().to_owned())
}

fn runs(pid: &str) -> bool {
    gpu_hooks::os::process::Process::find(pid.parse().unwrap()).is_some()
}

#[test]
fn the_epilog_waits_for_the_memory_of_what_it_ended() {
    let node = Node::named("k20c-2");
    let (job, worker) = job_with_worker(&node, "a --gpus 1");
    node.faults(&Faults { linger_milliseconds: 300, ..Faults::default() });
    let calls = node.calls(|| {
        drop(
            node.epilog("a")
                .ok()
                .says(&format!("ended 1 leftover process (sleep {worker})"))
                .lacks("withheld"),
        )
    });
    assert!(calls.iter().filter(|call| call.contains("GetMemoryInfo")).count() > 2);
    assert!(!runs(&worker) && job.is_alive(), "only what is on the GPU is ended");
}

#[test]
fn an_epilog_with_nothing_to_wait_for_looks_once() {
    let node = Node::named("k20c-2");
    node.grant("a", "1");
    let calls = node.calls(|| drop(node.epilog("a").ok()));
    assert_eq!(calls.iter().filter(|call| call.contains("GetMemoryInfo")).count(), 1);
}

#[test]
fn a_sharers_epilog_spares_the_other_sharer() {
    let node = Node::named("k20c-2");
    let (_first, first_worker) = job_with_worker(&node, "a --gpus 1 --share");
    let (_second, second_worker) = job_with_worker(&node, "b --gpus 1 --share");
    node.epilog("a").ok().lacks("withheld");
    assert!(!runs(&first_worker) && runs(&second_worker));
}

#[test]
fn the_hook_spares_the_process_that_called_it() {
    let node = Node::named("k20c-2");
    let script = format!(
        "eval \"$(gpu-prolog --job a --gpus 1 --pid $$)\"; echo \"$GPU_HOOKS_UUIDS 900\" >{}/lib/clients/$$; gpu-epilog --job a; echo alive",
        node.dir()
    );
    node.shell(&script).ok().says("alive").says("so it is withheld");
}

#[test]
fn a_prolog_waits_for_an_epilog_that_is_under_way() {
    let node = Node::named("k20c-2");
    let (_job, worker) = job_with_worker(&node, "a --gpus 2");
    node.faults(&Faults { linger_milliseconds: 1500, ..Faults::default() });
    let _epilog = node.spawn("gpu-epilog --job a 2>/dev/null");
    eventually("the epilog is at work", || !runs(&worker));
    node.faults(&Faults::default());
    assert_eq!(node.grant("b", "2"), [0, 1]);
}

#[test]
fn an_admin_takes_a_running_jobs_gpus_only_by_force() {
    let node = Node::named("k20c-2");
    let (_job, worker) = job_with_worker(&node, "a --gpus 1");
    node.grant("b", "1");
    node.check("release a").denied(2, "still running");
    node.check("release c").denied(2, "holds no GPU");
    assert!(runs(&worker));
    node.check("release a --force").ok();
    node.check("release b").ok();
    assert!(!runs(&worker));
    assert_eq!(node.states(), "free free");
}

#[test]
fn an_epilog_that_had_to_wait_leaves_the_jobs_next_run_alone() {
    let node = Node::named("k20c-2");
    node.grant("a", "1");
    node.fault("nvmlInit", None, Effect::Hang);
    let first = node.spawn("exec gpu-epilog --job a");
    eventually("the first epilog has the grant", || {
        node.read("state/state.json").contains("cleaning")
    });
    let second = node.spawn("exec gpu-epilog --job a");
    eventually("the second waits", || {
        node.shell(&format!("grep -q nanosleep /proc/{0}/wchan && kill -STOP {0}", second.pid()))
            .code
            == 0
    });
    drop(first);
    node.faults(&Faults::default());
    node.grant("a", "1");
    node.shell(&format!("kill -CONT {}", second.pid())).ok();
    eventually("it ends", || !second.is_alive());
    assert_eq!(node.states(), "held free");
}

#[test]
fn a_claim_that_never_became_a_grant_gets_nothing_signalled() {
    let node = Node::named("k20c-2");
    node.check("init").ok();
    let owner = node.sleeper();
    node.occupy(0, owner.pid());
    node.fault("nvmlInit", None, Effect::Hang);
    let prolog = node.spawn(&format!("exec gpu-prolog --job a --gpus 1 --pid {}", owner.pid()));
    eventually("it has claimed", || node.read("state/state.json").contains("claiming"));
    drop(prolog);
    node.faults(&Faults::default());
    assert!(node.grant("b", "1") == [1] && owner.is_alive());
}
