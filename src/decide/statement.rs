//! A job's use of its GPUs, in a few lines.

use crate::model::{
    index_set::IndexSet,
    text::{counted, gib, joined, span},
    usage::{Basis, GpuUse, Statement},
};

/// Beyond this many GPUs, those that are within a few points of each other share a line.
const GPUS_TOLD_SINGLY: usize = 4;
const FEW_POINTS: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Tense {
    SoFar,
    Ended,
}

/// "4 x A100 for 2h10m, 1.9 kWh", over all of a job's hosts.
pub fn headline(hosts: &[Statement]) -> String {
    let gpus = || hosts.iter().flat_map(|host| &host.gpus);
    let model = hosts.first().map_or("", |host| &host.model);
    let mut line = if !model.is_empty() && hosts.iter().all(|host| host.model == model) {
        format!("{} x {model}", gpus().count())
    } else {
        counted(gpus().count(), "GPU")
    };
    if hosts.len() > 1 {
        line += &format!(" on {} hosts", hosts.len());
    }
    if let Some(seconds @ 1..) = hosts.iter().map(|host| host.seconds).max() {
        line += &format!(" for {}", span(seconds as i64));
    }
    match gpus().map(|gpu| gpu.figures.energy_wh).sum() {
        Some(wh @ 1000.0..) => line += &format!(", {:.1} kWh", wh / 1000.0),
        Some(wh @ 0.05..) => line += &format!(", {wh:.1} Wh"),
        _ => {}
    }
    let percent: Option<u32> = gpus().map(|gpu| gpu.figures.utilization_percent).sum();
    if let Some(sum) = percent.filter(|_| hosts.len() > 1) {
        line += &format!(", {:.0}% busy", f64::from(sum) / gpus().count() as f64);
    }
    line
}

/// "GPU 1-3" and what there is to say of those. The GPUs that were never used come last.
pub fn rows(statement: &Statement, tense: Tense) -> Vec<(String, String)> {
    let words = |gpus: &[&GpuUse]| in_words(gpus, statement, tense);
    let are_alike = |a: &GpuUse, b: &GpuUse| {
        let percents = a.figures.utilization_percent.zip(b.figures.utilization_percent);
        let are_close = percents.is_some_and(|(a, b)| a.abs_diff(b) <= FEW_POINTS)
            && (a.figures.basis, &a.remarks) == (b.figures.basis, &b.remarks);
        (are_close && statement.gpus.len() > GPUS_TOLD_SINGLY) || words(&[a]) == words(&[b])
    };
    let mut groups: Vec<Vec<&GpuUse>> = Vec::new();
    let gpus = statement.gpus.iter();
    for gpu in gpus.clone().filter(|gpu| !is_unused(gpu)).chain(gpus.filter(|gpu| is_unused(gpu))) {
        match groups.iter_mut().find(|group| are_alike(group[0], gpu)) {
            Some(group) => group.push(gpu),
            None => groups.push(vec![gpu]),
        }
    }
    let rows = groups.iter().map(|group| (format!("GPU {}", labels(group)), words(group)));
    rows.filter(|(_, text)| !text.is_empty()).collect()
}

/// Indented, in two columns.
pub fn lines(rows: &[(String, String)]) -> Vec<String> {
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    rows.iter().map(|(name, text)| format!("  {name:width$}  {text}")).collect()
}

/// Only where the driver proves that some of a job's GPUs would have done. `fewest` is the least that
/// the node grants.
pub fn advice(statement: &Statement, fewest: usize) -> Option<String> {
    let used = statement.gpus.iter().filter(|gpu| !is_unused(gpu));
    let has_worked = used.clone().any(|gpu| gpu.figures.utilization_percent > Some(0));
    let enough = used.count().max(fewest);
    (has_worked && enough < statement.gpus.len())
        .then(|| format!("Ask for {}, and the job may start sooner.", counted(enough, "GPU")))
}

fn is_unused(gpu: &GpuUse) -> bool {
    gpu.figures.basis == Some(Basis::Unused)
}

fn labels(gpus: &[&GpuUse]) -> String {
    let list = joined(gpus.iter().map(|gpu| &gpu.label), ",");
    list.parse::<IndexSet>().map_or(list, |numbers| numbers.to_string())
}

fn in_words(gpus: &[&GpuUse], statement: &Statement, tense: Tense) -> String {
    let (first, figures) = (gpus[0], || gpus.iter().map(|gpu| &gpu.figures));
    let percents = || figures().filter_map(|it| it.utilization_percent);
    let mut facts = Vec::new();
    match percents().min().zip(percents().max()) {
        _ if is_unused(first) && tense == Tense::SoFar => facts.push("not used so far".to_owned()),
        _ if is_unused(first) => facts.push("never used".to_owned()),
        // One sample of a job that has only just started shows nothing.
        Some((_, 0))
            if first.figures.basis == Some(Basis::Samples) && first.figures.samples <= Some(1) => {}
        Some((least, most)) => {
            let range = if least < most { format!("{least}-") } else { String::new() };
            let mut busy = format!("{range}{most}% busy");
            if first.figures.basis == Some(Basis::Samples) {
                let samples = figures().filter_map(|it| it.samples).min().unwrap_or(0);
                busy += &format!(" in {}", counted(samples as usize, "sample"));
            }
            let seen = figures().filter_map(|it| it.seen_seconds).min().unwrap_or(0);
            if seen + 2 < statement.seconds * 9 / 10 {
                busy += &format!(" over the {} that it was seen", span(seen as i64));
            }
            facts.push(busy);
            let idle = figures().map(|it| it.idle_seconds).min().flatten().unwrap_or(0);
            if most > 0 && idle >= (statement.seconds / 10).max(60) {
                facts.push(format!("idle for {}", span(idle as i64)));
            }
        }
        None => {}
    }
    if let Some(peak @ 1..) = figures().filter_map(|it| it.peak_memory_mib).max() {
        let total = statement.memory_mib.map_or(String::new(), |mib| format!(" of {}", gib(mib)));
        let peak = if peak < 103 { "under 0.1".to_owned() } else { gib(peak) };
        facts.push(format!("peak {peak}{total} GiB"));
    }
    facts.extend(first.remarks.iter().cloned());
    facts.join(", ")
}
