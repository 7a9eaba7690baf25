//! `gpu-check usage`.

use serde_json::{Value, json};

use crate::{
    commands::metering::accounted,
    harness::{
        Node, Run,
        load::{PID, assert_near},
    },
};

/// Ada has used one of two GPUs to 80% for two hours, and Bob shares a third since an hour ago.
fn used() -> Node {
    let node = accounted(4);
    node.grant("4712.10", "2 --owner ada");
    node.run_on(0, PID, 0.0, &[(7199.0, 80, 500)]);
    node.let_pass(7200);
    node.epilog("4712.10").ok();
    node.grant("b", "1 --owner bob --share");
    node.let_pass(3600);
    node
}

fn rows(node: &Node, options: &str) -> Vec<Value> {
    node.check(&format!("usage --json {options}")).ok().json()["rows"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_hours(row: &Value, expected: [f64; 4]) {
    for (name, hours) in ["held", "used", "wasted", "unknown"].into_iter().zip(expected) {
        assert_near(&row[format!("{name}_hours")], hours, 0.03);
    }
}

#[test]
fn hours_are_held_and_then_used_wasted_or_unknown() {
    let node = used();
    let by_user = rows(&node, "");
    assert_hours(&by_user[0], [4.0, 1.6, 2.4, 0.0]);
    assert_near(&by_user[0]["energy_kwh"], 0.68, 0.01);
    assert_hours(&by_user[1], [1.0, 0.0, 0.0, 1.0]);
    assert_eq!((&by_user[1]["user"], &by_user[1]["energy_kwh"]), (&json!("bob"), &Value::Null));
    let by_gpu = rows(&node, "--by GPU");
    assert_eq!((&by_gpu[0]["gpu"], &by_gpu[0]["uuid"]), (&json!("1"), &json!(node.uuid(1))));
    assert_hours(&rows(&node, "--by job --since 30m")[0], [1.0, 0.4, 0.6, 0.0]);
    node.check("usage --by job -n 1")
        .ok()
        .says("4712.10 ada 1 4.0")
        .says("all 2 5.0")
        .says("-n 0 shows all");
    node.check("usage --until 2020-01-01").ok().says("No job held");
    node.check("usage --since 1h --until 2h").denied(3, "later than");
}

#[test]
fn a_spreadsheet_reads_each_name_as_text() {
    let node = used();
    for (job, owner) in [("c", "=cmd|'/c calc'!A1"), ("d", "a,\"b\"\nc"), ("7", " @sum")] {
        Run::of(node.binary("gpu-prolog", &format!("--job {job} --gpus 1 --owner")).arg(owner))
            .ok();
    }
    node.write("usage.csv", &node.check("usage --by job --csv").ok().out);
    let read = "import csv, json; print(json.dumps(sorted(row[:2] for row in csv.reader(open('usage.csv')))))";
    let names = Run::of(node.command("python3").args(["-c", read])).json();
    assert_eq!(names[0], json!(["'4712.10", "ada"]));
    assert!(names[1][0] == "7" && names[1][1].as_str().unwrap().starts_with('\''), "{names}");
    assert_eq!((&names[3][1], &names[4][1]), (&json!("'=cmd|'/c calc'!A1"), &json!("a,\"b\"?c")));
}

#[test]
fn several_nodes_files_add_up_and_a_copy_counts_once() {
    let node = used();
    let history = node.read("state/history.jsonl");
    let other = history.replace("GPU-", "GPU-0").replace("\"host\":\"", "\"host\":\"other-");
    node.write(
        "node2/history.jsonl",
        &format!("\u{feff}{}\r\n{{\"event\":\"release\",", other.replace('\n', "\r\n")),
    );
    node.write("copy", &history);
    let run = node.check("usage --by job --json state node2/history.jsonl copy").exits(1);
    assert_eq!(run.codes(), ["unreadable"]);
    assert_hours(&run.json()["rows"][0], [8.0, 3.2, 4.8, 0.0]);
    assert_eq!(run.json()["rows"].as_array().unwrap().len(), 1);
    node.check("usage /etc/passwd").denied(3, "not a history file");
    node.check("usage /dev/zero").denied(3, "more than 1 MiB");
    node.check("usage etc").denied(3, "holds no history file");
    node.check("usage missing").denied(3, "cannot read missing");
}

#[test]
fn hours_outlive_the_history_within_a_bound() {
    let node = used();
    let (history, before) = (node.read("state/history.jsonl"), rows(&node, "")[0].clone());
    let grant = history.lines().last().unwrap().to_owned() + "\n";
    for old in 0..10 {
        let file = std::fs::File::create(
            node.path(&format!("state/history.jobs.100000000000{old}.jsonl")),
        );
        file.unwrap().set_len(8 << 20).unwrap();
    }
    node.write("state/history.1.jsonl", &history);
    node.write("state/history.jsonl", &grant.repeat((4 << 20) / grant.len() + 1));
    node.epilog("b").ok();
    assert!(!node.path("state/history.jobs.1000000000000.jsonl").exists());
    node.shell(
        "rm state/history.jobs.100000000000[1-9].jsonl; ! grep -l 4712 state/history.1.jsonl",
    )
    .ok();
    assert_eq!(rows(&node, "")[0], before);
    // As if the hook had been killed before it moved the history on.
    node.write("state/history.1.jsonl", &history);
    assert_eq!(rows(&node, "")[0], before);
}
