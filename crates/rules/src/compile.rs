//! Compiles the plan of one Service into the elements of the [layout](crate::layout)'s sets.

pub(crate) mod elements;
pub(crate) mod frontend;
pub(crate) mod shared;
mod slots;
