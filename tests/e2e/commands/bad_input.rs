//! Wrong requests, damaged files and limits. Each gets one line, and loses nothing.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::harness::{Node, Run, built_in, eventually};

#[test]
fn wrong_requests_are_refused_with_their_cause() {
    let node = Node::named("k20c-2");
    for (arguments, cause) in [
        ("1.5", "1.5 GPUs, and GPUs come whole"),
        ("-1", "give a whole number"),
        ("two", "give a whole number"),
        ("nan", "give a whole number"),
        ("99999999999999999999999", "more GPUs than the limit of 1024"),
        ("3", "wants 3 GPUs, this node has 2 x K20c"),
        ("2 --model M2070", "wants 2 x M2070, this node has 2 x K20c"),
        ("1 --min-memory 16", "not a size with a unit"),
        ("1 --min-memory 16GB", "of 16 GiB or more, this node has 2 x K20c of 4.6 GiB"),
        ("1 --mode prohibited", "shared or exclusive_process"),
        ("1 --share --mode exclusive_process", "to share a GPU and for exclusive_process"),
        ("1 --pid 2147483647", "no such process"),
    ] {
        node.prolog(&format!("--job a --gpus {arguments}")).denied(65, cause);
    }
    assert_eq!(node.states(), "free free");
}

#[test]
fn a_job_id_stays_text() {
    let node = Node::named("k20c-2");
    let long = "x".repeat(100_000);
    for id in [
        "a'; touch pwned; '",
        "$(touch pwned)",
        "../../etc/passwd",
        "a\nb=c",
        "\x1b[2J",
        "",
        "..",
        &long,
    ] {
        let run = Run::of(node.command("bash").args([
            "-c",
            "eval \"$(gpu-prolog --job=\"$0\" --gpus 1)\"",
            id,
        ]))
        .denied(1, "is not a job id");
        assert!(!run.err.contains('\x1b') && run.err.len() < 300);
        Run::of(node.binary("gpu-epilog", "--job").arg(id)).denied(65, "is not a job id");
    }
    assert!(!node.path("pwned").exists());
    // The name of a scheduler is an id like any other.
    node.grant("torque", "1");
    node.epilog("torque").ok().says("job torque: 1 x");
}

#[test]
fn a_schedulers_name_as_an_options_value_is_only_a_wrong_value() {
    let node = Node::named("k20c-2");
    for name in ["sge", "sge-shepherd", "torque", "pbs", "slurm"] {
        for (options, code) in [
            ("--gpus 1 --mode", 65),
            ("--gpus 1 --min-memory", 65),
            ("--gpus", 65),
            ("--gpus 1 --pid", 64),
            ("--gpus 1 --format", 64),
        ] {
            let run = node.prolog(&format!("--job x {options} {name}")).exits(code);
            assert_eq!(run.out, "export CUDA_VISIBLE_DEVICES='';\nfalse\n", "{options} {name}");
        }
    }
}

#[test]
fn a_damaged_or_newer_file_is_neither_read_as_empty_nor_overwritten() {
    for name in ["state.json", "inventory.json", "health.json"] {
        let node = Node::named("k20c-2");
        node.grant("a", "1");
        let path = format!("state/{name}");
        let good = node.read(&path);
        let newer = good.replace("\"format\":1", "\"format\":2");
        for (text, cause) in [
            (&good[..good.len() / 2], "is damaged"),
            ("", "is damaged"),
            ("{}", "is damaged"),
            (&newer, "has format 2"),
        ] {
            node.write(&path, text);
            node.prolog("--job b --gpus 1")
                .denied(69, &format!("{name} {cause}"))
                .says("gpu-check init --recover");
            node.check("status").exits(2).says(cause);
            assert_eq!(node.read(&path), text);
        }
        node.write(&path, &good);
        assert_eq!(node.states(), "held free");
    }
}

#[test]
fn recovery_keeps_a_running_job_on_its_gpus() {
    let node = Node::named("k20c-2");
    let job = node.spawn(
        "eval \"$(gpu-prolog --job a --gpus 1 --pid $$)\"; exec sh -c 'touch started; exec sleep 600'",
    );
    eventually("the job runs", || node.path("started").exists());
    for job in ["ended", "idle"] {
        node.epilog("ended").ok();
        assert_eq!(node.grant(job, "1"), [1]);
    }
    node.write("state/state.json", "damaged");
    let run = node
        .check("init --recover")
        .ok()
        .says("job a keeps GPU 0")
        .says("job idle keeps GPU 1")
        .lacks("job ended");
    let kept = run
        .text()
        .split(' ')
        .find(|word| word.contains("damaged-"))
        .unwrap()
        .trim_end_matches('.')
        .to_owned();
    assert_eq!(fs::read_to_string(kept).unwrap(), "damaged");
    node.prolog("--job b --gpus 1").exits(75);
    node.epilog("idle").ok();
    assert_eq!(node.grant("b", "1"), [1]);
    drop(job);
    eventually("the job's GPU is free", || node.prolog("--job c --gpus 1").code == 0);
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_loses_and_leaks_no_grant() {
    let node = Node::named("k20c-2");
    node.small_disk();
    node.grant("a", "1");
    node.fill_disk(true);
    node.prolog("--job b --gpus 1").denied(69, "No space left on device");
    node.epilog("a").denied(69, "No space left on device");
    node.prolog("--job c --gpus 0").ok();
    assert_eq!(node.states(), "held free");
    node.fill_disk(false);
    node.epilog("a").ok();
    assert_eq!(node.states(), "free free");
}

#[test]
fn a_held_lock_costs_the_deadline_and_no_more() {
    let node = Node::named("k20c-2");
    node.grant("a", "1");
    node.configure("timeout_seconds = 1");
    assert_eq!(
        fs::metadata(node.path("state/state.lock")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let lock = fs::File::open(node.path("state/state.lock")).unwrap();
    lock.lock().unwrap();
    node.prolog("--job b --gpus 1")
        .denied(75, "gave up at its deadline")
        .says("CUDA_VISIBLE_DEVICES=''; false");
    node.configure("");
    assert_eq!(node.states(), "held free");
}

#[test]
#[ignore = "needs root"]
fn root_trusts_no_file_that_others_can_write() {
    let node = Node::named("k20c-2");
    node.grant("a", "1");
    for path in ["etc/config.toml", "state", "state/state.json", "bin/libfake_nvml.so"] {
        node.shell(&format!("chmod o+w {path}; gpu-prolog --job b --gpus 1"))
            .denied(69, "writable by others");
        node.shell(&format!("chmod o-w {path}; chown 4001 {path}; gpu-prolog --job b --gpus 1"))
            .denied(69, "belongs to");
        node.shell(&format!("chown 0 {path}")).ok();
    }
    node.grant("b", "1");
}

#[test]
#[ignore = "needs root"]
fn users_can_read_what_root_wrote_under_any_umask_and_change_none_of_it() {
    let node = Node::named("k20c-2");
    node.shell("rmdir state; umask 077; gpu-prolog --job a --gpus 1").ok();
    let user = "setpriv --reuid 4001 --regid 4001 --clear-groups";
    node.shell(&format!("{user} gpu-check status && {user} gpu-check history"))
        .ok()
        .says("held a")
        .says("grant");
    node.shell(&format!("{user} gpu-epilog --job a")).denied(69, "belongs to root");
}

#[test]
fn input_past_a_limit_is_refused_in_little_memory() {
    let node = Node::named("k20c-2");
    let capped = |command: &str| node.shell(&format!("ulimit -v 200000 -t 10; {command}"));
    capped("bin/gpu-prolog --state-dir state --simulate /dev/zero --job a --gpus 1")
        .denied(69, "larger than the limit of 16 MiB");
    let mut many = built_in("k20c-2");
    many.cards = vec![many.cards[0].clone(); 249];
    node.write("many.json", &serde_json::to_string(&many).unwrap());
    capped("bin/gpu-prolog --state-dir state --simulate many.json --job a --gpus 1")
        .denied(69, "more than 248 cards");
    capped(&format!("gpu-prolog --job a --gpus 1 --model {}", "m".repeat(129)))
        .denied(65, "is not part of a GPU model's name");
    capped("umask 022; truncate -s 8G state/state.json; gpu-prolog --job a --gpus 1")
        .denied(69, "larger than the limit of 16 MiB");
    capped("truncate -s 8G etc/config.toml; gpu-prolog --job a --gpus 1")
        .denied(69, "larger than the limit of 1 MiB");
}

#[test]
#[ignore = "needs root"]
fn the_wrapper_run_by_hand_leaves_a_jobs_spool_alone() {
    let node = Node::named("k20c-2");
    node.write("active_jobs/7.1/config", "job_id=7\nja_task_id=0\njob_owner=root\n");
    node.shell("cd active_jobs/7.1 && gpu-prolog sge-shepherd").says("is for shepherd_cmd");
    assert_eq!(node.shell("ls active_jobs/7.1").out.trim(), "config");
}
