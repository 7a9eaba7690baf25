//! The files in tests/released were written by the release that each folder names, under jobs of
//! every scheduler. Never edit them: each must open whole in every later version.

use std::fs;

use gpu_hooks::{
    decide::summary::Summary,
    model::{
        briefing::Briefing,
        bulletin::Posted,
        checkup::{CardRecord, LinkCounts},
        config::Config,
        drain::Drain,
        event::Event,
        inventory::Inventory,
        job::JobKey,
        ledger::Ledger,
        lowered::Lowered,
        node_file::NodeFile,
        outcome::Denial,
        request::Request,
        roster::KeptRoster,
        state::{Bounces, State},
    },
    os::system::boot_id,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::harness::{Node, checkout::in_checkout};

/// `name` begins with the release's version.
fn read_released(name: &str) -> String {
    fs::read_to_string(in_checkout("tests/released").join(name)).unwrap()
}

fn read_data(name: &str) -> Value {
    serde_json::from_str::<Value>(&read_released(name)).unwrap()["data"].take()
}

/// Today's value may have more fields than the old one, and must have all that it had.
fn keeps(today: &Value, old: &Value) -> bool {
    match (today, old) {
        (Value::Object(today), Value::Object(old)) => {
            old.iter().all(|(name, old)| today.get(name).is_some_and(|today| keeps(today, old)))
        }
        (Value::Array(today), Value::Array(old)) => {
            today.len() == old.len() && today.iter().zip(old).all(|(today, old)| keeps(today, old))
        }
        _ => today == old,
    }
}

#[track_caller]
fn assert_opens_whole<T: Serialize + DeserializeOwned>(old: Value) {
    let today = serde_json::to_value(serde_json::from_value::<T>(old.clone()).unwrap()).unwrap();
    assert!(keeps(&today, &old), "{old}\nbecame\n{today}");
}

#[test]
fn every_value_that_the_release_stored_is_read_and_written_back() {
    assert_opens_whole::<State>(read_data("0.1.0/state.json"));
    assert_opens_whole::<Inventory>(read_data("0.1.0/inventory.json"));
    assert_opens_whole::<Ledger>(read_data("0.1.0/health.json"));
    assert_opens_whole::<Bounces>(read_data("0.1.0/bounces.json"));
    let mut denial = read_data("0.1.0/denials/32.json");
    // Only the prolog that wrote it ever used this.
    denial.as_object_mut().unwrap().remove("has_bounced");
    assert_opens_whole::<Denial>(denial);
    assert_opens_whole::<NodeFile>(
        serde_json::from_str(&read_released("0.1.0/node.json")).unwrap(),
    );
    for line in read_released("0.1.0/history.jsonl").lines() {
        assert_opens_whole::<Event>(serde_json::from_str(line).unwrap());
    }
}

#[test]
fn a_request_that_was_stored_before_a_field_existed_still_opens() {
    let stored = read_data("0.1.0/state.json")["grants"][0]["request"].take();
    for field in stored.as_object().unwrap().keys() {
        let mut older = stored.clone();
        older.as_object_mut().unwrap().remove(field);
        assert_opens_whole::<Request>(older);
    }
}

#[test]
fn the_programs_carry_on_from_the_releases_files() {
    let node = Node::new(NodeFile::parse(&read_released("0.1.0/node.json")).unwrap());
    let old_boot = read_data("0.1.0/state.json")["boot"].as_str().unwrap().to_owned();
    for name in ["state.json", "inventory.json", "health.json", "history.jsonl", "denials/32.json"]
    {
        node.write(
            &format!("state/{name}"),
            &read_released(&format!("0.1.0/{name}")).replace(&old_boot, &boot_id().unwrap()),
        );
    }
    let events = node.check("history -n 0 --json").ok().json()["events"].take();
    assert_eq!(
        events.as_array().unwrap().len(),
        read_released("0.1.0/history.jsonl").lines().count()
    );
    node.check("status")
        .lacks("damaged")
        .says("0 H100 80GB held 1 user1")
        .says("2 H100 80GB held 18[2] bob")
        .says("3 H100 80GB held 31 cy")
        .says("4 H100 80GB shared shared ada")
        .says("11:1 MIG 1g.10gb held 13 di")
        .says("GPU 9: lost")
        .says("fan is stuck");
    node.shell("SLURM_JOB_ID=32 gpu-check job").says("held by job 1 (Grid Engine)");

    node.check("init").ok();
    let new = node.grant("new", "1 --model H100");
    assert!(![3, 4, 8, 9, 10].contains(&new[0]), "held, sick or lost: {new:?}");
    node.epilog("shared").ok().says("job shared: 1 x");
    node.check("status").says("3 H100 80GB held 31 cy").says("fan is stuck");
}

#[test]
fn the_releases_history_still_counts_its_hours() {
    let node = Node::h100(1);
    let (mut history, mut gpus) = (String::new(), 0);
    for line in read_released("0.1.0/history.jsonl").lines() {
        let event: Event = serde_json::from_str(line).unwrap();
        let Some(since) = event.since.map(|since| since.to_string()) else { continue };
        gpus += event.gpus.len();
        let an_hour_before = event.time - jiff::SignedDuration::from_hours(1);
        history += &(line.replace(&since, &an_hour_before.to_string()) + "\n");
    }
    node.write("state/history.jsonl", &history);
    let total = node.check("usage --json").ok().json()["total"].take();
    assert!(gpus > 0 && total["held_hours"] == gpus && total["unknown_hours"] == gpus, "{total}");
}

#[test]
fn every_file_of_0_2_0_is_read_and_written_back() {
    let read = |name: &str| read_data(&format!("0.2.0/{name}.json"));
    assert_opens_whole::<State>(read("state"));
    assert_opens_whole::<State>(read("state-sge"));
    assert_opens_whole::<Inventory>(read("inventory"));
    assert_opens_whole::<Ledger>(read("health"));
    assert_opens_whole::<Bounces>(read("bounces"));
    assert_opens_whole::<Vec<CardRecord>>(read("cards"));
    assert_opens_whole::<Vec<LinkCounts>>(read("link-counts"));
    assert_opens_whole::<Vec<Drain>>(read("drains"));
    assert_opens_whole::<Vec<KeptRoster>>(read("rosters"));
    assert_opens_whole::<Lowered>(read("lowered"));
    assert_opens_whole::<Posted>(read("posted"));
    assert_opens_whole::<Briefing>(read("briefings/2"));
    assert_opens_whole::<Denial>(read("denials/1.node1"));
    assert_opens_whole::<(JobKey, Summary)>(read("summaries/2"));
    assert_eq!(Config::parse(read("good-config").as_str().unwrap()).unwrap().idle_minutes, 1);
    assert_opens_whole::<NodeFile>(
        serde_json::from_str(&read_released("0.2.0/node.json")).unwrap(),
    );
    for name in ["0.2.0/history.jsonl", "0.2.0/history.cards.jsonl"] {
        for line in read_released(name).lines() {
            assert_opens_whole::<Event>(serde_json::from_str(line).unwrap());
        }
    }
}

#[test]
fn commands_continue_from_the_files_of_0_2_0() {
    let node = Node::new(NodeFile::parse(&read_released("0.2.0/node.json")).unwrap());
    let old_boot = read_data("0.2.0/state.json")["boot"].as_str().unwrap().to_owned();
    for name in ["state.json", "inventory.json", "health.json", "cards.json", "history.jsonl"] {
        let text = read_released(&format!("0.2.0/{name}"));
        node.write(&format!("state/{name}"), &text.replace(&old_boot, &boot_id().unwrap()));
    }
    assert_eq!(node.states(), "held shared quarantined");
    node.epilog("manual").ok();
    assert_eq!(node.grant("new", "1"), [1]);

    let archive = in_checkout("tests/released/0.2.0/history.jobs.1799409594149.jsonl");
    let usage = node.check(&format!("usage --by job --json {}", archive.display())).ok().json();
    assert_eq!(
        (&usage["rows"][0]["job"], &usage["rows"][0]["user"]),
        (&"1".into(), &"user1".into())
    );
}

#[test]
fn why_reads_what_0_2_0_wrote_to_accounting() {
    let node = Node::h100(1);
    node.script("path/sinfo", "");
    node.script("path/squeue", "");
    node.script(
        "path/sacct",
        &format!("echo '1|{}'", read_released("0.2.0/accounting.txt").trim()),
    );
    let used = node.check("why 1 --scheduler slurm --json").ok().json()["used"].take();
    assert_eq!(
        (&used[0]["host"], &used[0]["gpus"][0]["utilization_percent"]),
        (&"node1".into(), &94.into())
    );
}
