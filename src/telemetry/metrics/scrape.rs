//! The metrics as the text of a scrape.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use prometheus::TextEncoder;
use sluice_model::{Cluster, Reason};

use super::{Metrics, process};
use crate::telemetry::logging;

impl Metrics {
    /// `stale` is for how long changes in the API server may have been missed.
    pub(crate) fn render(&self, stale: Duration) -> prometheus::Result<String> {
        let peers = self.peers_stale_since.lock().map(|since| since.elapsed());
        self.watch_stale.set(stale.max(peers.unwrap_or_default()).as_secs_f64());
        self.count_dropped_log_lines();
        let mut families = self.registry.gather();
        families.extend(process::gather(self.started)?);
        TextEncoder::new().encode_to_string(&families)
    }

    fn count_dropped_log_lines(&self) {
        let counter = self.dropped_log_lines.lock();
        counter.inc_by(logging::dropped_lines().saturating_sub(counter.get()));
    }

    /// The watch of the drain gate's peers has become stale, or current again.
    pub(crate) fn set_peers_stale(&self, is_stale: bool) {
        *self.peers_stale_since.lock() = is_stale.then(Instant::now);
    }

    /// Sets the gauges that the sync thread cannot: they matter most when it is stuck.
    pub(crate) fn read(&self, cluster: &Cluster) {
        let (services, slices) = cluster.pending_updates();
        self.service_changes_pending.set(services as i64);
        self.slice_changes_pending.set(slices as i64);
        if cluster.has_changes() {
            self.set_to_now(&self.last_queued);
        }
        let faults: HashSet<_> = cluster.problems().map(|it| (&it.object, it.reason)).collect();
        for reason in [Reason::InvalidObject, Reason::InvalidField, Reason::NoUsableSourceRange] {
            let objects = faults.iter().filter(|(_, found)| *found == reason).count();
            self.objects_with(reason).set(objects as i64);
        }
    }
}
