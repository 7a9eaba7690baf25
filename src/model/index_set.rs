//! Sets of small numbers, written as the kernel writes lists of CPUs: `0-3,8`.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use serde_with::{DeserializeFromStr, SerializeDisplay};

use super::text::{joined, quoted};

const LIMIT: u32 = 1 << 16;

/// Sorted runs that neither touch nor overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct IndexSet(Vec<RangeInclusive<u32>>);

impl IndexSet {
    fn from_runs(mut runs: Vec<RangeInclusive<u32>>) -> Self {
        runs.sort_by_key(|run| *run.start());
        runs.dedup_by(|next, kept| {
            let touches = *next.start() <= kept.end().saturating_add(1);
            if touches {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            touches
        });
        Self(runs)
    }

    pub fn runs(&self) -> &[RangeInclusive<u32>] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.0.iter().cloned().flatten()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, index: u32) -> bool {
        self.0.iter().any(|run| run.contains(&index))
    }

    pub fn intersects(&self, other: &Self) -> bool {
        let meets = |a: &RangeInclusive<u32>| {
            (other.0.iter()).any(|b| a.start() <= b.end() && b.start() <= a.end())
        };
        self.0.iter().any(meets)
    }
}

impl FromIterator<u32> for IndexSet {
    fn from_iter<I: IntoIterator<Item = u32>>(indices: I) -> Self {
        Self::from_runs(indices.into_iter().map(|index| index..=index).collect())
    }
}

impl FromStr for IndexSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let run = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && last < LIMIT).then_some(first..=last)
        };
        let parts = text.split(',').filter(|part| !part.trim().is_empty());
        (parts.map(run).collect::<Option<_>>().map(Self::from_runs))
            .ok_or_else(|| format!("{} is not a list like 0-3,8", quoted(text)))
    }
}

impl fmt::Display for IndexSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let runs = self.0.iter().map(|run| match (run.start(), run.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        f.write_str(&joined(runs, ","))
    }
}
