//! Finds the frontends that several Services claim.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use sluice_status::explain::Conflict;

use crate::claims::Claim;
use crate::{Family, Name, Plan};

/// Lists all conflicts among `plans`, ordered by winner.
pub fn conflicts(plans: &BTreeMap<Name, Arc<Plan>>) -> Vec<Conflict> {
    let mut losers = BTreeMap::<_, Vec<_>>::new();
    for (name, plan) in plans {
        for &to in &plan.lost {
            losers.entry((to.address, to.protocol)).or_default().push((to, name, plan));
        }
    }
    let mut conflicts = Vec::new();
    for (winner, plan) in plans.iter().filter(|_| !losers.is_empty()) {
        let won = Family::BOTH.into_iter().flat_map(|it| plan.frontends(it));
        for served in won.flat_map(|(frontend, _)| plan.served(frontend.destination)) {
            let claim = Claim::new(winner, &plan.service, served);
            for (lost, loser, its_plan) in
                losers.get(&(served.address, served.protocol)).into_iter().flatten()
            {
                conflicts.extend(lost.overlap(served).map(|to| Conflict {
                    address: SocketAddr::new(to.address, to.port),
                    last_port: to.last_port.map(Into::into),
                    protocol: to.protocol.to_string(),
                    winner: winner.as_str().into(),
                    loser: loser.as_str().into(),
                    reason: claim.advantage(&Claim::new(loser, &its_plan.service, to)).into(),
                }));
            }
        }
    }
    conflicts.dedup();
    conflicts
}
