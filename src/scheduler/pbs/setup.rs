//! OpenPBS and PBS Professional: resources, and the hook or the classic scripts.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::{
    decide::offer::{Offer, offers},
    model::{
        cluster::ListedNode,
        survey::{Level, Note},
    },
    os::system::same_host,
    scheduler::{
        books::Page,
        pbs::{
            amounts_on,
            books::{BULLETIN, Vnodes, total},
            count_name,
        },
    },
    setup::{
        Part, Site, Supply, Wiring,
        check::for_nodes,
        runs,
        script::{Script, glue, list_profiles, plain},
        setting,
        site_scripts::list_directory,
        test_job::TestJob,
    },
};

pub static WIRING: Wiring = Wiring {
    name: "pbs",
    aliases: &["openpbs", "pbspro"],
    own_options: &["--classic"],
    listing: &super::listing::LISTING,
    script,
    list_site_scripts,
    offers: own_offers,
    check_node,
    check_cluster,
    test_job,
};

fn script(site: &Site) -> Result<Script> {
    ensure!(
        site.rules.cores_per_gpu.is_none(),
        "PBS has no rule for cores a GPU; use pbs_cgroups with vnode_per_numa_node, and have \
         jobs ask for ncpus with ngpus"
    );
    let (mut resources, mut counted) = (vec![format!("{BULLETIN} type=string")], Vec::new());
    // The server keeps its own copy of each hook's settings.
    let count_name = match site.part {
        Part::Cluster => count_name(&mom_priv(site).with_file_name("server_priv")),
        Part::Node | Part::Both => count_name(&mom_priv(site)),
    };
    for (name, offer) in offers(site.config, &[count_name, "gpu_mode"], &[], &[]) {
        // Flag m lets the hook see a job-wide resource, and h puts one in a chunk.
        let definition = match offer {
            Offer::PerSlot(_) | Offer::PerJob(_) => "type=long,flag=nh",
            Offer::Switch(_) | Offer::Sharing => "type=boolean,flag=m",
            Offer::Text => "type=string,flag=m",
        };
        resources.push(format!("{} {definition}", plain(name)?));
        counted.extend(offer.count().map(|_| name));
    }
    let mut glue = Vec::new();
    if site.rules.classic {
        glue.extend([glue!("pbs", "prologue"), glue!("pbs", "epilogue")]);
        glue.extend(list_profiles());
    } else {
        glue.extend([glue!("pbs", "hook.py"), glue!("pbs", "epilogue")]);
    }
    if count_name != "ngpus" {
        resources.push("ngpus type=long,flag=nh".to_owned());
        glue.push(glue!("pbs", "submit.py"));
    }
    let classic = if site.rules.classic { "yes" } else { "" };
    Ok(Script {
        variables: vec![
            ("resources", resources.join("\n")),
            ("counted", counted.join(" ")),
            ("count_name", count_name.to_owned()),
            ("classic", classic.to_owned()),
        ],
        glue,
        functions: String::new(),
        steps: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/setup/pbs.sh")),
    })
}

/// Under the name `ngpus`, whatever resource counts GPUs here.
fn own_offers(supply: &Supply) -> Vec<(String, String)> {
    let offered = offers(supply.config, &["ngpus"], &supply.gpus, &[]).into_iter();
    offered
        .filter_map(|(name, offer)| Some((name.to_owned(), offer.count()?.to_string())))
        .collect()
}

/// Returns the classic prologue and the enabled hooks. `setup` cooperates with pbs_cgroups.
fn list_site_scripts(site: &Site) -> Vec<PathBuf> {
    let is_site_hook = |path: &PathBuf| {
        let settings = std::fs::read_to_string(path.with_extension("HK")).unwrap_or_default();
        path.extension().is_some_and(|extension| extension == "PY")
            && !path.ends_with("pbs_cgroups.PY")
            && setting(&settings, "enabled") != Some("false")
    };
    let mom_priv = mom_priv(site);
    let mut scripts = vec![mom_priv.join("prologue"), mom_priv.join("site-prologue")];
    for directory in [mom_priv.with_file_name("server_priv"), mom_priv] {
        scripts.extend(list_directory(&directory.join("hooks")).filter(is_site_hook));
    }
    scripts.retain(|path| path.exists());
    scripts
}

fn test_job(job: &TestJob) -> String {
    let gpus = if job.gpus > 0 { format!(":ngpus={}", job.gpus) } else { String::new() };
    let queue = job.queues.first().map_or(String::new(), |queue| format!("-q {queue}"));
    format!(
        r#"[ -d "$HOME" ] || {{ echo "PBS starts no job for a user with no home." >&2; exit 1; }}
        id=$(echo "$job" | timeout $patience qsub -W block=true -N $name -S /bin/sh -j oe -o /dev/null -m n {queue} -l select=1:ncpus=1:vnode={}{gpus})
        code=$?
        [ -n "$id" ] || exit 1
        if [ $code = 124 ]; then qdel "$id" >/dev/null 2>&1 || true; else echo $code; fi"#,
        job.node
    )
}

fn check_cluster(site: &Site, nodes: &[ListedNode], notes: &mut Vec<Note>) -> Result<()> {
    notes.extend(for_nodes(
        nodes,
        |node| node.counted.is_none(),
        |names| {
            Note::new(
                Level::Problem,
                "count",
                format!("The server has no count of GPUs for {names}."),
            )
            .fix("wait for the next node check, or set resources_available.ngpus")
        },
    ));
    let home = mom_priv(site).with_file_name("");
    // Only root on the server's host can read these two.
    if let Ok(hooks) = std::fs::read_dir(home.join("server_priv/hooks"))
        && !hooks.flatten().any(|hook| hook.file_name() == "gpu_hooks.PY")
        && !site.rules.classic
    {
        notes.push(site.not_wired("pbs", "The server"));
    }
    if let Ok(config) = std::fs::read_to_string(home.join("sched_priv/sched_config")) {
        let listed = setting(&config, "resources:").unwrap_or("").split([',', '"', ' ']);
        if !listed.into_iter().any(|name| site.config.counts_gpus(name)) {
            let text =
                "sched_config lacks ngpus under `resources:`, so the scheduler ignores the counts.";
            notes.push(
                Note::new(Level::Problem, "sched_config", text)
                    .fix("gpu-check setup pbs --cluster | sh"),
            );
        }
    }
    check_suspension(site, notes)
}

fn check_suspension(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let server = site.clients.output("qstat", &["-Bf"])?.replace("\n\t", "");
    let released = setting(&server, "restrict_res_to_release_on_suspend");
    if released.is_none_or(|names| names.split(',').any(|name| site.config.counts_gpus(name))) {
        let text = "PBS takes back a suspended job's GPUs, which that job keeps, so it suspends jobs \
                    in vain.";
        notes.push(
            Note::new(Level::Warning, "suspend", text).fix("gpu-check setup pbs --cluster | sh"),
        );
    }
    Ok(())
}

fn mom_priv(site: &Site) -> PathBuf {
    let file = super::listing::conf_file(site.clients.environment);
    let conf = std::fs::read_to_string(file).unwrap_or_default();
    Path::new(setting(&conf, "PBS_HOME").unwrap_or("/var/spool/pbs")).join("mom_priv")
}

fn check_node(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let vnodes = site.clients.output("pbsnodes", &["-av", "-F", "json"])?;
    let vnodes = Vnodes::of_host(&site.host, &vnodes, site.config)?;
    let count_name = count_name(&mom_priv(site));
    let mom_priv = mom_priv(site).display().to_string();
    // The daemon keeps a copy of each hook's settings, and only the server's host may list them.
    let hook = std::fs::read_to_string(format!("{mom_priv}/hooks/gpu_hooks.HK"))
        .ok()
        .filter(|hook| setting(hook, "enabled") != Some("false"));
    let number =
        |text: &str, name| setting(text, name).map_or(Some(30), |value| value.parse().ok());
    if let Some(hook) = hook {
        notes.extend(site.low_limit("The hook's alarm", number(&hook, "alarm"), 0));
    } else if runs(&format!("{mom_priv}/prologue"), "gpu-prolog") {
        notes.extend(site.low_limit(
            "$prologalarm",
            number(&std::fs::read_to_string(format!("{mom_priv}/config"))?, "$prologalarm"),
            0,
        ));
    } else {
        notes.push(site.not_wired("pbs", "pbs_mom"));
    }
    let values: Vec<_> = vnodes.values().iter().map(|it| site.lowered.as_site_set(it)).collect();
    let offered =
        values.iter().any(|it| it.resource == count_name).then(|| total(&values, count_name));
    let count = site.gpus().len();
    let fix = format!("have resources_available.{count_name} add up to {count} over its vnodes");
    notes.extend(site.wrong_count(offered, count, fix));
    check_suspension(site, notes)?;
    notes.extend(site.undelegated("pbs", "pbs_mom"));

    let jobs: Value =
        serde_json::from_str(&site.clients.output("qstat", &["-f", "-t", "-F", "json"])?)?;
    let has_gpus_here = |job: &Value| {
        let amounts = amounts_on(
            |name| same_host(name, &site.host),
            job["exec_host"].as_str().unwrap_or(""),
            job["exec_vnode"].as_str().unwrap_or(""),
        )
        .unwrap_or_default();
        job["job_state"] == "R"
            && site.config.request(&amounts, 1).is_ok_and(|request| !request.wants_no_gpu())
    };
    let running =
        jobs["Jobs"].as_object().into_iter().flatten().filter(|(_, job)| has_gpus_here(job));
    notes.extend(site.without_grant(running.map(|(id, _)| id.as_str())));
    Ok(())
}
