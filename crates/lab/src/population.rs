//! Many Services, as the controllers of a real cluster write them.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use crate::{Family, addresses::SERVICES, measure::figures::thousands};

/// Endpoints are in 100.64.0.0/10, where nothing answers.
const FIRST_ENDPOINT: u32 = Ipv4Addr::new(100, 64, 0, 1).to_bits();
const NODES: u32 = 500;

/// IPv4 ClusterIP Services of one size, each with one TCP port and one slice.
#[derive(Clone, Copy, Debug)]
pub struct Population {
    /// How many Services.
    pub services: u32,
    /// How many endpoints each has.
    pub endpoints: u32,
}

impl Population {
    /// Leaves the numbers up to 1,700 to [`Service::new`](crate::Service::new).
    pub const FIRST_CLUSTER_IP: u32 = 2048;

    /// At most 62,000 Services, and a million endpoints in all.
    pub fn new(services: u32, endpoints: u32) -> Self {
        Self { services, endpoints }
    }

    /// The Service with this index.
    pub fn service(&self, index: u32) -> Value {
        let (name, ip) = (name(index), SERVICES.nth(Family::V4, Self::FIRST_CLUSTER_IP + index));
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"namespace": "default", "name": name, "labels": labels(&name)},
            "spec": {
                "type": "ClusterIP",
                "clusterIP": ip,
                "clusterIPs": [ip],
                "ipFamilies": ["IPv4"],
                "ipFamilyPolicy": "SingleStack",
                "internalTrafficPolicy": "Cluster",
                "sessionAffinity": "None",
                "selector": {"app.kubernetes.io/name": name},
                "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": 8080}],
            },
        })
    }

    /// Its slice. Each generation has one pod replaced, in turn.
    pub fn slice(&self, index: u32, generation: u32) -> Value {
        let name = name(index);
        let endpoint = |position: u32| {
            let replaced = (generation + self.endpoints - 1 - position) / self.endpoints;
            let pod = (index * self.endpoints + position) * 4 + replaced % 4;
            let node = pod / 4 % NODES;
            json!({
                "addresses": [Ipv4Addr::from_bits(FIRST_ENDPOINT + pod)],
                "conditions": {"ready": true, "serving": true, "terminating": false},
                "nodeName": format!("ip-10-0-{}-{}.region-1.compute.internal", node / 250, node % 250),
                "zone": format!("region-1{}", ["a", "b", "c"][node as usize % 3]),
                "targetRef": {
                    "kind": "Pod",
                    "namespace": "default",
                    "name": format!("{name}-7d4b9c6f58-{pod:05x}"),
                    "uid": uid(pod),
                },
            })
        };
        let mut labels = labels(&name);
        labels["kubernetes.io/service-name"] = json!(name);
        labels["endpointslice.kubernetes.io/managed-by"] = json!("endpointslice-controller.k8s.io");
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": "default",
                "name": format!("{name}-x7k2p"),
                "generateName": format!("{name}-"),
                "labels": labels,
                "annotations": {
                    "endpoints.kubernetes.io/last-change-trigger-time": "2025-01-01T00:00:00Z",
                },
                "ownerReferences": [{
                    "apiVersion": "v1", "kind": "Service", "name": name, "uid": uid(!index),
                    "controller": true, "blockOwnerDeletion": true,
                }],
            },
            "addressType": "IPv4",
            "ports": [{"name": "http", "protocol": "TCP", "port": 8080}],
            "endpoints": Vec::from_iter((0..self.endpoints).map(endpoint)),
        })
    }
}

/// As `5,000 x 10`.
impl std::fmt::Display for Population {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} x {}", thousands(self.services), self.endpoints)
    }
}

fn name(index: u32) -> String {
    format!("workload-{index:05}")
}

fn labels(name: &str) -> Value {
    json!({"app.kubernetes.io/name": name, "app.kubernetes.io/managed-by": "Helm"})
}

fn uid(number: u32) -> String {
    let hex = format!(
        "{:032x}",
        u128::from(number).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835)
    );
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
