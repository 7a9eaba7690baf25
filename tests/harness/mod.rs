//! What the tests and the benchmark share: a node on the fake library, and live schedulers on it.

#![allow(dead_code, unused_imports, reason = "each user of the harness needs only part of it")]

pub mod checkout;
pub mod cluster;
#[path = "../fake-nvml/cuda_model.rs"]
pub mod cuda_model;
pub mod fake_mom;
#[path = "../fake-nvml/faults.rs"]
pub mod faults;
mod isolation;
pub mod kernel_module;
pub mod load;
pub mod moms;
mod node;
pub mod probe;
mod run;
pub mod side_effects;
pub mod site_edits;
pub mod slurm;
pub mod topology;
pub mod vm;

use std::time::{Duration, Instant};

pub use isolation::Cgroups;
pub use node::{Node, Process, built_in};
pub use run::Run;

/// How many times longer to wait, in the emulated machine.
fn slowness() -> u64 {
    if slurm::is_under_systemd() { 5 } else { 1 }
}

/// Waits for something that another process brings about.
#[track_caller]
pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(40 * slowness());
    while !is_so() {
        assert!(Instant::now() < deadline, "never came true: {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Runs when a test leaves the scope, even by failing.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Returns the number in the environment variable `name`, or `default` if it is not set.
pub fn get_numeric_setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}
