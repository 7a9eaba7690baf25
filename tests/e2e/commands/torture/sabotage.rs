//! Breaking a hook from outside, so that the product needs no switch for it.

use std::{
    os::unix::process::CommandExt,
    process::{Command, Stdio},
};

use nix::{
    libc,
    sys::{
        ptrace,
        wait::{WaitStatus, waitpid},
    },
    unistd::Pid,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Sabotage {
    None,
    NoLock,
    NoRestore,
    /// A quarantine for a passing fault is made to last.
    NoReturn,
}

/// Makes every flock(2) succeed at once without locking.
pub fn remove_lock(command: &mut Command) {
    let step =
        |code: u32, skip: u8, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_flock as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    // SAFETY: one prctl(2) after the fork, with a program that outlives the call.
    unsafe {
        command.pre_exec(move || {
            let program =
                libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            Ok(nix::errno::Errno::result(libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &program,
            ))
            .map(drop)?)
        })
    };
}

/// Kills `command` at the entry to or the exit from a system call with an effect, after letting
/// that many such moments pass. False if it ended first.
pub fn kill_after_effects(command: &mut Command, mut effects: usize) -> bool {
    // SAFETY: one ptrace(2) after the fork.
    unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) };
    #[expect(clippy::zombie_processes, reason = "it is waited for by pid")]
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let pid = Pid::from_raw(child.id() as i32);
    waitpid(pid, None).unwrap();
    ptrace::setoptions(pid, ptrace::Options::PTRACE_O_TRACESYSGOOD).unwrap();
    // Each write to a file, and each word to or from the driver, has one of these on either side.
    let telling = [
        libc::SYS_write,
        libc::SYS_sendto,
        libc::SYS_recvfrom,
        libc::SYS_flock,
        libc::SYS_fchmod,
        libc::SYS_clone,
        libc::SYS_exit_group,
    ];
    loop {
        ptrace::syscall(pid, None).unwrap();
        match waitpid(pid, None).unwrap() {
            WaitStatus::PtraceSyscall(_) => {
                let call = std::fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap();
                if telling.iter().any(|number| call.starts_with(&format!("{number} "))) {
                    if effects == 0 {
                        child.kill().unwrap();
                        waitpid(pid, None).unwrap();
                        return true;
                    }
                    effects -= 1;
                }
            }
            WaitStatus::Exited(..) => return false,
            _ => {}
        }
    }
}
