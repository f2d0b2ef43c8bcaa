//! The answer to `sluice status`.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sluice_model::{Basis, Family, Policy, Reason};

use super::view::View;

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Status {
    /// `None` if no daemon was asked.
    pub(super) daemon: Option<Daemon>,
    pub(super) services: usize,
    /// Each family counts.
    pub(super) ports: usize,
    /// Each port counts.
    pub(super) endpoints: usize,
    pub(super) on_fallback: Vec<Port>,
    pub(super) without_endpoints: Vec<Port>,
    pub(super) problems: Vec<Problem>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Daemon {
    pub(super) in_sync: bool,
    pub(super) last_sync: Option<Timestamp>,
    /// Since when a change has waited, or a watch has been down.
    pub(super) behind_since: Option<Timestamp>,
    pub(super) refused_services: usize,
    pub(super) held_gates: usize,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Port {
    pub(super) service: String,
    pub(super) port: u16,
    pub(super) protocol: String,
    pub(super) family: String,
    /// Local if only the endpoints on this node are meant.
    pub(super) policy: Policy,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Problem {
    pub(super) object: String,
    pub(super) reason: String,
    pub(super) message: String,
}

impl View {
    pub(super) fn status(&self, daemon: Option<Daemon>) -> Status {
        let mut status = Status { daemon, services: self.plans.len(), ..Status::default() };
        status.problems.extend(self.problems.iter().map(|it| Problem {
            object: it.object.to_string(),
            reason: it.reason.to_string(),
            message: it.message.clone(),
        }));
        for (name, plan) in &self.plans {
            status.problems.extend(plan.has_lost().then(|| Problem {
                object: format!("Service {name}"),
                reason: Reason::AddressConflict.to_string(),
                message: "another Service has one of its addresses; see its Events".into(),
            }));
            for family in Family::BOTH {
                for port in plan.ports(family) {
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
