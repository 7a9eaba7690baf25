//! One JSON line for each event, in files of bounded size.

use std::{
    fs::{self, File, OpenOptions},
    io::Write,
    ops::ControlFlow,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Writes, document::lock, job_archive};
use crate::{
    model::{
        event::{Event, Kind},
        ids::Uuid,
        tenure,
    },
    os::files::{self, Durability},
};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// Any job can cause an Xid, so these are kept from pushing out the rest, and each other.
const MAX_XIDS_OF_A_KIND: usize = 100;

pub struct History {
    current: PathBuf,
    older: PathBuf,
    /// The cards' own events from before those two.
    of_cards: PathBuf,
    writes: Writes,
}

impl History {
    pub fn new(directory: &Path, writes: Writes) -> Self {
        Self {
            current: directory.join("history.jsonl"),
            older: directory.join("history.1.jsonl"),
            of_cards: directory.join("history.cards.jsonl"),
            writes,
        }
    }

    /// False for an event that did not really happen, as in a dry run.
    pub fn accepts(&self, event: &Event) -> bool {
        match self.writes {
            Writes::All => true,
            Writes::WatchEvents => event.event == Kind::Watch,
            Writes::None => false,
        }
    }

    pub fn append(&self, event: &Event, durability: Durability) -> Result<()> {
        if !self.accepts(event) {
            return Ok(());
        }
        let context = || format!("cannot write {}", self.current.display());
        let mut line = serde_json::to_vec(event)?;
        line.push(b'\n');
        let lock = lock(&self.current.with_extension("lock"))?;
        let file = self.append_line(line).with_context(context)?;
        drop(lock);
        if durability == Durability::Synced {
            file.sync_all().with_context(context)?;
        }
        Ok(())
    }

    fn append_line(&self, mut line: Vec<u8>) -> Result<File> {
        let open =
            || files::create(&self.current, OpenOptions::new().read(true).append(true), 0o644);
        let mut file = open()?;
        let (length, mut last) = (file.metadata()?.len(), *b"\n");
        if length >= MAX_FILE_BYTES {
            self.keep_card_events()?;
            self.keep_releases()?;
            fs::rename(&self.current, &self.older)?;
            file = open()?;
        } else if length > 0 && file.read_exact_at(&mut last, length - 1).is_ok() && last != *b"\n"
        {
            // A full disk cut the last line short. It must not take this one with it.
            line.insert(0, b'\n');
        }
        file.write_all(&line)?;
        Ok(file)
    }

    /// Saves them from the older file, which is about to go.
    fn keep_card_events(&self) -> Result<()> {
        let (mut lines, mut xids) = (Vec::new(), Vec::<(Uuid, u32, usize)>::new());
        let (mut room_for_xids, mut room_for_rest) = (MAX_FILE_BYTES / 2, MAX_FILE_BYTES / 2);
        scan_files_back(&[&self.older, &self.of_cards], "", &mut |line, event| {
            let Some(gpu) = event.gpus.first().filter(|_| event.event.is_of_card()) else {
                return ControlFlow::Continue(());
            };
            let mut room = &mut room_for_rest;
            if let Some(code) = event.xid {
                room = &mut room_for_xids;
                match xids.iter_mut().find(|(card, its, _)| *card == gpu.card && *its == code) {
                    Some((.., MAX_XIDS_OF_A_KIND)) => return ControlFlow::Continue(()),
                    Some((.., kept)) => *kept += 1,
                    None => xids.push((gpu.card.clone(), code, 1)),
                }
            }
            *room = room.saturating_sub(line.len() as u64 + 1);
            if *room > 0 {
                lines.push(format!("{line}\n"));
            }
            ControlFlow::Continue(())
        })?;
        lines.reverse();
        files::replace(&self.of_cards, lines.concat().as_bytes(), Durability::Synced)
    }

    /// Likewise, but only their figures.
    fn keep_releases(&self) -> Result<()> {
        let (mut lines, mut last) = (Vec::new(), None);
        scan_files_back(&[&self.older], "\"release\"", &mut |_, event| {
            if let Some(Ok(line)) = tenure::stored_form(&event).map(|it| serde_json::to_vec(&it)) {
                lines.push(String::from_utf8_lossy(&line).into_owned() + "\n");
                last.get_or_insert(event.time);
            }
            ControlFlow::Continue(())
        })?;
        lines.reverse();
        match last.zip(self.older.parent()) {
            Some((last, directory)) => job_archive::keep(directory, last, &lines.concat()),
            None => Ok(()),
        }
    }

    /// Visits the events whose line contains `needle`, newest first, until `visit` breaks.
    /// Returns how many of those lines could not be read.
    pub fn scan_back(
        &self,
        needle: &str,
        mut visit: impl FnMut(Event) -> ControlFlow<()>,
    ) -> Result<usize> {
        let paths = [&self.current, &self.older, &self.of_cards];
        scan_files_back(&paths, needle, &mut |_, event| visit(event))
    }
}

fn scan_files_back(
    paths: &[&PathBuf],
    needle: &str,
    visit: &mut dyn FnMut(&str, Event) -> ControlFlow<()>,
) -> Result<usize> {
    let mut unreadable = 0;
    for path in paths {
        let bytes = files::read(path, 2 * MAX_FILE_BYTES, None)?.unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        for line in text.lines().rev().filter(|line| line.contains(needle)) {
            let Ok(event) = serde_json::from_str(line) else {
                unreadable += 1;
                continue;
            };
            if visit(line, event).is_break() {
                return Ok(unreadable);
            }
        }
    }
    Ok(unreadable)
}
