//! The elements of the sets of addresses. Several Services may need the same one.

use std::net::IpAddr;

use sluice_model::{Backend, Candidate, Destination, Family, Place, Plan, PortPlan, ready_local};
use sluice_netfilter::nft::Element;

use crate::layout::failover::FailoverSet;
use crate::layout::key::Packer;
use crate::layout::set::Set;

/// A member of one of the sets of addresses, which Services may share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum SharedAddress {
    ClusterIp(IpAddr),
    Delegated(IpAddr),
    Hairpin(IpAddr),
    Local(IpAddr),
    /// The address, protocol and port of an endpoint.
    OnTrial(Destination),
    HealthCheck {
        address: IpAddr,
        port: u16,
        ready_local: u16,
    },
    PrimaryIp(IpAddr),
}

impl SharedAddress {
    /// The addresses that one Service needs, sorted. Endpoints count in any state, so that a change
    /// of state writes no element but those of a health check.
    pub(crate) fn of(plan: &Plan, family: Family, ports: &[PortPlan]) -> Vec<Self> {
        let own = if plan.service.delegated { Self::Delegated } else { Self::ClusterIp };
        let mut all: Vec<_> = (ports.iter().flat_map(|port| &port.candidates))
            .filter(|candidate| candidate.node != Place::Elsewhere)
            .flat_map(|&Candidate { backend: Backend { address, .. }, node, .. }| {
                let is_gated = node == Place::Here && plan.host().drain_port.is_some();
                [Self::Hairpin(address)].into_iter().chain(is_gated.then_some(Self::Local(address)))
            })
            .chain(plan.service.cluster_ips[family].map(own))
            .chain(Self::health_check(plan, family, ports).into_iter().flatten())
            .chain(ports.iter().flat_map(|it| {
                let protocol = it.port.protocol;
                it.on_trial().into_iter().map(move |Backend { address, port }| {
                    Self::OnTrial(Destination { address, protocol, port })
                })
            }))
            .collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    fn health_check(
        plan: &Plan,
        family: Family,
        ports: &[PortPlan],
    ) -> Option<impl Iterator<Item = Self>> {
        let service = &plan.service;
        let (port, cluster_ip) = (service.health_check_port?.get(), service.cluster_ips[family]?);
        let ready_local = u16::try_from(ready_local(ports)).unwrap_or(u16::MAX);
        let balancer_ips = service.load_balancer_ips.iter().copied();
        let addresses =
            balancer_ips.filter(move |&ip| Family::of(ip) == family).chain([cluster_ip]);
        let checks = addresses.map(move |address| Self::HealthCheck { address, port, ready_local });
        Some(checks.chain(plan.host().stacks[family].primary_ip.map(Self::PrimaryIp)))
    }

    pub(crate) fn element(self) -> (Set, Element) {
        let key = |address| Packer::default().address(address);
        let (set, key) = match self {
            Self::ClusterIp(address) => (Set::ClusterIps, key(address)),
            Self::Delegated(address) => (Set::DelegatedIps, key(address)),
            Self::Hairpin(address) => (Set::Hairpins, key(address).address(address)),
            Self::Local(address) => (Set::LocalEndpoints, key(address)),
            Self::HealthCheck { address, port, ready_local } => {
                (Set::HealthChecks, key(address).port(port).port(ready_local))
            }
            Self::PrimaryIp(address) => (Set::PrimaryIp, key(address)),
            Self::OnTrial(endpoint) => {
                (Set::Failover(FailoverSet::OnTrial), Packer::frontend(endpoint))
            }
        };
        (set, Element { key: key.0, ..Element::default() })
    }
}
