//! Finding a scheduler's programs by the daemon that started the hook, and never by `PATH`.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};

use crate::os::process::{self, Process};

/// Root's nearest ancestor of this process whose name begins with `name`.
pub fn ancestor(name: &str) -> Result<Process> {
    Process::this()?
        .ancestors()
        .find(|process| process.name.starts_with(name) && process.is_started_by_root())
        .with_context(|| format!("this was not started by {name}"))
}

pub fn program_directory(process: &Process) -> Result<PathBuf> {
    let link = process::path(process.id.pid, "exe");
    let program =
        fs::read_link(&link).with_context(|| format!("cannot read {}", link.display()))?;
    Ok(program.parent().map(PathBuf::from).unwrap_or_default())
}

/// A client of the installation that the ancestor called `daemon` runs from.
pub fn client_program(daemon: &str, client: &str) -> Result<PathBuf> {
    Ok(program_directory(&ancestor(daemon)?)?.with_file_name("bin").join(client))
}
