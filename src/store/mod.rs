//! What is kept on disk. Writers take a lock; readers need none.

pub mod document;
pub mod history;
mod job_archive;
pub mod tenures;

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;

use self::{document::Document, history::History};
use crate::{
    decide::summary::Summary,
    model::{
        briefing::Briefing,
        bulletin::Posted,
        checkup::{CardRecord, LinkCounts},
        config::Config,
        drain::Drain,
        inventory::Inventory,
        job::JobKey,
        ledger::Ledger,
        lowered::Lowered,
        outcome::Denial,
        roster::KeptRoster,
        state::{Bounces, State},
    },
    os::files::{self, Durability, Trust},
};

pub const CONFIG_FILE: &str = "/etc/gpu-hooks/config.toml";
pub const RUN_DIRECTORY: &str = "/run/gpu-hooks";
pub const LASTING_DIRECTORY: &str = "/var/lib/gpu-hooks";
const SUMMARIES_KEPT_FOR: Duration = Duration::from_secs(600);
const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// What a command may write. Any other change stays in its memory.
#[derive(Clone, Copy)]
pub enum Writes {
    All,
    /// Only the history's lines on what would have happened.
    WatchEvents,
    None,
}

pub struct Store {
    writes: Writes,
    boot: String,
    run: PathBuf,
    lasting: PathBuf,
    pub state: Document<State>,
    pub bounces: Document<Bounces>,
    pub rosters: Document<Vec<KeptRoster>>,
    pub drains: Document<Vec<Drain>>,
    pub lowered: Document<Lowered>,
    pub inventory: Document<Option<Inventory>>,
    pub ledger: Document<Ledger>,
    pub cards: Document<Vec<CardRecord>>,
    pub link_counts: Document<Vec<LinkCounts>>,
    pub history: History,
}

impl Store {
    /// `run` holds what is true of this boot, and `lasting` the rest. They may be one directory.
    pub fn new(run: &Path, lasting: &Path, boot: String, writes: Writes) -> Self {
        Self {
            writes,
            boot,
            run: run.to_owned(),
            lasting: lasting.to_owned(),
            state: Document::new(run.join("state.json"), Durability::Cached, writes),
            bounces: Document::new(run.join("bounces.json"), Durability::Cached, writes),
            rosters: Document::new(run.join("rosters.json"), Durability::Cached, writes),
            drains: Document::new(lasting.join("drains.json"), Durability::Synced, writes),
            lowered: Document::new(lasting.join("lowered.json"), Durability::Synced, writes),
            inventory: Document::new(lasting.join("inventory.json"), Durability::Synced, writes),
            ledger: Document::new(lasting.join("health.json"), Durability::Synced, writes),
            cards: Document::new(lasting.join("cards.json"), Durability::Synced, writes),
            link_counts: Document::new(run.join("link-counts.json"), Durability::Cached, writes),
            history: History::new(lasting, writes),
        }
    }

    pub fn reopened(&self, writes: Writes) -> Self {
        Self::new(&self.run, &self.lasting, self.boot.clone(), writes)
    }

    pub fn lasting(&self) -> &Path {
        &self.lasting
    }

    pub fn boot(&self) -> &str {
        &self.boot
    }

    /// An error means that a prolog would fail.
    pub fn check_state_can_be_kept(&self) -> Result<()> {
        files::check_writable(&self.run)
    }

    /// An error means that quarantines and history may be lost.
    pub fn check_records_can_be_kept(&self) -> Result<()> {
        files::check_writable(&self.lasting)
    }

    /// Notes whether the node has a fault. True if that has changed. The mark is an empty file, for
    /// which even a full disk has room.
    pub fn mark_fault(&self, has_fault: bool) -> Result<bool> {
        let path = self.run.join("fault");
        if !matches!(self.writes, Writes::All) || path.exists() == has_fault {
            return Ok(false);
        }
        files::own_directory(&self.run)?;
        match if has_fault { File::create_new(&path).map(drop) } else { fs::remove_file(&path) } {
            // Another hook was first.
            Err(_) if path.exists() == has_fault => Ok(false),
            changed => Ok(changed.map(|()| true)?),
        }
    }

    /// A link to each fence that may still exist.
    pub fn fences(&self) -> PathBuf {
        self.run.join("fences")
    }

    /// A socket for each job whose tasks have to ask their way into its fence.
    pub fn gates(&self) -> PathBuf {
        self.run.join("gates")
    }

    /// Why a job was turned away, where the scheduler starts it regardless. For a starter, a file
    /// with no denial in it says that the prolog has let the job in.
    pub fn denial(&self, job: &str) -> Document<Option<Denial>> {
        let path = self.run.join("denials").join(format!("{job}.json"));
        Document::new(path, Durability::Cached, self.writes)
            .locked_by(self.run.join("denials.lock"))
    }

    pub fn briefing(&self, job: &str) -> Document<Option<Briefing>> {
        let path = self.run.join("briefings").join(format!("{job}.json"));
        Document::new(path, Durability::Cached, self.writes)
            .locked_by(self.run.join("briefings.lock"))
    }

    pub fn list_briefed_jobs(&self) -> impl Iterator<Item = String> {
        let entries = fs::read_dir(self.run.join("briefings")).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(".json")?.to_owned()))
    }

    /// For the epilog of a job whose grant another hook has ended.
    pub fn summary(&self, job: &str) -> Document<Option<(JobKey, Summary)>> {
        let path = self.run.join("summaries").join(format!("{job}.json"));
        Document::new(path, Durability::Cached, self.writes)
            .locked_by(self.run.join("summaries.lock"))
    }

    /// It also removes those for which no epilog has come.
    pub fn leave_summary(&self, job: &JobKey, summary: &Summary) -> Result<()> {
        self.summary(&job.id).replace(&Some((job.clone(), summary.clone())))?;
        for file in fs::read_dir(self.run.join("summaries")).into_iter().flatten().flatten() {
            let age = file.metadata().ok().and_then(|it| it.modified().ok()?.elapsed().ok());
            if age > Some(SUMMARIES_KEPT_FOR) && matches!(self.writes, Writes::All) {
                // Another hook may be at it too.
                let _ = fs::remove_file(file.path());
            }
        }
        Ok(())
    }

    pub fn vnode_names(&self) -> Document<Vec<String>> {
        Document::new(self.run.join("vnodes.json"), Durability::Cached, self.writes)
    }

    pub fn posted(&self) -> Document<Option<Posted>> {
        Document::new(self.run.join("posted.json"), Durability::Cached, self.writes)
    }

    /// No job, compute mode or stuck child survives a reboot, even if the file does.
    fn forget_other_boots(&self, state: &mut State) {
        if state.boot != self.boot {
            let may_lack_grants = state.boot.is_empty();
            *state = State { boot: self.boot.clone(), may_lack_grants, ..State::default() };
        }
    }

    pub fn read_state(&self) -> Result<State> {
        let mut state = self.state.read()?;
        self.forget_other_boots(&mut state);
        Ok(state)
    }

    /// What other commands have made of the state, whatever a dry run has changed.
    pub fn read_state_from_disk(&self) -> Result<State> {
        let mut state = self.state.read_from_disk()?;
        self.forget_other_boots(&mut state);
        Ok(state)
    }

    fn forget_lapsed_concerns(&self, ledger: &mut Ledger) {
        ledger.concerns.retain(|concern| !concern.has_lapsed(&self.boot, Timestamp::now()));
    }

    pub fn read_ledger(&self) -> Result<Ledger> {
        let mut ledger = self.ledger.read()?;
        self.forget_lapsed_concerns(&mut ledger);
        Ok(ledger)
    }

    pub fn update_ledger<R>(&self, change: impl FnOnce(&mut Ledger) -> R) -> Result<R> {
        self.ledger.update(|ledger| {
            self.forget_lapsed_concerns(ledger);
            change(ledger)
        })
    }

    /// `change` runs under the node's lock, so it must not call the driver, start a process or
    /// sleep.
    pub fn update_state<R>(&self, change: impl FnOnce(&mut State) -> R) -> Result<R> {
        self.state.update(|state| {
            self.forget_other_boots(state);
            change(state)
        })
    }
}

/// A file that was named must exist. The absence of the default one means the defaults.
pub fn load_config(named: Option<&Path>, trust: Trust) -> Result<Config> {
    let path = named.unwrap_or(Path::new(CONFIG_FILE));
    let bytes = match files::read(path, MAX_CONFIG_BYTES, Some(trust))? {
        None if named.is_none() => return Ok(Config::default()),
        bytes => bytes
            .with_context(|| format!("the configuration file {} does not exist", path.display()))?,
    };
    let text = String::from_utf8_lossy(&bytes).into_owned();
    let config = Config::parse(&text).map_err(|error| anyhow!("{}, {error}", path.display()))?;
    let is_public = path.metadata().is_ok_and(|metadata| metadata.mode() & 0o004 != 0);
    Ok(Config { public_text: is_public.then_some(text), ..config })
}

fn good_config(lasting: &Path, writes: Writes) -> Document<Option<String>> {
    Document::new(lasting.join("good-config.json"), Durability::Synced, writes)
}

/// The copy is readable by all, so of a private file it has only `enforce = false`.
pub fn keep_good_config(lasting: &Path, config: &Config) -> Result<()> {
    let text =
        config.public_text.clone().or((!config.enforce).then(|| "enforce = false".to_owned()));
    let copy = good_config(lasting, Writes::All);
    if copy.read().is_ok_and(|kept| kept == text) { Ok(()) } else { copy.replace(&text) }
}

/// As a hook, a node check or `init` last saw it.
pub fn last_good_config(lasting: &Path) -> Option<Config> {
    Config::parse(&good_config(lasting, Writes::None).read().ok()??).ok()
}
