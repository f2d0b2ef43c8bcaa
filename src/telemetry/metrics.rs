//! What port 10249 reports. The `kubeproxy_*` families have kube-proxy's names, labels and buckets.
//!
//! A new metric is a field of [`Metrics`], a line in [`Metrics::new`] and a row in the manual.

mod client;
mod process;
mod register;
mod scrape;
mod syncs;

use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use jiff::Timestamp;
use prometheus::{Gauge, GaugeVec, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec};
use sluice_model::{Family, Reason};

use self::register::Registry;
pub(crate) use self::syncs::SyncMeter;

const FAMILY: &[&str] = &["ip_family"];
const CLIENT_BUCKETS: [f64; 12] =
    [0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0];

pub(crate) struct Metrics {
    registry: Registry,
    /// Those that the node routes.
    pub(crate) families: Vec<Family>,
    started: Timestamp,

    sync_duration: HistogramVec,
    full_sync_duration: HistogramVec,
    partial_sync_duration: HistogramVec,
    programming_duration: HistogramVec,
    last_sync: GaugeVec,
    last_queued: GaugeVec,
    service_changes: IntCounter,
    slice_changes: IntCounter,
    service_changes_pending: IntGauge,
    slice_changes_pending: IntGauge,
    no_local_endpoints: IntGaugeVec,
    sync_failures: IntCounterVec,
    cleanup_failures: IntCounterVec,
    conntrack_duration: HistogramVec,
    conntrack_deleted: IntCounterVec,
    healthz_answers: IntCounterVec,
    livez_answers: IntCounterVec,
    requests: IntCounterVec,
    request_duration: HistogramVec,

    watch_stale: Gauge,
    repairs: IntCounter,
    objects_with_problems: IntGaugeVec,
    pub(crate) events: IntCounterVec,
    fallback_ports: IntGaugeVec,
    pub(crate) balancer_episodes: IntCounterVec,
    pub(crate) balancer_signs: IntGaugeVec,
    drains_held: IntGauge,
    drain_duration: HistogramVec,
}

impl Metrics {
    pub(crate) fn new(families: &[Family]) -> Arc<Self> {
        let registry = Registry::default();
        let doubling = Vec::from_iter((0..15).map(|power| 0.001 * f64::from(1 << power)));
        let duration = |name, help| registry.histograms(name, help, FAMILY, &doubling);
        let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
        let programming =
            Vec::from_iter([0.0, 0.25, 0.5].into_iter().chain(seconds.map(f64::from)));

        let build = registry.gauges("sluice_build_info", "Always 1", &["version"]);
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let metrics = Self {
            sync_duration: duration(
                "kubeproxy_sync_proxy_rules_duration_seconds",
                "How long syncs take",
            ),
            full_sync_duration: duration(
                "kubeproxy_sync_full_proxy_rules_duration_seconds",
                "How long syncs take that read the tables back",
            ),
            partial_sync_duration: duration(
                "kubeproxy_sync_partial_proxy_rules_duration_seconds",
                "How long syncs take that write only what changed",
            ),
            programming_duration: registry.histograms(
                "kubeproxy_network_programming_duration_seconds",
                "From a change to a pod or Service until its slice is in the kernel",
                FAMILY,
                &programming,
            ),
            last_sync: registry.times(
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
                "When a sync last succeeded",
                FAMILY,
            ),
            last_queued: registry.times(
                "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds",
                "When a change was last waiting for a sync",
                FAMILY,
            ),
            service_changes: registry
                .counter("kubeproxy_sync_proxy_rules_service_changes_total", "Changes to Services"),
            slice_changes: registry.counter(
                "kubeproxy_sync_proxy_rules_endpoint_changes_total",
                "Changes to EndpointSlices",
            ),
            service_changes_pending: registry.gauge(
                "kubeproxy_sync_proxy_rules_service_changes_pending",
                "Changes to Services that no sync has taken yet",
            ),
            slice_changes_pending: registry.gauge(
                "kubeproxy_sync_proxy_rules_endpoint_changes_pending",
                "Changes to EndpointSlices that no sync has taken yet",
            ),
            no_local_endpoints: registry.gauges(
                "kubeproxy_sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local policy whose endpoints are all on other nodes",
                &["ip_family", "traffic_policy"],
            ),
            sync_failures: registry.counters(
                "kubeproxy_sync_proxy_rules_nftables_sync_failures_total",
                "Syncs that failed",
                FAMILY,
            ),
            cleanup_failures: registry.counters(
                "kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total",
                "Failures to remove unused chains",
                FAMILY,
            ),
            conntrack_duration: duration(
                "kubeproxy_conntrack_reconciler_sync_duration_seconds",
                "How long passes over the conntrack table take",
            ),
            conntrack_deleted: registry.counters(
                "kubeproxy_conntrack_reconciler_deleted_entries_total",
                "Stale conntrack entries that were deleted",
                FAMILY,
            ),
            healthz_answers: registry.counters(
                "kubeproxy_proxy_healthz_total",
                "Answers to /healthz",
                &["code"],
            ),
            livez_answers: registry.counters(
                "kubeproxy_proxy_livez_total",
                "Answers to /livez",
                &["code"],
            ),
            requests: registry.counters(
                "rest_client_requests_total",
                "Requests to the API server",
                &["code", "host", "method"],
            ),
            request_duration: registry.histograms(
                "rest_client_request_duration_seconds",
                "How long the API server takes to begin its answer, watches excepted",
                &["host", "verb"],
                &CLIENT_BUCKETS,
            ),
            watch_stale: registry.float_gauge(
                "sluice_watch_stale_seconds",
                "For how long changes in the API server may have been missed",
            ),
            repairs: registry
                .counter("sluice_repairs_total", "Syncs that undid another program's changes"),
            objects_with_problems: registry.gauges(
                "sluice_objects_with_problems",
                "Objects that are not in force as written",
                &["reason"],
            ),
            events: registry.counters(
                "sluice_events_total",
                "Events, by what became of them",
                &["outcome"],
            ),
            fallback_ports: registry.gauges(
                "sluice_fallback_ports",
                "Service ports that use terminating endpoints for want of a ready one",
                &["ip_family", "traffic_policy"],
            ),
            balancer_episodes: registry.counters(
                "sluice_load_balancer_episodes_total",
                "Times that a load balancer began to show a sign of being broken",
                &["reason"],
            ),
            balancer_signs: registry.gauges(
                "sluice_load_balancer_signs",
                "Load balancers that now show a sign of being broken",
                &["reason"],
            ),
            drains_held: registry.gauge("sluice_drain_held", "preStop hooks that are being held"),
            drain_duration: registry.histograms(
                "sluice_drain_duration_seconds",
                "How long preStop hooks were held",
                &["outcome"],
                &[0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 45.0, 60.0, 120.0, 300.0],
            ),
            families: families.to_vec(),
            started: Timestamp::now(),
            registry,
        };
        // `increase()` misses the first step of a counter that appears with it.
        for outcome in ["drained", "unconfirmed", "timeout"] {
            metrics.drain_duration.with_label_values(&[outcome]);
        }
        for family in metrics.each_family() {
            for counter in
                [&metrics.sync_failures, &metrics.cleanup_failures, &metrics.conntrack_deleted]
            {
                counter.with_label_values(&family).reset();
            }
            metrics.conntrack_duration.with_label_values(&family);
        }
        Arc::new(metrics)
    }

    /// A pass over one family's conntrack entries has ended.
    pub(crate) fn conntrack_reconciled(&self, family: Family, took: Duration, deleted: u64) {
        self.conntrack_duration.with_label_values(&[label(family)]).observe(took.as_secs_f64());
        self.conntrack_deleted.with_label_values(&[label(family)]).inc_by(deleted);
    }

    pub(crate) fn drains_held(&self, hooks: usize) {
        self.drains_held.set(hooks as i64);
    }

    pub(crate) fn drain_released(&self, outcome: &'static str, held: Duration) {
        self.drain_duration.with_label_values(&[outcome]).observe(held.as_secs_f64());
    }

    pub(crate) fn healthz_answered(&self, status: StatusCode) {
        self.healthz_answers.with_label_values(&[status.as_str()]).inc();
    }

    pub(crate) fn livez_answered(&self, status: StatusCode) {
        self.livez_answers.with_label_values(&[status.as_str()]).inc();
    }

    fn objects_with(&self, reason: Reason) -> IntGauge {
        self.objects_with_problems.with_label_values(&[reason.to_string()])
    }

    fn each_family(&self) -> impl Iterator<Item = [&'static str; 1]> {
        self.families.iter().map(|&family| [label(family)])
    }
}

fn label(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}
