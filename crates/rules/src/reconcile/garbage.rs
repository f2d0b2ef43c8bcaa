//! Garbage collection of the chains and sets that are no longer needed.
//!
//! They are deleted some time after their last use. Kernels before 6.2 count a deleted element's
//! chain as busy for a while, and a chain that was just released is often needed again.

use std::collections::BTreeSet;
use std::mem;

use sluice_netfilter::nft::{Name, Operation};

/// Sets sort first and so are deleted first, because a map of verdicts refers to chains.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unused {
    Set(Name),
    Chain(Name),
}

#[derive(Debug, Default)]
pub(crate) struct Garbage {
    recent: BTreeSet<Unused>,
    due: BTreeSet<Unused>,
}

impl Garbage {
    pub(crate) fn is_empty(&self) -> bool {
        self.recent.is_empty() && self.due.is_empty()
    }

    pub(crate) fn contains(&self, unused: &Unused) -> bool {
        self.recent.contains(unused) || self.due.contains(unused)
    }

    /// Whether the next collection deletes it.
    pub(crate) fn is_due(&self, unused: &Unused) -> bool {
        self.due.contains(unused)
    }

    pub(crate) fn add(&mut self, unused: Unused) {
        self.recent.insert(unused);
    }

    pub(crate) fn cancel(&mut self, needed: &Unused) {
        self.recent.remove(needed);
        self.due.remove(needed);
    }

    /// The [`operations`](Self::operations) have been committed. What is unused now is due next.
    pub(crate) fn collected(&mut self) {
        self.due = mem::take(&mut self.recent);
    }

    /// The operations that delete what was already unused at the last collection.
    pub(crate) fn operations(&self) -> Vec<Operation> {
        let due = &self.due;
        // Their rules refer to the sets and to one another, so all chains are emptied first.
        let emptied = due.iter().filter_map(|unused| match unused {
            Unused::Chain(name) => Some(Operation::SetRules(name.clone(), Vec::new())),
            Unused::Set(_) => None,
        });
        let deleted = due.iter().cloned().map(|unused| match unused {
            Unused::Set(name) => Operation::DeleteSet(name),
            Unused::Chain(name) => Operation::DeleteChain(name),
        });
        emptied.chain(deleted).collect()
    }
}
