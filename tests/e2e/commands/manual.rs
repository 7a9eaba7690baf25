//! The manual says what the programs do. To regenerate its options, run with `UPDATE_EXPECT=1`.

use std::{fs, process::Command};

use expect_test::expect_file;
use gpu_hooks::cli::{check, epilog, prolog};

use crate::harness::{
    Node, Run,
    checkout::{in_checkout, readme_block},
};

/// One sentence a line, as roff wants it.
fn prose(text: &str) -> String {
    let text = format!("{}.", text.trim_end_matches('.').replace('`', ""));
    let lines = text.split_inclusive(". ").flat_map(|sentence| textwrap::wrap(sentence.trim(), 76));
    lines
        .map(|line| format!("{}{line}\n", if line.starts_with(['.', '\'']) { "\\&" } else { "" }))
        .collect()
}

fn options(command: &clap::Command) -> String {
    let mut text = String::new();
    for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
        let flags = [
            argument.get_short().map(|short| format!("Fl {short}")),
            argument.get_long().map(|long| format!("Fl -{long}")),
        ];
        let name = argument
            .get_value_names()
            .map_or(argument.get_id().to_string(), |names| names[0].to_string());
        let value =
            argument.get_action().takes_values().then(|| format!(" Ar {}", name.to_lowercase()));
        let help = prose(&argument.get_help().unwrap().to_string());
        text += &format!(
            ".It {}\n{help}",
            (flags.into_iter().flatten().collect::<Vec<_>>().join(" , ")
                + &value.unwrap_or_default())
                .trim()
        );
        for choice in
            argument.get_possible_values().iter().filter(|_| argument.get_action().takes_values())
        {
            let help = choice.get_help().map_or(String::new(), |help| prose(&help.to_string()));
            text += &format!(
                ".Pp\n.Cm {}{}\n{help}",
                choice.get_name(),
                if help.is_empty() { "" } else { " :" }
            );
        }
        text.extend(
            argument
                .get_default_values()
                .iter()
                .map(|value| format!(".Pp\nThe default is {}.\n", value.display())),
        );
    }
    if text.is_empty() { text } else { format!(".Bl -tag -width Ds\n{text}.El\n") }
}

#[test]
fn the_pages_have_the_options_that_help_has() {
    for (page, command) in [
        ("gpu-prolog.8", prolog::command()),
        ("gpu-epilog.8", epilog::command()),
        ("gpu-check.1", check::command()),
    ] {
        let path = in_checkout("man").join(page);
        let text = fs::read_to_string(&path).unwrap();
        let (begin, end) =
            (".\\\" Generated from --help: begin\n", ".\\\" Generated from --help: end\n");
        let (before, after) = (text.split_once(begin).unwrap().0, text.split_once(end).unwrap().1);
        let entry = |it: &clap::Command| {
            format!(
                ".It Cm {}\n{}{}",
                it.get_name(),
                prose(&it.get_about().unwrap().to_string()),
                options(it)
            )
        };
        let commands: String =
            command.get_subcommands().filter(|it| !it.is_hide_set()).map(entry).collect();
        let heading = command.get_subcommand_help_heading().unwrap_or("Commands");
        expect_file![path].assert_eq(&format!("{before}{begin}.Ss Options\n{}.Ss {heading}\n.Bl -tag -width Ds\n{commands}.El\n{end}{after}", options(&command)));
    }
}

#[test]
fn the_configuration_page_has_every_key() {
    let page = fs::read_to_string(in_checkout("man/gpu-hooks.toml.5")).unwrap();
    for (table, prefix) in
        [("", ""), ("[sge]", "sge."), ("[torque]", "torque."), ("[resources.x]", "")]
    {
        // The parser lists the keys that it knows.
        let error =
            gpu_hooks::model::config::Config::parse(&format!("{table}\nunknown = 1")).unwrap_err();
        for key in error.split('`').skip(3).step_by(2) {
            assert!(page.contains(&format!(" {prefix}{key}")), "{prefix}{key}");
        }
        assert!(error.contains("expected"), "{error}");
    }
}

#[test]
fn the_readme_shows_what_its_commands_print() {
    let node = Node::named("k20c-2");
    // The binaries are built already, and other tests are running them.
    node.script("path/cargo", "");
    let demo = node
        .shell(&format!(
            "ln -s bin debug; CARGO_TARGET_DIR=$PWD {}",
            in_checkout("scripts/demo").display()
        ))
        .ok();
    let steady = |text: &str| {
        text.replace(&format!("{}:", gpu_hooks::os::system::host_name()), "node1:")
            .replace(" 1s", " 0s")
    };
    assert!(steady(&demo.out).contains(&readme_block("$ gpu-prolog")), "{}", demo.out);
    node.shell(&format!("set -e; {}", readme_block("--job test1")))
        .ok()
        .says("Job test1 (by hand)")
        .says("job test1: 2 x ");
}

#[test]
fn every_link_between_pages_leads_somewhere() {
    let pages = fs::read_dir(in_checkout("docs")).unwrap().map(|entry| entry.unwrap().path());
    let readme = fs::read_to_string(in_checkout("README.md")).unwrap();
    for page in pages.chain([in_checkout("README.md")]) {
        assert!(
            page.ends_with("README.md")
                || readme.contains(page.file_name().unwrap().to_str().unwrap()),
            "{page:?} is not in the README"
        );
        for link in fs::read_to_string(&page).unwrap().split("](").skip(1) {
            assert!(
                page.with_file_name(link.split([')', '#']).next().unwrap()).exists(),
                "{page:?}: {link:.30}"
            );
        }
    }
}

mod external_tools {
    use super::*;

    #[test]
    #[ignore = "needs mandoc"]
    fn mandoc_finds_nothing_wrong() {
        let pages = fs::read_dir(in_checkout("man")).unwrap().map(|entry| entry.unwrap().path());
        let report = Run::of(Command::new("mandoc").args(["-T", "lint"]).args(pages)).out;
        // They refer to each other, and are not installed yet.
        assert_eq!(
            report
                .lines()
                .filter(|line| !line.contains("referenced manual not found"))
                .collect::<Vec<_>>(),
            [""; 0]
        );
    }
}
