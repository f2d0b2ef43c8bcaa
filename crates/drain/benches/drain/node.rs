//! A gate with its node's view of one Service.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_drain::{Config, DrainGate, PeerUpdate};
use sluice_model::{
    Commit, Conditions, Endpoint, Family, Name, Origin, PerFamily, Place, Planner, Protocol,
    Routing, Service, ServiceChange, ServicePort, Slice, SlicePort, SliceVersions, Snapshot,
};

use crate::Scenario;

const SLICE_SIZE: usize = 100;

pub(crate) struct Node {
    pub(crate) gate: DrainGate,
    planner: Planner,
    service: Arc<Service>,
    slices: Vec<Arc<Slice>>,
    sequence: u64,
}

pub(crate) fn pod_address(pod: usize) -> IpAddr {
    Ipv4Addr::from(0x0a40_0000 + pod as u32).into()
}

impl Node {
    /// The first `local` pods run on it.
    pub(crate) fn new(scenario: &Scenario, local: usize, now: Instant) -> Self {
        let name = Name::new("shop", "web");
        let ports = Vec::from_iter((0..scenario.ports).map(|index| ServicePort {
            name: format!("port-{index}").into(),
            protocol: Protocol::Tcp,
            port: NonZeroU16::new(8080 + index).unwrap(),
            node_port: None,
        }));
        let endpoints = Vec::from_iter((0..scenario.endpoints).map(|pod| Endpoint {
            pod: Default::default(),
            address: pod_address(pod),
            conditions: Conditions { ready: true, serving: true, terminating: false },
            node: if pod < local { Place::Here } else { Place::Elsewhere },
            node_hint: Place::Unstated,
            zone_hint: None,
        }));
        let offered = |it: &ServicePort| SlicePort {
            name: it.name.clone(),
            protocol: it.protocol,
            port: it.port,
        };
        let slice = |endpoints: &[Endpoint]| Slice {
            service: name.clone(),
            family: Family::V4,
            ports: ports.iter().map(offered).collect(),
            endpoints: endpoints.into(),
            zone_hints: Box::default(),
            local_pods: Box::default(),
        };
        let slices = endpoints.chunks(SLICE_SIZE).map(slice).map(Arc::new).collect();
        let cluster_ips = PerFamily { v4: Some([10, 96, 0, 1].into()), v6: None };
        let service = Arc::new(Service { cluster_ips, ports: ports.into(), ..Service::default() });

        let config =
            Config { node_name: "node-0".into(), peers: Some(name), unprobed_wait: Duration::ZERO };
        let mut gate = DrainGate::new(config, now);
        let peer = |node| (format!("node-{node}").into(), Ipv4Addr::from(node as u32).into());
        let peers = HashMap::from([("all".into(), (0..scenario.nodes).map(peer).collect())]);
        gate.handle_peer_update(PeerUpdate::Listed(peers), now);
        let mut node =
            Self { gate, planner: Planner::new(&Routing::default()), service, slices, sequence: 0 };
        let commit = node.sync();
        node.gate.handle_commit(&commit, now);
        node
    }

    /// The commit in which `pod` is marked terminating.
    pub(crate) fn end_pod(&mut self, pod: usize) -> Commit {
        let slice = &mut self.slices[pod / SLICE_SIZE];
        let mut endpoints = slice.endpoints.clone();
        endpoints[pod % SLICE_SIZE].conditions =
            Conditions { ready: false, serving: true, terminating: true };
        *slice = Arc::new(Slice {
            service: slice.service.clone(),
            family: slice.family,
            ports: slice.ports.clone(),
            endpoints,
            zone_hints: Box::default(),
            local_pods: Box::default(),
        });
        self.sync()
    }

    fn sync(&mut self) -> Commit {
        let snapshot = Snapshot {
            service: Some(self.service.clone()),
            slices: self.slices.iter().cloned().collect(),
        };
        let changed = vec![(self.slices[0].service.clone(), snapshot)];
        let revisions =
            self.planner.update(&Routing::default(), None, &[], changed, &mut Vec::new());
        let changes = Vec::from_iter(revisions.into_iter().map(ServiceChange::from));
        // In the daemon the sync thread selects the endpoints before the gate gets the commit.
        changes.iter().flat_map(|it| &it.new).for_each(|plan| _ = plan.ports(Family::V4));
        self.sequence += 1;
        Commit {
            sequence: self.sequence,
            origin: if self.sequence == 1 { Origin::TookOver } else { Origin::Updated },
            host: self.planner.host().clone(),
            changes,
            refused: BTreeMap::new(),
            versions: SliceVersions { reached: self.sequence, changed: self.sequence },
            all_plans: None,
        }
    }
}
