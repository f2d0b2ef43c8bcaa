//! The sets, chains and rules of the table.

pub(crate) mod arrivals;
pub(crate) mod chain;
pub(crate) mod counters;
pub(crate) mod pin;
pub(crate) mod route;
pub(crate) mod set;
pub(crate) mod slots;
pub(crate) mod statement;
