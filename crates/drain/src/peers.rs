//! Asks the other nodes whether they have stopped choosing an endpoint. Nothing is sent while no
//! question is open.

mod directory;
mod questions;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use sluice_model::Name;

use self::directory::MAX_VANISHED;
pub use self::directory::{Directory, PeerUpdate};
pub(crate) use self::questions::QuestionId;
use self::questions::{Batch, Questions};
use crate::action::{Action, Pass, RequestId};
use crate::blocker::{Blocker, PeerProblem};
use crate::protocol::{Answer, MAX_BATCH, NodeName, Question};

/// How many requests to peers may be under way at once.
pub const MAX_PEER_REQUESTS: usize = 128;
/// The wait before a round over the peers, which lets the questions of one rollout share requests.
/// A round's work grows with the peers, so each thousand of them adds as much again.
const ROUND_DELAY: Duration = Duration::from_millis(10);
/// The least time between two requests to a peer that fails or confirms nothing.
const RETRY: Duration = Duration::from_millis(200);
/// Most peers confirm within this time, so that their Nodes are never looked up.
const LOOK_UP_AFTER: Duration = Duration::from_millis(200);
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
    questions: Questions,
    requests: HashMap<RequestId, Request>,
    backoffs: HashMap<NodeName, Backoff>,
    /// The nodes that the current round has yet to ask, the last first.
    round: Vec<usize>,
    next_round: Option<Instant>,
    /// The Nodes that have been looked up, and until when the result is believed.
    statuses: HashMap<NodeName, (NodeStatus, Instant)>,
    status_expiries: BTreeSet<(Instant, NodeName)>,
    is_looking_up: bool,
    next_look_up: Option<Instant>,
    last_confirmation: Option<Instant>,
    /// When the hooks are next told that the result of [`Self::blocker`] may have changed.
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
    pub(crate) fn new(service: Option<Name>, own: NodeName) -> Self {
        Self { service, directory: Directory::new(own), ..Self::default() }
    }

    /// The question is asked until it is withdrawn.
    pub(crate) fn ask(&mut self, question: Question, now: Instant) -> QuestionId {
        if !self.questions.has_nodes() {
            self.directory.nodes().for_each(|(node, _)| self.questions.set_listed(node, true));
            for (node, (status, _)) in &self.statuses {
                self.questions.set_exempt(node, *status != NodeStatus::Ready);
            }
        }
        self.last_id += 1;
        let id = QuestionId(self.last_id);
        self.questions.insert(id, question, now);
        advance_to(&mut self.next_look_up, now + LOOK_UP_AFTER);
        self.schedule_round(now, now);
        id
    }

    pub(crate) fn withdraw(&mut self, id: QuestionId) {
        self.questions.remove(id);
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
        let problem = |node: &NodeName| match self.backoffs.get(node) {
            _ if self.directory.addresses(node).is_empty() => PeerProblem::Vanished,
            Some(Backoff { has_failed: true, .. }) => PeerProblem::Unreachable,
            _ => PeerProblem::Lagging,
        };
        let awaited = self.questions.awaited(id).take(MAX_NAMED);
        let mut nodes = Vec::from_iter(awaited.map(|node| (node.clone(), problem(node))));
        nodes.sort_by(|a, b| a.0.cmp(&b.0));
        (!nodes.is_empty()).then_some(Blocker::Peers(nodes))
    }

    /// Whether changes to the nodes must be passed to `questions`. Otherwise the next question reads
    /// them all.
    fn is_asking(&self) -> bool {
        !self.questions.is_empty() || self.questions.has_nodes()
    }

    pub(crate) fn handle_update(&mut self, update: PeerUpdate, now: Instant) {
        let new = self.directory.apply(update);
        if self.is_asking() {
            new.iter().for_each(|node| self.questions.set_listed(node, true));
            self.schedule_round(now, now);
            self.next_report = Some(now);
        }
    }

    pub(crate) fn handle_answer(&mut self, id: RequestId, answer: Option<&Answer>, now: Instant) {
        let Some(Request { node, batch, sent }) = self.requests.remove(&id) else { return };
        let confirmed = answer.map_or(&[][..], |it| &it.confirmed);
        // These reports last only as long as the question, and are never passed on. So a node that
        // has left sluice for good is forgotten once those who saw it leave have restarted.
        let vanished = answer.iter().flat_map(|it| it.vanished.iter().take(MAX_VANISHED));
        let vanished = vanished.filter(|it| !self.directory.contains(it));
        let vanished = Vec::from_iter(vanished.map(|it| self.questions.number(it)));
        let progress = self.questions.end_request(node, &batch, confirmed, &vanished);

        let name = self.questions.name(node);
        let earlier_failures = self.backoffs.remove(name).map_or(0, |it| it.failures);
        if confirmed.is_empty() {
            let has_failed = answer.is_none();
            let failures = earlier_failures + usize::from(has_failed);
            self.backoffs
                .insert(name.clone(), Backoff { until: sent + RETRY, has_failed, failures });
        } else {
            self.last_confirmation = Some(now);
        }
        if progress.must_ask_again {
            self.schedule_round(now, now);
        }
        // Only a node that has been looked up can be exempt.
        let may_be_complete = progress.fewest_remaining <= MAX_NAMED + self.statuses.len();
        advance_to(
            &mut self.next_report,
            if may_be_complete { now } else { now + REPORT_INTERVAL },
        );
    }

    pub(crate) fn handle_node_status(&mut self, node: NodeName, status: NodeStatus, now: Instant) {
        let is_forgotten = status == NodeStatus::Deleted && self.directory.forget(&node);
        if self.is_asking() {
            self.questions.set_exempt(&node, status != NodeStatus::Ready);
            if is_forgotten {
                self.questions.set_listed(&node, false);
            }
        }
        // An exemption lasts longer, so that a whole zone can be looked up before the first ends.
        let until = now + Duration::from_secs(if status == NodeStatus::Ready { 2 } else { 10 });
        if let Some((_, earlier)) = self.statuses.insert(node.clone(), (status, until)) {
            self.status_expiries.remove(&(earlier, node.clone()));
        }
        self.status_expiries.insert((until, node));
        (self.is_looking_up, self.next_report) = (false, Some(now));
    }

    /// Whether the hooks should call [`Self::blocker`] again. Call this first in each pass.
    pub(crate) fn poll_changed(&mut self, now: Instant) -> bool {
        while self.status_expiries.first().is_some_and(|(until, _)| *until <= now)
            && let Some((_, node)) = self.status_expiries.pop_first()
        {
            self.statuses.remove(&node);
            if self.is_asking() {
                self.questions.set_exempt(&node, false);
                self.schedule_round(now, now);
                self.next_report = Some(now);
            }
        }
        let has_changed = self.next_report.take_if(|at| *at <= now).is_some();
        if has_changed {
            self.next_look_up = Some(now);
        }
        has_changed
    }

    /// Starts the requests and the look-up that are due.
    pub(crate) fn advance(&mut self, pass: &mut Pass, actions: &mut VecDeque<Action>) {
        if self.questions.is_empty() {
            actions.extend((!self.requests.is_empty()).then_some(Action::CancelPeerRequests));
            (self.questions, self.requests, self.backoffs, self.round) = Default::default();
            (self.next_round, self.next_look_up, self.next_report) = Default::default();
            return;
        }
        if self.round.is_empty() && self.next_round.take_if(|at| *at <= pass.now).is_some() {
            self.round = self.questions.unconfirmed();
        }
        while self.requests.len() < MAX_PEER_REQUESTS
            && let Some(node) = self.round.pop()
        {
            actions.extend(self.request(node, pass.now));
        }
        // An unfinished round goes on with the next answer. One that is overdue starts shortly.
        if self.round.is_empty() && self.next_round.is_some_and(|at| !pass.is_before(at)) {
            pass.is_before(pass.now + ROUND_DELAY);
        }
        if self.next_look_up.take_if(|at| *at <= pass.now).is_some() && !self.is_looking_up {
            let node = self.node_to_look_up(pass.now);
            self.is_looking_up = node.is_some();
            actions.extend(node.map(Action::LookUpNode));
        }
        let expiry = self.status_expiries.first().map(|(until, _)| *until);
        for at in [self.next_look_up, self.next_report, expiry].into_iter().flatten() {
            pass.is_before(at);
        }
    }

    /// One Ready node is enough to hold a question, so only the first is looked up.
    fn node_to_look_up(&mut self, now: Instant) -> Option<NodeName> {
        // A round over thousands of nodes takes a while, although none of them is late.
        let stalls_at = self.last_confirmation.filter(|_| !self.round.is_empty());
        let stalls_at = stalls_at.map_or(now, |at| at + LOOK_UP_AFTER);
        for (id, since) in self.questions.iter() {
            let Some(node) = self.questions.awaited(id).next() else { continue };
            let has_problem =
                self.backoffs.contains_key(node) || self.directory.addresses(node).is_empty();
            let due = (since + LOOK_UP_AFTER).max(if has_problem { now } else { stalls_at });
            if now < due {
                advance_to(&mut self.next_look_up, due);
            } else if !self.statuses.contains_key(node) {
                return Some(node.clone());
            }
        }
        None
    }

    fn request(&mut self, node: usize, now: Instant) -> Option<Action> {
        let name = self.questions.name(node).clone();
        let (until, failures) =
            self.backoffs.get(&name).map_or((now, 0), |it| (it.until, it.failures));
        let addresses = self.directory.addresses(&name);
        let address = addresses[failures.checked_rem(addresses.len())?];
        if now < until {
            self.schedule_round(until, now);
            return None;
        }
        let batch = self.questions.begin_request(node)?;
        let questions = batch.questions.clone();
        if questions.len() == MAX_BATCH {
            self.schedule_round(now, now);
        }
        self.last_id += 1;
        let id = RequestId(self.last_id);
        self.requests.insert(id, Request { node, batch, sent: now });
        Some(Action::AskPeer(id, name, address, questions))
    }

    fn schedule_round(&mut self, earliest: Instant, now: Instant) {
        let thousands = u32::try_from(self.directory.nodes().len() / 1000).unwrap_or(0);
        advance_to(&mut self.next_round, earliest.max(now + ROUND_DELAY * (1 + thousands)));
    }
}

/// Sets `timer` to `at`, unless it is set to an earlier time.
fn advance_to(timer: &mut Option<Instant>, at: Instant) {
    *timer = Some(timer.map_or(at, |it| it.min(at)));
}
