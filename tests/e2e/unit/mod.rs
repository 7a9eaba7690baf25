//! Tier 1, with the tests in src: pure functions, and the structure of the source.

mod layers;
mod parsers;
mod published_status;
