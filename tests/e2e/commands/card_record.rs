//! A card's record: `gpu-check card`, its counts for Prometheus, and `on_event`.

use gpu_hooks::model::reading::EccCounts;
use serde_json::{Value, json};

use crate::harness::{Node, eventually, faults::Effect};

#[test]
#[ignore = "needs root"]
fn the_record_has_what_a_ticket_needs_and_outlives_both_jobs_and_the_card() {
    let node = Node::new(gpu_hooks::driver::built_in::nvswitch(2));
    node.put_on_bus("0000:03:00.0", "0x030200", Some("nvidia"));
    node.write("/sys/bus/pci/slots/17/address", "0000:03:00\n");
    node.check("init").ok();
    node.grant("7", "1 --owner ada");
    node.xid(0, 13);
    node.xid(0, 13);
    node.xid(0, 48);
    node.set(0, |it| it.ecc = Some(EccCounts { volatile: 1, lifetime: Some(3) }));
    node.epilog("7").ok();
    node.xid(1, 31);
    node.grant("8", "1 --owner bob");

    // Two files' worth of other jobs, one of which logs Xid after Xid.
    let history = node.read("state/history.jsonl");
    let line_of =
        |words: &str| history.lines().rfind(|it| it.contains(words)).unwrap().to_owned() + "\n";
    let jobs = line_of("\"grant\"") + &line_of("Xid 31");
    for _ in 0..3 {
        let filled = node.read("state/history.jsonl") + &jobs.repeat((4 << 20) / jobs.len() + 1);
        node.write("state/history.jsonl", &filled);
        node.prolog("--job 9 --gpus 2").exits(75);
    }
    assert!(node.read("state/history.cards.jsonl").lines().count() < 110);
    node.check("history --gpu 0").says("quarantine GPU 0, job 7").lacks("grant");
    node.check("card 0")
        .exits(2)
        .says("GPU 0 of node1: NVIDIA H100 80GB HBM3, quarantined")
        .says("Serial number 0000000000000 Part number 000-00000-0000-000 VBIOS 00.00.00.00.01")
        .says("Slot 17")
        .says("1 uncorrectable, 3 uncorrectable in its life")
        .says("Xids 13 (2 times), 48 (1 time)")
        .says("xid GPU 0, job 7, user ada: Xid 13 (a fault in the program), 2 times")
        .says("quarantine GPU 0, job 7, user ada: Xid 48");
    let innocent = node.check("card 1 --json").ok().json();
    assert_eq!(
        (&innocent["events"][0]["xid"], &innocent["events"][0]["job"]),
        (&json!(31), &Value::Null)
    );

    let (old, metrics) = (node.uuid(0), node.check("health --format prometheus"));
    let series =
        |name: &str, rest: &str| format!("gpu_hooks_{name}{{gpu=\"0\",uuid=\"{old}\"{rest}");
    metrics
        .says(&series("gpu_xids_total", ",code=\"13\"} 2"))
        .says(&series("gpu_ecc_errors_total", ",kind=\"lifetime_uncorrectable\"} 3"))
        .says(&series("gpu_quarantines_total", "} 1"))
        .says(&series("gpu_relapses", "} 1"));

    node.write("lib/node.json", &node.read("lib/node.json").replace(&old[4..12], "0badc0de"));
    node.set_checkup(0, |it| it.serial = Some("1652".to_owned()));
    node.set(0, |it| it.ecc = Some(EccCounts::default()));
    node.reboot();
    node.check("init").ok().says("0 out of service");
    node.check("card 0").ok().says(&format!("is in the place of {old}")).lacks("Xid 48");
    node.check("card 0000000000000").says("No longer in node1").says("Xid 48").says("swap");
    node.edit(|file| file.cards[0].lost = true);
    node.check("card 0000:03:00.0").exits(2).says("lost").says("Serial number 1652");
    node.check("card 5").denied(3, "no GPU here is called");
}

#[test]
#[ignore = "needs root"]
fn on_event_hears_once_of_each_quarantine_resume_and_node_fault() {
    let node = Node::h100(2);
    let tell = node.script("tell", &format!("cat >>{}/$1", node.dir()));
    node.configure(&format!("on_event = ['{tell}', 'told']"));
    let told = |count: usize| -> Value {
        eventually("it is told", || node.read("told").lines().count() >= count);
        assert_eq!(node.read("told").lines().count(), count, "{}", node.read("told"));
        serde_json::from_str(node.read("told").lines().last().unwrap()).unwrap()
    };
    node.grant("a", "1 --owner $(ada)");
    node.xid(0, 48);
    node.shell("gpu-check status; gpu-epilog --job a; gpu-check health --patrol");
    let event = told(1);
    assert_eq!(
        [&event["host"], &event["event"], &event["user"], &event["gpus"][0]["label"]],
        ["node1", "quarantine", "$(ada)", "0"]
    );
    node.check("resume 0").ok();
    assert_eq!(told(2)["event"], "resume");

    let looks = ["gpu-check health --patrol", "gpu-prolog --job b --gpus 1"];
    for (at, look) in looks.into_iter().enumerate() {
        node.fault("nvmlInit", None, Effect::Error(9));
        node.shell(&format!("{look}; {look}"));
        assert!(told(3 + 2 * at)["message"].as_str().unwrap().contains("is not loaded"));
        node.mend_driver();
        node.shell(look).ok();
        assert_eq!(told(4 + 2 * at)["event"], "resume");
    }
}

#[test]
#[ignore = "needs root"]
fn an_on_event_that_fails_hangs_or_is_missing_costs_nothing() {
    let node = Node::h100(4);
    let hangs = node.script("hangs", &format!("echo $$ >{}/pid; exec sleep 600", node.dir()));
    let fails = node.script("fails", "echo 'export OOPS=1'; exit 3");
    for (card, (program, logged)) in
        [("/nowhere", "cannot use"), (&fails[..], "exit status: 3"), (&hangs, "no answer in time")]
            .into_iter()
            .enumerate()
    {
        node.configure(&format!("timeout_seconds = 4\non_event = ['{program}']"));
        node.xid(card, 48);
        node.shell("gpu-prolog --job a --gpus 1 | cat && gpu-epilog --job a").ok().lacks("OOPS");
        eventually("it is logged", || node.syslog().contains(logged));
    }
    let pid = node.read("pid").trim().parse().unwrap();
    eventually("it is ended", || gpu_hooks::os::process::Process::find(pid).is_none());
}

#[test]
#[ignore = "needs root"]
fn a_card_that_cannot_be_read_keeps_its_last_ecc_counts_on_the_ticket() {
    let node = Node::h100(2);
    node.xid(1, 119);
    node.patrol();
    node.check("card 1").says("0 uncorrectable").says("what was last recorded");
}
