//! What is wrong with an object, in words for its owner.

use std::fmt;

use crate::Key;

/// A fault in one object. Other objects are not affected by it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    /// The object.
    pub object: Key,
    /// Its `metadata.uid`.
    pub uid: Option<Box<str>>,
    /// What became of it.
    pub reason: Reason,
    /// Names the field, the fault and the remedy. Text from the object is quoted and escaped.
    pub message: String,
}

/// The kinds of [`Problem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    /// The object cannot be read. Its last readable version, if any, stays in force.
    InvalidObject,
    /// One value was skipped, and the rest of the object is used.
    InvalidField,
    /// Source ranges are listed but none is usable in a family, which is therefore closed.
    NoUsableSourceRange,
    /// Another Service has one of its addresses and ports.
    AddressConflict,
    /// The kernel refuses its rules. Those it had before stay in force.
    RulesRefused,
}

/// The `reason` of an Event.
impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.object, self.message)
    }
}
