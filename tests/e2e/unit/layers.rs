//! The source keeps to the shape that src/lib.rs and docs/architecture.md describe.

use std::{fs, path::Path};

use crate::harness::checkout::in_checkout;

/// The path and the text of each Rust file below `folder`.
fn sources(folder: &Path) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            found.extend(sources(&path));
        } else {
            found.push((path.display().to_string(), fs::read_to_string(path).unwrap()));
        }
    }
    found
}

fn layer(name: &str) -> Vec<(String, String)> {
    sources(&in_checkout("src").join(name))
}

/// The modules at the top of each `use crate::...;`, as rustfmt lays those out.
fn imported_layers(text: &str) -> Vec<&str> {
    let mut layers = Vec::new();
    for import in text.split("crate::").skip(1) {
        match import.strip_prefix("{\n") {
            Some(list) => {
                let lines = list.lines().take_while(|line| *line != "};");
                layers.extend(lines.filter_map(|line| line.strip_prefix("    ")));
            }
            None => layers.extend(import.lines().next().unwrap().split([' ', '{'])),
        }
    }
    layers.iter().map(|path| path.split([':', ',', ';']).next().unwrap()).collect()
}

#[test]
fn each_layer_imports_only_from_those_below_it() {
    let map = fs::read_to_string(in_checkout("src/lib.rs")).unwrap();
    let layers: Vec<&str> =
        map.split("| [`").skip(1).map(|row| row.split_once('`').unwrap().0).collect();
    assert_eq!(layers.len(), map.matches("pub mod ").count());
    assert!(
        imported_layers(&layer("cli").into_iter().map(|(_, text)| text).collect::<String>())
            .contains(&"lifecycle")
    );
    for (at, name) in layers.iter().enumerate() {
        for (path, text) in layer(name) {
            for imported in imported_layers(&text) {
                assert!(!layers[..at].contains(&imported), "{path} imports {imported}");
            }
        }
    }
}

#[test]
fn no_scheduler_is_named_in_os_decide_or_lifecycle() {
    for (path, text) in ["os", "decide", "lifecycle"].into_iter().flat_map(layer) {
        let text = text.to_lowercase().replace("grid engine", "sge");
        for word in text.split(|c: char| !c.is_ascii_alphabetic()) {
            assert!(
                !["sge", "shepherd", "torque", "pbs", "slurm"].contains(&word),
                "{path}: {word}"
            );
        }
    }
}

#[test]
fn only_lifecycle_opens_the_store_or_the_driver() {
    for (path, text) in ["scheduler", "setup", "report"].into_iter().flat_map(layer) {
        let imported = imported_layers(&text);
        assert!(!imported.contains(&"store") && !imported.contains(&"driver"), "{path}");
    }
    for (path, text) in layer("cli") {
        assert!(!text.contains(".update(") && !text.contains(".update_state("), "{path}");
    }
}

#[test]
fn only_the_drivers_child_starts_threads_so_the_rest_can_fork() {
    let starts_threads = |text: &str| {
        ["thread::spawn", "thread::scope", "thread::Builder"].iter().any(|it| text.contains(it))
    };
    let files: Vec<String> = layer("")
        .into_iter()
        .filter(|(_, text)| starts_threads(text))
        .map(|(path, _)| path)
        .collect();
    assert!(files.len() == 1 && files[0].ends_with("driver/child.rs"), "{files:?}");
}
