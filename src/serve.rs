//! What the daemon answers: health ports, metrics, the control socket and loopback NodePorts.

pub(crate) mod balancers;
pub(crate) mod control;
pub(crate) mod health;
pub(crate) mod inspect;
pub(crate) mod metrics;
pub(crate) mod relay;
