//! What an admin learns of held GPUs that do nothing.

use serde_json::Value;

use crate::{
    commands::metering::unaccounted,
    harness::{
        Node, eventually,
        load::{PID, assert_near},
    },
};

fn told(node: &Node) -> Vec<Value> {
    node.read("told").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn status_and_prometheus_show_for_how_long_while_the_checks_keep_up() {
    let node = unaccounted(4);
    node.grant("a", "3 --owner ada");
    node.run_on(0, PID, 0.0, &[(9000.0, 90, 500)]);
    node.patrol_for(5);
    node.check("status")
        .ok()
        .says("GPU 1,2: idle for 5m under job a of ada.")
        .lacks("runs nothing");
    let gpus = node.gpus();
    assert_eq!((&gpus[0]["idle_seconds"], &gpus[3]["idle_seconds"]), (&0.into(), &Value::Null));
    assert_near(&gpus[1]["idle_seconds"], 310.0, 11.0);
    let metrics = node.check("health --format prometheus").out;
    let series: Vec<&str> =
        metrics.lines().filter(|it| it.starts_with("gpu_hooks_gpu_idle")).collect();
    assert!(series.len() == 3 && series[1].contains("user=\"ada\"} 3"), "{series:?}");
    node.shell("GPU_HOOKS_JOB=a gpu-check job")
        .says("So far: 3 x H100")
        .says("GPU 0 90% busy in 6 samples");

    node.let_pass(600);
    assert_eq!(node.gpus()[1]["idle_seconds"], Value::Null);
    node.patrol();
    assert_near(&node.gpus()[1]["idle_seconds"], 0.0, 20.0);
}

#[test]
fn each_idle_spell_makes_one_event_and_the_job_keeps_its_gpus() {
    let node = unaccounted(2);
    let tell = node.script("tell", &format!("cat >>{}/told", node.dir()));
    node.configure(&format!("idle_minutes = 3\non_event = ['{tell}']"));
    node.grant("a", "2 --owner ada");
    node.run_on(
        0,
        PID,
        0.0,
        &[(400.0, 90, 500), (350.0, 0, 500), (60.0, 90, 500), (900.0, 0, 500)],
    );
    node.patrol_for(2);
    assert_eq!(node.events(&["idle"]), "");
    node.patrol_for(4);
    assert_eq!(node.events(&["idle"]), "idle");
    node.patrol_for(6);
    eventually("on_event has run", || told(&node).len() == 2);
    let [first, second] = &told(&node)[..] else { panic!() };
    assert_eq!(
        (&first["job"], &first["user"], &first["held"]),
        (&"a".into(), &"ada".into(), &2.into())
    );
    assert_eq!((&first["gpus"][0]["label"], &first["gpus"][1]), (&"1".into(), &Value::Null));
    assert_eq!(second["gpus"].as_array().unwrap().len(), 2);
    node.patrol_for(7);
    assert_eq!(
        (node.events(&["idle"]), node.states()),
        ("idle idle idle".into(), "held held".into())
    );
}

#[test]
fn there_is_no_event_across_a_missed_check_or_with_no_limit() {
    let node = unaccounted(1);
    node.configure("idle_minutes = 5");
    node.grant("a", "1");
    node.patrol_for(3);
    node.let_pass(600);
    node.patrol_for(3);
    node.configure("idle_minutes = 0");
    node.patrol_for(3);
    assert_eq!(node.events(&["idle"]), "");
}
