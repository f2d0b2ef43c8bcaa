//! sluice: a replacement for kube-proxy. `docs/architecture.md` follows a change through these
//! modules.
//!
//! Imports run one way: a module uses only those that stand above it here.

// What every stage uses.
mod http;
mod telemetry;

// What the stages share: the objects and the committed state, and the machine.
mod state;

mod node;

// The way in.
mod source;

mod settings;

// From the objects to the kernel.
mod reconcile;

// What acts on each commit.
mod conntrack;

mod serve;

mod drain;
mod failover;

// The life of the process.
mod handover;

mod daemon;

mod commands;

pub use commands::main;
