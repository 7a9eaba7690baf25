//! What `setup` changes in slurm.conf to have Slurm run our scripts, and the site's own after all.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::{
    conf::{Conf, Edits, Version},
    slurmd::FETCHED_CONFIGURATION,
};
use crate::{
    model::text::joined,
    setup::{Site, script::shell_word, setting},
};

/// Each setting, and our script for it.
pub const SCRIPTS: [(&str, &str); 4] = [
    ("Prolog", "prolog"),
    ("Epilog", "epilog"),
    ("TaskProlog", "task-prolog"),
    ("HealthCheckProgram", "health"),
];
pub const TIME_LIMITS: [&str; 3] = ["PrologEpilogTimeout", "PrologTimeout", "EpilogTimeout"];
/// From Slurm 26.05 it must be over the check's own limit of 60 seconds.
const HEALTH_CHECK_SECONDS: u32 = 90;

pub struct Files {
    pub path: PathBuf,
    pub conf: Conf,
}

/// How one of the site's scripts goes on running.
pub enum Kept {
    /// Ours runs it, if there is one.
    Linked(String),
    /// Ours runs all that match this pattern.
    Matched(String),
    /// Slurm runs it, and then ours.
    Beside,
    /// Slurm runs it, and not ours.
    Instead,
}

impl Files {
    pub fn read(site: &Site) -> Result<Self> {
        let named = site.clients.environment.get("SLURM_CONF").map(String::as_str);
        let places = named.into_iter().chain(["/etc/slurm/slurm.conf", FETCHED_CONFIGURATION]);
        let Some(path) =
            places.take(if named.is_some() { 1 } else { 2 }).find(|it| Path::new(it).exists())
        else {
            bail!(
                "there is no slurm.conf here to show the site's own scripts; set SLURM_CONF, or print \
                 the script on the head node and run it here"
            );
        };
        let path = std::path::absolute(path)?;
        Ok(Self { conf: Conf::read(&path, Version::Sites, "")?, path })
    }

    /// slurmd's copy, which the controller will send again.
    pub fn is_fetched(&self) -> bool {
        self.path.canonicalize().is_ok_and(|path| path.iter().any(|part| part == "conf-cache"))
    }

    pub fn kept(&self, site: &Site, key: &str) -> Result<Kept> {
        // The interval that `setup` sets would switch on a check that the site has switched off.
        if key == "HealthCheckProgram"
            && self.conf.last("HealthCheckInterval").is_none_or(|seconds| seconds.parse() == Ok(0))
        {
            return Ok(Kept::Linked(String::new()));
        }
        let values = self.conf.all(key);
        let last = values.last().copied().unwrap_or("");
        let (is_pattern, is_relative) = (last.contains(['*', '?', '[']), !last.starts_with('/'));
        if values.is_empty() || (values.len() == 1 && !is_pattern && !is_relative) {
            return Ok(Kept::Linked(last.to_owned()));
        }
        let version = site.clients.output("scontrol", &["--version"])?;
        let has_several = version.split_whitespace().last() >= Some("24.05");
        Ok(match key {
            "Prolog" | "Epilog" if has_several => Kept::Beside,
            "TaskProlog" if is_relative => Kept::Instead,
            _ if is_relative => {
                bail!("give {key} a full path in {}, so that it can be kept", self.path.display())
            }
            _ if is_pattern => Kept::Matched(last.to_owned()),
            _ => Kept::Linked(last.to_owned()),
        })
    }

    /// The body of a shell function for the node's part.
    pub fn chains(&self, site: &Site) -> Result<String> {
        let mut lines = Vec::new();
        for (key, name) in SCRIPTS {
            let run = |commands: String| {
                format!("chain_script \"$glue/{name}\" {}", shell_word(&commands))
            };
            lines.push(match self.kept(site, key)? {
                Kept::Linked(path) if path.contains(char::is_whitespace) => {
                    run(format!("exec {} \"$@\"", shell_word(&path)))
                }
                Kept::Linked(path) => format!("chain \"$glue/{name}\" {}", shell_word(&path)),
                // As Slurm does: the last name first, until one fails.
                Kept::Matched(pattern) => run(format!(
                    "LC_ALL=C IFS= pattern={}\nfor script in $pattern; do [ ! -e \"$script\" ] || set -- \"$script\" \"$@\"; done\n\
                     for script; do \"$script\" || exit; done",
                    shell_word(&pattern)
                )),
                Kept::Beside | Kept::Instead => format!("chain \"$glue/{name}\" ''"),
            });
        }
        Ok(joined(lines, "\n"))
    }

    /// Fails if the controller runs a script that we have not found in the files.
    pub fn compare_with_controller(&self, site: &Site) -> Result<()> {
        let Ok(running) = site.clients.output("scontrol", &["show", "config"]) else {
            return Ok(());
        };
        for (key, _) in SCRIPTS {
            for path in values_in(&running, key) {
                let is_found =
                    |value: &&str| path == *value || path.ends_with(&format!("/{value}"));
                ensure!(
                    Path::new(path).starts_with(&site.glue)
                        || self.conf.all(key).iter().any(is_found),
                    "Slurm's {key} is {path}, which {} does not say outside our markers; check those, or run: scontrol reconfigure",
                    self.path.display()
                );
            }
        }
        Ok(())
    }

    pub fn wire(&self, site: &Site, edits: &mut Edits, advice: &mut Vec<String>) -> Result<()> {
        let (mut ours, mut replaced): (Vec<(&str, String)>, Vec<&str>) = Default::default();
        let has_pyxis = has_pyxis(site);
        for (key, name) in SCRIPTS {
            let path = site.glue.join(name).display().to_string();
            match self.kept(site, key)? {
                _ if key == "TaskProlog" && has_pyxis => advice
                    .push("pyxis would look for a TaskProlog inside each container, so gpu-hooks sets none.".to_owned()),
                Kept::Instead => advice.push(format!("Slurm sends the site's {key} to the nodes, so gpu-hooks sets none.")),
                Kept::Beside => ours.push((key, path)),
                Kept::Linked(_) | Kept::Matched(_) => {
                    replaced.push(key);
                    ours.push((key, path));
                }
            }
        }
        let mut set = |key, value: String| {
            replaced.push(key);
            ours.push((key, value));
        };
        let number = |key| self.conf.last(key).and_then(|value| value.parse::<u32>().ok());
        if number("HealthCheckInterval").unwrap_or(0) == 0 {
            set("HealthCheckInterval", HEALTH_CHECK_SECONDS.to_string());
        }
        // The site's own scripts may need all of its limit. With no limit set there is none.
        for (key, limit) in TIME_LIMITS.into_iter().filter_map(|key| Some((key, number(key)?))) {
            set(key, (limit + site.time_limit()).min(65533).to_string());
        }
        match self.conf.last("GresTypes") {
            Some(types) if types.split(',').any(|name| name == "gpu") => {}
            types => set("GresTypes", joined(types.into_iter().chain(["gpu"]), ",")),
        }

        for line in &self.conf.lines {
            if replaced.iter().any(|key| line.starts_with(key)) {
                edits.replace(line, Vec::new());
            }
        }
        let mut lines = vec!["# setup writes these from the lines marked #gpu-hooks#. Edit those, and run both parts again.".to_owned()];
        lines.extend(ours.iter().map(|(key, value)| format!("{key}={value}")));
        edits.append(&self.path, lines);
        Ok(())
    }
}

pub fn has_pyxis(site: &Site) -> bool {
    site.clients.output("srun", &["--help"]).is_ok_and(|help| help.contains("--container-image"))
}

/// In the output of `scontrol show config`. From Slurm 24.05 there can be several.
pub fn values_in<'a>(running: &'a str, key: &str) -> Vec<&'a str> {
    let numbered = (0..).map_while(|at| setting(running, &format!("{key}[{at}]")));
    setting(running, key).into_iter().chain(numbered).filter(|value| *value != "(null)").collect()
}
