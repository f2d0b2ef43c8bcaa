//! What this node does with one Service's traffic.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::Arc;

use ipnet::IpNet;

use crate::balancing::MAX_HASHED_SLOTS;
use crate::net::merge;
use crate::planner::Ramps;
use crate::select::candidates;
use crate::{
    Balance, Balancing, Candidate, Destination, Family, Host, PerFamily, Place, PortHealth,
    PortKey, Protocol, SelectedPlan, Selection, Service, ServicePort, Slice, TrafficPath,
};

/// The field of the Service that a frontend comes from.
///
/// Where one Service has a destination twice, the first of these counts, so that source ranges
/// cannot be got around by an external IP. For the same reason a ClusterIP yields to a load
/// balancer's address that has source ranges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FrontendKind {
    /// `spec.clusterIPs`.
    ClusterIp,
    /// `status.loadBalancer.ingress`.
    LoadBalancer,
    /// `spec.externalIPs`.
    ExternalIp,
    /// `spec.ports[].nodePort`.
    NodePort,
}

/// One way to reach a Service port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frontend {
    /// What clients connect to.
    pub destination: Destination,
    /// Where it comes from.
    pub kind: FrontendKind,
}

/// What a `healthCheckNodePort` reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    /// The port.
    pub port: NonZeroU16,
    /// The ready endpoints on this node; `None` in a family that the Service does not have.
    pub ready_local: PerFamily<Option<u32>>,
}

/// A Service with everything that decides its routing.
///
/// It only shares the objects. Endpoints are selected when asked for, which is cheaper than
/// keeping the answer for every Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    /// The Service.
    pub service: Arc<Service>,
    pub(crate) slices: Box<[Arc<Slice>]>,
    /// The destinations and the parts of its ranges that other Services have won, sorted.
    pub(crate) lost: Box<[Destination]>,
    pub(crate) host: Arc<Host>,
    /// `None` for nearly every Service.
    pub(crate) observed: Option<Arc<Observed>>,
}

/// What failover and time add to a plan, without waiting for a sync.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Observed {
    pub(crate) health: BTreeMap<PortKey, Arc<PortHealth>>,
    /// The slices that the next sync will bring, if they differ.
    pub(crate) upcoming: Box<[Arc<Slice>]>,
    pub(crate) ramps: Ramps,
}

/// One port of a Service in one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPlan {
    /// The port.
    pub port: ServicePort,
    /// The ways to reach it, but for those that another Service has won.
    pub frontends: Vec<Frontend>,
    /// Every listed endpoint, in whatever state.
    pub candidates: Vec<Candidate>,
    /// The endpoints in use under the Cluster policy. Empty only if none serves anywhere.
    pub cluster: Selection,
    /// The endpoints in use under the Local policy.
    pub local: Selection,
    /// Whether failed attempts are retried, and failing endpoints ejected.
    pub has_failover: bool,
    /// How a connection is matched with an endpoint.
    pub balance: Balance,
    pub(crate) balancing: Option<Arc<Balancing>>,
    /// For each frontend.
    pub(crate) most_hashed_slots: usize,
    /// For a port range, the addresses that a declared port has found to be out of reach. Sorted.
    pub(crate) unreachable: Vec<IpAddr>,
    /// Through the ClusterIP, and through the other frontends.
    pub(crate) paths: [TrafficPath; 2],
    pub(crate) health: Option<Arc<PortHealth>>,
    /// The endpoints that the next sync will bring, if they are known.
    pub(crate) upcoming: Vec<Candidate>,
}

impl Plan {
    /// The Service's ports in `family`, each with its endpoints selected; none if it has no ClusterIP there.
    pub fn select(&self, family: Family) -> Vec<PortPlan> {
        let ports = self.service.ports_in(family).iter();
        let mut ports = Vec::from_iter(ports.map(|port| self.select_endpoints(family, port)));
        for (frontend, index) in self.frontends(family) {
            ports[index].frontends.push(frontend);
        }
        ports
    }

    /// The endpoints of one port. Its frontends are left out.
    pub fn select_port(&self, key: PortKey) -> Option<PortPlan> {
        let mut ports = self.service.ports_in(key.family).iter();
        let port = ports.find(|it| PortKey::new(key.family, it) == key)?;
        Some(self.select_endpoints(key.family, port))
    }

    fn select_endpoints(&self, family: Family, port: &ServicePort) -> PortPlan {
        let (service, zone) = (&self.service, self.host.zone.as_deref());
        let listed = |slices| candidates(slices, family, port, zone, service.split());
        let mut candidates = listed(&self.slices);
        if !service.has_room_for_shares() {
            candidates.iter_mut().for_each(|it| it.weighting.weight = it.weighting.weight.min(1));
        }
        if let Some(observed) = &self.observed {
            observed.ramps.apply(&mut candidates);
        }
        let has_failover = self.has_failover() && port.protocol != Protocol::Sctp;
        let observed = self.observed.as_ref().filter(|_| has_failover);
        let health = observed.and_then(|it| it.health.get(&PortKey::new(family, port)).cloned());
        let upcoming = observed.map(|it| listed(&it.upcoming)).unwrap_or_default();
        let unreachable = (observed.filter(|_| port.last_port.is_some()))
            .map(|it| crate::health::unreachable(&it.health, &candidates));
        let (cluster, local) = (Selection::cluster(&candidates), Selection::local(&candidates));
        PortPlan {
            port: port.clone(),
            frontends: Vec::new(),
            paths: self.service.paths(&cluster, &local),
            candidates,
            cluster,
            local,
            has_failover,
            balance: service.balance(&self.host),
            balancing: service.balancing.clone(),
            most_hashed_slots: MAX_HASHED_SLOTS / service.size().max(1),
            unreachable: unreachable.unwrap_or_default(),
            health,
            upcoming,
        }
    }

    /// Whether the two share their Service and their slices. It compares no content.
    pub fn has_same_objects(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.service, &other.service)
            && self.slices.iter().map(Arc::as_ptr).eq(other.slices.iter().map(Arc::as_ptr))
    }

    /// Whether the two differ in nothing but their endpoints. It compares no content of a Service.
    pub fn has_same_frontends(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.service, &other.service)
            && Arc::ptr_eq(&self.host, &other.host)
            && self.lost == other.lost
    }

    /// Whether failover is on for this node and this Service.
    pub fn has_failover(&self) -> bool {
        self.host.failover && !self.service.declines_failover
    }

    /// What this node has observed of the endpoints of each port.
    pub fn health(&self) -> impl Iterator<Item = (PortKey, &Arc<PortHealth>)> {
        self.observed.iter().flat_map(|it| &it.health).map(|(key, health)| (*key, health))
    }

    /// Whether this node has observed anything of its endpoints. Far cheaper than selecting them.
    pub fn has_observations(&self) -> bool {
        self.observed.as_ref().is_some_and(|it| !it.health.is_empty())
    }

    /// The frontends that it has not wholly lost, each with the index of its port in the Service. Unlike
    /// [`Self::select`] it selects no endpoints.
    pub fn frontends(&self, family: Family) -> impl Iterator<Item = (Frontend, usize)> {
        let asked = self.service.frontends(family).into_iter();
        asked.filter(|(it, _)| self.served(it.destination).next().is_some())
    }

    /// What the frontend `to` takes connections for. A port range leaves out the Service's declared
    /// ports and those that other Services have won. No two Services serve the same port.
    pub fn served(&self, to: Destination) -> impl Iterator<Item = Destination> + use<> {
        let single = (!to.is_range() && self.lost.binary_search(&to).is_err()).then_some(to);
        let parts = to.is_range().then(|| {
            let declared = (self.service.ports.iter().filter(|it| it.last_port.is_none()))
                .map(|it| it.at(to.address));
            let lost = &self.lost[self.lost.partition_point(|it| it.address < to.address)..];
            to.without(
                declared.chain(lost.iter().copied().take_while(|it| it.address == to.address)),
            )
        });
        single.into_iter().chain(parts.into_iter().flatten())
    }

    /// Whether another Service has won any of its destinations.
    pub fn has_lost(&self) -> bool {
        !self.lost.is_empty()
    }

    /// The loopback addresses at which a relay serves `to`. It does so only for a TCP NodePort.
    pub fn relayed_at(&self, to: Destination) -> &[IpAddr] {
        match to.is_node_port() && to.protocol == Protocol::Tcp {
            true => &self.host.stacks[Family::of(to.address)].loopback_nodeports,
            false => &[],
        }
    }

    /// The state of the node that it was made for.
    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Who may connect to `frontend`, as ranges that do not overlap; `None` if anyone may.
    pub fn allowed_sources(&self, frontend: Frontend) -> Option<Vec<IpNet>> {
        let ranges = self.service.source_ranges.as_deref()?;
        if frontend.kind != FrontendKind::LoadBalancer {
            return None;
        }
        let family = Family::of(frontend.destination.address);
        // A node that holds the load balancer's address connects from that address.
        let node_allowed = (self.host.stacks[family].primary_ip)
            .is_some_and(|node| ranges.iter().any(|range| range.contains(&node)));
        let own = self.service.load_balancer_ips.iter().filter(|_| node_allowed);
        Some(merge(family, ranges.iter().copied().chain(own.map(|&address| address.into()))))
    }
}

impl SelectedPlan {
    /// What its health port reports, if it has one.
    pub fn health_check(&self) -> Option<HealthCheck> {
        let port = self.service.health_check_port?;
        let ready_local = PerFamily::from_fn(|family| {
            self.service.cluster_ips[family].map(|_| ready_local(self.ports(family)))
        });
        Some(HealthCheck { port, ready_local })
    }
}

/// How many distinct addresses on this node are ready for any of `ports`.
pub fn ready_local(ports: &[PortPlan]) -> u32 {
    let mut addresses: Vec<_> = (ports.iter().flat_map(|port| &port.candidates))
        .filter(|candidate| candidate.node == Place::Here && candidate.conditions.ready)
        .map(|candidate| candidate.backend.address)
        .collect();
    addresses.sort_unstable();
    addresses.dedup();
    u32::try_from(addresses.len()).unwrap_or(u32::MAX)
}

impl Service {
    fn ports_in(&self, family: Family) -> &[ServicePort] {
        if self.cluster_ips[family].is_some() && !self.delegated { &self.ports } else { &[] }
    }

    /// The frontends that it asks for, each destination once, with the index of their port.
    pub(crate) fn frontends(&self, family: Family) -> Vec<(Frontend, usize)> {
        let guarded =
            |ip: &IpAddr| self.source_ranges.is_some() && self.load_balancer_ips.contains(ip);
        let cluster_ip = self.cluster_ips[family].filter(|ip| !guarded(ip));
        let mut frontends = Vec::new();
        for (index, port) in self.ports_in(family).iter().enumerate() {
            let protocol = port.protocol;
            for (kind, addresses) in [
                (FrontendKind::ClusterIp, cluster_ip.as_slice()),
                (FrontendKind::LoadBalancer, &self.load_balancer_ips),
                (FrontendKind::ExternalIp, &self.external_ips),
            ] {
                let usable = |it: &&IpAddr| Family::of(**it) == family && !it.is_unspecified();
                frontends.extend(
                    addresses
                        .iter()
                        .filter(usable)
                        .map(|&address| (Frontend { destination: port.at(address), kind }, index)),
                );
            }
            frontends.extend(port.node_port.map(|number| {
                let destination = Destination::node_port(family, protocol, number.get());
                (Frontend { destination, kind: FrontendKind::NodePort }, index)
            }));
        }
        frontends.sort_unstable();
        frontends.dedup_by_key(|(frontend, _)| frontend.destination);
        frontends
    }
}
