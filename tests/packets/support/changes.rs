//! Random changes to a few objects, which are made to collide.

use fastrand::Rng;
use serde_json::{Value, json};
use sluice_lab::{
    Endpoint, Family, Node, POD_PORT, Protocol, SERVICE_PORT, Service, Source,
    addresses::{CLIENTS, EXTERNAL, LAN, PODS},
};

use super::service_cidr;

const SERVICES: u16 = 5;
const SLICES: u8 = 8;
const ZONES: [&str; 2] = ["east", "west"];
const NODES: [&str; 2] = ["node-a", "node-b"];

/// An endless sequence that follows from its seed. The objects are for manifests: an API server
/// would refuse some of the edits. Nothing listens at the endpoints.
pub(crate) struct Changes {
    rng: Rng,
    node: Value,
}

impl Changes {
    pub(crate) fn new(seed: u64, node: &Node) -> Self {
        Self { rng: Rng::with_seed(seed), node: node.object() }
    }

    /// Creates, replaces or deletes one object. The Node is never deleted.
    pub(crate) fn make_one(&mut self, source: &impl Source) {
        let (object, may_go) = match self.rng.u8(..20) {
            0 => (self.node(), false),
            1 => (self.service_cidr(), true),
            2..9 => (self.service().object(), true),
            _ => (self.slice(), true),
        };
        if may_go && self.one_in(6) { source.delete(&[object]) } else { source.apply(&[object]) }
    }

    fn one_in(&mut self, chances: u8) -> bool {
        self.rng.u8(..chances) == 0
    }

    fn any<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.rng.usize(..N)]
    }

    /// A Service with some ports, whose names, numbers and protocols vary apart from each other.
    fn ports(&mut self) -> Service {
        let number = self.rng.u16(1..=SERVICES);
        let mut service = Service::new(&format!("random-{number}"), number).protocols(&[]);
        let (shift, target) = (u16::from(self.one_in(4)), POD_PORT + u16::from(self.one_in(4)));
        for (index, protocol) in (0..).zip(Protocol::ALL) {
            let protocol = if self.one_in(8) { self.any(Protocol::ALL) } else { protocol };
            if index == 0 || !self.one_in(4) {
                let port = SERVICE_PORT + index + shift;
                service = service.port(&format!("port-{index}"), protocol, port, target);
            }
        }
        service
    }

    fn service(&mut self) -> Service {
        let mut service = match (self.ports(), self.rng.u8(..3)) {
            (service, 0) => service,
            (service, 1) => service.exposed(),
            (service, _) => service.external_local(),
        };
        if self.one_in(4) {
            service = service.internal_local();
        }
        if self.one_in(3) {
            service = service.affinity(self.any([60, 600]));
        }
        if self.one_in(5) {
            service = service.only(self.any(Family::ALL));
        }
        let ranges = Vec::from_iter((0..self.rng.u8(1..5)).map(|_| self.source_range()));
        let created = format!("2025-01-0{}T00:00:00Z", self.rng.u8(1..4));
        let delegated = json!({"service.kubernetes.io/service-proxy-name": "other"});
        let annotation =
            |key: &str, value: &str| json!({"metadata": {"annotations": {key: value}}});
        for (chances, fields) in [
            (2, json!({"spec": {"loadBalancerSourceRanges": ranges}})),
            (2, json!({"spec": {"externalIPs": EXTERNAL.pair(self.rng.u32(1..3))}})),
            (2, json!({"metadata": {"creationTimestamp": created}})),
            (
                3,
                annotation(
                    "sluice/port-ranges",
                    self.any(["70-80/UDP,81-90", "75-85/UDP", "1-80"]),
                ),
            ),
            (4, annotation("sluice/split", self.any(["pod-101=5", "pod-100=0,pod-102=50"]))),
            (12, annotation("sluice/balance", self.any(["source-hash", "flow-hash"]))),
            (10, json!({"metadata": {"labels": delegated}})),
            (20, json!({"spec": {"clusterIP": "None", "clusterIPs": null}})),
        ] {
            if self.one_in(chances) {
                service = service.with(fields);
            }
        }
        service
    }

    fn source_range(&mut self) -> String {
        let family = self.any(Family::ALL);
        let start = self.any([CLIENTS, CLIENTS, LAN]).nth(family, self.rng.u32(..32));
        let bits = family.pick(32, 128);
        format!("{start}/{}", bits - self.any([0, 1, 3, 4, 8, bits]))
    }

    /// Its name is not tied to a Service, so it also moves from one to another.
    fn slice(&mut self) -> Value {
        let family = self.any(Family::ALL);
        let name = format!("random-{}-{}", self.rng.u8(..SLICES), family.name().to_lowercase());
        let (count, hinted) = (self.any([0, 1, 2, 4, 5, 9, 20]), self.one_in(3));
        let endpoints = Vec::from_iter((0..count).map(|_| self.endpoint(hinted)));
        self.ports().slice(&name, family, &endpoints)
    }

    fn endpoint(&mut self, hinted: bool) -> Endpoint {
        let number = self.rng.u32(1000..1030);
        let endpoint = Endpoint {
            ready: !self.one_in(3),
            serving: !self.one_in(4),
            terminating: self.one_in(3),
            ..Endpoint::new(PODS.pair(number), self.any(NODES)).of_pod(&format!("pod-{number}"))
        };
        let hints = json!({"hints": {"forZones": [{"name": self.any(ZONES)}]}});
        if hinted { endpoint.with(hints) } else { endpoint }
    }

    fn node(&mut self) -> Value {
        let mut node = self.node.clone();
        node["metadata"]["labels"] = json!({"topology.kubernetes.io/zone": self.any(ZONES)});
        if self.rng.bool() {
            let addresses = LAN.pair(100).map(|ip| json!({"type": "InternalIP", "address": ip}));
            node["status"]["addresses"] = json!(addresses);
        }
        if self.rng.bool() {
            node["spec"] = json!({});
        }
        node
    }

    fn service_cidr(&mut self) -> Value {
        let cidrs = self.any(["10.96.0.0/16,fd00:96::/112", "10.96.1.0/24", "fd00:97::/112"]);
        service_cidr(self.any(["first", "second"]), cidrs)
    }
}
