//! The configuration file.

use gpu_hooks::model::reading::Mode;

use crate::harness::Node;

#[test]
fn a_mistake_is_named_with_its_line() {
    let node = Node::named("k20c-2");
    for (line, cause) in [
        ("fense = true", "unknown field `fense`"),
        ("fence = \"yes\"", "expected a boolean"),
        ("default_mode = \"fast\"", "expected \"keep\""),
        ("timeout_seconds = 0", "from 1 to 3600"),
        ("also_export = [\"A;B\"]", "not a variable's name"),
        ("exclude = [\"GPU-1234\"]", "neither a whole UUID nor a PCI address"),
        ("sge.qstat = \"qstat\"", "not an absolute path"),
        ("resources.big.gpus = 1.5", "expected a whole number"),
        ("resources.big.mdoel = \"A100\"", "unknown field `mdoel`"),
        ("fence = ", "line 3"),
    ] {
        node.configure(&format!("# ours\n\n{line}\n"));
        node.prolog("--job a --gpus 1").denied(69, "config.toml, line 3").says(cause);
        node.check("setup --check").denied(2, cause);
    }
    node.shell("bin/gpu-prolog --config missing.toml --job a --gpus 1")
        .denied(69, "missing.toml does not exist");
}

#[test]
fn a_file_as_people_type_it_works_like_a_clean_one() {
    let node = Node::named("k20c-2");
    let uuid = node.uuid(0).to_uppercase().replace("GPU", "gpu");
    node.configure(&format!("\u{feff}default_mode = ' Exclusive-Process '\r\n  visible_ids=\"UUID\"  # ours\r\nexclude = [\" {uuid}\",]\r\n"));
    node.check("setup --check").ok();
    assert_eq!(node.prolog("--job a --gpus 1").devices(), node.uuid(1));
    assert_eq!(node.reading(1).mode, Some(Mode::ExclusiveProcess));
}

#[test]
fn an_excluded_card_is_never_granted_or_opened() {
    let node = Node::named("m2070-3");
    node.configure("exclude = [\"03:00.0\"]");
    assert_eq!(node.grant("a", "all"), [1, 2]);
    assert_eq!(node.states(), "excluded held held");
    node.prolog("--job b --gpus 3").denied(65, "this node has 2 x M2070 (1 excluded)");
}

#[test]
fn more_names_get_the_same_list() {
    let node = Node::named("k20c-2");
    node.configure("also_export = [\"SGE_GPU\"]");
    assert_eq!(node.prolog("--job a --gpus 2").variable("SGE_GPU"), "0,1");
    assert_eq!(node.check("env --job a").variable("SGE_GPU"), "0,1");
}

#[test]
fn a_site_that_only_watches_changes_nothing_and_turns_nobody_away() {
    let node = Node::named("k20c-2");
    node.configure("enforce = false\ndefault_mode = \"exclusive_process\"");
    assert_eq!(node.prolog("--job a --gpus 2").ok().out, "");
    assert_eq!(node.prolog("--job b --gpus 3").ok().out, "");
    assert_eq!((node.states().as_str(), node.reading(0).mode), ("free free", Some(Mode::Shared)));
    node.check("history")
        .says("would grant GPU 0, GPU 1")
        .says("would turn it away: job b wants 3 GPUs");
}

#[test]
fn the_example_configuration_holds_the_defaults() {
    use gpu_hooks::model::config::Config;
    let example = Config::parse(include_str!("../../../examples/config.toml")).unwrap();
    assert_eq!(format!("{example:?}"), format!("{:?}", Config::default()));
}

#[test]
fn a_pipe_fails_where_setup_does() {
    let node = Node::h100(1);
    node.configure("fense = true");
    node.shell("gpu-check setup sge | sh").exits(2).says("fense");
    node.shell("gpu-check setup sge --clutser | sh").exits(2);
}
