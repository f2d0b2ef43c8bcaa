//! Counts and lists in sentences.

use std::fmt::Display;

const MAX_NAMED: usize = 4;

/// `1 node` or `2 nodes`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `a, b and c`. A long list ends with the number of the rest.
pub(crate) fn list(items: &[impl Display]) -> String {
    let named = if items.len() > MAX_NAMED { MAX_NAMED - 1 } else { items.len() };
    let mut words = Vec::from_iter(items[..named].iter().map(ToString::to_string));
    words.extend((named < items.len()).then(|| format!("{} more", items.len() - named)));
    match words.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => words.concat(),
    }
}

/// What is said of a subject, in the singular and in the plural.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Predicate {
    verb: [&'static str; 2],
    rest: String,
}

impl Predicate {
    pub(crate) fn new(singular: &'static str, plural: &'static str, rest: impl Display) -> Self {
        Self { verb: [singular, plural], rest: rest.to_string() }
    }

    pub(crate) fn is(rest: impl Display) -> Self {
        Self::new("is", "are", rest)
    }

    pub(crate) fn has(rest: impl Display) -> Self {
        Self::new("has", "have", rest)
    }

    pub(crate) fn of(&self, subjects: &[impl Display]) -> String {
        format!("{} {} {}", list(subjects), self.verb[usize::from(subjects.len() > 1)], self.rest)
    }
}
