//! Drivers that are old, absent, mismatched, hung or crashing.

use gpu_hooks::{driver::built_in, model::reading::Failure};

use crate::harness::{
    Cgroups, Node,
    faults::{Effect, Faults},
};

const SINCE_510: [&str; 8] = [
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlDeviceGetSramEccErrorStatus",
    "nvmlDeviceGetRepairStatus",
    "nvmlDeviceGetUnrepairableMemoryFlag_v1",
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetGraphicsRunningProcesses_v3",
    "nvmlDeviceGetMemoryInfo_v2",
    "nvmlDeviceGetGpuFabricInfo",
];
const SINCE_450: [&str; 9] = [
    "nvmlDeviceGetComputeRunningProcesses_v2",
    "nvmlDeviceGetGraphicsRunningProcesses_v2",
    "nvmlDeviceGetRemappedRows",
    "nvmlDeviceGetNvLinkRemoteDeviceType",
    "nvmlDeviceGetMigMode",
    "nvmlDeviceGetMaxMigDeviceCount",
    "nvmlDeviceGetMigDeviceHandleByIndex",
    "nvmlDeviceGetGpuInstanceId",
    "nvmlDeviceGetComputeInstanceId",
];

fn starts(calls: &[String]) -> usize {
    calls.iter().filter(|call| call.starts_with("nvmlInit")).count()
}

#[test]
fn every_driver_from_390_on_shows_processes_memory_and_links() {
    let all = [&SINCE_510[..], &SINCE_450].concat();
    let only_newest = ["nvmlDeviceGetComputeRunningProcesses", SINCE_450[0]];
    for (version, missing) in [
        ("390.157", &all[..]),
        ("470.256.02", &SINCE_510),
        ("535.54.03", &[]),
        ("999.1", &only_newest),
    ] {
        for name in ["dgx-1", "dgx-h100"] {
            let node = Node::named(name);
            node.edit(|file| file.driver_version = version.to_owned());
            node.drop_symbols(missing);
            let strangers = [node.sleeper(), node.sleeper()];
            strangers.iter().for_each(|stranger| node.occupy(0, stranger.pid()));
            let gpus = node.gpus();
            let mut pids: Vec<_> = gpus[0]["processes"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["pid"].as_u64().unwrap() as u32)
                .collect();
            pids.sort_by_key(|pid| *pid != strangers[0].pid());
            assert_eq!(pids, strangers.each_ref().map(|it| it.pid()), "{version}");
            assert_eq!(gpus[0]["memory_used_mib"], 4000);
            assert_eq!(
                gpus[1]["links"],
                serde_json::to_value(&node.file().cards[1].links.0).unwrap()
            );
            assert!(!node.grant("a", "7 --mode exclusive_process").contains(&0));
        }
    }
}

#[test]
fn no_driver_is_a_node_fault_that_claims_nothing() {
    let node = Node::named("k20c-2");
    node.check("init").ok();
    node.fault("nvmlInit", None, Effect::Error(9));
    node.prolog("--job a --gpus 1").denied(69, "the NVIDIA driver is not loaded");
    node.check("status").exits(2).says("2 x K20c").says("not loaded");
    node.shell("mv lib/libnvidia-ml.so.1 away; gpu-prolog --job a --gpus 1")
        .denied(69, "cannot load NVIDIA's library");
    node.prolog("--job b --gpus 0").ok();
    assert_eq!(node.states(), "free free");
}

#[test]
#[ignore = "needs root"]
fn a_version_mismatch_names_both_versions_and_releases_still_work() {
    let node = Node::named("dgx-h100");
    node.grant("a", "8");
    node.proc_driver(
        "nvidia/version",
        "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  570.86.15  Release Build\n",
    );
    node.fault("nvmlInit", None, Effect::Error(18));
    node.shell("GPU_HOOKS_JOB=a gpu-check job")
        .exits(2)
        .says("580.105.08 but its kernel module is 570.86.15");
    node.epilog("a").ok();
    node.prolog("--job b --gpus 1")
        .denied(69, "library is version 580.105.08 but its kernel module is 570.86.15; reboot");
    assert!(!node.states().contains("held"));
}

#[test]
fn what_the_library_prints_never_reaches_the_eval() {
    let node = Node::named("k20c-2");
    node.fault("nvml", None, Effect::Banner);
    node.prolog("--job a --gpus 1").ok().lacks("WARNING");
}

#[test]
fn a_hook_starts_the_driver_once_and_calls_it_no_more_on_a_larger_node() {
    let counts = [8, 64].map(|size| {
        let node = Node::new(built_in::nvswitch(size));
        assert_eq!(starts(&node.calls(|| drop(node.grant("first", "1")))), 1);
        let prolog = node.calls(|| drop(node.grant("a", "2 --mode exclusive_process")));
        assert!(node.calls(|| drop(node.check("env --job a").ok())).is_empty());
        let epilog = node.calls(|| drop(node.epilog("a").ok()));
        assert_eq!([starts(&prolog), starts(&epilog)], [1, 1]);
        (prolog.len(), epilog.len())
    });
    assert_eq!(counts[0], counts[1]);
}

#[test]
fn a_card_that_answers_unknown_error_is_named_by_address_and_the_rest_serve() {
    let node = Node::named("m2070-3");
    node.check("init").ok();
    node.edit(|file| {
        drop(file.failures.insert(file.cards[0].uuid.clone(), Failure::Unresponsive(String::new())))
    });
    let run = node.prolog("--job a --gpus 2");
    assert_eq!(run.devices(), format!("{},{}", node.uuid(1), node.uuid(2)));
    node.check("status").exits(2).says("\"Unknown Error\" at 0000:03:00.0");
}

#[test]
#[ignore = "needs root"]
fn a_card_that_has_never_answered_is_still_reported_by_address() {
    let node = Node::named("m2070-3");
    node.edit(|file| {
        drop(file.failures.insert(file.cards[0].uuid.clone(), Failure::Unresponsive(String::new())))
    });
    node.prolog("--job a --gpus 3").denied(75, "1 card not answering");
    node.proc_driver(
        "nvidia/gpus/0000:03:00.0/information",
        "Model: \t\t Tesla M2070\nGPU UUID: \t GPU-????????-????\nDevice Minor: \t 0\n",
    );
    node.check("init").ok();
    node.prolog("--job a --gpus 3").denied(75, "GPU 0: lost, was at 0000:03:00.0");
    assert_eq!(node.grant("a", "2"), [1, 2]);
}

#[test]
fn a_card_that_vanishes_is_lost_until_it_returns_or_is_forgotten() {
    let node = Node::named("m2070-3");
    node.check("init").ok();
    node.edit(|file| file.cards[0].lost = true);
    node.reboot();
    node.prolog("--job a --gpus 3").denied(75, "GPU 0: lost, was at 0000:03:00.0");
    node.prolog("--job a --gpus all").ok().says("GPU 0: out of service");
    node.epilog("a").ok();
    node.edit(|file| file.cards[0].lost = false);
    assert_eq!(node.prolog("--job a --gpus 3").devices(), "0,1,2");
    node.epilog("a").ok();

    node.check("forget 0").denied(2, "GPU 0 is there");
    node.edit(|file| file.cards[0].lost = true);
    node.check("forget 0000:03:00.0").ok();
    assert_eq!(node.prolog("--job a --gpus all").devices(), "0,1");
    assert_eq!(node.gpus()[0]["links"], serde_json::json!(["X", "SYS"]));
}

#[test]
fn a_card_that_hangs_or_crashes_the_library_costs_one_hook_its_budget() {
    for (effect, reason) in [(Effect::Hang, "hung for 1.5 s"), (Effect::Crash, "crashed (SIGSEGV)")]
    {
        let node = Node::named("k20c-2");
        node.configure("timeout_seconds = 6");
        node.check("init").ok();
        node.fault("nvmlDeviceGetMemoryInfo", Some(0), effect);
        assert_eq!(node.grant("a", "1"), [1]);
        let calls = node.calls(|| {
            node.epilog("a").ok();
            assert_eq!(node.grant("b", "1"), [1]);
        });
        node.check("status").exits(2).says(reason);
        assert!(!calls.iter().any(|call| call.ends_with(" 0")), "{calls:?}");
    }
}

#[test]
fn a_hang_in_the_epilog_still_releases() {
    let node = Node::named("k20c-2");
    node.configure("timeout_seconds = 4");
    node.grant("a", "2");
    node.fault("nvmlDevice", Some(1), Effect::Hang);
    node.epilog("a").ok();
    assert_eq!(node.grant("b", "1"), [0]);
    node.check("status").exits(2).says("GPU 1: a driver call hung");
}

#[test]
fn after_a_hang_at_start_up_hooks_wait_only_briefly_and_releases_need_no_driver() {
    let node = Node::named("k20c-2");
    node.configure("timeout_seconds = 4");
    node.grant("a", "1");
    node.fault("nvmlInit", None, Effect::Hang);
    node.prolog("--job b --gpus 1").denied(75, "hung for 2 s as it started");
    node.prolog("--job b --gpus 1").denied(75, "hung for 1 s as it started");
    node.epilog("a").ok();
    node.mend_driver();
    node.check("status").ok();
    node.grant("b", "2");
}

#[test]
#[ignore = "needs root"]
fn a_card_that_hangs_every_start_is_fenced_off_from_the_driver_once_it_is_known() {
    let node = Node::named("k20c-2").in_cgroup(Cgroups::Native);
    node.configure("timeout_seconds = 4");
    node.check("init").ok();
    node.fault("nvmlInit", Some(0), Effect::Hang);
    node.xid(0, 119);
    node.patrol().says("1 of 2 GPUs usable");
    assert_eq!(node.prolog("--job a --gpus 1").devices(), node.uuid(1));
    node.epilog("a").ok();
    assert_eq!(node.grant("b", "1"), [1]);
}

#[test]
fn a_new_mig_layout_or_a_replaced_card_is_noticed() {
    let node = Node::new(built_in::mig(1, &[("7g.80gb", 81000, 0)]));
    node.check("init").ok();
    node.edit(|file| *file = crate::harness::built_in("a100-mig"));
    assert_eq!(
        node.prolog("--job a --gpus 1").devices(),
        node.file().cards[0].mig.as_ref().unwrap()[2].uuid.as_str()
    );
    // MIG goes off under a job that holds an instance. The whole card must not go to another.
    node.edit(|file| file.cards[0].mig = None);
    node.prolog("--job b --gpus 1").denied(75, "GPU 0: job a");
    node.epilog("a").ok();
    node.edit(|file| *file = built_in::nvswitch(1));
    assert_eq!(node.grant("b", "1"), [0]);
    assert_eq!(node.states(), "held");
}

#[test]
#[ignore = "needs root"]
fn a_card_that_hangs_the_driver_from_boot_on_can_be_quarantined_and_the_rest_serve() {
    let node = Node::named("k20c-2").in_cgroup(Cgroups::Native);
    node.configure("timeout_seconds = 4");
    node.check("init").ok();
    node.reboot();
    node.proc_driver("nvidia/gpus/0000:03:00.0/information", "Device Minor: \t 0\n");
    node.fault("nvmlInit", Some(0), Effect::Hang);
    node.prolog("--job a --gpus 1").exits(75);
    node.check("quarantine 0 --reason hangs").ok();
    assert_eq!(node.grant("a", "1"), [1]);
}

#[test]
fn an_error_of_no_known_kind_costs_only_its_card_and_only_while_it_lasts() {
    let node = Node::named("m2070-3");
    node.fault("nvmlDevice", Some(2), Effect::Error(10));
    assert_eq!(node.grant("a", "2"), [0, 1]);
    node.faults(&Faults::default());
    assert_eq!(node.grant("b", "1"), [2]);
}

#[test]
#[ignore = "needs root"]
fn mig_on_a_card_that_the_job_does_not_get_ends_numbering_by_index() {
    let node = Node::new(built_in::nvswitch(2));
    node.check("init").ok();
    node.edit(|file| file.cards[1].mig = Some(Vec::new()));
    node.proc_driver("nvidia/capabilities/gpu1/mig/gi1/access", "");
    assert_eq!(node.prolog("--job a --gpus 1").devices(), node.uuid(0));
}
