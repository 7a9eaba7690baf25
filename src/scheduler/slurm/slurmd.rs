//! The slurmd of this node, and Slurm's programs as it would run them.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::{STEPD, check, controller, listing, roster};
use crate::{
    model::{
        drain::Service,
        ids::{ProcessId, SchedulerIndex},
        job::JobKey,
        roster::Roster,
        text::printable,
    },
    os::{
        command::{self, Clients},
        files::{self, Trust},
        process::{self, Process},
        system::{self, Environment},
    },
    scheduler::{
        allotter::{Daemon, RunState},
        daemon,
    },
    setup::setting,
};

const CONFIG_QUERY_TIMEOUT: Duration = Duration::from_secs(15);
/// How the reason begins on a node that we drained.
const OURS: &str = "gpu-hooks: ";
/// Where a slurmd that has no files of its own puts those that it has fetched.
pub const FETCHED_CONFIGURATION: &str = "/run/slurm/conf/slurm.conf";

pub struct Slurmd {
    node: String,
    process: ProcessId,
    programs: PathBuf,
    /// Root runs this installation already, so its owner is believed.
    trust: Trust,
    arguments: Vec<String>,
    /// `None` for Slurm's built-in path.
    configuration: Option<String>,
    library_path: Option<String>,
    is_inside_job: bool,
}

pub fn is_slurmd(process: &Process) -> bool {
    matches!(process.name.as_str(), "slurmd" | "slurmd-wlm") && process.is_started_by_root()
}

/// The value of an option such as `-f`, or `--conf`, in any of getopt's spellings.
fn option<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    arguments.iter().enumerate().find_map(|(at, word)| match word.strip_prefix(name)? {
        "" => arguments.get(at + 1).map(String::as_str),
        joined if name.starts_with("--") => joined.strip_prefix('='),
        joined => Some(joined),
    })
}

/// A reason as Slurm will keep it. It would take off a quote at the end.
fn worded(reason: &str) -> String {
    format!("{OURS}{:.400}", printable(reason).replace(['"', '\''], "")).trim_end().to_owned()
}

/// An admin who adds to our reason has made the drain theirs. Slurm adds ` : reboot issued`, and
/// shows who set it in brackets.
fn is_our_reason(shown: &str, ours: Option<&str>) -> bool {
    let Some(ours) = ours else {
        return shown.starts_with(OURS);
    };
    let rest = shown.strip_prefix(&worded(ours));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with(" [") || rest.starts_with(" : "))
}

/// Finds the daemon by root's own records. Only root's own commands get here, so `environment` is an
/// admin's.
fn find_registered_slurmd(node: &str, environment: &Environment) -> Result<Process> {
    let mut environment = environment.clone();
    environment.entry("PATH".to_owned()).or_insert(command::SYSTEM_PATH.to_owned());
    let clients =
        Clients { environment: &environment, deadline: Instant::now() + CONFIG_QUERY_TIMEOUT };
    let path = get_pid_file(&clients.output("scontrol", &["show", "config"])?, node)?;
    let find_slurmd = |pid: String| Process::find(pid.trim().parse().ok()?).filter(is_slurmd);
    let read_pid_file = || files::read_text(&path, 64, Some(Trust::default())).ok();
    // `slurmd --systemd` writes no pid file.
    let query_systemd =
        || clients.output("systemctl", &["show", "--value", "--property=MainPID", "slurmd"]).ok();
    (read_pid_file().and_then(find_slurmd))
        .or_else(|| query_systemd().and_then(find_slurmd))
        .with_context(|| format!("slurmd is not running, by {} and systemd", path.display()))
}

fn get_pid_file(configuration: &str, node: &str) -> Result<PathBuf> {
    let pattern = setting(configuration, "SlurmdPidFile").context("Slurm has no SlurmdPidFile")?;
    let host_name = system::host_name();
    Ok(pattern.replace("%n", node).replace("%h", host_name.split('.').next().unwrap_or("")).into())
}

/// What the controller knows of one node.
pub struct NodeRecord {
    /// In upper case, with its flags: `IDLE+DRAIN`.
    state: String,
    reason: String,
    pub comment: String,
    pub extra: String,
    gres_used: String,
}

impl Slurmd {
    /// Returns the daemon that started this process, or else the one in the pid file for `node`.
    /// `environment` is that of one of its scripts, or an admin's.
    pub fn find(node: &str, environment: &Environment) -> Result<Self> {
        let slurmd = match Process::this()?.ancestors().find(super::is_daemon) {
            Some(ancestor) => ancestor,
            None => find_registered_slurmd(node, environment)?,
        };
        let is_inside_job = slurmd.name == STEPD;

        let (arguments, mut its_own) =
            (slurmd.arguments(), slurmd.environment().unwrap_or_default());
        let configuration = (environment.get("SLURM_CONF").cloned())
            .or(option(&arguments, "-f").map(str::to_owned))
            .or(its_own.remove("SLURM_CONF"))
            .or(Path::new(FETCHED_CONFIGURATION)
                .exists()
                .then(|| FETCHED_CONFIGURATION.to_owned()));
        let program =
            fs::metadata(process::path(slurmd.id.pid, "exe")).context("slurmd has gone")?;
        Ok(Self {
            node: node.to_owned(),
            process: slurmd.id,
            programs: daemon::program_directory(&slurmd)?,
            trust: Trust { admin: Some(program.uid()) },
            library_path: its_own.remove("LD_LIBRARY_PATH"),
            arguments,
            configuration,
            is_inside_job,
        })
    }

    /// Returns the name on the daemon's command line.
    pub fn get_name_option(&self) -> Option<&str> {
        option(&self.arguments, "-N")
    }

    fn command(&self, program: &Path) -> Result<Command> {
        let mut command = command::trusted(program, self.trust)?;
        command.envs(self.configuration.iter().map(|path| ("SLURM_CONF", path)));
        command.envs(self.library_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
        command.env("SLURM_TIME_FORMAT", "%s");
        Ok(command)
    }

    /// The output of one of Slurm's clients.
    pub fn ask(&self, client: &str, arguments: &[&str], deadline: Instant) -> Result<String> {
        let program = self.programs.with_file_name("bin").join(client);
        command::output(self.command(&program)?.args(arguments), deadline)
    }

    /// The names in a list such as `node[01-04],head`, or in a list of files.
    pub fn expand(&self, list: &str, deadline: Instant) -> Result<Vec<String>> {
        if !list.contains('[') {
            return Ok(list.split(',').map(str::to_owned).collect());
        }
        // It would take a list that begins with a slash for the name of a file of lists.
        let names = self.ask("scontrol", &["show", "hostnames", &format!("x,{list}")], deadline)?;
        Ok(names.lines().skip(1).map(str::to_owned).collect())
    }

    /// `scontrol show node` would fetch every node of the cluster, and sinfo fetches only this one.
    pub fn query_node(&self, deadline: Instant) -> Result<NodeRecord> {
        let format =
            listing::format_of(&["StateComplete", "Reason", "Comment", "Extra", "GresUsed"]);
        let arguments = ["--noheader", "--all", "--Node", "--nodes", &self.node, &format];
        let output = self.ask("sinfo", &arguments, deadline)?;
        let row = listing::rows(&output)
            .pop()
            .with_context(|| format!("{} is in no partition", self.node))?;
        let [state, reason, comment, extra, gres_used] = row.map(str::to_owned);
        Ok(NodeRecord { state: state.to_ascii_uppercase(), reason, comment, extra, gres_used })
    }

    pub fn update_node(&self, changes: &[&str], deadline: Instant) -> Result<()> {
        let node = format!("nodename={}", self.node);
        self.ask("scontrol", &[&["update", &node], changes].concat(), deadline).map(drop)
    }
}

impl Daemon for Slurmd {
    fn node_name(&self) -> &str {
        &self.node
    }

    fn process(&self) -> ProcessId {
        self.process
    }

    fn can_be_asked(&self) -> bool {
        !self.is_inside_job
    }

    fn roster(&self, deadline: Instant) -> Result<Roster> {
        let mut slurmd = self.command(&self.programs.join("slurmd"))?;
        slurmd.args(["-G", "-N", &self.node]);
        // A dynamic node is described on its command line, and not in slurm.conf.
        slurmd.args(self.arguments.iter().filter(|word| *word == "-Z"));
        slurmd.args(option(&self.arguments, "--conf").map(|node| format!("--conf={node}")));
        let (output, log) = command::both_outputs(&mut slurmd, deadline)?;
        roster::parse(&(output + &log), |list| self.expand(list, deadline))
    }

    /// Only Slurm knows which files it includes, so this goes by those that look the part.
    fn files_changed(&self) -> Option<Timestamp> {
        let folder = Path::new(self.configuration.as_ref()?).parent()?;
        let inside = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
        let is_configuration = |entry: &fs::DirEntry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            ["conf", "gres", ".inc", ".d"].iter().any(|part| name.contains(part))
        };
        let mut paths: Vec<PathBuf> =
            inside(folder).filter(is_configuration).map(|it| it.path()).collect();
        paths.extend(paths.clone().iter().flat_map(|path| inside(path)).map(|it| it.path()));
        let changed =
            |file: fs::Metadata| Timestamp::new(file.ctime(), file.ctime_nsec() as i32).ok();
        paths.iter().filter_map(|path| changed(fs::metadata(path).ok()?)).max()
    }

    fn files_read(&self, deadline: Instant) -> Result<Timestamp> {
        let configuration = self.ask("scontrol", &["show", "config"], deadline)?;
        // From 23.11 it starts anew to read them. Before, that leaves no trace.
        ensure!(
            setting(&configuration, "SLURM_VERSION") >= Some("23.11"),
            "slurmd may not have read it; restart slurmd"
        );
        // It then either writes its pid file again, or has another pid and so no stored roster.
        let written =
            get_pid_file(&configuration, &self.node)?.metadata().and_then(|it| it.modified());
        Ok(written.unwrap_or(std::time::UNIX_EPOCH).try_into()?)
    }

    fn constrains_devices(&self, deadline: Instant) -> Result<bool> {
        Ok(check::is_fenced(&self.ask("scontrol", &["show", "config"], deadline)?))
    }

    fn list_allocated_gpus(&self, deadline: Instant) -> Result<Vec<SchedulerIndex>> {
        let gres_used = self.query_node(deadline)?.gres_used;
        controller::parse_gres_used(&gres_used)
            .with_context(|| format!("cannot parse GresUsed={gres_used}"))
    }

    fn query_run_state(&self, job: &JobKey, deadline: Instant) -> Result<RunState> {
        let record = controller::find_record(self, &job.id, deadline)?;
        let record =
            record.filter(|record| job.run.as_ref().is_none_or(|run| *run == record.restart_count));
        Ok(match record.as_ref().map(|record| record.state.as_str()) {
            Some("SUSPENDED" | "STOPPED") => RunState::Suspended,
            Some("RUNNING" | "CONFIGURING" | "COMPLETING" | "RESIZING" | "SIGNALING") => {
                RunState::Running
            }
            _ => RunState::Ended,
        })
    }

    fn name_of(&self, job: &str, deadline: Instant) -> Result<String> {
        Ok(controller::record(self, job, deadline)?.name)
    }

    /// By the state first, since some versions keep the reason of a node that is back in.
    fn service(&self, our_reason: Option<&str>, deadline: Instant) -> Result<Service> {
        let NodeRecord { state, reason, .. } = self.query_node(deadline)?;
        let has = |flag: &str| state.split('+').any(|it| it.trim_end_matches('*') == flag);
        let is_ours = is_our_reason(&reason, our_reason);
        Ok(if state.contains("REBOOT") {
            Service::Rebooting
        } else if has("DRAIN") && is_ours && our_reason.is_none() {
            Service::DrainedAndForgotten(reason)
        } else if has("DRAIN") && is_ours {
            Service::DrainedByUs
        } else if has("DRAIN") || has("DOWN") || has("FAIL") {
            Service::OutOtherwise
        } else {
            Service::In
        })
    }

    fn drain(&self, reason: &str, deadline: Instant) -> Result<()> {
        self.update_node(&["state=drain", &format!("reason={}", worded(reason))], deadline)
    }

    fn blame_site(&self, deadline: Instant) -> Result<()> {
        let reason = "reason=Epilog error, and see gpu-check health";
        self.update_node(&["state=drain", reason], deadline)
    }

    fn undrain(&self, deadline: Instant) -> Result<()> {
        self.update_node(&["state=undrain"], deadline)
    }
}
