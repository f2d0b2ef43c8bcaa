//! The open questions, and which nodes have yet to confirm each.
//!
//! A node drain in a large cluster has millions of pairs of a question and a node, so the nodes are
//! numbered and each pair is a bit.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

use fixedbitset::FixedBitSet;

use crate::protocol::{self, MAX_BATCH, NodeName, Question, datagram};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QuestionId(pub(super) u64);

/// A node can be asked the same question in both ways at once.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Http,
    Datagram,
}

/// The questions of one request. Most requests of a round have the same ones, and share them.
#[derive(Clone)]
pub(super) struct Batch {
    transport: Transport,
    ids: Arc<[QuestionId]>,
    /// The path of an HTTP request, or the query of a datagram.
    pub(super) text: Arc<str>,
}

impl Batch {
    /// Whether further questions may have been left out.
    pub(super) fn is_full(&self) -> bool {
        self.ids.len() == MAX_BATCH
    }
}

/// A node's number holds until there is no open question.
#[derive(Default)]
pub(super) struct Questions {
    open: BTreeMap<QuestionId, OpenQuestion>,
    names: Vec<NodeName>,
    numbers: HashMap<NodeName, usize>,
    /// The nodes in the directory. The others are known only from a peer's report.
    listed: FixedBitSet,
    /// The nodes that are deleted or not Ready.
    exempt: FixedBitSet,
    /// By transport, the questions that the last node was asked, and their batches.
    last_batches: [(Vec<QuestionId>, Vec<Batch>); 2],
}

struct OpenQuestion {
    question: Question,
    since: Instant,
    /// When a datagram last confirmed it, or else when it was opened.
    progressed: Instant,
    unconfirmed: FixedBitSet,
    /// The size of `unconfirmed`.
    remaining: usize,
    /// By transport, the nodes that a request is putting the question to.
    asked: [FixedBitSet; 2],
}

impl OpenQuestion {
    fn set_unconfirmed(&mut self, node: usize, is_unconfirmed: bool) {
        self.remaining += usize::from(is_unconfirmed);
        self.remaining -= usize::from(self.unconfirmed.contains(node));
        set(&mut self.unconfirmed, node, is_unconfirmed);
    }
}

fn set(nodes: &mut FixedBitSet, node: usize, is_member: bool) {
    nodes.grow(node + 1);
    nodes.set(node, is_member);
}

impl Questions {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn has_nodes(&self) -> bool {
        !self.names.is_empty()
    }

    pub(super) fn name(&self, node: usize) -> &NodeName {
        &self.names[node]
    }

    pub(super) fn number(&mut self, name: &NodeName) -> usize {
        *self.numbers.entry(name.clone()).or_insert_with(|| {
            self.names.push(name.clone());
            self.names.len() - 1
        })
    }

    /// Every listed node has to confirm it.
    pub(super) fn insert(&mut self, id: QuestionId, question: Question, since: Instant) {
        let (unconfirmed, asked) = (self.listed.clone(), Default::default());
        let remaining = unconfirmed.count_ones(..);
        self.open.insert(
            id,
            OpenQuestion { question, since, progressed: since, unconfirmed, remaining, asked },
        );
    }

    pub(super) fn remove(&mut self, id: QuestionId) {
        self.open.remove(&id);
    }

    /// A node has entered the directory, or has left it. This applies to the open questions too.
    pub(super) fn set_listed(&mut self, name: &NodeName, is_listed: bool) {
        let node = self.number(name);
        set(&mut self.listed, node, is_listed);
        self.open.values_mut().for_each(|it| it.set_unconfirmed(node, is_listed));
    }

    pub(super) fn set_exempt(&mut self, name: &NodeName, is_exempt: bool) {
        let node = self.number(name);
        set(&mut self.exempt, node, is_exempt);
    }

    /// The nodes that hold a question.
    pub(super) fn awaited(&self, id: QuestionId) -> impl Iterator<Item = &NodeName> {
        self.open[&id].unconfirmed.difference(&self.exempt).map(|node| self.name(node))
    }

    /// Each question, with the time at which it was opened.
    pub(super) fn iter(&self) -> impl Iterator<Item = (QuestionId, Instant)> {
        self.open.iter().map(|(id, open)| (*id, open.since))
    }

    /// The nodes that have not confirmed one of the questions for which `is_wanted` holds, the last
    /// first. It is given when datagrams last made progress, and how many nodes have yet to confirm.
    pub(super) fn unconfirmed(
        &self,
        mut is_wanted: impl FnMut(Instant, usize) -> bool,
    ) -> Vec<usize> {
        let mut nodes = FixedBitSet::new();
        let wanted = self.open.values().filter(|it| is_wanted(it.progressed, it.remaining));
        wanted.for_each(|it| nodes.union_with(&it.unconfirmed));
        nodes.ones().rev().collect()
    }

    /// The requests to send to `node`, of which HTTP needs at most one. Pass each to
    /// [`Self::end_request`].
    pub(super) fn begin_requests(&mut self, node: usize, transport: Transport) -> Vec<Batch> {
        if self.exempt.contains(node) {
            return Vec::new();
        }
        let by = transport as usize;
        let unasked = (self.open.iter_mut())
            .filter(|(_, it)| it.unconfirmed.contains(node) && !it.asked[by].contains(node));
        let ids = Vec::from_iter(unasked.take(MAX_BATCH).map(|(id, open)| {
            set(&mut open.asked[by], node, true);
            *id
        }));
        if ids.is_empty() {
            return Vec::new();
        }
        if self.last_batches[by].0 != ids {
            self.last_batches[by] = (ids.clone(), self.batches(&ids, transport));
        }
        self.last_batches[by].1.clone()
    }

    fn batches(&self, ids: &[QuestionId], transport: Transport) -> Vec<Batch> {
        let questions = Vec::from_iter(ids.iter().map(|id| self.open[id].question.clone()));
        let (mut batches, mut start) = (Vec::new(), 0);
        while start < ids.len() {
            let (text, count) = match transport {
                Transport::Http => (protocol::path(&questions), ids.len()),
                Transport::Datagram => datagram::query(&questions[start..]),
            };
            // A question that fits no datagram is left to HTTP.
            let end = start + count.max(1);
            let batch = Batch { transport, ids: ids[start..end].into(), text: text.into() };
            batches.extend((count > 0).then_some(batch));
            start = end;
        }
        batches
    }

    /// `confirmed` has indexes into `batch`, and `reported` the further nodes that have to confirm.
    pub(super) fn end_request(
        &mut self,
        node: usize,
        batch: &Batch,
        confirmed: &[usize],
        reported: &[usize],
        now: Instant,
    ) -> Progress {
        let mut is_confirmed = vec![false; batch.ids.len()];
        confirmed.iter().for_each(|&index| _ = is_confirmed.get_mut(index).map(|it| *it = true));
        let mut progress = Progress { must_ask_again: false, fewest_remaining: usize::MAX };
        // Both are sorted, so one walk serves for all the questions.
        let mut all = self.open.range_mut(batch.ids[0]..).peekable();
        for (id, is_confirmed) in batch.ids.iter().zip(is_confirmed) {
            while all.next_if(|it| it.0 < id).is_some() {}
            let Some((_, open)) = all.next_if(|it| it.0 == id) else { continue };
            reported.iter().for_each(|&it| open.set_unconfirmed(it, true));
            set(&mut open.asked[batch.transport as usize], node, false);
            if is_confirmed {
                open.set_unconfirmed(node, false);
                if batch.transport == Transport::Datagram {
                    open.progressed = now;
                }
            }
            progress.must_ask_again |= open.unconfirmed.contains(node);
            progress.fewest_remaining = progress.fewest_remaining.min(open.remaining);
        }
        progress
    }
}

/// The state of a batch's questions after an answer.
pub(super) struct Progress {
    pub(super) must_ask_again: bool,
    /// The fewest nodes, exempt or not, that have yet to confirm any one of them.
    pub(super) fewest_remaining: usize,
}
