//! The answers of `sluice status`, `explain` and `doctor`, as JSON and as text.
//!
//! The JSON names are a released interface. The reader of an answer may be older than the node that
//! gave it, so unknown fields are skipped, and each enum keeps an unknown name in its variant
//! `Other`. The reader may also run on macOS or Windows, so nothing here depends on Linux.

#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

pub mod doctor;
pub mod explain;
pub mod failover;
mod open_enum;
pub mod status;
mod text;

pub use doctor::Diagnosis;
pub use text::{Style, ToText, printable};

#[cfg(test)]
mod tests;
