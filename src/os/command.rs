//! Running another program, with a deadline and none of our environment.

use std::{
    io::{self, Read, Write},
    os::{fd::AsFd, unix::process::CommandExt},
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::{Signal, killpg},
    unistd::Pid,
};

use super::{files::Trust, guard, log::OrWarn, system::Environment};
use crate::model::text::joined;

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Variables that filter or reformat the output of a client, such as `SQUEUE_USERS`.
const FILTER_PREFIXES: [&str; 4] = ["SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_"];
const MAX_OUTPUT: usize = 64 << 20;

/// A command for a program that root may trust, with an empty environment.
pub fn trusted(program: &Path, trust: Trust) -> Result<Command> {
    trust.check_path(program)?;
    let mut command = Command::new(program);
    command.env_clear().env("PATH", SYSTEM_PATH).current_dir("/");
    // SAFETY: the closure calls only sigaction(2), which is allowed after a fork.
    unsafe { command.pre_exec(guard::restore_default_signals) };
    Ok(command)
}

/// A scheduler's client programs, as the person at the keyboard would run them. Never for a hook.
pub struct Clients<'a> {
    pub environment: &'a Environment,
    pub deadline: Instant,
}

impl Clients<'_> {
    pub fn output(&self, program: &str, arguments: &[&str]) -> Result<String> {
        let is_filter = |name: &str| FILTER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        let environment = self.environment.iter().filter(|(name, _)| !is_filter(name));
        output(Command::new(program).args(arguments).envs(environment), self.deadline)
    }
}

/// Its standard output, if it succeeds. The error names the program and what it said.
pub fn output(command: &mut Command, deadline: Instant) -> Result<String> {
    Ok(both_outputs(command, deadline)?.0)
}

/// Like [`output`], with its standard error too.
pub fn both_outputs(command: &mut Command, deadline: Instant) -> Result<(String, String)> {
    run(command.stdin(Stdio::null()), deadline)
}

/// Like [`output`], with `input`, which must fit a pipe, on its standard input.
pub fn feed(command: &mut Command, input: &[u8], deadline: Instant) -> Result<()> {
    let (from_us, mut to_it) = io::pipe()?;
    to_it.write_all(input)?;
    drop(to_it);
    run(command.stdin(from_us), deadline).map(drop)
}

fn run(command: &mut Command, deadline: Instant) -> Result<(String, String)> {
    let name = Path::new(command.get_program()).display().to_string();
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
    let mut child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    let (status, [output, errors]) = match collect(&mut child, deadline) {
        Ok(collected) => collected,
        Err(error) => {
            killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL)
                .or_warn(format_args!("cannot end {name}"));
            // It may be stuck in the kernel, so it is reaped only if it has gone already.
            let _ = child.try_wait();
            return Err(error).context(name);
        }
    };
    let [output, errors] =
        [output, errors].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    if !status.success() {
        let words = errors.split_whitespace().chain(output.split_whitespace()).take(100);
        let said = joined(words, " ");
        let colon = if said.is_empty() { "" } else { ": " };
        bail!("{name} failed ({status}){colon}{said:.600}");
    }
    Ok((output, errors))
}

fn collect(child: &mut Child, deadline: Instant) -> io::Result<(ExitStatus, [Vec<u8>; 2])> {
    let time_left = || {
        deadline.checked_duration_since(Instant::now()).ok_or(io::Error::other("no answer in time"))
    };
    let mut pipes = [child.stdout.take().map(Into::into), child.stderr.take().map(Into::into)]
        .map(|fd: Option<std::os::fd::OwnedFd>| fd.map(io::PipeReader::from));
    let mut texts = [Vec::new(), Vec::new()];
    let mut buffer = vec![0; 16 << 10];
    while pipes.iter().any(Option::is_some) {
        let mut waiting: Vec<PollFd> = pipes
            .iter()
            .flatten()
            .map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN))
            .collect();
        poll(&mut waiting, PollTimeout::try_from(time_left()?).unwrap_or(PollTimeout::MAX))?;
        let ready: Vec<bool> = waiting.iter().map(|fd| fd.any() == Some(true)).collect();
        let open = pipes.iter_mut().zip(&mut texts).filter(|(pipe, _)| pipe.is_some());
        for ((pipe, text), _) in open.zip(ready).filter(|(_, ready)| *ready) {
            match pipe.as_mut().map_or(Ok(0), |pipe| pipe.read(&mut buffer))? {
                0 => *pipe = None,
                _ if text.len() > MAX_OUTPUT => {
                    return Err(io::Error::other("more than 64 MiB of output"));
                }
                length => text.extend_from_slice(&buffer[..length]),
            }
        }
    }
    // Its pipes close as it exits, so this seldom goes round more than once or twice.
    let mut pause = Duration::from_micros(20);
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok((status, texts));
        }
        sleep(pause.min(time_left()?));
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}
