//! The settings and node facts that apply to every Service.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;

use ipnet::IpNet;

use crate::net::merge;
use crate::{Balance, CloudProvider, Family, Node, PerFamily};

/// The settings that decide a packet's way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routing {
    /// How traffic from pods is told apart.
    pub pod_detection: PodDetection,
    /// Where NodePorts are open.
    pub nodeport_addresses: NodePortAddresses,
    /// Stands in for the Node's primary address of the same family.
    pub node_ip: Option<IpAddr>,
    /// Drop traffic to the addresses of the ServiceCIDRs that no Service has.
    pub drops_unallocated: bool,
    /// A kube-proxy that comes back would route with IPVS.
    pub replaces_ipvs: bool,
    /// Masquerade all traffic to ClusterIPs.
    pub masquerade_all: bool,
    /// The bit of the packet mark that asks for masquerade.
    pub masquerade_bit: MarkBit,
    /// The drain gate's port, if the gate is on.
    pub drain_port: Option<NonZeroU16>,
    /// Reset the TCP connections to endpoints that have left the slices.
    pub reset_dead_flows: bool,
    /// Count each frontend's new and rejected connections.
    pub service_metrics: bool,
    /// Retry failed connection attempts on another endpoint, and eject endpoints that fail.
    pub failover: bool,
    /// For the Services without `sluice/balance`.
    pub balance: Balance,
}

impl Default for Routing {
    fn default() -> Self {
        Self {
            pod_detection: PodDetection::ClusterCidr(PerFamily::default()),
            nodeport_addresses: NodePortAddresses { primary: true, ..NodePortAddresses::default() },
            node_ip: None,
            drops_unallocated: true,
            replaces_ipvs: false,
            masquerade_all: false,
            masquerade_bit: MarkBit(14),
            drain_port: None,
            reset_dead_flows: false,
            service_metrics: false,
            failover: true,
            balance: Balance::Random,
        }
    }
}

/// One bit of the 32-bit packet mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkBit(u8);

impl MarkBit {
    /// The bit at `position`, if that is below 32.
    pub fn new(position: u8) -> Option<Self> {
        (position < 32).then_some(Self(position))
    }

    /// Its position.
    pub fn position(self) -> u8 {
        self.0
    }

    /// The mark with only this bit set.
    pub fn mask(self) -> u32 {
        1 << self.0
    }
}

/// An interface's name, or the start of one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct InterfaceName(String);

impl InterfaceName {
    /// `None` unless it is 1 to 15 visible ASCII characters, none of them `"`, `\`, `*` or `/`.
    pub fn new(name: &str) -> Option<Self> {
        let plain = |byte: u8| byte.is_ascii_graphic() && !b"\"\\*/".contains(&byte);
        ((1..16).contains(&name.len()) && name.bytes().all(plain)).then(|| Self(name.to_owned()))
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// kube-proxy's `detectLocalMode`, with its argument.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodDetection {
    /// The source is in the cluster's pod range. Off in a family that has none.
    ClusterCidr(PerFamily<Option<IpNet>>),
    /// The source is in one of this Node's pod ranges.
    NodeCidr,
    /// The packet came in by this interface.
    BridgeInterface(InterfaceName),
    /// The packet came in by an interface whose name starts so.
    InterfaceNamePrefix(InterfaceName),
}

/// kube-proxy's `nodePortAddresses`. The entries add up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodePortAddresses {
    /// The Node's primary address in each family.
    pub primary: bool,
    /// Every address of the node but loopback.
    pub all: bool,
    /// `127.0.0.1` and `::1`.
    pub localhost: bool,
    /// The node's addresses within these ranges.
    pub ranges: Vec<IpNet>,
}

/// What marks a packet as coming from a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PodMatch {
    /// Its source is in one of these ranges. There is at least one.
    Source(Vec<IpNet>),
    /// It came in by this interface.
    Interface(InterfaceName),
    /// It came in by an interface whose name starts so.
    InterfacePrefix(InterfaceName),
}

/// Which of the node's addresses in one family have NodePorts, loopback aside.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NodePortScope {
    /// All of them.
    All,
    /// Those in these ranges.
    Within(Vec<IpNet>),
}

impl NodePortScope {
    /// Whether NodePorts are open on this address of the node.
    pub fn contains(&self, address: IpAddr) -> bool {
        !address.is_loopback()
            && match self {
                Self::All => true,
                Self::Within(ranges) => ranges.iter().any(|range| range.contains(&address)),
            }
    }
}

/// [`Routing`], resolved against the Node and the ServiceCIDRs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Host {
    /// Drop traffic to the addresses of the ServiceCIDRs that no Service has.
    pub drops_unallocated: bool,
    /// A kube-proxy that comes back would route with IPVS.
    pub replaces_ipvs: bool,
    /// The cloud that the node runs in.
    pub provider: Option<CloudProvider>,
    /// The node's zone.
    pub zone: Option<Box<str>>,
    /// Masquerade all traffic to ClusterIPs.
    pub masquerade_all: bool,
    /// The bit of the packet mark that asks for masquerade.
    pub masquerade_bit: MarkBit,
    /// The drain gate's port, if the gate is on.
    pub drain_port: Option<NonZeroU16>,
    /// Reset the TCP connections to endpoints that have left the slices.
    pub reset_dead_flows: bool,
    /// Count each frontend's new and rejected connections.
    pub service_metrics: bool,
    /// Retry failed connection attempts on another endpoint, and eject endpoints that fail.
    pub failover: bool,
    /// For the Services without `sluice/balance`.
    pub balance: Balance,
    /// What differs by family.
    pub stacks: PerFamily<Stack>,
}

/// The part of [`Host`] that belongs to one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    /// The node's primary address.
    pub primary_ip: Option<IpAddr>,
    /// `None` if pods cannot be told from outside clients.
    pub pods: Option<PodMatch>,
    /// The node's pod ranges, if the drain gate is on. Nothing else needs them apart from `pods`.
    pub pod_cidrs: Vec<IpNet>,
    /// Where the kernel translates NodePorts.
    pub nodeports: NodePortScope,
    /// The loopback addresses on which NodePorts are wanted. The kernel cannot translate those.
    pub loopback_nodeports: Vec<IpAddr>,
    /// The ranges from which ClusterIPs are allocated.
    pub service_cidrs: Vec<IpNet>,
}

impl Host {
    /// Resolves `routing`. Without a Node, whatever would come from it is absent.
    pub fn new(routing: &Routing, node: Option<&Node>, service_cidrs: &[IpNet]) -> Self {
        let unknown = Node::default();
        let node = node.unwrap_or(&unknown);
        let gated = routing.drain_port.is_some();
        let stacks = PerFamily::from_fn(|family| {
            let configured_ip = routing.node_ip.filter(|&ip| Family::of(ip) == family);
            let primary_ip = configured_ip.or(node.primary_ips[family]);
            Stack {
                primary_ip,
                pods: routing.pod_detection.resolve(family, node),
                pod_cidrs: merge(family, node.pod_cidrs.iter().copied().filter(|_| gated)),
                nodeports: routing.nodeport_addresses.scope(family, primary_ip),
                loopback_nodeports: routing.nodeport_addresses.loopback(family),
                service_cidrs: merge(family, service_cidrs.iter().copied()),
            }
        });
        Self {
            drops_unallocated: routing.drops_unallocated,
            replaces_ipvs: routing.replaces_ipvs,
            provider: node.provider,
            zone: node.zone.clone(),
            masquerade_all: routing.masquerade_all,
            masquerade_bit: routing.masquerade_bit,
            drain_port: routing.drain_port,
            reset_dead_flows: routing.reset_dead_flows,
            service_metrics: routing.service_metrics,
            failover: routing.failover,
            balance: routing.balance,
            stacks,
        }
    }
}

impl PodDetection {
    fn resolve(&self, family: Family, node: &Node) -> Option<PodMatch> {
        let ranges = match self {
            Self::ClusterCidr(ranges) => merge(family, ranges[family]),
            Self::NodeCidr => merge(family, node.pod_cidrs.iter().copied()),
            Self::BridgeInterface(name) => return Some(PodMatch::Interface(name.clone())),
            Self::InterfaceNamePrefix(name) => {
                return Some(PodMatch::InterfacePrefix(name.clone()));
            }
        };
        (!ranges.is_empty()).then_some(PodMatch::Source(ranges))
    }
}

impl NodePortAddresses {
    fn scope(&self, family: Family, primary_ip: Option<IpAddr>) -> NodePortScope {
        let primary = primary_ip.filter(|_| self.primary).map(IpNet::from);
        let mut ranges = merge(family, self.ranges.iter().copied().chain(primary));
        // As in kube-proxy, a family that the list says nothing about is unrestricted.
        let unmentioned = ranges.is_empty() && (self.primary || !self.localhost);
        if self.all || unmentioned || ranges.iter().any(|range| range.prefix_len() == 0) {
            return NodePortScope::All;
        }
        ranges.retain(|range| !is_loopback(range));
        NodePortScope::Within(ranges)
    }

    fn loopback(&self, family: Family) -> Vec<IpAddr> {
        let localhost: IpAddr = match family {
            Family::V4 => Ipv4Addr::LOCALHOST.into(),
            Family::V6 => Ipv6Addr::LOCALHOST.into(),
        };
        let named = merge(family, self.ranges.iter().copied().filter(is_loopback));
        let mut addresses: Vec<_> = named
            .iter()
            .map(|range| if range.contains(&localhost) { localhost } else { range.addr() })
            .chain(self.localhost.then_some(localhost))
            .collect();
        addresses.sort_unstable();
        addresses.dedup();
        addresses
    }
}

fn is_loopback(range: &IpNet) -> bool {
    range.network().is_loopback() && range.broadcast().is_loopback()
}
