//! The lab's address plan.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// The port of `/healthz` and `/livez`.
pub const HEALTHZ_PORT: u16 = 10256;
/// The default port of the drain gate.
pub const DRAIN_PORT: u16 = 10266;

/// An IP family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6.
    V6,
}

impl Family {
    /// Both families.
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    /// The family of `ip`.
    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The name that Kubernetes uses.
    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    /// The loopback address.
    pub fn loopback(self) -> IpAddr {
        self.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }

    /// The wildcard address.
    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    /// The value that belongs to this family.
    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }
}

/// One network in each family.
#[derive(Clone, Copy, Debug)]
pub struct Range(IpNet, IpNet);

/// The link that joins nodes, client and control plane. Addresses from 100 up are free.
pub const LAN: Range = Range::new([192, 168, 50, 0], 24, [0xfd00, 0x50, 0], 64);
/// The pods of all nodes.
pub const PODS: Range = Range::new([10, 244, 0, 0], 16, [0xfd00, 0x244, 0], 32);
/// ClusterIPs.
pub const SERVICES: Range = Range::new([10, 96, 0, 0], 16, [0xfd00, 0x96, 0], 112);
/// External IPs.
pub const EXTERNAL: Range = Range::new([198, 51, 100, 0], 24, [0x2001, 0xdb8, 0xe], 64);
/// Addresses of load balancers.
pub const BALANCERS: Range = Range::new([203, 0, 113, 0], 24, [0x2001, 0xdb8, 0xb], 64);
/// The outside client may use any of these as its source.
pub const CLIENTS: Range = Range::new([198, 18, 0, 0], 15, [0x2001, 0xdb8, 0xc], 64);

impl Range {
    const fn new(v4: [u8; 4], v4_length: u8, [a, b, c]: [u16; 3], v6_length: u8) -> Self {
        Self(
            IpNet::new_assert(IpAddr::V4(Ipv4Addr::from_octets(v4)), v4_length),
            IpNet::new_assert(IpAddr::V6(Ipv6Addr::new(a, b, c, 0, 0, 0, 0, 0)), v6_length),
        )
    }

    pub(crate) fn pods_of_node(number: u8) -> Self {
        Self::new([10, 244, number, 0], 24, [0xfd00, 0x244, number.into()], 64)
    }

    /// The network of one family.
    pub fn net(self, family: Family) -> IpNet {
        family.pick(self.0, self.1)
    }

    /// The address `offset` above the start.
    pub fn nth(self, family: Family, offset: u32) -> IpAddr {
        let net = self.net(family);
        let ip = match net.network() {
            IpAddr::V4(start) => IpAddr::V4((start.to_bits() + offset).into()),
            IpAddr::V6(start) => IpAddr::V6((start.to_bits() + u128::from(offset)).into()),
        };
        assert!(net.contains(&ip), "{net} has no address number {offset}");
        ip
    }

    /// That address in both families.
    pub fn pair(self, offset: u32) -> [IpAddr; 2] {
        Family::ALL.map(|family| self.nth(family, offset))
    }
}

/// Both networks with a comma between, as flags take them.
impl std::fmt::Display for Range {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{},{}", self.0, self.1)
    }
}
