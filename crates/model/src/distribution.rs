//! The second stage of choosing an endpoint: how new connections are shared among the selected ones.
//!
//! The [`Selection`] is a fact about the cluster, and every decision about correctness reads it:
//! the drain gate, the health ports, reject or drop. What this node has observed belongs here,
//! where it cannot make an endpoint look drained.

pub mod hashing;
mod weights;

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use self::hashing::Groups;
use self::weights::Weights;
use crate::balancing::basis_points;
use crate::{
    Backend, Balance, Candidate, Health, Place, Policy, PortPlan, Protocol, Selection, SplitGroup,
    Weighting,
};

/// The endpoints that get new connections, and their shares. It is never empty.
#[derive(Clone, Debug)]
pub struct Distribution {
    backends: Vec<Backend>,
    weights: Weights,
    groups: Groups,
    balance: Balance,
    most_hashed_slots: usize,
    /// It is costly, and most readers have no use for it.
    hash_table: OnceLock<Arc<[Backend]>>,
    /// Where an attempt goes next that an endpoint with known trouble has failed. `None` if failover
    /// is off, or the protocol has no handshake to repeat.
    retries: Option<Vec<(Backend, Backend)>>,
    /// The next best endpoint, if only one has a share.
    standby: Option<Backend>,
}

/// Which endpoints get connections when those of the ranks before cannot.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Selected,
    /// Topology hints keep it out of the selection.
    Ready,
    /// One of the above, but its weight or its group's part is 0.
    Weightless,
    Terminating,
}

impl Distribution {
    /// Sorted and distinct.
    pub fn backends(&self) -> &[Backend] {
        &self.backends
    }

    /// Whether `backend` has a share.
    pub fn contains(&self, backend: Backend) -> bool {
        self.backends.binary_search(&backend).is_ok()
    }

    /// Whether there is another endpoint to turn to when one fails.
    pub fn has_choice(&self) -> bool {
        self.backends.len() > 1 || self.standby.is_some()
    }

    /// How a connection is matched with an endpoint. A lone endpoint needs no hashing.
    pub fn balance(&self) -> Balance {
        if self.backends.len() > 1 { self.balance } else { Balance::Random }
    }

    /// The part of the new connections that each of the [`backends`](Self::backends) should get.
    pub fn shares(&self) -> Vec<f64> {
        self.weights.fractions()
    }

    /// In how many slots each must be, for a random draw among the slots to give it that share.
    pub fn slot_counts(&self) -> Vec<usize> {
        self.weights.slot_counts()
    }

    /// The endpoint for each [slot](hashing::slot) that a client can have; `None` without hashing.
    pub fn hash_table(&self) -> Option<&Arc<[Backend]>> {
        let build = || {
            let weights = self.weights.values();
            hashing::table(&self.backends, &weights, &self.groups, self.most_hashed_slots).into()
        };
        (self.balance() != Balance::Random).then(|| self.hash_table.get_or_init(build))
    }

    /// The endpoint that the rules give to `client`; `None` without hashing.
    pub fn hashed(&self, client: SocketAddr) -> Option<Backend> {
        let table = self.hash_table()?;
        Some(table[hashing::slot(self.balance, client, table.len())])
    }

    /// The endpoint for a connection from `client`, given a random number.
    pub fn choose(&self, client: SocketAddr, random: u64) -> Backend {
        self.hashed(client).unwrap_or_else(|| self.backends[self.weights.draw(random)])
    }

    /// A failed attempt is repeated on one endpoint, `order[0]`. These are the exceptions, as pairs
    /// of the endpoint that failed and the one to try, and `order[0]` is always among them unless
    /// there is nothing else to try. `order` holds the slots, in any arrangement.
    pub fn alternatives(&self, order: &[Backend]) -> Vec<(Backend, Backend)> {
        let (Some(retries), Some(&first)) = (&self.retries, order.first()) else {
            return Vec::new();
        };
        let mut pairs = retries.clone();
        if pairs.iter().all(|(failed, _)| *failed != first) {
            let other = order.iter().chain(&self.backends).copied().find(|&it| it != first);
            pairs.extend(other.or(self.standby).map(|next| (first, next)));
        }
        pairs
    }

    /// The endpoint to try after `failed`, if there is one.
    pub fn after(&self, failed: Backend) -> Option<Backend> {
        self.retries.as_ref()?;
        let exception = self.alternatives(&self.backends).into_iter().find(|it| it.0 == failed);
        exception.map(|it| it.1).or(Some(self.backends[0])).filter(|&next| next != failed)
    }
}

impl PortPlan {
    /// The shares under `policy`; `None` if no endpoint is selected.
    ///
    /// Ejected endpoints get none. If that leaves nothing of the selection, the endpoints of the next
    /// [`Rank`] are used. If all are ejected, ejection counts for nothing. The endpoints that remain
    /// are then [weighted](Weights::new).
    pub fn distribution(&self, policy: Policy) -> Option<Distribution> {
        let selection = self.selection(policy);
        if selection.backends.is_empty() {
            return None;
        }
        let is_weighted = !self.split().is_empty()
            || self.candidates.iter().any(|it| it.weighting != Weighting::default());
        let backends = if is_weighted || self.health.is_some() || !self.unreachable.is_empty() {
            let healthy = self.best(policy, |it| !self.is_ejected(it));
            if healthy.is_empty() { self.best(policy, |_| true) } else { healthy }
        } else {
            selection.backends.clone()
        };
        let (weights, groups) = if is_weighted {
            let listed = backends.iter().filter_map(|&it| self.candidate(it));
            let listed = Vec::from_iter(listed.map(|it| it.weighting));
            (Weights::new(&listed, self.split()), Groups::new(&listed, self.split()))
        } else {
            (Weights::Equal(backends.len()), Groups::ONE)
        };
        let is_retried = self.has_failover && self.port.protocol == Protocol::Tcp;
        let retries = is_retried.then(|| self.directed_retries(policy));
        let standby = if let [only] = backends[..] { self.standby(policy, only) } else { None };
        let (balance, hash_table) = (self.balance, OnceLock::new());
        Some(Distribution {
            backends,
            weights,
            groups,
            balance,
            most_hashed_slots: self.most_hashed_slots,
            hash_table,
            retries,
            standby,
        })
    }

    /// The groups of its Service's `sluice/split`.
    pub(crate) fn split(&self) -> &[SplitGroup] {
        self.balancing.as_ref().map_or(&[], |it| &it.split)
    }

    /// Whether `candidate` is to get connections only if no other endpoint can.
    pub(crate) fn is_weightless(&self, candidate: &Candidate) -> bool {
        let Weighting { group, weight, .. } = candidate.weighting;
        weight == 0 || basis_points(self.split(), group) == 0
    }

    /// Whether this is a port range, and a declared port has found `candidate` to be out of reach.
    pub(crate) fn is_unreachable(&self, candidate: &Candidate) -> bool {
        self.unreachable.binary_search(&candidate.backend.address).is_ok()
    }

    fn is_ejected(&self, candidate: &Candidate) -> bool {
        self.health_of(candidate).and_then(Health::ejection).is_some()
            || self.is_unreachable(candidate)
    }

    /// What this node has observed of `candidate`.
    pub fn health_of(&self, candidate: &Candidate) -> Option<Health> {
        self.health.as_ref()?.of(candidate)
    }

    /// The endpoints that this node has observed something of.
    pub fn observed(&self) -> impl Iterator<Item = (&Candidate, Health)> {
        let backends = self.health.iter().flat_map(|health| health.0.keys());
        let listed = backends.filter_map(|&backend| self.candidate(backend));
        listed.filter_map(|candidate| Some((candidate, self.health_of(candidate)?)))
    }

    /// The endpoints that get connections although they have not been seen to recover.
    pub fn on_trial(&self) -> Vec<Backend> {
        let policies =
            [Policy::Cluster, Policy::Local].into_iter().filter(|_| self.health.is_some());
        let shares = Vec::from_iter(policies.filter_map(|it| self.distribution(it)));
        let is_on_trial = |(it, health): &(&Candidate, Health)| {
            *health == Health::OnTrial
                || health.ejection().is_some()
                    && shares.iter().any(|shares| shares.contains(it.backend))
        };
        self.observed().filter(is_on_trial).map(|(it, _)| it.backend).collect()
    }

    /// Whether every selected endpoint under `policy` is ejected.
    pub fn is_exhausted(&self, policy: Policy) -> bool {
        let selection = self.selection(policy);
        let ejected = self
            .observed()
            .filter(|(it, health)| health.ejection().is_some() && selection.contains(it.backend));
        !selection.backends.is_empty() && ejected.count() == selection.backends.len()
    }

    /// The endpoints that the policy allows, each with its rank.
    fn ranked(&self, policy: Policy) -> impl Iterator<Item = (Rank, &Candidate)> + Clone {
        let selection = self.selection(policy);
        let in_scope = move |it: &&Candidate| policy == Policy::Cluster || it.node == Place::Here;
        self.candidates.iter().filter(in_scope).filter_map(|it| {
            let (is_selected, state) = (selection.contains(it.backend), it.conditions);
            let rank = match () {
                () if (is_selected || state.ready) && self.is_weightless(it) => Rank::Weightless,
                () if is_selected => Rank::Selected,
                () if state.ready => Rank::Ready,
                () if state.serving && state.terminating => Rank::Terminating,
                () => return None,
            };
            Some((rank, it))
        })
    }

    /// Those of the best rank, among the endpoints that are `wanted`. Weightless ones come last in
    /// each rank.
    fn best(&self, policy: Policy, wanted: impl Fn(&Candidate) -> bool) -> Vec<Backend> {
        let usable = (self.ranked(policy).filter(|(_, it)| wanted(it)))
            .map(|(rank, it)| ((rank, self.is_weightless(it)), it));
        let best = usable.clone().map(|(rank, _)| rank).min();
        usable.filter(|(rank, _)| Some(*rank) == best).map(|(_, it)| it.backend).collect()
    }

    fn directed_retries(&self, policy: Policy) -> Vec<(Backend, Backend)> {
        let mut failing =
            self.observed().filter(|(_, health)| *health != Health::Answering).peekable();
        if failing.peek().is_none() {
            return Vec::new();
        }
        // A terminating endpoint may have been told that it is drained, so any ready one comes first.
        let drawbacks =
            |it| self.candidate(it).map(|it| (!it.conditions.ready, self.is_weightless(it)));
        let groups = [Some(Health::Answering), None]
            .map(|of| self.best(policy, |it| self.health_of(it) == of));
        let best = groups.into_iter().filter(|it| !it.is_empty()).min_by_key(|it| drawbacks(it[0]));
        let targets = best.unwrap_or_default();
        failing.map(|(it, _)| it.backend).zip(targets.into_iter().cycle()).collect()
    }

    fn standby(&self, policy: Policy, only: Backend) -> Option<Backend> {
        let others = self.ranked(policy).filter(|(_, it)| it.backend != only);
        let listed =
            others.min_by_key(|&(rank, it)| (self.is_ejected(it), rank)).map(|(_, it)| it.backend);
        let upcoming = || match policy {
            Policy::Cluster => Selection::cluster(&self.upcoming),
            Policy::Local => Selection::local(&self.upcoming),
        };
        upcoming().backends.into_iter().find(|&it| it != only).or(listed)
    }
}

#[cfg(test)]
mod share_tests;
#[cfg(test)]
mod tests;
