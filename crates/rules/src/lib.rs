//! The nftables ruleset: what it is for a set of plans, how to get there from what the kernel
//! holds, and how it reads as text and JSON. No I/O. `docs/architecture.md` gives its reasons.

#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod compile;
mod layout;
mod print;
mod reconcile;

pub use layout::arrivals::{Arrival, RecentConnections};
pub use layout::counters::{Counters, Tally};
pub use reconcile::found::{Found, Query};
pub use reconcile::ruleset::{Ruleset, Step};
use sluice_model::Family;
use sluice_netfilter::nft;

/// The conntrack mark of a connection that is to be reset. It is a whole value and not a bit, so
/// that no other program's marks come to mean it.
pub const DEAD_FLOW_MARK: u32 = 0x736c_7565;

/// Our table in `family`.
pub fn table(family: Family) -> nft::Table {
    let family = match family {
        Family::V4 => sluice_netfilter::Family::Ip,
        Family::V6 => sluice_netfilter::Family::Ip6,
    };
    nft::Table { family, name: "sluice" }
}
