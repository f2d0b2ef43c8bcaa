//! May this instance write to the kernel? The threads that would, ask here.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::watch;

use super::committed::Publisher;

#[derive(Clone)]
pub(crate) struct WriteLease {
    state: Arc<watch::Sender<State>>,
    runtime: Handle,
    publisher: Publisher,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    /// The sync thread waits.
    #[default]
    Undecided,
    /// Another instance writes. The sync thread plans and publishes all the same.
    Follower,
    Writer,
}

#[derive(Default)]
struct State {
    role: Role,
    /// The sync thread has asked, so the lists are complete.
    asked: bool,
    /// The sync thread is waiting for a decision.
    waiting: bool,
    has_written: bool,
    /// No other instance ran when this one started, and none has claimed from it.
    is_alone: bool,
    /// Permits that are out.
    permits: usize,
    /// Whether the first sync since we last became the writer succeeded; `None` until it has ended.
    first_sync: Option<bool>,
}

/// The right to write. No other instance gets it until this is dropped.
pub(crate) struct Permit(WriteLease);

impl WriteLease {
    pub(crate) fn new(publisher: Publisher, has_predecessor: bool) -> Self {
        let state = watch::Sender::new(State { is_alone: !has_predecessor, ..State::default() });
        Self { state: state.into(), runtime: Handle::current(), publisher }
    }

    /// For the sync thread, once the lists are complete. Blocks until it is settled who writes.
    pub(crate) fn enter(&self) -> Option<Permit> {
        if self.state.borrow().role != Role::Writer {
            self.state.send_modify(|state| (state.asked, state.waiting) = (true, true));
            self.runtime.block_on(self.until(|state| state.role != Role::Undecided));
            self.state.send_modify(|state| state.waiting = false);
        }
        self.permit()
    }

    /// A permit, if this instance is the writer now.
    pub(crate) fn permit(&self) -> Option<Permit> {
        self.permit_if(|state| state.role == Role::Writer)
    }

    /// A permit for the time before the election. An instance that starts later must claim from this
    /// one, and so waits for the permit's end.
    pub(crate) fn early_permit(&self) -> Option<Permit> {
        self.permit_if(|state| state.is_alone)
    }

    fn permit_if(&self, condition: fn(&State) -> bool) -> Option<Permit> {
        let mut granted = false;
        self.state.send_if_modified(|state| {
            granted = condition(state);
            state.permits += usize::from(granted);
            false
        });
        granted.then(|| Permit(self.clone()))
    }

    /// Whether another instance writes.
    pub(crate) fn is_following(&self) -> bool {
        self.role() == Role::Follower
    }

    pub(crate) fn role(&self) -> Role {
        self.state.borrow().role
    }

    pub(crate) fn is_asked(&self) -> bool {
        self.state.borrow().asked
    }

    /// Returns when this instance is the writer, or when it is not.
    pub(crate) async fn until_writer(&self, is_writer: bool) {
        self.until(|state| (state.role == Role::Writer) == is_writer).await;
    }

    pub(crate) async fn asked(&self) {
        self.until(|state| state.asked).await;
    }

    /// Whether a sync has ever succeeded.
    pub(crate) fn has_written(&self) -> bool {
        self.state.borrow().has_written
    }

    /// Returns whether the sync thread is waiting for this. If not, it needs waking.
    pub(crate) fn assume(&self) -> bool {
        let mut waiting = false;
        self.state.send_modify(|state| {
            (state.role, state.first_sync, waiting) = (Role::Writer, None, state.waiting);
        });
        waiting
    }

    /// Returns when the last write has ended.
    pub(crate) async fn resign(&self, role: Role) {
        self.state.send_modify(|state| (state.role, state.is_alone) = (role, false));
        self.until(|state| state.permits == 0).await;
        self.publisher.revoke();
    }

    /// Whether the first sync after [`Self::assume`] succeeds.
    pub(crate) async fn first_sync(&self) -> bool {
        self.until(|state| state.first_sync.is_some()).await;
        self.state.borrow().first_sync == Some(true)
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        // It fails only without a sender, and we are one.
        _ = self.state.subscribe().wait_for(condition).await;
    }
}

impl Permit {
    /// Whether another instance may have written since our last sync.
    pub(crate) fn is_first(&self) -> bool {
        self.0.state.borrow().first_sync.is_none()
    }

    pub(crate) fn synced(self, succeeded: bool) {
        self.0.state.send_if_modified(|state| {
            let is_first = state.first_sync.is_none();
            state.has_written |= succeeded;
            state.first_sync.get_or_insert(succeeded);
            is_first
        });
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.state.send_if_modified(|state| {
            state.permits -= 1;
            state.role != Role::Writer
        });
    }
}
