//! Torque: the four scripts in mom_priv, the job starter and the node check.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::{
    model::survey::{Level, Note},
    os::system::same_host,
    scheduler::{
        torque::{node_check, request},
        xml,
    },
    setup::{
        Part, Site, Wiring, runs,
        script::{Script, glue, list_profiles, plain},
        setting,
        site_scripts::{find_absolute_paths, list_directory},
        test_job::{Finding, TestJob},
    },
};

pub static WIRING: Wiring = Wiring {
    name: "torque",
    aliases: &[],
    own_options: &[],
    listing: &super::listing::LISTING,
    script,
    list_site_scripts,
    offers: |supply| vec![("gpus".to_owned(), supply.gpus.len().to_string())],
    check_node,
    check_cluster: |site, _, notes| check_server(site, notes),
    test_job,
};

const PRIVILEGED: &str = "$job_starter_run_privileged";
const AS_ROOT: &str =
    "With $job_starter_run_privileged, our job starter would run as root in the job's environment.";

fn mom_config(site: &Site) -> String {
    std::fs::read_to_string(site.rules.torque_home.join("mom_priv/config")).unwrap_or_default()
}

/// pbs_mom takes a name in any case, the last line of several, and a value by its first letters.
fn is_on(config: &str, name: &str) -> Option<bool> {
    let lines = config.to_ascii_lowercase();
    let value = lines.lines().rev().find_map(|line| setting(line, name))?;
    Some(["t", "y", "1", "on"].iter().any(|start| value.starts_with(start)))
}

fn script(site: &Site) -> Result<Script> {
    ensure!(
        site.rules.gpus_per_user.is_none(),
        "Torque has no cap on GPUs a user; with Moab, set USERCFG[DEFAULT] MAXGRES[gpus]=N"
    );
    ensure!(
        site.rules.cores_per_gpu.is_none(),
        "Torque has no rule for cores a GPU; have jobs ask with -L \
         tasks=1:lprocs=N:gpus=1:place=socket"
    );
    let config = if site.part == Part::Cluster { String::new() } else { mom_config(site) };
    ensure!(
        !is_on(&config, PRIVILEGED).unwrap_or(false),
        "{AS_ROOT} Turn it off, or leave Torque unwired"
    );
    let (name, mut starter) = glue!("torque", "job-starter");
    for kind in ["batch", "interactive"] {
        if is_on(&config, &format!("$source_login_{kind}")) == Some(false) {
            starter =
                starter.replace(&format!("login_{kind}=true"), &format!("login_{kind}=false"));
        }
    }
    Ok(Script {
        variables: vec![("home", plain(&site.rules.torque_home.to_string_lossy())?.to_owned())],
        glue: [
            glue!("torque", "prologue"),
            glue!("torque", "epilogue"),
            (name, starter),
            glue!("torque", "node-check"),
        ]
        .into_iter()
        .chain(list_profiles())
        .collect(),
        functions: String::new(),
        steps: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/setup/torque.sh")),
    })
}

fn list_site_scripts(site: &Site) -> Vec<PathBuf> {
    let is_prologue = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let suffix = name.trim_start_matches("site-").strip_prefix("prologue");
        matches!(suffix, Some("" | ".parallel" | ".user" | ".user.parallel"))
    };
    let mut scripts = Vec::from_iter(
        list_directory(&site.rules.torque_home.join("mom_priv")).filter(is_prologue),
    );
    scripts.extend(find_absolute_paths(setting(&mom_config(site), "$job_starter").unwrap_or("")));
    scripts.push(site.glue.join("site-job-starter"));
    scripts.retain(|path| path.exists());
    scripts
}

fn test_job(job: &TestJob) -> String {
    let gpus = if job.gpus > 0 { format!(":gpus={}", job.gpus) } else { String::new() };
    format!(
        r#"output=$HOME/$name.out
        [ -w "$HOME" ] || output=/dev/null
        id=$(echo "$job" | qsub -N $name -S /bin/sh -d /tmp -j oe -o "$output" -m n -l nodes={}:ppn=1{gpus}) || exit
        for _ in $(seq $patience); do
            listing=$(qstat -f "$id" 2>/dev/null) || break
            code=$(echo "$listing" | sed -n 's/^ *exit_status = //p' | grep '^[0-9]')
            # The job stays in state E while pbs_mom delivers its output.
            if [ -n "$code" ] && echo "$listing" | grep -q 'job_state = C'; then
                if [ "$output" = /dev/null ] || rm "$output" 2>/dev/null; then echo "$code"; else echo {}; fi
                exit
            fi
            sleep 1
        done
        qdel "$id" >/dev/null 2>&1 || true"#,
        job.node,
        Finding::NoOutput as u8
    )
}

fn check_server(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    if !node_check::keeps_waiting_jobs(&site.clients.output("qstat", &["-Bf"])?) {
        let text = "The server lacks resources_available.nodect, so jobs can't be kept off a sick \
                    card: pbs_sched would delete those that no other node could run.";
        notes.push(
            Note::new(Level::Problem, "nodect", text).fix("gpu-check setup torque --cluster | sh"),
        );
    }
    Ok(())
}

fn check_node(site: &Site, notes: &mut Vec<Note>) -> Result<()> {
    let mom_priv = site.rules.torque_home.join("mom_priv");
    for (name, program) in [
        ("prologue", "gpu-prolog"),
        ("epilogue", "gpu-epilog"),
        ("prologue.parallel", "gpu-prolog"),
        ("epilogue.parallel", "gpu-epilog"),
    ] {
        let path = mom_priv.join(name).display().to_string();
        if !runs(&path, program) {
            notes.push(site.not_wired("torque", &path));
        }
    }
    let config = mom_config(site);
    if is_on(&config, PRIVILEGED) == Some(true) {
        notes.push(Note::new(Level::Problem, "privileged", AS_ROOT).fix("turn it off"));
    }
    for name in ["$job_starter", "$node_check_script"] {
        if !setting(&config, name).is_some_and(|path| runs(path, "gpu-check")) {
            notes.push(site.not_wired("torque", name));
        }
    }
    let get_modified_time =
        |name| mom_priv.join(name).metadata().and_then(|file| file.modified()).ok();
    // pbs_mom writes its pid to the lock file as it starts.
    if get_modified_time("mom.lock").is_some_and(|start| get_modified_time("config") > Some(start))
    {
        let text = "mom_priv/config has changed since pbs_mom started, so the job starter may not be in effect.";
        let fix = "restart pbs_mom; after a HUP it delivers no output";
        notes.push(Note::new(Level::Warning, "not_in_effect", text).fix(fix));
    }
    // Torque kills a prologue ten seconds early.
    notes.extend(site.low_limit(
        "$prologalarm",
        setting(&config, "$prologalarm").map_or(Some(300), |value| value.parse().ok()),
        10,
    ));

    let node = site.clients.output("pbsnodes", &[&site.host])?;
    let count = site.gpus().len();
    notes.extend(site.wrong_count(
        setting(&node, "gpus").and_then(|value| value.parse().ok()),
        count,
        format!("qmgr -c 'set node {} gpus = {count}'", site.host),
    ));
    check_server(site, notes)?;
    notes.extend(site.undelegated("torque", "pbs_mom"));
    let jobs = xml::cleaned(&site.clients.output("qstat", &["-x", "-t"])?);
    // With no jobs, qstat prints nothing.
    if let Ok(document) = xml::parse(&jobs) {
        let is_here = |job: &roxmltree::Node| {
            let gpus =
                request::assigned(xml::text(*job, "exec_gpus").unwrap_or("")).unwrap_or_default();
            xml::text(*job, "job_state") == Some("R")
                && gpus.iter().any(|(host, _)| same_host(host, &site.host))
        };
        notes.extend(
            site.without_grant(
                document
                    .root_element()
                    .children()
                    .filter(is_here)
                    .filter_map(|job| xml::text(job, "Job_Id")),
            ),
        );
    }
    Ok(())
}
