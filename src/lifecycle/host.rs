//! The node as one command sees it: configuration, files, driver and deadline.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;

use super::{controls::Controls, machine::Machine, mode::HostMode, settings::Settings};
use crate::{
    driver::session::Session,
    model::{
        config::Config,
        event::{Event, Kind},
        ids::{PciAddress, ProcessId, Uuid},
        ledger::{Ledger, Quarantine},
        state::State,
        view::View,
    },
    os::{
        files::Durability,
        log::{self, OrWarn},
        process::Process,
        system,
    },
    scheduler::call::Node,
    store::Store,
};

/// The store, the driver's session and the controls are each made for the mode, and enforce it.
pub struct Host {
    mode: HostMode,
    pub config: Config,
    /// Why `config` is the last good one. New GPU jobs wait meanwhile.
    pub config_error: Option<String>,
    pub machine: Machine,
    pub store: Store,
    pub(super) session: Session,
    /// `None` in a dry run and on a simulated node.
    pub(super) controls: Option<Controls>,
    pub me: ProcessId,
    /// What this command has found since then need not be looked at again.
    pub(super) began: Timestamp,
    /// Where the kernel log stood when this command last read it.
    pub(super) log_sequence: Option<u64>,
    /// And the cards that it then said had failed to start.
    pub(super) failed_starts: Vec<(PciAddress, u64)>,
    /// Leaves a tenth of the timeout for putting things back and saying why.
    pub deadline: Instant,
    /// These could not be written, and still hold for this command.
    pub(super) unsaved_quarantines: Vec<(Uuid, Quarantine)>,
}

impl Host {
    pub fn open(settings: Settings, mode: HostMode) -> Result<Self> {
        if mode != HostMode::DryRun {
            settings.keep_as_last_good();
        }
        let Settings { config, config_error, machine, driver, run_directory, lasting_directory } =
            settings;
        let deadline = Instant::now() + config.timeout() * 9 / 10;
        // A node check still has to tell its scheduler what it has found.
        let to_report =
            if mode == HostMode::NodeCheck { config.timeout() / 8 } else { Duration::ZERO };
        let for_driver = deadline - to_report;
        log::use_syslog(mode != HostMode::DryRun);
        let store =
            Store::new(&run_directory, &lasting_directory, system::boot_id()?, mode.store_writes());
        let controls = if mode.is_dry_run() || machine.is_simulated() {
            None
        } else {
            Some(Controls { fence_registry: store.fences() })
        };
        Ok(Self {
            session: Session::new(driver, mode.driver_changes(), config.timeout(), for_driver),
            began: Timestamp::now(),
            log_sequence: None,
            failed_starts: Vec::new(),
            me: Process::this()?.id,
            unsaved_quarantines: Vec::new(),
            mode,
            config,
            config_error,
            machine,
            store,
            controls,
            deadline,
        })
    }

    /// Does `work` on a second host, a dry run, which borrows this one's running driver.
    pub(super) fn as_dry_run<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        let mode = HostMode::DryRun;
        let mut dry_run = Self {
            config: self.config.clone(),
            config_error: self.config_error.clone(),
            machine: self.machine.clone(),
            store: self.store.reopened(mode.store_writes()),
            session: self.session.reopened(mode.driver_changes()),
            controls: None,
            me: self.me,
            began: self.began,
            log_sequence: self.log_sequence,
            failed_starts: self.failed_starts.clone(),
            deadline: self.deadline,
            unsaved_quarantines: self.unsaved_quarantines.clone(),
            mode,
        };
        self.session.swap_connection(&mut dry_run.session);
        let result = work(&mut dry_run);
        self.session.swap_connection(&mut dry_run.session);
        result
    }

    pub fn mode(&self) -> &HostMode {
        &self.mode
    }

    pub fn state(&self) -> Result<State> {
        self.store.read_state()
    }

    pub fn ledger(&self) -> Result<Ledger> {
        let mut ledger = self.store.read_ledger()?;
        for (uuid, quarantine) in &self.unsaved_quarantines {
            ledger.impose(uuid, quarantine.clone());
        }
        Ok(ledger)
    }

    pub(super) fn remove_empty_fences(&self) {
        if let Some(controls) = &self.controls {
            controls.remove_empty_fences();
        }
    }

    /// Unique on this boot.
    pub(super) fn nonce(&self) -> String {
        format!("{}-{}-{}", self.me.pid, self.me.started, Timestamp::now().as_nanosecond())
    }

    /// Sleeps briefly. False once it is `until`, or the deadline.
    pub(super) fn pause(&self, until: Instant) -> bool {
        let left = until.min(self.deadline).saturating_duration_since(Instant::now());
        sleep(left.min(Duration::from_millis(10)));
        !left.is_zero()
    }

    /// A full disk loses a line of history, never a job.
    pub fn record(&self, event: &Event) {
        self.log_and_append(event, Durability::Cached).or_warn("an event is not in the history");
        self.announce(event).or_warn("on_event is not run");
    }

    /// For what is about to be wiped from a card: it is on the disk when this succeeds.
    pub(super) fn record_evidence(&self, event: &Event) -> Result<()> {
        self.log_and_append(event, Durability::Synced)
    }

    fn log_and_append(&self, event: &Event, durability: Durability) -> Result<()> {
        if self.store.history.accepts(event) && !self.machine.is_simulated() {
            use Kind::{Busy, Fault, Quarantine, Refused, Unchecked};
            if matches!(event.event, Busy | Refused | Fault | Quarantine | Unchecked) {
                log::warn(&event.summary());
            } else {
                log::info(&event.summary());
            }
        }
        self.store.history.append(event, durability)
    }
}

impl Node for Host {
    fn config(&self) -> &Config {
        &self.config
    }

    fn query_deadline(&self) -> Instant {
        // A hook asks its scheduler first and the driver last, and a node check the other way round.
        if self.mode == HostMode::NodeCheck {
            return self.deadline;
        }
        self.deadline - self.config.timeout() / 2
    }

    fn view(&self) -> View {
        self.machine.view()
    }
}
