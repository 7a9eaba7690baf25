//! Tier 4: packages, upgrades and emulated machines. `scripts/test --system` builds their inputs.

mod packages;
mod side_effects;
mod upgrade;
mod virtual_machine;
