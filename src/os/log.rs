//! Where messages go: standard error for whoever ran the program, and syslog for the admin.

use std::{
    fmt::Display,
    io::{self, Write},
    os::unix::net::UnixDatagram,
    sync::atomic::{AtomicBool, Ordering},
};

use super::system::is_root;
use crate::model::text::printable;

static USES_SYSLOG: AtomicBool = AtomicBool::new(true);
static DIVERTS_MESSAGES: AtomicBool = AtomicBool::new(false);

/// Has [`say`] write to syslog in place of standard error.
pub fn divert_messages_to_syslog(is_diverted: bool) {
    DIVERTS_MESSAGES.store(is_diverted, Ordering::Relaxed);
}

pub fn use_syslog(is_used: bool) {
    USES_SYSLOG.store(is_used, Ordering::Relaxed);
}

/// One line on standard error.
pub fn say(program: &str, message: &str) {
    if DIVERTS_MESSAGES.load(Ordering::Relaxed) {
        return info(message);
    }
    // That may be a user's full disk, or a closed pipe.
    let _ = io::stderr().write_all(format!("{program}: {}\n", printable(message)).as_bytes());
}

pub fn info(message: &str) {
    syslog(6, message);
}

pub fn warn(message: &str) {
    syslog(4, message);
}

/// Only root's commands act for the node, so only they log. Unlike syslog(3), this never waits
/// for a stuck log daemon.
fn syslog(severity: u8, message: &str) {
    const DAEMON: u8 = 3 << 3;
    if !is_root() || !USES_SYSLOG.load(Ordering::Relaxed) {
        return;
    }
    let (priority, pid) = (DAEMON | severity, std::process::id());
    let line = format!("<{priority}>gpu-hooks[{pid}]: {}", printable(message));
    // There is nowhere left to report this one.
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to(line.as_bytes(), "/dev/log")
    });
}

/// For a failure that the command goes on after.
pub trait OrWarn<T> {
    /// Logs the error after `consequence`.
    fn or_warn(self, consequence: impl Display) -> Option<T>;
}

impl<T, E: Display> OrWarn<T> for Result<T, E> {
    fn or_warn(self, consequence: impl Display) -> Option<T> {
        match self {
            Ok(value) => Some(value),
            Err(error) => {
                warn(&format!("{consequence}: {error:#}"));
                None
            }
        }
    }
}
