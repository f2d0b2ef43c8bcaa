//! What other threads and tasks send to the gate's thread.

use std::collections::BTreeSet;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use sluice_drain::protocol::{Answer, NodeName, Question};
use sluice_drain::{DrainRequest, NodeStatus, PeerUpdate, Probe, Release, RequestId};
use sluice_model::{Commit, Name};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

/// How many probes may wait for the gate. Anyone can send them, and their answers must not wait.
const MAX_QUEUED_PROBES: usize = 16_384;

/// Each stands for the gate's `handle_*` method of the same name.
pub(super) enum Input {
    DrainRequest(RequestId, DrainRequest, mpsc::UnboundedSender<HookReply>),
    PeerRequest(RequestId, Vec<Question>, oneshot::Sender<Answer>),
    RequestClosed(RequestId),
    ForwardFailed(RequestId),
    Commit(Arc<Commit>),
    Probe(Probe, OwnedSemaphorePermit),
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
///
/// Only probes need a limit. Requests are read on the gate's own thread, and a commit or a change of
/// the peers takes longer to make than to handle.
#[derive(Clone)]
pub(super) struct Inputs {
    sender: mpsc::UnboundedSender<(Input, Instant)>,
    room_for_probes: Arc<Semaphore>,
    missed_probes: MissedProbes,
    next_id: Arc<AtomicU64>,
}

/// Tells the gate when a request's task ends, also if its connection was closed.
pub(super) struct OpenRequest<'a> {
    pub(super) id: RequestId,
    inputs: &'a Inputs,
}

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        self.inputs.send(Input::RequestClosed(self.id));
    }
}

/// The gate's end of [`Inputs`].
pub(super) struct InputReceiver {
    pub(super) queue: mpsc::UnboundedReceiver<(Input, Instant)>,
    missed_probes: MissedProbes,
}

/// The Services with probes for which the queue had no room.
type MissedProbes = Arc<Mutex<BTreeSet<Name>>>;

impl Inputs {
    pub(super) fn channel() -> (Self, InputReceiver) {
        let ((sender, queue), missed_probes) = (mpsc::unbounded_channel(), MissedProbes::default());
        let receiver = InputReceiver { queue, missed_probes: missed_probes.clone() };
        let room_for_probes = Arc::new(Semaphore::new(MAX_QUEUED_PROBES));
        (Self { sender, room_for_probes, missed_probes, next_id: Arc::default() }, receiver)
    }

    pub(super) fn send(&self, input: Input) {
        // It fails only if the thread has crashed, which ends the daemon.
        _ = self.sender.send((input, Instant::now()));
    }

    pub(super) fn open(&self) -> OpenRequest<'_> {
        OpenRequest { id: RequestId(self.next_id.fetch_add(1, Ordering::Relaxed)), inputs: self }
    }

    /// Puts a peer's questions to the gate. `None` if its thread has crashed.
    pub(super) async fn ask(&self, questions: Vec<Question>) -> Option<Answer> {
        let (open, (sender, answer)) = (self.open(), oneshot::channel());
        self.send(Input::PeerRequest(open.id, questions, sender));
        answer.await.ok()
    }

    pub(super) fn send_probe(&self, probe: Probe) {
        match self.room_for_probes.clone().try_acquire_owned() {
            Ok(permit) => self.send(Input::Probe(probe, permit)),
            Err(_) => _ = self.missed_probes.lock().insert(probe.service),
        }
    }

    /// Returns if the gate's thread has crashed.
    pub(super) async fn closed(&self) {
        self.sender.closed().await;
    }
}

impl InputReceiver {
    pub(super) fn take_missed_probes(&self) -> BTreeSet<Name> {
        mem::take(&mut self.missed_probes.lock())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn probes_beyond_the_limit_leave_only_the_name_of_their_service() {
        let ((inputs, mut receiver), web) = (Inputs::channel(), Name::new("shop", "web"));
        let probe = || Probe { service: web.clone(), source: [192, 0, 2, 1].into(), passed: true };
        (0..MAX_QUEUED_PROBES + 10).for_each(|_| inputs.send_probe(probe()));
        assert_eq!(receiver.queue.len(), MAX_QUEUED_PROBES);
        assert_eq!(receiver.take_missed_probes(), [web.clone()].into());

        drop(receiver.queue.try_recv());
        inputs.send_probe(probe());
        assert_eq!(receiver.take_missed_probes(), [].into());
    }
}
