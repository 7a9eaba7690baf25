//! Slurm: Prolog, Epilog, TaskProlog, the health check, gres.conf and a partition.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use anyhow::{Result, ensure};

use super::{
    check,
    conf::{Edits, is_marker, uncomment_site_line},
    gres_plan::{GresPlan, Planned},
    listing::{self, LISTING, LONGEST_BULLETIN},
    plan::Files,
    slurmd::Slurmd,
};
use crate::{
    model::{
        bulletin::{Bulletin, Cards},
        text::joined,
    },
    os::affinity,
    setup::{
        Part, Site, Wiring,
        script::{Script, glue, plain, shell_word},
        test_job::TestJob,
    },
};

pub static WIRING: Wiring = Wiring {
    name: "slurm",
    aliases: &[],
    own_options: &["--snippet"],
    listing: &LISTING,
    script,
    list_site_scripts,
    offers: |_| Vec::new(),
    check_node: check::of_node,
    check_cluster: check::of_cluster,
    test_job,
};

/// The name that Slurm has for this host.
pub(super) fn node_name(site: &Site) -> String {
    let short = site.host.split('.').next().unwrap_or_default();
    let aliases = site.clients.output("scontrol", &["show", "aliases", short]).unwrap_or_default();
    let name = aliases.split_whitespace().next().unwrap_or(short);
    let slurmd = Slurmd::find(name, site.clients.environment).ok();
    slurmd.as_ref().and_then(Slurmd::get_name_option).unwrap_or(name).to_owned()
}

/// With no bulletin, it takes the node's away.
pub fn announce(site: &Site, bulletin: Option<&Bulletin>) -> Result<()> {
    let slurmd = Slurmd::find(&node_name(site), site.clients.environment)?;
    let text = bulletin.map(|bulletin| bulletin.to_text(LONGEST_BULLETIN)).unwrap_or_default();
    listing::publish(&slurmd, &text, site.clients.deadline)
}

#[derive(Default)]
struct Plan {
    edits: Edits,
    advice: Vec<String>,
    gres: Planned,
}

fn members(site: &Site, advice: &mut Vec<String>) -> BTreeMap<String, Vec<Cards>> {
    let nodes = (LISTING.nodes)(&site.clients, site.config).unwrap_or_else(|error| {
        advice.push(format!(
            "No node's report could be read, so no Gres is added for it: {error:#}."
        ));
        Vec::new()
    });
    let with_cards = nodes.into_iter().filter_map(|it| Some((it.name, it.bulletin?.cards)));
    let mut members: BTreeMap<_, _> = with_cards.filter(|(_, cards)| !cards.is_empty()).collect();
    if site.part == Part::Both {
        let cores = |cpus: &_| affinity::cores_among(&site.sockets, cpus);
        members.insert(node_name(site), Cards::of(&site.gpus(), &cores));
    }
    members
}

fn plan(site: &Site, files: &Files) -> Result<Plan> {
    ensure!(
        !files.is_fetched(),
        "this node fetches its slurm.conf; use --node here, and --cluster on the controller"
    );
    files.compare_with_controller(site)?;
    let (mut edits, mut advice) = (Edits::default(), Vec::new());
    let members = members(site, &mut advice);
    files.wire(site, &mut edits, &mut advice)?;
    let gres = GresPlan { site, files, members, edits: &mut edits, advice: &mut advice }.plan()?;
    if gres.changes_counts {
        advice.push(
            "Once Slurm counts a node's GPUs, a job there gets only those that it asks for."
                .to_owned(),
        );
    } else if gres.gpu_nodes.is_empty() {
        advice.push(
            "No node has reported a GPU. Run the node's part on them, and then this again."
                .to_owned(),
        );
    }

    let rules = [
        site.rules
            .group
            .as_deref()
            .map(plain)
            .transpose()?
            .map(|group| format!("AllowGroups={group}")),
        site.rules.cores_per_gpu.map(|cores| format!("DefCpuPerGPU={cores}")),
    ];
    let (rules, nodes) = (joined(rules.iter().flatten(), " "), gres.gpu_nodes.join(","));
    if !rules.is_empty() && files.conf.all("PartitionName").contains(&"gpu") {
        advice.push(format!(
            "Partition gpu exists. Make sure that it has the GPU nodes, and: {rules}"
        ));
    } else if !rules.is_empty() && !nodes.is_empty() {
        edits.append(&files.path, vec![format!("PartitionName=gpu Nodes={nodes} {rules}")]);
        advice.push(
            "GPU jobs now go to partition gpu. Take the GPU nodes out of the other partitions."
                .to_owned(),
        );
    }
    Ok(Plan { edits, advice, gres })
}

pub fn snippet(site: &Site) -> Result<String> {
    ensure!(
        site.rules.gpus_per_user.is_none(),
        "--gpus-per-user is set in accounting, and in no file"
    );
    let Plan { edits, advice, .. } = plan(site, &Files::read(site)?)?;
    let remarks: String =
        advice.iter().flat_map(|it| it.lines()).map(|line| format!("# {line}\n")).collect();
    Ok(edits.snippet()? + &remarks)
}

fn script(site: &Site) -> Result<Script> {
    let files = Files::read(site)?;
    let (mut functions, mut variables) = (String::new(), Vec::new());
    if site.part != Part::Cluster {
        functions += &format!("chain_sites_scripts() {{\n{}\n}}\n\n", files.chains(site)?);
    }
    if site.part != Part::Node {
        let Plan { edits, advice, gres } = plan(site, &files)?;
        let echoes: String =
            advice.iter().map(|text| format!("printf '%s\\n' {}\n", shell_word(text))).collect();
        functions += &format!(
            "edits() {{\ncat <<'END_OF_EDITS'\n{}END_OF_EDITS\n}}\n\nadvice() {{\n{echoes}:\n}}\n",
            edits.table()?
        );
        // Those that have our lines now, and those that will.
        let mut paths: BTreeSet<_> =
            files.conf.files.iter().filter(|path| has_our_lines(path)).cloned().collect();
        paths.extend(edits.files().chain(gres.files));
        let paths: Vec<String> = paths
            .iter()
            .map(|it| Ok(plain(&it.to_string_lossy())?.to_owned()))
            .collect::<Result<_>>()?;
        let needs_restart = if gres.changes_counts { "yes" } else { "" };
        variables.extend([("files", paths.join(" ")), ("needs_restart", needs_restart.to_owned())]);
    }
    let scripts = [
        glue!("slurm", "prolog"),
        glue!("slurm", "epilog"),
        glue!("slurm", "task-prolog"),
        glue!("slurm", "health"),
    ];
    Ok(Script {
        variables,
        glue: scripts.to_vec(),
        functions,
        steps: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/setup/slurm.sh")),
    })
}

fn has_our_lines(path: &std::path::Path) -> bool {
    let bytes = std::fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes)
        .lines()
        .any(|line| uncomment_site_line(line).is_some() || is_marker(line, "begin"))
}

/// A Prolog cannot set a task's variables, so only TaskProlog can assign GPUs.
fn list_site_scripts(site: &Site) -> Vec<PathBuf> {
    let Ok(files) = Files::read(site) else {
        return Vec::new();
    };
    let scripts =
        files.conf.all("TaskProlog").into_iter().map(|path| files.path.with_file_name(path));
    // The node's part runs first, and searches the copy on the node.
    scripts.filter(|path| path.exists()).collect()
}

fn test_job(job: &TestJob) -> String {
    let kind = job.kind.as_ref().map_or(String::new(), |kind| format!("{kind}:"));
    let gres = if job.gpus > 0 { format!("--gres=gpu:{kind}{}", job.gpus) } else { String::new() };
    format!(
        r#"id=$(echo "$job" | timeout $patience sbatch --parsable --wait -J $name -D /tmp -o /dev/null -t 2 -p {} -w {} {gres})
        code=$?
        if [ $code = 124 ]; then scancel --name $name; exit 0; fi
        [ -n "$id" ] && echo $code"#,
        job.queues.join(","),
        job.node
    )
}
