//! The short status that a node publishes through its scheduler, for login nodes and the head node.
//!
//! It is one word, such as `gpu-hooks/1/cards~A100~2~0.1~/out~1/trouble~GPU_1_is_lost.`, in characters
//! that no scheduler gives a meaning. A reader skips the items that it does not know.

use std::iter::once;

use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use super::{ids::ProcessId, index_set::IndexSet, inventory::Gpu, text::joined, usage::Statement};

const MARK: &str = "gpu-hooks/1/";
/// A space is written as `_`.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b' ').remove(b'.').remove(b'-');
const LONGEST_REASON: usize = 160;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bulletin {
    pub cards: Vec<Cards>,
    /// Each of the scheduler's resources, and how much of it the node has when it is well.
    pub offers: Vec<(String, String)>,
    /// `None` where the scheduler's own count is the fresher.
    pub held: Option<usize>,
    /// Sick, occupied, or behind a node fault.
    pub out: usize,
    /// Worst first.
    pub troubles: Vec<String>,
    /// Latest first.
    pub turned_away: Vec<TurnedAway>,
    /// Since when each held GPU that has long been idle has been so, to the minute.
    pub idle: Vec<Timestamp>,
    /// Of the jobs that have ended, latest first.
    pub statements: Vec<Statement>,
}

/// GPUs of one model beside the same cores.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cards {
    pub model: String,
    pub count: usize,
    /// Empty for MIG instances.
    pub minors: Vec<u32>,
    /// Numbered socket by socket.
    pub cores: String,
}

impl Cards {
    pub fn of(gpus: &[Gpu], cores_among: &dyn Fn(&IndexSet) -> IndexSet) -> Vec<Self> {
        let mut groups: Vec<Self> = Vec::new();
        for gpu in gpus {
            let (model, cores) =
                (gpu.short_model().to_owned(), cores_among(&gpu.card.cpus).to_string());
            let known = groups.iter().position(|it| it.model == model && it.cores == cores);
            let at = known.unwrap_or_else(|| {
                groups.push(Self { model, cores, ..Self::default() });
                groups.len() - 1
            });
            groups[at].count += 1;
            groups[at]
                .minors
                .extend(gpu.card.minor.filter(|_| gpu.instance.is_none()).map(|it| it.0));
        }
        groups
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TurnedAway {
    pub job: String,
    pub reason: String,
}

/// The bulletin that the scheduler was last known to have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Posted {
    pub text: String,
    pub daemon: Option<ProcessId>,
    pub at: Timestamp,
}

fn item(name: &str, fields: &[&str]) -> String {
    let escaped = |field: &&str| utf8_percent_encode(field, ESCAPED).to_string().replace(' ', "_");
    joined(once(name.to_owned()).chain(fields.iter().map(escaped)), "~")
}

fn statement_item(statement: &Statement) -> String {
    item("used", &statement.to_fields().iter().map(String::as_str).collect::<Vec<_>>())
}

/// From all the records that `text` holds.
pub fn statements_in(text: &str) -> Vec<Statement> {
    let bulletins = text.split(|c| !is_in_word(c)).filter_map(Bulletin::found_in);
    bulletins.flat_map(|bulletin| bulletin.statements).collect()
}

fn is_in_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || "/~%_.-".contains(c)
}

impl Bulletin {
    pub fn total(&self) -> usize {
        self.cards.iter().map(|cards| cards.count).sum()
    }

    /// Each model once, with its count.
    pub fn models(&self) -> Vec<(&str, usize)> {
        let mut models: Vec<(&str, usize)> = Vec::new();
        for cards in &self.cards {
            match models.iter_mut().find(|(model, _)| *model == cards.model) {
                Some((_, count)) => *count += cards.count,
                None => models.push((&cards.model, cards.count)),
            }
        }
        models
    }

    /// Within `limit` bytes. What does not fit is left out, the counts last.
    pub fn to_text(&self, limit: usize) -> String {
        let mut items = vec![item("out", &[&self.out.to_string()])];
        items.extend(self.held.map(|held| item("held", &[&held.to_string()])));
        items.extend(self.cards.iter().map(|Cards { model, count, minors, cores }| {
            item("cards", &[model, &count.to_string(), &joined(minors, "."), cores])
        }));
        items.extend(self.offers.iter().map(|(name, value)| item("offer", &[name, value])));
        let cut = |reason: &String| format!("{reason:.LONGEST_REASON$}");
        let mut troubles = self.troubles.iter().map(|text| item("trouble", &[&cut(text)]));
        let jobs = self.turned_away.iter().map(|it| item("job", &[&it.job, &cut(&it.reason)]));
        items.extend(troubles.next());
        if !self.idle.is_empty() {
            let minutes = self.idle.iter().map(|since| since.as_second() / 60);
            items.push(item("idle", &[&joined(minutes, ".")]));
        }
        items.extend(jobs.chain(troubles));
        items.extend(self.statements.iter().map(statement_item));

        let (mut text, mut left_out) = (MARK.to_owned(), 0);
        for item in items {
            if text.len() + item.len() + "/more~9999".len() <= limit {
                text += &(item + "/");
            } else {
                left_out += usize::from(item.starts_with("trouble"));
            }
        }
        match left_out {
            0 => text.trim_end_matches('/').to_owned(),
            count => text + &item("more", &[&count.to_string()]),
        }
    }

    /// The part of `text` that is a bulletin.
    pub fn word_in(text: &str) -> Option<&str> {
        let rest = &text[text.rfind(MARK)?..];
        rest.split(|c| !is_in_word(c)).next()
    }

    pub fn found_in(text: &str) -> Option<Self> {
        let mut bulletin = Self::default();
        for item in Self::word_in(text)?[MARK.len()..].split('/') {
            let unescaped = |field: &str| {
                percent_decode_str(&field.replace('_', " ")).decode_utf8_lossy().into_owned()
            };
            // It may have been cut short on its way.
            let _ = bulletin.read_item(&item.split('~').map(unescaped).collect::<Vec<_>>());
        }
        Some(bulletin)
    }

    fn read_item(&mut self, item: &[String]) -> Option<()> {
        let count = |text: &String| text.parse::<u16>().ok().map(usize::from);
        match (item.first()?.as_str(), &item[1..]) {
            ("out", [out, ..]) => self.out = count(out)?,
            ("held", [held, ..]) => self.held = Some(count(held)?),
            ("cards", [model, number, minors, cores, ..]) => self.cards.push(Cards {
                model: model.clone(),
                count: count(number)?,
                minors: minors.split('.').filter_map(|minor| minor.parse().ok()).collect(),
                cores: cores.clone(),
            }),
            ("offer", [name, value, ..]) => self.offers.push((name.clone(), value.clone())),
            ("trouble", [text, ..]) => self.troubles.push(text.clone()),
            ("more", [more, ..]) => {
                self.troubles.push(format!("{} more; see gpu-check status there.", count(more)?))
            }
            ("job", [job, reason, ..]) => {
                self.turned_away.push(TurnedAway { job: job.clone(), reason: reason.clone() })
            }
            ("idle", [minutes, ..]) => {
                let since = |minute: &str| {
                    Timestamp::from_second(i64::from(minute.parse::<u32>().ok()?) * 60).ok()
                };
                self.idle = minutes.split('.').filter_map(since).collect();
            }
            ("used", fields) => self.statements.push(Statement::from_fields(fields)?),
            _ => {}
        }
        Some(())
    }
}
