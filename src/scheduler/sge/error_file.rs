//! A batch job's standard error file, for the watcher, which has not inherited it as an epilog
//! does.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::spool::Spool;
use crate::os::owners_file::{self, OwnersFile};

pub struct ErrorFile {
    /// The file, or the directory that holds it under `default_name`.
    path: PathBuf,
    default_name: String,
    output_path: PathBuf,
}

/// All of this is the submitter's word, so it is only ever used with their own rights.
pub fn locate(spool: &Spool) -> Option<ErrorFile> {
    let value = |name| spool.values(name).next();
    if value("merge_stderr")? == "1" {
        return None;
    }
    let directory = Path::new(value("cwd")?);
    Some(ErrorFile {
        path: directory.join(value("stderr_path")?),
        default_name: format!("{}.e{}", value("job_name")?, spool.id()),
        output_path: directory.join(value("stdout_path")?),
    })
}

pub fn append(file: &ErrorFile, owner: &str, lines: &[String]) -> Result<()> {
    let file = OwnersFile {
        path: &file.path,
        name_inside: &file.default_name,
        changed_since: None,
        output_path: Some(&file.output_path),
    };
    owners_file::append(owner, &file, lines)
}
