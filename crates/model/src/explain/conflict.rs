//! Who has won a frontend that several Services ask for.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::claims::Claim;
use crate::{Family, Name, Plan};

/// A frontend that one Service has lost to another.
#[derive(Debug, Serialize, Deserialize)]
pub struct Conflict {
    /// The address is unspecified for a NodePort.
    pub address: SocketAddr,
    /// `tcp`, `udp` or `sctp`.
    pub protocol: String,
    /// The Service that gets the connections.
    pub winner: String,
    /// The one that does not.
    pub loser: String,
    /// Why the winner has won, in words.
    pub reason: String,
}

impl Conflict {
    /// All that there are among `plans`, by winner.
    pub fn all(plans: &BTreeMap<Name, Arc<Plan>>) -> Vec<Self> {
        let mut losers = BTreeMap::<_, Vec<_>>::new();
        for (name, plan) in plans {
            plan.lost.iter().for_each(|&to| losers.entry(to).or_default().push((name, plan)));
        }
        let mut conflicts = Vec::new();
        for (winner, plan) in plans.iter().filter(|_| !losers.is_empty()) {
            let won = Family::BOTH.into_iter().flat_map(|it| plan.frontends(it));
            for to in won.map(|(frontend, _)| frontend.destination) {
                let claim = Claim::new(winner, &plan.service, to);
                conflicts.extend(losers.get(&to).into_iter().flatten().map(|(loser, lost)| Self {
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
}
