//! `setup --check --test-job`: real jobs that compare what they were given with their grant.
//! A job answers by its exit code, since its output may land on another host.

use std::{
    os::unix::process::CommandExt,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::unistd::User;
use strum::FromRepr;

use super::{
    Part, Site, Wiring,
    script::{plain, shell_word},
};
use crate::{
    model::{
        cluster::ListedNode,
        survey::{Level, Note},
        text::counted,
    },
    os::{command, guard, log, system::same_host},
};

/// How long a job may wait for its turn.
const PATIENCE: Duration = Duration::from_secs(180);

/// What a job has found.
#[derive(Clone, Copy, PartialEq, FromRepr)]
#[repr(u8)]
pub enum Finding {
    Right = 0,
    Unfenced = 40,
    NoHook,
    WrongCount,
    WrongVariables,
    CannotOpen,
    CudaDiffers,
    /// It was right, but the job that should have run beside it was not seen.
    RanAlone,
    /// The scheduler did not deliver the job's output file.
    NoOutput,
}

pub struct TestJob {
    pub node: String,
    pub gpus: usize,
    /// The scheduler's name for the kind of GPU, where the node has several.
    pub kind: Option<String>,
    /// The node's queues, where the scheduler says.
    pub queues: Vec<String>,
    title: String,
    /// How many such jobs run at the same time.
    job_count: usize,
}

/// One for each model, two at once where a node has two free GPUs, and one without a GPU. Where a model can't be asked for, it takes all.
fn jobs(nodes: &[ListedNode]) -> Vec<TestJob> {
    let mut open: Vec<&ListedNode> = nodes.iter().filter(|node| node.usable() > 0).collect();
    open.sort_by_key(|node| (node.free() == 0, node.models().len()));
    let job = |node: &ListedNode, gpus, kind, title| TestJob {
        node: node.name.clone(),
        gpus,
        kind,
        queues: node.queues.clone(),
        title,
        job_count: 1,
    };
    let (mut jobs, mut seen) = (Vec::new(), Vec::new());
    for node in &open {
        let models: Vec<&str> = node.models().into_iter().map(|(model, _)| model).collect();
        if !seen.is_empty() && models.iter().all(|model| seen.contains(model)) {
            continue;
        }
        if node.kinds.len() > 1 {
            let kinds = node.kinds.iter().map(|(kind, _)| kind);
            jobs.extend(kinds.map(|kind| job(node, 1, Some(kind.clone()), format!("1 {kind}"))));
        } else if let [model] = models[..] {
            jobs.push(job(node, 1, None, format!("1 {model}")));
        } else {
            jobs.push(job(node, node.usable(), None, counted(node.usable(), "GPU")));
        }
        seen.extend(models);
    }
    // A script that assigns GPUs itself is often right for one job, which gets GPU 0.
    if let Some(node) = open.iter().find(|node| node.free() >= 2) {
        jobs.push(TestJob { job_count: 2, ..job(node, 1, None, "1 GPU".to_owned()) });
    }
    jobs.extend(open.first().map(|node| job(node, 0, None, "no GPU".to_owned())));
    jobs
}

/// As `user`, if this is root.
pub fn run_all(wiring: &Wiring, site: &Site, user: Option<&str>) -> Result<Vec<Note>> {
    let mut nodes = (wiring.listing.nodes)(&site.clients, site.config)?;
    nodes.retain(|node| site.part != Part::Node || same_host(&node.name, &site.host));
    let account = |name| User::from_name(name)?.with_context(|| format!("there is no user {name}"));
    let (user, jobs) = (user.map(account).transpose()?, jobs(&nodes));
    anyhow::ensure!(!jobs.is_empty(), "no node has a GPU in service; see: gpu-check nodes");
    Ok(jobs.iter().map(|job| judge(job, run(wiring, site, job, user.as_ref()))).collect())
}

fn run(wiring: &Wiring, site: &Site, job: &TestJob, user: Option<&User>) -> Result<Option<u8>> {
    for word in [&job.node].into_iter().chain(&job.kind).chain(&job.queues) {
        plain(word)?;
    }
    let check = site.programs.join("gpu-check");
    let trial = format!(
        "exec {} {} trial {} {}",
        check.display(),
        site.options.join(" "),
        job.gpus,
        job.job_count
    );
    // Each job's subshell prints one line: the job's exit code, or nothing after a timeout.
    let script = format!(
        r#"patience={} job={}
        run_job() {{
            {}
        }}
        for index in $(seq {}); do
            (name=gpuhooks$$x$index; code=$(run_job) && echo "$code" | tail -n 1) &
            pids="${{pids-}} $!"
        done
        status=0
        for pid in $pids; do wait "$pid" || status=$?; done
        exit $status"#,
        PATIENCE.as_secs(),
        shell_word(&format!("#!/bin/sh\n{trial}")),
        (wiring.test_job)(job),
        job.job_count
    );
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", &script]).envs(site.clients.environment).current_dir("/tmp");
    if let Some(user) = user {
        shell.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        shell.env("USER", &user.name).env("LOGNAME", &user.name).env("HOME", &user.dir);
    }
    log::say("gpu-check", &format!("waiting for {}.", describe_job(job)));
    guard::set_deadline(PATIENCE * 2);
    let output = command::output(&mut shell, Instant::now() + PATIENCE.mul_f32(1.5))?;
    let codes: Option<Vec<u8>> = output.lines().map(|code| code.trim().parse().ok()).collect();
    let get_severity = |code: &u8| match Finding::from_repr(*code) {
        Some(Finding::RanAlone) => 0,
        Some(Finding::Right | Finding::Unfenced) => 1,
        _ => 2,
    };
    let codes = codes.filter(|codes| codes.len() == job.job_count);
    Ok(codes.and_then(|codes| codes.into_iter().max_by_key(get_severity)))
}

fn describe_job(job: &TestJob) -> String {
    let subject = if job.job_count == 1 { "a job" } else { "each of two concurrent jobs" };
    format!("{subject} with {} on {}", job.title, job.node)
}

fn judge(job: &TestJob, code: Result<Option<u8>>) -> Note {
    let mut subject = describe_job(job);
    subject[..1].make_ascii_uppercase();
    let note = |level, what: &str| Note::new(level, "test_job", format!("{subject} {what}."));
    let problem = |what: &str| note(Level::Problem, what).fix("run gpu-check --cuda in such a job");
    match code {
        Err(error) => note(Level::Problem, &format!("was not accepted: {error:#}"))
            .fix("name a user who may run it: --test-job=USER"),
        Ok(None) => {
            note(Level::Unknown, "was not seen to end in time").fix("try again when a GPU is free")
        }
        Ok(Some(code)) => match Finding::from_repr(code) {
            Some(Finding::Right) => {
                note(Level::Note, "was told of, and could open, just what it was granted")
            }
            Some(Finding::Unfenced) => {
                note(Level::Note, "was told of just what it was granted. It could open more")
            }
            Some(Finding::RanAlone) => {
                note(Level::Note, "got its GPU, but the scheduler ran one after the other")
            }
            Some(Finding::NoOutput) => {
                note(Level::Problem, "ran, but its output file did not arrive")
                    .fix("restart the scheduler's daemon there, and check its copy command")
            }
            Some(Finding::NoHook) => problem("ran, but no hook had served it"),
            Some(Finding::WrongCount) => problem("was granted another number of GPUs"),
            Some(Finding::WrongVariables) => problem("was told of other GPUs than it was granted"),
            Some(Finding::CannotOpen) => problem("could not open a GPU that it was granted"),
            Some(Finding::CudaDiffers) => problem("found that CUDA does not give it its GPUs"),
            None => problem(&format!("ended with code {code}")),
        },
    }
}
