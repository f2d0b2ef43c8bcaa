//! Polling views of the conntrack thread.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use sluice_model::{Backend, Plan, Protocol};

use super::Parts;

/// The last commit before it was first used. Waiting for later ones too might never end.
#[derive(Clone, Default)]
pub(super) struct Awaited(OnceLock<u64>);

/// The latest count of one hook's open connections, and whether another is under way.
#[derive(Default)]
pub(super) struct OpenCount(Arc<Mutex<(Option<usize>, bool)>>);

impl Parts {
    /// Whether the UDP flows follow `plan`, which is committed.
    pub(super) fn udp_follows(&self, plan: &Plan, awaited: &Awaited) -> bool {
        if plan.service.ports.iter().all(|port| port.protocol != Protocol::Udp) {
            return true;
        }
        let sequence = *awaited.0.get_or_init(|| self.committed.borrow().sequence);
        self.conntrack.prioritize_udp(sequence);
        *self.conntrack.udp_cleaned().borrow() >= sequence
    }

    pub(super) fn open(&self, backends: Vec<Backend>, count: &OpenCount) -> Option<usize> {
        let mut state = count.0.lock();
        if !std::mem::replace(&mut state.1, true) {
            let (conntrack, count) = (self.conntrack.clone(), count.0.clone());
            tokio::spawn(async move {
                let open = conntrack.count_open(backends).await;
                *count.lock() = (open, false);
            });
        }
        state.0
    }
}
