//! What the benchmarks share.

pub mod figures;
pub mod progress;
pub mod samples;
pub mod usage;
