//! Tier 3: the binaries under real scheduler daemons.

pub mod grid_engine;
mod login_node;
mod ocs;
mod own_prologue;
mod pbs;
pub mod side_effects;
mod sites;
pub mod slurm;
mod summaries;
mod torque;
mod torture;
mod two_parts;
