//! Which Service has a destination that several ask for. Port ranges are settled port by port.

use crate::{Destination, Family, FrontendIndex, Name, Service};

/// Every Service's claims. The outcome depends on the objects alone, not on the order in which they
/// arrive, so it is the same on every node.
#[derive(Debug, Default)]
pub(crate) struct Claims {
    /// Sorted, so the first claim wins.
    by_destination: FrontendIndex<Box<[Claim]>>,
}

/// The order of the fields is the order of precedence.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Claim {
    /// A ClusterIP was allocated to its Service; anyone can write down any other address.
    not_cluster_ip: bool,
    created: i64,
    service: Name,
}

impl Claims {
    /// Replaces the claims of `name`, and returns the other Services that this may affect.
    pub(crate) fn replace(
        &mut self,
        name: &Name,
        old: Option<&Service>,
        new: Option<&Service>,
    ) -> Vec<Name> {
        let mut rivals = Vec::new();
        let withdrawn = old.into_iter().flat_map(|old| claims(name, old)).map(|(to, _)| (to, None));
        let made =
            new.into_iter().flat_map(|new| claims(name, new)).map(|(to, claim)| (to, Some(claim)));
        for (destination, claim) in withdrawn.chain(made) {
            let mut all = self.by_destination.remove(&destination).unwrap_or_default().into_vec();
            all.retain(|other| other.service != *name);
            // Of the others only the first can win, before or after.
            rivals.extend(all.first().map(|other| other.service.clone()));
            let overlapping = self.overlapping(destination).flat_map(|(_, claims)| claims);
            rivals
                .extend(overlapping.filter(|it| it.service != *name).map(|it| it.service.clone()));
            all.extend(claim);
            all.sort();
            if !all.is_empty() {
                self.by_destination.insert(destination, all.into());
            }
        }
        rivals
    }

    /// What others have won of the destinations of `service`, sorted, each with the winner.
    pub(crate) fn lost(&self, name: &Name, service: &Service) -> Vec<(Destination, &Name)> {
        let mut lost = Vec::new();
        for (to, claim) in claims(name, service) {
            let firsts = self.overlapping(to).filter_map(|(part, all)| Some((part, all.first()?)));
            lost.extend(firsts.filter(|(_, rival)| **rival < claim));
        }
        lost.sort_unstable();
        lost.dedup_by_key(|(part, _)| *part);
        lost.into_iter().map(|(part, winner)| (part, &winner.service)).collect()
    }

    /// The claims to any port of `to`, with the part of it that they are for.
    fn overlapping(&self, to: Destination) -> impl Iterator<Item = (Destination, &[Claim])> {
        self.by_destination.overlapping(to).map(|(part, (_, all))| (part, &**all))
    }
}

fn claims(name: &Name, service: &Service) -> impl Iterator<Item = (Destination, Claim)> {
    let frontends = Family::BOTH.into_iter().flat_map(|family| service.frontends(family));
    frontends.map(move |(it, _)| (it.destination, Claim::new(name, service, it.destination)))
}

impl Claim {
    pub(crate) fn new(name: &Name, service: &Service, to: Destination) -> Self {
        Self {
            not_cluster_ip: service.cluster_ips[Family::of(to.address)] != Some(to.address),
            created: service.created.map_or(i64::MAX, |time| time.as_second()),
            service: name.clone(),
        }
    }

    /// Why it comes before `loser`.
    pub(crate) fn advantage(&self, loser: &Self) -> &'static str {
        if self.not_cluster_ip != loser.not_cluster_ip {
            "the address is its ClusterIP"
        } else if self.created != loser.created {
            "it is older"
        } else {
            "it is as old, and its name sorts first"
        }
    }
}
