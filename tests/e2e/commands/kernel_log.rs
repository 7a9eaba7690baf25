//! The kernel log is judged by what is still true of this load of the driver.

use std::fs;

use gpu_hooks::model::reading::EccCounts;

use crate::harness::Node;

#[test]
#[ignore = "needs root"]
fn what_was_logged_before_the_driver_was_loaded_again_is_past() {
    let node = Node::named("k20c-2");
    node.xid(0, 119);
    node.kernel_says("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 23001, Fatal, Link 3");
    node.reload_driver();
    node.check("init").says("0 out of service");
    node.check("health").ok();

    node.xid(0, 95);
    node.xid(1, 145);
    node.patrol().says("Xid 95").says("Xid 145");
    node.patrol().says("Xid 95");
    node.reload_driver();
    node.patrol().ok();
    node.check("history").says("after the driver was loaded again");
}

#[test]
#[ignore = "needs root"]
fn loading_the_driver_again_ends_no_quarantine_that_needs_more() {
    let node = Node::h100(3);
    (0..3).zip([48, 79, 95]).for_each(|(card, code)| node.xid(card, code));
    node.patrol();
    node.reload_driver();
    node.xid(2, 95);
    node.patrol().exits(2).says("0 of 3");
}

#[test]
#[ignore = "needs root"]
fn a_recovery_action_that_was_taken_back_counts_for_nothing() {
    let node = Node::h100(1);
    for change in
        ["0x0 (None) to 0x1 (GPU Reset Required)", "0x1 (GPU Reset Required) to 0x0 (None)"]
    {
        node.kernel_says(&format!("NVRM: Xid (PCI:0000:03:00): 154, changed from {change}"));
    }
    node.patrol().ok();
}

#[test]
#[ignore = "needs root"]
fn no_flood_of_lines_hides_a_grave_one() {
    let node = Node::h100(2);
    let line = |at| format!("4,{at},0,-;NVRM: Xid (PCI:0000:03:00): 145, Nonfatal XC0 i{at}\n");
    fs::write("/dev/kmsg", (1..=5000).map(line).collect::<String>()).unwrap();
    node.xid(0, 48);
    assert_eq!(node.grant("a", "1"), [1]);
    node.check("history").says("Xid 145 (NVLink error), 5000 times").says("Xid 48");
    node.patrol();
    assert_eq!(node.events(&["xid"]), "xid xid");
}

#[test]
#[ignore = "needs root"]
fn a_contained_memory_error_costs_only_the_program_that_met_it() {
    let node = Node::h100(1);
    let count = |errors| {
        node.set(0, |it| it.ecc = Some(EccCounts { volatile: errors, lifetime: Some(errors) }))
    };
    node.grant("a", "1");
    node.xid(0, 94);
    count(1);
    node.check("status").ok();
    node.epilog("a").ok().says("Xid 94").lacks("quarantined");
    node.grant("b", "1");
    count(2);
    node.epilog("b").says("1 new uncorrectable ECC error, so it is quarantined");
}

#[test]
#[ignore = "needs root"]
fn resume_accepts_a_warning_but_not_the_next() {
    let node = Node::h100(2);
    for _ in 0..2 {
        node.xid(0, 145);
        node.check("health").exits(1).says("Xid 145");
        node.check("resume 0").ok();
        node.check("health").ok();
    }
    node.set(1, |it| it.slowdown = Some(0x8));
    node.check("resume 1").ok().says("Accepted: hardware slowdown");
    node.prolog("--job a --gpus 2").ok().lacks("slowdown");
    node.set(1, |it| it.slowdown = Some(0x48));
    node.check("health").says("too hot");
}

#[test]
#[ignore = "needs root"]
fn a_switchs_errors_warn_unless_they_are_always_fatal() {
    let node = Node::h100(2);
    let switch_says = |text: &str| {
        node.kernel_says(&format!("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): {text}"));
    };
    switch_says("20034, Fatal, Link 30 LTSSM Fault Up");
    switch_says("20034, Data {0x50610002, 0x10100030}");
    node.check("health").exits(1).says("2 of 2").says("0000:05:00.0 logged SXid 20034 (Fatal");
    node.grant("a", "1");
    switch_says("22003, Fatal, Link 0 minion halt");
    node.prolog("--job b --gpus 1").denied(69, "SXid 22003");
    node.check("health").exits(2).says("0 of 2");
    node.prolog("--job b --gpus 0").ok();
    node.check("resume 1").ok();
    node.check("health").ok();
    switch_says("23001, Fatal, Link 0");
    node.patrol().exits(2);
    node.reboot();
    node.grant("b", "2");
}
