//! Services and EndpointSlices as JSON, complete enough for both the API and manifests.

use std::{
    net::{IpAddr, SocketAddr},
    ops::Deref,
};

use serde_json::{Value, json};

use crate::{
    Family, Host, Protocol,
    addresses::{BALANCERS, EXTERNAL, SERVICES},
};

/// The port of a [`Service`], unless it is given others.
pub const SERVICE_PORT: u16 = 80;
/// The port on which every pod answers.
pub const POD_PORT: u16 = 8080;

/// A way to reach a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Frontend {
    /// Its ClusterIP.
    ClusterIp,
    /// Its port on a node.
    NodePort,
    /// Its external IP.
    ExternalIp,
    /// Its load balancer's address.
    LoadBalancer,
}

impl Frontend {
    /// All four.
    pub const ALL: [Self; 4] =
        [Self::ClusterIp, Self::NodePort, Self::ExternalIp, Self::LoadBalancer];
    /// Those that the external traffic policy governs.
    pub const EXTERNAL: [Self; 3] = [Self::NodePort, Self::ExternalIp, Self::LoadBalancer];
}

/// An entry of an EndpointSlice, for both families.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// Its IPv4 and IPv6 addresses.
    pub ips: [IpAddr; 2],
    /// The name of its node.
    pub node: String,
    /// The `ready` condition.
    pub ready: bool,
    /// The `serving` condition.
    pub serving: bool,
    /// The `terminating` condition.
    pub terminating: bool,
    /// Further fields, such as `hints`; a null removes one.
    pub extra: Value,
}

impl Endpoint {
    /// A ready endpoint. Nothing need be listening there.
    pub fn new(ips: [IpAddr; 2], node: &str) -> Self {
        let extra = json!({});
        Self { ips, node: node.into(), ready: true, serving: true, terminating: false, extra }
    }

    /// The same, but terminating and still serving.
    pub fn terminating(&self) -> Self {
        Self { ready: false, terminating: true, ..self.clone() }
    }

    /// Merges `fields` into its JSON.
    pub fn with(mut self, fields: Value) -> Self {
        overlay(&mut self.extra, &fields, Nulls::Keep);
        self
    }

    /// With a `targetRef` to the pod of this name.
    pub fn of_pod(self, name: &str) -> Self {
        let target = json!({"kind": "Pod", "namespace": "default", "name": name, "uid": name});
        self.with(json!({"targetRef": target}))
    }

    fn object(&self, family: Family) -> Value {
        let Self { ready, serving, terminating, .. } = self;
        let mut object = json!({
            "addresses": [family.pick(self.ips[0], self.ips[1])],
            "nodeName": self.node,
            "conditions": {"ready": ready, "serving": serving, "terminating": terminating},
        });
        overlay(&mut object, &self.extra, Nulls::Remove);
        object
    }
}

#[derive(Clone, Debug)]
struct Port {
    name: String,
    protocol: Protocol,
    port: u16,
    target: u16,
}

/// A Service in the namespace `default`.
///
/// It starts as a dual-stack ClusterIP Service that maps [`SERVICE_PORT`] to [`POD_PORT`] in all
/// three protocols.
#[derive(Clone, Debug)]
#[must_use]
pub struct Service {
    name: String,
    number: u16,
    families: Vec<Family>,
    ports: Vec<Port>,
    exposed: bool,
    external_local: bool,
    extra: Value,
}

impl Service {
    /// Its addresses and node ports follow from `number`, which must be unique in the lab, and
    /// from 1 to 199 if the Service is [`exposed`](Self::exposed).
    pub fn new(name: &str, number: u16) -> Self {
        let service = Self {
            name: name.into(),
            number,
            families: Family::ALL.into(),
            ports: Vec::new(),
            exposed: false,
            external_local: false,
            extra: json!({}),
        };
        service.protocols(&Protocol::ALL)
    }

    /// Gives it every kind of [`Frontend`].
    pub fn exposed(self) -> Self {
        assert!((1..200).contains(&self.number), "no node ports for Service {}", self.number);
        Self { exposed: true, ..self }
    }

    /// Exposes it with the external traffic policy Local, and so with a health port.
    pub fn external_local(self) -> Self {
        Self { external_local: true, ..self.exposed() }
    }

    /// Sets the internal traffic policy to Local.
    pub fn internal_local(self) -> Self {
        self.with(json!({"spec": {"internalTrafficPolicy": "Local"}}))
    }

    /// Turns on ClientIP affinity.
    pub fn affinity(self, timeout_seconds: u32) -> Self {
        self.with(json!({"spec": {
            "sessionAffinity": "ClientIP",
            "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": timeout_seconds}},
        }}))
    }

    /// With one more annotation.
    pub fn annotated(self, key: &str, value: &str) -> Self {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    /// Makes it single-stack.
    pub fn only(self, family: Family) -> Self {
        Self { families: vec![family], ..self }
    }

    /// Replaces its ports by one for each of `protocols`, named `tcp`, `udp` or `sctp`.
    pub fn protocols(self, protocols: &[Protocol]) -> Self {
        protocols.iter().fold(Self { ports: Vec::new(), ..self }, |service, &protocol| {
            service.port(&protocol.name().to_lowercase(), protocol, SERVICE_PORT, POD_PORT)
        })
    }

    /// Adds a port, from [`SERVICE_PORT`] to 9 above it if the Service is exposed.
    pub fn port(mut self, name: &str, protocol: Protocol, port: u16, target: u16) -> Self {
        self.ports.push(Port { name: name.into(), protocol, port, target });
        self
    }

    /// Merges `fields` into its JSON; a null removes a field.
    pub fn with(mut self, fields: Value) -> Self {
        overlay(&mut self.extra, &fields, Nulls::Keep);
        self
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its ClusterIP, with [`SERVICE_PORT`].
    pub fn cluster_ip(&self, family: Family) -> SocketAddr {
        // The API server keeps the first address for itself.
        SocketAddr::new(SERVICES.nth(family, 256 + u32::from(self.number)), SERVICE_PORT)
    }

    /// Its external IP, with [`SERVICE_PORT`].
    pub fn external_ip(&self, family: Family) -> SocketAddr {
        SocketAddr::new(EXTERNAL.nth(family, self.number.into()), SERVICE_PORT)
    }

    /// Its load balancer's address, with [`SERVICE_PORT`].
    pub fn load_balancer(&self, family: Family) -> SocketAddr {
        SocketAddr::new(BALANCERS.nth(family, self.number.into()), SERVICE_PORT)
    }

    /// The node port of [`SERVICE_PORT`]. Those of higher ports follow it.
    pub fn node_port(&self) -> u16 {
        30_000 + 10 * self.number
    }

    /// Its `healthCheckNodePort`.
    pub fn health_port(&self) -> u16 {
        32_000 + self.number
    }

    /// The address of one frontend; for a NodePort, on `node`.
    pub fn address(&self, frontend: Frontend, family: Family, node: &Host) -> SocketAddr {
        match frontend {
            Frontend::ClusterIp => self.cluster_ip(family),
            Frontend::NodePort => node.at(family, self.node_port()),
            Frontend::ExternalIp => self.external_ip(family),
            Frontend::LoadBalancer => self.load_balancer(family),
        }
    }

    /// The Service object.
    pub fn object(&self) -> Value {
        let ips = |address: fn(&Self, Family) -> SocketAddr| {
            Vec::from_iter(self.families.iter().map(|&family| address(self, family).ip()))
        };
        let ports = self.ports.iter().map(|Port { name, protocol, port, target }| {
            let mut object = json!({
                "name": name, "protocol": protocol.name(), "port": port, "targetPort": target,
            });
            if self.exposed {
                object["nodePort"] = (self.node_port() + port - SERVICE_PORT).into();
            }
            object
        });
        let mut object = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"namespace": "default", "name": self.name},
            "spec": {
                "type": if self.exposed { "LoadBalancer" } else { "ClusterIP" },
                "ipFamilyPolicy":
                    if self.families.len() == 1 { "SingleStack" } else { "RequireDualStack" },
                "ipFamilies": Vec::from_iter(self.families.iter().map(|family| family.name())),
                "clusterIP": ips(Self::cluster_ip)[0],
                "clusterIPs": ips(Self::cluster_ip),
                "ports": Vec::from_iter(ports),
            },
        });
        if self.exposed {
            let ingress = ips(Self::load_balancer).into_iter().map(|ip| json!({"ip": ip}));
            object["spec"]["externalIPs"] = json!(ips(Self::external_ip));
            object["status"] = json!({"loadBalancer": {"ingress": Vec::from_iter(ingress)}});
        }
        if self.external_local {
            object["spec"]["externalTrafficPolicy"] = "Local".into();
            object["spec"]["healthCheckNodePort"] = self.health_port().into();
        }
        overlay(&mut object, &self.extra, Nulls::Remove);
        object
    }

    /// One EndpointSlice for each of its families, named `NAME-ipv4` and `NAME-ipv6`.
    pub fn slices(&self, endpoints: &[Endpoint]) -> Vec<Value> {
        let slice = |&family: &Family| {
            self.slice(
                &format!("{}-{}", self.name, family.name().to_lowercase()),
                family,
                endpoints,
            )
        };
        self.families.iter().map(slice).collect()
    }

    /// Its slices if it were the headless Service of sluice's pods on `nodes`.
    pub fn peer_slices<'a, N>(&self, nodes: impl IntoIterator<Item = &'a N>) -> Vec<Value>
    where
        N: Deref<Target = Host> + 'a,
    {
        let peers = Vec::from_iter(nodes.into_iter().map(|it| Endpoint::new(it.ips(), it.name())));
        let mut slices = self.slices(&peers);
        for slice in &mut slices {
            slice["metadata"]["labels"]["service.kubernetes.io/headless"] = "".into();
        }
        slices
    }

    /// An EndpointSlice with a name of its own.
    pub fn slice(&self, name: &str, family: Family, endpoints: &[Endpoint]) -> Value {
        let ports = self.ports.iter().map(|Port { name, protocol, target, .. }| {
            json!({"name": name, "protocol": protocol.name(), "port": target})
        });
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "namespace": self.extra["metadata"]["namespace"].as_str().unwrap_or("default"),
                "name": name,
                "labels": {"kubernetes.io/service-name": self.name},
            },
            "addressType": family.name(),
            "ports": Vec::from_iter(ports),
            "endpoints": Vec::from_iter(endpoints.iter().map(|endpoint| endpoint.object(family))),
        })
    }

    /// Its slices, then the Service: in this order a proxy never sees it without endpoints.
    pub fn objects(&self, endpoints: &[Endpoint]) -> Vec<Value> {
        self.slices(endpoints).into_iter().chain([self.object()]).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Nulls {
    Keep,
    Remove,
}

/// Merges the fields of `patch` into `target`; a null removes a field.
pub fn merge(target: &mut Value, patch: &Value) {
    overlay(target, patch, Nulls::Remove);
}

/// A JSON merge patch. Nulls are kept where the target is itself a patch.
fn overlay(target: &mut Value, patch: &Value, nulls: Nulls) {
    let (Some(fields), Some(changes)) = (target.as_object_mut(), patch.as_object()) else {
        *target = patch.clone();
        return;
    };
    for (name, change) in changes {
        if change.is_null() && nulls == Nulls::Remove {
            fields.remove(name);
        } else {
            overlay(fields.entry(name).or_insert(Value::Null), change, nulls);
        }
    }
}
