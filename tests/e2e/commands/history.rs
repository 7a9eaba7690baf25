//! The history and syslog.

use crate::harness::{Node, Run};

fn events(node: &Node, filters: &str) -> Vec<String> {
    let events = node.check(&format!("history --json {filters}")).json()["events"]
        .as_array()
        .unwrap()
        .clone();
    events
        .iter()
        .map(|it| {
            format!("{} {}", it["event"].as_str().unwrap(), it["job"].as_str().unwrap_or("-"))
        })
        .collect()
}

#[test]
fn events_are_found_by_job_user_and_gpu() {
    let node = Node::named("k20c-2");
    node.grant("7.1", "1 --owner ada");
    node.grant("77", "1 --owner bob");
    node.prolog("--job 8 --gpus 1 --owner bob").exits(75);
    node.check("quarantine 1 --reason fan").ok();
    node.epilog("7.1").ok();
    assert_eq!(
        events(&node, ""),
        ["grant 7.1", "grant 77", "busy 8", "quarantine 77", "release 7.1"]
    );
    assert_eq!(events(&node, "--job 7"), ["grant 7.1", "release 7.1"]);
    assert_eq!(events(&node, "--user bob"), ["grant 77", "busy 8", "quarantine 77"]);
    assert_eq!(events(&node, "--gpu 1"), ["grant 77", "quarantine 77"]);
    assert_eq!(events(&node, "-n 1"), ["release 7.1"]);
}

#[test]
fn who_had_a_gpu_last_night_includes_those_who_had_it_all_night() {
    let node = Node::named("k20c-2");
    node.grant("earlier", "1");
    node.epilog("earlier").ok();
    node.grant("all-night", "1");
    node.grant("still-here", "1");
    let year = &node.read("state/history.jsonl")[20..24].to_owned();
    for name in ["state/history.jsonl", "state/state.json"] {
        node.write(name, &node.read(name).replace(&format!("\"{year}-"), "\"2020-"));
    }
    node.epilog("all-night").ok();
    node.grant("later", "1");
    assert_eq!(
        events(&node, "--since 2021-03-01T18:00 --until 2021-03-02"),
        ["grant still-here", "release all-night"]
    );
    assert_eq!(events(&node, "--since 12h --gpu 0"), ["release all-night", "grant later"]);
    node.check("history --since teatime").denied(3, "is not a time");
}

#[test]
fn the_history_is_bounded_and_a_cut_line_takes_no_other_with_it() {
    let node = Node::named("k20c-2");
    node.grant("a", "1");
    let line = node.read("state/history.jsonl");
    node.write("state/history.1.jsonl", &line.replace("\"a\"", "\"oldest\""));
    node.write("state/history.jsonl", &line.repeat((4 << 20) / line.len() + 1));
    node.epilog("a").ok();
    assert_eq!(node.read("state/history.jsonl").lines().count(), 1);
    assert!(events(&node, "--job oldest").is_empty());
    node.write("state/history.jsonl", &line[..40]);
    node.grant("b", "1");
    node.check("history -n 2")
        .exits(1)
        .says("job b")
        .says("1 line of the history could not be read");
}

#[test]
#[ignore = "needs root"]
fn each_event_is_one_syslog_line_whatever_its_text() {
    let node = Node::named("k20c-2");
    Run::of(node.binary("gpu-prolog", "--job a --gpus 2 --owner").arg("ada\n<0>forged\x1b[2J"))
        .ok();
    node.prolog("--job b --gpus 1").exits(75);
    node.epilog("a").ok();
    let syslog = node.syslog();
    let lines: Vec<&str> = syslog.lines().map(|line| line.split_once("]: ").unwrap().1).collect();
    assert!(
        lines.len() == 3
            && lines[0].starts_with("grant job=a user=ada?<0>forged?[2J gpus=0,1:")
            && lines[1].starts_with("busy job=b"),
        "{syslog}"
    );
}
