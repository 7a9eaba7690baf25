//! A job's spool directory: `<host>/active_jobs/<job>.<task>`, and one below it for each parallel
//! task.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::{
    libc,
    unistd::{Uid, geteuid, seteuid},
};

use super::request::HostShare;
use crate::{
    model::{index_set::IndexSet, outcome::Denial, text::printable},
    os::{
        affinity,
        files::{self, Trust},
        log::OrWarn,
        process,
        system::same_host,
    },
    scheduler::distinct,
};

const MAX_FILE_BYTES: u64 = 64 << 20;
const NO_GPU_NOTE: &str = "gpu-hooks-no-gpu";

pub struct Spool {
    pub directory: PathBuf,
    job_directory: PathBuf,
    pub job: u64,
    task: u64,
    pub trust: Trust,
    config: String,
}

/// A shepherd works in its job's spool directory.
pub fn directory_of(shepherd: i32) -> Result<PathBuf> {
    let link = process::path(shepherd, "cwd");
    fs::read_link(&link).with_context(|| format!("cannot read {}", link.display()))
}

/// execd made the directory, so its owner is the cell's admin user.
pub fn trust_of(shepherd: i32) -> Result<Trust> {
    Ok(Trust { admin: Some(fs::metadata(directory_of(shepherd)?)?.uid()) })
}

/// The numbers in `active_jobs/4711.3`.
fn job_and_task(directory: &Path) -> Option<(u64, u64)> {
    if !directory.parent()?.ends_with("active_jobs") {
        return None;
    }
    let (job, task) = directory.file_name()?.to_str()?.split_once('.')?;
    Some((job.parse().ok()?, task.parse().ok()?))
}

fn cores_in_mask(mask: &str) -> Option<IndexSet> {
    let mut cores = Vec::new();
    for (first, word) in (0..1 << 16).step_by(32).zip(mask.rsplit(',')) {
        let bits = u32::from_str_radix(&format!("0{}", word.trim_start_matches("0x")), 16).ok()?;
        cores.extend((0..32).filter(|bit| bits >> bit & 1 == 1).map(|bit| first + bit));
    }
    (!cores.is_empty()).then(|| cores.into_iter().collect())
}

impl Spool {
    pub fn of(shepherd: i32) -> Result<Self> {
        let directory = directory_of(shepherd)?;
        let (job_directory, (job, task)) = directory
            .ancestors()
            .take(2)
            .find_map(|candidate| Some((candidate.to_owned(), job_and_task(candidate)?)))
            .with_context(|| format!("{} is not a job's spool directory", directory.display()))?;
        let trust = trust_of(shepherd)?;
        let config = files::read_text(&directory.join("config"), MAX_FILE_BYTES, Some(trust))?;
        Ok(Self { directory, job_directory, job, task, trust, config })
    }

    /// `4711`, or `4711.3` for a task of an array.
    pub fn id(&self) -> String {
        // Both a plain job and an array's first task are `4711.1`; a lie here only changes a label.
        if self.task == 1 && self.values("ja_task_id").any(|task| task == "0") {
            self.job.to_string()
        } else {
            format!("{}.{}", self.job, self.task)
        }
    }

    /// Whether this is the directory of a parallel job's task.
    pub fn is_task(&self) -> bool {
        self.directory != self.job_directory
    }

    pub fn job_directory(&self) -> &Path {
        &self.job_directory
    }

    /// execd copies a job's paths and arguments into `config` with their line breaks, so a
    /// submitter can add any line but the first.
    pub fn values<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.config.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix('='))
    }

    /// Returns the value of `name`, unless a submitter has added another line for it.
    pub fn get_unique_value<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        let mut values = self.values(name);
        values.next().filter(|_| values.next().is_none())
    }

    pub fn group(&self) -> Option<u32> {
        self.config
            .lines()
            .next()?
            .strip_prefix("add_grp_id=")?
            .parse()
            .ok()
            .filter(|group| *group != 0)
    }

    pub fn host_share(&self) -> Result<HostShare> {
        let name =
            self.job_directory().ancestors().nth(2).and_then(Path::file_name).unwrap_or_default();
        let host = name.to_string_lossy().into_owned();
        // Only a job's first host has this file: "host slots queue binding", one line a queue.
        let hostfile = files::read(
            &self.job_directory().join("pe_hostfile"),
            MAX_FILE_BYTES,
            Some(self.trust),
        )?;
        let hostfile = String::from_utf8_lossy(hostfile.as_deref().unwrap_or_default());
        let lines: Vec<(&str, u32)> = (hostfile.lines().map(str::split_whitespace))
            .filter_map(|mut words| Some((words.next()?, words.next()?.parse().ok()?)))
            .collect();
        let slots_here: u32 =
            lines.iter().filter(|(name, _)| same_host(name, &host)).map(|(_, slots)| slots).sum();
        let slots = if slots_here > 0 { Some(slots_here) } else { self.slots_in_config() };
        let hosts = distinct(lines.iter().map(|(name, _)| *name));
        Ok(HostShare {
            is_first_host: !self.is_task() || !lines.is_empty(),
            host,
            task: self.task,
            slots,
            hosts,
        })
    }

    /// `None` if a submitter has added a line with another count.
    fn slots_in_config(&self) -> Option<u32> {
        let mut counts = self.values("host_slots");
        let first = counts.next()?;
        if counts.all(|count| count == first) { first.parse().ok() } else { None }
    }

    /// The cores that execd has picked, from a topology such as `ScCSCC` with them in lower case.
    pub fn bound_cores(&self) -> Option<IndexSet> {
        // Open Cluster Scheduler gives a mask, such as `0x00000001,0x0000000f`.
        if let Some(mask) = self.values("binding_cpuset").next() {
            return cores_in_mask(mask);
        }
        let (_, topology) = self.values("binding").next()?.rsplit_once(':')?;
        let sockets = affinity::sockets();
        let mut cores = Vec::new();
        for (socket, letters) in sockets.iter().zip(topology.split(['S', 's']).skip(1)) {
            let picked = letters
                .chars()
                .filter(|letter| matches!(letter, 'C' | 'c'))
                .map(|letter| letter == 'c');
            cores.extend(
                socket
                    .iter()
                    .zip(picked)
                    .filter(|(_, picked)| *picked)
                    .flat_map(|(threads, _)| threads.iter()),
            );
        }
        (!cores.is_empty()).then(|| cores.into_iter().collect())
    }

    pub fn is_parallel(&self) -> bool {
        self.is_task() || self.values("pe").any(|name| !name.eq_ignore_ascii_case("none"))
    }

    /// For the job's later tasks here. execd removes it with the job's directory.
    pub fn note_no_gpu(&self) -> Result<()> {
        self.append_to(&self.job_directory.join(NO_GPU_NOTE), "")
    }

    pub fn has_no_gpu_note(&self) -> bool {
        self.job_directory.join(NO_GPU_NOTE).exists()
    }

    /// Known only on the job's first host.
    pub fn job_began_unwired(&self) -> bool {
        let path = self.job_directory.join("environment");
        files::read_text(&path, MAX_FILE_BYTES, Some(self.trust))
            .is_ok_and(|text| text.lines().all(|line| !line.starts_with("GPU_HOOKS_JOB=")))
    }

    pub fn read(&self, name: &str) -> Result<String> {
        files::read_text(&self.directory.join(name), MAX_FILE_BYTES, Some(self.trust))
    }

    /// A variable of the job's. The last line wins.
    pub fn variable(&self, name: &str) -> Result<Option<String>> {
        let text = self.read("environment")?;
        Ok(text
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
            .map(str::to_owned))
    }

    /// Writes the files from which execd learns why the job did not start.
    pub fn write_denial(&self, denial: &Denial, shepherd_exit_code: u8) -> Result<()> {
        self.append(
            "error",
            &format!(
                "gpu-prolog: {}
",
                printable(&denial.reason)
            ),
        )
        .or_warn("qstat will not show the reason");
        self.append(
            "exit_status",
            &format!(
                "{shepherd_exit_code}
"
            ),
        )
    }

    pub fn append(&self, name: &str, text: &str) -> Result<()> {
        self.append_to(&self.directory.join(name), text)
    }

    /// Opens `path` as its owner, or as the admin user if it is new, since root may have no rights on
    /// a spool that is mounted over NFS. The shepherd gives some files to the job's owner.
    fn append_to(&self, path: &Path, text: &str) -> Result<()> {
        let append = || {
            let me = geteuid();
            let owner = fs::symlink_metadata(path).ok().map(|metadata| metadata.uid());
            seteuid(owner.or(self.trust.admin).map_or(me, Uid::from_raw))?;
            let file = OpenOptions::new()
                .append(true)
                .create(true)
                .mode(0o644)
                .custom_flags(libc::O_NOFOLLOW)
                .open(path);
            seteuid(me)?;
            file?.write_all(text.as_bytes())
        };
        append().with_context(|| format!("cannot write {}", path.display()))
    }
}
