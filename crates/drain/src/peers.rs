//! Asks the other nodes whether they have stopped choosing an endpoint. Nothing is sent while no
//! question is open.

mod directory;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use sluice_model::Name;

use self::directory::MAX_VANISHED;
pub use self::directory::{Directory, PeerUpdate};
use crate::action::{Action, Pass, RequestId};
use crate::blocker::{Blocker, PeerProblem};
use crate::protocol::{Answer, MAX_QUESTIONS, NodeName, Question};

/// How many requests to peers may be under way at once.
pub const MAX_PEER_REQUESTS: usize = 128;
/// The wait before a round over the peers, which lets the questions of one rollout share requests.
/// A round's work grows with the peers, so each thousand of them adds as much again.
const ROUND_DELAY: Duration = Duration::from_millis(10);
/// The least time between two requests to a peer that fails or confirms nothing.
const RETRY: Duration = Duration::from_millis(200);
/// Most peers confirm within this time, so that their Nodes are never looked up.
const LOOK_UP_AFTER: Duration = Duration::from_millis(200);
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

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QuestionId(u64);

#[derive(Default)]
pub(crate) struct Peers {
    /// The `--drain-peers` Service; `None` without a cluster, where there are no other nodes.
    service: Option<Name>,
    pub(crate) directory: Directory,
    last_id: u64,
    questions: BTreeMap<QuestionId, OpenQuestion>,
    requests: HashMap<RequestId, Request>,
    backoffs: HashMap<NodeName, Backoff>,
    /// The nodes that the current round has yet to ask.
    round: BTreeSet<NodeName>,
    next_round: Option<Instant>,
    /// The Nodes that have been looked up, and until when the result is believed.
    statuses: HashMap<NodeName, (NodeStatus, Instant)>,
    is_looking_up: bool,
}

struct OpenQuestion {
    question: Question,
    since: Instant,
    /// The nodes that have not confirmed, and whether a request is putting the question to each.
    unconfirmed: BTreeMap<NodeName, bool>,
}

struct Request {
    node: NodeName,
    questions: Vec<QuestionId>,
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
        self.last_id += 1;
        let unconfirmed = self.directory.nodes().map(|(node, _)| (node.clone(), false)).collect();
        let id = QuestionId(self.last_id);
        self.questions.insert(id, OpenQuestion { question, since: now, unconfirmed });
        self.schedule_round(now, now);
        id
    }

    pub(crate) fn withdraw(&mut self, id: QuestionId) {
        self.questions.remove(&id);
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
        let awaited = self.awaited(&self.questions[&id]).take(MAX_NAMED);
        let nodes = Vec::from_iter(awaited.map(|node| (node.clone(), problem(node))));
        (!nodes.is_empty()).then_some(Blocker::Peers(nodes))
    }

    fn awaited<'a>(&'a self, open: &'a OpenQuestion) -> impl Iterator<Item = &'a NodeName> {
        open.unconfirmed.keys().filter(|node| !self.is_exempt(node))
    }

    fn is_exempt(&self, node: &str) -> bool {
        self.statuses.get(node).is_some_and(|(status, _)| *status != NodeStatus::Ready)
    }

    pub(crate) fn handle_update(&mut self, update: PeerUpdate, now: Instant) {
        for node in self.directory.apply(update) {
            for open in self.questions.values_mut() {
                open.unconfirmed.entry(node.clone()).or_insert(false);
            }
        }
        self.schedule_round(now, now);
    }

    pub(crate) fn handle_answer(&mut self, id: RequestId, answer: Option<&Answer>, now: Instant) {
        let Some(Request { node, questions, sent }) = self.requests.remove(&id) else { return };
        let confirmed = answer.map_or(&[][..], |it| &it.confirmed);
        // These reports last only as long as the question, and are never passed on. So a node that
        // has left sluice for good is forgotten once those who saw it leave have restarted.
        let vanished = answer.iter().flat_map(|it| it.vanished.iter().take(MAX_VANISHED));
        let vanished = Vec::from_iter(vanished.filter(|it| !self.directory.contains(it)));
        let mut must_ask_again = false;
        for (index, id) in questions.iter().enumerate() {
            let Some(open) = self.questions.get_mut(id) else { continue };
            open.unconfirmed.extend(vanished.iter().map(|&it| (it.clone(), false)));
            if confirmed.contains(&index) {
                open.unconfirmed.remove(&node);
            } else if let Some(is_asked) = open.unconfirmed.get_mut(&node) {
                (*is_asked, must_ask_again) = (false, true);
            }
        }
        let earlier_failures = self.backoffs.remove(&node).map_or(0, |it| it.failures);
        if confirmed.is_empty() {
            let has_failed = answer.is_none();
            let failures = earlier_failures + usize::from(has_failed);
            self.backoffs.insert(node, Backoff { until: sent + RETRY, has_failed, failures });
        }
        if must_ask_again {
            self.schedule_round(now, now);
        }
    }

    pub(crate) fn handle_node_status(&mut self, node: NodeName, status: NodeStatus, now: Instant) {
        if status == NodeStatus::Deleted && self.directory.forget(&node) {
            self.questions.values_mut().for_each(|open| _ = open.unconfirmed.remove(&node));
        }
        // An exemption lasts longer, so that a whole zone can be looked up before the first ends.
        let lifetime = Duration::from_secs(if status == NodeStatus::Ready { 2 } else { 10 });
        self.statuses.insert(node, (status, now + lifetime));
        self.is_looking_up = false;
    }

    /// Call this before [`Self::blocker`].
    pub(crate) fn expire_statuses(&mut self, pass: &mut Pass) {
        let known = self.statuses.len();
        self.statuses.retain(|_, (_, until)| pass.is_before(*until));
        if self.statuses.len() < known {
            self.schedule_round(pass.now, pass.now);
        }
    }

    /// Starts the requests and the look-up that are due.
    pub(crate) fn advance(&mut self, pass: &mut Pass, actions: &mut VecDeque<Action>) {
        if self.questions.is_empty() {
            actions.extend((!self.requests.is_empty()).then_some(Action::CancelPeerRequests));
            (self.requests, self.backoffs, self.round, self.next_round) = Default::default();
            return;
        }
        if self.round.is_empty() && self.next_round.take_if(|at| *at <= pass.now).is_some() {
            let unconfirmed = self.questions.values().flat_map(|it| it.unconfirmed.keys());
            self.round.extend(unconfirmed.cloned());
        }
        while self.requests.len() < MAX_PEER_REQUESTS
            && let Some(node) = self.round.pop_first()
        {
            actions.extend(self.request(node, pass.now));
        }
        // An unfinished round goes on with the next answer. One that is overdue starts shortly.
        if self.round.is_empty() && self.next_round.is_some_and(|at| !pass.is_before(at)) {
            pass.is_before(pass.now + ROUND_DELAY);
        }
        if !self.is_looking_up {
            // One Ready node is enough to hold a question, so only the first is looked up.
            let overdue =
                self.questions.values().filter(|it| !pass.is_before(it.since + LOOK_UP_AFTER));
            let mut first = overdue.filter_map(|it| self.awaited(it).next());
            let node = first.find(|node| !self.statuses.contains_key(*node)).cloned();
            self.is_looking_up = node.is_some();
            actions.extend(node.map(Action::LookUpNode));
        }
    }

    fn request(&mut self, node: NodeName, now: Instant) -> Option<Action> {
        let (until, failures) =
            self.backoffs.get(&node).map_or((now, 0), |it| (it.until, it.failures));
        let addresses = self.directory.addresses(&node);
        if addresses.is_empty() || self.is_exempt(&node) {
            return None;
        }
        let address = addresses[failures % addresses.len()];
        if now < until {
            self.schedule_round(until, now);
            return None;
        }
        let unasked = self.questions.iter_mut().filter_map(|(id, open)| {
            *open.unconfirmed.get_mut(&node).filter(|is_asked| !**is_asked)? = true;
            Some((*id, open.question.clone()))
        });
        let (ids, questions): (Vec<_>, Vec<_>) = unasked.take(MAX_QUESTIONS).unzip();
        match ids.len() {
            0 => return None,
            MAX_QUESTIONS => self.schedule_round(now, now),
            _ => {}
        }
        self.last_id += 1;
        let id = RequestId(self.last_id);
        self.requests.insert(id, Request { node: node.clone(), questions: ids, sent: now });
        Some(Action::AskPeer(id, node, address, questions))
    }

    fn schedule_round(&mut self, earliest: Instant, now: Instant) {
        let thousands = u32::try_from(self.directory.nodes().len() / 1000).unwrap_or(0);
        let at = earliest.max(now + ROUND_DELAY * (1 + thousands));
        self.next_round = Some(self.next_round.map_or(at, |it| it.min(at)));
    }
}
