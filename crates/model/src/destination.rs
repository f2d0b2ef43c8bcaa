//! What a client connects to.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::ops::RangeInclusive;

use crate::{Family, Protocol};

/// An address and a protocol, with one port or a range of them.
///
/// On each address and protocol the single ports sort first, and then the ranges by their last port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    /// Unspecified for a NodePort, which is on several of the node's addresses.
    pub address: IpAddr,
    /// The protocol.
    pub protocol: Protocol,
    /// Set for a range of `sluice/port-ranges`, even if that has only one port.
    pub last_port: Option<NonZeroU16>,
    /// The port, or the first of the range.
    pub port: u16,
}

impl Destination {
    /// A single port.
    pub fn new(address: IpAddr, protocol: Protocol, port: u16) -> Self {
        Self { address, protocol, last_port: None, port }
    }

    /// A NodePort.
    pub fn node_port(family: Family, protocol: Protocol, port: u16) -> Self {
        Self::new(family.unspecified(), protocol, port)
    }

    /// Whether it is a NodePort.
    pub fn is_node_port(self) -> bool {
        self.address.is_unspecified()
    }

    /// Whether it is a port range.
    pub fn is_range(self) -> bool {
        self.last_port.is_some()
    }

    /// Its ports.
    pub fn ports(self) -> RangeInclusive<u16> {
        self.port..=self.last_port.map_or(self.port, NonZeroU16::get)
    }

    /// What the two have in common. That is a range only if both are.
    pub fn overlap(self, other: Self) -> Option<Self> {
        let port = self.port.max(other.port);
        let last_port = self.last_port.min(other.last_port);
        ((self.address, self.protocol) == (other.address, other.protocol)
            && self.ports().contains(&port)
            && other.ports().contains(&port))
        .then_some(Self { port, last_port, ..self })
    }

    /// The ranges that are left of this range without the ports of `taken`.
    pub(crate) fn without(self, taken: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut gaps = Vec::from_iter(taken.into_iter().filter_map(|it| self.overlap(it)));
        gaps.sort_unstable_by_key(|gap| gap.port);
        let (mut rest, mut next) = (Vec::new(), Some(self.port));
        for gap in gaps {
            let Some(port) = next else { break };
            if port < gap.port {
                rest.push(Self { port, last_port: NonZeroU16::new(gap.port - 1), ..self });
            }
            next = gap.ports().end().checked_add(1).map(|after| after.max(port));
        }
        rest.extend(next.filter(|it| self.ports().contains(it)).map(|port| Self { port, ..self }));
        rest
    }

    /// In a sorted map, the keys among which are all ranges that overlap this destination.
    pub(crate) fn ranges_around(self) -> RangeInclusive<Self> {
        let first = NonZeroU16::new(self.port).unwrap_or(NonZeroU16::MIN);
        let end = Self { last_port: Some(NonZeroU16::MAX), port: u16::MAX, ..self };
        Self { last_port: Some(first), port: 0, ..self }..=end
    }

    /// In a sorted map, the keys of the single ports in this destination.
    pub(crate) fn ports_within(self) -> RangeInclusive<Self> {
        let single = |port| Self::new(self.address, self.protocol, port);
        single(self.port)..=single(*self.ports().end())
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let &Self { address, protocol, last_port, port } = self;
        match last_port {
            _ if self.is_node_port() => {
                write!(f, "{} NodePort {port}/{protocol}", Family::of(address))
            }
            Some(last) => write!(f, "{}-{last}/{protocol}", SocketAddr::new(address, port)),
            None => write!(f, "{}/{protocol}", SocketAddr::new(address, port)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Up to the highest port, where a sum could overflow.
    fn any_range() -> impl Strategy<Value = Destination> {
        (0..12_u16, 0..12_u16).prop_map(|(a, b)| Destination {
            last_port: NonZeroU16::new(u16::MAX - a.min(b)),
            ..Destination::new([10, 0, 0, 1].into(), Protocol::Udp, u16::MAX - a.max(b))
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn what_is_left_of_a_range_is_each_port_that_is_not_taken(
            range in any_range(), taken in prop::collection::vec(any_range(), 0..4),
        ) {
            let left = range.without(taken.clone()).into_iter().flat_map(Destination::ports);
            let free = range.ports().filter(|port| taken.iter().all(|it| !it.ports().contains(port)));
            prop_assert_eq!(Vec::from_iter(left), Vec::from_iter(free));
        }
    }
}
