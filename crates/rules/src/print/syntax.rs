//! Statements and expressions in each of the two syntaxes.

pub(super) mod json;
pub(super) mod text;
