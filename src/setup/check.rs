//! What `setup --check` asks under every scheduler.

use std::{collections::BTreeSet, os::unix::fs::MetadataExt, path::Path};

use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use super::{
    Part, Site, Wiring,
    site_scripts::{Hooks, find_conflicts},
};
use crate::{
    model::{
        cluster::ListedNode,
        config::Config,
        survey::{Level, Note},
        text::{first_few, printable},
    },
    os::files::Trust,
};

/// `title` is the scheduler's name in messages.
pub fn of_wiring(title: &str, wiring: &Wiring, site: &Site) -> Vec<Note> {
    let mut notes = Vec::new();
    let asked = if site.part == Part::Cluster {
        (wiring.listing.nodes)(&site.clients, site.config).and_then(|mut nodes| {
            nodes.retain(ListedNode::has_gpus);
            notes.extend(of_nodes(wiring, &nodes));
            (wiring.check_cluster)(site, &nodes, &mut notes)
        })
    } else {
        (wiring.check_node)(site, &mut notes)
    };
    if let Err(error) = asked {
        let text = format!("Cannot ask {title}: {error:#}.");
        notes.push(Note::new(Level::Unknown, "unreachable", text));
    }
    let has_hooks = notes.iter().all(|note| !["not_wired", "queue_hooks"].contains(&note.code));
    notes.extend(check_site_scripts(
        wiring,
        site,
        if has_hooks { Hooks::Installed } else { Hooks::NotInstalled },
    ));
    let gpus = site.inventory.gpus();
    let excluded = site.config.exclude.iter().filter(|_| site.part != Part::Cluster);
    for name in excluded.filter(|name| !gpus.iter().any(|gpu| name.covers(&gpu.id))) {
        let text = format!("`exclude` lists {name}, which is not on this node.");
        notes.push(Note::new(Level::Note, "exclude", text));
    }
    if !site.config.enforce {
        let text = "`enforce = false`: the hooks only log what they would do.";
        notes.push(Note::new(Level::Note, "watching", text));
    }
    notes
}

/// Returns a problem for each of the site's scripts that assigns GPUs, or that cannot be searched
/// before the first installation on a cluster.
pub fn check_site_scripts(wiring: &Wiring, site: &Site, hooks: Hooks) -> Vec<Note> {
    let scripts = (wiring.list_site_scripts)(site);
    let is_first_installation =
        site.part == Part::Cluster && !site.glue.join("undo-cluster").exists();
    let mut notes = Vec::new();
    for path in scripts.iter().filter(|path| is_first_installation && !path.exists()) {
        let text = format!(
            "The scheduler runs {}, which is not on this host, so it may assign GPUs itself.",
            printable(&path.to_string_lossy())
        );
        let fix = "copy it from a GPU node to the same path here";
        notes.push(Note::new(Level::Problem, "site_script_unread", text).fix(fix));
    }
    notes.extend(find_conflicts(scripts, hooks));
    notes
}

/// One note for all the nodes that fail `test`.
pub fn for_nodes(
    nodes: &[ListedNode],
    test: impl Fn(&ListedNode) -> bool,
    note: impl FnOnce(String) -> Note,
) -> Option<Note> {
    let names: Vec<&str> = nodes.iter().filter(|node| test(node)).map(|node| &*node.name).collect();
    (!names.is_empty()).then(|| note(first_few(&names, 8)))
}

fn of_nodes(wiring: &Wiring, nodes: &[ListedNode]) -> Vec<Note> {
    let fix = format!("gpu-check setup {} --node | sh there, then --cluster here", wiring.name);
    if nodes.is_empty() {
        return vec![Note::new(Level::Problem, "no_nodes", "No node has reported a GPU.").fix(fix)];
    }
    let is_mute = |node: &ListedNode| node.bulletin.is_none() && node.closed.is_none();
    let is_uncounted = |node: &ListedNode| node.counted == Some(0) && node.sick() == Some(0);
    let is_overcounted = |node: &ListedNode| node.counted > Some(node.total());
    let mut notes = Vec::from_iter(for_nodes(nodes, is_mute, |names| {
        let text =
            format!("The node check has not reported from {names}. It can take two minutes.");
        Note::new(Level::Warning, "no_report", text).fix(&fix)
    }));
    notes.extend(for_nodes(nodes, is_uncounted, |names| {
        let text = format!("The scheduler counts none of the GPUs of {names}.");
        Note::new(Level::Problem, "count", text).fix(&fix)
    }));
    notes.extend(for_nodes(nodes, is_overcounted, |names| {
        let text = format!("The scheduler counts more GPUs than there are on {names}.");
        Note::new(Level::Warning, "count", text)
            .fix(format!("there: gpu-check setup {} --check", wiring.name))
    }));
    if nodes.iter().all(|node| node.usable() == 0) && notes.is_empty() {
        let text = "No node has a GPU in service.";
        notes.push(Note::new(Level::Problem, "none_usable", text).fix("see why: gpu-check nodes"));
    }
    notes
}

pub fn of_commands(config: &Config) -> Vec<Note> {
    let commands = [
        ("deep_check", &config.deep_check, "no GPU can leave quarantine"),
        ("on_event", &config.on_event, "nobody is told of a fault"),
    ];
    let mut notes = Vec::new();
    for (key, line, consequence) in commands {
        if let Some(Err(error)) = line.as_ref().map(|it| Trust::default().check_path(&it.program.0))
        {
            let text = format!("`{key}` can't run, so {consequence}: {error:#}.");
            notes.push(Note::new(Level::Warning, key, text));
        }
    }
    notes
}

/// `trusted` are the files that root reads or runs, beside those that `config` names. `lasting` is
/// the folder for what has to outlive a reboot.
pub fn of_files(config: &Config, trusted: &[&Path], lasting: &Path) -> Vec<Note> {
    let mut notes = of_commands(config);
    let commands = config.deep_check.iter().chain(&config.on_event).map(|line| &*line.program.0);
    let paths: Vec<&Path> = trusted.iter().copied().chain(commands).chain([lasting]).collect();
    let real_paths: Vec<_> = paths.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let all = paths.iter().copied().chain(real_paths.iter().map(|path| &**path));
    let folders: BTreeSet<&Path> = all.flat_map(|path| path.ancestors().skip(1)).collect();
    notes.extend(folders.into_iter().filter_map(of_folder));

    if let Some(existing) = lasting.ancestors().find(|path| path.exists())
        && statfs(existing).is_ok_and(|disk| disk.filesystem_type() == TMPFS_MAGIC)
    {
        let text = format!(
            "{} is in memory, so a reboot loses quarantines and history.",
            lasting.display()
        );
        notes.push(
            Note::new(Level::Note, "volatile_state", text)
                .fix("mount a disk there, one for each node"),
        );
    }
    notes
}

/// Whoever can write a folder can replace what is in it, unless the folder is sticky.
fn of_folder(folder: &Path) -> Option<Note> {
    let (metadata, name) = (folder.metadata().ok()?, folder.display());
    let fix = if metadata.uid() != 0 {
        format!("chown root {name}")
    } else if metadata.mode() & 0o022 != 0 && metadata.mode() & 0o1000 == 0 {
        format!("chmod go-w {name}")
    } else {
        return None;
    };
    let text =
        format!("Others than root can write {name}, and so replace a file that root trusts.");
    Some(Note::new(Level::Problem, "untrusted_folder", text).fix(fix))
}
