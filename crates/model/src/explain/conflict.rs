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
        plan.lost.iter().for_each(|&to| losers.entry(to).or_default().push((name, plan)));
    }
    let mut conflicts = Vec::new();
    for (winner, plan) in plans.iter().filter(|_| !losers.is_empty()) {
        let won = Family::BOTH.into_iter().flat_map(|it| plan.frontends(it));
        for to in won.map(|(frontend, _)| frontend.destination) {
            let claim = Claim::new(winner, &plan.service, to);
            conflicts.extend(losers.get(&to).into_iter().flatten().map(|(loser, lost)| Conflict {
                address: SocketAddr::new(to.address, to.port),
                protocol: to.protocol.to_string(),
                winner: winner.as_str().into(),
                loser: loser.as_str().into(),
                reason: claim.advantage(&Claim::new(loser, &lost.service, to)).into(),
            }));
        }
    }
    conflicts
}
