//! A job's figures, against scripted loads whose true ones are known.

use gpu_hooks::model::reading::Slowed;
use serde_json::Value;

use crate::harness::{
    Node, Run,
    faults::{Effect, Faults},
    load::{PID, assert_near},
};

/// With accounting on, and after `init`, whose CUDA proof leaves an ended process on each card.
pub fn accounted(cards: usize) -> Node {
    let node = Node::new(gpu_hooks::driver::built_in::nvswitch(cards)).with_loads();
    node.enable_accounting();
    node.check("init").ok();
    node
}

pub fn unaccounted(cards: usize) -> Node {
    let node = accounted(cards);
    (0..cards).for_each(|card| node.set(card, |it| it.accounting = Some(false)));
    node
}

#[track_caller]
fn assert_unknown(gpu: &Value) {
    for name in ["utilization_percent", "idle_seconds", "basis"] {
        assert_eq!(gpu.get(name), Some(&Value::Null), "{name} in {gpu}");
    }
}

#[test]
fn a_job_that_no_check_saw_is_told_what_it_used_and_what_to_ask_for() {
    let node = accounted(4);
    node.run_on(1, PID, -60.0, &[(50.0, 100, 70_000)]);
    node.grant("4711", "4");
    node.run_on(0, PID + 1, 0.0, &[(7098.0, 100, 31 << 10)]);
    node.let_pass(7800);
    let run = node.epilog("4711").ok();
    assert_eq!(
        run.err.lines().collect::<Vec<_>>(),
        [
            "gpu-epilog: job 4711: 4 x H100 80GB HBM3 for 2h10m, 1.0 kWh",
            "gpu-epilog:   GPU 0    91% busy, peak 31 of 79.6 GiB",
            "gpu-epilog:   GPU 1-3  never used. Ask for 1 GPU, and the job may start sooner."
        ]
    );
    let gpus = node.figures("4711");
    assert_near(&gpus[0]["energy_wh"], (7800.0 * 50.0 + 7098.0 * 300.0) / 3600.0, 0.1);
    assert_eq!((&gpus[0]["basis"], &gpus[1]["basis"]), (&"accounting".into(), &"unused".into()));
    assert_near(&gpus[1]["idle_seconds"], 7800.0, 10.0);
}

#[test]
fn advice_is_only_for_a_job_that_worked_and_ran_its_course() {
    let node = accounted(4);
    let run = |job: &str, percent, end: &dyn Fn() -> Run| {
        node.grant(job, "4");
        node.run_on(0, PID, 0.0, &[(50.0, percent, 900)]);
        node.let_pass(60);
        end().ok().says("never used")
    };
    run("crashed", 0, &|| node.epilog("crashed")).lacks("Ask for");
    run("cut", 90, &|| node.check("release cut --force")).lacks("Ask for");
    node.configure("min_gpus = 2");
    run("pair", 90, &|| node.epilog("pair")).says("Ask for 2 GPUs");
}

/// One process after another, of seeded length and use. Gives the true mean over `seconds`, and the
/// most memory.
fn random_load(node: &Node, card: usize, seed: u64, seconds: f64, longest: u32) -> (f64, u32) {
    let mut peak = 0;
    let (mut random, mut at, mut work) = (fastrand::Rng::with_seed(seed), 0.0, 0.0);
    for pid in PID.. {
        let (length, percent) = (f64::from(random.u32(5..longest)), random.u32(30..=100));
        if at + length > seconds {
            break;
        }
        node.run_on(card, pid, at, &[(length, percent, 1000 + u64::from(percent))]);
        peak = peak.max(1000 + percent);
        work += length * f64::from(percent);
        at += length + f64::from(random.u32(0..longest / 3));
    }
    (work / seconds, peak)
}

#[test]
fn the_mean_is_within_two_points_with_accounting_and_five_without_in_a_state_of_one_size() {
    let node = accounted(4);
    (2..4).for_each(|card| node.set(card, |it| it.accounting = Some(false)));
    node.grant("a", "4");
    // On card 1 there are more processes than the driver keeps, but never between two checks.
    let longest = [600, 30, 600, 60];
    let truths =
        [0, 1, 2, 3].map(|card| random_load(&node, card, card as u64, 6000.0, longest[card]));
    let began = std::time::Instant::now();
    node.patrol_for(10);
    let size = node.read("state/state.json").len();
    node.patrol_for(90);
    assert!(node.read("state/state.json").len() < size + 100);
    node.epilog("a").ok().says("samples");
    // The test's own time has passed too.
    let stretch = 6000.0 / (6000.0 + began.elapsed().as_secs_f64());
    for (card, gpu) in node.figures("a").iter().enumerate() {
        let (basis, within) = if card < 2 { ("accounting", 2.0) } else { ("samples", 5.0) };
        assert_near(&gpu["utilization_percent"], truths[card].0 * stretch, within);
        assert_near(&gpu["samples"], 100.0, 3.0);
        assert_near(
            &gpu["peak_memory_mib"],
            f64::from(truths[card].1),
            if card == 3 { 5.0 } else { 0.0 },
        );
        assert_eq!(gpu["basis"], basis);
    }
}

#[test]
fn idle_time_peak_memory_and_time_slowed_add_up_over_the_checks() {
    let node = unaccounted(1);
    node.set(0, |it| it.slowed = Some(Slowed::default()));
    node.grant("a", "1");
    node.run_on(0, PID, 0.0, &[(150.0, 80, 2048), (300.0, 0, 2048), (145.0, 80, 2048)]);
    node.run_on(0, PID + 1, 100.0, &[(50.0, 0, 1024)]);
    node.patrol_for(10);
    node.set(0, |it| it.slowed.as_mut().unwrap().heat_nanoseconds = 90_000_000_000);
    node.epilog("a").ok().says("idle for 5m, peak 3 of").says("slowed by heat for 1m");
    assert_eq!(node.figures("a")[0]["slowed_seconds"], 90);
}

#[test]
fn a_short_job_without_accounting_has_the_drivers_last_samples_and_no_earlier_jobs() {
    let node = unaccounted(2);
    (0..2).for_each(|card| node.run_on(card, PID, -20.0, &[(19.0, 100, 500)]));
    node.grant("a", "2");
    node.run_on(0, PID + 1, 0.0, &[(4.0, 80, 500)]);
    node.let_pass(8);
    node.epilog("a").ok().lacks("never used");
    let gpus = node.figures("a");
    assert_near(&gpus[0]["utilization_percent"], 36.0, 6.0);
    assert_eq!(gpus[1]["utilization_percent"], 0);
}

#[test]
fn a_job_that_nothing_saw_has_no_figure() {
    let node = unaccounted(1);
    node.fault("nvmlDeviceGetSamples", None, Effect::Error(6));
    node.grant("a", "1");
    node.run_on(0, PID, 0.0, &[(25.0, 100, 500)]);
    node.let_pass(30);
    node.epilog("a").ok().says("job a: 1 x").lacks("GPU 0");
    assert_unknown(&node.figures("a")[0]);
}

#[test]
fn a_missed_check_is_neither_idle_nor_in_the_mean() {
    let node = unaccounted(1);
    node.grant("a", "1");
    node.run_on(0, PID, 0.0, &[(250.0, 100, 500)]);
    node.patrol_for(4);
    node.let_pass(540);
    node.patrol_for(1);
    node.epilog("a").ok().says("over the 4m that it was seen");
    let gpu = &node.figures("a")[0];
    assert_near(&gpu["utilization_percent"], 95.0, 3.0);
    assert_near(&gpu["idle_seconds"], 12.0, 5.0);
}

#[test]
fn a_suspended_job_is_not_idle() {
    let node = accounted(1);
    node.configure("idle_minutes = 2");
    let job = node.sleeper();
    node.grant("a", &format!("1 --pid {}", job.pid()));
    node.run_on(0, PID, 0.0, &[(125.0, 100, 500), (300.0, 0, 500)]);
    node.patrol_for(2);
    node.shell(&format!("kill -STOP {}", job.pid())).ok();
    node.patrol_for(5);
    node.let_pass(6);
    node.epilog("a").ok();
    let gpu = &node.figures("a")[0];
    assert_near(&gpu["utilization_percent"], 97.0, 4.0);
    assert_near(&gpu["idle_seconds"], 0.0, 10.0);
    assert_eq!(node.events(&["idle"]), "");
}

#[test]
fn a_mig_instance_has_only_its_memory() {
    let node =
        Node::new(gpu_hooks::driver::built_in::mig(1, &[1, 2].map(|id| ("3g.40gb", 40192, id))))
            .with_loads();
    node.check("init").ok();
    let uuid = node.prolog("--job a --gpus 1").ok().variable("GPU_HOOKS_UUIDS");
    node.run_on_gpu(&uuid, PID, 0.0, &[(150.0, 100, 5120)]);
    node.patrol_for(3);
    node.epilog("a").ok().says("peak 5 of 39.2 GiB, use unknown under MIG").lacks("Wh");
    assert_unknown(&node.figures("a")[0]);
}

#[test]
fn a_shared_card_says_nothing_of_either_job() {
    let node = accounted(1);
    node.grant("a", "1 --share");
    node.grant("b", "1 --share");
    node.run_on(0, PID, 0.0, &[(100.0, 100, 500)]);
    node.patrol_for(2);
    for job in ["a", "b"] {
        node.epilog(job).ok().says("it was shared").lacks("Wh").lacks("peak");
        assert_unknown(&node.figures(job)[0]);
    }
}

#[test]
fn another_jobs_process_is_not_this_jobs_work() {
    let node = accounted(2);
    node.grant("a", "1");
    let other = node.sleeper();
    node.grant("b", &format!("1 --pid {}", other.pid()));
    node.run_on(0, other.pid() as i32, 0.0, &[(150.0, 100, 500)]);
    node.patrol_for(2);
    node.let_pass(600);
    node.epilog("a").ok().lacks("peak").lacks("never used");
    assert!(node.figures("a")[0]["utilization_percent"].as_u64() <= Some(0));
}

#[test]
fn nor_is_another_users_or_the_sample_after_it() {
    let node = accounted(1);
    node.grant("a", "1 --owner ada");
    let outsider = node.sleeper();
    node.run_on(0, PID, 0.0, &[(235.0, 10, 100)]);
    node.run_on(0, outsider.pid() as i32, 100.0, &[(75.0, 85, 20_000)]);
    node.patrol_for(4);
    node.epilog("a").ok().says("peak under 0.1");
    assert_near(&node.figures("a")[0]["utilization_percent"], 8.0, 2.0);
}

#[test]
#[ignore = "needs root"]
fn a_daemon_in_a_container_does_not_call_a_card_unused() {
    let node = accounted(1);
    node.faults(&Faults { hides_ended_processes: true, ..Faults::default() });
    node.grant("a", "1");
    node.run_on(0, PID, 0.0, &[(25.0, 100, 500)]);
    node.let_pass(30);
    node.shell("unshare --pid --fork --mount-proc gpu-epilog --job a").ok().lacks("never used");
    assert_eq!(node.figures("a")[0]["basis"], "samples");
}

#[test]
fn more_processes_than_the_driver_remembers_give_a_lower_bound() {
    let node = accounted(1);
    node.fault("nvmlDeviceGetSamples", None, Effect::Error(6));
    node.grant("a", "1");
    (0..256).for_each(|n| node.run_on(0, PID + n, f64::from(n) * 10.0, &[(8.0, 100, 500)]));
    node.let_pass(2560);
    node.epilog("a").ok().says("at least 40% busy");
    assert_unknown(&node.figures("a")[0]);
}

#[test]
fn a_pid_that_an_earlier_job_had_is_counted_once_it_shows() {
    let node = accounted(1);
    node.run_on(0, PID, -50.0, &[(10.0, 5, 500)]);
    node.grant("a", "1");
    node.run_on(0, PID, 0.0, &[(175.0, 80, 500)]);
    node.patrol_for(2);
    node.shell("GPU_HOOKS_JOB=a gpu-check job").says("80% busy in");
    node.let_pass(60);
    node.epilog("a").ok().lacks("sample");
    assert_near(&node.figures("a")[0]["utilization_percent"], 77.0, 3.0);
}

#[test]
fn counters_that_may_have_started_again_give_no_energy_and_prove_nothing() {
    let node = accounted(3);
    node.set(0, |it| it.persistence = Some(false));
    node.set(1, |it| it.energy_millijoules = Some(1 << 40));
    node.grant("a", "3");
    node.set(1, |it| it.energy_millijoules = Some(0));
    node.set(2, |it| it.accounting = Some(false));
    node.patrol_for(1);
    node.set(1, |it| it.energy_millijoules = Some(1 << 41));
    node.set(2, |it| it.accounting = Some(true));
    node.epilog("a").ok().lacks("never used").lacks("Wh");
    let known: Vec<bool> = node.figures("a").iter().map(|gpu| gpu["energy_wh"].is_f64()).collect();
    assert_eq!(known, [false, false, true]);
}

#[test]
fn a_card_that_reads_busy_with_nothing_on_it_is_unknown() {
    let node = unaccounted(1);
    node.fault("nvmlDeviceGetSamples", None, Effect::Error(6));
    node.grant("a", "1");
    node.set(0, |it| it.utilization_percent = Some(100));
    node.patrol_for(2);
    node.epilog("a").ok();
    assert_unknown(&node.figures("a")[0]);
}

#[test]
fn a_card_that_fails_at_the_end_keeps_what_the_checks_saw() {
    let node = accounted(2);
    node.grant("a", "2");
    node.run_on(0, PID, 0.0, &[(9000.0, 70, 500)]);
    node.patrol_for(2);
    node.let_pass(600);
    node.fault("nvmlDeviceGetComputeMode", None, Effect::Error(15));
    node.epilog("a")
        .ok()
        .says("70% busy over the 2m that it was seen")
        .lacks("never used")
        .lacks("Wh");
}

#[test]
fn many_gpus_make_few_lines_and_the_epilog_reads_only_the_jobs_own_accounts() {
    let node = accounted(8);
    (0..100).for_each(|n| node.run_on(0, PID + 9 + n, f64::from(n) - 200.0, &[(0.5, 100, 500)]));
    node.grant("a", "8");
    (0..8).for_each(|card| node.run_on(card, PID, 0.0, &[(999.0, 90 + card as u32 / 2, 500)]));
    node.let_pass(1000);
    let calls =
        node.calls(|| assert_eq!(node.epilog("a").ok().says("GPU 0-7").err.lines().count(), 2));
    assert_eq!(calls.iter().filter(|call| *call == "nvmlDeviceGetAccountingStats 0").count(), 2);
}
