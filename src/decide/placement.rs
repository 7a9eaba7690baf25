//! Which GPUs a request gets.

use std::collections::BTreeMap;

use super::{
    availability::{Availability, Facts},
    best_set::Graph,
};
use crate::model::{
    grant::{Grant, Phase},
    index_set::IndexSet,
    inventory::{Gpu, Inventory},
    job::Job,
    link::Link,
    request::{Count, Request},
    text::{counted, gib, joined},
};

/// How many obstacles a message names.
const NAMED_OBSTACLES: usize = 8;

#[derive(Debug, PartialEq)]
pub enum Shortage {
    /// Not even if the node were well and empty. Says what the node has.
    Never(String),
    /// By that rule of this node's own, which other nodes may not have.
    NotHere(String),
    /// Not until another hook has finished with a GPU.
    Soon,
    NotNow,
}

pub fn place<'a>(
    job: &Job,
    inventory: &'a Inventory,
    facts: Facts,
) -> Result<Vec<Gpu<'a>>, Shortage> {
    let request = &job.request;
    let all = inventory.gpus();
    let offered: Vec<(&Gpu, Availability)> = all
        .iter()
        .map(|gpu| (gpu, facts.availability(gpu)))
        .filter(|(_, availability)| !matches!(availability, Availability::Excluded(_)))
        .collect();
    let fitting: Vec<&(&Gpu, Availability)> =
        offered.iter().filter(|(gpu, _)| request.accepts(gpu)).collect();
    let least = facts.config.min_gpus as usize;
    let count = match request.gpus {
        Count::Exactly(count) if count < least => {
            let rule = format!("this node gives out no fewer than {least} at a time");
            return Err(Shortage::NotHere(rule));
        }
        Count::Exactly(count) => count,
        Count::All => {
            fitting.iter().filter(|(_, availability)| !availability.is_sick()).count().max(least)
        }
    };

    // `sharers` says how many jobs share a GPU that may be had, and is `None` for any other.
    let best_among = |sharers: fn(&Request, &Availability) -> Option<usize>| {
        let candidates: Vec<(&Gpu, usize)> = fitting
            .iter()
            .filter_map(|(gpu, availability)| Some((*gpu, sharers(request, availability)?)))
            .collect();
        best(&candidates, count, request, &job.cores)
    };
    // Sharers keep together, which leaves whole GPUs to the jobs that need them.
    if request.share
        && let Some(chosen) = best_among(shared_already)
    {
        return Ok(chosen);
    }
    if let Some(chosen) = best_among(available_now) {
        return Ok(chosen);
    }
    if best_among(available_soon).is_some() {
        return Err(Shortage::Soon);
    }
    // Nothing is known of a card that has never answered, so it might be the one.
    let has_unknown_card = inventory.unidentified() > 0
        || offered.iter().any(|(gpu, _)| gpu.card.lost && gpu.card.memory_mib.is_none());
    let might_do = has_unknown_card && offered.len() + inventory.unidentified() >= count;
    if might_do || best_among(|_, _| Some(0)).is_some() {
        return Err(Shortage::NotNow);
    }

    let gpus: Vec<&Gpu> = offered.iter().map(|(gpu, _)| *gpu).collect();
    let mut text = what_the_node_has(request, &gpus);
    if fitting.len() >= count {
        text += ", but not that many with peer access to each other";
    } else if request.mode.is_some() && gpus.iter().any(|gpu| gpu.instance.is_some()) {
        text += ", and the mode of a MIG instance can't be changed";
    }
    if gpus.len() < all.len() {
        text += &format!(" ({} excluded)", all.len() - gpus.len());
    }
    Err(Shortage::Never(text))
}

fn may_join(request: &Request, grant: &Grant) -> bool {
    request.share && grant.request.share && !grant.adopted
}

fn shared_already(request: &Request, availability: &Availability) -> Option<usize> {
    let Availability::Held(grants) = availability else {
        return None;
    };
    // Until the first holder's prolog is done, the GPU's mode may still change.
    let is_set_up = grants.iter().any(|grant| grant.phase == Phase::Active);
    (is_set_up && grants.iter().all(|grant| may_join(request, grant))).then_some(grants.len())
}

fn available_now(request: &Request, availability: &Availability) -> Option<usize> {
    match availability {
        Availability::Free => Some(0),
        _ => shared_already(request, availability),
    }
}

fn available_soon(request: &Request, availability: &Availability) -> Option<usize> {
    let will_do = |grant: &&Grant| grant.phase.is_cleaning() || may_join(request, grant);
    match availability {
        Availability::Held(grants) if grants.iter().all(will_do) => Some(0),
        _ => available_now(request, availability),
    }
}

/// Each candidate comes with the number of jobs that share it already.
fn best<'a>(
    candidates: &[(&Gpu<'a>, usize)],
    count: usize,
    request: &Request,
    cores: &IndexSet,
) -> Option<Vec<Gpu<'a>>> {
    if candidates.len() < count {
        return None;
    }
    let gpu = |at: usize| candidates[at].0;
    let link = |a, b| (!request.p2p || gpu(a).is_peer_of(gpu(b))).then(|| gpu(a).link_to(gpu(b)));
    let dislike = |at: usize| {
        let sharers = match candidates[at].1 {
            0 if request.share => 255,
            sharers => sharers.min(254) as u32,
        };
        // Three ranks in one number. The gaps leave room for the sum over any set.
        sharers << 22 | u32::from(gpu(at).card.display) << 11 | u32::from(is_far(gpu(at), cores))
    };
    let set = Graph::new(
        candidates.len(),
        link,
        |a, b| gpu(a).model() == gpu(b).model(),
        dislike,
        |at| gpu(at).memory_mib().unwrap_or(0),
    )
    .best(count)?;
    Some(set.into_iter().map(|at| gpu(at).clone()).collect())
}

pub fn is_far(gpu: &Gpu, cores: &IndexSet) -> bool {
    !cores.is_empty() && !gpu.card.cpus.is_empty() && !gpu.card.cpus.intersects(cores)
}

fn what_the_node_has(request: &Request, gpus: &[&Gpu]) -> String {
    if gpus.is_empty() {
        return "this node has no GPU to give".to_owned();
    }
    let mut kinds: BTreeMap<String, usize> = BTreeMap::new();
    for gpu in gpus {
        let kind = match (request.min_memory, gpu.memory_mib()) {
            (Some(_), Some(mib)) => format!("{} of {} GiB", gpu.short_model(), gib(mib)),
            _ => gpu.short_model().to_owned(),
        };
        *kinds.entry(kind).or_default() += 1;
    }
    let kinds = kinds.iter().map(|(kind, count)| format!("{count} x {kind}"));
    format!("this node has {}", joined(kinds, " and "))
}

/// "1 is free (GPU 2: job 4698; GPU 3: quarantined, Xid 79)". `holder` describes a grant.
pub fn obstacles(
    request: &Request,
    inventory: &Inventory,
    facts: Facts,
    holder: impl Fn(&Grant) -> String,
) -> String {
    let mut free = 0;
    let mut blocked: Vec<(String, Vec<String>)> = Vec::new();
    let mut gpus: Vec<(Gpu, Availability)> = (inventory.gpus().into_iter())
        .filter(|gpu| request.accepts(gpu) || gpu.card.lost)
        .map(|gpu| {
            let availability = facts.availability(&gpu);
            (gpu, availability)
        })
        .collect();
    // Where the list is cut, what needs an admin is worth more than one more holder.
    if gpus.len() > NAMED_OBSTACLES {
        gpus.sort_by_key(|(_, availability)| matches!(availability, Availability::Held(_)));
    }
    for (gpu, availability) in &gpus {
        if matches!(availability, Availability::Free) {
            free += 1;
            continue;
        }
        let reason = availability.describe(gpu, &holder);
        match blocked.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, labels)) => labels.push(gpu.id.label.clone()),
            None => blocked.push((reason, vec![gpu.id.label.clone()])),
        }
    }
    let mut reasons: Vec<String> = (blocked.iter().take(NAMED_OBSTACLES))
        .map(|(reason, labels)| format!("GPU {}: {reason}", labels.join(",")))
        .collect();
    if blocked.len() > NAMED_OBSTACLES {
        reasons.push(format!("{} more", blocked.len() - NAMED_OBSTACLES));
    }
    if inventory.unidentified() > 0 {
        reasons.push(format!("{} not answering", counted(inventory.unidentified(), "card")));
    }
    let free = match free {
        0 => "none is free".to_owned(),
        1 => "1 is free".to_owned(),
        _ => format!("{free} are free"),
    };
    format!("{free} ({})", reasons.join("; "))
}

/// Why `chosen` is the set that [`place`] gave.
pub fn explain(job: &Job, chosen: &[Gpu], inventory: &Inventory, facts: Facts) -> String {
    let free: Vec<Gpu> = (inventory.gpus().into_iter())
        .filter(|gpu| {
            job.request.accepts(gpu) && matches!(facts.availability(gpu), Availability::Free)
        })
        .collect();
    let passed: Vec<&Gpu> =
        free.iter().filter(|gpu| chosen.iter().all(|chosen| chosen.id != gpu.id)).collect();
    let mut reasons = Vec::new();
    if let Some(link) = weakest_link(chosen) {
        reasons.push(format!(
            "their weakest link is {} ({link}), and no free set has better",
            link.in_words()
        ));
    }
    if chosen.iter().any(|gpu| matches!(facts.availability(gpu), Availability::Held(_))) {
        reasons.push("sharers keep together".to_owned());
    }
    if chosen.iter().all(|gpu| !gpu.card.display) && passed.iter().any(|gpu| gpu.card.display) {
        reasons.push("a card that drives a display comes last".to_owned());
    }
    if chosen.iter().all(|gpu| !is_far(gpu, &job.cores))
        && passed.iter().any(|gpu| is_far(gpu, &job.cores))
    {
        reasons.push(format!("the job's cores ({}) are on that socket", job.cores));
    }
    reasons.push(match passed.len() {
        0 => "nothing else that fits is free".to_owned(),
        left => format!("among equals, this leaves the best links between the {left} still free"),
    });
    reasons.join("; ")
}

pub fn weakest_link(gpus: &[Gpu]) -> Option<Link> {
    (gpus.iter().enumerate()).flat_map(|(at, a)| gpus[..at].iter().map(|b| a.link_to(b))).min()
}
