//! The elements of the sets of addresses. Several Services may need the same one.

use std::net::IpAddr;

use sluice_model::{Backend, Destination, Family, Place, Plan, PortPlan, ready_local};
use sluice_netfilter::nft::Element;

use crate::layout::failover::FailoverSet;
use crate::layout::key::Packer;
use crate::layout::set::Set;

/// A member of one of the sets of addresses, which Services may share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum SharedAddress {
    ClusterIp(IpAddr),
    Delegated(IpAddr),
    Local(IpAddr),
    /// An endpoint to which clients may be pinned.
    Affinity(IpAddr),
    /// The address, protocol and port of an endpoint.
    OnTrial(Destination),
    /// Those of an endpoint, which are also those of its frontend.
    OwnFrontend(Destination),
    /// The table itself needs these, whatever its Services.
    EqualOctets(u8),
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
        let (is_gated, has_affinity) =
            (plan.host().drain_port.is_some(), plan.service.affinity.is_some());
        let mut all: Vec<_> = (ports.iter().flat_map(|port| &port.candidates))
            .flat_map(|it| {
                let local =
                    (is_gated && it.node == Place::Here).then_some(Self::Local(it.backend.address));
                local.into_iter().chain(has_affinity.then_some(Self::Affinity(it.backend.address)))
            })
            .chain(plan.service.cluster_ips[family].map(own))
            .chain(ports.iter().filter(|it| it.has_failover).flat_map(Self::own_frontends))
            .chain(Self::health_check(plan, family, ports).into_iter().flatten())
            .chain(ports.iter().flat_map(|it| {
                let protocol = it.port.protocol;
                it.on_trial().into_iter().map(move |Backend { address, port }| {
                    Self::OnTrial(Destination::new(address, protocol, port))
                })
            }))
            .collect();
        all.sort_unstable();
        all.dedup();
        all
    }

    fn own_frontends(port: &PortPlan) -> impl Iterator<Item = Self> {
        let (protocol, node_port) = (port.port.protocol, port.port.node_port.map(u16::from));
        let at_node_port = (port.candidates.iter())
            .filter(move |it| it.node == Place::Here && Some(it.backend.port) == node_port)
            .map(|it| it.backend);
        let at_address = (port.frontends.iter())
            .map(|it| Backend { address: it.destination.address, port: it.destination.port })
            .filter(|&it| port.candidate(it).is_some());
        at_node_port.chain(at_address).map(move |Backend { address, port }| {
            Self::OwnFrontend(Destination::new(address, protocol, port))
        })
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
            Self::EqualOctets(it) => (Set::EqualOctets, Packer::default().octet(it).octet(it)),
            Self::Affinity(address) => (Set::AffinityEndpoints, key(address)),
            Self::Local(address) => (Set::LocalEndpoints, key(address)),
            Self::HealthCheck { address, port, ready_local } => {
                (Set::HealthChecks, key(address).port(port).port(ready_local))
            }
            Self::PrimaryIp(address) => (Set::PrimaryIp, key(address)),
            Self::OwnFrontend(endpoint) => {
                (Set::Failover(FailoverSet::OwnFrontends), Packer::frontend(endpoint))
            }
            Self::OnTrial(endpoint) => {
                (Set::Failover(FailoverSet::OnTrial), Packer::frontend(endpoint))
            }
        };
        (set, Element { key: key.0, ..Element::default() })
    }
}
