//! What became of a job's GPUs, for its owner and for the history.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    figures,
    statement::{self, Tense},
    xid,
};
use crate::model::{
    event::{Event, EventGpu},
    finding::Finding,
    grant::Grant,
    ids::{GpuId, ProcessId},
    inventory::Gpu,
    reading::KernelLog,
    text::{counted, joined},
    usage::{GpuUse, Statement},
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Summary {
    pub statement: Statement,
    /// The job's id as its scheduler's own listings show it.
    pub short_id: String,
    /// The job had other hosts, of which this says nothing.
    pub is_partial: bool,
    pub advice: Option<String>,
    /// A GPU had an error under the job, or the job's leftover processes were ended.
    #[serde(default)]
    pub has_incident: bool,
}

/// What befell one GPU, beside its figures.
pub struct GpuSummary {
    ended: Vec<(ProcessId, String)>,
    pub trouble: Vec<String>,
}

impl GpuSummary {
    pub fn new(gpu: &GpuId, grant: &Grant, log: &KernelLog) -> Self {
        // On a card with other tenants, an Xid may as well be theirs.
        let had_card_alone = gpu.part_of.is_none() && !grant.request.share;
        let mut trouble = Vec::new();
        if had_card_alone && grant.log_sequence.is_some() {
            for (xid, _) in xid::kinds(&log.xids, grant.log_sequence) {
                if xid.pci.same_slot(gpu.pci) && !trouble.contains(&xid::name(xid.code)) {
                    trouble.push(xid::name(xid.code));
                }
            }
        }
        Self { ended: Vec::new(), trouble }
    }

    pub fn note_ended(&mut self, process: ProcessId, name: &str) {
        if self.ended.iter().all(|(known, _)| *known != process) {
            self.ended.push((process, name.to_owned()));
        }
    }

    pub fn add_findings(&mut self, findings: &[Finding]) {
        let grave = findings.iter().filter(|finding| finding.calls_for_quarantine());
        self.trouble
            .extend(grave.map(|finding| format!("{}, so it is quarantined", finding.reason)));
    }

    pub fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if !self.ended.is_empty() {
            let names = self.ended.iter().take(4).map(|(id, name)| format!("{name} {}", id.pid));
            let count = counted(self.ended.len(), "leftover process");
            remarks.push(format!("ended {count} ({})", joined(names, ", ")));
        }
        remarks.extend(self.trouble.iter().cloned());
        remarks
    }
}

/// What the grant's meters say of `gpus` up to `until`.
pub fn statement_of(grant: &Grant, gpus: &[Gpu], host: String, until: Timestamp) -> Statement {
    let age = grant.age_at(until);
    let of_gpu = |gpu: &Gpu| {
        let meter = grant.meters.get(&gpu.id.uuid);
        let figures = meter.map(|meter| figures::of(meter, age)).unwrap_or_default();
        let mut remarks = Vec::new();
        if figures.basis.is_none() {
            remarks.extend(figures::why_unknown(meter, gpu.id.part_of.is_some()));
        }
        remarks.extend(meter.and_then(figures::slowed_enough_to_tell));
        GpuUse { label: gpu.id.label.clone(), figures, remarks }
    };
    Statement {
        job: grant.key.id.clone(),
        host,
        until,
        seconds: (age + 500) / 1000,
        gpus: gpus.iter().map(of_gpu).collect(),
        ..Statement::of_models(gpus.iter().map(|gpu| (gpu.short_model(), gpu.memory_mib())))
    }
}

/// What a release has kept of one. `gpus` are the node's.
pub fn statement_in(event: &Event, gpus: &[Gpu]) -> Option<Statement> {
    let model = |its: &EventGpu| match gpus.iter().find(|gpu| gpu.id.uuid == its.uuid) {
        Some(gpu) => (gpu.short_model(), gpu.memory_mib()),
        None => ("", None),
    };
    let of_gpu = |gpu: &EventGpu| GpuUse {
        label: gpu.label.clone(),
        figures: gpu.figures.clone().unwrap_or_default(),
        remarks: Vec::new(),
    };
    Some(Statement {
        job: event.job.clone()?,
        host: event.host.clone().unwrap_or_default(),
        until: event.time,
        seconds: (event.time.duration_since(event.since?).as_millis() as u64 + 500) / 1000,
        gpus: event.gpus.iter().map(of_gpu).collect(),
        ..Statement::of_models(event.gpus.iter().map(model))
    })
}

impl Summary {
    fn headline(&self) -> String {
        statement::headline(std::slice::from_ref(&self.statement))
    }

    /// Returns true if the job is to be shown this summary, given the site's `job_summary`.
    pub fn is_for_job(&self, job_summary: bool) -> bool {
        self.has_incident
            || (job_summary && !statement::rows(&self.statement, Tense::Ended).is_empty())
    }

    /// With the name by which the scheduler shows the job.
    pub fn renamed(&self, name: &str) -> Self {
        let statement = Statement { job: name.to_owned(), ..self.statement.clone() };
        Self { statement, short_id: name.to_owned(), ..self.clone() }
    }

    pub fn lines(&self) -> Vec<String> {
        let Statement { job, host, .. } = &self.statement;
        let place = if self.is_partial { format!(" on {host}") } else { String::new() };
        let mut rows = statement::rows(&self.statement, Tense::Ended);
        if let Some(((_, last), advice)) = rows.last_mut().zip(self.advice.as_ref()) {
            *last += &format!(". {advice}");
        }
        let mut lines = vec![format!("job {job}{place}: {}", self.headline())];
        lines.extend(statement::lines(&rows));
        if self.is_partial {
            lines.push(format!("  For all of its hosts together: gpu-check why {}", self.short_id));
        }
        lines
    }

    pub fn in_one_line(&self) -> String {
        let rows = statement::rows(&self.statement, Tense::Ended);
        let rows = rows.iter().map(|(name, text)| format!("{name}: {text}"));
        joined(std::iter::once(self.headline()).chain(rows), "; ")
    }
}
