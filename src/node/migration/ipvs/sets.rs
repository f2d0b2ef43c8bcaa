//! The ipsets of the ipvs mode. They are named one by one, since kube-router's start with `KUBE-` too.

use std::collections::HashSet;
use std::net::IpAddr;

use sluice_model::{Destination, Family, Protocol};
use sluice_netfilter::Error;
use sluice_netfilter::ipset::Connection;

/// Their members are an address, a protocol and a port.
const FRONTENDS: [&str; 5] =
    ["CLUSTER-IP", "EXTERNAL-IP", "EXTERNAL-IP-LOCAL", "LOAD-BALANCER", "NODE-PORT-SCTP-HASH"];
/// Their members are only a port.
const NODE_PORTS: [(&str, Protocol); 2] =
    [("NODE-PORT-TCP", Protocol::Tcp), ("NODE-PORT-UDP", Protocol::Udp)];
/// The addresses on `kube-ipvs0`, at which the node's own ports are closed.
const ADDRESSES: &str = "IPVS-IPS";
/// `HEALTH-CHECK-NODE-PORT` is not among them, because it opens the host's firewall.
const OTHERS: [&str; 8] = [
    ADDRESSES,
    "LOAD-BALANCER-LOCAL",
    "LOAD-BALANCER-FW",
    "LOAD-BALANCER-SOURCE-IP",
    "LOAD-BALANCER-SOURCE-CIDR",
    "NODE-PORT-LOCAL-TCP",
    "NODE-PORT-LOCAL-UDP",
    "NODE-PORT-LOCAL-SCTP-HASH",
];
/// It can only be emptied, since `KUBE-POSTROUTING` refers to it, and that chain stays.
const HAIRPINS: &str = "LOOP-BACK";
const LONGEST_NAME: usize = 31;

fn name(family: Family, set: &str) -> String {
    let mut name = format!("KUBE-{}{set}", if family == Family::V6 { "6-" } else { "" });
    name.truncate(LONGEST_NAME);
    name
}

/// The frontends that kube-proxy had when it stopped.
pub(super) fn frontends() -> Result<HashSet<Destination>, Error> {
    let (mut ipset, mut found) = (Connection::open()?, HashSet::new());
    for family in Family::BOTH {
        for set in FRONTENDS {
            found.extend(ipset.members(&name(family, set))?.into_iter().filter_map(|it| {
                let protocol = Protocol::from_number(it.protocol?)?;
                Some(Destination::new(it.address?, protocol, it.port?))
            }));
        }
        for (set, protocol) in NODE_PORTS {
            let ports = ipset.members(&name(family, set))?.into_iter().filter_map(|it| it.port);
            found.extend(ports.map(|port| Destination::node_port(family, protocol, port)));
        }
    }
    Ok(found)
}

/// Lifts the guard from addresses that are no longer the node's.
pub(super) fn forget_addresses(addresses: &[IpAddr]) -> Result<(), Error> {
    let mut ipset = Connection::open()?;
    addresses.iter().try_for_each(|&it| ipset.delete(&name(Family::of(it), ADDRESSES), it))
}

pub(super) fn empty_hairpins(family: Family) -> Result<(), Error> {
    Connection::open()?.flush(&name(family, HAIRPINS))
}

/// Call it when the rules that refer to the sets have gone. nftables lets go of them a moment later.
pub(super) fn remove() -> Result<(), Error> {
    let mut ipset = Connection::open()?;
    let mut sets = FRONTENDS.into_iter().chain(NODE_PORTS.map(|it| it.0)).chain(OTHERS);
    sets.try_for_each(|set| Family::BOTH.iter().try_for_each(|&it| ipset.destroy(&name(it, set))))
}
