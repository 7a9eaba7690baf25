//! `setup slurm --check`.

use std::path::Path;

use anyhow::{Result, ensure};

use super::{
    conf::{Conf, Version},
    listing::LISTING,
    plan::{Files, Kept, SCRIPTS, TIME_LIMITS, has_pyxis, values_in},
    setup::node_name,
    slurmd::Slurmd,
};
use crate::{
    model::{
        cluster::ListedNode,
        inventory::Gpu,
        roster::{Device, Roster},
        survey::{Level, Note},
        text::joined,
    },
    os::system,
    scheduler::allotter::Daemon,
    setup::{Part, Site, check::for_nodes, runs, setting},
};

pub fn of_cluster(site: &Site, nodes: &[ListedNode], notes: &mut Vec<Note>) -> Result<()> {
    let configuration = site.clients.output("scontrol", &["show", "config"])?;
    let is_wired = |(key, name): &(&str, &str)| {
        *key == "TaskProlog"
            || values_in(&configuration, key)
                .iter()
                .any(|path| site.glue.join(name) == Path::new(path))
    };
    let unwired = SCRIPTS.iter().filter(|script| !is_wired(script));
    notes.extend(not_wired(site, unwired.map(|(key, _)| *key).collect()));
    let is_for_our_script = |node: &ListedNode| {
        node.closed
            .as_ref()
            .is_some_and(|it| it.reason.starts_with("Prolog error") || it.reason == "Epilog error")
    };
    notes.extend(for_nodes(
        &(LISTING.nodes)(&site.clients, site.config)?,
        is_for_our_script,
        |names| {
            let text = format!(
                "The Prolog or Epilog has failed on {names}, as where the node's part is missing."
            );
            Note::new(Level::Problem, "script_failed", text)
                .fix("there: gpu-check setup slurm --node --check")
        },
    ));
    // A node with no GPU runs our scripts too.
    if Slurmd::find(&node_name(site), site.clients.environment).is_ok() {
        if is_wired(&SCRIPTS[0]) && !site.glue.join(SCRIPTS[0].1).exists() {
            let text = format!(
                "{} is missing here, so this node's next job drains it.",
                site.glue.display()
            );
            notes.push(
                Note::new(Level::Problem, "not_wired", text)
                    .fix("gpu-check setup slurm --node | sh"),
            );
        }
        of_chains(site, notes)?;
    }
    of_settings(site, &configuration, nodes, notes)
}

/// `keys` are the settings under which the controller runs no script of ours.
fn not_wired(site: &Site, keys: Vec<&str>) -> Vec<Note> {
    let files_have_it = || {
        let conf = Conf::read(&Files::read(site).ok()?.path, Version::AsItIs, "").ok()?;
        let is_ours = |path: &&str| {
            Path::new(path).starts_with(&site.glue)
                && (site.part == Part::Cluster || Path::new(path).exists())
        };
        keys.iter().all(|key| conf.all(key).iter().any(is_ours)).then_some(())
    };
    if !keys.is_empty() && files_have_it().is_some() {
        let text = "slurm.conf has our lines, but the controller has not read them.";
        return vec![
            Note::new(Level::Problem, "not_in_effect", text)
                .fix("restart slurmctld and every slurmd"),
        ];
    }
    keys.iter().map(|key| site.not_wired("slurm", key)).collect()
}

/// What holds wherever it is asked. `nodes` are those to look at.
fn of_settings(
    site: &Site,
    configuration: &str,
    nodes: &[ListedNode],
    notes: &mut Vec<Note>,
) -> Result<()> {
    for name in TIME_LIMITS {
        let limit = setting(configuration, name).and_then(|it| it.split(' ').next()?.parse().ok());
        notes.extend(site.low_limit(name, limit, 0));
    }
    let is_invalid =
        |node: &ListedNode| node.closed.as_ref().is_some_and(|it| it.state.starts_with("inval"));
    notes.extend(for_nodes(nodes, is_invalid, |names| {
        Note::new(
            Level::Problem,
            "invalid",
            format!("Slurm finds that {names} is not as slurm.conf describes it."),
        )
        .fix("see the reason with sinfo -R, mend it, and restart slurmd")
    }));
    let partitions = site.clients.output("sinfo", &["--noheader", "--all", "--format=%R %g"])?;
    let is_for_all = |name: &String| partitions.lines().any(|line| line == format!("{name} all"));
    let is_bypassed = |node: &ListedNode| {
        node.queues.iter().any(|it| it == "gpu" && !is_for_all(it))
            && node.queues.iter().any(is_for_all)
    };
    notes.extend(for_nodes(nodes, is_bypassed, |names| {
        let text =
            format!("Partition gpu is for one group, but anyone can use {names} through another.");
        Note::new(Level::Warning, "group_bypassed", text)
            .fix("take the GPU nodes out of the other partitions")
    }));
    let checked = setting(configuration, "HealthCheckNodeState").unwrap_or("ANY");
    let has = |state| checked.split(',').any(|it| it == state);
    if !(has("ANY") || has("ALLOC") && has("MIXED")) {
        let text =
            "The health check skips busy nodes, so no job is sampled and no idle GPU is noticed.";
        notes.push(
            Note::new(Level::Note, "unsampled", text).fix("HealthCheckNodeState=ANY in slurm.conf"),
        );
    }
    if !is_fenced(configuration) {
        let text = "Slurm does not fence jobs, so one that ignores its variables can use any GPU.";
        let fix = "TaskPlugin=task/cgroup in slurm.conf, and ConstrainDevices=yes in cgroup.conf";
        notes.push(Note::new(Level::Note, "unfenced", text).fix(fix));
    }
    Ok(())
}

pub fn is_fenced(configuration: &str) -> bool {
    setting(configuration, "TaskPlugin").is_some_and(|it| it.contains("cgroup"))
        && setting(configuration, "ConstrainDevices") == Some("yes")
}

/// The node's part has linked the site's scripts as slurm.conf named them then.
fn of_chains(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let files = Files::read(site)?;
    for (key, name) in SCRIPTS {
        let link = site.glue.join(format!("site-{name}"));
        let is_lost = match files.kept(site, key)? {
            Kept::Linked(path) if path.is_empty() || Path::new(&path).starts_with(&site.glue) => {
                false
            }
            Kept::Linked(path) | Kept::Matched(path) => link
                .read_link()
                .map_or(!runs(&link.to_string_lossy(), &path), |to| to != Path::new(&path)),
            Kept::Beside | Kept::Instead => false,
        };
        if is_lost && site.glue.join(name).exists() {
            let text = format!("Our {key} would not run the site's own on this node.");
            notes.push(
                Note::new(Level::Problem, "site_script", text)
                    .fix("gpu-check setup slurm --node | sh"),
            );
        }
    }
    Ok(())
}

pub fn of_node(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let (configuration, node) =
        (site.clients.output("scontrol", &["show", "config"])?, node_name(site));
    let is_wired =
        |key, program| values_in(&configuration, key).iter().any(|path| runs(path, program));
    let hooks =
        [("Prolog", "gpu-prolog"), ("Epilog", "gpu-epilog"), ("HealthCheckProgram", "gpu-check")];
    let unwired = hooks.into_iter().filter(|(key, program)| !is_wired(key, program));
    notes.extend(not_wired(site, unwired.map(|(key, _)| key).collect()));
    let mut nodes = (LISTING.nodes)(&site.clients, site.config)?;
    nodes.retain(|it| it.name == node);
    of_settings(site, &configuration, &nodes, notes)?;
    of_chains(site, notes)?;
    if site.inventory.cards.is_empty() {
        return Ok(());
    }

    ensure!(system::is_root(), "only root can ask this node's slurmd; or add --cluster");
    let slurmd = Slurmd::find(&node, site.clients.environment)?;
    let roster = slurmd.roster(site.clients.deadline)?;
    notes.extend(of_roster(site, &roster));
    if !is_wired("TaskProlog", "gpu-check") {
        notes.push(without_task_prolog(site, &roster, &configuration));
    } else if has_pyxis(site) {
        let text = "pyxis looks for TaskProlog inside each container, so no container starts.";
        notes.push(
            Note::new(Level::Problem, "pyxis", text).fix("gpu-check setup slurm --cluster | sh"),
        );
    }

    let jobs = site.clients.output(
        "squeue",
        &[
            "--noheader",
            "--all",
            "--states=running",
            "--nodelist",
            &node,
            "--Format=JobID:40,tres-per-node:200,tres-alloc:200",
        ],
    )?;
    notes.extend(site.without_grant(
        jobs.lines().filter(|line| line.contains("gpu")).filter_map(|line| line.split(' ').next()),
    ));
    Ok(())
}

fn of_roster(site: &Site, roster: &Roster) -> Vec<Note> {
    let (mut notes, gpus) = (Vec::new(), site.gpus());
    if !roster.has_nvidia() {
        let fix = format!(
            "set Gres=gpu:{} for {} in slurm.conf, and list them in gres.conf",
            gpus.len(),
            node_name(site)
        );
        return Vec::from_iter(site.wrong_count(None, gpus.len(), fix));
    }
    for entry in roster.0.iter().filter(|entry| entry.is_unmatched(&gpus)) {
        let files = joined(entry.files.iter().map(|file| file.display()), ",");
        let text = if site.inventory.gpus().iter().any(|gpu| entry.is(gpu)) {
            format!("Slurm hands out {files}, which is excluded, so the node drains.")
        } else {
            format!("Slurm hands out {files}, which is absent, in MIG mode or not one GPU.")
        };
        notes.push(Note::new(Level::Problem, "gres", text).fix("take it out of gres.conf"));
    }
    for gpu in gpus.iter().filter(|gpu| roster.entry_of(gpu).is_none()) {
        let text = format!("Slurm has not been told of {}, so any job can use it.", gpu.id);
        notes.push(
            Note::new(Level::Note, "count", text).fix("list it in gres.conf, or under `exclude`"),
        );
    }
    notes
}

/// Tasks then keep Slurm's numbers, which CUDA counts along the cards that they can open.
fn without_task_prolog(site: &Site, roster: &Roster, configuration: &str) -> Note {
    let is_fenced = is_fenced(configuration);
    let cards: Vec<Gpu> = site.inventory.whole_cards().collect();
    let is_listed = |card: &Gpu| roster.entry_of(card).is_some();
    let is_cudas_number =
        |(at, card): (usize, &Gpu)| roster.0.get(at).is_some_and(|it| it.is(card));
    let has_nvidia_after =
        |at: usize| roster.0.iter().skip(at).any(|it| it.device != Device::OtherVendor);
    let is_right = cards.iter().enumerate().all(|(at, card)| {
        // With AutoDetect, Slurm names an instance by its UUID.
        card.card.mig.is_some()
            || (is_fenced && is_listed(card))
            || is_cudas_number((at, card))
            || !has_nvidia_after(at)
    });
    if is_right {
        let text = "TaskProlog does not run gpu-hooks, so tasks get only Slurm's own variables.";
        return Note::new(Level::Note, "no_task_prolog", text);
    }
    let text = "TaskProlog does not run gpu-hooks, and Slurm's numbers are not CUDA's. \
                So a job can use another card than the one that was checked for it.";
    Note::new(Level::Problem, "numbering", text)
        .fix("list every card in gres.conf, and in PCI order unless ConstrainDevices=yes")
}
