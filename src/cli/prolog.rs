//! `gpu-prolog`.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use jiff::Timestamp;

use super::{
    Common, NotRun,
    hook::{self, Arguments},
    parse, print,
    prolog_output::{get_manual_format, get_script_format},
};
use crate::{
    lifecycle::{
        allotment, grant::Granted, host::Host, mode::HostMode, prolog, settings::Settings, wrapper,
    },
    model::{
        config::DEFAULT_TIMEOUT,
        event::Event,
        ids::GpuId,
        job::{JobKey, MAX_JOB_ID_LENGTH, Scheduler},
        outcome::{Denial, Outcome},
        reading::Mode,
        request::Request,
        text::{joined, printable},
    },
    os::{
        files::Trust,
        guard::{self, OnFatalSignal},
        limits,
        log::{self, OrWarn, say},
        system,
    },
    report::exports::{Exports, Format},
    scheduler::{
        self,
        adapter::{ExitCodes, Invocation, Prolog, PrologKind, ReadCall},
        allotter::Launch,
        call::{Call, Wrapper},
        hand::{self, ByHand},
    },
};

const PROGRAM: &str = "gpu-prolog";

/// Give a job free, healthy GPUs of its own
#[derive(Parser)]
#[command(name = PROGRAM, version, subcommand_negates_reqs = true, disable_help_subcommand = true)]
#[command(
    subcommand_value_name = "SCHEDULER",
    subcommand_help_heading = "Schedulers",
    arg_required_else_help = true
)]
#[command(after_help = "Example:\n  eval \"$(gpu-prolog --job test1 --gpus 2)\"")]
struct Cli {
    #[command(flatten)]
    job_options: JobOptions,
    /// The syntax of the exports
    #[arg(long, global = true, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct JobOptions {
    /// The job's id. Asking again for the same job, owner and process gives the same GPUs. In a
    /// scheduler's prologue it is only a name
    #[arg(long, value_name = "ID", required = true)]
    job: Option<String>,
    /// How many GPUs. In a scheduler's prologue it replaces the job's request, unless the scheduler
    /// has chosen the GPUs
    #[arg(long, value_name = "N|all", required = true, allow_negative_numbers = true)]
    gpus: Option<String>,
    /// Only GPUs whose name contains this, such as A100
    #[arg(long, value_name = "TEXT", requires = "gpus")]
    model: Option<String>,
    /// Only GPUs with this much memory, such as 40G
    #[arg(long, value_name = "SIZE", requires = "gpus")]
    min_memory: Option<String>,
    /// Only GPUs with peer access to each other
    #[arg(long, requires = "gpus")]
    p2p: bool,
    /// Share the GPUs with other jobs that share
    #[arg(long, requires = "gpus")]
    share: bool,
    /// The compute mode: shared or exclusive_process
    #[arg(long, requires = "gpus")]
    mode: Option<String>,
    /// Record the volatile ECC counters, then clear them
    #[arg(long, requires = "gpus")]
    reseterr: bool,
    /// Whose job it is [default: the user of --pid, or the caller]
    #[arg(long, value_name = "USER")]
    owner: Option<String>,
    /// Take the GPUs back when this process has ended, even with no epilog
    #[arg(long)]
    pid: Option<i32>,
    /// Say which GPUs it would be and why, and change nothing
    #[arg(long, requires = "gpus")]
    dry_run: bool,
}

impl JobOptions {
    fn request(&self) -> Result<Request, String> {
        Request {
            gpus: self.gpus.as_deref().unwrap_or("").parse()?,
            model: self.model.as_deref().map(str::parse).transpose()?,
            min_memory: self.min_memory.as_deref().map(str::parse).transpose()?,
            mode: self.mode.as_deref().map(Mode::requested).transpose()?,
            p2p: self.p2p,
            share: self.share,
            reseterr: self.reseterr,
        }
        .checked()
    }

    fn call(&self, format: Format) -> Result<ByHand, Denial> {
        let id = self.job.as_deref().unwrap_or("");
        let key = JobKey::new(Scheduler::Hand, id, None).map_err(Denial::refused)?;
        Ok(ByHand {
            request: self.request().map_err(|reason| Denial::wrong_request(&key, reason))?,
            owner: self.owner.as_deref().map(|owner| format!("{:.64}", printable(owner.trim()))),
            pid: self.pid,
            format,
            order: system::take_environment().remove("CUDA_DEVICE_ORDER"),
            key,
        })
    }
}

fn list_prologs() -> impl Iterator<Item = (Scheduler, &'static Prolog)> {
    scheduler::adapters().flat_map(|(scheduler, adapter)| {
        adapter.prologs.iter().map(move |prolog| (scheduler, prolog))
    })
}

pub fn command() -> clap::Command {
    hook::with_subcommands(Cli::command(), list_prologs().map(|(_, prolog)| &prolog.subcommand))
}

/// Who runs the prolog. It is known before the arguments are parsed, and holds even if they can't
/// be.
struct Caller {
    /// `None` by hand.
    prolog: Option<&'static Prolog>,
    exit_codes: ExitCodes,
    /// The syntax of the exports, or `None` if standard output is not for exports.
    format: Option<Format>,
    /// A site's script continues after this process, and may discard its exit code.
    is_script: bool,
}

/// Every way in which a prolog can end, short of a crash.
enum End {
    Success,
    Denied(Denial),
    UsageError,
}

pub fn main() -> ExitCode {
    let command = command();
    let subcommands: Vec<_> =
        list_prologs().map(|(scheduler, prolog)| (scheduler, &prolog.subcommand)).collect();
    let arguments = Arguments::read(&command, &subcommands);
    let command =
        if arguments.script.is_some() { hook::make_arguments_optional(command) } else { command };
    let caller = Caller::of(&arguments);
    let end = run(&caller, command, &arguments);
    caller.finish(end).into()
}

impl Caller {
    fn of(arguments: &Arguments) -> Self {
        let name = arguments.subcommand.map(|subcommand| subcommand.name);
        match list_prologs().find(|(_, prolog)| Some(prolog.subcommand.name) == name) {
            Some((_, prolog)) => {
                let is_script =
                    arguments.script.as_ref().is_some_and(|script| script.is_separate_process);
                Self {
                    prolog: Some(prolog),
                    exit_codes: (prolog.exit_codes)(&arguments.data, &arguments.get_environment()),
                    format: get_script_format(arguments).filter(|_| is_script),
                    is_script,
                }
            }
            None => Self {
                prolog: None,
                exit_codes: hand::EXIT_CODES,
                format: Some(get_manual_format(arguments)),
                is_script: false,
            },
        }
    }

    /// Returns the text that is printed in place of exports.
    fn format_failure(&self, exit_code: u8) -> String {
        match self.format {
            Some(format) if self.is_script => format.format_prologue_failure(exit_code),
            Some(format) => format.failure(),
            None => String::new(),
        }
    }

    /// From here on, a crash or the deadline counts as Busy.
    fn guard(&self) {
        let code = self.exit_codes.busy.code;
        let output = self.format_failure(code);
        guard::install(OnFatalSignal { program: PROGRAM, code, output }, DEFAULT_TIMEOUT);
    }

    /// Also frees a hook of the job's signals and limits. Returns the limits that stay low.
    fn guard_and_raise_limits(&self) -> Option<String> {
        self.guard();
        guard::ignore_the_jobs_signals();
        limits::raise()
    }

    /// The one place where a prolog's exit code is settled.
    fn finish(&self, end: End) -> u8 {
        let exit_code = match end {
            End::Success => return 0,
            End::UsageError if self.prolog.is_none() => hand::USAGE_ERROR,
            End::UsageError => self.report_denial(&Denial::fault("its arguments are invalid")),
            End::Denied(denial) => self.report_denial(&denial),
        };
        print(&self.format_failure(exit_code)).or_warn("cannot make the caller's `eval` fail");
        exit_code
    }

    /// Returns the exit code.
    fn report_denial(&self, denial: &Denial) -> u8 {
        let exit = self.exit_codes.of(denial.outcome);
        if denial.outcome != Outcome::Busy {
            // The job will not run by itself, so its owner needs the reason more than a clean file.
            log::divert_messages_to_syslog(false);
        }
        match exit.consequence {
            Some(consequence) => say(PROGRAM, &format!("{denial}. {consequence}")),
            None => say(PROGRAM, &format!("{denial}.")),
        }
        if let Some(prolog) = self.prolog
            && (self.is_script || matches!(prolog.kind, PrologKind::Wrapper { .. }))
        {
            (prolog.report_denial)(denial, exit.code)
                .or_warn("cannot tell the scheduler of the denial");
        }
        exit.code
    }

    /// Records the name that a site's prologue has given the job, and prints the exports for the rest
    /// of that prologue.
    fn report_grant(&self, host: &Host, cli: &Cli, key: &JobKey, gpus: &[GpuId]) {
        if let Some(name) = cli.job_options.job.as_deref().map(str::trim)
            && name != key.id
            && name.len() <= MAX_JOB_ID_LENGTH
            && !gpus.is_empty()
        {
            prolog::record_job_name(host, key, name)
                .or_warn(format_args!("cannot store the name of {key}"));
        }
        if let Some(format) = self.format
            && *host.mode() != HostMode::WatchOnly
        {
            let exports = Exports::from_uuids(&key.id, gpus, &host.config.also_export);
            print(&exports.render(format)).or_warn("cannot print the exports");
        }
    }
}

fn run(caller: &Caller, command: clap::Command, arguments: &Arguments) -> End {
    let kind = caller.prolog.map(|prolog| &prolog.kind);
    let mut limits_too_low = None;
    match kind {
        None => caller.guard(),
        Some(PrologKind::Script { .. } | PrologKind::Launch { .. }) => {
            limits_too_low = caller.guard_and_raise_limits()
        }
        // The supervisor has to start with the signals and limits that the scheduler gave it.
        Some(PrologKind::Wrapper { .. }) => {}
    }
    let (cli, matches) = match parse::<Cli>(command, &arguments.words) {
        Ok(parsed) => parsed,
        Err(NotRun::HelpShown) => return End::Success,
        Err(NotRun::Mistake) => return End::UsageError,
    };
    let options = &cli.job_options;
    let take_invocation = || Invocation {
        request: options.gpus.is_some().then(|| options.request()),
        ..arguments.take_invocation(&matches, limits_too_low)
    };
    let result = match kind {
        None => by_hand(&cli),
        Some(_) if options.gpus.is_some() && arguments.script.is_none() => {
            Err(Denial::fault("outside a prologue, a scheduler's name does not go with --gpus"))
        }
        Some(PrologKind::Script { trust, read_call }) => {
            let invocation = take_invocation();
            trust(&invocation)
                .inspect_err(log_early)
                .and_then(|trust| as_script(caller, &cli, &invocation, trust, *read_call))
        }
        Some(PrologKind::Launch { read_call }) => match read_call(&take_invocation()) {
            Ok(launch) => for_launch(caller, &cli, &*launch),
            Err(error) => Err(Denial::fault(error)).inspect_err(log_early),
        },
        Some(PrologKind::Wrapper { read_call }) => match read_call(&arguments.operands(&matches)) {
            Ok(wrapper) => Err(as_wrapper(caller, &cli.common, &*wrapper)),
            Err(error) => Err(Denial::fault(error)).inspect_err(log_early),
        },
    };
    result.map_or_else(End::Denied, |()| End::Success)
}

fn by_hand(cli: &Cli) -> Result<(), Denial> {
    let Cli { job_options, format, common } = cli;
    let call = job_options.call(*format)?;
    let mode = if job_options.dry_run { HostMode::DryRun } else { HostMode::Normal };
    let mut host = open(common.load(PROGRAM, Trust::default()), mode)?;
    if *host.mode() == HostMode::WatchOnly {
        let text =
            "enforce = false, so nothing is granted; `gpu-check history` shows what would be.";
        say(PROGRAM, text);
    }
    let granted = serve(&mut host, &call)?;
    if job_options.dry_run && !granted.gpus.is_empty() {
        let labels = joined(granted.gpus.iter().map(|gpu| &gpu.label), ",");
        let reasons = granted.reasons.as_deref().unwrap_or("it holds them already");
        say(PROGRAM, &format!("dry run: {} would get GPU {labels}: {reasons}.", call.key));
    }
    Ok(())
}

fn as_script(
    caller: &Caller,
    cli: &Cli,
    invocation: &Invocation,
    trust: Trust,
    read_call: ReadCall,
) -> Result<(), Denial> {
    let mode = HostMode::for_hook(invocation.limits_too_low.clone());
    let mut host = open(cli.common.load_or_last_good(PROGRAM, trust), mode)?;
    let call = match read_call(invocation, &host).inspect_err(log_early) {
        Ok(call) => call,
        Err(_) if *host.mode() == HostMode::WatchOnly => return Ok(()),
        Err(denial) => return Err(denial),
    };
    let result = serve(&mut host, &*call);
    match &result {
        Ok(granted) => caller.report_grant(&host, cli, call.key(), &granted.gpus),
        Err(denial) if caller.is_script => prolog::confine_denied_job(&host, &*call, denial),
        Err(_) => {}
    }
    result.map(drop)
}

fn for_launch(caller: &Caller, cli: &Cli, launch: &dyn Launch) -> Result<(), Denial> {
    let settings = cli.common.load_or_last_good(PROGRAM, Trust::default());
    let opened = settings.and_then(|settings| host_for(settings, HostMode::Normal));
    let Some(mut host) = opened.or_warn(format_args!("{} starts unchecked", launch.key())) else {
        return Ok(());
    };
    allotment::prolog::run(&mut host, launch)?;
    if !launch.has_gpus() {
        caller.report_grant(&host, cli, launch.key(), &[]);
    } else if let Some(grant) = host.state().unwrap_or_default().grant_of(launch.key()) {
        caller.report_grant(&host, cli, launch.key(), &grant.gpus);
    }
    Ok(())
}

/// Returns only if the job is turned away.
fn as_wrapper(caller: &Caller, common: &Common, wrapper: &dyn Wrapper) -> Denial {
    wrapper::run(&common.options(), wrapper, &|| {
        // These limits are the daemon's and not the job's, so a failure is never put down to them.
        caller.guard_and_raise_limits();
        hook::clear_process_context();
        open(common.load_or_last_good(PROGRAM, wrapper.trust()), HostMode::Normal)
    })
}

fn open(settings: anyhow::Result<Settings>, mode: HostMode) -> Result<Host, Denial> {
    let opened = settings.and_then(|settings| host_for(settings, mode));
    opened.map_err(Denial::fault).inspect_err(log_early)
}

/// `enforce = false` turns any mode that would change the node into watching.
fn host_for(settings: Settings, mode: HostMode) -> anyhow::Result<Host> {
    let only_watches = !settings.config.enforce && !mode.is_dry_run();
    Host::open(settings, if only_watches { HostMode::WatchOnly } else { mode })
}

fn serve(host: &mut Host, call: &dyn Call) -> Result<Granted, Denial> {
    let granted = prolog::run(host, call)?;
    for warning in &granted.warnings {
        say(PROGRAM, warning);
    }
    Ok(granted)
}

/// For a denial that comes before there is a job, or a history to write it to.
fn log_early(denial: &Denial) {
    let event = Event::new(denial.outcome.into(), Timestamp::now(), &[], denial.reason.clone());
    log::warn(&event.summary());
}
