//! One held hook, and its conditions.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use sluice_model::{Backend, LocalEndpoint, Name, Plan, Pod, Standing};
use tokio::sync::watch;

use super::hold::Hold;
use super::hook::Hook;
use super::interim::Awaited;
use super::peers::Ticket;
use super::protocol::{MOST_QUESTIONS, Question};
use super::{Outcome, Parts};
use crate::serve::balancers::LastResort;
use crate::state::committed::Committed;

pub(super) struct Wait<'a> {
    parts: &'a Parts,
    hook: &'a Hook,
    started: Instant,
    committed: watch::Receiver<Committed>,
    pod: Option<Arc<Pod>>,
    /// Every endpoint that the pod has been since the hook came. One may have left its slice.
    endpoints: BTreeMap<(Name, Backend), Endpoint>,
    /// The version of the slices as of which that holds.
    version: u64,
    /// How far the watch had come when the time to settle ran out.
    settled_at: Option<u64>,
    /// Since when only open connections have held the hook.
    closing_since: Option<super::interim::OpenCount>,
}

#[derive(Default)]
struct Endpoint {
    /// `None` until the first commit has been followed.
    basis: Option<Basis>,
    standing: Standing,
    last_resort: Option<LastResort>,
    /// Asked of the peers for as long as this node has given the endpoint up.
    ticket: Option<Ticket>,
    /// The sweep for the commit that gave it its standing.
    sweep: Awaited,
}

/// The plan that an endpoint's standing comes from.
struct Basis {
    /// `None` if the Service is gone.
    plan: Option<Arc<Plan>>,
    /// It is not in force: the kernel keeps older rules.
    is_refused: bool,
}

impl Basis {
    fn of(service: &Name, state: &Committed) -> Self {
        let refused = state.refused.get(service);
        Self { plan: refused.or(state.plans.get(service)).cloned(), is_refused: refused.is_some() }
    }

    fn is_same(&self, other: &Self) -> bool {
        self.plan.as_ref().map(Arc::as_ptr) == other.plan.as_ref().map(Arc::as_ptr)
            && self.is_refused == other.is_refused
    }
}

impl Endpoint {
    fn is_refused(&self) -> bool {
        self.basis.as_ref().is_some_and(|it| it.is_refused)
    }
}

impl<'a> Wait<'a> {
    pub(super) fn new(parts: &'a Parts, hook: &'a Hook, started: Instant) -> Self {
        let mut committed = parts.committed.clone();
        committed.mark_changed();
        let known = |it: &Question| ((it.service.clone(), it.backend), Endpoint::default());
        Self {
            parts,
            hook,
            started,
            committed,
            pod: None,
            endpoints: hook.known.iter().map(known).collect(),
            version: hook.known_as_of(),
            settled_at: None,
            closing_since: None,
        }
    }

    pub(super) fn pod(&self) -> Option<&Pod> {
        self.pod.as_deref()
    }

    /// For messages.
    pub(super) fn subject(&self) -> String {
        match &self.pod {
            Some(pod) => format!("Pod {}", pod.name),
            None => format!("the pod at {}", self.hook.address),
        }
    }

    /// The pod's endpoints, for an instance that takes the hook over. Those that it could find by
    /// itself come last.
    pub(super) fn known(&mut self) -> Vec<Question> {
        self.follow_commit();
        let mut endpoints = Vec::from_iter(&self.endpoints);
        endpoints.sort_by_key(|(_, it)| it.standing.live);
        let question = |((service, backend), _): (&(Name, Backend), _)| Question {
            version: self.version,
            service: service.clone(),
            backend: *backend,
        };
        endpoints.into_iter().take(MOST_QUESTIONS).map(question).collect()
    }

    /// The outcome, or all that stands in its way.
    pub(super) fn check(&mut self, now: Instant) -> Result<Outcome, Vec<Hold>> {
        // The instance that passed the hook on may have been ahead of this one.
        let is_behind = !self.parts.has_reached(self.hook.known_as_of());
        self.follow_commit();
        // The hook may well come before the slices change.
        let unmarked = self.endpoints.values().all(|it| it.standing.live);
        let mut holds = Vec::from_iter((!self.parts.is_written()).then_some(Hold::NoRules));
        if !unmarked {
            holds.extend(is_behind.then_some(Hold::Behind));
            self.endpoints.iter().for_each(|(key, it)| holds.extend(self.holds(key, it)));
            holds.extend(self.local_holds(now));
        } else if now - self.started < self.hook.settle {
            let first = self.endpoints.keys().next();
            holds.push(first.map_or(Hold::NotListed, |(it, _)| Hold::NotTerminating(it.clone())));
        } else {
            holds.extend(self.doubt());
        }
        holds.extend((now - self.started < self.hook.min).then_some(Hold::Minimum));
        if self.hook.flows_closed && !unmarked && holds.is_empty() {
            holds.extend(self.open_connections());
        } else {
            self.closing_since = None;
        }
        if holds.is_empty() {
            return Ok(if unmarked { Outcome::Unconfirmed } else { Outcome::Drained });
        }
        let mut distinct = Vec::new();
        for hold in holds {
            if !distinct.contains(&hold) {
                distinct.push(hold);
            }
        }
        Err(distinct)
    }

    fn holds(&self, (service, _): &(Name, Backend), endpoint: &Endpoint) -> Vec<Hold> {
        let Some(ticket) = &endpoint.ticket else {
            let hold = match endpoint.standing {
                Standing { live: true, .. } => Hold::NotTerminating,
                _ if endpoint.is_refused() => Hold::Refused,
                Standing { published: true, .. } => Hold::Published,
                _ => Hold::Chosen,
            };
            return vec![hold(service.clone())];
        };
        ticket.hold().into_iter().chain(self.udp_flows(service, endpoint)).collect()
    }

    fn udp_flows(&self, service: &Name, endpoint: &Endpoint) -> Option<Hold> {
        // An instance that is not in charge has yet to order its first sweep.
        let plan = endpoint.basis.as_ref()?.plan.as_ref().filter(|_| self.parts.is_written())?;
        let moved = self.parts.udp_follows(plan, &endpoint.sweep);
        (!moved).then(|| Hold::UdpFlows(service.clone()))
    }

    /// Only a count that began after new connections had ceased is final.
    fn open_connections(&mut self) -> Option<Hold> {
        let backends = Vec::from_iter(BTreeSet::from_iter(self.endpoints.keys().map(|it| it.1)));
        let open = self.parts.open(backends, self.closing_since.get_or_insert_default());
        (open != Some(0)).then_some(Hold::Connections(open))
    }

    /// What stands in the way where this node still chooses the pod under a Local policy.
    fn local_holds(&self, now: Instant) -> impl Iterator<Item = Hold> {
        self.endpoints.iter().filter_map(move |((service, _), endpoint)| {
            let delay = self.parts.balancers.delay(service, endpoint.last_resort.as_ref()?, now)?;
            Some(Hold::Local(service.clone(), delay))
        })
    }

    /// Why the pod might be terminating although the rules do not have it so.
    fn doubt(&mut self) -> Option<Hold> {
        if self.parts.store.stale_since().is_some() {
            self.settled_at = None;
            return Some(Hold::Stale);
        }
        let version = *self.settled_at.get_or_insert_with(|| self.parts.received());
        // A commit since this check began may be the very one that marks it.
        let current =
            self.parts.has_reached(version) && !self.committed.has_changed().unwrap_or(false);
        (!current).then_some(Hold::Behind)
    }

    fn follow_commit(&mut self) {
        if !self.committed.has_changed().unwrap_or(false) {
            return;
        }
        let (hook, state) = (self.hook, self.committed.borrow_and_update());
        let refused = Vec::from_iter(
            state
                .refused
                .iter()
                .map(|it| (it.0, sluice_model::SelectedPlan::new(it.1.clone()).local_endpoints())),
        );
        let local = || {
            let services = state.local.iter().chain(refused.iter().map(|(name, all)| (*name, all)));
            services.flat_map(|(name, all)| all.iter().map(move |it| (name, it)))
        };
        let is_named = |it: &LocalEndpoint| {
            it.backend.address == hook.address
                && hook.port.is_none_or(|port| port == it.backend.port)
        };
        if self.pod.is_none() {
            self.pod = local().filter(|(_, it)| is_named(it)).find_map(|(_, it)| it.pod.clone());
        }
        // The pod is what ties its other family and its other ports to the hook.
        let is_ours = |it: &LocalEndpoint| is_named(it) || it.pod.is_some() && it.pod == self.pod;
        for (service, endpoint) in local().filter(|(_, it)| is_ours(it)) {
            self.endpoints.entry((service.clone(), endpoint.backend)).or_default();
        }
        let bases = Vec::from_iter(self.endpoints.keys().map(|it| Basis::of(&it.0, &state)));
        let version = state.versions.changed.max(hook.known_as_of());
        drop(state);
        self.version = version;

        for (((service, backend), endpoint), basis) in self.endpoints.iter_mut().zip(bases) {
            if endpoint.basis.as_ref().is_some_and(|it| it.is_same(&basis)) {
                continue;
            }
            let standing = basis
                .plan
                .as_ref()
                .map(|it| sluice_model::SelectedPlan::new(it.clone()).standing(*backend))
                .unwrap_or_default();
            let ask = || {
                let question = Question { version, service: service.clone(), backend: *backend };
                self.parts.peers.ask(question)
            };
            let ticket = endpoint.ticket.take();
            let is_given_up =
                !(basis.is_refused || standing.live || standing.published || standing.cluster);
            let ticket = is_given_up.then(|| ticket.unwrap_or_else(ask));
            let last_resort =
                (basis.plan.as_ref().filter(|_| !basis.is_refused)).and_then(|plan| {
                    LastResort::of(
                        &sluice_model::SelectedPlan::new(plan.clone()),
                        *backend,
                        endpoint.last_resort.as_ref(),
                    )
                });
            let sweep = if standing == endpoint.standing && !basis.is_refused {
                endpoint.sweep.clone()
            } else {
                Awaited::default()
            };
            *endpoint = Endpoint { basis: Some(basis), standing, last_resort, ticket, sweep };
        }
    }
}
