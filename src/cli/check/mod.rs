//! `gpu-check`.

mod admin;
mod card;
mod env;
mod hardware;
mod health;
mod history;
mod job;
mod nodes;
mod sensor;
mod setup;
mod snapshot;
mod status;
mod test;
mod trial;
mod usage;
mod why;

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf, absolute},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use jiff::tz::TimeZone;
use serde_json::{Value, json};

use super::{Common, NotRun, parse, print};
use crate::{
    lifecycle::{host::Host, mode::HostMode, node_check, settings::Settings},
    model::{config::DEFAULT_TIMEOUT, survey::Level},
    os::{
        files::Trust,
        guard::{self, OnFatalSignal},
        log::say,
        system::{self, Environment},
    },
    report::{
        SCHEMA,
        screen::{Colour, Screen},
    },
    scheduler::hand::USAGE_ERROR,
    store::CONFIG_FILE,
};

const PROGRAM: &str = "gpu-check";
const TIMEOUTS_FOR_EVERY_CARD: u32 = 5;

/// Say what is going on with a job's or a node's GPUs, and how to fix it
///
/// With no command, it is `job` inside a job, `status` outside, and `nodes` on a host with no GPU.
#[derive(Parser)]
#[command(name = PROGRAM, version)]
#[command(after_help = "Exit codes: 0 fine, 1 warning, 2 problem, 3 couldn't tell.")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// With no command: as `job --cuda`
    #[arg(long)]
    cuda: bool,
    /// With no command: show more
    #[arg(short, long)]
    long: bool,
    #[command(flatten)]
    common: Common,
}

#[derive(Subcommand)]
enum Command {
    /// Show this job's GPUs, and what is wrong with its use of them
    Job(job::Arguments),
    /// Print the exports that name this job's GPUs
    Env(env::Arguments),
    /// Show this node's GPUs, their jobs and their health
    Status(status::Arguments),
    /// Report this node's health to a monitor or a scheduler
    Health(health::Arguments),
    /// Show past grants, releases, refusals and quarantines
    History(history::Arguments),
    /// Show the GPU-hours that were held, used and wasted
    Usage(usage::Arguments),
    /// Show one card's identity, counters and faults, for a repair ticket
    Card(card::Arguments),
    /// Show the cluster's GPU nodes, from any host that can ask the scheduler
    Nodes(nodes::Arguments),
    /// Say why a GPU job waits or was refused, or how well it used its GPUs
    Why(why::Arguments),
    /// Run as a Grid Engine load sensor
    Sensor,
    /// Describe this node; as JSON, for --simulate
    Snapshot,
    /// Run a small CUDA kernel on idle GPUs, and check its results
    Test(test::Arguments),
    #[command(flatten)]
    Admin(admin::Command),
    /// Print the commands that wire the hooks into a scheduler, or check the wiring
    Setup(setup::Arguments),
    /// Compare what gpu-hooks finds with nvidia-smi and CUDA, changing no setting on any card
    Hardware,
    /// What a job of `setup --test-job` runs
    #[command(hide = true)]
    Trial {
        gpus: usize,
        #[arg(default_value_t = 1)]
        job_count: usize,
    },
}

/// What every command has to work with.
struct Context {
    common: Common,
    environment: Environment,
    json: bool,
}

impl Context {
    fn settings(&self) -> Result<Settings> {
        self.common.load(PROGRAM, Trust::default())
    }

    fn open(&self, mode: HostMode) -> Result<Host> {
        Host::open(self.settings()?, mode)
    }

    fn open_read_only(&self) -> Result<Host> {
        self.open(HostMode::DryRun)
    }

    /// Without persistence each card takes seconds to start, and no job is waiting.
    fn open_for_every_card(&self) -> Result<Host> {
        let mut settings = self.settings()?;
        settings.config.timeout_seconds *= TIMEOUTS_FOR_EVERY_CARD;
        guard::set_deadline(settings.config.timeout());
        Host::open(settings, HostMode::Repair)
    }

    fn open_for_node_check(&self) -> Result<Host> {
        let settings = self.common.load_or_last_good(PROGRAM, Trust::default())?;
        let mode = node_check::mode(&settings.config);
        if !settings.config.enforce && system::is_root() {
            settings.keep_as_last_good();
        }
        Host::open(settings, mode)
    }

    /// The folder of one scheduler's scripts.
    fn glue(&self, scheduler: &str) -> Result<PathBuf> {
        Ok(absolute(self.config_file())?.with_file_name(scheduler))
    }

    fn config_file(&self) -> &Path {
        self.common.config.as_deref().unwrap_or(Path::new(CONFIG_FILE))
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str)
    }

    fn time_zone(&self) -> TimeZone {
        let named = self.variable("TZ").and_then(|name| TimeZone::get(name).ok());
        named.unwrap_or_else(TimeZone::system)
    }

    fn screen(&self) -> Screen {
        let is_unwanted = self.variable("NO_COLOR").is_some_and(|value| !value.is_empty())
            || self.variable("TERM") == Some("dumb");
        let is_wanted = io::stdout().is_terminal() && !is_unwanted;
        Screen::new(if is_wanted { Colour::On } else { Colour::Off }, self.time_zone())
    }

    fn render(&self, json: impl FnOnce() -> Value, draw: impl FnOnce(&mut Screen)) -> String {
        if self.json {
            return format!("{:#}\n", json());
        }
        let mut screen = self.screen();
        draw(&mut screen);
        screen.finish()
    }

    fn show(&self, json: impl FnOnce() -> Value, draw: impl FnOnce(&mut Screen)) -> Result<()> {
        let text = self.render(json, draw);
        // A pager may take its time.
        guard::clear_deadline();
        Ok(print(&text)?)
    }
}

pub fn command() -> clap::Command {
    Cli::command()
}

pub fn main() -> ExitCode {
    let unknown = Level::Unknown.exit_code();
    guard::install(
        OnFatalSignal { program: PROGRAM, code: unknown, output: String::new() },
        DEFAULT_TIMEOUT,
    );
    let cli = match parse::<Cli>(command(), std::env::args_os()) {
        Ok((cli, _)) => cli,
        Err(NotRun::HelpShown) => return ExitCode::SUCCESS,
        Err(NotRun::Mistake) => {
            if std::env::args_os().any(|word| word == "setup") {
                setup::fail_the_pipe();
            }
            return USAGE_ERROR.into();
        }
    };
    let context =
        Context { common: cli.common, environment: system::take_environment(), json: cli.json };
    let result = match cli.command {
        None => job::or_status(&context, &job::Arguments { cuda: cli.cuda, long: cli.long }),
        Some(Command::Job(arguments)) => job::run(&context, &arguments),
        Some(Command::Env(arguments)) => env::run(&context, &arguments),
        Some(Command::Status(arguments)) => status::run(&context, &arguments),
        Some(Command::Health(arguments)) => health::run(&context, &arguments),
        Some(Command::History(arguments)) => history::run(&context, &arguments),
        Some(Command::Usage(arguments)) => usage::run(&context, &arguments),
        Some(Command::Card(arguments)) => card::run(&context, &arguments),
        Some(Command::Nodes(arguments)) => nodes::run(&context, &arguments),
        Some(Command::Why(arguments)) => why::run(&context, &arguments),
        Some(Command::Sensor) => sensor::run(&context),
        Some(Command::Snapshot) => snapshot::run(&context),
        Some(Command::Test(arguments)) => test::run(&context, &arguments),
        Some(Command::Admin(command)) => admin::run(&context, &command),
        Some(Command::Setup(arguments)) => setup::run(&context, &arguments),
        Some(Command::Trial { gpus, job_count }) => match trial::run(&context, gpus, job_count) {
            Ok(finding) => return (finding as u8).into(),
            Err(error) => Err(error),
        },
        Some(Command::Hardware) => hardware::run(&context),
    };
    result.unwrap_or_else(|error| context.fail(&error, Level::Unknown)).exit_code().into()
}

impl Context {
    fn fail(&self, error: &anyhow::Error, level: Level) -> Level {
        if self.json {
            let report = json!({ "schema": SCHEMA, "error": format!("{error:#}") });
            // Standard error gets the same next.
            let _ = print(&format!("{report:#}\n"));
        }
        say(PROGRAM, &format!("{error:#}."));
        level
    }
}
