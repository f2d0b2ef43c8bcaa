//! How this node uses one endpoint, which tells whether new connections can still reach it.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::{
    Backend, Destination, Family, Place, Plan, Pod, Policy, Protocol, SelectedPlan, Selection,
};

/// An endpoint on this node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalEndpoint {
    /// Its address and port.
    pub backend: Backend,
    /// Its pod, if the slice says.
    pub pod: Option<Arc<Pod>>,
}

/// Ports of an endpoint, at which clients may have connections to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointPorts {
    /// Its address.
    pub address: IpAddr,
    /// A target port, or those of a port range.
    pub ports: RangeInclusive<u16>,
}

impl From<Backend> for EndpointPorts {
    fn from(Backend { address, port }: Backend) -> Self {
        Self { address, ports: port..=port }
    }
}

/// What this node does with one endpoint of a Service. The default is that of an unlisted one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EndpointUsage {
    /// It is listed, and not marked terminating.
    pub live: bool,
    /// It is chosen among the endpoints of the whole cluster.
    pub cluster: bool,
    /// It is chosen for outside clients, under the external policy Local.
    pub external_local: bool,
    /// It is chosen for the ClusterIP, under the internal policy Local.
    pub internal_local: bool,
    /// It is terminating and yet ready, because of `publishNotReadyAddresses`.
    pub published: bool,
}

impl Plan {
    /// The addresses of its endpoints on this node, in whatever state. One can come more than once.
    pub fn local_addresses(&self) -> Vec<IpAddr> {
        let endpoints = self.slices.iter().flat_map(|slice| &slice.endpoints);
        endpoints.filter(|it| it.node == Place::Here).map(|it| it.address).collect()
    }

    /// The ports at which its ranges lead connections to `address`. UDP has none. The drain gate's
    /// port is left out, since a host-network pod's hook is itself a connection to it.
    pub fn ranges_at(&self, address: IpAddr) -> Vec<EndpointPorts> {
        let gate =
            self.host.drain_port.map(|it| Destination::new(address, Protocol::Tcp, it.get()));
        let ranges = (self.service.ports.iter())
            .filter(|it| it.last_port.is_some() && it.protocol != Protocol::Udp);
        let parts = ranges.flat_map(|it| it.at(address).without(gate));
        parts.map(|it| EndpointPorts { address, ports: it.ports() }).collect()
    }

    /// Whether any of its endpoints is terminating. Far cheaper than selecting them.
    pub fn has_terminating(&self) -> bool {
        self.slices.iter().flat_map(|it| &it.endpoints).any(|it| it.conditions.terminating)
    }
}

impl SelectedPlan {
    /// Its endpoints on this node, in whatever state.
    pub fn local_endpoints(&self) -> Vec<LocalEndpoint> {
        if !self.slices.iter().flat_map(|it| &it.endpoints).any(|it| it.node == Place::Here) {
            return Vec::new();
        }
        let ports = Family::BOTH.into_iter().flat_map(|family| self.ports(family));
        let here = ports.flat_map(|port| &port.candidates).filter(|it| it.node == Place::Here);
        let mut backends = Vec::from_iter(here.map(|candidate| candidate.backend));
        backends.sort_unstable();
        backends.dedup();
        // Host-network pods share an address, so only the ports of their slices tell them apart.
        let mut pods = HashMap::new();
        for slice in self.slices.iter() {
            for (address, pod) in &slice.local_pods {
                for port in slice.ports.iter() {
                    pods.entry((*address, port.port.get())).or_insert(Some(pod));
                }
                // A range has no such port, so among several pods it names none.
                let of_range = pods.entry((*address, Backend::SAME_PORT)).or_insert(Some(pod));
                of_range.take_if(|other| *other != pod);
            }
        }
        let with_pod = |backend: Backend| LocalEndpoint {
            backend,
            pod: pods.get(&(backend.address, backend.port)).and_then(|pod| pod.cloned()),
        };
        backends.into_iter().map(with_pod).collect()
    }

    /// Whether a slice lists `backend`, in whatever state.
    pub fn lists(&self, backend: Backend) -> bool {
        self.ports(Family::of(backend.address)).iter().any(|it| it.candidate(backend).is_some())
    }

    /// What this node does with `backend`, over all the Service's ports.
    pub fn usage(&self, backend: Backend) -> EndpointUsage {
        let mut usage = EndpointUsage::default();
        let has = |selection: &Selection| selection.contains(backend);
        for port in self.ports(Family::of(backend.address)) {
            let Some(listed) = port.candidate(backend) else {
                continue;
            };
            usage.live |= !listed.conditions.terminating;
            usage.published |= listed.conditions.terminating && listed.conditions.ready;
            for frontend in &port.frontends {
                let path = port.path(frontend.kind);
                match path.main_policy() {
                    Policy::Cluster => usage.cluster |= has(&port.cluster),
                    Policy::Local => usage.internal_local |= has(&port.local),
                }
                usage.external_local |=
                    path.outside_policy().is_some_and(|it| has(port.selection(it)));
            }
        }
        usage
    }
}

#[cfg(test)]
mod tests;
