//! What the benchmarks share.

pub mod commits;
pub mod figures;
pub mod progress;
pub mod samples;
pub mod usage;
