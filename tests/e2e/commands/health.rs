//! Verdicts, quarantine and the admin's commands.

use gpu_hooks::model::reading::{EccCounts, Fabric, GpuProcess, Mode, Reading};

use crate::harness::{
    Node, eventually,
    faults::{Effect, Faults, Rule},
};

type Change = fn(&mut Reading);

/// The card that a job gets, which is card 0 unless something is wrong with it.
#[track_caller]
fn next_card(node: &Node) -> usize {
    let card = node.grant("probe", "1")[0];
    node.epilog("probe").ok();
    card
}

#[test]
fn a_broken_card_is_quarantined_until_its_cure() {
    let cases: [(Change, &str, bool); 7] = [
        (|it| it.remap_failed = Some(true), "could not be remapped", false),
        (
            |it| it.ecc = Some(EccCounts { volatile: 2, lifetime: Some(2) }),
            "2 new uncorrectable ECC errors",
            false,
        ),
        // The driver has unloaded since, so only the lifetime count shows it.
        (
            |it| it.ecc = Some(EccCounts { volatile: 0, lifetime: Some(1) }),
            "1 new uncorrectable ECC error",
            false,
        ),
        (|it| it.remap_pending = Some(true), "waits to be remapped", true),
        (|it| it.retirement_pending = Some(true), "waits to be retired", true),
        (|it| it.recovery_action = Some(1), "asks for a reset", true),
        (|it| it.recovery_action = Some(2), "asks for a reboot", true),
    ];
    for (damage, reason, reboot_cures) in cases {
        let node = Node::h100(2);
        let well = node.reading(0);
        node.set(0, damage);
        assert_eq!(next_card(&node), 1, "{reason}");
        node.check("status").exits(2).says("GPU 0 is quarantined: ").says(reason).says("fix:");
        // A reboot that cures nothing lifts nothing.
        node.reboot();
        assert_eq!(next_card(&node), 1, "{reason}");
        node.set(0, |it| *it = well);
        node.prolog("--job a --gpus 2").denied(75, "GPU 0: quarantined").says(reason);
        node.reboot();
        assert_eq!(next_card(&node), usize::from(!reboot_cures), "{reason}");
    }
}

#[test]
fn passing_trouble_withholds_a_card_only_while_it_lasts() {
    let cases: [(Change, &str); 9] = [
        (|it| it.slowdown = Some(0x48), "too hot"),
        (|it| it.slowdown = Some(0x88), "power brake"),
        (|it| it.nvlinks_up = Some(16), "2 of 18 NVLinks are down"),
        (|it| it.fabric = Some(Fabric::Starting), "fabric is not ready"),
        (|it| it.fabric = Some(Fabric::Failed), "failed to join"),
        (|it| it.recovery_action = Some(3), "traffic to drain"),
        (|it| it.memory_used_mib = Some(9000), "9000 MiB in use with no process"),
        (
            |it| {
                it.processes =
                    Some(vec![GpuProcess { pid: 1, memory_mib: Some(4000), graphics: true }])
            },
            "pid 1",
        ),
        (|it| it.mode = Some(Mode::Prohibited), "prohibited mode"),
    ];
    let node = Node::h100(2);
    let well = node.reading(0);
    for (trouble, reason) in cases {
        node.set(0, trouble);
        node.prolog("--job a --gpus 2").denied(75, reason);
        assert_eq!(next_card(&node), 1, "{reason}");
        node.set(0, |it| *it = well.clone());
        assert_eq!(next_card(&node), 0, "{reason}");
    }
}

#[test]
fn what_well_machines_report_takes_no_card_out() {
    let cases: [Change; 7] = [
        |it| it.ecc = Some(EccCounts { volatile: 0, lifetime: Some(41) }),
        |it| it.corrected_ecc = Some(9000),
        // Idle, application clocks, the power cap and the driver's own thermal control.
        |it| it.slowdown = Some(0x27),
        |it| it.memory_used_mib = Some(59),
        |it| it.processes = Some(vec![GpuProcess { pid: 1, memory_mib: Some(4), graphics: true }]),
        |it| (it.display, it.memory_used_mib) = (Some(true), Some(1474)),
        |it| *it = Reading::default(),
    ];
    for (at, harmless) in cases.into_iter().enumerate() {
        let node = Node::new(gpu_hooks::driver::built_in::nvswitch(2));
        node.set(0, harmless);
        assert_eq!(node.grant("a", "2"), [0, 1], "case {at}");
        node.check("health").ok();
    }
    let node = Node::h100(2);
    node.fault("nvmlDeviceGetTotalEnergy", None, Effect::Error(999));
    assert_eq!(next_card(&node), 0);
}

#[test]
fn a_warning_is_passed_on_and_the_card_is_granted() {
    let node = Node::named("nvlink-pairs");
    node.check("init").ok();
    node.set(0, |it| it.nvlinks_up = Some(3));
    node.set(1, |it| it.slowdown = Some(0x8));
    node.reboot();
    node.prolog("--job a --gpus 8")
        .ok()
        .says("GPU 0: 1 of 4 NVLinks are down")
        .says("GPU 1: hardware slowdown");
    node.check("status").exits(1);
    node.check("resume 0").ok();
    node.check("status").lacks("NVLink");
}

#[test]
fn a_stranger_is_named_and_left_alone() {
    let node = Node::named("k20c-2");
    let stranger = node.sleeper();
    node.occupy(0, stranger.pid());
    assert_eq!(node.grant("a", "1"), [1]);
    node.prolog("--job b --gpus 1")
        .denied(75, &format!("GPU 0: in use by pid {} (", stranger.pid()))
        .says(", user ");
    assert!(stranger.is_alive());
    drop(stranger);
    assert_eq!(node.grant("b", "1"), [0]);
}

#[test]
#[ignore = "needs root"]
fn xids_are_judged_by_their_class_and_only_once() {
    let node = Node::h100(2);
    for harmless in [13, 31, 43, 45, 63, 92, 94] {
        node.xid(0, harmless);
    }
    node.kernel_says("NVRM: Xid (PCI:0000:03:00): 145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 00");
    node.kernel_says("NVRM: Xid (PCI:0000:03:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)");
    // Not the driver's own lines: a program's name, and a write to the log.
    node.kernel_says("NVRM: Xid (PCI:[77]: segfault at 0, NVRM: Xid (PCI:0000:03:00): 79, x");
    node.kernel_says("NVRM: API mismatch: the client has the version 3:0 fallen off the bus, but");
    node.shell("echo '12,50,0,-;NVRM: Xid (PCI:0000:03:00): 79, forged' >>/dev/kmsg").ok();
    assert_eq!(next_card(&node), 0);
    node.check("status").exits(1).says("warning: GPU 0: Xid 145");

    for (line, reason) in [
        ("Xid (PCI:0000:03:00): 119, pid=1, name=x, Timeout after 6s", "Xid 119"),
        ("Xid (0000:03:00): 48, An uncorrectable double bit error", "Xid 48"),
        ("Xid (PCI:0000:03:00 GPU-I:05): 95, pid=1, Uncontained", "Xid 95"),
        ("Xid (PCI:0000:03:00): 74, NVLink: fatal error detected on link 2", "Xid 74"),
        (
            "Xid (PCI:0000:03:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)",
            "asks for a reboot",
        ),
        ("GPU 0000:03:00.0: GPU has fallen off the bus.", "Xid 79"),
    ] {
        node.kernel_says(&format!("NVRM: {line}"));
        assert_eq!(next_card(&node), 1, "{line}");
        node.check("status").exits(2).says(reason);
        node.check("resume 0").ok();
        assert_eq!(next_card(&node), 0, "{line}");
    }
}

#[test]
#[ignore = "needs root"]
fn a_card_that_fell_off_the_bus_ends_numbering_by_index_though_it_was_not_claimed() {
    let node = Node::named("titan-x-2");
    node.xid(0, 79);
    assert_eq!(node.prolog("--job a --gpus 1").devices(), node.uuid(1));
}

#[test]
fn an_admin_names_a_gpu_in_three_ways_and_its_quarantine_outlives_a_boot() {
    let node = Node::named("m2070-3");
    node.grant("a", "1 --model M2070");
    for name in ["0", &node.uuid(1)[4..12].to_uppercase(), "00000000:2F:00.0"] {
        node.check(&format!("quarantine {name} --reason fan")).ok();
    }
    node.check("quarantine 7 --reason fan").denied(2, "no GPU here is called \"7\"");
    node.check("quarantine GPU- --reason fan").denied(2, "fits 3 GPUs");
    assert_eq!(node.grant("a", "1 --model M2070").len(), 1, "a running job keeps its GPU");
    node.reboot();
    node.prolog("--job b --gpus 1").denied(75, "GPU 0,1,2: quarantined, fan");
    node.set(1, |it| it.retirement_pending = Some(true));
    node.check("resume 1").denied(2, "stays out of service: a memory page waits");
    node.check("resume 0").ok();
    assert_eq!(node.states(), "free quarantined quarantined");
}

#[test]
fn reseterr_records_the_counters_then_clears_them_and_cures_nothing() {
    let node = Node::named("k20c-2");
    node.set(0, |it| {
        (it.ecc, it.corrected_ecc) = (Some(EccCounts { volatile: 3, lifetime: Some(9) }), Some(5))
    });
    node.set(1, |it| it.corrected_ecc = Some(17));
    assert_eq!(node.grant("a", "1 --reseterr"), [1]);
    assert_eq!([node.reading(0).corrected_ecc, node.reading(1).corrected_ecc], [Some(5), Some(0)]);
    node.check("history --gpu 1").says("17 corrected, 0 uncorrectable");

    // Once an admin has accepted them they can be cleared, and the next error is news again.
    node.check("resume 0").ok();
    assert_eq!(node.grant("b", "1 --reseterr"), [0]);
    assert_eq!(node.reading(0).ecc, Some(EccCounts { volatile: 0, lifetime: Some(9) }));
    node.set(0, |it| it.ecc = Some(EccCounts { volatile: 3, lifetime: None }));
    node.epilog("b").ok().says("3 new uncorrectable ECC errors, so it is quarantined");
}

#[test]
fn counters_that_cannot_be_recorded_are_not_cleared() {
    let node = Node::named("k20c-2");
    node.set(0, |it| it.corrected_ecc = Some(17));
    node.shell("mkdir state/history.jsonl; gpu-prolog --job a --gpus 2 --reseterr")
        .ok()
        .says("were not cleared");
    assert_eq!(node.reading(0).corrected_ecc, Some(17));
}

#[test]
fn reset_takes_only_an_idle_gpu_and_returns_it_once_it_passes() {
    let node = Node::h100(2);
    node.write("well.json", &node.read("lib/node.json"));
    let dir = node.dir();
    // It fails if any process has the library loaded, or if a job could get the card meanwhile.
    let nvidia_smi = node.script(
        "nvidia-smi",
        &format!(
            "cd {dir}; echo \"$@\" >asked; test ! -e broken || {{ echo 'Not Supported'; exit 3; }}
             ! grep -qs {dir}/bin/libfake /proc/[0-9]*/maps || test -L bin/libfake_nvml.so || exit 4
             ! path/gpu-prolog --job during --gpus 2 && cp well.json lib/new && mv lib/new lib/node.json"
        ),
    );
    node.configure(&format!("nvidia_smi = \"{nvidia_smi}\""));
    node.grant("a", "1");
    node.check("reset 0").denied(2, "is held by job a");
    node.epilog("a").ok();
    let stranger = node.sleeper();
    node.occupy(0, stranger.pid());
    node.check("reset 0").denied(2, "is in use by pid");
    drop(stranger);
    assert!(!node.path("asked").exists());

    node.write("broken", "");
    node.check("reset 0").denied(2, "was not reset").says("Not Supported");
    assert_eq!(node.states(), "free free");
    node.set(0, |it| (it.remap_pending, it.corrected_ecc) = (Some(true), Some(12)));
    node.shell("rm broken; gpu-check reset 0").ok();
    assert_eq!(
        (node.read("asked").trim(), node.states().as_str()),
        ("--gpu-reset -i 0000:03:00.0", "free free")
    );
    node.check("history").says("before the reset, volatile ECC errors: 12 corrected");
}

#[test]
fn the_sites_deep_check_runs_under_the_deadline_before_a_card_returns() {
    let node = Node::h100(2);
    let configure = |body: &str| {
        let check = node.script("diag", body);
        node.configure(&format!(
            "timeout_seconds = 4\ndeep_check = [\"{check}\", \"{{index}}\", \"{{uuid}}\"]"
        ));
    };
    node.set(1, |it| it.remap_pending = Some(true));
    node.prolog("--job a --gpus 2").exits(75);
    node.set(1, |it| it.remap_pending = Some(false));
    configure("echo \"memory test failed on $1 $2\"; exit 1");
    node.check("resume 1").denied(2, &format!("memory test failed on 1 {}", node.uuid(1)));
    configure("sleep 600");
    node.reboot();
    node.grant("a", "1");
    assert_eq!(node.states(), "held quarantined");
    configure("true");
    node.reboot();
    node.check("init").ok().says("0 out of service");
}

#[test]
fn init_applies_persistence_and_the_default_mode_to_idle_cards() {
    let node = Node::named("k20c-2");
    node.edit(|file| file.readings.values_mut().for_each(|it| it.persistence = Some(false)));
    node.grant("a", "1");
    node.check("health").exits(1).says("persistence is off on GPU 0,1");
    node.configure("persistence = false");
    node.shell("gpu-check init && gpu-check health").ok();
    assert_eq!(node.reading(0).persistence, Some(false));
    node.configure("default_mode = \"exclusive_process\"");
    node.check("init").ok().says("2 GPUs on driver 390.157");
    let settings = [0, 1]
        .map(|card| (node.reading(card).persistence.unwrap(), node.reading(card).mode.unwrap()));
    assert_eq!(settings, [(true, Mode::Shared), (true, Mode::ExclusiveProcess)]);
}

#[test]
fn init_has_time_for_a_cold_node_and_bears_a_card_without_persistence() {
    let node = Node::named("k20c-2");
    node.edit(|file| file.readings.values_mut().for_each(|it| it.persistence = Some(false)));
    node.configure("timeout_seconds = 2");
    let rule = |call: &str, card, effect| Rule { call: call.to_owned(), card, effect };
    let rules = vec![
        rule("nvmlInit", None, Effect::DelayMilliseconds(2100)),
        rule("nvmlDeviceSetPersistenceMode", Some(1), Effect::Error(3)),
    ];
    node.faults(&Faults { rules, ..Faults::default() });
    node.check("init").ok().says("GPU 1 stays without persistence");
    assert_eq!(node.reading(0).persistence, Some(true));
}

#[test]
fn a_cold_card_is_given_a_moment_to_join_its_fabric() {
    let node = Node::h100(1);
    node.set(0, |it| (it.persistence, it.fabric) = (Some(false), Some(Fabric::Starting)));
    node.write("lib/calls.log", "");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("it is asked", || node.read("lib/calls.log").matches("Fabric").count() > 1);
            node.set(0, |it| it.fabric = Some(Fabric::Ready));
        });
        node.grant("a", "1");
    });
}

#[test]
#[ignore = "needs root"]
fn a_fault_that_only_the_node_check_saw_outlives_a_reboot() {
    for check in ["gpu-check health --patrol --format torque", "echo | gpu-check sensor"] {
        let node = Node::h100(2);
        let well = node.reading(1);
        node.xid(0, 48);
        node.set(1, |it| it.ecc.as_mut().unwrap().volatile = 2);
        node.shell(check).ok().says("is quarantined");
        node.set(1, |it| *it = well);
        node.reboot();
        node.check("init").ok().says("2 out of service");
    }
}

#[test]
fn a_prohibited_card_is_counted_out_and_drains_no_node() {
    let node = Node::h100(2);
    node.set(0, |it| it.mode = Some(Mode::Prohibited));
    node.check("health").exits(1).says("1 of 2 GPUs usable; GPU 0: in prohibited mode");
    assert!(node.check("health --format torque").out.starts_with("OK"));
    node.configure("default_mode = 'shared'");
    node.check("health").ok().says("2 of 2");
}

#[test]
fn resume_says_what_still_keeps_jobs_off() {
    let node = Node::h100(2);
    node.set(0, |it| it.slowdown = Some(0x40));
    node.check("resume 0").says("no job gets it yet").says("too hot");

    let node = Node::named("a100-mig");
    node.check("quarantine 0:1 --reason slice").ok();
    node.check("quarantine 0 --reason card").ok();
    node.check("resume 0:1").ok().says("its card is quarantined: card");
    node.check("resume 0").ok();
    node.check("status").ok();
}
