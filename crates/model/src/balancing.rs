//! What annotations ask of the way in which a Service's connections are shared.

use std::time::Duration;

use crate::{Host, Service};

/// Ports times addresses. Shares and hashing give each frontend up to thousands of slots.
pub(crate) const MAX_BALANCED_FRONTENDS: usize = 2000;
/// Those times the slots of a hash table. A larger Service makes do with a coarser table.
pub(crate) const MAX_HASHED_SLOTS: usize = 1 << 21;

/// The balancing annotations of a Service that has any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Balancing {
    /// `sluice/split`, with the longest prefix first.
    pub split: Box<[SplitGroup]>,
    /// `sluice/slow-start`.
    pub slow_start: Option<Duration>,
    /// `sluice/balance`. Without it the node's default applies.
    pub balance: Option<Balance>,
}

/// The pods whose names begin alike, and their part of the new connections.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SplitGroup {
    /// How their names begin.
    pub prefix: Box<str>,
    /// Their part, in hundredths of a percent.
    pub basis_points: u16,
}

impl SplitGroup {
    /// All connections, in basis points.
    pub const WHOLE: u16 = 10_000;
}

/// How a connection is matched with an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Balance {
    /// By chance.
    #[default]
    Random,
    /// By the client's address.
    SourceHash,
    /// By the client's address and port.
    FlowHash,
}

impl Balance {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Random, Self::SourceHash, Self::FlowHash];

    /// Its name in `sluice/balance`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::SourceHash => "source-hash",
            Self::FlowHash => "flow-hash",
        }
    }
}

/// What decides the size of one endpoint's share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weighting {
    /// An index into [`Balancing::split`], or its length for the pods that no prefix matches.
    pub group: u8,
    /// How far its slow start has come, in tenths of a full share.
    pub tenths: u8,
    /// The `sluice/weight` of its slice.
    pub weight: u16,
}

impl Weighting {
    /// The tenths of an endpoint that is not in slow start.
    pub const FULL: u8 = 10;
}

impl Default for Weighting {
    fn default() -> Self {
        Self { group: 0, tenths: Self::FULL, weight: 1 }
    }
}

impl Service {
    /// Its groups; none without `sluice/split`.
    pub fn split(&self) -> &[SplitGroup] {
        self.balancing.as_ref().map_or(&[], |it| &it.split)
    }

    /// Its `sluice/slow-start`.
    pub fn slow_start(&self) -> Option<Duration> {
        self.balancing.as_ref()?.slow_start
    }

    /// How it is balanced on `host`.
    pub fn balance(&self, host: &Host) -> Balance {
        let default = if self.has_room_for_shares() { host.balance } else { Balance::Random };
        self.balancing.as_ref().and_then(|it| it.balance).unwrap_or(default)
    }

    /// Ports times addresses, without the NodePorts.
    pub(crate) fn size(&self) -> usize {
        let addresses = 1 + self.external_ips.len() + self.load_balancer_ips.len();
        self.ports.len().saturating_mul(addresses)
    }

    pub(crate) fn has_room_for_shares(&self) -> bool {
        self.size() <= MAX_BALANCED_FRONTENDS
    }
}

/// The part of the connections that `group` asks for, in basis points.
pub(crate) fn basis_points(split: &[SplitGroup], group: u8) -> u16 {
    let rest = || SplitGroup::WHOLE.saturating_sub(split.iter().map(|it| it.basis_points).sum());
    split.get(usize::from(group)).map_or_else(rest, |it| it.basis_points)
}
