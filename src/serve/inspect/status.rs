//! The answer to `sluice status`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sluice_model::explain::Conflict;
use sluice_model::{Basis, Family, Policy, Reason};

use super::view::View;
use crate::drain::Gate;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    /// `None` if no daemon was asked.
    pub(crate) daemon: Option<Daemon>,
    pub(crate) services: usize,
    /// Each family counts.
    pub(crate) ports: usize,
    /// Each port counts.
    pub(crate) endpoints: usize,
    pub(crate) on_fallback: Vec<Port>,
    pub(crate) without_endpoints: Vec<Port>,
    pub(crate) problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Daemon {
    pub(crate) in_sync: bool,
    /// Another instance on the node writes the rules.
    #[serde(default)]
    pub(crate) standing_by: bool,
    pub(crate) last_sync: Option<Timestamp>,
    /// Since when a change has waited, or a watch has been down.
    pub(crate) behind_since: Option<Timestamp>,
    pub(crate) refused_services: usize,
    #[serde(default)]
    pub(crate) refused: Vec<String>,
    pub(crate) held_gates: usize,
    #[serde(default)]
    pub(crate) gates: Vec<Gate>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Port {
    pub(crate) service: String,
    pub(crate) port: u16,
    pub(crate) protocol: String,
    pub(crate) family: String,
    /// Local if only the endpoints on this node are meant.
    pub(crate) policy: Policy,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Problem {
    pub(crate) object: String,
    pub(crate) reason: String,
    pub(crate) message: String,
}

impl View {
    pub(crate) fn status(&self, daemon: Option<Daemon>) -> Status {
        let mut status = Status { daemon, services: self.plans.len(), ..Status::default() };
        status.problems.extend(self.problems.iter().map(|it| Problem {
            object: it.object.to_string(),
            reason: it.reason.to_string(),
            message: it.message.clone(),
        }));
        let mut winners = BTreeMap::<_, BTreeSet<_>>::new();
        for Conflict { loser, winner, .. } in Conflict::all(&self.plans) {
            winners.entry(loser).or_default().insert(format!("Service {}", winner.escape_debug()));
        }
        for (name, plan) in &self.plans {
            status.problems.extend(plan.has_lost().then(|| {
                let winners =
                    winners.remove(name.as_str()).map(|it| Vec::from_iter(it).join(" and "));
                Problem {
                    object: format!("Service {name}"),
                    reason: Reason::AddressConflict.to_string(),
                    message: format!(
                        "it has lost a frontend to {}; see `sluice explain {name}`",
                        winners.as_deref().unwrap_or("another Service")
                    ),
                }
            }));
            for family in Family::BOTH {
                for port in plan.select(family) {
                    status.ports += 1;
                    status.endpoints += port.candidates.len();
                    let is_local =
                        port.frontends.iter().any(|it| plan.policy(it.kind) == Policy::Local);
                    let (list, policy) = match (port.cluster.basis, port.local.basis) {
                        (Basis::Nothing, _) => (&mut status.without_endpoints, Policy::Cluster),
                        (Basis::Terminating, _) => (&mut status.on_fallback, Policy::Cluster),
                        (_, Basis::Nothing) if is_local => {
                            (&mut status.without_endpoints, Policy::Local)
                        }
                        (_, Basis::Terminating) if is_local => {
                            (&mut status.on_fallback, Policy::Local)
                        }
                        _ => continue,
                    };
                    list.push(Port {
                        service: name.as_str().into(),
                        port: port.port.port.get(),
                        protocol: port.port.protocol.to_string(),
                        family: family.to_string(),
                        policy,
                    });
                }
            }
        }
        status
    }
}
