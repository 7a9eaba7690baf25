//! `gpu-check health`.

use anyhow::Result;
use serde_json::json;

use super::{Context, print, setup};
use crate::{
    decide::node_notes,
    lifecycle::{
        bar, bulletin, node_check,
        offer::{self, Occasion},
    },
    model::{bulletin::Bulletin, survey::Level, text::printable},
    report::{SCHEMA, health},
    scheduler::{
        allotter::Daemon,
        pbs::{self, books::Server},
        slurm,
        torque::node_check::keep_off,
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Who reads the report
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// For a scheduler's node check, as root: quarantine what is found, and tidy up as a hook would
    #[arg(long)]
    patrol: bool,
    /// With --format pbs: the hook has just turned a job away
    #[arg(long, requires = "patrol")]
    turned_away: bool,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    /// One line and an exit code, for Nagios, Icinga and NHC
    #[default]
    Nagios,
    /// A line that starts with ERROR if the node has to go down; always exits 0
    Torque,
    /// With --patrol, for the PBS hook: the counts that it should change, as JSON
    Pbs,
    /// Metrics for the node exporter's textfile collector; always exits 0
    Prometheus,
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<Level> {
    let opened =
        if arguments.patrol { context.open_for_node_check() } else { context.open_read_only() };
    let mut host = match opened {
        Ok(host) => host,
        Err(error) => return report_unopened(context, arguments.format, error),
    };
    let (survey, must_drain) = node_check::run(&mut host, &context.environment);
    let notes = node_notes::of_node(&survey);
    let (level, verdict) = node_notes::verdict(&survey, &notes);
    let mut bulletin =
        (arguments.patrol && survey.expects_gpus).then(|| bulletin::compose(&host, &survey));
    if let Some(bulletin) = &mut bulletin {
        bulletin.offers = match arguments.format {
            Format::Torque => setup::offers(context, "torque", &host, &survey)?,
            Format::Pbs => setup::offers(context, "pbs", &host, &survey)?,
            Format::Nagios | Format::Prometheus => Vec::new(),
        };
    }
    // These two count the GPUs in use themselves, so a job's start is no news.
    let without_held = |limit| Some(Bulletin { held: None, ..bulletin.clone()? }.to_text(limit));
    if let Some(node) = context.variable("SLURMD_NODENAME")
        && let Some(text) = without_held(slurm::listing::LONGEST_BULLETIN)
        && let Ok(slurmd) = slurm::Slurmd::find(node, &context.environment)
    {
        let publish = |text: &str| slurm::listing::publish(&slurmd, text, host.deadline);
        bulletin::post(&host, text, Some(slurmd.process()), &publish);
    }
    if context.json {
        let report = json!({
            "schema": SCHEMA,
            "host": survey.host,
            "exit_code": level.exit_code(),
            "summary": verdict,
            "usable": survey.usable(),
            "held_by_hand": survey.held_by_hand(),
            "must_drain": must_drain,
            "enforce": host.config.enforce,
            "notes": notes,
        });
        print(&format!("{report:#}\n"))?;
        return Ok(level);
    }
    let (text, level) = match arguments.format {
        Format::Nagios => (health::nagios(&survey, level, &verdict), level),
        Format::Torque if bar::update(&mut host, &survey, &|host| keep_off(host)) => {
            (health::for_torque("ERROR", &verdict, bulletin.as_ref()), Level::Note)
        }
        Format::Pbs => {
            let server = Server::for_hook(
                &std::env::current_dir()?,
                &context.environment,
                offer::read_vnode_names(&host),
            )?;
            let occasion =
                if arguments.turned_away { Occasion::TurnedAway } else { Occasion::Periodic };
            offer::update(&mut host, &survey, &server, occasion);
            if let Some(text) = without_held(pbs::books::LONGEST_BULLETIN) {
                bulletin::post(&host, text, None, &|text| server.publish(text, &host));
            }
            offer::keep_vnode_names(&host, server.vnode_names.take());
            return Ok(Level::Note);
        }
        Format::Torque => (health::for_torque("OK", &verdict, bulletin.as_ref()), Level::Note),
        Format::Prometheus => (health::prometheus(&survey), Level::Note),
    };
    print(&text)?;
    Ok(level)
}

/// A bad configuration stops jobs, so the scheduler or the monitor has to hear of it in its own
/// format.
fn report_unopened(context: &Context, format: Format, error: anyhow::Error) -> Result<Level> {
    let reason = format!("{error:#}");
    match format {
        Format::Torque => {
            print(&health::for_torque("ERROR", &reason, None))?;
            Ok(Level::Note)
        }
        _ if context.json => Err(error),
        Format::Pbs => Err(error),
        Format::Nagios => {
            print(&format!("GPU CRITICAL - {}\n", printable(&reason)))?;
            Ok(Level::Problem)
        }
        Format::Prometheus => {
            print(&health::node_gauges(None))?;
            Ok(context.fail(&error, Level::Note))
        }
    }
}
