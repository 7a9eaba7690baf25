//! `gpu-check job`.

use anyhow::Result;

use super::{Context, nodes, status};
use crate::{
    decide::diagnosis::Situation,
    lifecycle::{current_job, host::Host, metering, survey},
    model::{
        job::Hints,
        survey::{CurrentJob, Level, Survey},
    },
    os::{affinity, process},
    report,
    report::status::Length,
    scheduler,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also ask CUDA itself which devices it sees, and compare
    #[arg(long)]
    pub cuda: bool,
    /// Add the links between its GPUs, and its cores
    #[arg(short, long)]
    pub long: bool,
}

impl Arguments {
    fn length(&self) -> Length {
        if self.long { Length::Long } else { Length::Short }
    }
}

pub(super) fn look(context: &Context) -> Result<(Host, Survey, CurrentJob)> {
    let mut host = context.open_read_only()?;
    let survey = survey::take(&mut host);
    let here = current_job::find(&host, &survey.inventory, &context.environment, None)?;
    Ok((host, survey, here))
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<Level> {
    let (mut host, survey, here) = look(context)?;
    show(context, &mut host, &survey, &here, arguments)
}

pub fn or_status(context: &Context, arguments: &Arguments) -> Result<Level> {
    let (mut host, survey, here) = look(context)?;
    let length = arguments.length();
    if here.is_in_job() || arguments.cuda {
        show(context, &mut host, &survey, &here, arguments)
    } else if !survey.expects_gpus && !scheduler::installed(&context.environment).is_empty() {
        match nodes::ask(context, &nodes::Arguments::default()) {
            Ok(cluster) => nodes::show(context, &cluster),
            Err(error) => Err(error.context("this host has no GPU")),
        }
    } else {
        status::show_outside_job(context, &survey, length)
    }
}

fn show(
    context: &Context,
    host: &mut Host,
    survey: &Survey,
    here: &CurrentJob,
    arguments: &Arguments,
) -> Result<Level> {
    let situation = situation(context, host, survey, here, arguments);
    let notes = situation.diagnose();
    let length = arguments.length();
    let so_far = here.grant.as_ref().map(|grant| metering::so_far(host, survey, grant));
    context.show(
        || report::job::json(&situation, so_far.as_ref(), &notes),
        |screen| report::job::table(screen, &situation, so_far.as_ref(), &notes, length),
    )?;
    Ok(Level::worst(&notes))
}

pub(super) fn situation<'a>(
    context: &'a Context,
    host: &mut Host,
    survey: &'a Survey,
    here: &'a CurrentJob,
    arguments: &Arguments,
) -> Situation<'a> {
    let adapter = here.job.as_ref().map(|job| scheduler::adapter(job.scheduler()));
    Situation {
        scheduler: adapter.map_or("", |adapter| adapter.title),
        hints: adapter.map_or(Hints::GENERAL, |adapter| adapter.hints),
        how_to_start_a_job: how_to_start_a_job(),
        reset_command: if process::is_called_from_csh() {
            "eval \"`gpu-check env --format csh`\""
        } else {
            "eval \"$(gpu-check env)\""
        },
        survey,
        here,
        list: context.variable("CUDA_VISIBLE_DEVICES"),
        order: context.variable("CUDA_DEVICE_ORDER"),
        // A simulated node's cores are not this machine's.
        cores: if host.machine.is_simulated() { Default::default() } else { affinity::own_cores() },
        cuda: arguments.cuda.then(|| host.cuda_devices(&context.environment)),
    }
}

/// Outside a job there is no telling which scheduler the site has, so this names each one's way.
fn how_to_start_a_job() -> String {
    let mut commands: Vec<&str> =
        scheduler::adapters().filter_map(|(_, adapter)| adapter.hints.interactive).collect();
    commands.dedup();
    let last = commands.pop().unwrap_or_default();
    format!("start a job: {}, or {last}", commands.join(", "))
}
