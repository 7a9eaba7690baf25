//! `gpu-epilog`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

use super::{
    Common, NotRun,
    hook::{self, Arguments},
    parse,
};
use crate::{
    lifecycle::{
        epilog::{self, Ended},
        host::Host,
        mode::HostMode,
    },
    model::{
        config::DEFAULT_TIMEOUT,
        job::{JobKey, Scheduler},
    },
    os::{
        files::Trust,
        guard::{self, OnFatalSignal},
        limits,
        log::{self, say},
        system::{self, Environment},
    },
    scheduler::{self, adapter::Epilog, hand},
};

const PROGRAM: &str = "gpu-epilog";

/// Clean up after a job, and take its GPUs back
#[derive(Parser)]
#[command(name = PROGRAM, version, subcommand_negates_reqs = true, disable_help_subcommand = true)]
#[command(
    subcommand_value_name = "SCHEDULER",
    subcommand_help_heading = "Schedulers",
    arg_required_else_help = true
)]
struct Cli {
    /// The id that was given to gpu-prolog. In a scheduler's epilogue, the job that has ended is
    /// released whatever this is
    #[arg(long, value_name = "ID", required = true)]
    job: Option<String>,
    /// For Slurm's Epilog: the site's own has just failed, so no drain of ours may hide that
    #[arg(long, global = true)]
    site_failed: bool,
    #[command(flatten)]
    common: Common,
}

fn list_epilogs() -> impl Iterator<Item = (Scheduler, &'static Epilog)> {
    scheduler::adapters()
        .filter_map(|(scheduler, adapter)| Some((scheduler, adapter.epilog.as_ref()?)))
}

pub fn command() -> clap::Command {
    hook::with_subcommands(Cli::command(), list_epilogs().map(|(_, epilog)| &epilog.subcommand))
}

pub fn main() -> ExitCode {
    let command = command();
    let subcommands: Vec<_> =
        list_epilogs().map(|(scheduler, epilog)| (scheduler, &epilog.subcommand)).collect();
    let arguments = Arguments::read(&command, &subcommands);
    let name = arguments.subcommand.map(|subcommand| subcommand.name);
    match list_epilogs().find(|(_, epilog)| Some(epilog.subcommand.name) == name) {
        None => by_hand(command, &arguments).into(),
        Some((_, epilog)) => {
            // To a scheduler, any other code means that a finished job runs again or that the
            // node drains.
            guard::install(
                OnFatalSignal { program: PROGRAM, code: 0, output: String::new() },
                DEFAULT_TIMEOUT,
            );
            if let Err(error) = as_hook(epilog, command, &arguments) {
                complain(&error);
            }
            ExitCode::SUCCESS
        }
    }
}

fn as_hook(epilog: &Epilog, command: clap::Command, arguments: &Arguments) -> Result<()> {
    guard::ignore_the_jobs_signals();
    let limits_too_low = limits::raise();
    let command = hook::make_arguments_optional(command);
    let Ok((cli, matches)) = parse::<Cli>(command, &arguments.words) else {
        return Ok(());
    };
    let invocation = arguments.take_invocation(&matches, limits_too_low);
    let (key, trust) = (epilog.read_call)(&invocation)?;
    let settings = cli.common.load_or_last_good(PROGRAM, trust)?;
    if let Some(error) = &settings.config_error {
        log::warn(&format!("fault: {error}"));
    }
    let was_killed = (epilog.was_killed)(&invocation);
    let mut host = Host::open(settings, HostMode::for_hook(invocation.limits_too_low.clone()))?;
    if cli.site_failed {
        return epilog::after_site_failed(&host, &key, &invocation.environment);
    }
    if was_killed {
        epilog::note_kill(&host, &key);
    }
    let mut ended = release(&mut host, &key);
    let name = cli.job.as_deref().map_or(&*key.id, str::trim);
    if matches!(ended, Ok(Ended::HeldNothing))
        && let Some(other_key) = epilog::find_other_grant(&host, &key, name)?
    {
        ended = release(&mut host, &other_key);
    }
    if !matches!(ended, Ok(Ended::HeldNothing)) {
        epilog::drain_if_sick(&host, &key, &invocation.environment);
    }
    match (ended?, (epilog.outlet)(&invocation)) {
        (Ended::Released(Some(summary)), Some(outlet)) => epilog::tell(&host, &*outlet, &summary),
        _ => Ok(()),
    }
}

fn by_hand(command: clap::Command, arguments: &Arguments) -> u8 {
    let codes = hand::EXIT_CODES;
    guard::install(
        OnFatalSignal { program: PROGRAM, code: codes.busy.code, output: String::new() },
        DEFAULT_TIMEOUT,
    );
    let cli = match parse::<Cli>(command, &arguments.words) {
        Ok((cli, _)) => cli,
        Err(NotRun::HelpShown) => return 0,
        Err(NotRun::Mistake) => return hand::USAGE_ERROR,
    };
    let environment = system::take_environment();
    let key = match JobKey::new(Scheduler::Hand, cli.job.as_deref().unwrap_or(""), None) {
        Ok(key) => key,
        Err(error) => {
            complain(&error);
            return codes.refused.code;
        }
    };
    let settings = cli.common.load(PROGRAM, Trust::default());
    let host = settings.and_then(|settings| Host::open(settings, HostMode::Normal));
    let host = host.with_context(|| format!("cannot release {key}"));
    if let Err(error) = host.and_then(|mut host| release_by_name(&mut host, &key, &environment)) {
        complain(&error);
        return codes.fault.code;
    }
    0
}

/// Releases the manual grant `key`, or else the schedulers' jobs with its id as their id or name.
fn release_by_name(host: &mut Host, key: &JobKey, environment: &Environment) -> Result<()> {
    if !matches!(release(host, key)?, Ended::HeldNothing) {
        return Ok(());
    }
    let scheduler_jobs = epilog::find_ended_scheduler_jobs(host, &key.id, environment)?;
    if scheduler_jobs.is_empty() {
        say(PROGRAM, &format!("{key} holds no GPU here."));
    }
    scheduler_jobs.iter().try_for_each(|job| release(host, job).map(drop))
}

/// A job that held GPUs is told what became of them.
fn release(host: &mut Host, key: &JobKey) -> Result<Ended> {
    let ended = epilog::run(host, key).with_context(|| format!("cannot release {key}"))?;
    if let Ended::Released(Some(summary)) = &ended {
        for line in summary.lines() {
            say(PROGRAM, &line);
        }
    }
    Ok(ended)
}

fn complain(error: &anyhow::Error) {
    log::warn(&format!("fault: {error:#}"));
    say(PROGRAM, &format!("{error:#}."));
}
