//! A site's own prologue and epilogue call the programs, and `setup` is not run. The lines come from
//! docs/own-prologue.md and the README.

mod classic_scripts;
mod grid_engine;
mod pbs;
mod slurm;
mod torque;

use std::fs;

use crate::harness::{Run, checkout::in_checkout, cluster::Cluster};

#[derive(Clone, Copy, Debug)]
enum Shell {
    Sh,
    Csh,
}

impl Shell {
    fn get_name(self) -> &'static str {
        match self {
            Self::Sh => "sh",
            Self::Csh => "csh",
        }
    }

    /// Returns the forms of a call of `gpu-prolog` with `arguments` that a site may write.
    fn list_eval_forms(self, arguments: &str) -> Vec<String> {
        let call = format!("/usr/bin/gpu-prolog {arguments}");
        match self {
            Self::Sh => vec![format!("eval \"$({call})\""), format!("eval $({call})")],
            Self::Csh => vec![format!("eval \"`{call}`\""), format!("eval `{call}`")],
        }
    }
}

/// Returns the line after the comment `# LABEL` in the page's block for `shell` under `heading`.
fn get_documented_line(heading: &str, shell: Shell, label: &str) -> String {
    let page = fs::read_to_string(in_checkout("docs/own-prologue.md")).unwrap();
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let (_, block) = section.split_once(&format!("```{}\n", shell.get_name())).unwrap();
    let mut lines = block.lines().take_while(|line| *line != "```");
    lines.find(|line| *line == format!("# {label}")).unwrap();
    lines.next().unwrap().to_owned()
}

/// Replaces the installed programs' paths in `text` with those of the test node.
fn relocate_programs(cluster: &Cluster, text: &str) -> String {
    text.replace("/usr/bin/gpu-", &format!("{}/path/gpu-", cluster.node.dir()))
}

/// Writes a script that runs `line` in another directory and then succeeds, so that it discards the
/// exit code of `line` unless the shell or `line` itself exits.
fn write_site_script(cluster: &Cluster, shell: Shell, path: &str, line: &str) {
    let header = match shell {
        Shell::Sh => "#!/bin/sh\nset -eu",
        Shell::Csh => "#!/bin/tcsh -f",
    };
    let line = relocate_programs(cluster, line);
    cluster.node.write("draft", &format!("{header}\ncd /\n{line}\nexit 0\n"));
    cluster.root(&format!("install -m 755 draft {path}.new && mv {path}.new {path}")).ok();
}

/// Returns the sorted GPU indices that the tasks in `run` used. Each must be fenced to its own.
#[track_caller]
fn list_fenced_gpus(cluster: &Cluster, run: &Run) -> Vec<usize> {
    let mut gpus = cluster.fenced_cards(run).concat();
    gpus.sort();
    gpus
}

fn count_events(cluster: &Cluster, kind: &str) -> usize {
    let events = cluster.root("gpu-check history -n 0 --json").json()["events"].take();
    events.as_array().unwrap().iter().filter(|event| event["event"] == kind).count()
}
