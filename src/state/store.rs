//! Where the sources leave news for the sync thread.

use std::collections::BTreeMap;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use sluice_model::{Changes, Cluster, Kind};

/// The cluster's objects, shared between the sources and the sync thread.
#[derive(Default)]
pub(crate) struct Inbox {
    state: Mutex<State>,
    news: Condvar,
    /// The kinds that are not being watched, and when each was last known to be current.
    stale: Mutex<BTreeMap<Kind, Instant>>,
}

#[derive(Default)]
struct State {
    cluster: Cluster,
    /// When the oldest change that the sync thread has not taken arrived.
    waiting_since: Option<Instant>,
}

impl Inbox {
    /// Reads or edits the objects, and wakes the sync thread if there is then work for it. All
    /// that one call does is synced together. Decode first: this holds a lock.
    pub(crate) fn edit<T>(&self, edit: impl FnOnce(&mut Cluster) -> T) -> T {
        let mut state = self.state.lock();
        let result = edit(&mut state.cluster);
        if state.waiting_since.is_none() && state.cluster.has_changes() {
            state.waiting_since = Some(Instant::now());
            drop(state);
            self.news.notify_one();
        }
        result
    }

    /// Asks for a sync although no object has changed. Until all are read, one is yet to come.
    pub(crate) fn wake(&self) {
        let mut state = self.state.lock();
        if state.cluster.is_complete() {
            state.waiting_since.get_or_insert_with(Instant::now);
            self.news.notify_one();
        }
    }

    /// Waits for work until `deadline`, or for ever, and returns since when it has been waiting.
    pub(crate) fn wait(&self, deadline: Option<Instant>) -> Option<Instant> {
        let mut state = self.state.lock();
        let idle = |state: &mut State| state.waiting_since.is_none();
        match deadline {
            Some(deadline) => _ = self.news.wait_while_until(&mut state, idle, deadline),
            None => self.news.wait_while(&mut state, idle),
        }
        state.waiting_since
    }

    /// Changes to `kind` may have been missed from `since` on. The earliest such time counts.
    pub(crate) fn mark_stale(&self, kind: Kind, since: Instant) {
        self.stale.lock().entry(kind).or_insert(since);
    }

    /// Changes to `kind` arrive as they are made.
    pub(crate) fn mark_current(&self, kind: Kind) {
        self.stale.lock().remove(&kind);
    }

    /// Since when changes in the API server may have been missed; `None` while every watch works.
    pub(crate) fn stale_since(&self) -> Option<Instant> {
        self.stale.lock().values().min().copied()
    }

    /// Takes what has changed.
    pub(crate) fn take(&self) -> Changes {
        let mut state = self.state.lock();
        state.waiting_since = None;
        state.cluster.take_changes()
    }
}
