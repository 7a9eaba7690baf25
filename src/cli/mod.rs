//! The three command lines.

pub mod check;
pub mod epilog;
mod hook;
pub mod prolog;
mod prolog_output;

use std::{
    ffi::OsString,
    io::{self, Write},
    path::PathBuf,
};

use anyhow::Result;
use clap::{ArgMatches, Command, FromArgMatches};

use crate::{
    lifecycle::settings::{Options, Settings},
    os::{files::Trust, guard, log::say},
};

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Common options")]
pub struct Common {
    /// The configuration file [default: /etc/gpu-hooks/config.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where state is kept [default: /run/gpu-hooks, and /var/lib/gpu-hooks for what outlives a boot]
    #[arg(long, global = true, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// NVIDIA's management library [default: libnvidia-ml.so.1]
    #[arg(long, global = true, value_name = "PATH")]
    nvml_library: Option<PathBuf>,
    /// Use a simulated node: dgx-h100, dgx-1, pcie-8, nvlink-pairs, titan-x-2, k20c-2, m2070-3,
    /// a100-mig, or a file from `gpu-check snapshot`
    #[arg(long, global = true, value_name = "NODE", conflicts_with = "nvml_library")]
    simulate: Option<String>,
}

impl Common {
    fn options(&self) -> Options {
        let Self { config, state_dir, nvml_library, simulate } = self.clone();
        Options { config, state_dir, nvml_library, simulate }
    }

    fn load(&self, program: &str, trust: Trust) -> Result<Settings> {
        Ok(self.begin(program, Settings::load(&self.options(), trust)?))
    }

    /// For the commands that a scheduler runs.
    fn load_or_last_good(&self, program: &str, trust: Trust) -> Result<Settings> {
        Ok(self.begin(program, Settings::load_or_last_good(&self.options(), trust)?))
    }

    fn begin(&self, program: &str, settings: Settings) -> Settings {
        guard::set_deadline(settings.config.timeout());
        if let Some(node) = &self.simulate {
            say(program, &format!("simulated node {node}; no real GPU is touched."));
        }
        settings
    }
}

/// Why a command line gave nothing to run. The help or the mistake has been printed.
enum NotRun {
    HelpShown,
    Mistake,
}

/// `T` is what `command` was derived from. The matches hold the subcommands that were added to it.
fn parse<T: FromArgMatches>(
    command: Command,
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<(T, ArgMatches), NotRun> {
    let parsed = command
        .try_get_matches_from(arguments)
        .and_then(|matches| Ok((T::from_arg_matches(&matches)?, matches)));
    parsed.map_err(|error| {
        // With no terminal to print to, the exit code still tells.
        let _ = error.print();
        if error.use_stderr() { NotRun::Mistake } else { NotRun::HelpShown }
    })
}

/// A reader that has gone, as `head` does, is no error.
fn print(text: &str) -> io::Result<()> {
    let mut output = io::stdout().lock();
    match output.write_all(text.as_bytes()).and_then(|()| output.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
