//! Chains and sets that are no longer needed.
//!
//! They go some time after their last use. Kernels before 6.2 count a deleted element's chain as
//! busy for a while, and a chain that was just given up is often wanted again.

use std::collections::BTreeSet;
use std::mem;

use sluice_netfilter::nft::{Name, Operation};

/// Sets go first, because a map of verdicts refers to chains.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Unused {
    Set(Name),
    Chain(Name),
}

#[derive(Debug, Default)]
pub(crate) struct Garbage {
    fresh: BTreeSet<Unused>,
    ripe: BTreeSet<Unused>,
}

impl Garbage {
    pub(crate) fn is_empty(&self) -> bool {
        self.fresh.is_empty() && self.ripe.is_empty()
    }

    pub(crate) fn contains(&self, unused: &Unused) -> bool {
        self.fresh.contains(unused) || self.ripe.contains(unused)
    }

    pub(crate) fn add(&mut self, unused: Unused) {
        self.fresh.insert(unused);
    }

    pub(crate) fn rescue(&mut self, needed: &Unused) {
        self.fresh.remove(needed);
        self.ripe.remove(needed);
    }

    /// The operations that remove what was already here at the last call.
    pub(crate) fn collect(&mut self) -> Vec<Operation> {
        let ripe = mem::replace(&mut self.ripe, mem::take(&mut self.fresh));
        // Their rules refer to the sets and to one another, so all chains are emptied first.
        let emptied = ripe.iter().filter_map(|unused| match unused {
            Unused::Chain(name) => Some(Operation::SetRules(name.clone(), Vec::new())),
            Unused::Set(_) => None,
        });
        let deleted = ripe.iter().cloned().map(|unused| match unused {
            Unused::Set(name) => Operation::DeleteSet(name),
            Unused::Chain(name) => Operation::DeleteChain(name),
        });
        emptied.chain(deleted).collect()
    }
}
