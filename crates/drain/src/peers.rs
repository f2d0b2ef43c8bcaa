//! Asks the other nodes whether they have stopped choosing an endpoint. Nothing is sent while no
//! question is open.
//!
//! HTTP asks a limited number of nodes at once. While more than that have yet to confirm, all of them
//! are sent a datagram first, and HTTP is left with those that do not answer it.

mod directory;
mod questions;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use sluice_model::Name;

use self::directory::MAX_VANISHED;
pub use self::directory::{Directory, PeerUpdate};
pub(crate) use self::questions::QuestionId;
use self::questions::{Batch, Questions, Transport};
use crate::action::{Action, Pass, RequestId};
use crate::blocker::{Blocker, PeerProblem};
use crate::protocol::{Answer, NodeName, Question, REQUEST_TIMEOUT};

/// The usual [`Config::max_peer_requests`](crate::Config::max_peer_requests).
pub const MAX_PEER_REQUESTS: usize = 128;
/// The wait before a round over the peers, which lets the questions of one rollout share requests.
/// A round's work grows with the peers, so each thousand of them adds as much again.
const ROUND_DELAY: Duration = Duration::from_millis(10);
/// HTTP takes a question over when datagrams have not advanced it for so many times that wait.
const DATAGRAM_PATIENCE: u32 = 8;
/// The least time between two requests to a peer that fails or confirms nothing.
const RETRY: Duration = Duration::from_millis(200);
/// Most peers confirm within this time, so that their Nodes are never looked up.
const LOOK_UP_AFTER: Duration = Duration::from_millis(200);
/// So many Nodes are looked up at once, as after the loss of a zone or a large scale-down.
const MAX_LOOK_UPS: usize = 16;
/// While many nodes have yet to confirm, the names in a message are refreshed this often.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// How many nodes a message names.
const MAX_NAMED: usize = 5;

/// What the API server says of a peer's Node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeStatus {
    /// It is Ready, or its state is unknown. Only such a node has to confirm.
    Ready,
    /// Its `Ready` condition is not `True`.
    NotReady,
    /// There is no such Node.
    Deleted,
}

#[derive(Default)]
pub(crate) struct Peers {
    /// The `--drain-peers` Service; `None` without a cluster, where there are no other nodes.
    service: Option<Name>,
    pub(crate) directory: Directory,
    last_id: u64,
    max_requests: usize,
    asking: Asking,
    /// The Nodes that have been looked up, and until when the result is believed.
    statuses: HashMap<NodeName, (NodeStatus, Instant)>,
    status_expiries: BTreeSet<(Instant, NodeName)>,
    look_ups: HashSet<NodeName>,
    last_confirmation: Option<Instant>,
}

/// What lasts only while a question is open.
#[derive(Default)]
struct Asking {
    questions: Questions,
    /// Those over HTTP.
    requests: HashMap<RequestId, Request>,
    /// The oldest first.
    datagrams: BTreeMap<RequestId, Request>,
    backoffs: HashMap<NodeName, Backoff>,
    /// The nodes that the current round over HTTP has yet to ask, the last first.
    round: Vec<usize>,
    next_round: Option<Instant>,
    next_datagram_round: Option<Instant>,
    /// A round of datagrams waits for the one before, so that questions share more of them the
    /// longer a round takes.
    is_sending_datagrams: bool,
    next_look_up: Option<Instant>,
    /// When the hooks are next told that the result of [`Peers::blocker`] may have changed.
    next_report: Option<Instant>,
}

struct Request {
    node: usize,
    batch: Batch,
    sent: Instant,
}

struct Backoff {
    until: Instant,
    has_failed: bool,
    /// Each failure moves on to the node's next address, which may be in the other family.
    failures: usize,
}

impl Peers {
    pub(crate) fn new(service: Option<Name>, own: NodeName, max_requests: usize) -> Self {
        Self { service, max_requests, directory: Directory::new(own), ..Self::default() }
    }

    /// The question is asked until it is withdrawn.
    pub(crate) fn ask(&mut self, question: Question, now: Instant) -> QuestionId {
        if !self.asking.questions.has_nodes() {
            self.directory
                .nodes()
                .for_each(|(node, _)| self.asking.questions.set_listed(node, true));
            for (node, (status, _)) in &self.statuses {
                self.asking.questions.set_exempt(node, *status != NodeStatus::Ready);
            }
        }
        self.last_id += 1;
        let id = QuestionId(self.last_id);
        self.asking.questions.insert(id, question, now);
        advance_to(&mut self.asking.next_look_up, now + LOOK_UP_AFTER);
        self.schedule_round(now, now);
        id
    }

    pub(crate) fn withdraw(&mut self, id: QuestionId) {
        self.asking.questions.remove(id);
    }

    /// `None` once every node that counts has confirmed.
    pub(crate) fn blocker(&self, id: QuestionId) -> Option<Blocker> {
        let service = self.service.as_ref()?;
        if !self.directory.is_known() {
            return Some(Blocker::PeersUnknown(service.clone()));
        }
        if self.directory.is_stale() {
            return Some(Blocker::PeersStale);
        }
        let problem = |node: &NodeName| match self.asking.backoffs.get(node) {
            _ if self.directory.addresses(node).is_empty() => PeerProblem::Vanished,
            Some(Backoff { has_failed: true, .. }) => PeerProblem::Unreachable,
            _ => PeerProblem::Lagging,
        };
        let awaited = self.asking.questions.awaited(id).take(MAX_NAMED);
        let mut nodes = Vec::from_iter(awaited.map(|node| (node.clone(), problem(node))));
        nodes.sort_by(|a, b| a.0.cmp(&b.0));
        (!nodes.is_empty()).then_some(Blocker::Peers(nodes))
    }

    /// Whether changes to the nodes must be passed to `questions`. Otherwise the next question reads
    /// them all.
    fn is_asking(&self) -> bool {
        !self.asking.questions.is_empty() || self.asking.questions.has_nodes()
    }

    pub(crate) fn handle_update(&mut self, update: PeerUpdate, now: Instant) {
        let new = self.directory.apply(update);
        if self.is_asking() {
            new.iter().for_each(|node| self.asking.questions.set_listed(node, true));
            self.schedule_round(now, now);
            self.asking.next_report = Some(now);
        }
    }

    pub(crate) fn handle_answer(&mut self, id: RequestId, answer: Option<&Answer>, now: Instant) {
        let request =
            self.asking.requests.remove(&id).or_else(|| self.asking.datagrams.remove(&id));
        let Some(Request { node, batch, sent }) = request else { return };
        let answer = answer.filter(|it| it.is_from(self.asking.questions.name(node)));
        let confirmed = answer.map_or(&[][..], |it| &it.confirmed);
        // These reports last only as long as the question, and are never passed on. So a node that
        // has left sluice for good is forgotten once those who saw it leave have restarted.
        let vanished = answer.iter().flat_map(|it| it.vanished.iter().take(MAX_VANISHED));
        let vanished = vanished.filter(|it| !self.directory.contains(it));
        let vanished = Vec::from_iter(vanished.map(|it| self.asking.questions.number(it)));
        let progress = self.asking.questions.end_request(node, &batch, confirmed, &vanished, now);

        let name = self.asking.questions.name(node);
        let earlier_failures = self.asking.backoffs.remove(name).map_or(0, |it| it.failures);
        if confirmed.is_empty() {
            let has_failed = answer.is_none();
            let failures = earlier_failures + usize::from(has_failed);
            self.asking
                .backoffs
                .insert(name.clone(), Backoff { until: sent + RETRY, has_failed, failures });
        } else {
            self.last_confirmation = Some(now);
        }
        if progress.must_ask_again {
            self.schedule_round(now, now);
        } else if (1..=self.max_requests).contains(&progress.fewest_remaining) {
            // The datagrams may have left few enough nodes for HTTP.
            let at = now + self.round_delay();
            advance_to(&mut self.asking.next_round, at);
        }
        // Only a node that has been looked up can be exempt.
        let may_be_complete = progress.fewest_remaining <= MAX_NAMED + self.statuses.len();
        advance_to(
            &mut self.asking.next_report,
            if may_be_complete { now } else { now + REPORT_INTERVAL },
        );
    }

    pub(crate) fn handle_datagrams_sent(&mut self) {
        self.asking.is_sending_datagrams = false;
    }

    pub(crate) fn handle_node_status(&mut self, node: NodeName, status: NodeStatus, now: Instant) {
        let is_forgotten = status == NodeStatus::Deleted && self.directory.forget(&node);
        if self.is_asking() {
            self.asking.questions.set_exempt(&node, status != NodeStatus::Ready);
            if is_forgotten {
                self.asking.questions.set_listed(&node, false);
            }
        }
        // An exemption lasts longer, so that a whole zone can be looked up before the first ends.
        let until = now + Duration::from_secs(if status == NodeStatus::Ready { 2 } else { 10 });
        if let Some((_, earlier)) = self.statuses.insert(node.clone(), (status, until)) {
            self.status_expiries.remove(&(earlier, node.clone()));
        }
        self.look_ups.remove(&node);
        self.status_expiries.insert((until, node));
        self.asking.next_report = Some(now);
    }

    /// Whether the hooks should call [`Self::blocker`] again. Call this first in each pass.
    pub(crate) fn poll_changed(&mut self, now: Instant) -> bool {
        while self.status_expiries.first().is_some_and(|(until, _)| *until <= now)
            && let Some((_, node)) = self.status_expiries.pop_first()
        {
            self.statuses.remove(&node);
            if self.is_asking() {
                self.asking.questions.set_exempt(&node, false);
                self.schedule_round(now, now);
                self.asking.next_report = Some(now);
            }
        }
        let has_changed = self.asking.next_report.take_if(|at| *at <= now).is_some();
        if has_changed {
            self.asking.next_look_up = Some(now);
        }
        has_changed
    }

    /// Starts the requests and the look-ups that are due.
    pub(crate) fn advance(&mut self, pass: &mut Pass, actions: &mut VecDeque<Action>) {
        if self.asking.questions.is_empty() {
            let Asking { requests, datagrams, .. } = mem::take(&mut self.asking);
            let has_requests = !requests.is_empty() || !datagrams.is_empty();
            actions.extend(has_requests.then_some(Action::CancelPeerRequests));
            return;
        }
        self.send_datagrams(pass, actions);
        self.send_requests(pass.now, actions);
        // An unfinished round goes on with the next answer. One that is overdue starts shortly.
        if self.asking.round.is_empty()
            && self.asking.next_round.is_some_and(|at| !pass.is_before(at))
        {
            pass.is_before(pass.now + ROUND_DELAY);
        }
        if self.asking.next_look_up.take_if(|at| *at <= pass.now).is_some() {
            for node in self.nodes_to_look_up(pass.now) {
                if self.look_ups.len() < MAX_LOOK_UPS && self.look_ups.insert(node.clone()) {
                    actions.push_back(Action::LookUpNode(node));
                }
            }
        }
        let expiry = self.status_expiries.first().map(|(until, _)| *until);
        let timers = [
            self.asking.next_datagram_round,
            self.asking.next_look_up,
            self.asking.next_report,
            expiry,
        ];
        timers.into_iter().flatten().for_each(|at| _ = pass.is_before(at));
    }

    fn send_datagrams(&mut self, pass: &mut Pass, actions: &mut VecDeque<Action>) {
        let now = pass.now;
        // An unanswered datagram says nothing of the node, whose UDP port may be closed.
        while let Some(oldest) = self.asking.datagrams.first_entry()
            && !pass.is_before(oldest.get().sent + REQUEST_TIMEOUT)
        {
            let Request { node, batch, .. } = oldest.remove();
            self.asking.questions.end_request(node, &batch, &[], &[], now);
            self.schedule_round(now, now);
        }
        if self.asking.is_sending_datagrams
            || self.asking.next_datagram_round.take_if(|at| *at <= now).is_none()
        {
            return;
        }
        for node in self.asking.questions.unconfirmed(|_, remaining| remaining > self.max_requests)
        {
            let Some(address) = self.address_if_due(node, now) else { continue };
            for batch in self.asking.questions.begin_requests(node, Transport::Datagram) {
                let id = self.next_request_id();
                actions.push_back(Action::SendDatagram(id, address, batch.text.clone()));
                self.asking.datagrams.insert(id, Request { node, batch, sent: now });
                self.asking.is_sending_datagrams = true;
            }
        }
    }

    fn send_requests(&mut self, now: Instant, actions: &mut VecDeque<Action>) {
        if self.asking.round.is_empty() && self.asking.next_round.take_if(|at| *at <= now).is_some()
        {
            let patience = self.round_delay() * DATAGRAM_PATIENCE;
            self.asking.round = self.asking.questions.unconfirmed(|progressed, remaining| {
                let must_wait = remaining > self.max_requests && now < progressed + patience;
                if must_wait {
                    advance_to(&mut self.asking.next_round, progressed + patience);
                }
                !must_wait
            });
        }
        while self.asking.requests.len() < self.max_requests
            && let Some(node) = self.asking.round.pop()
        {
            let Some(address) = self.address_if_due(node, now) else { continue };
            for batch in self.asking.questions.begin_requests(node, Transport::Http) {
                if batch.is_full() {
                    self.schedule_round(now, now);
                }
                let (id, name) = (self.next_request_id(), self.asking.questions.name(node).clone());
                actions.push_back(Action::AskPeer(id, name, address, batch.text.clone()));
                self.asking.requests.insert(id, Request { node, batch, sent: now });
            }
        }
    }

    /// One Ready node is enough to hold a question, so at first only one is looked up. Once one has
    /// been found to be gone, so are those after it that have failed or vanished.
    fn nodes_to_look_up(&mut self, now: Instant) -> Vec<NodeName> {
        // A round over thousands of nodes takes a while, although none of them is late.
        let is_in_round = !self.asking.round.is_empty() || !self.asking.datagrams.is_empty();
        let stalls_at = self.last_confirmation.filter(|_| is_in_round);
        let stalls_at = stalls_at.map_or(now, |at| at + LOOK_UP_AFTER);
        let has_vanished = |node: &NodeName| self.directory.addresses(node).is_empty();
        for (id, since) in self.asking.questions.iter() {
            let mut awaited = self.asking.questions.awaited(id);
            let Some(first) = awaited.next() else { continue };
            let has_problem = self.asking.backoffs.contains_key(first) || has_vanished(first);
            let due = (since + LOOK_UP_AFTER).max(if has_problem { now } else { stalls_at });
            if now < due {
                advance_to(&mut self.asking.next_look_up, due);
            } else if !self.statuses.contains_key(first) {
                let is_one_gone = self.statuses.values().any(|it| it.0 != NodeStatus::Ready);
                let may_be_gone = |node: &&NodeName| {
                    let has_failed =
                        self.asking.backoffs.get(*node).is_some_and(|it| it.has_failed);
                    (has_failed || has_vanished(node)) && !self.statuses.contains_key(*node)
                };
                let others = awaited.take(if is_one_gone { MAX_LOOK_UPS } else { 0 });
                return [first].into_iter().chain(others.filter(may_be_gone)).cloned().collect();
            }
        }
        Vec::new()
    }

    /// `None` if `node` has no address, or is to be asked later.
    fn address_if_due(&mut self, node: usize, now: Instant) -> Option<IpAddr> {
        let name = self.asking.questions.name(node);
        let (until, failures) =
            self.asking.backoffs.get(name).map_or((now, 0), |it| (it.until, it.failures));
        let addresses = self.directory.addresses(name);
        let address = addresses[failures.checked_rem(addresses.len())?];
        if now < until {
            self.schedule_round(until, now);
        }
        (until <= now).then_some(address)
    }

    fn next_request_id(&mut self) -> RequestId {
        self.last_id += 1;
        RequestId(self.last_id)
    }

    fn schedule_round(&mut self, earliest: Instant, now: Instant) {
        let at = earliest.max(now + self.round_delay());
        advance_to(&mut self.asking.next_round, at);
        advance_to(&mut self.asking.next_datagram_round, at);
    }

    fn round_delay(&self) -> Duration {
        ROUND_DELAY * (1 + u32::try_from(self.directory.nodes().len() / 1000).unwrap_or(0))
    }
}

/// Sets `timer` to `at`, unless it is set to an earlier time.
fn advance_to(timer: &mut Option<Instant>, at: Instant) {
    *timer = Some(timer.map_or(at, |it| it.min(at)));
}
