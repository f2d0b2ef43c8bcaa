//! The state machine's inputs and timers.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Backend, FailureCause, Plan, PortHealth};

use crate::ejection::TCP_WAIT;
use crate::port::{Context, Episode, Port, Record, State};
use crate::stalled::StalledAttempts;
use crate::{Action, Attempt, Failure, Observations, PortId, Probe, ProbeOutcome};

/// So many endpoints can be in doubt at once. Each port counts. Reports about others are ignored.
pub const MAX_ENDPOINTS: usize = 16_384;
/// Timers of one port that are closer than this fire together.
const GRANULARITY: Duration = Duration::from_millis(20);
/// An attempt to an ejected endpoint gets this long, since it may be in use for want of another.
const EJECTED_WAIT: Duration = Duration::from_millis(200);
/// The return of an endpoint makes others due at most once in this time.
const OUTAGE_END_PERIOD: Duration = Duration::from_secs(5);

/// A bound on the detector's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// [`MAX_ENDPOINTS`]: no further endpoint is ejected.
    Endpoints,
    /// [`MAX_ATTEMPTS`](crate::MAX_ATTEMPTS): further attempts wait for their endpoint's ejection.
    Attempts,
}

/// Decides which endpoints are ejected.
///
/// Call the `handle_*` methods as things happen, and [`handle_timeout`](Self::handle_timeout) at the
/// time that [`poll_timeout`](Self::poll_timeout) names. After any of them, call
/// [`poll_action`](Self::poll_action) until it returns `None`. A detector that has had no report
/// for a while sets no timer.
pub struct Detector {
    pin: fn(Backend) -> u32,
    ports: BTreeMap<PortId, Port>,
    /// The ports whose health may differ from what has been published.
    touched: BTreeSet<PortId>,
    records: usize,
    probes: usize,
    /// When the return of an endpoint last made others due.
    last_outage_end: Option<Instant>,
    stalled: StalledAttempts,
    actions: VecDeque<Action>,
}

impl Detector {
    /// `pin` gives the number by which reports name an endpoint.
    pub fn new(pin: fn(Backend) -> u32) -> Self {
        let (ports, touched, last_outage_end, stalled, actions) = Default::default();
        Self { pin, ports, touched, records: 0, probes: 0, last_outage_end, stalled, actions }
    }

    /// The limit that makes it ignore reports, if one does.
    pub fn limit_reached(&self) -> Option<Limit> {
        let endpoints = (self.records >= MAX_ENDPOINTS).then_some(Limit::Endpoints);
        endpoints.or(self.stalled.is_full().then_some(Limit::Attempts))
    }

    /// Goes on with the ejections in `health`, which another detector has published.
    pub fn adopt(&mut self, id: &PortId, plan: Arc<Plan>, health: Arc<PortHealth>, now: Instant) {
        let mut port = Port::new(id.clone(), plan, self.pin);
        for member in port.members.clone() {
            let observed = health.0.get(&member.backend).filter(|(pod, _)| *pod == member.pod);
            let Some(ejection) = observed.and_then(|(_, it)| it.ejection()) else { continue };
            let episode = Episode { ejection, trusts_probes: false, answers: 0, failed_trials: 0 };
            port.put(Record { state: State::Ejected(episode), ..Record::new(member, now) });
        }
        (port.published, port.wake_at) = (health, Some(now));
        self.records += port.records.len();
        self.ports.insert(id.clone(), port);
    }

    /// Takes in a report from the rules.
    pub fn handle_failure(
        &mut self,
        failure: &Failure,
        observations: &mut dyn Observations,
        now: Instant,
    ) {
        let id = &failure.port;
        if !self.ports.contains_key(id) {
            let Some(plan) = observations.plan(&id.service) else { return };
            self.ports.insert(id.clone(), Port::new(id.clone(), plan, self.pin));
        }
        let mut stalled = None;
        self.step(id, observations, now, |port, context| {
            let Some(&backend) = port.by_pin.get(&failure.pin) else { return };
            let Some(mut record) = port.take(backend, context) else { return };
            let wait = match (failure.cause, &record.state) {
                // The reset has ended the conntrack entry.
                (FailureCause::Refused, _) => None,
                (FailureCause::Unreachable, _) => Some(Duration::ZERO),
                (FailureCause::Unanswered, State::Ejected(_)) => Some(EJECTED_WAIT),
                (FailureCause::Unanswered, _) => Some(TCP_WAIT),
            };
            stalled = wait.filter(|_| port.is_tcp()).map(|wait| (backend, failure.at + wait));
            match record.state {
                State::Healthy | State::Suspect(_) => port.suspect(&mut record, failure, context),
                _ => port.follow_trial(&mut record, failure, context),
            }
            port.put(record);
        });
        if let Some((backend, at)) = stalled {
            let Failure { client, destination, .. } = *failure;
            self.stalled.add(Attempt { client, destination, backend }, id, at, failure.cause);
        }
    }

    /// Takes in a report about a port range, whose endpoint is at `address`. The attempt is given to
    /// another endpoint, but none is ejected, because one port says nothing of a range's others.
    pub fn handle_range_failure(&mut self, failure: &Failure, address: IpAddr) {
        let Failure { client, destination, cause, at, .. } = *failure;
        let wait = match cause {
            FailureCause::Refused => return,
            FailureCause::Unreachable => Duration::ZERO,
            FailureCause::Unanswered => TCP_WAIT,
        };
        let backend = Backend { address, port: destination.port };
        self.stalled.add(Attempt { client, destination, backend }, &failure.port, at + wait, cause);
    }

    /// Takes in the outcome of a probe.
    pub fn handle_probe(
        &mut self,
        probe: &Probe,
        outcome: ProbeOutcome,
        observations: &mut dyn Observations,
        now: Instant,
    ) {
        self.probes = self.probes.saturating_sub(1);
        self.step(&probe.port, observations, now, |port, context| {
            let Some(mut record) = port.records.remove(&probe.backend) else { return };
            match outcome {
                Ok(()) => note_answer(port, &mut record, now),
                // A later probe has been answered meanwhile.
                Err(_) if record.last_answer > Some(probe.started) => {}
                Err(cause) => match &mut record.state {
                    State::Suspect(it) if cause != FailureCause::Unanswered => {
                        it.probe_error = Some(cause)
                    }
                    State::Ejected(it) => it.answers = 0,
                    _ => {}
                },
            }
            advance(port, record, context);
        });
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, observations: &mut dyn Observations, now: Instant) {
        let due = self.ports.values().filter(|port| port.wake_at.is_none_or(|at| at <= now));
        for id in Vec::from_iter(due.map(|port| port.id.clone())) {
            self.step(&id, observations, now, |port, context| {
                let due = port.records.values().filter(|record| record.wake_at <= now);
                for backend in Vec::from_iter(due.map(|record| record.member.backend)) {
                    port.records
                        .remove(&backend)
                        .into_iter()
                        .for_each(|it| advance(port, it, context));
                }
                port.wake_at =
                    port.records.values().map(|it| it.wake_at.max(now + GRANULARITY)).min();
            });
        }
        while let Some((id, attempt, cause)) = self.stalled.pop_due(now) {
            // Packet loss must not move a client that is pinned to a healthy endpoint. And an endpoint
            // that may only be slow is better than one that is known to fail.
            let must_stay = self.ports.get(&id).is_some_and(|port| {
                let state = port.records.get(&attempt.backend).map(|it| &it.state);
                let is_pinned = port.plan.service.affinity.is_some()
                    && state.is_none_or(|it| matches!(it, State::Healthy));
                let is_ejected = matches!(state, Some(State::Ejected(_)));
                cause == FailureCause::Unanswered
                    && (is_pinned || !is_ejected && port.is_last_hope(attempt.backend))
            });
            self.actions.extend((!must_stay).then_some(Action::Reassign(attempt)));
        }
    }

    /// When to call [`handle_timeout`](Self::handle_timeout).
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.ports.values().filter_map(|port| port.wake_at).chain(self.stalled.next()).min()
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        // Routing comes first, so that a repeated SYN finds it in place.
        while let Some(id) = self.touched.pop_first() {
            let Some(port) = self.ports.get_mut(&id) else { continue };
            let health = Arc::new(port.health());
            let is_news = health != port.published;
            port.published = health.clone();
            if port.records.is_empty() {
                self.ports.remove(&id);
            }
            if is_news {
                return Some(Action::Publish(id, health));
            }
        }
        self.actions.pop_front()
    }

    /// Runs `step` on a port that has been brought up to date with its Service.
    fn step(
        &mut self,
        id: &PortId,
        observations: &mut dyn Observations,
        now: Instant,
        step: impl FnOnce(&mut Port, &mut Context<'_>),
    ) {
        let Some(port) = self.ports.get_mut(id) else { return };
        let others = self.records - port.records.len();
        let plan = observations.plan(&id.service);
        if plan.as_ref().is_none_or(|it| !it.has_same_objects(&port.plan)) {
            port.follow(plan, self.pin);
        }
        let room = MAX_ENDPOINTS.saturating_sub(others + port.records.len());
        let mut ended_outage = None;
        step(
            port,
            &mut Context {
                now,
                observations,
                actions: &mut self.actions,
                room,
                probes: &mut self.probes,
                ended_outage: &mut ended_outage,
            },
        );
        self.records = others + port.records.len();
        self.touched.insert(id.clone());
        if let Some(since) = ended_outage
            && self.last_outage_end.is_none_or(|it| it + OUTAGE_END_PERIOD <= now)
        {
            self.last_outage_end = Some(now);
            self.ports.values_mut().for_each(|port| port.end_outage(since, now));
        }
    }
}

/// Moves a record on, and puts it back unless it is to be forgotten.
fn advance(port: &mut Port, mut record: Record, context: &mut Context<'_>) {
    match record.state {
        State::Healthy if context.now < record.wake_at => {}
        State::Healthy if port.needs(&record) => record.set_healthy(context.now),
        State::Healthy => return,
        State::Suspect(_) => port.judge(&mut record, context),
        _ => port.recover(&mut record, context),
    }
    port.put(record);
}

fn note_answer(port: &mut Port, record: &mut Record, now: Instant) {
    if port.last_answer.is_none_or(|it| it + GRANULARITY < now) {
        // These may be waiting only for a sibling to answer.
        let suspects = port
            .records
            .values_mut()
            .filter(|it| matches!(&it.state, State::Suspect(it) if it.probe_error.is_some()));
        suspects.for_each(|it| it.wake_at = now);
        port.wake_at = Some(now);
    }
    (port.last_answer, record.last_answer) = (Some(now), Some(now));
    port.last_remote_probe = port.last_remote_probe.max((!record.member.is_local).then_some(now));
    match &mut record.state {
        State::Healthy | State::Suspect(_) => record.set_healthy(now),
        State::Ejected(it) | State::OnTrial(it, _) | State::AwaitingTrial(it, _) => {
            it.answers = it.answers.saturating_add(1);
            // The second probe need not wait for its turn.
            if it.answers == 1 {
                record.next_probe = record.next_probe.min(now + EJECTED_WAIT);
            }
        }
    }
}
