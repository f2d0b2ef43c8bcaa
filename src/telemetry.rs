//! What the daemon reports: metrics, Events and logs.

pub(crate) mod events;
pub(crate) mod logging;
pub(crate) mod metrics;
