//! Reads the counters of `--service-metrics`.
//!
//! Each frontend is an element of two sets whose elements have counters. A rule counts a packet by
//! looking its frontend up.

use sluice_model::{Destination, Family};
use sluice_netfilter::nft::{self, Element};

use super::key::{FrontendKey, Unpacker};
use super::set::{CounterKind, Set};
use super::table::table;

/// One kind of counter, for the frontends of one family and kind of key.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    family: Family,
    keyed_by: FrontendKey,
    /// What they count.
    pub kind: CounterKind,
}

impl Counters {
    /// All the counters in a family's table.
    pub fn of(family: Family) -> impl Iterator<Item = Self> {
        let with_key =
            move |keyed_by| CounterKind::BOTH.map(|kind| Self { family, keyed_by, kind });
        FrontendKey::ALL.into_iter().flat_map(with_key)
    }

    /// The set that holds them.
    pub fn set(self) -> (nft::Table, nft::Name) {
        (table(self.family), Set::Counters(self.keyed_by, self.kind).name())
    }

    /// A frontend and its count. `None` for an element that we did not write.
    pub fn read(self, element: &Element) -> Option<(Destination, u64)> {
        let to = Unpacker { family: self.family, rest: &element.key }.frontend(self.keyed_by)?;
        Some((to, element.packets?))
    }
}
