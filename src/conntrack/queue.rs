//! The one way in which work reaches the conntrack thread.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex, MutexGuard};
use sluice_model::{Commit, EndpointPorts, Protocol};
use tokio::sync::oneshot;

/// While a TCP cleanup waits for its turn anyway, so many changes of TCP Services may stay unread.
/// Waking the thread costs more than reading one, which is why this is not a plain channel.
const MOST_UNREAD: usize = 256;

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    woken: Condvar,
}

#[derive(Default)]
struct State {
    requests: Requests,
    /// How many more changes of TCP Services may arrive without waking the thread.
    may_defer: usize,
    is_woken: bool,
}

#[derive(Default)]
pub(super) struct Requests {
    pub(super) commits: Vec<Arc<Commit>>,
    pub(super) counts: Vec<CountRequest>,
    /// The last commit whose UDP cleanup someone has waited for.
    pub(super) awaited_udp: u64,
}

pub(super) struct CountRequest {
    pub(super) ports: Vec<EndpointPorts>,
    pub(super) reply: oneshot::Sender<usize>,
}

impl Queue {
    pub(super) fn push_commit(&self, commit: Arc<Commit>) {
        let (is_urgent, changes) = (is_urgent(&commit), commit.changes.len().max(1));
        let mut state = self.state.lock();
        state.requests.commits.push(commit);
        state.may_defer = state.may_defer.saturating_sub(changes);
        if is_urgent || state.may_defer == 0 {
            self.wake(state);
        }
    }

    pub(super) fn push_count(&self, request: CountRequest) {
        let mut state = self.state.lock();
        state.requests.counts.push(request);
        self.wake(state);
    }

    pub(super) fn await_udp(&self, sequence: u64) {
        let mut state = self.state.lock();
        if sequence > state.requests.awaited_udp {
            state.requests.awaited_udp = sequence;
            self.wake(state);
        }
    }

    pub(super) fn take(&self) -> Requests {
        let mut state = self.state.lock();
        (state.may_defer, state.is_woken) = (0, false);
        let awaited_udp = state.requests.awaited_udp;
        mem::replace(&mut state.requests, Requests { awaited_udp, ..Requests::default() })
    }

    /// Waits for a request until `deadline`, or for ever.
    pub(super) fn wait(&self, deadline: Option<Instant>, is_tcp_pending: bool) {
        let mut state = self.state.lock();
        state.may_defer = if is_tcp_pending { MOST_UNREAD } else { 0 };
        let is_idle = |state: &mut State| !state.is_woken;
        match deadline {
            Some(deadline) => _ = self.woken.wait_while_until(&mut state, is_idle, deadline),
            None => self.woken.wait_while(&mut state, is_idle),
        }
    }

    fn wake(&self, mut state: MutexGuard<'_, State>) {
        state.is_woken = true;
        drop(state);
        self.woken.notify_one();
    }
}

/// Whether `commit` can cause more than the cleanup of TCP handshakes.
fn is_urgent(commit: &Commit) -> bool {
    let plans = commit.changes.iter().flat_map(|it| it.old.iter().chain(&it.new));
    commit.host.reset_dead_flows
        || commit.all_plans.is_some()
        || plans.clone().any(|plan| plan.has_observations())
        || plans.flat_map(|it| &it.service.ports).any(|it| it.protocol != Protocol::Tcp)
}
