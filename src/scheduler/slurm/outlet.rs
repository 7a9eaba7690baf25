//! From the Epilog to a batch job's error file.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{call::Slurm, controller};
use crate::{
    decide::summary::Summary,
    os::owners_file::{self, OwnersFile},
    scheduler::{allotter::Launch, call::Outlet},
};

/// What `%a` is in a job that is no array.
const NO_TASK: &str = "4294967294";
/// Between this node and a file server.
const CLOCK_SKEW_SECONDS: u64 = 60;

impl Outlet for Slurm {
    fn find_daemon(&self) {
        // The answer is kept, and a failure is reported where it is needed.
        let _ = self.slurmd();
    }

    fn tell_owner(&self, summary: &Summary, deadline: Instant) -> Result<()> {
        // Only the job's first node writes, so that a job costs the controller one request.
        let slurmd = self.slurmd()?;
        if slurmd
            .expand(self.node_list().unwrap_or(""), deadline)?
            .first()
            .is_none_or(|first| first != self.variable("SLURMD_NODENAME"))
        {
            return Ok(());
        }
        // The id of an array's last task, or of a job's first part, also lists the others.
        let listing = controller::show_job(slurmd, &self.key().id, deadline)?;
        let first_word = format!("JobId={} ", self.key().id);
        let details = listing.split("\n\n").find(|job| job.starts_with(&first_word)).unwrap_or("");
        let value =
            |key: &str| details.lines().rev().find_map(|line| line.trim_start().strip_prefix(key));
        // The output file may be the job's data. Slurm 26.05 leaves StdErr empty where it is that file.
        let pattern = value("StdErr=").filter(|pattern| !pattern.is_empty());
        let (Some(host), Some(pattern)) = (value("BatchHost="), pattern) else {
            return Ok(());
        };
        // The client of any other job has gone by now.
        if details.contains(" BatchFlag=0 ") {
            return Ok(());
        }
        let job = Names::in_details(&self.key().id, details, host);
        let resolve =
            |pattern| Path::new(value("WorkDir=").unwrap_or("/")).join(job.expand(pattern));
        let (path, output_path) = (resolve(pattern), resolve(value("StdOut=").unwrap_or("")));
        // The job may have been renamed since its file was named after it.
        let name = details.split_once(" JobName=").and_then(|(_, rest)| rest.lines().next());
        let start = summary.statement.until
            - Duration::from_secs(summary.statement.seconds + CLOCK_SKEW_SECONDS);
        let changed_since = name.is_some_and(|name| pattern.contains(name)).then_some(start);
        let file = OwnersFile {
            path: &path,
            name_inside: "",
            changed_since,
            output_path: Some(&output_path),
        };
        owners_file::append(self.owner(), &file, &summary.renamed(&job.in_full()).lines())
    }
}

/// What the patterns in a file's name stand for.
struct Names<'a> {
    id: &'a str,
    host: &'a str,
    /// The array's id and the task's.
    array: Option<(&'a str, &'a str)>,
}

impl<'a> Names<'a> {
    fn in_details(id: &'a str, details: &'a str, host: &'a str) -> Self {
        // These come before the first text of the user's.
        let words = details.split(" JobName=").next().unwrap_or("").split_whitespace();
        let value = |key| words.clone().find_map(|word| word.strip_prefix(key));
        Self { id, host, array: value("ArrayJobId=").zip(value("ArrayTaskId=")) }
    }

    fn in_full(&self) -> String {
        self.array.map_or(self.id.to_owned(), |(array, task)| format!("{array}_{task}"))
    }

    /// scontrol leaves those that only the node fills in, and before 24.05 those with a width.
    fn expand(&self, pattern: &str) -> String {
        let (array, task) = self.array.unwrap_or((self.id, NO_TASK));
        let (mut text, mut rest) = (String::new(), pattern);
        while let Some((before, after)) = rest.split_once('%') {
            let unpadded = after.trim_start_matches(|c: char| c.is_ascii_digit());
            let digits = &after[..after.len() - unpadded.len()];
            let padded =
                |number: &str| format!("{number:0>0$}", digits.parse().unwrap_or(0).min(10));
            let letter;
            (letter, rest) = unpadded.split_at_checked(1).unwrap_or(("", unpadded));
            text += before;
            text += &match letter {
                "%" => "%".to_owned(),
                "N" => self.host.to_owned(),
                "s" => "batch".to_owned(),
                "j" | "J" => padded(self.id),
                "A" => padded(array),
                "a" => padded(task),
                "n" | "t" => padded("0"),
                _ => format!("%{digits}{letter}"),
            };
        }
        text + rest
    }
}
