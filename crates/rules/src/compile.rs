//! From the plan of a Service to its elements.

pub(crate) mod elements;
pub(crate) mod frontend;
