//! The objects, cut down to what decides a packet's way.
//!
//! They are validated and canonical, so two that compare equal give the same rules, and an edit to
//! a field that is not here causes no sync.

use std::hash::Hasher;
use std::net::IpAddr;
use std::num::{NonZeroU16, NonZeroU32};
use std::ops::Deref;
use std::sync::Arc;

use fnv::FnvHasher;
use ipnet::IpNet;
use jiff::Timestamp;

use crate::{
    Balancing, CloudProvider, Destination, Family, HealthCheckAnnotations, Name, PerFamily,
    PodNames, Protocol,
};

/// Any object that sluice uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Object {
    /// A Service with a ClusterIP.
    Service(Service),
    /// Endpoints of one Service.
    Slice(Slice),
    /// The node that sluice runs on.
    Node(Node),
    /// The ranges of a ServiceCIDR.
    ServiceCidr(Vec<IpNet>),
}

/// Which endpoints may take a Service's traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Policy {
    /// Those on any node.
    #[default]
    Cluster,
    /// Those on this node.
    Local,
}

/// A Service that has a ClusterIP.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Service {
    /// `metadata.uid`, which an Event needs in order to show beside the Service.
    pub uid: Option<Box<str>>,
    /// `metadata.creationTimestamp`. Of two Services that claim an address, the older has it.
    pub created: Option<Timestamp>,
    /// The Service exists only in the families that have one.
    pub cluster_ips: PerFamily<Option<IpAddr>>,
    /// Labelled for another proxy: its ClusterIPs are left for that proxy to translate.
    pub delegated: bool,
    /// The declared ports, of which no two have the same name, and then the port ranges.
    pub ports: Box<[ServicePort]>,
    /// `spec.externalIPs`.
    pub external_ips: Box<[IpAddr]>,
    /// The load balancer's addresses, without those whose `ipMode` is `Proxy`.
    pub load_balancer_ips: Box<[IpAddr]>,
    /// Who may reach `load_balancer_ips`: everyone if `None`, and nobody if ranges were listed
    /// but none could be read.
    pub source_ranges: Option<Box<[IpNet]>>,
    /// For the ClusterIP.
    pub internal_policy: Policy,
    /// For every other frontend.
    pub external_policy: Policy,
    /// The timeout of ClientIP affinity, in seconds.
    pub affinity: Option<NonZeroU32>,
    /// Set only for a LoadBalancer whose external policy is Local.
    pub health_check_port: Option<NonZeroU16>,
    /// Annotated with `sluice/failover: "false"`.
    pub declines_failover: bool,
    /// Annotated with `sluice/local-overflow: "true"`.
    pub local_overflow: bool,
    /// What its annotations say of its load balancer's health check, if it has a health port.
    pub health_check: Option<Box<HealthCheckAnnotations>>,
    /// `None` if it has none of these annotations.
    pub balancing: Option<Arc<Balancing>>,
}

/// One of a Service's ports, or one of its `sluice/port-ranges`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    /// Joins it, with the protocol, to the slices' ports. May be empty.
    pub name: Box<str>,
    /// Its protocol.
    pub protocol: Protocol,
    /// The port on the ClusterIP, external IPs and load balancer IPs.
    pub port: NonZeroU16,
    /// Set for a range, which begins at `port`.
    pub last_port: Option<NonZeroU16>,
    /// The port on the node's addresses.
    pub node_port: Option<NonZeroU16>,
}

impl ServicePort {
    /// A single port without a NodePort.
    pub fn new(name: &str, protocol: Protocol, port: NonZeroU16) -> Self {
        Self { name: name.into(), protocol, port, last_port: None, node_port: None }
    }

    /// This port or range at `address`.
    pub(crate) fn at(&self, address: IpAddr) -> Destination {
        let &Self { protocol, port, last_port, .. } = self;
        Destination { address, protocol, last_port, port: port.get() }
    }
}

/// An EndpointSlice of IP addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    /// The Service that its label names.
    pub service: Name,
    /// The family of every endpoint.
    pub family: Family,
    /// The ports that every endpoint offers.
    pub ports: SlicePorts,
    /// Its endpoints.
    pub endpoints: Box<[Endpoint]>,
    /// The distinct values of `hints.forZones`, which endpoints refer to by index.
    pub zone_hints: Box<[Box<[Box<str>]>]>,
    /// The `targetRef` of each endpoint on this node that has one.
    pub local_pods: Box<[(IpAddr, Arc<Pod>)]>,
    /// The name in the `targetRef` of each endpoint.
    pub pod_names: PodNames,
    /// Its `sluice/weight`.
    pub weight: u16,
}

/// The pod behind an endpoint.
#[derive(Debug, PartialEq, Eq)]
pub struct Pod {
    /// Its name.
    pub name: Name,
    /// Its `metadata.uid`.
    pub uid: Option<Box<str>>,
}

/// A slice's ports, sorted by name, so that a Service with a thousand finds each quickly.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlicePorts(Box<[SlicePort]>);

impl SlicePorts {
    /// Those that have the name and the protocol of `port`.
    pub(crate) fn joined_to(&self, port: &ServicePort) -> impl Iterator<Item = &SlicePort> {
        let from = &self.0[self.0.partition_point(|it| it.name < port.name)..];
        from.iter().take_while(|it| it.name == port.name).filter(|it| it.protocol == port.protocol)
    }
}

impl<T: Into<Box<[SlicePort]>>> From<T> for SlicePorts {
    fn from(ports: T) -> Self {
        let mut ports = ports.into();
        ports.sort_by(|a, b| a.name.cmp(&b.name));
        Self(ports)
    }
}

impl Deref for SlicePorts {
    type Target = [SlicePort];

    fn deref(&self) -> &[SlicePort] {
        &self.0
    }
}

/// One of a slice's ports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlicePort {
    /// The name of the Service's port.
    pub name: Box<str>,
    /// Its protocol.
    pub protocol: Protocol,
    /// The port on the endpoint.
    pub port: NonZeroU16,
}

/// One endpoint of a slice. There are millions in a large cluster, so node names are reduced to
/// "this node or not" when they are read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The first of its addresses.
    pub address: IpAddr,
    /// Tells apart the pods that have this address one after another.
    pub pod: PodId,
    /// Its state.
    pub conditions: Conditions,
    /// What `nodeName` names.
    pub node: Place,
    /// What `hints.forNodes` names.
    pub node_hint: Place,
    /// An index into [`Slice::zone_hints`], if it is hinted for any zone.
    pub zone_hint: Option<u8>,
}

/// A hash of an endpoint's `targetRef`. The default stands for an endpoint without one. It is the
/// same in every release, since a hand-over carries it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PodId(pub u32);

impl PodId {
    /// The hash of a reference with these fields.
    pub fn new<'a>(fields: impl IntoIterator<Item = &'a str>) -> Self {
        let mut hasher = FnvHasher::default();
        fields.into_iter().for_each(|field| hasher.write(field.as_bytes()));
        Self(hasher.finish() as u32)
    }
}

/// An endpoint's conditions, with the API's defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conditions {
    /// It wants traffic.
    pub ready: bool,
    /// It can take traffic, even if it is terminating.
    pub serving: bool,
    /// Its pod has been deleted.
    pub terminating: bool,
}

/// How a field that names nodes relates to this node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// It names no node.
    Unstated,
    /// It names this node.
    Here,
    /// It names only other nodes.
    Elsewhere,
}

/// Our own Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The first address of each family, InternalIP before ExternalIP.
    pub primary_ips: PerFamily<Option<IpAddr>>,
    /// `spec.podCIDRs`.
    pub pod_cidrs: Vec<IpNet>,
    /// The label `topology.kubernetes.io/zone`.
    pub zone: Option<Box<str>>,
    /// The cloud that `spec.providerID` names.
    pub provider: Option<CloudProvider>,
    /// It is being deleted, or the autoscaler has tainted it for deletion.
    pub leaving: bool,
}
