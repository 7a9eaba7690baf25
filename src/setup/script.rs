//! The shell script that `setup` prints: this node's values, the glue, and the scheduler's steps.

use std::fmt::Write;

use anyhow::{Result, ensure};

use super::{Part, Site, Wiring, check::check_site_scripts, site_scripts::Hooks};
use crate::model::{
    survey::{Level, Note},
    text::{joined, quoted},
};

const COMMON: &str = include_str!("../../scripts/setup/common.sh");
const SITE_FILES: &str = include_str!("../../scripts/setup/site_files.sh");
const MAIN: &str = include_str!("../../scripts/setup/main.sh");

/// A file under scripts/, by the name that it is installed as.
macro_rules! glue {
    ($directory:literal, $name:literal) => {
        (
            $name,
            include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/", $directory, "/", $name))
                .to_owned(),
        )
    };
}
pub(crate) use glue;

/// The login profiles, for a scheduler under which no hook gives every login shell its GPUs.
pub fn list_profiles() -> [(&'static str, String); 2] {
    [glue!("profile.d", "gpu-hooks.sh"), glue!("profile.d", "gpu-hooks.csh")]
}

pub struct Script {
    pub variables: Vec<(&'static str, String)>,
    pub glue: Vec<(&'static str, String)>,
    /// Shell functions that hold this site's own data.
    pub functions: String,
    /// Defines `check_PART`, `apply_PART` and `undo_PART`, for `node` and for `cluster`, and
    /// `check_site_files`.
    pub steps: &'static str,
}

/// Paths and names go into shell, Python and the schedulers' own files, which share no quoting.
pub fn plain(word: &str) -> Result<&str> {
    let is_plain = !word.is_empty()
        && word.bytes().all(|b| b.is_ascii_alphanumeric() || b"/._-+@".contains(&b));
    ensure!(
        is_plain,
        "{} can't go into a scheduler's files; keep to letters, digits and /._-+@",
        quoted(word)
    );
    Ok(word)
}

/// In single quotes, for a shell.
pub fn shell_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// What a pipe to a shell gets in place of a script, so that the pipe fails too.
pub const FAILURE: &str = "exit 2\n";

impl Script {
    pub fn render(self, title: &str, wiring: &Wiring, site: &Site) -> Result<String> {
        let options: Vec<&str> =
            site.options.iter().map(|option| plain(option)).collect::<Result<_>>()?;
        let programs = site.programs.to_string_lossy();
        let call = |name: &str| {
            anyhow::Ok(
                [&[&*format!("{}/{name}", plain(&programs)?)], &options[..]].concat().join(" "),
            )
        };
        let (parts, place, member) = match site.part {
            Part::Cluster => ("cluster", "on the head node".to_owned(), String::new()),
            Part::Node => ("node", "on each node".to_owned(), String::new()),
            Part::Both => {
                let offers = (wiring.offers)(&site.supply());
                (
                    "node cluster",
                    format!("on {}", plain(&site.host)?),
                    member_line(&site.host, &offers)?,
                )
            }
        };
        let number = |value: Option<u32>| value.map_or(String::new(), |value| value.to_string());
        let describe =
            |note: &Note| format!("{} Fix: {}", note.text, note.fix.as_deref().unwrap_or(""));
        let mut notes = check_site_scripts(wiring, site, Hooks::Installed);
        notes.retain(|note| note.level == Level::Problem);
        let conflicts = joined(notes.iter().map(describe), "\n");
        let common = [
            ("conflicts", conflicts),
            ("scheduler", wiring.name.to_owned()),
            ("parts", parts.to_owned()),
            ("member", member),
            ("glue", plain(&site.glue.to_string_lossy())?.to_owned()),
            ("gpu_check", call("gpu-check")?),
            ("time_limit", site.time_limit().to_string()),
            ("group", site.rules.group.as_deref().map_or(Ok(""), plain)?.to_owned()),
            ("cores_per_gpu", number(site.rules.cores_per_gpu)),
            ("gpus_per_user", number(site.rules.gpus_per_user)),
        ];

        let mut text = format!(
            "#!/bin/sh\n# Wires gpu-hooks into {title}. Read it, then run it as root {place}.\n\
             # It is safe to run again. With the argument `undo`, it takes the wiring out.\n\
             set -eu\numask 022\n\n"
        );
        let bodies = [COMMON, SITE_FILES, self.steps, MAIN];
        let is_used = |name: &str| {
            let forms = [format!("${name}"), format!("${{{name}")];
            forms.iter().any(|form| bodies.iter().any(|body| body.contains(form)))
        };
        for (name, value) in common.iter().chain(&self.variables).filter(|(name, _)| is_used(name))
        {
            writeln!(text, "{name}={}", shell_word(value))?;
        }
        text += "\nwrite_glue() {\nmkdir -p \"$glue\"\n";
        for (name, mut body) in self.glue {
            for program in ["gpu-prolog", "gpu-epilog", "gpu-check"] {
                body = body.replace(&format!("/usr/bin/{program}"), &call(program)?);
            }
            writeln!(text, "\nput 755 \"$glue/{name}\" <<'END_OF_GLUE'\n{body}END_OF_GLUE")?;
        }
        writeln!(text, "}}\n\n{}", self.functions)?;
        for body in bodies {
            body.lines().skip(1).try_for_each(|line| writeln!(text, "{line}"))?;
            text += "\n";
        }
        Ok(text)
    }
}

/// A node's name, then each of its offers as `NAME=VALUE`. A node's own word is not trusted.
pub fn member_line(name: &str, offers: &[(String, String)]) -> Result<String> {
    let mut line = plain(name)?.to_owned();
    for (resource, value) in offers.iter().filter(|(_, value)| !value.is_empty()) {
        write!(line, " {}={}", plain(resource)?, plain(value)?)?;
    }
    Ok(line)
}
