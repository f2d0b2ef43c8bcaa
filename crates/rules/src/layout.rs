//! The layout of the table: its sets, its chains and their rules.
//!
//! Nothing here depends on the endpoints of a Service. Those are elements, which
//! the next layer derives.

pub(crate) mod affinity;
pub(crate) mod arrivals;
pub(crate) mod chain;
pub(crate) mod counters;
pub(crate) mod dispatch;
pub(crate) mod evidence;
pub(crate) mod failover;
pub(crate) mod field;
pub(crate) mod key;
pub(crate) mod netlink;
pub(crate) mod pin;
pub(crate) mod port_ranges;
pub(crate) mod precedence;
pub(crate) mod reset;
pub(crate) mod rules;
pub(crate) mod set;
pub(crate) mod slots;
pub(crate) mod statement;
pub(crate) mod table;
mod user_data;
