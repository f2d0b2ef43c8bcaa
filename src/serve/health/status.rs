//! Whether the proxy keeps up, and whether the node should get traffic.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use sluice_config::Settings;
use sluice_model::Node;
use tokio::sync::watch;

use crate::state::committed::CommittedReader;
use crate::state::store::StoreReader;

/// Go's zero time, 0001-01-01.
pub(super) const NEVER: Timestamp = Timestamp::constant(-62_135_596_800, 0);

/// The facts behind every probe's answer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Status {
    pub(super) sync_period: Duration,
    pub(super) has_listed: bool,
    /// When the oldest change arrived that is not in the kernel.
    pub(super) waiting_since: Option<Instant>,
    pub(super) last_sync: Option<Timestamp>,
    pub(super) node_eligible: bool,
    /// The Node has not been seen, and the first lists are not complete.
    pub(super) awaits_node: bool,
}

impl Status {
    /// Reads the status anew at each call. It needs nothing of the sync thread, which may be stuck.
    /// Unless it `needs_node`, a node that has no Node object is eligible for traffic.
    pub(crate) fn reader(
        store: StoreReader,
        committed: CommittedReader,
        settings: watch::Receiver<Arc<Settings>>,
        needs_node: bool,
    ) -> impl Fn() -> Self + Send + Sync + 'static {
        move || {
            let (has_listed, has_node, node_eligible) = store.read(|it| {
                (it.is_complete(), it.node().is_some(), is_eligible(it.node(), needs_node))
            });
            let awaits_node = !has_node && !has_listed;
            let sync_period = settings.borrow().sync_period;
            let (waiting_since, last_sync) = (store.waiting_since(), committed.borrow().last_sync);
            Self { sync_period, has_listed, waiting_since, last_sync, node_eligible, awaits_node }
        }
    }

    /// The status of a node that routes by the rules of an earlier process, which were written at an
    /// unknown time. Failing for want of the Node would empty every load balancer during an outage.
    pub(super) fn with_found_rules(self) -> Self {
        let node_eligible = self.node_eligible || self.awaits_node;
        Self { last_sync: self.last_sync.or(Some(NEVER)), node_eligible, ..self }
    }

    /// Whether no change has waited for two sync periods. Nothing waits during an outage of the API
    /// server, and rightly so: an outage would otherwise take every node out of its load balancer.
    pub(super) fn keeps_up(&self, now: Instant) -> bool {
        let limit = self.sync_period.saturating_mul(2);
        self.waiting_since.is_none_or(|since| now.saturating_duration_since(since) < limit)
    }
}

pub(super) fn is_eligible(node: Option<&Node>, needs_node: bool) -> bool {
    node.map_or(!needs_node, |node| !node.leaving)
}
