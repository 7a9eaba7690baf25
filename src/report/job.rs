//! A job's own GPUs, for its user.

use serde_json::{Value, json};

use super::{
    SCHEMA,
    screen::{Screen, cut, or_dash},
    status::{self, Length, row},
};
use crate::{
    decide::{
        cuda,
        diagnosis::Situation,
        statement::{self, Tense},
    },
    model::{
        index_set::IndexSet,
        inventory::Gpu,
        survey::{Note, Surveyed},
        text::{counted, joined},
        usage::Statement,
    },
};

fn is_fenced(situation: &Situation) -> bool {
    let Situation { survey, here, .. } = situation;
    !here.is_loosely_fenced
        && (survey.view.hides_any() || here.grant.as_ref().is_some_and(|grant| grant.is_fenced()))
}

fn headline(situation: &Situation) -> String {
    let (here, host) = (situation.here, &situation.survey.host);
    let fence = if here.is_loosely_fenced && situation.survey.view.hides_any() {
        "in a fence that may not hold"
    } else if !is_fenced(situation) {
        "not fenced"
    } else if here.grant.as_ref().is_some_and(|grant| !grant.is_fenced()) {
        "fenced by the scheduler"
    } else {
        "fenced"
    };
    let gpus = counted(here.gpus.len(), "GPU");
    match &here.job {
        Some(job) if here.blind_spot.is_some() => {
            format!("Job {} ({}), seen from {host}", job.label(), situation.scheduler)
        }
        Some(job) => {
            format!("Job {} ({}) on {host}: {gpus}, {fence}", job.label(), situation.scheduler)
        }
        None if here.is_in_job() => {
            format!("An unnamed job or container on {host}: {gpus}, {fence}")
        }
        None => format!("No job on {host}"),
    }
}

pub fn table(
    screen: &mut Screen,
    situation: &Situation,
    so_far: Option<&Statement>,
    notes: &[Note],
    length: Length,
) {
    screen.line(&headline(situation));
    screen.around(notes, |screen| {
        body(screen, situation, length);
        if let Some(so_far) = so_far
            && !statement::rows(so_far, Tense::SoFar).is_empty()
        {
            screen.gap();
            screen.line(&format!("So far: {}", statement::headline(std::slice::from_ref(so_far))));
            super::statement::rows(screen, so_far, Tense::SoFar);
        }
    });
}

fn body(screen: &mut Screen, situation: &Situation, length: Length) {
    let own = situation.own();
    let gpus: Vec<Gpu> = own.iter().map(|(gpu, _)| gpu.clone()).collect();
    if !own.is_empty() {
        let rows = own.iter().map(|(gpu, surveyed)| {
            let reading = surveyed.reading.as_ref();
            vec![
                or_dash(situation.ordinal(gpu)),
                gpu.id.label.clone(),
                cut(&status::model(gpu), 22),
                status::memory(gpu, reading),
                or_dash(surveyed.mode()),
                surveyed.health().to_owned(),
            ]
        });
        screen.table(
            std::iter::once(row(["In job", "On node", "Model", "GiB", "Mode", "Health"]))
                .chain(rows),
        );
    }
    if length == Length::Long {
        status::links(screen, &gpus);
    }
    let beside: IndexSet = gpus.iter().flat_map(|gpu| gpu.card.cpus.iter()).collect();
    if length == Length::Long && !beside.is_empty() && !situation.cores.is_empty() {
        screen.gap();
        screen.labelled(
            "Cores: ",
            &format!("{} for this job; {beside} beside its GPUs", situation.cores),
        );
    }
    if situation.here.hosts.iter().any(|host| *host != situation.survey.host) {
        screen.gap();
        screen.labelled("Hosts: ", &joined(&situation.here.hosts, ", "));
    }
    if let Some(Ok(devices)) = &situation.cuda {
        let all = situation.survey.inventory.gpus();
        let rows = devices.iter().enumerate().map(|(ordinal, device)| {
            let gpu = all.iter().find(|gpu| cuda::is_device(gpu, device));
            vec![
                ordinal.to_string(),
                or_dash(gpu.map(|gpu| &gpu.id.label)),
                or_dash(device.uuid.as_ref()),
                cut(&device.name, 26),
            ]
        });
        match devices.len() {
            0 => screen.line("CUDA sees no device."),
            _ => {
                screen.table(std::iter::once(row(["CUDA", "On node", "UUID", "Name"])).chain(rows))
            }
        }
    }
}

pub fn json(situation: &Situation, so_far: Option<&Statement>, notes: &[Note]) -> Value {
    let gpu = |(gpu, surveyed): &(Gpu, &Surveyed)| {
        let mut fields = status::gpu_json(gpu, surveyed);
        fields["in_job"] = json!(situation.ordinal(gpu));
        fields
    };
    let here = situation.here;
    let job =
        here.job.as_ref().map(|job| json!({ "id": job.label(), "scheduler": job.scheduler() }));
    json!({
        "schema": SCHEMA,
        "host": situation.survey.host,
        "job": job,
        "granted": here.grant.is_some(),
        "fenced": is_fenced(situation),
        "hosts": here.hosts,
        "cores": situation.cores,
        "gpus": situation.own().iter().map(gpu).collect::<Vec<_>>(),
        "cuda": situation.cuda.as_ref().and_then(|answer| answer.as_ref().ok()),
        "so_far": so_far,
        "notes": notes,
    })
}
