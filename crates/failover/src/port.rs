//! What is known of the endpoints of one Service port.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{
    Backend, Candidate, Destination, Ejection, FailureCause, Health, Place, Plan, PodId, Policy,
    PortHealth, Protocol,
};

use crate::{Action, Observations, PortId, Probe};

/// How long an endpoint that has answered is remembered, unless it has just been ejected.
const REMEMBER_ANSWER: Duration = Duration::from_secs(5);
/// An endpoint that is ejected again within this time of its return is flapping.
pub(crate) const FLAP_WINDOW: Duration = Duration::from_secs(60);
/// Retries are spread over so many of the endpoints that have answered.
const MOST_ANSWERING: usize = 8;
/// So many probes may be under way, each of which takes a socket. Others wait for their turn.
pub(crate) const MOST_PROBES: usize = 512;

pub(crate) struct Port {
    pub(crate) id: PortId,
    pub(crate) plan: Arc<Plan>,
    /// The endpoints that are ready, or terminating and still serving. Sorted.
    pub(crate) members: Vec<Member>,
    pub(crate) by_pin: HashMap<u32, Backend>,
    /// Only for the members that have been in doubt.
    pub(crate) records: BTreeMap<Backend, Record>,
    /// When any member last answered a client or a probe.
    pub(crate) last_answer: Option<Instant>,
    /// When a member on another node last answered a probe.
    pub(crate) last_remote_probe: Option<Instant>,
    pub(crate) last_survey: Option<Instant>,
    /// How many members have been sampled.
    pub(crate) sampled: u32,
    /// No record is due before this.
    pub(crate) wake_at: Option<Instant>,
    pub(crate) published: Arc<PortHealth>,
}

#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub(crate) backend: Backend,
    pub(crate) pod: PodId,
    pub(crate) is_local: bool,
    /// Whether it gets connections while nothing fails.
    is_selected: bool,
}

pub(crate) struct Record {
    pub(crate) member: Member,
    pub(crate) state: State,
    pub(crate) wake_at: Instant,
    pub(crate) next_probe: Instant,
    /// When it last answered a client or a probe.
    pub(crate) last_answer: Option<Instant>,
    /// When its last ejection ended.
    pub(crate) returned_at: Option<Instant>,
    /// How many ejections in a row have followed a return within the [`FLAP_WINDOW`].
    pub(crate) flaps: u32,
}

pub(crate) enum State {
    Healthy,
    Suspect(Suspicion),
    Ejected(Episode),
    /// It has had its share again since then, and no connection to it has been reported.
    OnTrial(Episode, Instant),
    /// A trial connection has gone to it, which must be answered by then.
    AwaitingTrial(Episode, Instant),
}

pub(crate) struct Suspicion {
    pub(crate) cause: FailureCause,
    pub(crate) since: Instant,
    /// Any answer from then on clears it.
    pub(crate) cleared_from: Instant,
    /// When silence has lasted long enough.
    pub(crate) decide_at: Instant,
    /// It is not ejected before then, because its siblings have been failing as well, or because
    /// its answers may have been missed.
    pub(crate) not_before: Instant,
    /// When its answers were last read.
    pub(crate) read_at: Instant,
    pub(crate) expires_at: Instant,
    /// Some of the flows that it has failed. There are none if it is probed only as a sibling.
    pub(crate) flows: Vec<(SocketAddr, Destination)>,
    /// When the rules saw the first of those failures, and the last.
    pub(crate) reported: Option<(Instant, Instant)>,
    pub(crate) probes_sent: u32,
    /// The reset or ICMP error that a probe has met.
    pub(crate) probe_error: Option<FailureCause>,
    /// Whether a probe has failed or is overdue. Until then no rule is changed.
    pub(crate) is_confirmed: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Episode {
    pub(crate) ejection: Ejection,
    /// Whether this node's probes are known to reach it when it is well.
    pub(crate) trusts_probes: bool,
    /// How many signs of recovery it has given in a row.
    pub(crate) answers: u32,
    pub(crate) failed_trials: u32,
}

/// What a step of the state machine works with.
pub(crate) struct Context<'a> {
    pub(crate) now: Instant,
    pub(crate) observations: &'a mut dyn Observations,
    pub(crate) actions: &'a mut VecDeque<Action>,
    /// How many more records there may be, over all ports.
    pub(crate) room: usize,
    /// How many probes are under way, over all ports.
    pub(crate) probes: &'a mut usize,
    /// Set when an endpoint on another node is reachable again, to the time of its ejection.
    pub(crate) ended_outage: &'a mut Option<Instant>,
}

impl Port {
    pub(crate) fn new(id: PortId, plan: Arc<Plan>, pin: fn(Backend) -> u32) -> Self {
        let mut port = Self {
            id,
            plan: plan.clone(),
            members: Vec::new(),
            by_pin: HashMap::new(),
            records: BTreeMap::new(),
            last_answer: None,
            last_remote_probe: None,
            last_survey: None,
            sampled: 0,
            wake_at: None,
            published: Arc::default(),
        };
        port.follow(Some(plan), pin);
        port
    }

    /// Takes in the Service's latest plan. A record ends with its endpoint, or when its address
    /// passes to another pod.
    pub(crate) fn follow(&mut self, plan: Option<Arc<Plan>>, pin: fn(Backend) -> u32) {
        let port = plan.as_ref().and_then(|it| it.select_port(self.id.key));
        let members = port.iter().filter(|it| it.has_failover).flat_map(|port| {
            let serves = |it: &&Candidate| {
                it.conditions.ready || it.conditions.serving && it.conditions.terminating
            };
            port.candidates.iter().filter(serves).map(|it| Member {
                backend: it.backend,
                pod: it.pod,
                is_local: it.node == Place::Here,
                is_selected: port.selection(Policy::Cluster).contains(it.backend),
            })
        });
        self.members = members.collect();
        self.by_pin = self.members.iter().map(|it| (pin(it.backend), it.backend)).collect();
        let members = &self.members;
        self.records.retain(|&backend, record| {
            let same = find(members, backend).filter(|it| it.pod == record.member.pod);
            same.inspect(|&it| record.member = it).is_some()
        });
        self.plan = plan.unwrap_or_else(|| self.plan.clone());
    }

    pub(crate) fn is_tcp(&self) -> bool {
        self.id.key.protocol == Protocol::Tcp
    }

    /// Takes the record of `backend` out, or makes one if there is room. [`Self::put`] it back.
    pub(crate) fn take(&mut self, backend: Backend, context: &mut Context<'_>) -> Option<Record> {
        self.records.remove(&backend).or_else(|| {
            let member = find(&self.members, backend)?;
            context.room = context.room.checked_sub(1)?;
            Some(Record::new(member, context.now))
        })
    }

    pub(crate) fn put(&mut self, record: Record) {
        self.wake_at = Some(self.wake_at.map_or(record.wake_at, |it| it.min(record.wake_at)));
        self.records.insert(record.member.backend, record);
    }

    /// When `backend` last answered a client, if the rules still remember it.
    pub(crate) fn read_answer(
        &mut self,
        backend: Backend,
        context: &mut Context<'_>,
    ) -> Option<Instant> {
        let age = context.observations.last_answer(self.id.key.protocol, backend)?;
        let answer = context.now.checked_sub(age);
        self.last_answer = self.last_answer.max(answer);
        answer
    }

    /// Sends a probe if one is due, and returns whether it has. The next one is then due after `pause`.
    pub(crate) fn probe(
        &self,
        record: &mut Record,
        pause: Duration,
        context: &mut Context<'_>,
    ) -> bool {
        let is_due =
            self.is_tcp() && record.next_probe <= context.now && *context.probes < MOST_PROBES;
        if is_due {
            *context.probes += 1;
            let (port, backend) = (self.id.clone(), record.member.backend);
            context.actions.push_back(Action::Probe(Probe { port, backend, started: context.now }));
            record.next_probe = context.now + pause;
        }
        is_due
    }

    /// What the rules must know.
    pub(crate) fn health(&self) -> PortHealth {
        let failing = self.records.values().filter_map(|record| {
            let health = match &record.state {
                State::Suspect(it) if it.is_confirmed => Health::Suspect,
                State::Healthy | State::Suspect(_) => return None,
                State::Ejected(it) => Health::Ejected(it.ejection),
                State::OnTrial(..) => Health::OnTrial,
                State::AwaitingTrial(it, _) => Health::AwaitingTrial(it.ejection),
            };
            Some((record.member.backend, (record.member.pod, health)))
        });
        let mut health = BTreeMap::from_iter(failing);
        if self.is_tcp() && !health.is_empty() {
            // A Local policy can use only those on this node, so they must not be crowded out.
            let answering = [true, false].into_iter().flat_map(|it| self.answering(it));
            health.extend(answering.map(|it| (it.backend, (it.pod, Health::Answering))));
        }
        PortHealth(health)
    }

    /// Some of the healthy members, on this node or on others, that were the last to answer.
    fn answering(&self, is_local: bool) -> impl Iterator<Item = Member> {
        let latest = self.answers(is_local).map(|(_, at)| at).max();
        let recent =
            self.answers(is_local).filter(move |&(_, at)| Some(at + REMEMBER_ANSWER) > latest);
        let mut members = Vec::from_iter(recent.map(|(member, _)| member));
        members.sort_by_key(|it| !it.is_selected);
        members.into_iter().take(MOST_ANSWERING)
    }

    fn answers(&self, is_local: bool) -> impl Iterator<Item = (Member, Instant)> {
        let healthy = self.records.values().filter(|it| match &it.state {
            State::Healthy => true,
            // It is only being probed as a sibling.
            State::Suspect(it) => it.flows.is_empty() && !it.is_confirmed,
            _ => false,
        });
        let here = healthy.filter(move |it| it.member.is_local == is_local);
        here.filter_map(|it| Some((it.member, it.last_answer?)))
    }

    /// Whether some member is known to answer, so that retries have a place to go.
    pub(crate) fn has_answering(&self) -> bool {
        [true, false].into_iter().any(|it| self.answers(it).next().is_some())
    }

    /// Whether it has siblings, and every one of them is known to fail.
    pub(crate) fn is_last_hope(&self, backend: Backend) -> bool {
        let fails = |record: &&Record| match &record.state {
            State::Suspect(it) => it.probe_error == Some(FailureCause::Refused),
            State::Ejected(_) => true,
            _ => false,
        };
        let siblings = self.records.values().filter(|it| it.member.backend != backend);
        self.members.len() > 1 && siblings.filter(fails).count() + 1 >= self.members.len()
    }

    /// Whether a healthy record, which has been taken out, is the last sign of where retries should
    /// go. Without it they could go to a dead endpoint that no client has met yet.
    pub(crate) fn needs(&self, record: &Record) -> bool {
        self.is_tcp()
            && record.last_answer.is_some()
            && self.records.values().any(|it| !matches!(it.state, State::Healthy))
            && self.answers(record.member.is_local).all(|(_, at)| Some(at) < record.last_answer)
    }
}

impl Record {
    pub(crate) fn new(member: Member, now: Instant) -> Self {
        let (state, last_answer, returned_at) = (State::Healthy, None, None);
        Self { member, state, wake_at: now, next_probe: now, last_answer, returned_at, flaps: 0 }
    }

    /// It is no longer in doubt, and will be forgotten.
    pub(crate) fn set_healthy(&mut self, now: Instant) {
        let flap_ends = self.returned_at.map(|it| it + FLAP_WINDOW);
        (self.state, self.next_probe) = (State::Healthy, now);
        self.wake_at = flap_ends.unwrap_or(now).max(now + REMEMBER_ANSWER);
    }
}

fn find(members: &[Member], backend: Backend) -> Option<Member> {
    Some(members[members.binary_search_by_key(&backend, |it| it.backend).ok()?])
}
