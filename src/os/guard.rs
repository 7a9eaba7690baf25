//! An exit code is a command to a scheduler, so a panic, a crash or the deadline must end the
//! process with a code that we chose.

use std::{
    io,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use nix::{
    libc,
    sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction},
    unistd::alarm,
};

use super::log::{OrWarn, say};

const FATAL: [Signal; 7] = [
    Signal::SIGALRM,
    Signal::SIGSEGV,
    Signal::SIGBUS,
    Signal::SIGILL,
    Signal::SIGFPE,
    Signal::SIGABRT,
    Signal::SIGXCPU,
];

const JOB_SIGNALS: [Signal; 8] = [
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGTSTP,
    Signal::SIGTTOU,
];

pub struct OnFatalSignal {
    pub program: &'static str,
    pub code: u8,
    /// Written to standard output, so that an `eval` fails closed.
    pub output: String,
}

static ON_FATAL_SIGNAL: OnceLock<OnFatalSignal> = OnceLock::new();
static IS_REPORTING: AtomicBool = AtomicBool::new(false);

extern "C" fn give_up(signal: libc::c_int) {
    let write = |fd, text: &str| {
        // SAFETY: write(2) is allowed in a signal handler, and the text is valid for its length.
        unsafe { libc::write(fd, text.as_ptr().cast(), text.len()) };
    };
    let report = ON_FATAL_SIGNAL.get();
    if let Some(report) = report
        && !IS_REPORTING.swap(true, Ordering::SeqCst)
    {
        // Standard error may be a pipe that nobody reads; then we come back here and just exit.
        alarm::set(1);
        write(1, &report.output);
        write(2, report.program);
        write(
            2,
            match signal {
                libc::SIGALRM => {
                    ": gave up at its deadline (timeout_seconds), waiting for a lock or a file.\n"
                }
                _ => {
                    ": crashed or ran out of memory or CPU time. The next hook puts the state right.\n"
                }
            },
        );
    }
    // SAFETY: _exit(2) is allowed in a signal handler.
    unsafe { libc::_exit(report.map_or(1, |report| report.code.into())) }
}

fn handle(signal: Signal, handler: SigHandler) {
    let action =
        SigAction::new(handler, SaFlags::SA_ONSTACK | SaFlags::SA_NODEFER, SigSet::empty());
    // SAFETY: our one handler makes only calls that are allowed in a signal handler.
    unsafe { sigaction(signal, &action) }.or_warn(format_args!("cannot handle {signal}"));
}

pub fn install(report: OnFatalSignal, timeout: Duration) {
    let program = report.program;
    ON_FATAL_SIGNAL.get_or_init(|| report);
    SigSet::empty().thread_set_mask().or_warn("cannot unblock signals");
    for signal in FATAL {
        handle(signal, SigHandler::Handler(give_up));
    }
    // A write past the job's file size limit should fail like any other.
    handle(Signal::SIGXFSZ, SigHandler::SigIgn);
    handle(Signal::SIGCHLD, SigHandler::SigDfl);
    std::panic::set_hook(Box::new(move |panic| {
        say(program, &format!("internal error: {panic}"));
        std::process::abort();
    }));
    set_deadline(timeout);
}

pub fn set_deadline(timeout: Duration) {
    alarm::set(timeout.as_secs().max(1) as u32);
}

pub fn clear_deadline() {
    alarm::cancel();
}

/// Schedulers pass a job's signals on to its hooks, and count a hook's death against the node.
pub fn ignore_the_jobs_signals() {
    for signal in JOB_SIGNALS {
        handle(signal, SigHandler::SigIgn);
    }
}

/// For a child that is about to run another program, which would inherit the ignored signals.
pub fn restore_default_signals() -> io::Result<()> {
    let action = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    for signal in JOB_SIGNALS.into_iter().chain([Signal::SIGXFSZ]) {
        // SAFETY: no handler is installed.
        unsafe { sigaction(signal, &action) }?;
    }
    Ok(())
}

/// For a child that outlives its hook, and must not hold up a shutdown.
pub fn heed_signals() {
    handle(Signal::SIGTERM, SigHandler::SigDfl);
}

/// For a forked child, whose crash its parent should see as one.
pub fn uninstall() {
    for signal in FATAL {
        handle(signal, SigHandler::SigDfl);
    }
}
