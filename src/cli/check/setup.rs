//! `gpu-check setup`.

use std::{
    io::{self, IsTerminal},
    path::{Path, PathBuf, absolute},
};

use anyhow::{Context as _, Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use serde_json::json;

use super::{Common, Context, print};
use crate::{
    decide::node_notes,
    lifecycle::{bulletin, host::Host, survey},
    model::{
        bulletin::Bulletin,
        inventory::Inventory,
        survey::{Level, Note, Survey},
    },
    os::{affinity, command::Clients, files::Trust, system},
    report::SCHEMA,
    scheduler,
    scheduler::slurm,
    setup::{self, Part, Rules, Site, Supply, Wiring, check, script, test_job},
    store,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The scheduler on this node
    #[arg(value_parser = scheduler_names(), ignore_case = true, required_unless_present = "check")]
    scheduler: Option<String>,
    /// Only the part for the head node: resources, hooks and rules. It needs no GPU
    #[arg(long, requires = "scheduler", conflicts_with_all = ["node", "shared_logins"])]
    cluster: bool,
    /// Only the part that is the same on every node. It needs no rights in the scheduler
    #[arg(long, requires = "scheduler", conflicts_with_all = ["group", "gpus_per_user", "cores_per_gpu", "shared_logins"])]
    node: bool,
    /// Slurm: print the cluster's lines for files that come from a template, in place of a script
    #[arg(long, requires = "cluster", conflicts_with = "check")]
    snippet: bool,
    /// Check the configuration file and, if a scheduler is named, the live wiring
    #[arg(long)]
    check: bool,
    /// With --check: run a job for each kind of GPU, two at once, and one with none. Root runs them as USER
    #[arg(long, value_name = "USER", num_args = 0..=1, require_equals = true, requires_all = ["check", "scheduler"])]
    test_job: Option<Option<String>>,
    /// For the scripts: list the GPU nodes that the part is for
    #[arg(long, hide = true)]
    members: bool,
    /// For Slurm's script: publish this node's status, or take it away
    #[arg(long, hide = true)]
    announce: bool,
    #[arg(long, hide = true)]
    withdraw: bool,
    #[command(flatten)]
    rules: Rules,
}

fn spellings(wiring: &Wiring) -> PossibleValue {
    PossibleValue::new(wiring.name).aliases(wiring.aliases)
}

pub fn scheduler_names() -> PossibleValuesParser {
    PossibleValuesParser::new(scheduler::wirings().map(|(_, wiring)| spellings(wiring)))
}

pub fn scheduler_named(name: &str) -> Result<(&'static str, &'static Wiring)> {
    let found = scheduler::wirings().find(|(_, wiring)| spellings(wiring).matches(name, true));
    found.context("there is no such scheduler")
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<Level> {
    Ok(print_or_check(context, arguments).unwrap_or_else(|error| {
        if !(arguments.check || arguments.members || arguments.announce || context.json) {
            fail_the_pipe();
        }
        context.fail(&error, Level::Problem)
    }))
}

/// A shell that reads nothing would succeed.
pub fn fail_the_pipe() {
    if !io::stdout().is_terminal() {
        // The error itself comes next.
        let _ = print(script::FAILURE);
    }
}

fn print_or_check(context: &Context, arguments: &Arguments) -> Result<Level> {
    let Some(name) = &arguments.scheduler else {
        let config = store::load_config(context.common.config.as_deref(), Trust::default())?;
        let notes = check::of_commands(&config);
        return show(context, &notes, "The configuration is valid.");
    };
    let (title, wiring) = scheduler_named(name)?;
    let given = arguments.rules.own_options().chain(arguments.snippet.then_some("--snippet"));
    for option in given {
        if let Some((other, _)) =
            scheduler::wirings().find(|(_, other)| other.own_options.contains(&option))
        {
            ensure!(other == title, "{option} is for {other}");
        }
    }
    let mut host = context.open_read_only()?;
    let is_for_any_node =
        arguments.node && !(arguments.check || arguments.members || arguments.announce);
    let survey = (!arguments.cluster && !is_for_any_node).then(|| survey::take(&mut host));
    let survey = survey.filter(|survey| survey.expects_gpus);
    let part = match &survey {
        _ if arguments.node => Part::Node,
        Some(_) => Part::Both,
        None => Part::Cluster,
    };
    let inventory = if survey.is_some() { host.take_inventory()? } else { Inventory::default() };
    let site = Site {
        part,
        host: system::host_name(),
        config: &host.config,
        inventory: &inventory,
        state: &host.state()?,
        lowered: host.store.lowered.read()?,
        rules: &arguments.rules,
        clients: Clients { environment: &context.environment, deadline: host.deadline },
        glue: context.glue(wiring.name)?,
        sockets: if host.machine.is_simulated() { Vec::new() } else { affinity::sockets() },
        programs: trusted_programs()?,
        options: options_for_scripts(&context.common)?,
    };
    if arguments.check {
        let mut notes: Vec<Note> = survey.iter().flat_map(node_notes::of_trouble).collect();
        notes.extend(check::of_wiring(title, wiring, &site));
        if part != Part::Cluster {
            let trusted = [
                context.config_file(),
                &site.glue.join("script"),
                &site.programs.join("gpu-prolog"),
            ];
            notes.extend(check::of_files(site.config, &trusted, host.store.lasting()));
        }
        if let Some(user) = &arguments.test_job
            && Level::worst(&notes) < Level::Unknown
        {
            let user = user.as_deref().or(context.variable("SUDO_USER")).unwrap_or("nobody");
            notes.extend(test_job::run_all(wiring, &site, system::is_root().then_some(user))?);
        }
        return show(context, &notes, "The configuration is valid, and the hooks are wired in.");
    }
    if arguments.announce || arguments.withdraw {
        let bulletin =
            survey.map(|survey| Bulletin { held: None, ..bulletin::compose(&host, &survey) });
        slurm::setup::announce(&site, bulletin.as_ref())?;
    } else if arguments.members {
        print(&members(wiring, &site)?)?;
    } else if arguments.snippet {
        print(&slurm::setup::snippet(&site)?)?;
    } else {
        print(&setup::script(title, wiring, &site)?)?;
    }
    Ok(Level::Note)
}

fn members(wiring: &Wiring, site: &Site) -> Result<String> {
    let mut members = Vec::new();
    if site.part == Part::Cluster {
        let nodes = (wiring.listing.nodes)(&site.clients, site.config)?.into_iter();
        let with_gpus =
            nodes.filter_map(|it| Some((it.name, it.bulletin.filter(|it| it.total() > 0)?)));
        members.extend(with_gpus.map(|(name, bulletin)| (name, bulletin.offers)));
    } else if !site.gpus().is_empty() {
        members.push((site.host.clone(), (wiring.offers)(&site.supply())));
    }
    members.iter().map(|(name, offers)| Ok(script::member_line(name, offers)? + "\n")).collect()
}

/// What a node check adds to its bulletin for the cluster's part.
pub fn offers(
    context: &Context,
    scheduler: &str,
    host: &Host,
    survey: &Survey,
) -> Result<Vec<(String, String)>> {
    let (glue, gpus) = (&context.glue(scheduler)?, bulletin::offered(survey));
    let supply = Supply { config: &host.config, gpus, glue, shared_logins: None };
    Ok((scheduler_named(scheduler)?.1.offers)(&supply))
}

fn show(context: &Context, notes: &[Note], all_is_well: &str) -> Result<Level> {
    let level = Level::worst(notes);
    context.show(
        || json!({ "schema": SCHEMA, "notes": notes }),
        |screen| {
            if level == Level::Note {
                screen.line(all_is_well);
            }
            screen.notes(notes);
        },
    )?;
    Ok(level)
}

/// The folder of the three programs. A scheduler will run them as root from there.
fn trusted_programs() -> Result<PathBuf> {
    let folder = std::env::current_exe()?.parent().context("cannot find gpu-prolog")?.to_owned();
    for program in ["gpu-prolog", "gpu-epilog", "gpu-check"] {
        Trust::default().check_path(&folder.join(program))?;
    }
    Ok(folder)
}

/// This command's common options, in a form that holds in any working directory.
fn options_for_scripts(common: &Common) -> Result<Vec<String>> {
    // A library and a simulated node may be given by name, and not as a file.
    let file_or_name =
        |given: &Path| if given.exists() { absolute(given) } else { Ok(given.into()) };
    let values = [
        ("--config", common.config.as_deref().map(absolute)),
        ("--state-dir", common.state_dir.as_deref().map(absolute)),
        ("--nvml-library", common.nvml_library.as_deref().map(file_or_name)),
        ("--simulate", common.simulate.as_deref().map(Path::new).map(file_or_name)),
    ];
    let mut options = Vec::new();
    for (option, value) in values {
        if let Some(value) = value {
            options.extend([option.to_owned(), value?.display().to_string()]);
        }
    }
    Ok(options)
}
