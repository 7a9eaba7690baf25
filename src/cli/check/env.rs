//! `gpu-check env`.

use anyhow::Result;

use super::{Context, print};
use crate::{
    lifecycle::{
        allotment::task::{self, Start},
        host::Host,
        mode::HostMode,
        settings::Settings,
        variables::{self, Variables},
    },
    model::{
        config::VisibleIds,
        survey::{BlindSpot, Level},
    },
    os::files::Trust,
    report::exports::{Exports, Format},
    scheduler::{self, allotter::StartingTask},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The syntax of the exports
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    /// Name the GPUs by UUID, which holds inside a container too
    #[arg(long)]
    uuid: bool,
    /// This job's GPUs, in place of the caller's own
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// For the scripts that start a job: fail unless the prolog accepted it, and print nothing
    /// outside a job or under `enforce = false`
    #[arg(long)]
    starter: bool,
    /// Has no effect. The login profiles that release 0.2.0 installed pass it
    #[arg(long, hide = true)]
    login: bool,
    /// With --starter, for Slurm's TaskProlog: print its commands, and exit 2 only to stop the task
    #[arg(long, requires = "starter")]
    task_prolog: bool,
}

pub fn run(context: &Context, arguments: &Arguments) -> Result<Level> {
    let format = if context.json { Format::Json } else { arguments.format };
    let task = scheduler::allotters().find_map(|it| (it.starting_task)(&context.environment));
    if arguments.starter
        && let Some(task) = task
    {
        return start_task(context, arguments, format, &task);
    }
    if arguments.task_prolog {
        return Ok(Level::Note);
    }
    if arguments.login && !arguments.starter {
        return Ok(Level::Note);
    }
    match exports(context, arguments) {
        Ok(Some(exports)) => print(&exports.render(format))?,
        Ok(None) => {}
        // To empty the variable could take away GPUs that the job has.
        Err(error) if error.is::<BlindSpot>() => return Ok(context.fail(&error, Level::Problem)),
        Err(error) => {
            print(&format.failure())?;
            return Ok(context.fail(&error, Level::Problem));
        }
    }
    Ok(Level::Note)
}

fn start_task(
    context: &Context,
    arguments: &Arguments,
    format: Format,
    task: &StartingTask,
) -> Result<Level> {
    let options = context.common.options();
    let settings = Settings::load_or_last_good(&options, Trust::default())
        .or_else(|_| Settings::with_defaults(&options, Trust::default()));
    let Ok(host) = settings.and_then(|settings| Host::open(settings, HostMode::DryRun)) else {
        return Ok(Level::Note);
    };
    let (start, level) = match task::start(&host, task, &context.environment) {
        Ok(start) => (start, Level::Note),
        Err(denial) if arguments.task_prolog => {
            (Start { warnings: vec![denial.reason], ..Start::default() }, Level::Problem)
        }
        Err(denial) => {
            print(&format.failure())?;
            return Ok(context.fail(&denial.into(), Level::Problem));
        }
    };
    if arguments.task_prolog {
        print(&start.exports.for_task_prolog(&start.warnings))?;
    } else {
        print(&start.exports.render(format))?;
    }
    Ok(level)
}

fn exports(context: &Context, arguments: &Arguments) -> Result<Option<Exports>> {
    // A running job must not depend on the site's file.
    let settings = context.common.load_or_last_good(super::PROGRAM, Trust::default())?;
    let host = Host::open(settings, HostMode::DryRun)?;
    let ids = if arguments.uuid { VisibleIds::Uuid } else { VisibleIds::Auto };
    if arguments.starter {
        variables::enter_fence(&host, &context.environment);
    }
    let variables = Variables::new(&host, &context.environment, ids);
    if arguments.starter {
        variables.for_starter(arguments.job.as_deref())
    } else {
        variables.for_user(arguments.job.as_deref()).map(Some)
    }
}
