//! Wiring the hooks into a scheduler: a script that does it, and a check that it has been done.

pub mod check;
pub mod listing;
pub mod script;
pub mod site_scripts;
pub mod test_job;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::{listing::Listing, script::Script, test_job::TestJob};
use crate::{
    model::{
        cluster::ListedNode,
        config::Config,
        index_set::IndexSet,
        inventory::{Gpu, Inventory},
        lowered::Lowered,
        state::State,
        survey::{Level, Note},
        text::counted,
    },
    os::{affinity, command::Clients, process::Process, systemd},
};

/// What a scheduler's module supplies to `gpu-check setup`.
pub struct Wiring {
    /// On the command line, and the folder for its scripts.
    pub name: &'static str,
    pub aliases: &'static [&'static str],
    /// The options in [`Rules`] that no other scheduler takes.
    pub own_options: &'static [&'static str],
    pub listing: &'static Listing,
    pub script: fn(&Site) -> Result<Script>,
    /// The site's scripts that run before a job and can assign it GPUs.
    pub list_site_scripts: fn(&Site) -> Vec<PathBuf>,
    /// What a node tells the cluster's part: each resource, and how much of it there is.
    pub offers: fn(&Supply) -> Vec<(String, String)>,
    /// These two add what is wrong. An error means that the scheduler could not be asked.
    pub check_node: fn(&Site, &mut Vec<Note>) -> Result<()>,
    pub check_cluster: fn(&Site, &[ListedNode], &mut Vec<Note>) -> Result<()>,
    /// A script that runs a batch job to its end, and prints the job's exit code last.
    pub test_job: fn(&TestJob) -> String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Cluster,
    Node,
    /// The node's, and the cluster's as far as this node needs it.
    Both,
}

/// What a node has when it is well.
pub struct Supply<'a> {
    pub config: &'a Config,
    pub gpus: Vec<Gpu<'a>>,
    /// Where the scheduler's scripts are.
    pub glue: &'a Path,
    pub shared_logins: Option<u32>,
}

/// The scheduler's own rules that `setup` can write.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct Rules {
    /// Let only this Unix group use GPUs
    #[arg(long, value_name = "GROUP")]
    pub group: Option<String>,
    /// Let one user hold at most this many GPUs at a time
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub gpus_per_user: Option<u32>,
    /// Give a job this many cores with each GPU, on that GPU's socket
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub cores_per_gpu: Option<u32>,
    /// Grid Engine: keep this node for up to N jobs that share its GPUs, such as test logins
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub shared_logins: Option<u32>,
    /// PBS: use the classic prologue and epilogue in place of the hook
    #[arg(long)]
    pub classic: bool,
    /// Torque: its home directory
    #[arg(long, value_name = "DIR", default_value = "/var/spool/torque")]
    pub torque_home: PathBuf,
}

impl Rules {
    /// Those given of the options that are some scheduler's own.
    pub fn own_options(&self) -> impl Iterator<Item = &'static str> {
        let options =
            [("--shared-logins", self.shared_logins.is_some()), ("--classic", self.classic)];
        options.into_iter().filter(|(_, is_given)| *is_given).map(|(option, _)| option)
    }
}

/// The host that `setup` runs on.
pub struct Site<'a> {
    pub part: Part,
    pub host: String,
    pub config: &'a Config,
    /// Empty where the part needs none.
    pub inventory: &'a Inventory,
    pub state: &'a State,
    pub lowered: Lowered,
    pub rules: &'a Rules,
    pub clients: Clients<'a>,
    /// Where the three binaries are, and the options that every call of them needs.
    pub programs: PathBuf,
    pub options: Vec<String>,
    /// Where the scheduler's scripts go.
    pub glue: PathBuf,
    /// The hardware threads of each core, by socket. Empty if the node is not this machine.
    pub sockets: Vec<Vec<IndexSet>>,
}

/// `title` is the scheduler's name in messages.
pub fn script(title: &str, wiring: &Wiring, site: &Site) -> Result<String> {
    if site.part == Part::Both {
        ensure!(!site.gpus().is_empty(), "this node has no GPU to offer");
        site.rules.cores_per_gpu.map_or(Ok(()), |cores| site.check_cores(cores))?;
    }
    (wiring.script)(site)?.render(title, wiring, site)
}

impl Site<'_> {
    pub fn supply(&self) -> Supply<'_> {
        let (config, shared_logins) = (self.config, self.rules.shared_logins);
        Supply { config, gpus: self.gpus(), glue: &self.glue, shared_logins }
    }

    /// The GPUs that jobs may have when the node is well.
    pub fn gpus(&self) -> Vec<Gpu<'_>> {
        let is_excluded = |gpu: &Gpu| gpu.is_mig_parent() || self.config.excludes(&gpu.id);
        self.inventory.gpus().into_iter().filter(|gpu| !is_excluded(gpu)).collect()
    }

    /// The scheduler's limit on a hook: ours, and room for the scheduler's own margin.
    pub fn time_limit(&self) -> u32 {
        self.config.timeout_seconds + 30
    }

    pub fn cores_among(&self, cpus: &IndexSet) -> IndexSet {
        affinity::cores_among(&self.sockets, cpus)
    }

    fn check_cores(&self, wanted: u32) -> Result<()> {
        let gpus = self.gpus();
        for gpu in &gpus {
            ensure!(
                !gpu.card.cpus.is_empty(),
                "the driver does not say which cores are beside {}",
                gpu.id
            );
            let neighbours = gpus.iter().filter(|other| other.card.cpus == gpu.card.cpus).count();
            let (needed, cores) =
                (neighbours * wanted as usize, self.cores_among(&gpu.card.cpus).iter().count());
            ensure!(
                needed <= cores,
                "{wanted} cores a GPU do not fit: {} on the socket of {} x {wanted} = {needed} \
                 cores, and it has {cores}; the most is {}",
                counted(neighbours, "GPU"),
                gpu.id,
                cores / neighbours
            );
        }
        Ok(())
    }

    pub fn not_wired(&self, scheduler: &str, what: &str) -> Note {
        let fix = format!(
            "gpu-check setup {scheduler} --node | sh on the nodes, then the same with --cluster \
             on the head node"
        );
        Note::new(Level::Problem, "not_wired", format!("{what} does not run gpu-hooks.")).fix(fix)
    }

    /// If systemd would take the jobs that `daemon` starts out of their fences.
    pub fn undelegated(&self, scheduler: &str, daemon: &str) -> Option<Note> {
        if !self.config.fence {
            return None;
        }
        let daemon = Process::all().find(|it| it.name == daemon && it.has_our_host_name())?;
        let unit = systemd::undelegated_unit(daemon.id.pid, self.clients.deadline)?;
        let text = format!(
            "{unit} lacks Delegate=yes, so systemd may unfence jobs until the next node \
             check. They get UUIDs in place of indices."
        );
        let fix = format!(
            "run {} as a service, then: gpu-check setup {scheduler} --node | sh",
            daemon.name
        );
        Some(Note::new(Level::Warning, "delegate", text).fix(fix))
    }

    pub fn wrong_count(
        &self,
        offered: Option<usize>,
        expected: usize,
        fix: String,
    ) -> Option<Note> {
        let offered_text = offered.map_or("none".to_owned(), |count| count.to_string());
        let text = format!(
            "The scheduler counts {offered_text} on {}, and this node has {expected}.",
            self.host
        );
        // A site may hold some cards back on purpose.
        let is_lower = offered.is_some_and(|offered| (1..expected).contains(&offered));
        let level = if is_lower { Level::Note } else { Level::Problem };
        (offered != Some(expected)).then(|| Note::new(level, "count", text).fix(fix))
    }

    pub fn low_limit(&self, name: &str, limit: Option<u32>, margin: u32) -> Option<Note> {
        let limit = limit.filter(|limit| *limit <= self.config.timeout_seconds + margin)?;
        let text = format!(
            "{name} is {limit} s, so a hook can be killed before its own timeout of {} s.",
            self.config.timeout_seconds
        );
        Some(
            Note::new(Level::Warning, "time_limit", text)
                .fix(format!("set it to {}", self.time_limit())),
        )
    }

    /// `running` are the ids of the jobs here that the scheduler has given GPUs.
    pub fn without_grant<'a>(&self, running: impl Iterator<Item = &'a str>) -> Vec<Note> {
        let lacks_grant = |id: &&str| {
            self.config.enforce && self.state.grants.iter().all(|grant| grant.key.id != *id)
        };
        let note = |id| {
            let text = format!(
                "Job {id} runs here with GPUs but has no grant. It keeps the GPUs that it has opened \
                 or that its variables name, and any other can go to a new job."
            );
            Note::new(Level::Warning, "no_grant", text).fix(
                "if it finds its GPUs in another way, keep new jobs off the node until it ends",
            )
        };
        running.filter(lacks_grant).map(note).collect()
    }
}

/// Whether the script at `path` runs `command`. One that only root can read is assumed to.
pub fn runs(path: &str, command: &str) -> bool {
    match std::fs::read(path.trim()) {
        Ok(text) => String::from_utf8_lossy(&text).contains(command),
        Err(error) => error.kind() == std::io::ErrorKind::PermissionDenied,
    }
}

/// The value in a listing of `name = value` or `name value` lines.
pub fn setting<'a>(listing: &'a str, name: &str) -> Option<&'a str> {
    let value = |line: &'a str| {
        let (key, value) = line.trim().split_once([' ', '\t', '='])?;
        (key == name).then(|| value.trim_start_matches([' ', '\t', '=']))
    };
    listing.lines().find_map(value)
}
