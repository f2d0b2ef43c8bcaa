//! nftables, conntrack, ipset and IPVS over blocking netlink sockets. This crate knows nothing of
//! Kubernetes.

pub mod buffer;
pub mod conntrack;
mod error;
pub mod ipset;
pub mod ipvs;
pub mod log;
pub mod nft;
mod socket;
mod wire;
pub mod xtables;

pub use error::Error;

/// An address family, as netfilter numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Family {
    /// IPv4.
    Ip = 2,
    /// IPv6.
    Ip6 = 10,
}

/// The name that `nft` uses.
impl std::fmt::Display for Family {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Ip => "ip",
            Self::Ip6 => "ip6",
        })
    }
}
