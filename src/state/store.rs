//! The cluster's objects, between the sources that write them and the sync thread that takes them.
//!
//! Each handle allows one thing, so a signature says what a module may touch.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Condvar, Mutex};
use sluice_drain::WatchProgress;
use sluice_model::{Changes, Cluster, Kind, Name, PortHealth, PortKey, Ramp, Snapshot};
use tokio::sync::watch;

/// So many Services are worth writing before the first lists have ended.
const EARLY_SERVICES: usize = 200;

/// The handle that takes the changes out. There is one, and it makes the others.
#[derive(Default)]
pub(crate) struct Store(Arc<Shared>);

/// Changes the objects.
#[derive(Clone)]
pub(crate) struct StoreWriter(Arc<Shared>);

/// Reads the objects, and how far the rules lag behind them.
#[derive(Clone)]
pub(crate) struct StoreReader(Arc<Shared>);

/// Asks for a sync although no object has changed.
#[derive(Clone)]
pub(crate) struct SyncWaker(Arc<Shared>);

/// Changes what this node has observed of endpoints. That does not wait for `--min-sync-period`.
#[derive(Clone)]
pub(crate) struct HealthWriter(Arc<Shared>);

/// The latest observations, for each port whose observations have changed.
pub(crate) type HealthChanges = BTreeMap<(Name, PortKey), Arc<PortHealth>>;

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    queued: Condvar,
    /// The kinds that are not being watched, and when each was last known to be current.
    stale: Mutex<BTreeMap<Kind, Instant>>,
    progress: watch::Sender<WatchProgress>,
}

#[derive(Default)]
struct State {
    cluster: Cluster,
    /// When the oldest change arrived that has not been taken.
    queued_since: Option<Instant>,
    /// When the oldest change arrived that has been taken and not committed.
    taken_since: Option<Instant>,
    /// The version of the slices when changes were last taken.
    taken_version: u64,
    health: HealthChanges,
    /// Those that a hand-over has brought.
    ramps: Vec<Ramp>,
    /// The sync thread is in [`Store::hold`], and wants to hear of each change.
    is_previewing: bool,
    /// It is in [`Store::take_early`].
    awaits_early: bool,
}

impl State {
    fn has_early(&self) -> bool {
        self.cluster.early_services() >= EARLY_SERVICES
    }
}

impl Store {
    pub(crate) fn writer(&self) -> StoreWriter {
        StoreWriter(self.0.clone())
    }

    pub(crate) fn reader(&self) -> StoreReader {
        StoreReader(self.0.clone())
    }

    pub(crate) fn waker(&self) -> SyncWaker {
        SyncWaker(self.0.clone())
    }

    pub(crate) fn health_writer(&self) -> HealthWriter {
        HealthWriter(self.0.clone())
    }

    /// Waits for changes to objects or to health until `deadline`, or for ever. Returns whether a sync
    /// is wanted.
    pub(crate) fn wait(&self, deadline: Option<Instant>) -> bool {
        let mut state = self.0.state.lock();
        let is_idle = |state: &mut State| state.queued_since.is_none() && state.health.is_empty();
        match deadline {
            Some(deadline) => _ = self.0.queued.wait_while_until(&mut state, is_idle, deadline),
            None => self.0.queued.wait_while(&mut state, is_idle),
        }
        state.queued_since.is_some()
    }

    /// Waits for `deadline`, at which a sync may begin, or for a change to health. To `preview` is to
    /// wait also for Services to change, and to get those early.
    pub(crate) fn hold(&self, deadline: Instant, preview: bool) -> Vec<(Name, Snapshot)> {
        let mut state = self.0.state.lock();
        state.is_previewing = preview;
        let is_idle =
            |state: &mut State| state.health.is_empty() && !(preview && state.cluster.has_recent());
        self.0.queued.wait_while_until(&mut state, is_idle, deadline);
        state.is_previewing = false;
        if preview { state.cluster.take_recent() } else { Vec::new() }
    }

    /// Waits for more Services of the first lists. `None` once those have ended.
    pub(crate) fn take_early(&self) -> Option<Changes> {
        let mut state = self.0.state.lock();
        state.awaits_early = true;
        self.0.queued.wait_while(&mut state, |it| !it.cluster.is_complete() && !it.has_early());
        state.awaits_early = false;
        (!state.cluster.is_complete()).then(|| state.cluster.take_early())
    }

    pub(crate) fn take_observations(&self) -> (HealthChanges, Vec<Ramp>) {
        let state = &mut *self.0.state.lock();
        (mem::take(&mut state.health), mem::take(&mut state.ramps))
    }

    /// Takes what has changed. It counts as waiting until [`Self::committed`].
    pub(crate) fn take(&self) -> Changes {
        let mut state = self.0.state.lock();
        let queued_since = state.queued_since.take();
        state.taken_since = state.taken_since.or(queued_since);
        state.taken_version = state.cluster.slice_versions().reached;
        state.cluster.take_changes()
    }

    /// All that was taken has been committed.
    pub(crate) fn committed(&self) {
        self.0.state.lock().taken_since = None;
    }
}

impl StoreWriter {
    /// Edits the objects, and wakes the sync thread if there is then work for it. All that one call
    /// does is synced together. Decode first: this holds a lock.
    pub(crate) fn edit<T>(&self, edit: impl FnOnce(&mut Cluster) -> T) -> T {
        let mut state = self.0.state.lock();
        let result = edit(&mut state.cluster);
        let versions = state.cluster.slice_versions();
        self.edit_progress(|it| (it.received, it.lists) = (versions.reached, versions.lists));
        let has_news =
            (state.queued_since.is_none() || state.is_previewing) && state.cluster.has_changes();
        if has_news {
            state.queued_since.get_or_insert_with(Instant::now);
        }
        if has_news || state.awaits_early && state.has_early() {
            drop(state);
            self.0.queued.notify_one();
        }
        result
    }

    /// Changes to `kind` may have been missed from `since` on. The earliest such time counts.
    pub(crate) fn mark_stale(&self, kind: Kind, since: Instant) {
        self.edit_stale(|stale| _ = stale.entry(kind).or_insert(since));
    }

    /// Changes to `kind` arrive as they are made.
    pub(crate) fn mark_current(&self, kind: Kind) {
        self.edit_stale(|stale| _ = stale.remove(&kind));
    }

    fn edit_stale(&self, edit: impl FnOnce(&mut BTreeMap<Kind, Instant>)) {
        let mut stale = self.0.stale.lock();
        edit(&mut stale);
        self.edit_progress(|progress| {
            progress.is_stale = !stale.is_empty();
            progress.are_slices_stale = stale.contains_key(&Kind::EndpointSlice);
        });
    }

    fn edit_progress(&self, edit: impl FnOnce(&mut WatchProgress)) {
        self.0.progress.send_if_modified(|progress| {
            let old = *progress;
            edit(progress);
            *progress != old
        });
    }

    pub(crate) fn reader(&self) -> StoreReader {
        StoreReader(self.0.clone())
    }
}

impl StoreReader {
    /// Reads the objects as last heard of. This holds a lock.
    pub(crate) fn read<T>(&self, read: impl FnOnce(&Cluster) -> T) -> T {
        read(&self.0.state.lock().cluster)
    }

    /// When the oldest change arrived that is not committed. It does not depend on the sync thread,
    /// so it also tells when that thread is stuck.
    pub(crate) fn waiting_since(&self) -> Option<Instant> {
        let state = self.0.state.lock();
        state.taken_since.or(state.queued_since)
    }

    /// Since when changes in the API server may have been missed; `None` while every watch works.
    pub(crate) fn stale_since(&self) -> Option<Instant> {
        self.0.stale.lock().values().min().copied()
    }

    /// How far the slices have been received, and which watches are stale.
    pub(crate) fn watch_progress(&self) -> watch::Receiver<WatchProgress> {
        self.0.progress.subscribe()
    }
}

impl HealthWriter {
    pub(crate) fn set(&self, service: Name, port: PortKey, health: Arc<PortHealth>) {
        self.0.state.lock().health.insert((service, port), health);
        self.0.queued.notify_one();
    }

    /// They count from the next sync on.
    pub(crate) fn adopt(&self, ramps: impl IntoIterator<Item = Ramp>) {
        self.0.state.lock().ramps.extend(ramps);
    }
}

impl SyncWaker {
    /// Asks for a sync of the slices as of `version`, unless one has already taken them.
    pub(crate) fn wake_for_slices(&self, version: u64) {
        if self.0.state.lock().taken_version < version {
            self.wake();
        }
    }

    /// Does nothing until every kind has been listed, since the first sync is then still to come.
    pub(crate) fn wake(&self) {
        let mut state = self.0.state.lock();
        if state.cluster.is_complete() {
            state.queued_since.get_or_insert_with(Instant::now);
            self.0.queued.notify_one();
        }
    }
}
