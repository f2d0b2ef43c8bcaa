//! The answer of `sluice status`: whether a node is in sync, and what needs attention.

use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Diagnosis;
use crate::explain::Policy;
use crate::failover::{Ejection, Failover};
use crate::text::{Style, Table, ToText};

/// A summary of one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// `None` if the answer was worked out from objects, without a daemon.
    pub daemon: Option<Daemon>,
    /// The number of Services.
    pub services: usize,
    /// The number of Service ports. A port counts once in each family.
    pub ports: usize,
    /// The number of endpoints. An endpoint counts once for each port.
    pub endpoints: usize,
    /// The ports that use terminating endpoints, because they have no ready one.
    pub on_fallback: Vec<Port>,
    /// The ports that have no serving endpoint.
    pub without_endpoints: Vec<Port>,
    /// The endpoints that this node has ejected. An endpoint is listed once for each port.
    #[serde(default)]
    pub ejected: Vec<EjectedEndpoint>,
    /// The objects that are ignored in whole or in part.
    pub problems: Vec<ObjectProblem>,
}

/// The state of a running daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Daemon {
    /// No change is waiting, no watch is down and the kernel refuses no Service.
    pub in_sync: bool,
    /// Another instance on the node writes the rules.
    #[serde(default)]
    pub standing_by: bool,
    /// When the last successful sync ended.
    pub last_sync: Option<Timestamp>,
    /// Since when a change has waited, or a watch has been down.
    pub behind_since: Option<Timestamp>,
    /// The number of Services whose rules the kernel refuses.
    pub refused_services: usize,
    /// The names of those Services.
    #[serde(default)]
    pub refused: Vec<String>,
    /// The number of preStop hooks that the drain gate holds.
    pub held_gates: usize,
    /// Those hooks, the oldest first.
    #[serde(default)]
    pub gates: Vec<PendingDrain>,
    /// Whether failover is on for the node; `None` from a node whose version has no failover.
    pub failover: Option<Failover>,
    /// What keeps failover from ejecting endpoints, if anything does.
    pub failover_problem: Option<Diagnosis>,
}

/// An endpoint of one Service port that gets no new connections from this node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EjectedEndpoint {
    /// The Service's `namespace/name`.
    pub service: String,
    /// The number of the Service's port.
    pub port: u16,
    /// `tcp` or `udp`.
    pub protocol: String,
    /// The endpoint's address and port.
    pub address: SocketAddr,
    /// Why, and until when.
    pub ejection: Ejection,
}

/// A preStop hook that the drain gate holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PendingDrain {
    /// The pod's `namespace/name`; `None` while no EndpointSlice names it.
    pub pod: Option<String>,
    /// The pod's address.
    pub address: IpAddr,
    /// When the daemon received the hook.
    pub since: Timestamp,
    /// What the hook waits for, in words.
    pub held_by: Vec<String>,
}

/// One port of a Service, in one family.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    /// The Service's `namespace/name`.
    pub service: String,
    /// The port's number.
    pub port: u16,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    /// `IPv4` or `IPv6`.
    pub family: String,
    /// `Local` if ready endpoints are lacking only on this node.
    pub policy: Policy,
}

/// What is wrong with an API object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectProblem {
    /// The object's kind and name.
    pub object: String,
    /// A fixed name, which is also the `reason` of the Event.
    pub reason: String,
    /// Names the field, the fault and the remedy.
    pub message: String,
}

impl ToText for Status {
    fn to_text(&self, coloured: bool) -> String {
        let mut table = Table::new(coloured);
        self.daemon.iter().for_each(|daemon| daemon.write(&mut table));
        table.row("Services", Style::Plain, self.services);
        table.row("Ports", Style::Plain, self.ports);
        table.row("Endpoints", Style::Plain, self.endpoints);
        for (label, ports, meaning) in [
            ("On fallback", &self.on_fallback, " (ports that have only terminating endpoints)"),
            ("No endpoints", &self.without_endpoints, " (ports that have no serving endpoint)"),
        ] {
            let meaning = if ports.is_empty() { "" } else { meaning };
            table.row(label, Style::Plain, format!("{}{meaning}", ports.len()));
            let width = ports.iter().map(|it| it.service.len()).max().unwrap_or(0);
            for it in ports {
                let scope = if it.policy == Policy::Local { "  on this node" } else { "" };
                let port = format!("{:>5}/{:<4}  {}", it.port, it.protocol, it.family);
                table.row("", Style::Warning, format!("{:width$}  {port}{scope}", it.service));
            }
        }
        // Only a daemon observes endpoints.
        if self.daemon.is_some() {
            table.row("Ejected", Style::Plain, self.ejected.len());
        }
        for EjectedEndpoint { service, port, protocol, address, ejection } in &self.ejected {
            let endpoint = format!("{service}  {port}/{protocol}  {address}");
            table.row("", Style::Warning, format!("{endpoint}  {ejection}"));
        }
        table.row("Problems", Style::Plain, self.problems.len());
        for it in &self.problems {
            table.row("", Style::Bad, format!("{}: {}", it.object, it.message));
        }
        table.text
    }
}

impl Daemon {
    fn write(&self, table: &mut Table) {
        match self.behind_since {
            _ if self.in_sync => table.row("In sync", Style::Good, "yes"),
            Some(since) => table.row("In sync", Style::Bad, format!("no, since {since:.0}")),
            None => table.row("In sync", Style::Bad, "no"),
        }
        if self.standing_by {
            table.row(
                "Standing by",
                Style::Warning,
                "another instance on this node writes the rules",
            );
        }
        let last = self.last_sync.map_or("never".into(), |at| format!("{at:.0}"));
        table.row("Last sync", Style::Plain, last);
        if self.refused_services > 0 {
            let meaning = "Services whose rules the kernel refuses; the log has its errors";
            table.row("Refused", Style::Bad, format!("{} ({meaning})", self.refused_services));
        }
        self.refused.iter().for_each(|service| table.row("", Style::Bad, service));
        if let Some(problem) = &self.failover_problem {
            table.row("Failover", Style::Bad, problem);
        } else if let Some(failover) = &self.failover {
            table.row("Failover", Style::Plain, failover.why_off().unwrap_or("on"));
        }
        table.row("Draining pods", Style::Plain, self.held_gates);
        for PendingDrain { pod, address, since, held_by } in &self.gates {
            let pod = pod.as_deref().unwrap_or("the pod");
            table.row("", Style::Warning, format!("{pod} at {address}, since {since:.0}"));
            held_by.iter().for_each(|reason| table.row("", Style::Plain, format!("  {reason}")));
        }
    }
}
