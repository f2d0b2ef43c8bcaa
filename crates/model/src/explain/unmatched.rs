//! Explains a connection to an address and port that match no frontend.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use sluice_status::explain::{Cause, Unmatched, UnmatchedRoute, Verdict};

use super::Context;
use crate::path::Client;
use crate::{
    AddressAction, AddressClause, Addresses, Destination, Family, Host, Name, Plan, Protocol,
    SelectedPlan, Stage,
};

/// Explains a connection to `to`, which must match no frontend of `plans`.
pub fn unmatched(
    host: &Host,
    plans: &BTreeMap<Name, Arc<Plan>>,
    to: Destination,
    context: Context<'_>,
) -> Unmatched {
    let is_to_node = to.address.is_loopback() || context.node_addresses.contains(&to.address);
    let lookup = Lookup { host, plans, to, is_to_node };
    let (cause, service, reason) = lookup.cause();
    let clients = match to.address.is_loopback() {
        true => &[Client::Node],
        false => Client::possible(&host.stacks[Family::of(to.address)], context),
    };
    Unmatched {
        address: SocketAddr::new(to.address, to.port),
        protocol: to.protocol.to_string(),
        cause,
        service: service.map(|name| name.as_str().into()),
        reason,
        routes: clients.iter().map(|&client| lookup.route(client)).collect(),
    }
}

/// A destination, and what it is looked up in.
#[derive(Clone, Copy)]
struct Lookup<'a> {
    host: &'a Host,
    plans: &'a BTreeMap<Name, Arc<Plan>>,
    to: Destination,
    /// The destination is one of the node's own addresses.
    is_to_node: bool,
}

impl<'a> Lookup<'a> {
    fn route(&self, client: Client) -> UnmatchedRoute {
        let clause = self.first_match(Stage::passed_by(client, self.is_to_node));
        let verdict = clause.map_or(Verdict::Pass, |clause| match clause.action {
            AddressAction::Redirect => Verdict::Redirect,
            AddressAction::Reject => Verdict::Reject,
            AddressAction::Drop => Verdict::Drop,
        });
        let reason = match clause.map(|it| it.addresses) {
            Some(Addresses::LocalEndpoints | Addresses::PodCidr(_)) => {
                "the kubelet sends preStop hooks to this port"
            }
            Some(Addresses::ClusterIps) => "a ClusterIP accepts only its Service's ports",
            Some(Addresses::NotDelegated(_)) => "traffic to a ServiceCIDR must not leave the node",
            Some(Addresses::Delegated(_)) => "unless the other proxy translates it",
            None if self.is_to_node => "the node has this address, so a local program may answer",
            None => "the node's routes and other rules decide",
        };
        UnmatchedRoute { client: client.into(), verdict, reason: reason.into() }
    }

    fn first_match(&self, stages: &[Stage]) -> Option<AddressClause> {
        let Destination { address, protocol, port, .. } = self.to;
        let mut clauses = stages.iter().flat_map(|it| it.clauses(self.host, Family::of(address)));
        clauses.find(|clause| {
            clause.tcp_port.is_none_or(|it| protocol == Protocol::Tcp && it.get() == port)
                && !(clause.except_node_addresses && self.is_to_node)
                && self.is_among(clause.addresses)
        })
    }

    fn is_among(&self, addresses: Addresses) -> bool {
        let address = self.to.address;
        match addresses {
            Addresses::LocalEndpoints => {
                (self.plans.values().flat_map(|it| SelectedPlan::new(it.clone()).local_endpoints()))
                    .any(|it| it.backend.address == address)
            }
            Addresses::PodCidr(range) => range.contains(&address),
            Addresses::ClusterIps => self.owner().is_some(),
            Addresses::NotDelegated(range) => {
                range.contains(&address) && self.delegated().is_none()
            }
            Addresses::Delegated(range) => range.contains(&address) && self.delegated().is_some(),
        }
    }

    /// The Service that has the destination as its ClusterIP, if sluice routes that Service.
    fn owner(&self) -> Option<(&'a Name, &'a Arc<Plan>)> {
        self.with_cluster_ip().find(|(_, plan)| !plan.service.delegated)
    }

    /// The Service that has the destination as its ClusterIP, if another proxy routes that Service.
    fn delegated(&self) -> Option<(&'a Name, &'a Arc<Plan>)> {
        self.with_cluster_ip().find(|(_, plan)| plan.service.delegated)
    }

    fn with_cluster_ip(&self) -> impl Iterator<Item = (&'a Name, &'a Arc<Plan>)> {
        let (address, family) = (self.to.address, Family::of(self.to.address));
        self.plans.iter().filter(move |(_, plan)| plan.service.cluster_ips[family] == Some(address))
    }

    fn cause(&self) -> (Cause, Option<&'a Name>, String) {
        let Destination { address, protocol, port, .. } = self.to;
        if self.first_match(&[Stage::BeforeLookup]).is_some() {
            let reason = "the drain gate's port, at the address of a pod on this node";
            return (Cause::DrainGate, None, reason.into());
        }
        if let Some((name, plan)) = self.owner() {
            let reason = format!("the ClusterIP of Service {name}, which has {}", ports(plan));
            return (Cause::WrongPort, Some(name), reason);
        }
        if let Some((name, _)) = self.delegated() {
            let reason = format!("the ClusterIP of Service {name}, labelled for another proxy");
            return (Cause::Delegated, Some(name), reason);
        }
        let service_cidrs = &self.host.stacks[Family::of(address)].service_cidrs;
        if let Some(range) = service_cidrs.iter().find(|range| range.contains(&address))
            && self.host.drops_unallocated
        {
            let reason = format!("in the ServiceCIDR {range}, but no Service's ClusterIP");
            return (Cause::Unallocated, None, reason);
        }
        let has_health_port =
            |plan: &Plan| plan.service.health_check_port.is_some_and(|it| it.get() == port);
        if let Some((name, _)) = self.plans.iter().find(|(_, plan)| has_health_port(plan))
            && self.is_to_node
            && protocol == Protocol::Tcp
        {
            let reason = format!(
                "the health check port of Service {name}; `sluice explain {name}` has its answer"
            );
            return (Cause::HealthPort, Some(name), reason);
        }
        let node_port = Destination::node_port(Family::of(address), protocol, port);
        if let Some((name, _)) = self.find(|it| it == node_port) {
            let why = if !self.is_to_node {
                "this is not one of the node's addresses"
            } else if address.is_loopback() && protocol != Protocol::Tcp {
                "only TCP is relayed on loopback"
            } else {
                "--nodeport-addresses does not include this address"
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
    let each = plan.service.ports.iter().map(|it| match it.last_port {
        Some(last) => format!("{}-{last}/{}", it.port, it.protocol),
        None => format!("{}/{}", it.port, it.protocol),
    });
    match Vec::from_iter(each).join(", ") {
        list if list.is_empty() => "no port".into(),
        list => format!("only {list}"),
    }
}
