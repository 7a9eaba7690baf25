//! What the hooks ask of the driver: which cards it attaches, and how many calls it gets.

use gpu_hooks::model::reading::GpuProcess;

use crate::{
    commands::metering::accounted,
    harness::{
        Cgroups, Node,
        faults::{Effect, Faults},
        load::PID,
    },
};

fn attaches_only_the_jobs_cards(cgroups: Cgroups) {
    let node = Node::shuffled().in_cgroup(cgroups);
    node.check("init").ok();
    node.grant("first", "1");
    let mut cards = Vec::new();
    assert_eq!(node.attached(|| cards = node.grant("a", "2 --mode exclusive_process")), cards);
    assert_eq!(node.attached(|| drop(node.epilog("a").ok())), cards);
    assert!(node.cgroup.as_ref().unwrap().children().is_empty());
}

#[test]
#[ignore = "needs root"]
fn a_hook_attaches_only_its_jobs_cards_and_leaves_no_cgroup() {
    attaches_only_the_jobs_cards(Cgroups::Native);
}

#[test]
#[ignore = "needs root"]
fn where_the_kernel_cannot_fence_it_starts_once_on_all_and_says_nothing() {
    let node = Node::h100(4).in_cgroup(Cgroups::None);
    node.syslog();
    assert_eq!(node.attached(|| drop(node.grant("a", "1"))), [0, 1, 2, 3]);
    assert_eq!(node.syslog().lines().count(), 1);
}

#[test]
#[ignore = "needs root"]
fn a_card_that_hangs_every_start_costs_only_itself() {
    let node = Node::h100(4).in_cgroup(Cgroups::Native);
    node.configure("timeout_seconds = 4");
    node.fault("nvmlInit", Some(0), Effect::Hang);
    assert_eq!(node.grant("a", "1"), [1]);
    assert_eq!(node.attached(|| drop(node.grant("b", "2"))), [2, 3]);
    node.epilog("a").ok();
    node.mend_driver();
    node.patrol();
    node.patrol().ok();
    assert_eq!(node.states(), "free free held held");
}

#[test]
#[ignore = "needs root"]
fn the_node_check_finds_the_card_that_keeps_the_driver_from_starting() {
    for effect in [Effect::Hang, Effect::Error(999)] {
        let node = Node::h100(4).in_cgroup(Cgroups::Native);
        node.configure("timeout_seconds = 6");
        node.fault("nvmlInit", Some(2), effect);
        node.patrol().exits(1).says("3 of 4 GPUs usable").says("GPU 2");
        // Commands that only read agree, although they can't start the driver.
        node.check("health").exits(1).says("3 of 4 GPUs usable");
        node.patrol().exits(1);
        assert_eq!(node.events(&["quarantine", "fault"]), "quarantine");
        assert_eq!(node.grant("a", "all"), [0, 1, 3]);
        node.mend_driver();
        node.patrol().ok();
        assert_eq!(node.states(), "held held free held");
    }
}

#[test]
#[ignore = "needs root"]
fn of_a_jobs_cards_only_the_one_that_hangs_the_start_is_blamed() {
    let node = accounted(5).in_cgroup(Cgroups::Native);
    node.configure("timeout_seconds = 6");
    node.fault("nvmlInit", Some(1), Effect::Hang);
    assert_eq!(node.grant("a", "4"), [0, 2, 3, 4]);
    node.fault("nvmlInit", Some(3), Effect::Hang);
    node.epilog("a").ok().says("GPU 0,2,4 never used");
    assert_eq!(node.states(), "free quarantined free quarantined free");
}

#[test]
#[ignore = "needs root"]
fn another_card_that_the_kernel_has_lost_ends_numbering_by_index() {
    let failed_start = "NVRM: GPU 0000:03:00.0: RmInitAdapter failed! (0x23:0x65:1438)";
    let signs: [&dyn Fn(&Node); 2] = [&|node| node.kernel_says(failed_start), &|_| {
        std::fs::remove_dir_all("/proc/driver/nvidia/gpus/0000:03:00.0").unwrap()
    }];
    for sign in signs {
        let node = Node::named("k20c-2").with_kernel_module().in_cgroup(Cgroups::Native);
        node.check("init").ok();
        node.grant("first", "1");
        node.edit(|file| file.cards[0].lost = true);
        sign(&node);
        assert_eq!(node.prolog("--job a --gpus 1").devices(), node.uuid(1));
        node.epilog("a").ok();
        // It is news only once.
        assert_eq!(
            node.calls(|| drop(node.grant("b", "1")))
                .iter()
                .filter(|it| it.starts_with("nvmlInit"))
                .count(),
            1
        );
    }
}

#[test]
fn a_hook_for_one_gpu_makes_25_calls_at_most() {
    let node = accounted(8);
    let prolog = node.calls(|| drop(node.grant("a", "1 --mode exclusive_process")));
    node.run_on(0, PID, 0.0, &[(50.0, 90, 500)]);
    node.let_pass(60);
    let epilog = node.calls(|| drop(node.epilog("a").ok().says("busy")));
    assert!(prolog.len() <= 25 && epilog.len() <= 25, "{prolog:#?} {epilog:#?}");
}

#[test]
fn links_that_only_the_node_check_can_see_are_down_keep_even_one_gpu_off_the_card() {
    let node = Node::h100(2);
    node.set(0, |it| (it.nvlinks_up, it.nvlinks_to_switches) = (Some(12), Some(18)));
    node.prolog("--job both --gpus 2").denied(75, "6 of 18 NVLinks are down");
    node.set(0, |it| it.nvlinks_up = Some(18));
    node.patrol().ok();
    node.set(0, |it| it.nvlinks_up = Some(12));
    node.patrol().exits(1);
    assert_eq!(node.grant("a", "1"), [1]);
    node.set(0, |it| it.nvlinks_up = Some(18));
    assert_eq!(node.grant("b", "1"), [0]);
}

#[test]
fn an_epilog_that_waits_asks_seldom_and_little() {
    let node = Node::h100(8);
    node.configure("timeout_seconds = 12");
    node.grant("a", "8");
    let ended = GpuProcess { pid: PID, memory_mib: Some(9000), graphics: false };
    (0..8).for_each(|card| node.set(card, |it| it.processes = Some(vec![ended.clone()])));
    let calls = node.calls(|| drop(node.epilog("a").ok().says("still")));
    assert!(calls.len() < 400, "{}", calls.len());
}

#[test]
fn cards_are_read_side_by_side() {
    let node = Node::h100(4);
    node.faults(&Faults { call_microseconds: 1000, ..Faults::default() });
    let calls = node.calls(|| drop(node.check("status").ok()));
    let first = |card| calls.iter().position(|it| it.ends_with(card)).unwrap();
    assert!(Some(first(" 3")) < calls.iter().rposition(|it| it.ends_with(" 0")));
}

#[test]
#[ignore = "needs root"]
fn a_mig_node_is_listed_again_only_when_the_kernel_shows_other_instances() {
    let node =
        Node::new(gpu_hooks::driver::built_in::mig(1, &[1, 2].map(|id| ("3g.40gb", 40192, id))))
            .with_kernel_module();
    node.prolog("--job a --gpus 2").ok();
    let lists =
        |work: &dyn Fn()| node.calls(work).iter().any(|call| call.contains("HandleByIndex_v2"));
    let (busy, status) =
        (|| drop(node.prolog("--job b --gpus 1").exits(75)), || drop(node.check("status")));
    assert!(!lists(&busy) && !lists(&status));
    node.proc_driver("nvidia/capabilities/gpu0/mig/gi1/ci1/access", "");
    assert!(lists(&status) && lists(&busy));
}

mod cgroup_v2 {
    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn the_same_under_cgroup_v2() {
        attaches_only_the_jobs_cards(Cgroups::V2);
    }
}
