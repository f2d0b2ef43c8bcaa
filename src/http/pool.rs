//! The limit on open connections, and the choice of which one to evict at the limit.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::yield_now;
use tokio_util::sync::CancellationToken;

/// What a connection is doing. Connections are evicted in this order, and within each
/// group the one that has been in it longest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Activity {
    /// Waiting for the client to send or to read.
    Idle,
    /// Waiting for our handler.
    Busy,
    /// Either, for a client that the handler prefers.
    Privileged,
    /// Waiting for our handler, which has asked that the connection be evicted last.
    Held,
}

type Rank = (Activity, u64);

#[derive(Default)]
struct Queue {
    evictions: BTreeMap<Rank, CancellationToken>,
    sequence: u64,
}

impl Queue {
    fn push(&mut self, activity: Activity, eviction: CancellationToken) -> Rank {
        self.sequence += 1;
        self.evictions.insert((activity, self.sequence), eviction);
        (activity, self.sequence)
    }
}

#[derive(Clone)]
pub(super) struct Pool {
    free: Arc<Semaphore>,
    queue: Arc<Mutex<Queue>>,
}

impl Pool {
    pub(super) fn new(capacity: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(capacity)), queue: Arc::default() }
    }

    /// A permit for a new connection. If none is free, evicts one and waits until it has closed.
    pub(super) async fn admit(&self) -> ConnectionPermit {
        let semaphore = self.make_room().await;
        let eviction = CancellationToken::new();
        let rank = self.queue.lock().push(Activity::Idle, eviction.clone());
        ConnectionPermit {
            queue: self.queue.clone(),
            rank: Mutex::new(rank),
            eviction,
            _semaphore: semaphore,
        }
    }

    async fn make_room(&self) -> OwnedSemaphorePermit {
        loop {
            if let Ok(permit) = self.free.clone().try_acquire_owned() {
                return permit;
            }
            if self.evict() {
                return self.free.clone().acquire_owned().await.expect("it is never closed");
            }
            // Every permit is being passed to another connection, as when many ports accept at once.
            yield_now().await;
        }
    }

    /// Frees descriptors quickly enough to get through a backlog of idle clients.
    pub(super) fn evict_half(&self) {
        let open = self.queue.lock().evictions.len();
        for _ in 0..open.div_ceil(2) {
            self.evict();
        }
    }

    /// Tells the first connection in the queue to close. Returns whether there was one.
    fn evict(&self) -> bool {
        let first = self.queue.lock().evictions.pop_first();
        first.map(|(_, eviction)| eviction.cancel()).is_some()
    }
}

/// Counts one connection against the limit of the [`Pool`], until it is dropped.
pub(super) struct ConnectionPermit {
    queue: Arc<Mutex<Queue>>,
    rank: Mutex<Rank>,
    eviction: CancellationToken,
    _semaphore: OwnedSemaphorePermit,
}

impl ConnectionPermit {
    /// Moves to the back of the queue for eviction.
    pub(super) fn begin(&self, activity: Activity) {
        let (mut queue, mut rank) = (self.queue.lock(), self.rank.lock());
        if let Some(eviction) = queue.evictions.remove(&rank) {
            *rank = queue.push(activity, eviction);
        }
    }

    pub(super) async fn evicted(&self) {
        self.eviction.cancelled().await;
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.queue.lock().evictions.remove(self.rank.get_mut());
    }
}
