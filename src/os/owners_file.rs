//! Adding to a file that a job's owner has named. Their word is only ever used with their own rights.

use std::{
    ffi::CString,
    fs::{Metadata, OpenOptions},
    io::Write,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use nix::{
    libc,
    sys::wait::{WaitStatus, waitpid},
    unistd::{User, initgroups, setgid, setuid},
};

use super::{files, fork, log::OrWarn};
use crate::model::text::printable;

const LONGEST_WAIT_SECONDS: u32 = 20;

pub struct OwnersFile<'a> {
    pub path: &'a Path,
    /// If that is a directory.
    pub name_inside: &'a str,
    /// A file that has not changed since then is not the job's.
    pub changed_since: Option<Timestamp>,
    /// The job's standard output, which may be its data. Nothing is added if it is the same file.
    pub output_path: Option<&'a Path>,
}

/// Adds `lines` to the file, if it exists. A child does this, as `owner`. It may hang with the file
/// system, so no hook calls this itself.
pub fn append(owner: &str, file: &OwnersFile, lines: &[String]) -> Result<()> {
    let text: String =
        lines.iter().map(|line| format!("gpu-epilog: {}\n", printable(line))).collect();
    let child = fork::child(|| {
        nix::unistd::alarm::set(LONGEST_WAIT_SECONDS);
        fork::exit_code(
            append_as(owner, file, &text).or_warn("a job's summary is not in its output"),
        )
    })?;
    ensure!(matches!(waitpid(child, None)?, WaitStatus::Exited(..)), "its writer was killed");
    Ok(())
}

fn append_as(owner: &str, file: &OwnersFile, text: &str) -> Result<()> {
    let user = User::from_name(owner)?.context("no such user")?;
    initgroups(&CString::new(owner)?, user.gid)?;
    setgid(user.gid)?;
    setuid(user.uid)?;
    let OwnersFile { path, name_inside, changed_since, output_path } = *file;
    let Ok(output) = output_path.map(Path::metadata).transpose() else {
        // The output has another name than the scheduler shows, so it may be this file.
        return Ok(());
    };
    let path = if path.is_dir() { path.join(name_inside) } else { path.to_owned() };
    let is_jobs = |it: Metadata| {
        it.is_file()
            && !output.as_ref().is_some_and(|output| files::is_same_file(output, &it))
            && changed_since.is_none_or(|since| it.mtime() >= since.as_second())
    };
    // As for a job that sends its output to /dev/null, or has moved it away.
    if !path.metadata().is_ok_and(is_jobs) {
        return Ok(());
    }
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let mut file = OpenOptions::new().read(true).append(true).custom_flags(flags).open(path)?;
    ensure!(file.metadata()?.is_file(), "not a plain file");
    // Over NFS, only a lock keeps a job's hosts from writing over each other. Some file systems have none.
    let _ = file.lock();
    let mut last = *b"\n";
    if let Some(at) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, at)?;
    }
    let gap = if last == *b"\n" { "" } else { "\n" };
    Ok(file.write_all([gap, text].concat().as_bytes())?)
}
