//! Doubt is not a verdict: what only seemed sick comes back with no admin.

use gpu_hooks::model::reading::Failure;

use crate::harness::{Cgroups, Node, faults::Effect};

const A_READ: &str = "nvmlDeviceGetMemoryInfo";
const VERDICTS: &[&str] = &["quarantine", "resume"];

fn impatient(cards: usize) -> Node {
    let node = Node::h100(cards).in_cgroup(Cgroups::Native);
    node.configure("timeout_seconds = 4");
    node
}

#[test]
#[ignore = "needs root"]
fn one_pause_while_eight_jobs_end_costs_nothing_at_the_next_look() {
    for look in ["gpu-check status", "gpu-check health --patrol", "gpu-prolog --job a --gpus 8"] {
        let node = impatient(8);
        (0..8).for_each(|job| drop(node.grant(&job.to_string(), "1 --mode exclusive_process")));
        node.fault(A_READ, None, Effect::Hang);
        node.shell("for job in $(seq 0 7); do gpu-epilog --job $job & done; wait").ok();
        node.mend_driver();
        node.shell(look).ok();
        assert_eq!(node.events(VERDICTS), "", "{look}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_pause_that_outlasts_several_looks_is_the_nodes() {
    let node = impatient(4);
    node.fault(A_READ, None, Effect::Hang);
    node.patrol().exits(2).says("hangs on several cards at once");
    node.patrol().exits(2);
    node.mend_driver();
    node.patrol().ok().says("4 of 4");
    assert_eq!(node.events(&["quarantine", "fault", "resume"]), "fault resume");
}

#[test]
#[ignore = "needs root"]
fn a_card_that_fails_again_beside_well_ones_is_quarantined_until_it_answers() {
    for effect in [Effect::Hang, Effect::Crash, Effect::Error(999)] {
        let node = impatient(2);
        node.fault(A_READ, Some(0), effect);
        node.patrol().exits(1).says("1 of 2").lacks("is quarantined");
        node.patrol().exits(1).says("GPU 0 is quarantined").says("twice");
        node.mend_driver();
        node.prolog("--job a --gpus 2").denied(75, "quarantined");
        node.patrol().ok().says("2 of 2");
        assert_eq!(node.events(VERDICTS), "quarantine resume");
    }
}

#[test]
#[ignore = "needs root"]
fn the_only_card_of_a_node_is_never_blamed_for_silence() {
    let node = impatient(1);
    node.fault(A_READ, None, Effect::Error(999));
    (0..3).for_each(|_| drop(node.patrol().exits(2)));
    assert_eq!(node.events(&["quarantine", "fault"]), "fault");
}

#[test]
#[ignore = "needs root"]
fn a_card_in_doubt_that_hangs_each_start_leaves_the_others_in_service_and_returns() {
    let node = impatient(2);
    node.fault(A_READ, Some(0), Effect::Error(999));
    assert_eq!(node.grant("a", "1"), [1]);
    node.fault("nvmlInit", Some(0), Effect::Hang);
    node.epilog("a").ok();
    assert_eq!(node.grant("b", "1"), [1]);
    node.mend_driver();
    node.patrol().ok().says("2 of 2");
    assert_eq!(node.grant("c", "1"), [0]);
}

#[test]
#[ignore = "needs root"]
fn a_card_that_was_slow_for_the_first_inventory_is_asked_again() {
    for look in ["gpu-check health --patrol", "gpu-prolog --job b --gpus 1"] {
        let node = Node::named("k20c-2");
        node.configure("timeout_seconds = 4");
        node.fault("nvmlDeviceGetName", Some(0), Effect::Hang);
        assert_eq!(node.grant("a", "1"), [1]);
        node.mend_driver();
        node.shell(look).ok();
    }
}

#[test]
#[ignore = "needs root"]
fn a_quarantine_ends_with_its_fault_until_the_third_in_a_week() {
    let node = Node::h100(2);
    let fail_and_recover = || {
        node.edit(|file| {
            drop(file.failures.insert(file.cards[0].uuid.clone(), Failure::OffTheBus))
        });
        node.patrol().exits(1).says("GPU 0 is quarantined");
        node.edit(|file| file.failures.clear());
        node.patrol()
    };
    fail_and_recover().ok();
    node.age("state/health.json");
    fail_and_recover().ok();
    fail_and_recover().ok();
    fail_and_recover().exits(1).says("it has failed 3 times in a week");
    node.reboot();
    node.check("init").says("1 out of service");
    node.check("resume 0").ok();
    fail_and_recover().ok();
}

#[test]
#[ignore = "needs root"]
fn a_deep_check_that_has_failed_is_not_run_at_every_node_check() {
    let node = Node::h100(2);
    let check = node.script("diag", &format!("echo >>{}/runs; exit 1", node.dir()));
    node.configure(&format!("deep_check = ['{check}']"));
    for is_pending in [true, true, false, false, false] {
        node.set(0, |it| it.remap_pending = Some(is_pending));
        node.patrol().exits(1);
    }
    assert_eq!(node.read("runs"), "\n");
    node.check("status").says("It was tried again: the site's deep_check did not pass");
    node.check("history --gpu 0").says("deep_check did not pass");
}

#[test]
#[ignore = "needs root"]
fn a_deep_check_that_is_missing_strands_no_card() {
    let node = Node::h100(2);
    node.configure(&format!("deep_check = ['{}/diag']", node.dir()));
    for is_pending in [true, false, false] {
        node.set(0, |it| it.remap_pending = Some(is_pending));
        node.patrol().exits(1);
    }
    node.check("status").says("deep_check can't run");
    node.script("diag", "exit 0");
    node.patrol().ok();
}

#[test]
#[ignore = "needs root"]
fn an_admins_reason_and_a_fault_hide_neither_the_other() {
    let node = Node::h100(2);
    node.shell("gpu-check quarantine 0 --reason 'fan swap'").ok();
    node.xid(0, 48);
    node.xid(1, 48);
    node.patrol();
    node.shell("gpu-check quarantine 1 --reason 'ticket 123'").says("ticket 123");
    node.check("status").says("fan swap; Xid 48").says("; ticket 123");
    node.check("card 0").says("1 for a fault");
    node.check("resume 0").ok().says("It was quarantined for: fan swap; Xid 48");
}

#[test]
#[ignore = "needs root"]
fn a_node_with_too_few_cards_for_its_least_job_is_critical() {
    let pair = Node::h100(2);
    pair.configure("min_gpus = 2");
    pair.check("quarantine 0 --reason fan").ok();
    pair.check("health").exits(2);
}
