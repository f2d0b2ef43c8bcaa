//! The sets in which rules record new connections under a Local policy, and how to read them.
//!
//! Conntrack cannot show these, because a connection that is dropped for lack of an endpoint leaves
//! no entry.

use std::net::IpAddr;
use std::time::Duration;

use sluice_model::{Destination, Family};
use sluice_netfilter::nft::{self, Bytes, Element, Value};

use super::key::{FrontendKey, Packer, Unpacker};
use super::set::Set;
use super::table::table;

/// Each connection restarts this timeout, so the remaining time tells when the last one came.
pub(crate) const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(10);
/// A rule cannot overwrite a value, so a recorded source expires and the next connection replaces
/// it.
pub(crate) const SENDER_TIMEOUT: Duration = Duration::from_secs(3);

/// The records of recent connections to the frontends of one family and kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecentConnections {
    family: Family,
    keyed_by: FrontendKey,
}

/// The last connection to a frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival {
    /// The frontend.
    pub to: Destination,
    /// How long ago it came.
    pub age: Duration,
}

impl RecentConnections {
    /// A reader that polls at this interval misses no record.
    pub const READ_EVERY: Duration = SENDER_TIMEOUT.saturating_sub(Duration::from_secs(1));

    /// The records that cover the frontend `to`.
    pub fn of(to: Destination) -> Self {
        Self { family: Family::of(to.address), keyed_by: FrontendKey::of(to) }
    }

    /// The key of a frontend among the arrivals.
    pub fn key(to: Destination) -> Bytes {
        Packer::frontend(to).0
    }

    /// The key of a frontend among the senders. Frontends on one address share it.
    pub fn sender_key(to: Destination) -> Bytes {
        if to.is_node_port() { Self::key(to) } else { Packer::default().address(to.address).0 }
    }

    /// The table that holds the records.
    pub fn table(self) -> nft::Table {
        table(self.family)
    }

    /// The set whose elements are [arrivals](Self::arrival).
    pub fn arrivals(self) -> nft::Name {
        Set::Arrivals(self.keyed_by).name()
    }

    /// The map whose elements are [senders](Self::sender).
    pub fn senders(self) -> nft::Name {
        Set::Senders(self.keyed_by).name()
    }

    /// Decodes an arrival. Returns `None` for an element that no rule has written.
    pub fn arrival(self, element: &Element) -> Option<Arrival> {
        let age = ARRIVAL_TIMEOUT.checked_sub(element.expires_in?)?;
        Some(Arrival { to: self.unpack(&element.key).frontend(self.keyed_by)?, age })
    }

    /// The source of a recent connection.
    pub fn sender(self, element: &Element) -> Option<IpAddr> {
        let Value::Bytes(source) = &element.value else { return None };
        self.unpack(source).address()
    }

    fn unpack(self, rest: &[u8]) -> Unpacker<'_> {
        Unpacker { family: self.family, rest }
    }
}
