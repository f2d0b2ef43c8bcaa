//! Port ranges. Each is one frontend, whatever its width.
//!
//! An address that has ranges leads to a chain that compares the port with each, and puts the ID
//! of the range in the packet's priority. That ID then stands for the port in every key.

use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use sluice_model::{Backend, Destination, Protocol};

use super::field::{Field, META_PRIORITY};
use super::key::Packer;
use super::pin::pin_of;

/// Where a packet carries the [`id`] of its range.
pub(crate) const RANGE: Field = META_PRIORITY;

/// A chain's rules must fit in one commit, however many Services have cut an address into parts.
const PARTS_PER_CHAIN: usize = 256;

/// The ports of one address that belong to ranges. Addresses with equal ranges share a chain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RangeList {
    /// It comes first, so that a list sorts after its [sections](Self::sections).
    is_divided: bool,
    /// Sorted.
    pub(crate) parts: Arc<[RangePart]>,
}

/// A range, or what lies between the ports in it that other frontends have.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RangePart {
    pub(crate) protocol: Protocol,
    pub(crate) ports: [u16; 2],
    pub(crate) id: u32,
}

impl RangePart {
    pub(crate) fn new(frontend: Destination, ports: RangeInclusive<u16>) -> Self {
        Self { protocol: frontend.protocol, ports: ports.into_inner().into(), id: id(frontend) }
    }
}

impl RangeList {
    pub(crate) fn new(mut parts: Vec<RangePart>) -> Self {
        parts.sort_unstable();
        Self { is_divided: parts.len() > PARTS_PER_CHAIN, parts: parts.into() }
    }

    /// The lists to which the chain of a long list leads, each for one protocol. A short one has none.
    pub(crate) fn sections(&self) -> impl Iterator<Item = Self> {
        let parts = if self.is_divided { &*self.parts } else { &[] };
        let protocols = parts.chunk_by(|a, b| a.protocol == b.protocol);
        protocols.flat_map(|it| it.chunks(PARTS_PER_CHAIN)).map(|it| Self::new(it.into()))
    }

    /// It follows from the content, so that an edit makes a new chain and leaves the one in use
    /// alone. Users write the ranges, so the hash is one that they cannot aim.
    pub(crate) fn chain_name(&self) -> String {
        let mut hash = Sha256::new();
        for RangePart { protocol, ports: [first, last], id } in self.parts.iter() {
            hash.update(format!("{protocol} {first} {last} {id},"));
        }
        let digits = hash.finalize().into_iter().take(10).map(|byte| format!("{byte:02x}"));
        format!("ranges/{}", String::from_iter(digits))
    }
}

/// The first and the last port of a range, which `nft` shows in hexadecimal as `first:last`.
pub(crate) fn id(range: Destination) -> u32 {
    u32::from(range.port) << 16 | u32::from(*range.ports().end())
}

/// The first and the last port; `None` for a number that is no range's [`id`].
pub(crate) fn ports_of(id: u32) -> Option<(u16, NonZeroU16)> {
    let (first, last) = ((id >> 16) as u16, NonZeroU16::new(id as u16)?);
    (1..=last.get()).contains(&first).then_some((first, last))
}

/// The [pin](super::pin) of an endpoint of the port range `range`.
///
/// A packet cannot carry both a pin and an ID, so the pin covers the ID, and needs none beside it.
pub fn range_pin(range: Destination, backend: Backend) -> u32 {
    pin_of(Packer::default().address(backend.address).number(id(range)))
}
