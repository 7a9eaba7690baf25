//! The life of a grant. This is the only code that sequences effects.
//!
//! A job starts in [`prolog`] and ends in [`epilog`]. All of them work on a [`host::Host`].

// A job's start.
pub mod allotment;
mod claim;
pub mod fencing;
pub mod gate;
pub mod grant;
mod occupants;
mod prepare;
pub mod prolog;
mod search;
pub mod wrapper;

// A job's end.
mod cleanup;
mod compute_mode;
pub mod epilog;
mod leftovers;
mod members;
pub mod metering;
mod watcher;

// What `gpu-check` does.
pub mod admin;
pub mod bar;
pub mod card;
mod checkup;
mod cuda_start;
pub mod current_job;
mod hold;
pub mod init;
pub mod known_load;
pub mod node_check;
pub mod offer;
pub mod proof;
pub mod proof_rounds;
mod quarantine;
pub mod recovery;
pub mod reset;
pub mod resume;
pub mod snapshot;
mod strays;
pub mod survey;
pub mod trial;
pub mod unmanaged_jobs;
pub mod variables;

// The host.
mod announce;
pub mod bulletin;
mod concerns;
mod controls;
mod doubt;
mod driver;
mod health;
pub mod host;
mod inventory;
mod kernel_log;
pub mod machine;
pub mod mode;
pub mod settings;
mod stall;
