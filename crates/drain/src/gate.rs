//! The state machine: its inputs, its outputs, and the pass that leads from one to the other.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use sluice_model::{Commit, Destination, Name, Origin};

use crate::action::{Action, Pass, RequestId};
use crate::blocker::Blocker;
use crate::confirm::PeerRequest;
use crate::local_fallback::Arrivals;
use crate::node::{NodeState, WatchProgress};
use crate::peers::{NodeStatus, PeerUpdate, Peers};
use crate::probers::{Probe, Probers};
use crate::protocol::{Answer, LONG_POLL, NodeName, Question};
use crate::release::{DrainState, Observations};
use crate::request::{DrainRequest, MAX_FORWARDS, Outcome, Release};
use crate::wakeups::{Topic, Wakeups};

/// How many requests of peers may wait at once. Further ones are answered without waiting.
const MAX_LONG_POLLS: usize = 256;
/// The wait before a hook is forwarded again after a failure.
const FORWARD_RETRY: Duration = Duration::from_millis(25);

/// The gate's settings.
pub struct Config {
    /// This node's name.
    pub node_name: NodeName,
    /// The Service whose endpoints are the peers; `None` if there are no other nodes to ask.
    pub peers: Option<Name>,
    /// `--drain-unprobed-wait`.
    pub unprobed_wait: Duration,
    /// How many HTTP requests to peers may be under way at once.
    pub max_peer_requests: usize,
}

/// One node's drain gate. It holds this node's hooks, and answers the questions of other nodes.
///
/// A driver repeats these steps:
///
/// 1. Pass every input that is ready to its `handle_*` method. Each takes the current time.
/// 2. Call [`Self::poll_action`] until it returns `None`, and carry out each action. A result may
///    be passed in between two calls.
/// 3. Wait for the next input. If [`Self::poll_timeout`] comes first, call [`Self::handle_timeout`].
///
/// Nothing is decided before step 2, so an input takes effect on every request that has not been
/// answered yet. A batch of inputs costs one check of each request that it can affect.
pub struct DrainGate {
    node_name: NodeName,
    seen: Observations,
    hooks: BTreeMap<RequestId, DrainState>,
    peer_requests: BTreeMap<RequestId, PeerRequest>,
    wakeups: Wakeups,
    has_successor: bool,
    now: Instant,
    has_new_input: bool,
    changed_hooks: BTreeSet<RequestId>,
    actions: VecDeque<Action>,
    timeout: Option<Instant>,
}

impl DrainGate {
    /// A gate that has seen no commit.
    pub fn new(config: Config, now: Instant) -> Self {
        let Config { node_name, peers, unprobed_wait, max_peer_requests } = config;
        let seen = Observations {
            node: NodeState::default(),
            peers: Peers::new(peers, node_name.clone(), max_peer_requests),
            probers: Probers::new(unprobed_wait, now),
            arrivals: Arrivals::default(),
        };
        Self {
            node_name,
            seen,
            hooks: BTreeMap::new(),
            peer_requests: BTreeMap::new(),
            wakeups: Wakeups::default(),
            has_successor: false,
            now,
            has_new_input: false,
            changed_hooks: BTreeSet::new(),
            actions: VecDeque::new(),
            timeout: None,
        }
    }

    /// A preStop hook has come. It ends with [`Action::Release`] or [`Action::Forward`].
    pub fn handle_drain_request(&mut self, id: RequestId, request: DrainRequest, now: Instant) {
        let state = DrainState::new(request, self.input(now), now);
        self.hooks.insert(id, state);
        self.wakeups.wake(id);
    }

    /// A peer's request has come. It ends with [`Action::AnswerPeer`].
    pub fn handle_peer_request(&mut self, id: RequestId, questions: Vec<Question>, now: Instant) {
        self.input(now);
        let deadline =
            if self.peer_requests.len() < MAX_LONG_POLLS { now + LONG_POLL } else { now };
        self.peer_requests.insert(id, PeerRequest::new(questions, deadline));
        self.wakeups.wake(id);
    }

    /// The caller of a hook or of a peer's request no longer waits for the gate.
    pub fn handle_request_closed(&mut self, id: RequestId, now: Instant) {
        self.input(now);
        self.wakeups.remove(id);
        self.peer_requests.remove(&id);
        if let Some(hook) = self.hooks.remove(&id) {
            hook.withdraw_questions(&mut self.seen.peers);
            self.changed_hooks.insert(id);
        }
    }

    /// Every commit must be passed in, in order.
    pub fn handle_commit(&mut self, commit: &Commit, now: Instant) {
        let node = &mut self.input(now).node;
        let (was_written, earlier) = (node.is_written, node.versions);
        let (services, keys) = node.apply(commit);
        let (reached, received) = (node.versions.reached, node.watch.received);
        let is_relisted = commit.versions.lists != earlier.lists;
        if commit.origin != Origin::Updated || !was_written || is_relisted {
            self.wakeups.wake_all();
        }
        self.seen.probers.apply(commit, now);
        let topics =
            services.iter().cloned().map(Topic::Service).chain(keys.into_iter().map(Topic::Pod));
        topics.for_each(|topic| self.wakeups.notify(topic));
        self.wakeups.notify_versions(0..=reached.max(received));
        // A hook that was woken earlier may have endpoints that it has not subscribed to yet.
        for id in self.wakeups.due() {
            let Some(hook) = self.hooks.get_mut(&id) else { continue };
            let was_unnamed = hook.pod.is_none();
            if is_relisted {
                hook.forget_versions(earlier.reached, &mut self.seen);
            }
            hook.follow((!is_relisted).then_some(&services), &mut self.seen, now);
            self.changed_hooks.extend((was_unnamed && hook.pod.is_some()).then_some(id));
        }
    }

    /// Another instance may write the rules after the commit `sequence`. Until a later commit that
    /// this instance has written, the gate confirms nothing and releases hooks only by timeout.
    pub fn handle_writing_stopped(&mut self, sequence: u64, now: Instant) {
        if self.seen.node.is_written && self.seen.node.sequence <= sequence {
            self.input(now).node.is_written = false;
            self.wakeups.wake_all();
        }
    }

    /// Whether another instance has taken over the rules and the gate's port. It then sees the
    /// probes, the commits and the conntrack cleanups, so hooks are forwarded to it.
    pub fn handle_successor(&mut self, has_successor: bool, now: Instant) {
        self.input(now);
        if mem::replace(&mut self.has_successor, has_successor) != has_successor {
            self.wakeups.wake_all();
        }
    }

    /// No instance has answered an [`Action::Forward`], so the hook is this gate's again.
    pub fn handle_forward_failed(&mut self, id: RequestId, now: Instant) {
        self.input(now);
        self.hooks.entry(id).and_modify(|it| it.forward_at = Some(now + FORWARD_RETRY));
        self.wakeups.wake(id);
    }

    /// The watches of the API server have come this far.
    pub fn handle_watch_progress(&mut self, progress: WatchProgress, now: Instant) {
        let old = mem::replace(&mut self.input(now).node.watch, progress);
        if progress != (WatchProgress { received: progress.received, ..old }) {
            self.wakeups.wake_all();
        }
        self.wakeups.notify_versions(old.received.saturating_add(1)..=progress.received);
    }

    /// The UDP flows that the commits up to `sequence` have made stale are deleted.
    pub fn handle_udp_cleanup(&mut self, sequence: u64, now: Instant) {
        if self.seen.node.udp_cleaned != sequence {
            self.input(now).node.udp_cleaned = sequence;
            self.wakeups.notify(Topic::UdpCleanup);
        }
    }

    /// These are the node's own addresses, whose probes say nothing about load balancers.
    pub fn handle_node_addresses(&mut self, addresses: BTreeSet<IpAddr>, now: Instant) {
        self.input(now).probers.own_addresses = addresses;
        self.wakeups.wake_all();
    }

    /// A health port has answered a request.
    pub fn handle_probe(&mut self, probe: Probe, now: Instant) {
        self.wakeups.notify(Topic::Probes(probe.service.clone()));
        self.input(now).probers.record(probe, now);
    }

    /// The health port of `service` has answered requests that the driver had no room to queue.
    pub fn handle_missed_probes(&mut self, service: Name, now: Instant) {
        self.wakeups.notify(Topic::Probes(service.clone()));
        self.input(now).probers.record_missed(service, now);
    }

    /// The slices of the peers have changed.
    pub fn handle_peer_update(&mut self, update: PeerUpdate, now: Instant) {
        self.input(now).peers.handle_update(update, now);
    }

    /// The result of [`Action::AskPeer`], which is `None` if the request failed, or the answer to an
    /// [`Action::SendDatagram`].
    pub fn handle_peer_answer(&mut self, id: RequestId, answer: Option<&Answer>, now: Instant) {
        self.input(now).peers.handle_answer(id, answer, now);
    }

    /// Every [`Action::SendDatagram`] so far has been carried out.
    pub fn handle_datagrams_sent(&mut self, now: Instant) {
        self.input(now).peers.handle_datagrams_sent();
    }

    /// The result of [`Action::LookUpNode`].
    pub fn handle_node_status(&mut self, node: NodeName, status: NodeStatus, now: Instant) {
        self.input(now).peers.handle_node_status(node, status, now);
    }

    /// The result of [`Action::ReadArrivals`]: the age of each frontend's last new connection, which
    /// is [`Duration::MAX`] if none is recorded. `None` if the read failed.
    pub fn handle_arrivals(&mut self, ages: Option<BTreeMap<Destination, Duration>>, now: Instant) {
        self.input(now).arrivals = Arrivals { read_at: Some(now), ages };
    }

    /// The result of [`Action::CountConnections`]; `None` if the count failed.
    pub fn handle_connection_count(&mut self, id: RequestId, open: Option<usize>, now: Instant) {
        self.input(now);
        self.hooks.entry(id).and_modify(|it| it.end_count(open));
        self.wakeups.wake(id);
    }

    /// Time has passed. It does no harm to call this early.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.input(now);
    }

    /// The next thing to do.
    pub fn poll_action(&mut self) -> Option<Action> {
        if self.actions.is_empty() && mem::take(&mut self.has_new_input) {
            self.decide();
        }
        self.actions.pop_front()
    }

    /// When to call [`Self::handle_timeout`], once [`Self::poll_action`] has returned `None`.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    /// The hooks that are held, in the order of their IDs.
    pub fn pending(&self) -> impl Iterator<Item = (RequestId, &DrainState)> {
        self.hooks.iter().map(|(id, hook)| (*id, hook))
    }

    /// A hook, while it is held.
    pub fn hook(&self, id: RequestId) -> Option<&DrainState> {
        self.hooks.get(&id)
    }

    /// Whether no hook and no peer is waiting for an answer.
    pub fn is_idle(&self) -> bool {
        self.hooks.is_empty() && self.peer_requests.is_empty()
    }

    fn input(&mut self, now: Instant) -> &mut Observations {
        (self.now, self.has_new_input) = (self.now.max(now), true);
        &mut self.seen
    }

    fn decide(&mut self) {
        let mut pass = Pass::new(self.now);
        if self.seen.peers.poll_changed(self.now) {
            self.wakeups.notify(Topic::Peers);
        }
        let mut must_read_arrivals = false;
        for id in self.wakeups.take_due(self.now) {
            let is_waiting =
                self.decide_hook(id, &mut pass) || self.decide_peer_request(id, &mut pass);
            let (topics, timeout) = (mem::take(&mut pass.topics), pass.timeout.take());
            match is_waiting {
                true => self.wakeups.subscribe(id, topics, timeout),
                false => self.wakeups.remove(id),
            }
            // The reading comes at once, and the next pass decides with it.
            if mem::take(&mut pass.must_read_arrivals) {
                must_read_arrivals = true;
                self.wakeups.wake(id);
            }
        }
        self.seen.peers.advance(&mut pass, &mut self.actions);
        self.seen.node.expire_selections(&mut pass);

        if !self.changed_hooks.is_empty() {
            self.actions.push_front(Action::HooksChanged(mem::take(&mut self.changed_hooks)));
        }
        self.actions.extend(pass.slices_to_sync.map(Action::SyncSlices));
        self.actions.extend(pass.udp_cleanup.map(Action::PrioritizeUdpCleanup));
        self.actions.extend(must_read_arrivals.then_some(Action::ReadArrivals(pass.frontends)));
        self.timeout = pass.timeout.into_iter().chain(self.wakeups.next_timeout()).min();
    }

    /// Returns whether `id` is a peer's request that waits on.
    fn decide_peer_request(&mut self, id: RequestId, pass: &mut Pass) -> bool {
        let Some(request) = self.peer_requests.get_mut(&id) else { return false };
        let Some(confirmed) = request.check(&mut self.seen.node, pass) else { return true };
        let (node, vanished) = (self.node_name.clone(), self.seen.peers.directory.vanished());
        self.actions.push_back(Action::AnswerPeer(id, Answer { node, confirmed, vanished }));
        self.peer_requests.remove(&id);
        false
    }

    /// Returns whether `id` is a hook that is still held.
    fn decide_hook(&mut self, id: RequestId, pass: &mut Pass) -> bool {
        let Some(hook) = self.hooks.get_mut(&id) else { return false };
        pass.topics = hook.topics();
        let Some(forward_at) = hook.forward_at else { return true };
        // If the port is still this instance's, a forwarded hook comes back to it.
        let may_forward = self.has_successor && hook.request.forwards < MAX_FORWARDS;
        if may_forward && !pass.is_before(forward_at) {
            let remainder = hook.remainder(&self.seen, pass.now);
            self.actions.push_back(Action::Forward(id, remainder));
            (hook.forward_at, hook.blockers) = (None, vec![Blocker::Forwarded]);
            self.changed_hooks.insert(id);
            return true;
        }
        let (outcome, blockers) = match hook.check(&self.seen, pass) {
            _ if pass.must_read_arrivals => return true,
            Ok(outcome) => (outcome, Vec::new()),
            Err(blockers)
                if pass.is_before(hook.started + hook.timeout(&self.seen.probers, pass.now)) =>
            {
                self.changed_hooks.extend((hook.blockers != blockers).then_some(id));
                hook.blockers = blockers;
                self.actions.extend(hook.begin_count().map(|it| Action::CountConnections(id, it)));
                return true;
            }
            Err(blockers) => (Outcome::Timeout, blockers),
        };
        let held_by = blockers.iter().map(ToString::to_string).collect();
        let waited_seconds = (pass.now - hook.started).as_secs_f64();
        let reason = (outcome == Outcome::Unconfirmed).then(|| hook.doubt());
        let release = Release { outcome, reason, held_by, waited_seconds };
        self.actions.push_back(Action::Release(id, hook.request.address, hook.pod.take(), release));
        hook.withdraw_questions(&mut self.seen.peers);
        self.hooks.remove(&id);
        self.changed_hooks.insert(id);
        false
    }
}
