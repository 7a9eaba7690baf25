//! Grid Engine: the shepherd wrapper, the load sensor, complexes and quotas.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::{
    decide::offer::{Offer, offers},
    model::{
        cluster::ListedNode,
        inventory::Gpu,
        survey::{Level, Note},
        text::joined,
    },
    os::system::same_host,
    scheduler::{
        sge::{books::values_in, load_report::LOAD_VALUES, request::listed_requests},
        xml,
    },
    setup::{
        Part, Site, Supply, Wiring,
        check::for_nodes,
        runs,
        script::{Script, glue, list_profiles, plain},
        setting,
        site_scripts::find_absolute_paths,
        test_job::TestJob,
    },
};

pub static WIRING: Wiring = Wiring {
    name: "sge",
    aliases: &["gridengine", "ocs"],
    own_options: &["--shared-logins"],
    listing: &super::listing::LISTING,
    script,
    list_site_scripts,
    offers: own_offers,
    check_node,
    check_cluster,
    test_job,
};

const BUILT_IN: [&str; 3] = ["gpu", "gpu_mode_shared", "gpu_mode_exclusive"];

fn resources<'a>(site: &'a Site) -> Vec<(&'a str, Offer)> {
    offers(site.config, &BUILT_IN, &site.gpus(), &[])
}

/// Those that begin with `+` are facts for the script, and no complexes.
fn own_offers(supply: &Supply) -> Vec<(String, String)> {
    let logins = supply.shared_logins.map(|count| count as usize);
    let value = |(name, offer): (&str, Offer)| {
        let value = match offer {
            Offer::PerSlot(count) | Offer::PerJob(count) => logins.unwrap_or(count).to_string(),
            Offer::Switch(true) => "true".to_owned(),
            Offer::Sharing if logins.is_some() => "true".to_owned(),
            Offer::Switch(false) | Offer::Sharing | Offer::Text => return None,
        };
        Some((name.to_owned(), value))
    };
    let offered = offers(supply.config, &BUILT_IN, &supply.gpus, &[]);
    let mut values: Vec<(String, String)> = offered.into_iter().filter_map(value).collect();
    if let Ok(sites_own) = supply.glue.join("site-shepherd").read_link() {
        values.push(("+chained".to_owned(), sites_own.display().to_string()));
    }
    values.push(("+ids".to_owned(), joined(supply.gpus.iter().map(id_in_map), "+")));
    values
}

fn script(site: &Site) -> Result<Script> {
    let (rules, resources) = (site.rules, resources(site));
    ensure!(
        rules.shared_logins.is_none()
            || resources.iter().any(|(_, offer)| matches!(offer, Offer::Sharing)),
        "--shared-logins needs a resource with `share = true` in the configuration"
    );
    let (mut complexes, mut counted) = (Vec::new(), Vec::new());
    for (name, offer) in &resources {
        let definition = match offer {
            Offer::PerSlot(_) => "INT <= YES YES 0 0",
            Offer::PerJob(_) => "INT <= YES JOB 0 0",
            Offer::Switch(_) => "BOOL == YES NO 0 0",
            // Forced: a host that has it takes only the jobs that ask for it.
            Offer::Sharing => "BOOL == FORCED NO 0 0",
            Offer::Text => "RESTRING == YES NO NONE 0",
        };
        complexes.push(format!("{} {definition}", plain(name)?));
        counted.extend(offer.count().map(|_| format!("{name}=")));
    }
    complexes.extend(LOAD_VALUES.map(|(name, kind)| {
        format!(
            "{name} {kind} {}",
            if kind == "INT" { "<= YES NO 0 0" } else { "== YES NO NONE 0" }
        )
    }));
    let mut glue = vec![glue!("sge", "shepherd"), glue!("sge", "load-sensor")];
    glue.extend(list_profiles());
    glue.extend(rules.cores_per_gpu.map(|cores| {
        let (name, text) = glue!("sge", "jsv");
        (name, text.replace("cores_per_gpu=1", &format!("cores_per_gpu={cores}")))
    }));
    Ok(Script {
        variables: vec![
            ("complexes", complexes.join("\n")),
            ("counted", counted.join(",")),
            ("shared_logins", joined(rules.shared_logins, "")),
        ],
        glue,
        functions: String::new(),
        steps: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/setup/sge.sh")),
    })
}

fn id_in_map(gpu: &Gpu) -> String {
    if gpu.instance.is_some() { gpu.id.uuid.to_string() } else { gpu.index.to_string() }
}

fn qconf(site: &Site, arguments: &[&str]) -> Result<String> {
    Ok(site.clients.output("qconf", arguments)?.replace("\\\n", ""))
}

/// Returns nothing on a host that may not run qconf.
fn list_site_scripts(site: &Site) -> Vec<PathBuf> {
    let Ok(mut listings) = qconf(site, &["-sconf"]) else {
        return Vec::new();
    };
    let list_names = |option| qconf(site, &[option]).unwrap_or_default();
    let hosts = if site.part == Part::Cluster { list_names("-sconfl") } else { site.host.clone() };
    for (option, names) in
        [("-sconf", hosts), ("-sq", list_names("-sql")), ("-sp", list_names("-spl"))]
    {
        for name in names.split_whitespace() {
            listings += &qconf(site, &[option, name]).unwrap_or_default();
        }
    }
    let mut scripts = Vec::new();
    for line in listings.lines() {
        let key = line.split_whitespace().next().unwrap_or("");
        let paths = find_absolute_paths(line).filter(|path| !path.starts_with(&site.glue));
        match key {
            "prolog" | "starter_method" | "shepherd_cmd" => scripts.extend(paths),
            // A parallel environment for other nodes is no reason to stop.
            "start_proc_args" => scripts.extend(paths.filter(|path| path.exists())),
            _ => {}
        }
    }
    scripts.extend(site.glue.join("site-shepherd").canonicalize());
    scripts.sort();
    scripts.dedup();
    scripts
}

fn test_job(job: &TestJob) -> String {
    let gpus = if job.gpus > 0 { format!(",gpu={}", job.gpus) } else { String::new() };
    format!(
        r#"said=$(echo "$job" | timeout $patience qsub -sync y -N $name -S /bin/sh -wd /tmp -j y -o /dev/null -l h={}{gpus} 2>&1)
        case $said in *'has been submitted'*) ;; *) echo "$said" >&2; exit 1 ;; esac
        qdel $name >/dev/null 2>&1
        echo "$said" | sed -n 's/.*exited with exit code \([0-9]*\).*/\1/p'"#,
        job.node
    )
}

fn check_cluster(site: &Site, nodes: &[ListedNode], notes: &mut Vec<Note>) -> Result<()> {
    let (global, shepherd) = (qconf(site, &["-sconf"])?, site.glue.join("shepherd"));
    let allowed = qconf(site, &["-sh"])? + &qconf(site, &["-ss"]).unwrap_or_default();
    let is_unwired = |node: &ListedNode| {
        let own = qconf(site, &["-sconf", &node.name]).unwrap_or_default() + &global;
        let values = values_in(&node.name, &qconf(site, &["-se", &node.name]).unwrap_or_default());
        setting(&own, "shepherd_cmd").is_none_or(|path| shepherd != Path::new(path))
            || !allowed.lines().any(|host| same_host(host, &node.name))
            || !values.iter().any(|value| site.config.counts_gpus(&value.resource))
    };
    notes.extend(for_nodes(nodes, is_unwired, |names| {
        site.not_wired("sge", &format!("The execd of {names}"))
    }));
    let admins = qconf(site, &["-sh"])?;
    let cannot_change_its_map = |node: &ListedNode| {
        !admins.lines().any(|host| same_host(host, &node.name))
            && values_in(&node.name, &qconf(site, &["-se", &node.name]).unwrap_or_default())
                .iter()
                .any(|value| site.config.counts_gpus(&value.resource) && value.text.contains('('))
    };
    notes.extend(for_nodes(nodes, cannot_change_its_map, |names| {
        let text = format!(
            "{names}: no admin host, so one sick card takes all of its map out of service."
        );
        Note::new(Level::Warning, "map", text).fix("qconf -ah HOST")
    }));
    check_definitions(site, notes)
}

fn check_node(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let host = site.host.as_str();
    let running =
        match site.clients.output("qstat", &["-xml", "-r", "-s", "rs", "-u", "*", "-g", "t"]) {
            Ok(running) => running,
            Err(error) => {
                let text =
                    format!("qstat fails on this host, so every job would be requeued: {error:#}.");
                notes.push(
                    Note::new(Level::Problem, "qstat", text)
                        .fix(format!("on the master: qconf -as {host}")),
                );
                return Ok(());
            }
        };
    if qconf(site, &["-sh"]).is_err_and(|error| error.to_string().contains("not an admin host")) {
        check_without_qconf(site, notes)?;
    } else {
        check_hooks(site, notes)?;
        check_definitions(site, notes)?;
        check_counts(site, notes)?;
    }
    notes.extend(site.undelegated("sge", "sge_execd"));
    let cleaned = xml::cleaned(&running);
    let document = xml::parse(&cleaned)?;
    let wants_gpus = |job: &roxmltree::Node| {
        site.config.request(&listed_requests(*job), 1).is_ok_and(|request| !request.wants_no_gpu())
    };
    // Another host's share of a parallel job has its grant only once a task has started here.
    let is_here = |job: &roxmltree::Node| {
        xml::text(*job, "master") != Some("SLAVE")
            && xml::text(*job, "queue_name")
                .and_then(|queue| queue.split_once('@'))
                .is_some_and(|(_, name)| same_host(name, host))
    };
    let id = |job| {
        Some(joined(
            [Some(xml::text(job, "JB_job_number")?), xml::text(job, "tasks")].iter().flatten(),
            ".",
        ))
    };
    let ids: Vec<String> = document
        .descendants()
        .filter(|element| element.has_tag_name("job_list"))
        .filter(is_here)
        .filter(wants_gpus)
        .filter_map(id)
        .collect();
    notes.extend(site.without_grant(ids.iter().map(String::as_str)));
    Ok(())
}

fn check_without_qconf(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let nodes = (WIRING.listing.nodes)(&site.clients, site.config)?;
    if !nodes.iter().any(|node| same_host(&node.name, &site.host) && node.bulletin.is_some()) {
        notes.push(site.not_wired("sge", "This host's load_sensor"));
    }
    let text = "This is no admin host, so it can't read its own shepherd_cmd and counts.";
    let fix = "on the head node: gpu-check setup sge --cluster --check";
    notes.push(Note::new(Level::Note, "no_admin_host", text).fix(fix));
    Ok(())
}

fn check_hooks(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let configuration =
        qconf(site, &["-sconf", &site.host]).unwrap_or_default() + &qconf(site, &["-sconf"])?;
    let queues = qconf(site, &["-sql"]).unwrap_or_default();
    let queues: Vec<String> = queues
        .split_whitespace()
        .filter_map(|queue| qconf(site, &["-sq", &format!("{queue}@{}", site.host)]).ok())
        .collect();
    let hook = |queue: &str, name| {
        setting(queue, name)
            .filter(|value| !value.eq_ignore_ascii_case("none"))
            .or(setting(&configuration, name))
            .unwrap_or("")
            .to_owned()
    };
    let is_ours = |hook: &str, program| {
        hook.starts_with("root@")
            && (hook.contains(program) || runs(hook[5..].split(' ').next().unwrap_or(""), program))
    };
    if !setting(&configuration, "shepherd_cmd").is_some_and(|path| runs(path, "sge-shepherd")) {
        let by_queue = !queues.is_empty()
            && queues.iter().all(|queue| {
                is_ours(&hook(queue, "prolog"), "gpu-prolog")
                    && is_ours(&hook(queue, "epilog"), "gpu-epilog")
            });
        notes.push(if by_queue {
            let text = "The queues' prolog and epilog run gpu-hooks. They miss the other hosts of a \
                        parallel job, and unless admin_user is none, an interactive or -pty job can \
                        put the queue in error.";
            let fix = "gpu-check setup sge | sh, and take them out of the queues";
            Note::new(Level::Warning, "queue_hooks", text).fix(fix)
        } else {
            site.not_wired("sge", "This host's shepherd_cmd")
        });
    }
    if !setting(&configuration, "load_sensor")
        .is_some_and(|paths| paths.split(',').any(|path| runs(path, "gpu-check")))
    {
        notes.push(Note {
            level: Level::Warning,
            ..site.not_wired("sge", "This host's load_sensor")
        });
    }
    Ok(())
}

fn check_definitions(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let complexes = qconf(site, &["-sc"])?;
    let environments = qconf(site, &["-spl"]).unwrap_or_default();
    let spans_hosts = |name: &&str| {
        qconf(site, &["-sp", name])
            .is_ok_and(|definition| setting(&definition, "allocation_rule") != Some("$pe_slots"))
    };
    let spanning = environments.split_whitespace().find(spans_hosts);
    for (name, _) in resources(site).iter().filter(|(_, offer)| offer.count().is_some()) {
        // name, shortcut, type, relation, requestable, consumable, default, urgency
        if let Some([_, _, _, _, _, consumable, default, _]) = complexes
            .lines()
            .find(|line| line.split(' ').next() == Some(name))
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .as_deref()
        {
            if default.parse::<f64>().is_ok_and(|default| default != 0.0) {
                let text = format!(
                    "The complex {name} has the default {default}. Jobs are charged for it, but \
                     qstat hides it, so they get no GPU."
                );
                notes.push(Note::new(Level::Problem, "hidden_default", text).fix(format!(
                    "set it to 0 with qconf -mc, and put -l {name}={default} in sge_request"
                )));
            }
            if let Some(environment) = spanning
                && *consumable == "JOB"
            {
                let text = format!(
                    "The complex {name} is counted once a job, so a job in {environment} gets \
                     GPUs only on its first host."
                );
                notes.push(
                    Note::new(Level::Warning, "per_job", text)
                        .fix("for jobs on several hosts, use a consumable that is YES"),
                );
            }
        }
    }
    Ok(())
}

fn check_counts(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let values = values_in(&site.host, &qconf(site, &["-se", &site.host])?);
    let resources = resources(site);
    let is_for_logins = |(name, offer): &(&str, Offer)| {
        matches!(offer, Offer::Sharing) && values.iter().any(|value| value.resource == *name)
    };
    for (name, offer) in &resources {
        let (Offer::PerSlot(expected) | Offer::PerJob(expected)) = offer else {
            continue;
        };
        let value = values.iter().find(|value| value.resource == *name);
        let value = value.map(|value| site.lowered.as_site_set(value).text).unwrap_or_default();
        let offered = value.split('(').next().and_then(|count| count.parse().ok());
        if !resources.iter().any(is_for_logins) && (offered.is_some() || *expected > 0) {
            notes.extend(site.wrong_count(
                offered,
                *expected,
                format!("qconf -mattr exechost complex_values {name}={expected} {}", site.host),
            ));
        }
    }
    Ok(())
}
