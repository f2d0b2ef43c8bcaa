//! The answer of `sluice explain`: where a new connection would go, and why.

mod text;

use std::net::SocketAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::failover::{Ejection, Failover};
use crate::open_enum::open_enum;

/// The answer for one address, or for one Service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Explanation {
    /// The frontends that match the query.
    pub frontends: Vec<FrontendRoutes>,
    /// What happens at an address that matches no frontend.
    pub no_frontend: Option<Unmatched>,
    /// The matching frontends that two Services claim.
    pub conflicts: Vec<Conflict>,
    /// The kernel refuses the Service's latest rules, so the answer describes older ones.
    pub outdated: bool,
}

/// One frontend of a Service, as the node routes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendRoutes {
    /// The Service's `namespace/name`.
    pub service: String,
    /// The name of the Service's port; may be empty.
    pub port_name: String,
    /// `ClusterIP`, `LoadBalancer`, `ExternalIP` or `NodePort`.
    pub kind: String,
    /// The address is unspecified for a NodePort, unless that is relayed.
    pub address: SocketAddr,
    /// Set for a port range, which begins at the port of `address`.
    pub last_port: Option<u16>,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    /// `random`, `source-hash` or `flow-hash`; `None` from a node whose version has no hashing.
    pub balance: Option<String>,
    /// The frontend is a NodePort on loopback, which the daemon relays.
    #[serde(default)]
    pub relayed: bool,
    /// The sources that may connect; `None` if any may.
    pub source_ranges: Option<Vec<IpNet>>,
    /// The timeout of ClientIP affinity.
    pub affinity_seconds: Option<u32>,
    /// The answer of the Service's `healthCheckNodePort`.
    pub health_check: Option<HealthAnswer>,
    /// Whether failover applies; `None` from a node whose version has no failover.
    pub failover: Option<Failover>,
    /// One route for each kind of client that the source may be.
    pub routes: Vec<Route>,
}

/// What a health check port answers in one family.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HealthAnswer {
    /// The port's number.
    pub port: u16,
    /// Whether it answers 200.
    pub healthy: bool,
    /// The number of ready endpoints on this node.
    pub local_endpoints: u32,
}

/// What a frontend does with the connections of one kind of client.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    /// Who connects.
    pub client: Client,
    /// The traffic policy that applies to this client.
    pub policy: Policy,
    /// What happens to the connection.
    pub verdict: Verdict,
    /// The reason for the verdict, in words.
    pub reason: String,
    /// Whether the endpoint sees the node's address. An endpoint that reaches itself always does.
    pub masquerade: bool,
    /// The endpoint that hashing gives to the client, if enough of the client is known.
    pub hashed_to: Option<SocketAddr>,
    /// Every endpoint that the EndpointSlices list.
    pub endpoints: Vec<EndpointUse>,
}

/// Whether an endpoint receives new connections.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointUse {
    /// The endpoint's address and port. The port is 0 for a port range.
    pub address: SocketAddr,
    /// Whether it is in use.
    pub used: bool,
    /// Its share of the new connections; `None` from a node whose version does not report it.
    pub percent: Option<f64>,
    /// Why it is or is not, in words.
    pub reason: String,
    /// Its ejection by this node. An ejected endpoint is in use only if all the others are ejected.
    pub ejection: Option<Ejection>,
}

/// A frontend that two Services claim.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Conflict {
    /// The address is unspecified for a NodePort.
    pub address: SocketAddr,
    /// Set where two port ranges overlap, from the port of `address` on.
    pub last_port: Option<u16>,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    /// The Service that receives the connections.
    pub winner: String,
    /// The Service that does not.
    pub loser: String,
    /// Why the winner has precedence, in words.
    pub reason: String,
}

/// A destination that matches no frontend.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unmatched {
    /// The address and port of the query.
    pub address: SocketAddr,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    /// What the destination is instead.
    pub cause: Cause,
    /// The Service that the cause concerns.
    pub service: Option<String>,
    /// The cause, in words.
    pub reason: String,
    /// One route for each kind of client that the source may be.
    pub routes: Vec<UnmatchedRoute>,
}

/// What the rules do when one kind of client connects to an [`Unmatched`] destination.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UnmatchedRoute {
    /// Who connects.
    pub client: Client,
    /// What happens to the connection.
    pub verdict: Verdict,
    /// The reason for the verdict, in words.
    pub reason: String,
}

open_enum! {
    /// The kinds of client that the rules tell apart.
    Client {
        /// A source that the rules detect as a pod.
        Pod = "pod",
        /// The node itself.
        Node = "node",
        /// Any other source.
        Outside = "outside",
    }
}

open_enum! {
    /// A Service's traffic policy.
    Policy {
        /// Endpoints on any node are used.
        Cluster = "Cluster",
        /// Only endpoints on this node are used.
        Local = "Local",
    }
}

open_enum! {
    /// What happens to a new connection.
    Verdict {
        /// It goes to one of the endpoints in use.
        Forward = "forward",
        /// It is refused at once.
        Reject = "reject",
        /// It gets no answer.
        Drop = "drop",
        /// The rules leave it unchanged.
        Pass = "pass",
        /// It goes to the drain gate.
        Redirect = "redirect",
    }
}

open_enum! {
    /// What an [`Unmatched`] destination is.
    Cause {
        /// The drain gate's port, at the address of one of the node's pods.
        DrainGate = "drainGate",
        /// A ClusterIP, with a port or protocol that its Service lacks.
        WrongPort = "wrongPort",
        /// The ClusterIP of a Service that is labelled for another proxy.
        Delegated = "delegated",
        /// An address in a ServiceCIDR that is no Service's ClusterIP.
        Unallocated = "unallocated",
        /// An external IP or a load balancer's address, with a port or protocol that no Service has.
        WrongExternalPort = "wrongExternalPort",
        /// A NodePort's number, at an address where this node does not serve it.
        NodePortElsewhere = "nodePortElsewhere",
        /// A Service's health check port, at one of the node's addresses.
        HealthPort = "healthPort",
        /// An address that has nothing to do with any Service.
        Foreign = "foreign",
    }
}
