//! What other threads and tasks send to the gate's thread.

use std::sync::Arc;
use std::time::Instant;

use sluice_drain::protocol::{Answer, NodeName, Question};
use sluice_drain::{DrainRequest, NodeStatus, PeerUpdate, Probe, Release, RequestId};
use sluice_model::Commit;
use tokio::sync::{mpsc, oneshot};

/// Each stands for the gate's `handle_*` method of the same name.
pub(super) enum Input {
    DrainRequest(RequestId, DrainRequest, mpsc::UnboundedSender<HookReply>),
    PeerRequest(RequestId, Vec<Question>, oneshot::Sender<Answer>),
    RequestClosed(RequestId),
    ForwardFailed(RequestId),
    Commit(Arc<Commit>),
    Probe(Probe),
    PeerUpdate(PeerUpdate),
    PeerAnswer(RequestId, Option<Answer>),
    NodeStatus(NodeName, NodeStatus),
    ConnectionCount(RequestId, Option<usize>),
}

/// What the gate tells the task that serves a hook.
pub(super) enum HookReply {
    Release(Release),
    Forward(DrainRequest),
}

/// One queue for all, so that a request sees every commit and probe that came before it.
#[derive(Clone)]
pub(super) struct Inputs(pub(super) mpsc::UnboundedSender<(Input, Instant)>);

impl Inputs {
    pub(super) fn send(&self, input: Input) {
        // It fails only if the thread has crashed, which ends the daemon.
        _ = self.0.send((input, Instant::now()));
    }
}
