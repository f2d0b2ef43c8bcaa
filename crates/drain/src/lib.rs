//! The drain gate, which holds a pod's preStop hook until no new connection can reach the pod.
//!
//! This crate makes the decisions, and has no socket and no clock. Start at [`DrainGate`]. The
//! conditions for the release of a hook are in `release.rs`, and those for confirming a peer's
//! question in `confirm.rs`.

#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod action;
mod blocker;
mod confirm;
mod gate;
mod local_endpoints;
mod local_fallback;
mod node;
mod peers;
mod probers;
pub mod protocol;
mod release;
mod request;
mod wakeups;

pub use action::{Action, RequestId};
pub use blocker::{Blocker, FallbackDelay, PeerProblem};
pub use gate::{Config, DrainGate};
pub use node::WatchProgress;
pub use peers::{Directory, MAX_PEER_REQUESTS, NodeStatus, PeerUpdate};
pub use probers::Probe;
pub use release::DrainState;
pub use request::{DrainRequest, Outcome, Release};

#[cfg(test)]
mod tests;
