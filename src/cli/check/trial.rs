//! `gpu-check trial`, which the jobs of `setup --test-job` run.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::unistd::getuid;

use super::{
    Context,
    job::{Arguments, look, situation},
};
use crate::{
    model::{inventory::Gpu, survey::Level, view::Access},
    os::{guard, system},
    setup::test_job::Finding,
};

/// How long a test job waits for the other's grant. Grid Engine schedules every 15 s by default.
const CONCURRENT_JOB_TIMEOUT: Duration = Duration::from_secs(20);
/// How long it then stays, so that the site's own prologue runs for the other job meanwhile.
const CONCURRENT_JOB_OVERLAP: Duration = Duration::from_secs(3);

/// Inside a job of `setup --test-job`, which has asked for `gpu_count` GPUs, and is one of
/// `job_count` that should run at the same time.
pub fn run(context: &Context, gpu_count: usize, job_count: usize) -> Result<Finding> {
    let finding = compare_with_grant(context, gpu_count)?;
    if job_count == 1 || !matches!(finding, Finding::Right | Finding::Unfenced) {
        return Ok(finding);
    }
    let host = context.open_read_only()?;
    let owner = system::user_name(getuid().as_raw());
    guard::set_deadline(host.config.timeout() + CONCURRENT_JOB_TIMEOUT);
    let deadline = Instant::now() + CONCURRENT_JOB_TIMEOUT;
    while Instant::now() < deadline {
        if host.state()?.grants.iter().filter(|grant| grant.owner == owner).count() >= job_count {
            sleep(CONCURRENT_JOB_OVERLAP);
            return Ok(finding);
        }
        sleep(Duration::from_millis(100));
    }
    Ok(Finding::RanAlone)
}

fn compare_with_grant(context: &Context, gpu_count: usize) -> Result<Finding> {
    let (mut host, survey, here) = look(context)?;
    let arguments = Arguments { cuda: gpu_count > 0, long: false };
    let situation = situation(context, &mut host, &survey, &here, &arguments);
    let (own, notes) = (situation.own(), situation.diagnose());
    let can_open = |gpu: &Gpu| survey.view.access(gpu.card) != Access::Denied;
    let is_own_card = |card: &Gpu| own.iter().any(|(gpu, _)| gpu.index == card.index);
    let is_told_wrongly = situation.of_variables().is_some()
        || own.iter().any(|(gpu, _)| situation.ordinal(gpu).is_none());
    Ok(if gpu_count > 0 && here.grant.is_none() {
        Finding::NoHook
    } else if own.len() != gpu_count {
        Finding::WrongCount
    } else if !own.iter().all(|(gpu, _)| can_open(gpu)) {
        Finding::CannotOpen
    } else if is_told_wrongly {
        Finding::WrongVariables
    } else if notes.iter().any(|note| note.code == "cuda" && note.level == Level::Problem) {
        Finding::CudaDiffers
    } else if survey.inventory.whole_cards().any(|card| can_open(&card) && !is_own_card(&card)) {
        Finding::Unfenced
    } else {
        Finding::Right
    })
}
