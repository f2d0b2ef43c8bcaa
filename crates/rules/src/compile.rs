//! From the plan of a Service to its elements.

pub(crate) mod entry;
pub(crate) mod held;
