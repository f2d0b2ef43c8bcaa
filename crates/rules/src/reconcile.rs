//! From what the kernel holds to what the plans need.

pub(crate) mod found;
pub(crate) mod garbage;
pub(crate) mod ruleset;
pub(crate) mod table;
