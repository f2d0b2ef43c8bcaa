//! The conntrack cleanup: a thread that deletes the entries that commits have made stale.
//!
//! The same thread does the other work that needs a walk of the conntrack table: it has dead
//! connections reset, and counts open ones for the drain gate.

mod budget;
mod groups;
mod queue;
mod reset_tables;
mod unlisted;
mod walk;
mod worker;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use sluice_model::{Commit, EndpointPorts, Origin};
use tokio::sync::{oneshot, watch};

use self::queue::{CountRequest, Queue};
use self::worker::Worker;
use crate::state::committed::Subscriber;
use crate::state::lease::WriteLease;
use crate::state::store::StoreReader;
use crate::telemetry::metrics::Metrics;

/// A handle to the conntrack thread. No method blocks.
#[derive(Clone)]
pub(crate) struct Conntrack {
    queue: Arc<Queue>,
    udp_cleaned: watch::Receiver<u64>,
}

impl Conntrack {
    /// Starts the thread. `addresses` are the node's own.
    pub(crate) fn start(
        addresses: watch::Receiver<BTreeSet<IpAddr>>,
        metrics: Arc<Metrics>,
        lease: WriteLease,
        store: StoreReader,
    ) -> anyhow::Result<Self> {
        let (queue, (cleaned, udp_cleaned)) = (Arc::<Queue>::default(), watch::channel(0));
        let worker = Worker::new(queue.clone(), cleaned, addresses, metrics, lease, store);
        let thread = thread::Builder::new().name("conntrack".into());
        thread.spawn(|| worker.run()).context("cannot start a thread")?;
        Ok(Self { queue, udp_cleaned })
    }

    /// The [sequence](Commit::sequence) up to which no commit has left a stale UDP flow. It may lag
    /// unless [`Self::prioritize_udp`] is called.
    pub(crate) fn udp_cleaned(&self) -> watch::Receiver<u64> {
        self.udp_cleaned.clone()
    }

    /// Raises the priority of the UDP cleanup that is pending for the commits up to `sequence`. It
    /// never causes a cleanup.
    pub(crate) fn prioritize_udp(&self, sequence: u64) {
        self.queue.await_udp(sequence);
    }

    /// The open connections to `ports`, in a walk that begins after this call; `None` if the walk
    /// fails. Callers share walks, which are paced, so this may be called in a loop.
    pub(crate) async fn count_open(&self, ports: Vec<EndpointPorts>) -> Option<usize> {
        let (reply, count) = oneshot::channel();
        self.queue.push_count(CountRequest { ports, reply });
        count.await.ok()
    }

    /// Returns if the thread has ended, which only a panic makes it do.
    pub(crate) async fn crashed(mut self) {
        _ = self.udp_cleaned.wait_for(|_| false).await;
    }
}

impl Subscriber for Conntrack {
    fn on_commit(&self, commit: &Arc<Commit>) {
        if commit.origin != Origin::Planned {
            self.queue.push_commit(commit.clone());
        }
    }
}
