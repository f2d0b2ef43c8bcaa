//! The elements that a [reading by key](super::read) cannot find.
//!
//! Older kernels do not report how many elements a set has, so only a listing shows that there are
//! no others. It takes 15 s for 500,000, and is therefore made after the take-over, on the side.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use sluice_model::{Destination, Family};
use sluice_netfilter::nft::{self, Bytes};

use super::kernel_table::KernelTable;
use super::ruleset::Ruleset;
use crate::compile::elements::FrontendElements;
use crate::layout::key::{Packer, Unpacker};
use crate::layout::set::Set;
use crate::layout::table::table;

/// A map that has been read by key, but not listed.
#[derive(Debug)]
pub struct UnlistedMap {
    family: Family,
    set: Set,
    hasher: RandomState,
    /// The hashes of the keys that were found.
    found: HashSet<u64>,
}

impl KernelTable {
    /// The maps that may have more elements than were read.
    pub fn unlisted_maps(&self) -> impl Iterator<Item = UnlistedMap> {
        self.unlisted.iter().map(|set| {
            let hasher = RandomState::new();
            let keys = self.frontends.iter().flat_map(|(&to, it)| keys(set, to, it));
            let found = keys.map(|key| hasher.hash_one(key)).collect();
            UnlistedMap { family: self.family, set: set.clone(), hasher, found }
        })
    }
}

impl UnlistedMap {
    /// Where it is.
    pub fn name(&self) -> (nft::Table, nft::Name) {
        (table(self.family), self.set.name())
    }

    /// Whether the reading found `key`. If not, it is a stray, or it has been written since.
    pub fn was_found(&self, key: &Bytes) -> bool {
        self.found.contains(&self.hasher.hash_one(key))
    }

    /// Whether `ruleset` has an element with this key in the map.
    pub fn is_wanted(&self, key: &Bytes, ruleset: &Ruleset) -> bool {
        let (Set::Backends(keyed_by, _) | Set::Pinned(keyed_by, _)) = self.set else { return true };
        let Some(to) = (Unpacker { family: self.family, rest: key }).frontend(keyed_by) else {
            return false;
        };
        ruleset.tables.iter().any(|table| {
            let has = |elements: &_| keys(&self.set, to, elements).any(|it| it == *key);
            table.frontends.get(&to).is_some_and(|it| has(&it.elements(to)))
                || table.preserved.contains_key(&to)
        })
    }
}

fn keys(set: &Set, to: Destination, elements: &FrontendElements) -> impl Iterator<Item = Bytes> {
    let items = match *set {
        Set::Backends(_, scope) => &elements.slots[scope as usize][..],
        Set::Pinned(_, scope) => &elements.pins[scope as usize],
        _ => &[],
    };
    items.iter().map(move |&(number, _)| Packer::frontend(to).number(number).0)
}
