//! Preloaded into a hook, this appends to `lock-times` in its working directory how many
//! microseconds it held `state.lock` each time.

#![allow(clippy::missing_safety_doc)]

use std::{ffi::c_int, fs, io::Write, sync::Mutex, time::Instant};

use nix::libc;

static HELD: Mutex<Option<(c_int, Instant)>> = Mutex::new(None);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn flock(fd: c_int, operation: c_int) -> c_int {
    let is_state =
        fs::read_link(format!("/proc/self/fd/{fd}")).is_ok_and(|path| path.ends_with("state.lock"));
    // SAFETY: the caller's own call.
    let result = unsafe { libc::syscall(libc::SYS_flock, fd, operation) };
    if is_state {
        *HELD.lock().unwrap() = Some((fd, Instant::now()));
    }
    result as c_int
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn close(fd: c_int) -> c_int {
    let held =
        HELD.lock().unwrap().take_if(|(held, _)| *held == fd).map(|(_, since)| since.elapsed());
    // SAFETY: the caller's own call.
    let result = unsafe { libc::syscall(libc::SYS_close, fd) };
    if let Some(held) = held {
        let mut log = fs::File::options().append(true).create(true).open("lock-times").unwrap();
        log.write_all(format!("{}\n", held.as_micros()).as_bytes()).unwrap();
    }
    result as c_int
}
