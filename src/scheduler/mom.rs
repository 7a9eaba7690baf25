//! What Torque and PBS have in common. Each has a daemon on the node called pbs_mom.

use super::{
    adapter::{Exit, ExitCodes, Invocation, hosts_in_file},
    daemon,
};
use crate::{
    model::job::Anchor,
    os::{process::Process, system::Environment},
};

pub const DAEMON: &str = "pbs_mom";

const REQUEUED: &str = "Requeued, unless it is interactive.";

/// Of a prologue on the job's first node.
pub const EXIT_CODES: ExitCodes = ExitCodes {
    busy: Exit::meaning(2, REQUEUED),
    refused: Exit::new(1),
    fault: Exit::meaning(2, REQUEUED),
};

/// A job starts in a fork of the daemon, which runs the hook and then becomes the job. That fork
/// leads a session, or for `qsub -I` is the child of one that does. The daemon itself is never an
/// anchor.
pub fn forked_for_job() -> Option<Anchor> {
    let fork = daemon::ancestor(DAEMON).ok()?;
    let mut forks =
        [fork.clone()].into_iter().chain(fork.ancestors()).take_while(|it| it.name == fork.name);
    forks.find(Process::leads_session)?;
    forks.next().map(|_daemon| fork.as_anchor())
}

/// Returns true for an id such as `4711`, `4711.head` or `19[1].head.example`.
pub fn is_job_id(word: &str) -> bool {
    let number = without_server(word);
    number.starts_with(|character: char| character.is_ascii_digit())
        && number.bytes().all(|byte| byte.is_ascii_digit() || b"[]-".contains(&byte))
}

/// Returns the arguments that pbs_mom passed to a prologue or epilogue with this command line.
/// They follow the script's path, and begin with the job's id, user and group.
pub fn find_hook_operands(command_line: &[String]) -> Option<&[String]> {
    let is_start = |[path, id, _user, _group]: &[String; 4]| path.contains('/') && is_job_id(id);
    let script_index = command_line.array_windows().position(is_start)?;
    Some(&command_line[script_index + 1..])
}

/// `19[1]` for `19[1].head.example`.
pub fn without_server(id: &str) -> &str {
    id.split_once('.').map_or(id, |(number, _)| number)
}

/// Both set `PBS_JOBID`, and only Torque sets any of these.
pub fn is_torques(environment: &Environment) -> bool {
    ["PBS_VERSION", "PBS_GPUFILE", "PBS_NUM_NODES"]
        .iter()
        .any(|name| environment.contains_key(*name))
}

pub fn hosts(environment: &Environment) -> Vec<String> {
    hosts_in_file(environment, "PBS_NODEFILE")
}

/// An epilogue's tenth argument is the exit status, of the job or else of its shell.
pub fn was_killed(invocation: &Invocation) -> bool {
    invocation.operands.get(9).is_some_and(|status| status == "265" || status == "137")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hook_operands_are_found_only_in_a_prologue_or_epilogue() {
        for (command_line, expected) in [
            ("/bin/sh /mom_priv/prologue 12.head ada staff", Some("12.head ada staff")),
            ("/bin/csh -f /mom_priv/epilogue 19[1].a.b ada 7 x", Some("19[1].a.b ada 7 x")),
            ("/mom_priv/prologue 12 ada staff", Some("12 ada staff")),
            ("/bin/sh /usr/sbin/node-check 5", None),
            ("/opt/pbs/bin/pbs_python --hook -i /in -e 511 -r /resources /site.PY", None),
            ("-bash", None),
        ] {
            let words: Vec<String> = command_line.split(' ').map(str::to_owned).collect();
            let operands = find_hook_operands(&words).map(|operands| operands.join(" "));
            assert_eq!(operands.as_deref(), expected, "{command_line}");
        }
    }
}
