//! The hooks that are being held: the one record behind the status, the metric and a shutdown.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use jiff::Timestamp;
use sluice_model::{Name, Pod};
use sluice_status::status::PendingDrain;
use tokio::sync::watch;

use super::hold::Hold;
use crate::telemetry::metrics::Metrics;

pub(super) struct Gates {
    /// In the order in which they came.
    held: watch::Sender<BTreeMap<u64, Held>>,
    metrics: Arc<Metrics>,
}

struct Held {
    address: IpAddr,
    since: Timestamp,
    pod: Option<Name>,
    holds: Vec<Hold>,
}

/// Its hook counts as held until it is dropped.
pub(super) struct Entry<'a> {
    gates: &'a Gates,
    key: u64,
}

impl Gates {
    pub(super) fn new(metrics: Arc<Metrics>) -> Self {
        Self { held: watch::Sender::default(), metrics }
    }

    pub(super) fn enter(&self, address: IpAddr) -> Entry<'_> {
        let (mut key, since) = (0, Timestamp::now());
        self.edit(|held| {
            key = held.last_key_value().map_or(0, |(last, _)| last + 1);
            held.insert(key, Held { address, since, pod: None, holds: Vec::new() });
        });
        Entry { gates: self, key }
    }

    /// The oldest first.
    pub(super) fn list(&self) -> Vec<PendingDrain> {
        let gate = |it: &Held| PendingDrain {
            pod: it.pod.as_ref().map(|name| name.as_str().into()),
            address: it.address,
            since: it.since,
            held_by: it.holds.iter().map(ToString::to_string).collect(),
        };
        self.held.borrow().values().map(gate).collect()
    }

    /// Returns when none is held.
    pub(super) async fn idle(&self) {
        // It fails only without a sender, and that is `self`.
        _ = self.held.subscribe().wait_for(BTreeMap::is_empty).await;
    }

    fn edit(&self, edit: impl FnOnce(&mut BTreeMap<u64, Held>)) {
        self.held.send_modify(|held| {
            edit(held);
            self.metrics.drains_held(held.len());
        });
    }
}

impl Entry<'_> {
    /// Records what the hook now waits for.
    pub(super) fn note(&self, pod: Option<&Pod>, holds: Vec<Hold>) {
        self.gates.edit(|held| {
            if let Some(it) = held.get_mut(&self.key) {
                (it.pod, it.holds) = (pod.map(|pod| pod.name.clone()), holds);
            }
        });
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.gates.edit(|held| _ = held.remove(&self.key));
    }
}
