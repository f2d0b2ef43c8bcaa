//! How the daemon reads what the rules of failover have recorded.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use sluice_model::{Backend, Destination, FailureCause, Family, Protocol};
use sluice_netfilter::nft::{self, Bytes, Element};

use super::failover::{FailoverSet, REPORTS};
use super::key::{Packer, Unpacker};
use super::table::table;

/// The kernel's limit to the elements of a set that rules fill.
pub const RECORDS_PER_SET: usize = 65_535;

/// The names of the sets that the rules of failover fill.
pub fn record_sets() -> impl Iterator<Item = &'static str> {
    FailoverSet::all().filter(|it| it.timeout().is_some()).map(FailoverSet::name)
}

/// A set of reports about one kind of failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reports {
    family: Family,
    protocol: Protocol,
    cause: FailureCause,
}

/// An endpoint has failed a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Report {
    /// How.
    pub cause: FailureCause,
    /// The client's address and port.
    pub client: SocketAddr,
    /// What the client connected to.
    pub destination: Destination,
    /// The [pin](super::pin::pin) of the endpoint.
    pub pin: u32,
}

/// One element of a set that rules fill.
#[derive(Clone, Debug)]
pub struct Record {
    /// The table of the set.
    pub table: nft::Table,
    /// The key of the element.
    pub key: Bytes,
    set: FailoverSet,
}

/// The counters of retried connections in one family.
#[derive(Clone, Copy, Debug)]
pub struct Rescues(pub Family);

impl Reports {
    /// All the sets in a family's table.
    pub fn of(family: Family) -> impl Iterator<Item = Self> {
        REPORTS.into_iter().map(move |(protocol, cause)| Self { family, protocol, cause })
    }

    /// The set.
    pub fn set(self) -> (nft::Table, &'static str) {
        (table(self.family), FailoverSet::Reports(self.protocol, self.cause).name())
    }

    /// A report and its age. `None` for an element that no rule has written.
    pub fn read(self, element: &Element) -> Option<(Report, Duration)> {
        let mut key = Unpacker { family: self.family, rest: &element.key };
        let destination = Destination::new(key.address()?, self.protocol, key.port()?);
        let client = SocketAddr::new(key.address()?, key.port()?);
        let report = Report { cause: self.cause, client, destination, pin: key.number()? };
        Some((report, age(FailoverSet::Reports(self.protocol, self.cause), element)?))
    }
}

impl Record {
    /// It exists for a second after `backend` has answered any client.
    pub fn answer(protocol: Protocol, Backend { address, port }: Backend) -> Self {
        let key = Packer::frontend(Destination::new(address, protocol, port)).0;
        Self { table: table(Family::of(address)), key, set: FailoverSet::Answering }
    }

    /// It exists for some seconds after any endpoint has answered `client` on behalf of `to`.
    pub fn served(client: IpAddr, to: Destination) -> Self {
        let key = Packer::frontend(to).address(client).0;
        Self { table: table(Family::of(client)), key, set: FailoverSet::Served }
    }

    /// It exists for a second after a SYN from `client` to `to` has met a conntrack entry that was
    /// already assured.
    pub fn reused(client: SocketAddr, to: Destination) -> Self {
        let server = Packer::default().address(to.address).port(to.port);
        let key = server.address(client.ip()).port(client.port()).0;
        Self { table: table(Family::of(to.address)), key, set: FailoverSet::Reused }
    }

    /// The name of the set.
    pub fn set(&self) -> &'static str {
        self.set.name()
    }

    /// How long ago a rule last wrote the element.
    pub fn age(&self, element: &Element) -> Option<Duration> {
        age(self.set, element)
    }
}

impl Rescues {
    /// The set.
    pub fn set(self) -> (nft::Table, &'static str) {
        (table(self.0), FailoverSet::Rescues.name())
    }

    /// A cause and its count. The key is the conntrack state of the packet that was counted: a
    /// reset is `established`, an ICMP error `related`, and a repeated SYN `new`.
    pub fn read(self, element: &Element) -> Option<(FailureCause, u64)> {
        let cause = match (Unpacker { family: self.0, rest: &element.key }).number()? {
            0x2 => FailureCause::Refused,
            0x4 => FailureCause::Unreachable,
            0x8 => FailureCause::Unanswered,
            _ => return None,
        };
        Some((cause, element.packets?))
    }
}

fn age(set: FailoverSet, element: &Element) -> Option<Duration> {
    Some(set.timeout()?.saturating_sub(element.expires_in?))
}
