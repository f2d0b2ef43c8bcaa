//! Where a new connection would go, and why. The serialized form is that of `sluice explain`.

mod conflict;
mod route;
mod stray;

use std::collections::BTreeSet;
use std::iter;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::conflict::Conflict;
pub use self::route::{EndpointUse, Route};
pub use self::stray::{Cause, Fate, Stray, StrayRoute};
pub use crate::path::{Client, Verdict};
use crate::plan::ready_local;
use crate::{Destination, Family, Frontend, FrontendKind, Name, Plan, PortPlan};

/// One frontend of a Service, as this node routes it.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    /// `namespace/name`.
    pub service: String,
    /// The name of the Service's port; may be empty.
    pub port_name: String,
    /// `ClusterIP`, `LoadBalancer`, `ExternalIP` or `NodePort`.
    pub kind: String,
    /// The address is unspecified for a NodePort, unless that is relayed.
    pub address: SocketAddr,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    /// It is a NodePort on loopback, which a relay serves.
    #[serde(default)]
    pub relayed: bool,
    /// Who may connect; `None` if anyone may.
    pub source_ranges: Option<Vec<IpNet>>,
    /// The timeout of ClientIP affinity.
    pub affinity_seconds: Option<u32>,
    /// The Service's `healthCheckNodePort`.
    pub health_check: Option<HealthAnswer>,
    /// One for each kind of client that the source may be.
    pub routes: Vec<Route>,
}

/// What a health port says in one family.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HealthAnswer {
    /// The port.
    pub port: u16,
    /// Whether it answers 200.
    pub healthy: bool,
    /// The ready endpoints on this node.
    pub local_endpoints: u32,
}

/// What an explanation depends on, apart from the plan.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances<'a> {
    /// The client's address, if it is known.
    pub source: Option<IpAddr>,
    /// The addresses that the node holds.
    pub node_addresses: &'a BTreeSet<IpAddr>,
    /// Whether the proxy keeps up. If not, every health port fails.
    pub keeps_up: bool,
}

impl Plan {
    /// Explains the frontends whose destination is `wanted`, in the source's family if there is one.
    pub fn explain(
        &self,
        name: &Name,
        wanted: impl Fn(Destination) -> bool,
        given: Circumstances<'_>,
    ) -> Vec<Explanation> {
        // A frontend's own destination, and those at which it is relayed.
        let doors = |to: Destination| {
            let relayed =
                self.relayed_at(to).iter().map(move |&address| Destination { address, ..to });
            iter::once(to).chain(relayed).filter(|&it| wanted(it))
        };
        let mut explanations = Vec::new();
        for family in Family::BOTH {
            // Selecting endpoints is the costly part, and a search asks every plan.
            let is_wanted = |(it, _): &(Frontend, _)| doors(it.destination).next().is_some();
            if given.source.is_some_and(|source| Family::of(source) != family)
                || !self.service.frontends(family).iter().any(is_wanted)
            {
                continue;
            }
            let clients = Client::possible(&self.host.stacks[family], given);
            let ports = self.select(family);
            for port in &ports {
                let each = port.frontends.iter();
                for (frontend, to) in
                    each.flat_map(|&it| doors(it.destination).map(move |to| (it, to)))
                {
                    // The relay connects from the node, to the endpoints that the node would get.
                    let relayed = to != frontend.destination;
                    let clients = match relayed {
                        true if clients.contains(&Client::Node) => &[Client::Node],
                        true => continue,
                        false => clients,
                    };
                    let route = |&client| Route::new(self, port, frontend, client, given.source);
                    explanations.push(Explanation {
                        service: name.as_str().into(),
                        port_name: port.port.name.to_string(),
                        kind: api_name(frontend.kind).into(),
                        address: SocketAddr::new(to.address, to.port),
                        protocol: to.protocol.to_string(),
                        relayed,
                        source_ranges: self.allowed_sources(frontend),
                        affinity_seconds: self.service.affinity.map(Into::into),
                        health_check: self.health_answer(&ports, given.keeps_up),
                        routes: clients.iter().map(route).collect(),
                    });
                }
            }
        }
        explanations
    }

    fn health_answer(&self, ports: &[PortPlan], keeps_up: bool) -> Option<HealthAnswer> {
        let port = self.service.health_check_port?;
        let local_endpoints = ready_local(ports);
        let healthy = keeps_up && local_endpoints > 0;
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
