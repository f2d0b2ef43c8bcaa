//! Tells kube-proxy's virtual servers from those of keepalived, kube-vip and others.

use std::collections::HashSet;
use std::net::IpAddr;

use ipnet::IpNet;
use sluice_model::{Destination, Family, Protocol};
use sluice_netfilter::ipvs::VirtualServer;

/// IPVS records no owner, so a virtual server is kube-proxy's only if its other state says so.
pub(super) struct Evidence<'a> {
    /// What kube-proxy lists in its ipsets.
    pub(super) frontends: HashSet<Destination>,
    /// The addresses that are or were on `kube-ipvs0`.
    pub(super) addresses: HashSet<IpAddr>,
    /// `ipvs.excludeCIDRs`. Elsewhere kube-proxy deletes every virtual server but its own.
    pub(super) excluded: &'a [IpNet],
}

impl Evidence<'_> {
    pub(super) fn owns(&self, server: VirtualServer) -> bool {
        let (address, port) = (server.address.ip(), server.address.port());
        let Some(protocol) = Protocol::from_number(server.protocol) else { return false };
        let node_port = Destination::node_port(Family::of(address), protocol, port);
        // kube-proxy writes its sets last in a sync, so it may have stopped before it listed one.
        let is_likely = self.addresses.contains(&address) || self.frontends.contains(&node_port);
        self.frontends.contains(&Destination::new(address, protocol, port))
            || is_likely && !self.excluded.iter().any(|range| range.contains(&address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_kube_proxy_has_listed_or_bound_is_its_own() {
        let ip = |text: &str| text.parse::<IpAddr>().unwrap();
        let tcp = |address, port| Destination::new(ip(address), Protocol::Tcp, port);
        let evidence = Evidence {
            frontends: [tcp("10.96.0.1", 443), tcp("192.0.2.1", 80), tcp("0.0.0.0", 30000)].into(),
            addresses: [ip("10.96.0.1"), ip("192.0.2.1")].into(),
            excluded: &["192.0.2.0/24".parse().unwrap()],
        };
        for (protocol, address, is_owned) in [
            (6, "10.96.0.1:443", true),
            (17, "10.96.0.1:53", true),
            (6, "10.0.0.5:30000", true),
            (17, "10.0.0.5:30000", false),
            (6, "[fd00::5]:30000", false),
            (6, "10.0.0.5:6443", false),
            (6, "192.0.2.1:80", true),
            (6, "192.0.2.1:6443", false),
            (6, "192.0.2.2:30000", false),
            (50, "10.96.0.1:0", false),
        ] {
            let server =
                VirtualServer { protocol, address: address.parse().unwrap(), is_scheduling: true };
            assert_eq!(evidence.owns(server), is_owned, "{server:?}");
        }
    }
}
