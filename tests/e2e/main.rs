//! The tests, in four tiers. .config/nextest.toml and `scripts/test` select them by module.
//!
//! A test with a requirement that a host may lack is in a module that is named for it, at any
//! depth: `cgroup_v1`, `cgroup_v2`, `two_cores`, `external_tools` (programs that `scripts/test`
//! installs on Debian), and under `live` or `system`, `torque`, `pbs` or `ocs`. A test that needs
//! root or an installed program is also marked `ignore`, so that a plain `cargo test` passes.

#[path = "../harness/mod.rs"]
mod harness;

mod commands;
mod live;
mod system;
mod unit;
mod vm_guest;
