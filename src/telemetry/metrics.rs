//! What port 10249 reports. The `kubeproxy_*` families have kube-proxy's names, labels and buckets.
//!
//! A new metric is a field of [`Metrics`], a line in [`Metrics::register`] and a row in the manual.

mod client;
mod process;
mod scrape;
mod syncs;

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus::{
    Gauge, GaugeVec, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Registry,
};
use prometheus::{
    register_gauge_vec_with_registry as gauge_vec, register_gauge_with_registry as gauge,
    register_histogram_vec_with_registry as histogram_vec,
    register_int_counter_vec_with_registry as int_counter_vec,
    register_int_counter_with_registry as int_counter,
    register_int_gauge_vec_with_registry as int_gauge_vec,
    register_int_gauge_with_registry as int_gauge,
};
use sluice_model::{FailureCause, Family, Reason};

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
    pub(crate) affinity_overflows: Gauge,
    /// Since when the watch of the drain gate's peers has been stale.
    peers_stale_since: Mutex<Option<Instant>>,
    /// Locked, so that two scrapes do not both add the same lines.
    dropped_log_lines: Mutex<IntCounter>,
    repairs: IntCounter,
    objects_with_problems: IntGaugeVec,
    pub(crate) events: IntCounterVec,
    fallback_ports: IntGaugeVec,
    pub(crate) balancer_episodes: IntCounterVec,
    pub(crate) balancer_symptoms: IntGaugeVec,
    pub(crate) rescues: IntCounterVec,
    pub(crate) ejections: IntCounterVec,
    ejected: IntGaugeVec,
    drains_held: IntGauge,
    drain_duration: HistogramVec,
}

impl Metrics {
    pub(crate) fn new(families: &[Family]) -> Arc<Self> {
        Arc::new(Self::register(families).expect("the metrics' names are valid and distinct"))
    }

    fn register(families: &[Family]) -> prometheus::Result<Self> {
        let registry = Registry::default();
        let doubling = Vec::from_iter((0..15).map(|power| 0.001 * f64::from(1 << power)));
        let duration =
            |name: &str, help: &str| histogram_vec!(name, help, FAMILY, doubling.clone(), registry);
        let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
        let programming =
            Vec::from_iter([0.0, 0.25, 0.5].into_iter().chain(seconds.map(f64::from)));

        let build = int_gauge_vec!("sluice_build_info", "Always 1", &["version"], registry)?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        let metrics = Self {
            sync_duration: duration(
                "kubeproxy_sync_proxy_rules_duration_seconds",
                "How long syncs take",
            )?,
            full_sync_duration: duration(
                "kubeproxy_sync_full_proxy_rules_duration_seconds",
                "How long syncs take that read the tables back",
            )?,
            partial_sync_duration: duration(
                "kubeproxy_sync_partial_proxy_rules_duration_seconds",
                "How long syncs take that write only what changed",
            )?,
            programming_duration: histogram_vec!(
                "kubeproxy_network_programming_duration_seconds",
                "From a change to a pod or Service until its slice is in the kernel",
                FAMILY,
                programming,
                registry
            )?,
            last_sync: gauge_vec!(
                "kubeproxy_sync_proxy_rules_last_timestamp_seconds",
                "When a sync last succeeded",
                FAMILY,
                registry
            )?,
            last_queued: gauge_vec!(
                "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds",
                "When a change was last waiting for a sync",
                FAMILY,
                registry
            )?,
            service_changes: int_counter!(
                "kubeproxy_sync_proxy_rules_service_changes_total",
                "Changes to Services",
                registry
            )?,
            slice_changes: int_counter!(
                "kubeproxy_sync_proxy_rules_endpoint_changes_total",
                "Changes to EndpointSlices",
                registry
            )?,
            service_changes_pending: int_gauge!(
                "kubeproxy_sync_proxy_rules_service_changes_pending",
                "Changes to Services that no sync has taken yet",
                registry
            )?,
            slice_changes_pending: int_gauge!(
                "kubeproxy_sync_proxy_rules_endpoint_changes_pending",
                "Changes to EndpointSlices that no sync has taken yet",
                registry
            )?,
            no_local_endpoints: int_gauge_vec!(
                "kubeproxy_sync_proxy_rules_no_local_endpoints_total",
                "Service ports with a Local policy whose endpoints are all on other nodes",
                &["ip_family", "traffic_policy"],
                registry
            )?,
            sync_failures: int_counter_vec!(
                "kubeproxy_sync_proxy_rules_nftables_sync_failures_total",
                "Syncs that failed",
                FAMILY,
                registry
            )?,
            cleanup_failures: int_counter_vec!(
                "kubeproxy_sync_proxy_rules_nftables_cleanup_failures_total",
                "Failures to remove unused chains",
                FAMILY,
                registry
            )?,
            conntrack_duration: duration(
                "kubeproxy_conntrack_reconciler_sync_duration_seconds",
                "How long passes over the conntrack table take",
            )?,
            conntrack_deleted: int_counter_vec!(
                "kubeproxy_conntrack_reconciler_deleted_entries_total",
                "Stale conntrack entries that were deleted",
                FAMILY,
                registry
            )?,
            healthz_answers: int_counter_vec!(
                "kubeproxy_proxy_healthz_total",
                "Answers to /healthz",
                &["code"],
                registry
            )?,
            livez_answers: int_counter_vec!(
                "kubeproxy_proxy_livez_total",
                "Answers to /livez",
                &["code"],
                registry
            )?,
            requests: int_counter_vec!(
                "rest_client_requests_total",
                "Requests to the API server",
                &["code", "host", "method"],
                registry
            )?,
            request_duration: histogram_vec!(
                "rest_client_request_duration_seconds",
                "How long the API server takes to begin its answer, watches excepted",
                &["host", "verb"],
                CLIENT_BUCKETS.into(),
                registry
            )?,
            affinity_overflows: gauge!(
                "sluice_affinity_full_frontends",
                "Frontends at which session affinity has had no room for a client in the last 10 minutes",
                registry
            )?,
            watch_stale: gauge!(
                "sluice_watch_stale_seconds",
                "For how long changes in the API server may have been missed",
                registry
            )?,
            dropped_log_lines: Mutex::new(int_counter!(
                "sluice_log_lines_dropped_total",
                "Log lines that standard error did not take",
                registry
            )?),
            repairs: int_counter!(
                "sluice_repairs_total",
                "Syncs that undid another program's changes",
                registry
            )?,
            objects_with_problems: int_gauge_vec!(
                "sluice_objects_with_problems",
                "Objects that are not in force as written",
                &["reason"],
                registry
            )?,
            events: int_counter_vec!(
                "sluice_events_total",
                "Events, by what became of them",
                &["outcome"],
                registry
            )?,
            fallback_ports: int_gauge_vec!(
                "sluice_fallback_ports",
                "Service ports that use terminating endpoints for want of a ready one",
                &["ip_family", "traffic_policy"],
                registry
            )?,
            balancer_episodes: int_counter_vec!(
                "sluice_load_balancer_episodes_total",
                "Times that a load balancer began to show a sign of being broken",
                &["reason"],
                registry
            )?,
            balancer_symptoms: int_gauge_vec!(
                "sluice_load_balancer_signs",
                "Load balancers that now show a sign of being broken",
                &["reason"],
                registry
            )?,
            rescues: int_counter_vec!(
                "sluice_failover_rescues_total",
                "TCP connection attempts that failed and were tried again",
                &["cause"],
                registry
            )?,
            ejections: int_counter_vec!(
                "sluice_failover_ejections_total",
                "Times that this node stopped choosing an endpoint",
                &["cause"],
                registry
            )?,
            ejected: int_gauge_vec!(
                "sluice_failover_ejected_endpoints",
                "Endpoints that this node does not choose now. Each port counts",
                &["cause"],
                registry
            )?,
            drains_held: int_gauge!(
                "sluice_drain_held",
                "preStop hooks that are being held",
                registry
            )?,
            drain_duration: histogram_vec!(
                "sluice_drain_duration_seconds",
                "How long preStop hooks were held",
                &["outcome"],
                vec![
                    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 45.0, 60.0, 120.0, 300.0
                ],
                registry
            )?,
            peers_stale_since: Mutex::default(),
            families: families.to_vec(),
            started: Timestamp::now(),
            registry,
        };
        // `increase()` misses the first step of a counter that appears with it.
        for outcome in ["drained", "unconfirmed", "timeout"] {
            metrics.drain_duration.with_label_values(&[outcome]);
        }
        for cause in FailureCause::ALL {
            [&metrics.rescues, &metrics.ejections]
                .iter()
                .for_each(|it| it.with_label_values(&[cause.name()]).reset());
        }
        for family in metrics.each_family() {
            for counter in
                [&metrics.sync_failures, &metrics.cleanup_failures, &metrics.conntrack_deleted]
            {
                counter.with_label_values(&family).reset();
            }
            metrics.conntrack_duration.with_label_values(&family);
        }
        Ok(metrics)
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
