//! One call of a prolog, from the scheduler's job to its outcome.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{
    cleanup::{self, Ending},
    fencing::{Fence, Fencing},
    gate,
    grant::{self, Granted},
    host::Host,
    mode::HostMode,
    recovery,
};
use crate::{
    model::{
        event::{Event, Kind},
        grant::{Grant, Phase},
        ids::GpuId,
        job::JobKey,
        outcome::{Denial, Outcome},
        state::State,
        text::joined,
        view::View,
    },
    os::{affinity, cgroup, devices, log::OrWarn},
    report::exports::Allocation,
    scheduler::call::{Call, Retry, Task, WithoutGrant},
};

const PAUSE_FOR_EACH_TRY: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(20);

pub fn run(host: &mut Host, call: &dyn Call) -> Result<Granted, Denial> {
    if *host.mode() == HostMode::WatchOnly {
        watch(host, call);
        return Ok(Granted::default());
    }
    if call.has_starter() { serve_for_starter(host, call) } else { serve(host, call) }
}

/// Stores the name that the site's prologue has given the job, for `--job` of later commands.
pub fn record_job_name(host: &Host, key: &JobKey, name: &str) -> anyhow::Result<()> {
    host.store.update_state(|state| {
        if let Some(grant) = state.grants.iter_mut().rfind(|grant| key.means(&grant.key)) {
            grant.name = Some(name.to_owned());
        }
    })
}

/// For a denied job, which starts regardless if the site's script discards the exit code. Its fence
/// then admits no GPU, and `gpu-check env --starter` fails.
pub fn confine_denied_job(host: &Host, call: &dyn Call, denial: &Denial) {
    Fencing::begin(host, call.to_fence()).close(call.key(), &[]);
    (host.store.denial(&call.key().id).replace(&Some(denial.clone())))
        .or_warn(format_args!("cannot store the denial of {}", call.key()));
}

/// The script that starts the job has to learn why it should not, even if this process gets no
/// further.
fn serve_for_starter(host: &mut Host, call: &dyn Call) -> Result<Granted, Denial> {
    let file = host.store.denial(&call.key().id);
    let write_for_starter = |denial: Option<&Denial>| {
        file.replace(&denial.cloned())
            .or_warn(format_args!("the starter of {} will not learn its outcome", call.key()));
    };
    write_for_starter(Some(&Denial::crashed()));
    let result = serve(host, call);
    write_for_starter(result.as_ref().err());
    result
}

/// Grants the job its GPUs and tells it of them, or records why not.
fn serve(host: &mut Host, call: &dyn Call) -> Result<Granted, Denial> {
    let (owner, granted) = match call.as_task(host).map(|task| (task_grant(host, call), task)) {
        Some((Ok(Some(grant)), task)) => {
            let fencing = Fencing::begin(host, call.to_fence());
            (None, grant::join(host, &grant, task.anchor, task.cores, fencing))
        }
        Some((_, Task { without_grant: WithoutGrant::WantsNoGpu, .. })) => {
            let fence = Fencing::begin(host, call.to_fence()).close(call.key(), &[]);
            (None, Ok(Granted { fence, ..Granted::default() }))
        }
        Some((Ok(None), Task { without_grant: WithoutGrant::Unwired, .. })) => {
            return Ok(Granted::default());
        }
        Some(_) | None => try_to_grant(host, call),
    };
    let denial = match granted.and_then(|granted| deliver(host, call, granted)) {
        Ok(granted) => return Ok(granted),
        Err(denial) => under_job_limits(host, denial),
    };
    host.record(&event(call, owner, denial.outcome.into(), &[], denial.reason.clone()));
    Err(call.for_scheduler(pace(host, call, denial)))
}

/// A running job depends on its grant, and on neither the scheduler's master nor the site's file.
fn task_grant(host: &mut Host, call: &dyn Call) -> anyhow::Result<Option<Grant>> {
    recovery::restore_missing_state(host)?;
    Ok(host.state()?.grant_of(call.key()).filter(|grant| grant.phase == Phase::Active).cloned())
}

/// Starts a job that can't wait on the GPUs that its prolog has claimed, and is still checking.
pub fn start_on_claim(host: &mut Host, call: &dyn Call) -> Result<Granted, Denial> {
    if *host.mode() == HostMode::WatchOnly {
        return Ok(Granted::default());
    }
    let make_active = |state: &mut State| {
        let is_its_claim = |grant: &&mut Grant| {
            grant.key == *call.key() && matches!(grant.phase, Phase::Claiming(_))
        };
        let claim = state.grants.iter_mut().find(is_its_claim)?;
        claim.phase = Phase::Active;
        Some(claim.clone())
    };
    let grant = host.store.update_state(make_active).map_err(Denial::fault)?;
    let grant = grant.ok_or_else(|| Denial::busy("nothing is claimed yet"))?;
    let message = "it starts while its GPUs are still being checked".to_owned();
    host.record(&Event::of_grant(Kind::Unchecked, Timestamp::now(), &grant, message));
    let fencing = Fencing::begin(host, call.to_fence());
    let anchor = grant.anchors.first().cloned();
    let cores = anchor.as_ref().map(|anchor| affinity::cores(anchor.process.pid));
    let granted = grant::join(host, &grant, anchor, cores.unwrap_or_default(), fencing)?;
    let granted = deliver(host, call, granted)?;
    Ok(Granted { is_new: true, owner: grant.owner, ..granted })
}

/// Under `enforce = false`, only the history learns what would have happened.
fn watch(host: &mut Host, call: &dyn Call) {
    let (owner, granted) = try_to_grant(host, call);
    let (gpus, message) = match &granted {
        Ok(granted) if granted.gpus.is_empty() => return,
        Ok(granted) => (&granted.gpus[..], format!("would grant {}", joined(&granted.gpus, ", "))),
        Err(denial) => (&[][..], format!("would turn it away: {denial}")),
    };
    host.record(&event(call, owner, Kind::Watch, gpus, message));
}

/// Also gives the job's owner, if the scheduler got as far as naming one.
fn try_to_grant(host: &mut Host, call: &dyn Call) -> (Option<String>, Result<Granted, Denial>) {
    // The kernel is slow to move a process, so that starts before the scheduler is asked.
    let fencing = Fencing::begin(host, call.to_fence());
    if let (Some(controls), Some(cgroup)) = (&host.controls, call.cgroup_to_enter()) {
        controls.enter(cgroup).or_warn("the scheduler's word is taken for the job's GPUs");
    }
    let job = match call.job(host) {
        Ok(job) => job,
        Err(denial) => return (call.owner(), Err(denial)),
    };
    let granted = grant::grant(host, &job, fencing);
    if call.has_starter()
        && devices::minors().next().is_some()
        && let Some(fence) = granted.as_ref().ok().and_then(|granted| granted.fence.cgroup())
    {
        gate::open(host, &job, fence)
            .or_warn(format_args!("the tasks of {} are not fenced", job.key));
    }
    (Some(job.owner), granted)
}

/// A new grant that the job can't be told of is taken back.
fn deliver(host: &mut Host, call: &dyn Call, granted: Granted) -> Result<Granted, Denial> {
    let view = match (&granted.fence, host.machine.view()) {
        // The job may see other cards than we do, or there are no device files to try. In a view
        // that knows no card, no index is certain.
        (Fence::Loose(..), _) | (Fence::Firm(_), View::Everything) => {
            View::Files(Default::default())
        }
        (Fence::NotWanted | Fence::Failed(_), _) if is_in_other_cgroup(call, host.me.pid) => {
            View::Files(Default::default())
        }
        (_, view) => view,
    };
    let allocation = Allocation {
        job: &call.key().id,
        gpus: &granted.gpus,
        inventory: &granted.inventory,
        ledger: &granted.ledger,
        view,
        config: &host.config,
    };
    let Err(denial) = call.deliver(&allocation) else {
        return Ok(granted);
    };
    if granted.is_new {
        cleanup::release(host, call.key(), Ending::TakenBack)
            .or_warn(format_args!("{} keeps a grant that it was never told of", call.key()));
    }
    Err(denial)
}

fn is_in_other_cgroup(call: &dyn Call, hook: i32) -> bool {
    let of = |pid| cgroup::for_devices(pid).ok();
    call.to_fence().is_some_and(|job| job.is_moved_later || of(job.process.pid) != of(hook))
}

/// Refuses a job that would otherwise take the node down.
fn under_job_limits(host: &Host, denial: Denial) -> Denial {
    match host.mode().limits_too_low() {
        Some(limits) if denial.outcome == Outcome::Fault => {
            Denial::refused(format!("{denial} (the job's own limit on {limits} may be the cause)"))
        }
        _ => denial,
    }
}

/// The node check keeps GPU jobs off a node that can't take them. This is for the time until it has,
/// and for a site that runs none.
fn pace(host: &Host, call: &dyn Call, denial: Denial) -> Denial {
    let key = call.key();
    let note_try = || {
        let tries = host.store.bounces.update(|bounces| bounces.note(key, Timestamp::now()));
        tries.or_warn(format_args!("cannot count the tries of {key}")).unwrap_or_default()
    };
    match (call.retry(), denial.outcome) {
        (Retry::LaterUnlessFault, Outcome::Fault) if !note_try().are_too_many => {
            return Denial { outcome: Outcome::Busy, ..denial };
        }
        (Retry::AtOnce, Outcome::Busy | Outcome::Fault) => {
            let pause = (PAUSE_FOR_EACH_TRY * note_try().earlier).min(LONGEST_PAUSE);
            sleep(pause.min(host.deadline.saturating_duration_since(Instant::now())));
        }
        (Retry::Later, Outcome::Busy | Outcome::Fault) if !key.is_by_hand() => {
            note_try();
        }
        _ => {}
    }
    denial
}

fn event(
    call: &dyn Call,
    user: Option<String>,
    kind: Kind,
    gpus: &[GpuId],
    message: String,
) -> Event {
    Event::new(kind, Timestamp::now(), gpus, message).of_job(call.key(), user.as_deref())
}
