//! From the hook's `execjob_epilogue` to the job's error file.

use std::{path::PathBuf, time::Instant};

use anyhow::Result;

use crate::{
    decide::summary::Summary,
    os::owners_file::{self, OwnersFile},
    scheduler::call::Outlet,
};

pub struct FromHook {
    owner: String,
    /// Only on a batch job's first host.
    error_file: Option<PathBuf>,
}

/// The job's id, and whether the call is `epilogue ID USER [FILE]`.
pub fn read_call(operands: &[String]) -> Option<(&str, Option<FromHook>)> {
    match operands {
        [stage, id, owner, rest @ ..] if stage == "epilogue" => Some((
            id,
            Some(FromHook { owner: owner.clone(), error_file: rest.first().map(PathBuf::from) }),
        )),
        _ => Some((operands.first()?, None)),
    }
}

impl Outlet for FromHook {
    fn tell_owner(&self, summary: &Summary, _: Instant) -> Result<()> {
        let Some(path) = &self.error_file else {
            return Ok(());
        };
        let file = OwnersFile { path, name_inside: "", changed_since: None, output_path: None };
        owners_file::append(&self.owner, &file, &summary.lines())
    }
}
