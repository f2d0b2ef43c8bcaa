//! How far the UDP sweeps have come, for the drain gate.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

use sluice_model::{Plan, Protocol};

/// Counts of commits.
#[derive(Default)]
pub(super) struct CommitCounts {
    pub(super) sent: AtomicU64,
    /// No UDP flow is left that these have made wrong.
    pub(super) swept: AtomicU64,
    awaited: AtomicU64,
}

impl CommitCounts {
    pub(super) fn is_awaited(&self) -> bool {
        self.awaited.load(SeqCst) > self.swept.load(SeqCst)
    }
}

#[derive(Clone)]
pub(crate) struct UdpSweeps {
    pub(super) progress: Arc<CommitCounts>,
    pub(super) thread: Thread,
}

/// The last commit before it was first used. Waiting for later ones too might never end.
#[derive(Clone, Default)]
pub(crate) struct Awaited(OnceLock<u64>);

impl UdpSweeps {
    /// Whether the UDP flows follow `plan`, which is committed. If not, the sweep that is owed is
    /// hurried. Asking never causes one.
    pub(crate) fn have_reached(&self, plan: &Plan, awaited: &Awaited) -> bool {
        if plan.service.ports.iter().all(|port| port.protocol != Protocol::Udp) {
            return true;
        }
        let commit = *awaited.0.get_or_init(|| self.progress.sent.load(SeqCst));
        let is_swept = self.progress.swept.load(SeqCst) >= commit;
        if !is_swept && self.progress.awaited.fetch_max(commit, SeqCst) < commit {
            self.thread.unpark();
        }
        is_swept
    }
}
