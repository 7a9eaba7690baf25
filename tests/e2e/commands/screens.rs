//! What `gpu-check` prints. To accept a change in a snapshot, run with `UPDATE_EXPECT=1`.

use expect_test::expect_file;
use gpu_hooks::{driver::built_in, model::reading::GpuProcess, os::system::host_name};

use crate::harness::{Node, Run};

/// A simulated node, so that no pid, user or core of this machine shows.
fn troubled() -> Node {
    let node = Node::new(crate::harness::built_in("nvlink-pairs"));
    node.set(7, |it| {
        (it.memory_used_mib, it.processes) = (
            Some(20_000),
            Some(vec![GpuProcess { pid: 4242, memory_mib: Some(20_000), graphics: false }]),
        )
    });
    node.set(6, |it| it.remap_pending = Some(true));
    let jobs = [
        "4711 --gpus 2 --owner ada --mode exclusive_process",
        "4712.10 --gpus 1 --owner bob --share",
        "4713 --gpus 1 --owner carol --share",
    ];
    jobs.iter().for_each(|job| drop(simulated(&node, &format!("gpu-prolog --job {job}")).ok()));
    // So that a time which `steady` misses shows at once, and not only on a slow machine.
    std::thread::sleep(std::time::Duration::from_secs(1));
    node
}

fn simulated(node: &Node, command: &str) -> Run {
    node.shell(&format!("GPU_HOOKS_JOB=4711 CUDA_VISIBLE_DEVICES=2 bin/{command} --config etc/config.toml --state-dir state --simulate lib/node.json"))
}

/// With the clock and the host's name taken out.
fn steady(node: &Node, arguments: &str) -> String {
    node.write("screen", &simulated(node, &format!("gpu-check {arguments}")).out);
    let edits = r#"s/20[0-9-]{8}[T ][0-9:.]{8,}Z?/TIME/; s/  [0-9]s(  |$)/  0s\1/; s/ for [0-9]s/ for 0s/; s/(seconds":|_seconds\{.*\}) [0-9]+/\1 0/"#;
    node.shell(&format!(
        "sed -E '{edits}; s/(^| on |\"){}([:\"])/\\1node1\\2/' screen",
        host_name()
    ))
    .ok()
    .out
}

#[test]
fn the_screens_and_the_json_look_as_they_should() {
    let node = troubled();
    for (arguments, name) in [
        ("status --long", "status.txt"),
        ("status --json", "status.json"),
        ("job", "job.txt"),
        ("job --json", "job.json"),
        ("history", "history.txt"),
        ("history --json -n 1", "history.json"),
        ("health", "nagios.txt"),
        ("health --json", "health.json"),
        ("health --format torque", "torque.txt"),
        ("health --format prometheus", "prometheus.txt"),
    ] {
        expect_file![format!("snapshots/{name}")].assert_eq(&steady(&node, arguments));
    }
}

#[test]
fn tables_fit_eighty_columns_and_print_no_control_character() {
    for file in [
        built_in::nvswitch(64),
        built_in::mig(16, &[("1g.10gb", 9728, 7); 7]),
        crate::harness::built_in("titan-x-2"),
    ] {
        let node = Node::new(file);
        let id = "j".repeat(200);
        Run::of(
            node.binary("gpu-prolog", &format!("--job {id} --gpus 2 --owner"))
                .arg("a\x1b[2J\u{9b}very-long-name\u{202e}"),
        )
        .ok();
        let stranger =
            node.spawn("printf '\\033[31m\\377\\n' >/proc/$$/comm; touch named; sleep 600; true");
        crate::harness::eventually("it has its name", || node.path("named").exists());
        node.occupy(1, stranger.pid());
        Run::of(node.binary("gpu-check", "quarantine 0 --reason").arg("fan\x07\n".repeat(30))).ok();
        let screens = node.shell(&format!("gpu-check status --long; gpu-check history; GPU_HOOKS_JOB={id} CUDA_VISIBLE_DEVICES=$'\\e[2J' gpu-check job")).out;
        for line in screens.lines() {
            assert!(
                line.chars().count() <= 80
                    && !line.contains(char::is_control)
                    && !line.contains('\u{202e}'),
                "{line:?}"
            );
        }
        assert!(screens.contains("a?[2J?v~"));
    }
}

#[test]
fn colour_is_for_terminals_that_want_it() {
    let node = Node::named("k20c-2");
    let on_terminal = |command: &str| node.shell(&format!("script -qec '{command}' /dev/null")).out;
    assert!(on_terminal("gpu-check status").contains("\x1b[32mfree"));
    assert!(!on_terminal("NO_COLOR=1 gpu-check status").contains('\x1b'));
    assert!(on_terminal("gpu-check snapshot").contains("2 cards, driver 390.157"));
    assert!(
        on_terminal("timeout --foreground 3 gpu-check status --watch 1").matches("\x1b[H").count()
            >= 2
    );
}

#[test]
fn a_watched_screen_keeps_its_top_on_a_short_terminal() {
    let node = Node::named("dgx-h100");
    let watch = "stty rows 12 cols 80; timeout --foreground 2 gpu-check status --long --watch 1";
    let frames = node.shell(&format!("script -qec '{watch}' /dev/null")).out;
    let frame = frames.split("\x1b[H").nth(1).unwrap();
    assert!(frame.contains("8 free") && frame.lines().count() == 12, "{frame}");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let node = Node::new(built_in::nvswitch(64));
    for command in ["status --json", "status --watch 1", "snapshot", "health --format prometheus"] {
        assert_eq!(
            node.shell(&format!("set -o pipefail; gpu-check {command} | true")).ok().err,
            ""
        );
    }
}

#[test]
fn one_bad_card_is_a_warning_where_it_can_be_counted_out() {
    let node = Node::named("k20c-2");
    node.check("health").ok().says("GPU OK - 2 of 2 GPUs usable");
    node.check("quarantine 0 --reason fan").ok();
    node.check("health").exits(1).says("GPU WARNING - 1 of 2");
    assert!(node.check("health --format torque").ok().out.starts_with("ERROR"));
    node.check("quarantine 1 --reason fan").ok();
    node.check("health").exits(2).says("GPU CRITICAL - 0 of 2");
    node.configure("enforce = false");
    assert!(node.check("health --format torque").ok().out.starts_with("OK"));
    node.configure("enforce = 0");
    node.check("health --format prometheus").ok().says("gpu_hooks_node_ok 0");
    assert!(node.check("health --format torque").ok().out.starts_with("ERROR"));
}

#[test]
fn reading_changes_nothing() {
    let node = Node::named("k20c-2");
    node.grant("a", "1");
    node.set(1, |it| it.retirement_pending = Some(true));
    let everything = "cat state/* lib/node.json";
    let before = node.shell(everything).out;
    node.shell("gpu-check status; gpu-check job; gpu-check health; gpu-check snapshot; gpu-check history; gpu-check env --job a").ok().says("quarantined");
    assert_eq!(node.shell(everything).out, before);
}

#[test]
fn a_node_that_never_had_a_gpu_is_not_sick_for_lack_of_a_driver() {
    let node = Node::named("k20c-2");
    let without_driver = |arguments| {
        node.shell(&format!("bin/gpu-check {arguments} --config etc/config.toml --state-dir state --nvml-library /none.so"))
    };
    without_driver("health").ok().says("this node has no GPU");
    assert!(without_driver("health --format torque").out.starts_with("OK"));
    node.check("init").ok();
    node.reboot();
    assert!(without_driver("health --format torque").out.starts_with("ERROR"));
}

#[test]
fn the_sensor_counts_every_resource_that_draws_on_the_same_cards() {
    let node = Node::named("m2070-3");
    node.configure("resources.pair.gpus = 2\nresources.whole.gpus = \"all\"");
    let counts = || {
        node.shell("printf '\\nquit\\n' | gpu-check sensor | grep -E ':(gpu|pair|whole):' | cut -d : -f 3 | xargs").out
    };
    assert_eq!(counts(), "3 1 1\n");
    node.check("quarantine 0 --reason fan").ok();
    assert_eq!(counts(), "2 1 1\n");
    node.grant("a", "1");
    assert_eq!(counts(), "1 0 0\n");
}

mod external_tools {
    use super::*;

    #[test]
    #[ignore = "needs promtool"]
    fn promtool_accepts_the_metrics() {
        let node = Node::named("a100-mig");
        Run::of(node.binary("gpu-prolog", "--job a --gpus 1 --owner").arg("a\"b\\c\nd")).ok();
        node.shell("set -o pipefail; gpu-check health --format prometheus | tee /dev/stderr | promtool check metrics").ok().says(r#"job_id="a",user="a\"b\\c?d""#);
    }
}
