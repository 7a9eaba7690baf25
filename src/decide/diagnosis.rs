//! What is wrong with a job's use of its GPUs, each with its cause and a fix.

use super::{
    cuda::{self, Flaw},
    cuda_error::{self, Blame},
    node_notes, numbering, placement,
};
use crate::model::{
    finding::Finding,
    index_set::IndexSet,
    inventory::Gpu,
    job::Hints,
    reading::{CudaDevice, Failure, Mode},
    survey::{CurrentJob, Level, Note, Survey, Surveyed},
    text::{counted, joined, quoted},
};

const INVALID_DEVICE: i32 = 101;

pub struct Situation<'a> {
    pub survey: &'a Survey,
    pub here: &'a CurrentJob,
    /// The name of the job's scheduler, and how to ask it for things.
    pub scheduler: &'a str,
    pub hints: Hints,
    /// The fix for someone who is in no known job.
    pub how_to_start_a_job: String,
    /// The command that sets the job's variables again, in the syntax of the caller's shell.
    pub reset_command: &'a str,
    /// `CUDA_VISIBLE_DEVICES` and `CUDA_DEVICE_ORDER`.
    pub list: Option<&'a str>,
    pub order: Option<&'a str>,
    pub cores: IndexSet,
    pub cuda: Option<Result<Vec<CudaDevice>, Failure>>,
}

impl<'a> Situation<'a> {
    pub fn own(&self) -> Vec<(Gpu<'a>, &'a Surveyed)> {
        self.survey.rows().filter(|(gpu, _)| self.is_own(gpu)).collect()
    }

    fn is_own(&self, gpu: &Gpu) -> bool {
        self.here
            .gpus
            .iter()
            .any(|own| own.uuid == gpu.id.uuid || (own.part_of.is_none() && own.pci == gpu.id.pci))
    }

    /// What CUDA counts, in its order. In a fence, other jobs' MIG instances are out of reach.
    fn reachable(&self) -> Vec<Gpu<'a>> {
        let is_fenced = self.here.grant.as_ref().is_some_and(|grant| grant.is_fenced());
        let mut all = cuda::reachable(&self.survey.inventory, &self.survey.view);
        all.retain(|gpu| !is_fenced || gpu.instance.is_none() || self.is_own(gpu));
        all
    }

    /// The number of `gpu` in a program that starts here. If the variable is wrong, the number
    /// that it will have once that is mended. `None` if a valid variable leaves it out.
    pub fn ordinal(&self, gpu: &Gpu) -> Option<usize> {
        let reachable = self.reachable();
        match self.list.map(|list| cuda::resolve(list, &reachable)) {
            Some((seen, None)) if seen.iter().all(|visible| self.is_own(visible)) => {
                seen.iter().position(|visible| visible.id == gpu.id)
            }
            _ => self.own().iter().position(|(own, _)| own.id == gpu.id),
        }
    }

    fn how_to_ask_for_a_gpu(&self) -> &str {
        if self.here.job.is_some() { self.hints.gpu } else { &self.how_to_start_a_job }
    }

    pub fn diagnose(&self) -> Vec<Note> {
        let mut notes: Vec<Note> = node_notes::of_trouble(self.survey).collect();
        if let Some(denial) = &self.here.denial {
            notes.push(Note::new(
                Level::Problem,
                "turned_away",
                format!("This job was given no GPU: {denial}."),
            ));
        } else if let Some(blind_spot) = self.here.blind_spot {
            notes.push(blind_spot.note());
        } else if !self.here.is_in_job() {
            let text =
                "This login is not part of a batch job, so none of this node's GPUs is yours.";
            notes.push(
                Note::new(Level::Warning, "not_a_job", text).fix(self.how_to_ask_for_a_gpu()),
            );
        } else {
            if self.here.gpus.is_empty() {
                notes.push(
                    Note::new(Level::Warning, "no_gpu", "This job asked for no GPU.")
                        .fix(self.how_to_ask_for_a_gpu()),
                );
            }
            let of_variables = self.of_variables().or_else(|| self.of_unnamed_gpus());
            notes.extend(of_variables.map(|note| note.fix(self.reset_command)));
            notes.extend(
                self.of_modes().into_iter().chain(self.of_placement()).chain(self.of_processes()),
            );
            let unfit = self.own().into_iter().flat_map(|(_, gpu)| node_notes::of_health(gpu));
            notes.extend(
                unfit
                    .filter(|note| note.code == "health")
                    .map(|note| note.fix("tell the admins, and submit the job again")),
            );
        }
        notes.extend(self.of_cuda());
        notes.sort_by_key(|note| std::cmp::Reverse(note.level));
        notes
    }

    pub fn of_variables(&self) -> Option<Note> {
        let reachable = self.reachable();
        let (code, text) = match self.list {
            None if reachable.iter().all(|gpu| self.is_own(gpu)) => return None,
            None => (
                "unset",
                "CUDA_VISIBLE_DEVICES is not set, so CUDA also uses GPUs that are not this job's."
                    .to_owned(),
            ),
            Some("" | "-1" | "NoDevFiles") if self.own().is_empty() => return None,
            Some("") => ("empty", "CUDA_VISIBLE_DEVICES is empty, so CUDA sees no GPU.".to_owned()),
            Some(list) => {
                let (code, fault) = self.fault_in(list, &reachable)?;
                (code, format!("CUDA_VISIBLE_DEVICES={} {fault}", quoted(list).trim_matches('"')))
            }
        };
        Some(Note::new(Level::Problem, code, text))
    }

    fn of_unnamed_gpus(&self) -> Option<Note> {
        let own = self.own();
        let unnamed: Vec<&String> = (own.iter().map(|(gpu, _)| gpu))
            .filter(|gpu| self.ordinal(gpu).is_none() && gpu.instance.is_none())
            .map(|gpu| &gpu.id.label)
            .collect();
        let text = format!(
            "CUDA_VISIBLE_DEVICES leaves out this job's GPU {}, so programs started here won't \
             use all that it holds.",
            joined(&unnamed, ",")
        );
        (!unnamed.is_empty()).then(|| Note::new(Level::Note, "unnamed", text))
    }

    /// A note's code, and the rest of a sentence that begins with the variable.
    fn fault_in(&self, list: &str, reachable: &[Gpu]) -> Option<(&'static str, String)> {
        let (seen, flaw) = cuda::resolve(list, reachable);
        match flaw {
            Some(Flaw::Malformed(entry)) => {
                let advice = "It takes numbers or UUIDs, with commas.";
                Some((
                    "malformed",
                    format!("is malformed: CUDA stops at {}. {advice}", quoted(&entry)),
                ))
            }
            Some(Flaw::Repeated(entry)) => {
                Some(("duplicate", format!("names {} twice, so CUDA sees no GPU.", quoted(&entry))))
            }
            Some(Flaw::NoSuchDevice(entry)) => {
                Some(self.no_such_device(&entry, seen.len(), reachable.len()))
            }
            None if self.order_matters(list, reachable) => {
                let text = "may name another job's GPU: this node has mixed cards, and without \
                            CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA counts the fastest first.";
                Some(("device_order", text.to_owned()))
            }
            None => {
                let foreign = seen.iter().find(|gpu| !self.is_own(gpu))?;
                let surveyed = self.survey.gpus.iter().find(|surveyed| surveyed.id == foreign.id);
                let whose = match surveyed.and_then(|surveyed| surveyed.holders.first()) {
                    Some(holder) => format!("belongs to {}", holder.grant.key),
                    None => "is not this job's".to_owned(),
                };
                Some(("foreign", format!("names {}, which {whose}.", foreign.id)))
            }
        }
    }

    fn order_matters(&self, list: &str, reachable: &[Gpu]) -> bool {
        list.split(',').any(|entry| entry.trim().parse::<u32>().is_ok())
            && self.order != Some(numbering::PCI_ORDER)
            && reachable.iter().any(|gpu| gpu.model() != reachable[0].model())
            && reachable.len() > self.own().len()
    }

    /// CUDA stopped at `entry`, after `seen` good ones.
    fn no_such_device(&self, entry: &str, seen: usize, reachable: usize) -> (&'static str, String) {
        let names = match seen {
            0 => "names no device".to_owned(),
            _ => format!("names no device as {}", quoted(entry)),
        };
        let can_open = match reachable {
            0 => "no GPU".to_owned(),
            1 => "one GPU, and CUDA calls it 0".to_owned(),
            count => format!("{count} GPUs, and CUDA calls them 0 to {}", count - 1),
        };
        let is_node_number = self.own().iter().any(|(gpu, _)| {
            gpu.id.label == entry || gpu.card.minor.is_some_and(|minor| minor.to_string() == entry)
        });
        if is_node_number && self.survey.view.hides_any() {
            let why = "That is the node's number for it, but this job can open";
            ("host_number", format!("{names}. {why} {can_open}."))
        } else {
            ("out_of_range", format!("{names}. This job can open {can_open}."))
        }
    }

    fn of_modes(&self) -> Vec<Note> {
        let mut exclusive = self.own();
        exclusive.retain(|(_, surveyed)| surveyed.mode() == Some(Mode::ExclusiveProcess));
        let mut notes = Vec::new();
        for (gpu, surveyed) in &exclusive {
            let Some(user) = surveyed.users.first() else {
                continue;
            };
            let text = format!(
                "{} takes one process at a time, and {} is on it. A second one will find it busy.",
                gpu.id,
                user.describe()
            );
            let fix = format!("let pid {} end, or {}", user.pid, self.hints.shared_mode);
            notes.push(Note::new(Level::Warning, "exclusive_in_use", text).fix(fix));
        }
        if exclusive.len() > 1 {
            let text = "These GPUs take one process each. MPI and peer-to-peer programs, \
                        whose processes open each other's GPUs, fail on them.";
            notes.push(
                Note::new(Level::Warning, "exclusive_peers", text).fix(self.hints.shared_mode),
            );
        }
        notes
    }

    fn of_placement(&self) -> Vec<Note> {
        let own: Vec<Gpu> = self.own().into_iter().map(|(gpu, _)| gpu).collect();
        let mut notes = Vec::new();
        if own.len() > 1 && own.iter().any(|gpu| gpu.instance.is_some()) {
            let text = "On drivers before 570, a CUDA process that is given a MIG instance \
                        sees only that one.";
            let fix = "start one process for each, with one entry of CUDA_VISIBLE_DEVICES";
            notes.push(Note::new(Level::Note, "several_instances", text).fix(fix));
        } else {
            notes.extend(self.of_peer_access(&own));
        }
        notes.extend(self.of_cores(&own));
        notes
    }

    fn of_peer_access(&self, own: &[Gpu]) -> Option<Note> {
        let mut pairs =
            own.iter().enumerate().flat_map(|(at, a)| own[at + 1..].iter().map(move |b| (a, b)));
        // With no links known, nothing is known of peers either.
        let (a, b) = pairs.find(|(a, b)| !a.card.links.0.is_empty() && !a.is_peer_of(b))?;
        let text = format!(
            "{} and {} have no peer access, so copies between them go through host memory.",
            a.id, b.id
        );
        let note = Note::new(Level::Note, "no_peer_access", text);
        let node_has_peers = self.survey.inventory.cards.iter().any(|card| !card.peers.is_empty());
        let can_do_better = node_has_peers && own.len() < self.survey.gpus.len();
        Some(if can_do_better { note.fix(self.hints.peer_access) } else { note })
    }

    fn of_cores(&self, own: &[Gpu]) -> Option<Note> {
        if own.is_empty() || !own.iter().all(|gpu| placement::is_far(gpu, &self.cores)) {
            return None;
        }
        let beside: IndexSet = own.iter().flat_map(|gpu| gpu.card.cpus.iter()).collect();
        let text = format!(
            "This job runs on cores {}, but its GPUs are beside cores {beside}. \
             Copies cross sockets.",
            self.cores
        );
        let fix = self.hints.near_cores.map_or(format!("taskset -cp {beside} $$"), str::to_owned);
        Some(Note::new(Level::Warning, "far_cores", text).fix(fix))
    }

    fn of_processes(&self) -> Vec<Note> {
        let Some(job) = &self.here.job else {
            return Vec::new();
        };
        let mut notes = Vec::new();
        for (gpu, surveyed) in self.survey.rows() {
            for user in surveyed.intruders().filter(|user| user.name.is_some()) {
                let (who, pid, id) = (user.describe(), user.pid, &gpu.id);
                let is_this_jobs = user.job.as_ref().is_some_and(|theirs| theirs.same_job(job));
                if self.is_own(&gpu) && !is_this_jobs {
                    let of =
                        user.job.as_ref().map_or(String::new(), |other| format!(" of {other}"));
                    let text = format!("{who}{of} is on this job's {id}.");
                    let fix = format!("ask its owner or an admin to run: kill {pid}");
                    notes.push(Note::new(Level::Problem, "stranger", text).fix(fix));
                } else if !self.is_own(&gpu) && is_this_jobs {
                    let text = format!("This job's {who} is on {id}, which it was not given.");
                    let fix = format!(
                        "kill {pid}, and keep the program from setting CUDA_VISIBLE_DEVICES"
                    );
                    notes.push(Note::new(Level::Problem, "wrong_gpu", text).fix(fix));
                }
            }
        }
        notes
    }

    fn of_cuda_error(&self, code: i32) -> Note {
        let problem = |text: String| Note::new(Level::Problem, "cuda", text);
        match cuda_error::blame(code) {
            // As for a list that names a device twice.
            _ if code == INVALID_DEVICE && self.of_variables().is_some() => {
                problem(format!("CUDA does not start (error {code}).")).fix(self.reset_command)
            }
            Blame::Circumstance(why) | Blame::Crowded(why) => {
                problem(format!("CUDA does not start here (error {code}): {why}."))
            }
            Blame::Node | Blame::Unclear => {
                let Finding { reason, remedy, .. } = cuda_error::of_node(code);
                problem(format!("{reason}.")).fix(format!("tell the admins, who can try: {remedy}"))
            }
        }
    }

    fn of_cuda(&self) -> Option<Note> {
        let devices = match self.cuda.as_ref()? {
            Ok(devices) => devices,
            Err(Failure::Cuda(code)) => return Some(self.of_cuda_error(*code)),
            Err(failure) => {
                return Some(Note::new(
                    Level::Unknown,
                    "cuda",
                    format!("CUDA could not be asked: {failure}."),
                ));
            }
        };
        let own = self.own();
        let foreign: Vec<usize> = (0..devices.len())
            .filter(|at| !own.iter().any(|(gpu, _)| cuda::is_device(gpu, &devices[*at])))
            .collect();
        let text = if !self.here.is_in_job() || self.here.blind_spot.is_some() {
            return None;
        } else if !foreign.is_empty() {
            format!("CUDA's device {} is not this job's.", joined(foreign, ","))
        } else if devices.is_empty() && !own.is_empty() {
            format!("CUDA sees no device, although this job has {}.", counted(own.len(), "GPU"))
        } else {
            return None;
        };
        Some(Note::new(Level::Problem, "cuda", text).fix(self.reset_command))
    }
}
