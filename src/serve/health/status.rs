//! Whether the proxy keeps up, and whether the node should get traffic.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use sluice_model::Node;

#[derive(Clone, Copy, Debug)]
pub(super) struct Status {
    patience: Duration,
    needs_node: bool,
    pub(super) waiting_since: Option<Instant>,
    pub(super) last_sync: Option<Timestamp>,
    pub(super) node_eligible: bool,
}

impl Status {
    pub(super) fn new(sync_period: Duration, needs_node: bool) -> Self {
        Self {
            patience: sync_period.saturating_mul(2),
            needs_node,
            waiting_since: None,
            last_sync: None,
            node_eligible: !needs_node,
        }
    }

    pub(super) fn set_sync_period(&mut self, sync_period: Duration) {
        self.patience = Self::new(sync_period, self.needs_node).patience;
    }

    pub(super) fn queued(&mut self, since: Instant) {
        self.waiting_since = Some(self.waiting_since.map_or(since, |earlier| earlier.min(since)));
    }

    pub(super) fn synced(&mut self, now: Timestamp) {
        self.waiting_since = None;
        self.last_sync = Some(now);
    }

    pub(super) fn set_node(&mut self, node: Option<&Node>) {
        self.node_eligible = node.map_or(!self.needs_node, |node| !node.leaving);
    }

    /// Nothing is queued during an outage of the API server, so that does not count: it would take
    /// every node out of its load balancer at once.
    pub(super) fn keeps_up(&self, now: Instant) -> bool {
        self.waiting_since.is_none_or(|since| now.saturating_duration_since(since) < self.patience)
    }
}
