//! Where a loopback NodePort leads.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Backend, Distribution, Family, Name, Policy, SelectedPlan};

pub(super) struct Target {
    pub(super) service: Name,
    /// That of the Cluster policy, as for all traffic from the node.
    pub(super) backends: Arc<Distribution>,
    affinity: Option<Duration>,
    /// The last choice and its time. For affinity, all of loopback is one client.
    last: Option<(Backend, Instant)>,
}

impl Target {
    /// The addresses on which a Service is to be relayed.
    pub(super) fn all(service: &Name, plan: &SelectedPlan) -> Vec<(SocketAddr, Self)> {
        let mut all = Vec::new();
        let has_node_port = plan.service.ports.iter().any(|port| port.node_port.is_some());
        let affinity = plan.service.affinity.map(|it| Duration::from_secs(it.get().into()));
        for family in Family::BOTH {
            if plan.host().stacks[family].loopback_nodeports.is_empty() || !has_node_port {
                continue;
            }
            for port in plan.ports(family) {
                let mut destinations = port.frontends.iter().map(|it| it.destination);
                let Some(to) = destinations.find(|to| to.is_node_port()) else { continue };
                let addresses = plan.relayed_at(to);
                let Some(backends) = port.distribution(Policy::Cluster).map(Arc::new) else {
                    continue;
                };
                all.extend(addresses.iter().map(|&address| {
                    let (service, backends) = (service.clone(), backends.clone());
                    ((address, to.port).into(), Self { service, backends, affinity, last: None })
                }));
            }
        }
        all
    }

    pub(super) fn inherit(&mut self, earlier: Self) {
        self.last = earlier.last;
    }

    /// Moves the pin to the endpoint that has accepted a connection, unless it has moved already.
    pub(super) fn move_pin(&mut self, failed: Backend, accepted: Backend) {
        if let Some((pinned, _)) = self.last.as_mut().filter(|(it, _)| *it == failed) {
            *pinned = accepted;
        }
    }

    pub(super) fn choose(&mut self, client: SocketAddr, now: Instant) -> Backend {
        let pinned = self.last.zip(self.affinity).filter(|((backend, since), timeout)| {
            now - *since < *timeout && self.backends.contains(*backend)
        });
        let anew = || self.backends.choose(client, fastrand::u64(..));
        let backend = pinned.map_or_else(anew, |((backend, _), _)| backend);
        self.last = Some((backend, now));
        backend
    }
}
