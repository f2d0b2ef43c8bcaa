//! When this node confirms a peer's question.

use std::time::Instant;

use crate::action::Pass;
use crate::node::NodeState;
use crate::protocol::Question;
use crate::wakeups::Topic;

/// A peer's request that has not been answered yet.
pub(crate) struct PeerRequest {
    /// Each with the commit whose UDP cleanup it waits for.
    questions: Vec<(Question, Option<u64>)>,
    deadline: Instant,
}

impl PeerRequest {
    pub(crate) fn new(questions: Vec<Question>, deadline: Instant) -> Self {
        let questions = questions.into_iter().map(|it| (it, None)).collect();
        Self { questions, deadline }
    }

    /// The indexes of the confirmed questions, or `None` if the request waits on.
    pub(crate) fn check(&mut self, node: &mut NodeState, pass: &mut Pass) -> Option<Vec<usize>> {
        let mut confirmed = Vec::new();
        for (index, (question, udp_commit)) in self.questions.iter_mut().enumerate() {
            if !has_stopped_choosing(question, node, pass) {
                *udp_commit = None;
            } else if node.has_moved_udp_flows(&question.service, udp_commit, pass) {
                confirmed.push(index);
            }
        }
        let waits = confirmed.is_empty() && !self.questions.is_empty();
        (!(waits && pass.is_before(self.deadline))).then_some(confirmed)
    }
}

/// Local policies play no part, because under them a node chooses only its own endpoints.
fn has_stopped_choosing(question: &Question, node: &mut NodeState, pass: &mut Pass) -> bool {
    let Question { version, service, backend } = question;
    if !node.is_written || node.versions_blocker().is_some() || !node.has_committed(*version, pass)
    {
        return false;
    }
    pass.topics.insert(Topic::Service(service.clone()));
    !node.is_refused(service) && node.plan(service).is_none_or(|plan| !plan.usage(*backend).cluster)
}
