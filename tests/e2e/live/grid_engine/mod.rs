//! Debian's Grid Engine.

mod comparison;
mod fences;
pub mod queue_hooks;
mod running_on;
pub mod shepherd;
