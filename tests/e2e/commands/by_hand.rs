//! The life of a grant, through `gpu-prolog --job` and `gpu-epilog --job`.

use std::{collections::BTreeSet, process::Stdio};

use gpu_hooks::{driver::built_in, model::reading::Mode};

use crate::harness::{Node, Process, Run, faults::Effect};

#[test]
fn a_job_holds_its_gpus_until_its_epilog() {
    let node = Node::named("k20c-2");
    let run = node.prolog("--job a --gpus 2").ok();
    let uuids = format!("{},{}", node.uuid(0), node.uuid(1));
    let expected = [
        ("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
        ("CUDA_VISIBLE_DEVICES", "0,1"),
        ("GPU_HOOKS_JOB", "a"),
        ("GPU_HOOKS_UUIDS", &uuids),
        ("NVIDIA_VISIBLE_DEVICES", &uuids),
    ];
    assert_eq!(run.variables(), expected.into());
    assert_eq!(run.err, "");
    node.prolog("--job b --gpus 1").denied(75, "job b needs 1 GPU, none is free (GPU 0,1: job a)");
    assert_eq!(node.epilog("a").ok().out, "");
    assert_eq!(node.states(), "free free");
}

#[test]
fn asking_again_gives_the_same_grant_and_asking_for_more_is_refused() {
    let node = Node::named("dgx-h100");
    let first = node.grant("a", "2");
    node.grant("b", "1");
    assert!(node.calls(|| assert_eq!(node.grant("a", "2"), first)).is_empty());
    node.prolog("--job a --gpus 3").denied(65, "holds 2 GPUs already");
    assert_eq!(node.states().matches("held").count(), 3);
}

#[test]
fn two_wanted_and_one_free_claims_nothing() {
    let node = Node::named("m2070-3");
    node.grant("a", "2");
    node.prolog("--job b --gpus 2").denied(75, "needs 2 GPUs, 1 is free");
    assert_eq!(node.states(), "held held free");
}

#[test]
fn an_epilog_with_nothing_to_release_succeeds() {
    let node = Node::named("k20c-2");
    node.epilog("never-ran").ok();
    node.grant("a", "1");
    node.epilog("a").ok();
    let other = node.grant("b", "2");
    assert!(node.calls(|| drop(node.epilog("a").ok())).is_empty());
    assert_eq!(node.grant("b", "2"), other);
}

#[test]
fn a_job_without_gpus_gets_an_empty_list_and_never_opens_the_driver() {
    let node = Node::named("k20c-2");
    node.write("state/state.json", "damaged");
    let calls = node.calls(|| {
        let run = node.prolog("--job a --gpus 0");
        assert_eq!([run.devices(), run.variable("NVIDIA_VISIBLE_DEVICES")], ["", "void"]);
    });
    assert!(calls.is_empty());
}

#[test]
fn two_hundred_prologs_at_once_share_out_sixteen_gpus() {
    let node = Node::new(built_in::nvswitch(16));
    let start = |job| {
        node.binary("gpu-prolog", &format!("--job j{job} --gpus 1"))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let running: Vec<_> = (0..200).map(start).collect();
    let ended = running.into_iter().map(|child| child.wait_with_output().unwrap());
    let (granted, busy): (Vec<_>, Vec<_>) = ended.partition(|output| output.status.success());
    assert!(busy.iter().all(|output| output.status.code() == Some(75)));
    let devices = granted.iter().map(|output| {
        Run { code: 0, out: String::from_utf8_lossy(&output.stdout).into(), err: String::new() }
            .devices()
    });
    // None of them has touched its GPU, so only the reservation keeps them apart.
    assert_eq!((granted.len(), devices.collect::<BTreeSet<_>>().len()), (16, 16));
}

#[test]
fn the_mode_is_set_read_back_and_restored() {
    let node = Node::named("k20c-2");
    node.set(1, |card| card.mode = Some(Mode::ExclusiveProcess));
    let modes = || [0, 1].map(|card| node.reading(card).mode.unwrap());
    node.grant("a", "2 --mode Exclusive-Process");
    assert_eq!(modes(), [Mode::ExclusiveProcess; 2]);
    node.epilog("a").ok();
    node.grant("b", "2 --mode shared");
    assert_eq!(modes(), [Mode::Shared; 2]);
    node.epilog("b").ok();
    assert_eq!(modes(), [Mode::Shared, Mode::ExclusiveProcess]);
}

#[test]
fn a_gpu_that_does_not_take_its_mode_is_swapped_and_the_rest_put_back() {
    let node = Node::named("m2070-3");
    node.fault("nvmlDeviceSetComputeMode", Some(1), Effect::Ignore);
    node.prolog("--job a --gpus 3 --mode exclusive_process")
        .denied(75, "did not stay in exclusive_process mode");
    assert_eq!(node.reading(0).mode, Some(Mode::Shared));
    assert_eq!(node.grant("a", "2 --mode exclusive_process"), [0, 2]);
}

#[test]
fn a_release_needs_no_driver_and_the_next_hook_restores_the_mode() {
    let node = Node::named("k20c-2");
    node.grant("a", "2 --mode exclusive_process");
    node.fault("nvmlInit", None, Effect::Error(9));
    node.epilog("a").ok();
    assert_eq!(node.reading(1).mode, Some(Mode::ExclusiveProcess));
    node.faults(&Default::default());
    node.grant("b", "1");
    assert_eq!([0, 1].map(|card| node.reading(card).mode), [Some(Mode::Shared); 2]);
}

#[test]
fn a_dead_owners_gpus_are_taken_back_and_a_live_ones_are_not() {
    let node = Node::named("k20c-2");
    let owner = node.sleeper();
    node.grant("a", &format!("2 --pid {} --mode exclusive_process", owner.pid()));
    node.prolog("--job b --gpus 1").exits(75);
    drop(owner);
    node.grant("b", "1");
    assert_eq!([0, 1].map(|card| node.reading(card).mode), [Some(Mode::Shared); 2]);
    node.check("history --job a").says("found with no epilog");
}

#[test]
fn a_reused_pid_keeps_no_grant_alive_and_is_not_signalled() {
    let node = Node::named("k20c-2");
    let owner = node.sleeper();
    node.grant("a", &format!("2 --pid {}", owner.pid()));
    let old = format!("\"pid\":{}", owner.pid());
    drop(owner);
    // Start times are in hundredths of a second.
    std::thread::sleep(std::time::Duration::from_millis(30));
    let heir = node.sleeper();
    node.occupy(0, heir.pid());
    node.write(
        "state/state.json",
        &node.read("state/state.json").replace(&old, &format!("\"pid\":{}", heir.pid())),
    );
    assert_eq!(node.grant("b", "1"), [1]);
    assert!(heir.is_alive());
}

#[test]
fn no_grant_survives_a_reboot() {
    let node = Node::named("k20c-2");
    node.grant("a", "2");
    node.reboot();
    assert_eq!(node.grant("b", "2"), [0, 1]);
}

#[test]
fn a_dry_run_says_why_and_changes_nothing() {
    let node = Node::named("nvlink-pairs");
    let before = node.read("lib/node.json");
    let run = node
        .prolog("--job a --gpus 2 --mode exclusive_process --dry-run")
        .says("would get GPU 0,1: their weakest link is NVLink (NV4)");
    assert_eq!(run.devices(), "0,1");
    assert_eq!(node.read("lib/node.json"), before);
    assert_eq!(std::fs::read_dir(node.path("state")).unwrap().count(), 0);
}

#[test]
fn no_dry_run_or_reading_command_changes_a_node_that_a_prolog_would_put_right() {
    let node = Node::named("pcie-8");
    let (gone, leftover) = (node.sleeper(), node.sleeper());
    node.grant("gone", &format!("2 --mode exclusive_process --pid {}", gone.pid()));
    drop(gone);
    node.occupy(0, leftover.pid());
    node.set(2, |card| card.retirement_pending = Some(true));
    node.edit(|file| file.driver_version = "999.1".to_owned());
    let files = || {
        node.shell("find state lib/node.json -type f ! -name '*config*' | sort | xargs tail -n 99")
            .ok()
            .out
    };
    let before = files();
    node.prolog("--job a --gpus 6 --mode exclusive_process --reseterr --dry-run").ok();
    for command in ["status", "job", "health", "snapshot", "history", "env --job gone", "setup sge"]
    {
        node.check(command);
    }
    node.configure("enforce = false");
    node.check("health --patrol");
    assert_eq!(files(), before);

    node.configure("");
    node.grant("a", "6");
    assert_ne!(files(), before);
}

#[test]
fn sharers_keep_together_and_only_the_last_restores_the_mode() {
    let node = Node::named("k20c-2");
    node.edit(|file| {
        file.readings.values_mut().for_each(|card| card.mode = Some(Mode::ExclusiveProcess))
    });
    assert_eq!(node.grant("a", "1 --share"), [0]);
    let calls = node.calls(|| assert_eq!(node.grant("b", "1 --share --reseterr"), [0]));
    assert!(!calls.iter().any(|call| call.contains("Set") || call.contains("Clear")));
    assert_eq!(node.grant("c", "1"), [1]);
    assert_eq!(node.states(), "shared held");
    node.prolog("--job d --gpus 1").exits(75);
    node.prolog("--job d --gpus 2 --share").exits(75);
    node.epilog("a").ok();
    assert_eq!(node.reading(0).mode, Some(Mode::Shared));
    node.epilog("b").ok();
    assert_eq!(node.reading(0).mode, Some(Mode::ExclusiveProcess));
}

#[test]
fn exports_that_cannot_be_written_leave_no_grant() {
    let node = Node::named("k20c-2");
    node.shell("gpu-prolog --job a --gpus 1 >/dev/full").denied(69, "cannot write the exports");
    assert_eq!(node.states(), "free free");
}

#[test]
fn every_built_in_node_runs_simulated_and_a_snapshot_simulates_the_same() {
    for (name, build) in built_in::NODES {
        let node = Node::new(build());
        let simulated = |program: &str, what: &str, arguments: &str| {
            node.shell(&format!("bin/{program} --state-dir state --simulate {what} {arguments}"))
                .ok()
                .says("simulated node")
        };
        let snapshot = node.check("snapshot --json").ok();
        assert_eq!(
            snapshot.json()["cards"],
            serde_json::to_value(build().cards).unwrap(),
            "{name} through NVML"
        );
        node.write("copy.json", &snapshot.out);
        let real = node.prolog("--job a --gpus all").ok();
        for what in [name, "copy.json"] {
            assert_eq!(
                simulated("gpu-prolog", what, "--job b --gpus all").devices(),
                real.devices()
            );
            assert_eq!(simulated("gpu-check", what, "env --job b").devices(), real.devices());
            simulated("gpu-epilog", what, "--job b");
            assert_eq!(
                simulated("gpu-check", what, "status --json").json()["gpus"][0]["state"],
                "free"
            );
        }
        assert!(!node.states().contains("free"), "the simulation touched real grants");
    }
}

#[test]
fn a_simulated_epilog_signals_nothing() {
    let node = Node::named("k20c-2");
    let process = node.sleeper();
    node.occupy(0, process.pid());
    node.write("idle.json", &serde_json::to_string(&crate::harness::built_in("k20c-2")).unwrap());
    let simulate = "--state-dir state --simulate idle.json --job a";
    node.shell(&format!("bin/gpu-prolog {simulate} --gpus 2 --pid {}", process.pid())).ok();
    node.write("idle.json", &node.check("snapshot").out);
    node.shell(&format!("bin/gpu-epilog {simulate}")).ok().says("still in use by pid");
    assert!(process.is_alive());
}

#[test]
fn asking_again_with_a_pid_does_not_shorten_a_grant_that_had_none() {
    let node = Node::named("k20c-2");
    node.grant("a", "2");
    let passing = node.sleeper();
    node.grant("a", &format!("2 --pid {}", passing.pid()));
    drop(passing);
    node.prolog("--job b --gpus 1").exits(75);
}

#[test]
fn a_mode_that_cannot_be_set_is_the_nodes_fault_only_if_the_site_asks_for_it() {
    let node = Node::named("k20c-2");
    node.fault("nvmlDeviceSetComputeMode", None, Effect::Error(4));
    node.prolog("--job a --gpus 1 --mode exclusive_process").denied(65, "that takes root");
    node.configure("default_mode = \"exclusive_process\"");
    node.prolog("--job a --gpus 1").denied(69, "that takes root");
}

mod external_tools {
    use super::*;

    #[test]
    #[ignore = "needs tcsh"]
    fn csh_evaluates_exports_for_an_array_task_with_or_without_quotes() {
        let node = Node::h100(1);
        node.grant("19[1].head", "1");
        let command = "gpu-check env --job '19[1].head' --format csh";
        for line in [format!("eval `{command}`"), format!("eval \"`{command}`\"")] {
            node.write("job.csh", &format!("{line}\nenv\n"));
            assert_eq!(node.shell("tcsh -f job.csh").ok().variable("GPU_HOOKS_JOB"), "19[1].head");
        }
    }

    #[test]
    #[ignore = "needs tcsh"]
    fn fix_line_works_in_the_calling_shell() {
        let node = Node::h100(2);
        node.grant("mine", "1");
        for shell in ["sh", "tcsh -f"] {
            let run_script = |text: &str| {
                node.write("script", &format!("{text}\nexit 0\n"));
                node.shell(&format!("GPU_HOOKS_JOB=mine CUDA_VISIBLE_DEVICES=7 {shell} script"))
            };
            let report = run_script("gpu-check --json").json();
            let fix = report["notes"][0]["fix"].as_str().unwrap();
            assert_eq!(run_script(&format!("{fix}\nenv")).devices(), "0");
        }
    }

    #[test]
    #[ignore = "needs tcsh"]
    fn sh_csh_env_and_json_say_the_same() {
        let node = Node::named("k20c-2");
        let sh = node.shell("eval \"$(gpu-prolog --job '19[1].head' --gpus 1)\" && env").ok();
        let csh = Run::of(node.command("tcsh").args([
            "-fc",
            "eval \"`gpu-prolog --job '19[1].head' --gpus 1 --format csh`\" && env",
        ]))
        .ok();
        let env = node.prolog("--job 19[1].head --gpus 1 --format ENV").ok();
        let json = node.prolog("--job 19[1].head --gpus 1 --format json").ok().json();
        assert_eq!(env.variables().len(), 5);
        for (name, value) in env.variables() {
            assert_eq!([sh.variable(name), csh.variable(name)], [value; 2]);
            assert_eq!(json[name], value);
        }
    }

    #[test]
    #[ignore = "needs tcsh"]
    fn a_failed_eval_fails_and_leaves_no_gpu() {
        let node = Node::named("k20c-2");
        for arguments in ["--gpus 3", "--gpus 1 --no-such-option"] {
            let sh = format!(
                "export CUDA_VISIBLE_DEVICES=0; eval \"$(gpu-prolog --job a {arguments})\" || env"
            );
            assert_eq!(node.shell(&sh).devices(), "");
            let csh = format!(
                "setenv CUDA_VISIBLE_DEVICES 0\neval \"`gpu-prolog --format=csh --job a {arguments}`\"\nif ($status) env"
            );
            assert_eq!(Run::of(node.command("tcsh").args(["-fc", &csh])).devices(), "");
        }
        node.prolog("--job a").exits(64);
    }
}

#[test]
fn job_id_is_refused_to_another_owner_or_another_live_process() {
    let node = Node::h100(4);
    let [first, second] = [node.sleeper(), node.sleeper()];
    let request = |job: &str, owner: &str, process: &Process| {
        node.prolog(&format!("--job {job} --gpus 1 --owner {owner} --pid {}", process.pid()))
    };
    let gpus = node.cards(&request("train", "ada", &first).ok());
    request("train", "bob", &first).denied(65, "for user ada, not bob");
    request("train", "ada", &second).denied(65, &format!("for pid {}", first.pid()));
    assert_eq!(node.cards(&request("train", "ada", &first).ok()), gpus);

    // A grant that was made with no process serves one process at a time.
    let gpus = node.grant("held", "1 --owner ada");
    assert_eq!(node.cards(&request("held", "ada", &first).ok()), gpus);
    request("held", "ada", &second).denied(65, &format!("for pid {}", first.pid()));
    drop(first);
    assert_eq!(node.cards(&request("held", "ada", &second).ok()), gpus);
}

#[test]
fn help_is_shown_after_a_scheduler_name() {
    let node = Node::h100(1);
    for program in ["gpu-prolog", "gpu-epilog"] {
        for scheduler in ["sge", "torque", "pbs", "slurm"] {
            node.shell(&format!("{program} {scheduler} --help"))
                .ok()
                .says(&format!("Usage: {program} {scheduler}"));
        }
    }
}
