//! The network: a LAN with nodes, a client and a control-plane host, and pods behind the nodes.

use std::{
    io,
    net::IpAddr,
    ops::Deref,
    sync::{
        Once,
        atomic::{AtomicU32, Ordering},
    },
};

use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{
    Backend, DRAIN_PORT, Endpoint, Family, Host, POD_PORT, Response, Service, Source,
    addresses::{BALANCERS, CLIENTS, EXTERNAL, LAN, Range, SERVICES},
    settle::Marker,
};

/// Two nodes, an outside client and a control-plane host on one link.
///
/// The nodes' default route leads to a gateway that forwards nothing, so a packet that no rule
/// translates gets no answer.
#[derive(Debug)]
pub struct Lab {
    /// `node-a` and `node-b`.
    pub nodes: [Node; 2],
    /// A machine outside the cluster. It also owns every address of [`CLIENTS`].
    pub client: Host,
    /// Where a [`ControlPlane`](crate::ControlPlane) runs.
    pub control: Host,
    marker: Marker,
    gateway: Host,
}

impl Lab {
    /// Builds the network. The client reaches Services through the first node.
    pub fn new() -> Self {
        let gateway = Host::new("gateway", LAN.pair(1));
        gateway.links.add_bridge("lan");
        add_lan_addresses(&gateway, "lan");
        for family in Family::ALL {
            gateway.links.discard(everything(family));
        }

        let control = join_lan(&gateway, "control", 2);
        let client = join_lan(&gateway, "client", 3);
        let nodes =
            [("node-a", 1), ("node-b", 2)].map(|(name, number)| Node::new(&gateway, name, number));

        client.netns().sysctl(&[("ipv6/ip_nonlocal_bind", "1")]);
        for family in Family::ALL {
            client.links.own(CLIENTS.net(family));
        }
        for node in &nodes {
            route_via(node, CLIENTS, &client);
            for other in nodes.iter().filter(|other| other.name() != node.name()) {
                route_via(node, other.pods, other);
            }
        }
        for host in [&control, &client, &nodes[0], &nodes[1]] {
            host.wait_until_reaches(LAN.pair(1));
        }

        let marker = Marker::new(&gateway);
        let lab = Self { nodes, client, control, marker, gateway };
        lab.send_outside_traffic_to(&lab.nodes[0]);
        lab
    }

    /// One more node, with a unique `number` from 3 to 89. No other host has a route to its pods.
    pub fn extra_node(&self, number: u8) -> Node {
        assert!((3..90).contains(&number), "the lab has no addresses for node {number}");
        let node = Node::new(&self.gateway, &format!("node-{number}"), number);
        node.wait_until_reaches(LAN.pair(2));
        node
    }

    /// Waits until the proxies on `nodes` have committed every Service and slice written to
    /// `source` so far. After that a test can assert, with no retry that could hide a fault.
    ///
    /// It writes the Service `lab-marker`, and leaves it there.
    #[track_caller]
    pub fn settle<'a>(
        &self,
        source: &(impl Source + ?Sized),
        nodes: impl IntoIterator<Item = &'a Node>,
    ) {
        self.marker.advance(source, nodes.into_iter().map(|node| &node.host));
    }

    /// Makes the client reach the addresses of all Services through `node`.
    pub fn send_outside_traffic_to(&self, node: &Node) {
        for range in [SERVICES, EXTERNAL, BALANCERS] {
            route_via(&self.client, range, node);
        }
    }

    /// Makes the client reach one exposed Service through `node`, whatever holds for the others.
    pub fn send_service_traffic_to(&self, service: &Service, node: &Node) {
        for family in Family::ALL {
            for address in [Service::cluster_ip, Service::external_ip, Service::load_balancer] {
                let ip = address(service, family).ip();
                self.client.links.route(ip.into(), "eth0", Some(node.ip(family)));
            }
        }
    }
}

impl Default for Lab {
    fn default() -> Self {
        Self::new()
    }
}

fn join_lan(gateway: &Host, name: &str, number: u32) -> Host {
    let host = Host::new(name, LAN.pair(number));
    plug_in(&host, gateway, name);
    gateway.links.join_bridge(name, "lan");
    add_lan_addresses(&host, "eth0");
    add_default_routes(&host, LAN.pair(1));
    host
}

/// Joins the `eth0` of `host` to a new interface `link` of `upstream`.
fn plug_in(host: &Host, upstream: &Host, link: &str) {
    upstream.links.add_veth(link, host.netns());
    for (side, link) in [(upstream, link), (host, "eth0")] {
        // A solicitation sent while the link comes up is lost, and the default retry takes 1 s.
        side.netns().sysctl(&[
            (&format!("ipv4/neigh/{link}/retrans_time_ms"), "100"),
            (&format!("ipv6/neigh/{link}/retrans_time_ms"), "100"),
        ]);
        side.links.set_up(link);
    }
}

fn add_lan_addresses(host: &Host, link: &str) {
    for family in Family::ALL {
        let address = IpNet::new_assert(host.ip(family), LAN.net(family).prefix_len());
        host.links.add_address(link, address);
    }
}

fn add_default_routes(host: &Host, gateways: [IpAddr; 2]) {
    for gateway in gateways {
        host.links.route(everything(Family::of(gateway)), "eth0", Some(gateway));
    }
}

fn everything(family: Family) -> IpNet {
    IpNet::new_assert(family.unspecified(), 0)
}

fn route_via(host: &Host, range: Range, gateway: &Host) {
    for family in Family::ALL {
        host.links.route(range.net(family), "eth0", Some(gateway.ip(family)));
    }
}

/// A host that forwards, and routes to each of its pods over a veth named `pod<N>`.
#[derive(Debug)]
pub struct Node {
    host: Host,
    pods: Range,
    next_pod: AtomicU32,
    bridge: Once,
}

impl Node {
    fn new(gateway: &Host, name: &str, number: u8) -> Self {
        let host = join_lan(gateway, name, 10 + u32::from(number));
        host.netns().sysctl(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")]);
        Self {
            host,
            pods: Range::pods_of_node(number),
            next_pod: AtomicU32::new(2),
            bridge: Once::new(),
        }
    }

    /// Starts a pod that answers on [`POD_PORT`].
    pub fn pod(&self, name: &str) -> Pod {
        self.start_pod(name, None)
    }

    /// Starts a pod on the node's bridge, as the CNI plugin `bridge` does in hairpin mode. It
    /// reaches the other pods there directly, and none of the node's routed pods.
    pub fn bridged_pod(&self, name: &str) -> Pod {
        const BRIDGE: &str = "cni0";
        self.bridge.call_once(|| self.links.add_bridge(BRIDGE));
        self.start_pod(name, Some(BRIDGE))
    }

    fn start_pod(&self, name: &str, bridge: Option<&str>) -> Pod {
        let number = self.next_pod.fetch_add(1, Ordering::Relaxed);
        let link = format!("pod{number}");
        let host = Host::new(name, self.pods.pair(number));
        plug_in(&host, self, &link);
        if let Some(bridge) = bridge {
            self.links.join_bridge(&link, bridge);
            self.iproute(&format!("link set {link} type bridge_slave hairpin on"));
        }
        for family in Family::ALL {
            host.add_address(host.ip(family));
            let towards_pod = bridge.unwrap_or(&link);
            self.links.add_address(towards_pod, self.pod_gateway(family).into());
            self.links.route(host.ip(family).into(), towards_pod, None);
            if bridge.is_some() {
                host.links.route(self.pods.net(family), "eth0", None);
            }
        }
        add_default_routes(&host, self.pods.pair(1));
        host.wait_until_reaches(self.pods.pair(1));
        Pod { backend: host.serve(POD_PORT), host, node: self.host.clone(), link }
    }

    /// Its pod CIDRs.
    pub fn pod_cidrs(&self) -> Range {
        self.pods
    }

    /// Its address towards its pods: the source that they see after a masquerade. Pods of other
    /// nodes see [`ip`](Host::ip).
    pub fn pod_gateway(&self, family: Family) -> IpAddr {
        self.pods.nth(family, 1)
    }

    /// Its Node object.
    pub fn object(&self) -> Value {
        let cidrs = Family::ALL.map(|family| self.pods.net(family).to_string());
        let addresses =
            Family::ALL.map(|family| json!({"type": "InternalIP", "address": self.ip(family)}));
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self.name()},
            "spec": {"podCIDR": cidrs[0], "podCIDRs": cidrs},
            "status": {"addresses": addresses},
        })
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// A host behind a node, with a backend.
#[derive(Debug)]
pub struct Pod {
    host: Host,
    node: Host,
    link: String,
    backend: Backend,
}

impl Pod {
    /// The node that it runs on.
    pub fn node(&self) -> &Host {
        &self.node
    }

    /// Sends its preStop hook to the drain gate's default port, as the kubelet does.
    pub fn pre_stop(&self, path: &str) -> io::Result<Response> {
        self.node.get(self.at(Family::V4, DRAIN_PORT), path)
    }

    /// Closes its listeners, as a server does on SIGTERM. Open TCP connections go on.
    pub fn stop(&self) {
        self.backend.stop();
    }

    /// Removes its link, so that it disappears without closing its connections.
    pub fn unplug(&self) {
        self.node.links.delete(&self.link);
    }

    /// This pod as a ready endpoint.
    pub fn ready(&self) -> Endpoint {
        Endpoint::new(self.ips(), self.node.name())
    }

    /// This pod as an endpoint that is terminating and still serves.
    pub fn terminating(&self) -> Endpoint {
        self.ready().terminating()
    }

    /// This pod as an endpoint that is terminating and serves no more.
    pub fn not_serving(&self) -> Endpoint {
        Endpoint { serving: false, ..self.terminating() }
    }

    /// This pod as an endpoint that fails its readiness probe.
    pub fn unready(&self) -> Endpoint {
        Endpoint { ready: false, serving: false, ..self.ready() }
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
