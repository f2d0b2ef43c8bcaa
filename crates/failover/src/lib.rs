//! Outlier detection: which endpoints this node stops choosing, and when it takes them back.
//!
//! The rules in the kernel retry a failed connection attempt by themselves, and report it. This
//! crate decides what a report means. It has no socket and no clock. Start at [`Detector`]; the
//! conditions for an ejection are in `ejection.rs`, and those for its end in `recovery.rs`.

#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod detector;
mod ejection;
mod interface;
mod port;
mod recovery;
mod stalled;

pub use detector::{Detector, Limit, MAX_ENDPOINTS};
pub use interface::{Action, Attempt, Failure, Observations, PortId, Probe, ProbeOutcome};
pub use stalled::MAX_ATTEMPTS;

#[cfg(test)]
mod tests;
