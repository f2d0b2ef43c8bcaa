//! Works out where a new connection would go, and why. The answers are the types of `sluice_status`.

mod conflict;
mod failover;
mod route;
mod shares;
mod unmatched;

use std::collections::BTreeSet;
use std::iter;
use std::net::{IpAddr, SocketAddr};

use sluice_status::explain::{FrontendRoutes, HealthAnswer};

pub use self::conflict::conflicts;
pub use self::failover::{Now, ejection};
use self::route::route;
pub use self::unmatched::unmatched;
use crate::path::Client;
use crate::plan::ready_local;
use crate::{Destination, Family, Frontend, FrontendKind, Name, Plan, PortPlan};

/// What an explanation depends on, apart from the plans.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    /// The client's address, if it is known.
    pub source: Option<IpAddr>,
    /// The client's port, if it is known.
    pub source_port: Option<u16>,
    /// The node's own addresses.
    pub node_addresses: &'a BTreeSet<IpAddr>,
    /// Whether the proxy is healthy. If it is not, every health check port answers 503.
    pub proxy_healthy: bool,
    /// The time of the question.
    pub now: Now,
}

impl Plan {
    /// Explains the frontends whose destination is `wanted`, in the source's family if there is one.
    pub fn explain(
        &self,
        name: &Name,
        wanted: impl Fn(Destination) -> bool,
        context: Context<'_>,
    ) -> Vec<FrontendRoutes> {
        // A frontend's own destination, and those at which it is relayed.
        let destinations = |to: Destination| {
            let relayed =
                self.relayed_at(to).iter().map(move |&address| Destination { address, ..to });
            iter::once(to).chain(relayed).filter(|&it| self.served(it).any(&wanted))
        };
        let mut explanations = Vec::new();
        for family in Family::BOTH {
            // Selecting endpoints is the costly part, and a search asks every plan.
            let is_wanted = |(it, _): &(Frontend, _)| destinations(it.destination).next().is_some();
            if context.source.is_some_and(|source| Family::of(source) != family)
                || !self.service.frontends(family).iter().any(is_wanted)
            {
                continue;
            }
            let clients = Client::possible(&self.host.stacks[family], context);
            let ports = self.select(family);
            for port in &ports {
                let each = port.frontends.iter();
                for (frontend, to) in
                    each.flat_map(|&it| destinations(it.destination).map(move |to| (it, to)))
                {
                    // The relay connects from the node, to the endpoints that the node would get.
                    let relayed = to != frontend.destination;
                    let clients = match relayed {
                        true if clients.contains(&Client::Node) => &[Client::Node],
                        true => continue,
                        false => clients,
                    };
                    let route = |&client| route(self, port, frontend, client, context);
                    explanations.push(FrontendRoutes {
                        service: name.as_str().into(),
                        port_name: port.port.name.to_string(),
                        kind: api_name(frontend.kind).into(),
                        address: SocketAddr::new(to.address, to.port),
                        last_port: to.last_port.map(Into::into),
                        protocol: to.protocol.to_string(),
                        balance: Some(port.balance.name().into()),
                        relayed,
                        source_ranges: self.allowed_sources(frontend),
                        affinity_seconds: self.service.affinity.map(Into::into),
                        health_check: self.health_answer(&ports, context.proxy_healthy),
                        failover: Some(failover::state(self, port)),
                        routes: clients.iter().map(route).collect(),
                    });
                }
            }
        }
        explanations
    }

    fn health_answer(&self, ports: &[PortPlan], proxy_healthy: bool) -> Option<HealthAnswer> {
        let port = self.service.health_check_port?;
        let local_endpoints = ready_local(ports);
        let healthy = proxy_healthy && local_endpoints > 0;
        Some(HealthAnswer { port: port.get(), healthy, local_endpoints })
    }
}

fn api_name(kind: FrontendKind) -> &'static str {
    match kind {
        FrontendKind::ClusterIp => "ClusterIP",
        FrontendKind::LoadBalancer => "LoadBalancer",
        FrontendKind::ExternalIp => "ExternalIP",
        FrontendKind::NodePort => "NodePort",
    }
}
