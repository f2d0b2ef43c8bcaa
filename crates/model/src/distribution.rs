//! The second stage of choosing an endpoint: how new connections are shared among the selected ones.
//!
//! The [`Selection`] is a fact about the cluster, and every decision about correctness reads it:
//! the drain gate, the health ports, reject or drop. What this node has observed belongs here,
//! where it cannot make an endpoint look drained.

use crate::{Backend, Candidate, Health, Place, Policy, PortPlan, Protocol, Selection};

/// The endpoints that get new connections, in equal shares. It is never empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Distribution {
    backends: Vec<Backend>,
    /// Where an attempt goes next that an endpoint with known trouble has failed. `None` if failover
    /// is off, or the protocol has no handshake to repeat.
    retries: Option<Vec<(Backend, Backend)>>,
    /// The next best endpoint, if only one has a share.
    standby: Option<Backend>,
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

    /// The endpoint for a connection, given a random number.
    pub fn choose(&self, random: usize) -> Backend {
        self.backends[random % self.backends.len()]
    }

    /// A failed attempt is repeated on one endpoint, `order[0]`. These are the exceptions, as pairs
    /// of the endpoint that failed and the one to try, and `order[0]` is always among them unless
    /// there is nothing else to try. `order` is any arrangement of the [`backends`](Self::backends).
    pub fn alternatives(&self, order: &[Backend]) -> Vec<(Backend, Backend)> {
        let (Some(retries), Some(&first)) = (&self.retries, order.first()) else {
            return Vec::new();
        };
        let mut pairs = retries.clone();
        if pairs.iter().all(|(failed, _)| *failed != first) {
            pairs.extend(order.get(1).copied().or(self.standby).map(|next| (first, next)));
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
    /// Ejected endpoints get none. If that leaves nothing of the selection, the other ready
    /// endpoints are next, and then the terminating ones that still serve. If those are ejected too,
    /// the selection is used as if none were.
    pub fn distribution(&self, policy: Policy) -> Option<Distribution> {
        let selection = self.selection(policy);
        if selection.backends.is_empty() {
            return None;
        }
        let backends = match self.health {
            Some(_) => self.best(policy, |it| it.is_none_or(|it| it.ejection().is_none())),
            None => Vec::new(),
        };
        let backends = if backends.is_empty() { selection.backends.clone() } else { backends };
        let is_retried = self.has_failover && self.port.protocol == Protocol::Tcp;
        let retries = is_retried.then(|| self.directed_retries(policy));
        let standby = if let [only] = backends[..] { self.standby(policy, only) } else { None };
        Some(Distribution { backends, retries, standby })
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

    /// The endpoints that the policy allows, each with its rank. A lower rank is preferred.
    fn ranked(&self, policy: Policy) -> impl Iterator<Item = (u8, &Candidate)> + Clone {
        let selection = self.selection(policy);
        let in_scope = move |it: &&Candidate| policy == Policy::Cluster || it.node == Place::Here;
        self.candidates.iter().filter(in_scope).filter_map(|it| match it.conditions {
            _ if selection.contains(it.backend) => Some((0, it)),
            conditions if conditions.ready => Some((1, it)),
            conditions if conditions.serving && conditions.terminating => Some((2, it)),
            _ => None,
        })
    }

    /// Those of the best rank, among the endpoints whose health is `wanted`.
    fn best(&self, policy: Policy, wanted: impl Fn(Option<Health>) -> bool) -> Vec<Backend> {
        let usable = self.ranked(policy).filter(|(_, it)| wanted(self.health_of(it)));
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
        let is_ready = |it| self.candidate(it).is_some_and(|it| it.conditions.ready);
        let groups = [Some(Health::Answering), None].map(|of| self.best(policy, |it| it == of));
        let best = groups.into_iter().filter(|it| !it.is_empty()).min_by_key(|it| !is_ready(it[0]));
        let targets = best.unwrap_or_default();
        failing.map(|(it, _)| it.backend).zip(targets.into_iter().cycle()).collect()
    }

    fn standby(&self, policy: Policy, only: Backend) -> Option<Backend> {
        let is_ejected = |it| self.health_of(it).is_some_and(|it| it.ejection().is_some());
        let others = self.ranked(policy).filter(|(_, it)| it.backend != only);
        let listed =
            others.min_by_key(|&(rank, it)| (is_ejected(it), rank)).map(|(_, it)| it.backend);
        let upcoming = || match policy {
            Policy::Cluster => Selection::cluster(&self.upcoming),
            Policy::Local => Selection::local(&self.upcoming),
        };
        upcoming().backends.into_iter().find(|&it| it != only).or(listed)
    }
}

#[cfg(test)]
mod tests;
