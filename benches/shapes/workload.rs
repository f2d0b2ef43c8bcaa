//! The objects of one Service.
//!
//! Nearly all endpoints are addresses where nothing answers. So that one connection can show a
//! change, a *probed* Service has one more port, which only the slice of its real pod lists. That pod
//! serves the other ports too, in place of their first endpoint.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde_json::{Value, json};
use sluice_lab::{
    Family::{self, V4},
    Frontend, Node, POD_PORT, Population, Protocol, SERVICE_PORT,
    addresses::{LAN, SERVICES},
    merge,
};

/// Holds the addresses of load balancers, and the external IPs.
pub(crate) const OUTSIDE: &str = "172.16.0.0/12";
const FIRST_BALANCER: Ipv4Addr = Ipv4Addr::new(172, 16, 0, 1);
const FIRST_EXTERNAL_IP: Ipv4Addr = Ipv4Addr::new(172, 20, 0, 1);
const FIRST_SOURCE_RANGE: Ipv4Addr = Ipv4Addr::new(240, 0, 0, 0);
/// The server pods each answer for a /16 that starts here.
pub(crate) const ALIASES: [Ipv4Addr; 3] =
    [Ipv4Addr::new(100, 125, 0, 0), Ipv4Addr::new(100, 126, 0, 0), Ipv4Addr::new(100, 127, 0, 0)];
/// Last by name and by number, so that a proxy is unlikely to write it before the other ports.
const PROBED_PORT: (&str, u16) = ("zz-probed", 65_000);
/// As the EndpointSlice controller fills them.
const ENDPOINTS_PER_SLICE: usize = 100;

/// The starts of ranges with one port for each Service. The usual range of node ports is too small.
const HEALTH_PORTS: u16 = 11_000;
const NODE_PORTS: u16 = 22_000;
const PROBED_NODE_PORTS: u16 = 33_000;
const PORTS_IN_RANGE: u32 = 11_000;

/// A Service and its slices. It starts as an IPv4 ClusterIP with one TCP port and ten endpoints.
#[derive(Clone)]
pub(crate) struct Workload {
    pub(crate) index: u32,
    pub(crate) protocol: Protocol,
    /// The frontend through which it is probed.
    pub(crate) frontend: Frontend,
    endpoints: u32,
    ports: u32,
    families: &'static [Family],
    external_ips: u32,
    is_external_local: bool,
    has_failing_endpoint: bool,
    is_probed: bool,
    /// That of a second slice, which has half of the endpoints.
    second_weight: Option<u16>,
    service_patches: Vec<Value>,
    slice_patches: Vec<Value>,
    endpoint_patches: Vec<fn(u32) -> Value>,
}

impl Workload {
    pub(crate) fn new(index: u32) -> Self {
        Self {
            index,
            protocol: Protocol::Tcp,
            frontend: Frontend::ClusterIp,
            endpoints: 10,
            ports: 1,
            families: &[V4],
            external_ips: 0,
            is_external_local: false,
            has_failing_endpoint: false,
            is_probed: false,
            second_weight: None,
            service_patches: Vec::new(),
            slice_patches: Vec::new(),
            endpoint_patches: Vec::new(),
        }
    }

    pub(crate) fn endpoints(self, endpoints: u32) -> Self {
        Self { endpoints, ..self }
    }

    /// Only the first of them can have a node port.
    pub(crate) fn ports(self, ports: u32) -> Self {
        Self { ports, ..self }
    }

    pub(crate) fn protocol(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    /// Only its ClusterIP is in both families.
    pub(crate) fn dual_stack(self) -> Self {
        Self { families: &Family::ALL, ..self }
    }

    pub(crate) fn node_port(self) -> Self {
        Self { frontend: Frontend::NodePort, ..self }
    }

    pub(crate) fn external_ips(self, external_ips: u32) -> Self {
        Self { frontend: Frontend::ExternalIp, external_ips, ..self }
    }

    /// A load balancer with a health check port. One in ten has an endpoint on the node.
    pub(crate) fn external_local(self) -> Self {
        Self { frontend: Frontend::LoadBalancer, is_external_local: true, ..self }
    }

    /// A load balancer. One range admits the client, and the others are the Service's own.
    pub(crate) fn source_ranges(self, count: u32) -> Self {
        let range = |number: u32| {
            let start = offset(FIRST_SOURCE_RANGE, (self.index * count + number) << 8);
            format!("{start}/{}", [24, 28, 32][number as usize % 3])
        };
        let ranges = Vec::from_iter((1..count).map(range).chain([LAN.net(V4).to_string()]));
        Self { frontend: Frontend::LoadBalancer, ..self }
            .patch_service(json!({"spec": {"loadBalancerSourceRanges": ranges}}))
    }

    /// Three endpoints that answer, of which the last is an alias of the failing pod.
    pub(crate) fn with_failing_endpoint(self) -> Self {
        Self { endpoints: 3, has_failing_endpoint: true, ..self }
    }

    pub(crate) fn second_slice_of_weight(self, weight: u16) -> Self {
        Self { second_weight: Some(weight), ..self }
    }

    /// Merges fields, such as annotations, into the Service.
    pub(crate) fn patch_service(mut self, patch: Value) -> Self {
        self.service_patches.push(patch);
        self
    }

    /// Merges fields into each slice.
    pub(crate) fn patch_slices(mut self, patch: Value) -> Self {
        self.slice_patches.push(patch);
        self
    }

    /// Merges fields, such as `targetRef.name`, into the endpoint at each position. The real pod is
    /// at position 0.
    pub(crate) fn patch_endpoints(mut self, patch: fn(u32) -> Value) -> Self {
        self.endpoint_patches.push(patch);
        self
    }

    pub(crate) fn probed(self) -> Self {
        Self { is_probed: true, ..self }
    }

    /// Its first port, at its IPv4 ClusterIP.
    pub(crate) fn first_address(&self) -> SocketAddr {
        SocketAddr::new(self.cluster_ip(V4), SERVICE_PORT)
    }

    /// The probed port, at its frontend in each family.
    pub(crate) fn probed_addresses(&self, node: &Node) -> Vec<SocketAddr> {
        let at = |ip: IpAddr| SocketAddr::new(ip, PROBED_PORT.1);
        match self.frontend {
            Frontend::ClusterIp => {
                self.families.iter().map(|&it| at(self.cluster_ip(it))).collect()
            }
            Frontend::NodePort => vec![node.at(V4, self.port_in(PROBED_NODE_PORTS))],
            Frontend::ExternalIp => vec![at(self.external_ip(self.external_ips - 1))],
            Frontend::LoadBalancer => vec![at(offset(FIRST_BALANCER, self.index))],
        }
    }

    pub(crate) fn health_port(&self) -> Option<u16> {
        self.is_external_local.then(|| self.port_in(HEALTH_PORTS))
    }

    pub(crate) fn service(&self) -> Value {
        let mut service = Population::new(0, 0).service(self.index);
        let has_node_ports = matches!(self.frontend, Frontend::NodePort | Frontend::LoadBalancer);
        let ports = self.port_list(self.is_probed).map(|(name, port, target)| {
            let protocol = self.protocol.name();
            let mut object =
                json!({"name": name, "protocol": protocol, "port": port, "targetPort": target});
            if has_node_ports && port == SERVICE_PORT {
                object["nodePort"] = self.port_in(NODE_PORTS).into();
            } else if has_node_ports && port == PROBED_PORT.1 {
                object["nodePort"] = self.port_in(PROBED_NODE_PORTS).into();
            }
            object
        });
        let spec = &mut service["spec"];
        spec["ports"] = ports.collect();
        if self.families.len() > 1 {
            spec["ipFamilyPolicy"] = "RequireDualStack".into();
            spec["ipFamilies"] = json!(Family::ALL.map(Family::name));
            spec["clusterIPs"] = json!(Family::ALL.map(|it| self.cluster_ip(it)));
        }
        if self.frontend != Frontend::ClusterIp {
            spec["externalTrafficPolicy"] = "Cluster".into();
        }
        if let Some(port) = self.health_port() {
            spec["externalTrafficPolicy"] = "Local".into();
            spec["healthCheckNodePort"] = port.into();
        }
        match self.frontend {
            Frontend::ClusterIp => {}
            Frontend::NodePort => spec["type"] = "NodePort".into(),
            Frontend::ExternalIp => {
                let ips = (0..self.external_ips).map(|it| self.external_ip(it).to_string());
                spec["externalIPs"] = ips.collect();
            }
            Frontend::LoadBalancer => {
                spec["type"] = "LoadBalancer".into();
                let ingress = json!({"ip": offset(FIRST_BALANCER, self.index), "ipMode": "VIP"});
                service["status"] = json!({"loadBalancer": {"ingress": [ingress]}});
            }
        }
        self.service_patches.iter().for_each(|patch| merge(&mut service, patch));
        service
    }

    /// Its slices, but for those of the real pod.
    pub(crate) fn slices(&self, node: &Node) -> Vec<Value> {
        let (template, mut endpoints) = self.template(self.endpoints);
        if self.is_external_local && self.index.is_multiple_of(10) {
            endpoints[0]["nodeName"] = node.name().into();
        }
        if self.has_failing_endpoint {
            for (endpoint, aliases) in endpoints.iter_mut().zip(ALIASES) {
                endpoint["addresses"][0] = json!(offset(aliases, 1 + self.index));
            }
            endpoints[2]["nodeName"] = "failing".into();
        }
        let mut slices = Vec::new();
        for &family in self.families {
            let length = self.second_weight.map_or(ENDPOINTS_PER_SLICE, |_| endpoints.len() / 2);
            let chunks = endpoints[usize::from(self.is_probed)..].chunks(length);
            for (number, chunk) in chunks.enumerate() {
                let mut chunk = chunk.to_vec();
                if family != V4 {
                    chunk.iter_mut().for_each(move_to_ipv6);
                }
                slices.push(self.slice(&template, Some(number), family, chunk));
            }
        }
        slices
    }

    /// The slices of a probed Service's real pod, with an endpoint for each pair of `addresses`.
    pub(crate) fn pod_slices(&self, node: &Node, addresses: &[[IpAddr; 2]]) -> Vec<Value> {
        let slice = |&family: &Family| {
            let (template, mut endpoints) = self.template(addresses.len() as u32);
            for (endpoint, &[v4, v6]) in endpoints.iter_mut().zip(addresses) {
                let ip = family.pick(v4, v6);
                merge(endpoint, &json!({"addresses": [ip], "nodeName": node.name()}));
            }
            self.slice(&template, None, family, endpoints)
        };
        self.families.iter().map(slice).collect()
    }

    /// A slice, and apart from it so many IPv4 endpoints.
    fn template(&self, endpoints: u32) -> (Value, Vec<Value>) {
        let mut slice = Population::new(0, endpoints).slice(self.index, 0);
        let Value::Array(mut endpoints) = slice["endpoints"].take() else { panic!("no endpoints") };
        for (position, endpoint) in (0..).zip(&mut endpoints) {
            self.endpoint_patches.iter().for_each(|patch| merge(endpoint, &patch(position)));
        }
        (slice, endpoints)
    }

    /// The slice of the real pod has no `number`.
    fn slice(
        &self,
        template: &Value,
        number: Option<usize>,
        family: Family,
        endpoints: Vec<Value>,
    ) -> Value {
        let mut slice = template.clone();
        let prefix = template["metadata"]["generateName"].as_str().expect("a prefix for names");
        let suffix = number.map_or("pod".into(), |it| it.to_string());
        let port = |(name, _, target)| json!({"name": name, "protocol": self.protocol.name(), "port": target});
        slice["metadata"]["name"] = format!("{prefix}{}-{suffix}", family.pick("v4", "v6")).into();
        slice["addressType"] = family.name().into();
        slice["ports"] = self.port_list(number.is_none()).map(port).collect();
        slice["endpoints"] = endpoints.into();
        if let (Some(1), Some(weight)) = (number, self.second_weight) {
            slice["metadata"]["annotations"]["sluice/weight"] = weight.to_string().into();
        }
        self.slice_patches.iter().for_each(|patch| merge(&mut slice, patch));
        slice
    }

    /// The name, number and target of each port.
    fn port_list(&self, with_probed: bool) -> impl Iterator<Item = (String, u16, u16)> {
        let ports = 0..u16::try_from(self.ports).expect("too many ports");
        (ports.map(|it| (format!("port-{it}"), SERVICE_PORT + it, POD_PORT + it)))
            .chain(with_probed.then(|| (PROBED_PORT.0.into(), PROBED_PORT.1, POD_PORT)))
    }

    fn cluster_ip(&self, family: Family) -> IpAddr {
        SERVICES.nth(family, Population::FIRST_CLUSTER_IP + self.index)
    }

    fn external_ip(&self, number: u32) -> IpAddr {
        offset(FIRST_EXTERNAL_IP, self.index * self.external_ips + number)
    }

    fn port_in(&self, range: u16) -> u16 {
        assert!(self.index < PORTS_IN_RANGE, "only {PORTS_IN_RANGE} Services can have node ports");
        range + self.index as u16
    }
}

pub(crate) fn offset(start: Ipv4Addr, by: u32) -> IpAddr {
    Ipv4Addr::from_bits(start.to_bits() + by).into()
}

fn move_to_ipv6(endpoint: &mut Value) {
    const NETWORK: Ipv6Addr = Ipv6Addr::new(0xfd00, 0x64, 0, 0, 0, 0, 0, 0);
    let address = &mut endpoint["addresses"][0];
    let v4: Ipv4Addr = address.as_str().and_then(|it| it.parse().ok()).expect("an IPv4 address");
    *address = json!(Ipv6Addr::from_bits(NETWORK.to_bits() + u128::from(v4.to_bits())));
}
