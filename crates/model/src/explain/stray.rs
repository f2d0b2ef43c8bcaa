//! What becomes of a connection to an address and port that is no frontend.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Circumstances, Client};
use crate::{Destination, Family, Host, Name, Plan, Protocol, SelectedPlan};

/// A destination that is no frontend.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stray {
    /// As it was asked for.
    pub address: SocketAddr,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    /// What it is instead.
    pub cause: Cause,
    /// The Service that the cause concerns.
    pub service: Option<String>,
    /// The cause, in words.
    pub reason: String,
    /// One for each kind of client that the source may be.
    pub routes: Vec<StrayRoute>,
}

/// What a [`Stray`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Cause {
    /// The drain gate's port, at the address of one of the node's pods.
    DrainGate,
    /// A ClusterIP, with a port or protocol that its Service lacks.
    WrongPort,
    /// The ClusterIP of a Service that is labelled for another proxy.
    Delegated,
    /// In a ServiceCIDR, and no Service's ClusterIP.
    Unallocated,
    /// An external IP or a load balancer's address, with a port or protocol that no Service has.
    WrongExternalPort,
    /// A NodePort's number, at an address where this node does not serve it.
    NodePortElsewhere,
    /// A Service's health check port, at one of the node's addresses.
    HealthPort,
    /// Nothing to do with any Service's frontends.
    Foreign,
}

/// What one kind of client meets at a [`Stray`].
#[derive(Debug, Serialize, Deserialize)]
pub struct StrayRoute {
    /// Who connects.
    pub client: Client,
    /// What becomes of the connection.
    pub verdict: Fate,
    /// Why, in words.
    pub reason: String,
}

/// What the rules do with a connection to a [`Stray`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    /// They leave it as it is.
    Pass,
    /// It is refused at once.
    Reject,
    /// It gets no answer.
    Drop,
    /// It goes to the drain gate.
    Redirect,
}

/// What the rules know of a destination.
struct Facts<'a> {
    to: Destination,
    plans: &'a BTreeMap<Name, Arc<Plan>>,
    /// The Service whose ClusterIP it is, if we route that Service.
    owner: Option<(&'a Name, &'a Plan)>,
    /// The same, if another proxy does.
    delegate: Option<&'a Name>,
    range: Option<IpNet>,
    /// The node holds the address.
    is_held: bool,
    is_gate: bool,
}

impl Stray {
    /// `to` must be no frontend of `plans`.
    pub fn new(
        host: &Host,
        plans: &BTreeMap<Name, Arc<Plan>>,
        to: Destination,
        given: Circumstances<'_>,
    ) -> Self {
        let facts = Facts::new(host, plans, to, given);
        let (cause, service, reason) = facts.cause();
        let route = |&client| {
            let (verdict, reason) = facts.fate(client);
            StrayRoute { client, verdict, reason: reason.into() }
        };
        let clients = match to.address.is_loopback() {
            true => &[Client::Node],
            false => Client::possible(&host.stacks[Family::of(to.address)], given),
        };
        Self {
            address: SocketAddr::new(to.address, to.port),
            protocol: to.protocol.to_string(),
            cause,
            service: service.map(|name| name.as_str().into()),
            reason,
            routes: clients.iter().map(route).collect(),
        }
    }
}

impl<'a> Facts<'a> {
    fn new(
        host: &Host,
        plans: &'a BTreeMap<Name, Arc<Plan>>,
        to: Destination,
        given: Circumstances<'_>,
    ) -> Self {
        let (address, family) = (to.address, Family::of(to.address));
        let stack = &host.stacks[family];
        let owner = |delegated| {
            plans.iter().map(|(name, plan)| (name, &**plan)).find(|(_, plan)| {
                plan.service.cluster_ips[family] == Some(address)
                    && plan.service.delegated == delegated
            })
        };
        let is_pod = || {
            let mut endpoints =
                plans.values().flat_map(|plan| SelectedPlan::new(plan.clone()).local_endpoints());
            stack.pod_cidrs.iter().any(|range| range.contains(&address))
                || endpoints.any(|it| it.backend.address == address)
        };
        let is_gate_port = host.drain_port.is_some_and(|port| port.get() == to.port);
        Self {
            to,
            plans,
            owner: owner(false),
            delegate: owner(true).map(|(name, _)| name),
            range: stack.service_cidrs.iter().copied().find(|range| range.contains(&address)),
            is_held: address.is_loopback() || given.node_addresses.contains(&address),
            is_gate: to.protocol == Protocol::Tcp && is_gate_port && is_pod(),
        }
    }

    /// In the order of the chains `output`, `prerouting` and `postrouting`.
    fn fate(&self, client: Client) -> (Fate, &'static str) {
        let is_stopped = self.owner.is_some() || self.range.is_some();
        if self.is_gate && client == Client::Node {
            (Fate::Redirect, "it is taken for a preStop hook")
        } else if self.is_held && is_stopped && client != Client::Node {
            (Fate::Pass, "the node holds the address, so it is for a program there")
        } else if self.owner.is_some() {
            (Fate::Reject, "a ClusterIP has no other ports")
        } else if self.range.is_some() && self.delegate.is_some() {
            (Fate::Drop, "unless the other proxy translates it")
        } else if self.range.is_some() {
            (Fate::Drop, "nothing leaves the node for a ServiceCIDR")
        } else {
            (Fate::Pass, "the node's routes and other rules decide")
        }
    }

    fn cause(&self) -> (Cause, Option<&'a Name>, String) {
        let Destination { address, protocol, port } = self.to;
        if self.is_gate {
            let reason = "the drain gate's port, at the address of a pod on this node";
            return (Cause::DrainGate, None, reason.into());
        }
        if let Some((name, plan)) = self.owner {
            let reason = format!("the ClusterIP of Service {name}, which has {}", ports(plan));
            return (Cause::WrongPort, Some(name), reason);
        }
        if let Some(name) = self.delegate {
            let reason = format!("the ClusterIP of Service {name}, labelled for another proxy");
            return (Cause::Delegated, Some(name), reason);
        }
        if let Some(range) = self.range {
            let reason = format!("in the ServiceCIDR {range}, but no Service's ClusterIP");
            return (Cause::Unallocated, None, reason);
        }
        let has_health_port =
            |plan: &Plan| plan.service.health_check_port.is_some_and(|it| it.get() == port);
        if let Some((name, _)) = self.plans.iter().find(|(_, plan)| has_health_port(plan))
            && self.is_held
            && protocol == Protocol::Tcp
        {
            let reason = format!(
                "the health check port of Service {name}; `sluice explain {name}` has its answer"
            );
            return (Cause::HealthPort, Some(name), reason);
        }
        let node_port = Destination::node_port(Family::of(address), protocol, port);
        if let Some((name, _)) = self.find(|it| it == node_port) {
            let why = if !self.is_held {
                "this is not one of the node's addresses"
            } else if address.is_loopback() && protocol != Protocol::Tcp {
                "only TCP is relayed on loopback"
            } else {
                "--nodeport-addresses leaves this address out"
            };
            let reason = format!("Service {name} has that NodePort, but {why}");
            return (Cause::NodePortElsewhere, Some(name), reason);
        }
        if let Some((name, plan)) = self.find(|it| it.address == address && !it.is_node_port()) {
            let reason =
                format!("an external address of Service {name}, which has {}", ports(plan));
            return (Cause::WrongExternalPort, Some(name), reason);
        }
        (Cause::Foreign, None, "no Service has this address and port".into())
    }

    /// The first Service that has such a frontend.
    fn find(&self, wanted: impl Fn(Destination) -> bool) -> Option<(&'a Name, &'a Arc<Plan>)> {
        let family = Family::of(self.to.address);
        let has = |plan: &Plan| plan.frontends(family).any(|(it, _)| wanted(it.destination));
        self.plans.iter().find(|(_, plan)| has(plan))
    }
}

fn ports(plan: &Plan) -> String {
    let each = plan.service.ports.iter().map(|it| format!("{}/{}", it.port, it.protocol));
    match Vec::from_iter(each).join(", ") {
        list if list.is_empty() => "no port".into(),
        list => format!("only {list}"),
    }
}
