//! Shares a thread among its ports, however many connections and requests each has.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::yield_now;

/// How many requests of one port are started before the thread's other tasks run.
pub(super) const PER_TURN: usize = 4;

/// The queue in which the requests of one listener wait for their turn.
#[derive(Clone)]
pub(super) struct Turns(Arc<Semaphore>);

impl Default for Turns {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(PER_TURN)))
    }
}

impl Turns {
    /// The runtime is fair to tasks, so without this a port with a thousand busy connections would
    /// get a thousand times the share of a port with one probe.
    pub(super) async fn wait(&self) {
        let _permit = self.0.acquire().await;
        yield_now().await;
    }
}
