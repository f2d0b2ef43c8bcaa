//! Sums the plans up, for `sluice status`.

use std::collections::{BTreeMap, BTreeSet};

use sluice_model::{Basis, Family, Policy, Reason, explain};
use sluice_status::explain::Conflict;
use sluice_status::status::{Daemon, EjectedEndpoint, ObjectProblem, Port, Status};

use super::view::{View, now};

impl View {
    pub(crate) fn status(&self, daemon: Option<Daemon>) -> Status {
        let mut status = Status { daemon, services: self.plans.len(), ..Status::default() };
        status.problems.extend(self.problems.iter().map(|it| ObjectProblem {
            object: it.object.to_string(),
            reason: it.reason.to_string(),
            message: it.message.clone(),
        }));
        let now = now();
        let mut winners = BTreeMap::<_, BTreeSet<_>>::new();
        for Conflict { loser, winner, .. } in explain::conflicts(&self.plans) {
            winners.entry(loser).or_default().insert(format!("Service {}", winner.escape_debug()));
        }
        for (name, plan) in &self.plans {
            status.problems.extend(plan.has_lost().then(|| {
                let winners =
                    winners.remove(name.as_str()).map(|it| Vec::from_iter(it).join(" and "));
                ObjectProblem {
                    object: format!("Service {name}"),
                    reason: Reason::AddressConflict.to_string(),
                    message: format!(
                        "one of its addresses and ports belongs to {}; see `sluice explain {name}`",
                        winners.as_deref().unwrap_or("another Service")
                    ),
                }
            }));
            for family in Family::BOTH {
                for port in plan.select(family) {
                    status.ports += 1;
                    status.endpoints += port.candidates.len();
                    status.ejected.extend(port.observed().filter_map(|(it, health)| {
                        Some(EjectedEndpoint {
                            ejection: explain::ejection(health, now)?,
                            service: name.as_str().into(),
                            port: port.port.port.get(),
                            protocol: port.port.protocol.to_string(),
                            address: (it.backend.address, it.backend.port).into(),
                        })
                    }));
                    let is_local =
                        port.frontends.iter().any(|it| port.policy(it.kind) == Policy::Local);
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
                        policy: policy.into(),
                    });
                }
            }
        }
        status
    }
}
