//! The first stage of choosing an endpoint: which of a Service port's endpoints the API objects make
//! eligible. Ready ones come first, and terminating ones that still serve are the fallback.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::{Conditions, Family, Place, PodId, ServicePort, Slice, SplitGroup, Weighting};

/// Where a connection ends up. Smaller than a `SocketAddr`, and there is one for each endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Backend {
    /// The endpoint's address.
    pub address: IpAddr,
    /// The port that its slice gives, or [`Backend::SAME_PORT`].
    pub port: u16,
}

impl Backend {
    /// The port of the endpoints of a port range, where a connection keeps the port that it asked for.
    pub const SAME_PORT: u16 = 0;

    /// The endpoint at `address`, for a port range.
    pub fn of_range(address: IpAddr) -> Self {
        Self { address, port: Self::SAME_PORT }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        SocketAddr::new(self.address, self.port).fmt(f)
    }
}

/// An endpoint that a Service port could use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    /// Its address and port.
    pub backend: Backend,
    /// The pod behind it.
    pub pod: PodId,
    /// Its state.
    pub conditions: Conditions,
    /// Where it runs.
    pub node: Place,
    /// Which nodes it is meant for.
    pub node_hint: Place,
    /// Which zones it is meant for; `Here` is this node's zone.
    pub zone_hint: Place,
    /// What decides its share. The selection does not read it.
    pub weighting: Weighting,
}

/// Why a [`Selection`] holds what it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// All ready endpoints in scope.
    Ready,
    /// The ready endpoints that are hinted for this node.
    NodeHints,
    /// The ready endpoints that are hinted for this node's zone.
    ZoneHints,
    /// None in scope is ready, so these are terminating but still serve.
    Terminating,
    /// None in scope can serve.
    Nothing,
}

/// The endpoints in use under one policy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selection {
    /// Sorted and distinct.
    pub backends: Vec<Backend>,
    /// Why these.
    pub basis: Basis,
}

impl Selection {
    /// Whether `backend` is selected.
    pub fn contains(&self, backend: Backend) -> bool {
        self.backends.binary_search(&backend).is_ok()
    }

    /// The choice under the Cluster policy.
    pub(crate) fn cluster(candidates: &[Candidate]) -> Self {
        let ready = candidates.iter().filter(|candidate| candidate.conditions.ready);
        let by_hint = |basis, hint: fn(&Candidate) -> Place| {
            let complete = ready.clone().all(|candidate| hint(candidate) != Place::Unstated);
            let ours = ready.clone().filter(|candidate| hint(candidate) == Place::Here);
            complete.then(|| Self::of(basis, ours)).flatten()
        };
        by_hint(Basis::NodeHints, |candidate| candidate.node_hint)
            .or_else(|| by_hint(Basis::ZoneHints, |candidate| candidate.zone_hint))
            .unwrap_or_else(|| Self::ready_or_terminating(candidates.iter()))
    }

    /// The choice under the Local policy. Hints play no part.
    pub(crate) fn local(candidates: &[Candidate]) -> Self {
        Self::ready_or_terminating(candidates.iter().filter(|it| it.node == Place::Here))
    }

    fn ready_or_terminating<'a>(scope: impl Iterator<Item = &'a Candidate> + Clone) -> Self {
        let draining = |it: &&Candidate| it.conditions.serving && it.conditions.terminating;
        Self::of(Basis::Ready, scope.clone().filter(|it| it.conditions.ready))
            .or_else(|| Self::of(Basis::Terminating, scope.filter(draining)))
            .unwrap_or(Self { backends: Vec::new(), basis: Basis::Nothing })
    }

    fn of<'a>(basis: Basis, chosen: impl Iterator<Item = &'a Candidate>) -> Option<Self> {
        let backends: Vec<_> = chosen.map(|candidate| candidate.backend).collect();
        (!backends.is_empty()).then_some(Self { backends, basis })
    }
}

/// The endpoints that `slices` offer for `port`, sorted, and each address and port once. Every
/// endpoint is offered for a port range.
pub(crate) fn candidates(
    slices: &[Arc<Slice>],
    family: Family,
    port: &ServicePort,
    zone: Option<&str>,
    split: &[SplitGroup],
) -> Vec<Candidate> {
    let mut all = Vec::new();
    for slice in slices.iter().filter(|slice| slice.family == family) {
        let zone_hint = |index: u8| match slice.zone_hints.get(usize::from(index)) {
            Some(zones) if zones.iter().any(|hinted| Some(&**hinted) == zone) => Place::Here,
            Some(_) => Place::Elsewhere,
            None => Place::Unstated,
        };
        let is_range = port.last_port.is_some();
        let joined = slice.ports.joined_to(port).filter(|_| !is_range);
        for offered in joined.map(|it| it.port.get()).chain(is_range.then_some(Backend::SAME_PORT))
        {
            let grouped = slice.endpoints.iter().zip(slice.pod_names.groups(split));
            all.extend(grouped.map(|(endpoint, group)| Candidate {
                backend: Backend { address: endpoint.address, port: offered },
                weighting: Weighting { group, weight: slice.weight, ..Weighting::default() },
                pod: endpoint.pod,
                conditions: endpoint.conditions,
                node: endpoint.node,
                node_hint: endpoint.node_hint,
                zone_hint: endpoint.zone_hint.map_or(Place::Unstated, zone_hint),
            }));
        }
    }
    // An address that has passed to a new pod is listed twice for a while, and the live copy is the
    // true one. The other fields only make the choice independent of the slices' order.
    let precedence = |it: &Candidate| {
        let Conditions { ready, serving, terminating } = it.conditions;
        let places =
            [it.node, it.node_hint, it.zone_hint].map(|place| (place != Place::Here, place as u8));
        (terminating, !ready, !serving, places, it.pod, it.weighting)
    };
    all.sort_unstable_by(|a, b| {
        a.backend.cmp(&b.backend).then_with(|| precedence(a).cmp(&precedence(b)))
    });
    all.dedup_by_key(|candidate| candidate.backend);
    all
}

#[cfg(test)]
mod tests;
