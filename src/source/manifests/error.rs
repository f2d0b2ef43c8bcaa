//! What is wrong with a manifest, and where.

#[derive(Debug)]
pub(super) struct ParseError {
    pub(super) line: usize,
    pub(super) problem: String,
    pub(super) remedy: String,
}

impl ParseError {
    pub(super) fn new(line: usize, problem: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { line, problem: problem.into(), remedy: remedy.into() }
    }
}
