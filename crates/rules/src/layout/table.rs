//! The name of the table.

use sluice_model::Family;
use sluice_netfilter::nft;

/// Our table in `family`.
pub fn table(family: Family) -> nft::Table {
    let family = match family {
        Family::V4 => sluice_netfilter::Family::Ip,
        Family::V6 => sluice_netfilter::Family::Ip6,
    };
    nft::Table { family, name: "sluice" }
}
