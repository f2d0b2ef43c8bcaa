//! Tells the owners of objects what is wrong: always in the log, and in a cluster by Events.
//!
//! Reporting never waits. What the queues cannot hold is only logged.

mod rate_limit;
mod report;
mod sampling;
mod sender;

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use sluice_model::{Key, Kind, Name, Pod, Problem};
use tokio::sync::mpsc;
use tracing::warn;

use self::rate_limit::RateLimit;
use self::report::{Report, Topic};
use self::sender::{Outcome, Sender};
use super::metrics::Metrics;

const QUEUE: usize = 1024;

type UidLookup = dyn Fn(&Name) -> Option<Box<str>> + Send + Sync;

pub(crate) struct Events {
    /// `None` without a cluster.
    queues: Option<Queues>,
    limit: Mutex<RateLimit>,
    service_uid: Box<UidLookup>,
    metrics: Arc<Metrics>,
}

struct Queues {
    /// Events that only this node can send.
    per_node: mpsc::Sender<Report>,
    /// Events that every node could send.
    cluster_wide: mpsc::Sender<Report>,
}

impl Events {
    /// Starts the tasks that send, and announces the start of the daemon on its Node.
    pub(crate) fn start(
        client: Option<kube::Client>,
        node_name: &str,
        service_uid: impl Fn(&Name) -> Option<Box<str>> + Send + Sync + 'static,
        metrics: Arc<Metrics>,
    ) -> Arc<Self> {
        let queues = client.map(|client| {
            let sender = Sender { client, node_name: node_name.into(), metrics: metrics.clone() };
            let (per_node, node_queue) = mpsc::channel(QUEUE);
            let (cluster_wide, cluster_queue) = mpsc::channel(QUEUE);
            tokio::spawn(sender.clone().send_all(node_queue));
            tokio::spawn(sender.send_sampled(cluster_queue));
            Queues { per_node, cluster_wide }
        });
        let service_uid = Box::new(service_uid);
        let events = Self { queues, limit: Mutex::default(), service_uid, metrics };
        let node = Key { kind: Kind::Node, name: Name::new("", node_name) };
        let note = concat!("Starting sluice ", env!("CARGO_PKG_VERSION"));
        // As in the kubelet's Events, the name stands for the UID; `kubectl describe` expects that.
        events.queue(Report::new(Topic::Starting, node, Some(node_name.into()), note));
        Arc::new(events)
    }

    pub(crate) fn problem(&self, problem: Problem) {
        warn!("{problem}");
        let Problem { object, uid, reason, message } = problem;
        self.queue(Report::new(Topic::Problem(reason), object, uid, &message));
    }

    /// The `healthCheckNodePort` of `service` does not answer for it on this node.
    pub(crate) fn health_port_failed(&self, service: &Name, message: &str) {
        self.warn_of_service(Topic::HealthPort, service, message);
    }

    /// The load balancer of `service` does not follow its health port on this node.
    pub(crate) fn balancer_is_broken(&self, reason: &'static str, service: &Name, message: &str) {
        self.warn_of_service(Topic::Balancer(reason), service, message);
    }

    /// Every node that ejects `endpoint` has this to say, so the cluster gets one Event for them all.
    pub(crate) fn endpoint_ejected(&self, service: &Name, endpoint: &str, message: &str) {
        self.warn_of_service(Topic::Ejection(report::hash([endpoint])), service, message);
    }

    fn warn_of_service(&self, topic: Topic, service: &Name, message: &str) {
        warn!("{message}");
        let uid = (self.service_uid)(service);
        let object = Key { kind: Kind::Service, name: service.clone() };
        self.queue(Report::new(topic, object, uid, message));
    }

    /// A preStop hook has run out of time. If its pod is not known, the Event goes to the Node.
    pub(crate) fn drain_timed_out(&self, pod: Option<&Pod>, node_name: &str, message: &str) {
        warn!("{message}");
        let node = Key { kind: Kind::Node, name: Name::new("", node_name) };
        self.queue(match pod {
            Some(pod) => Report::about_pod(Topic::DrainTimeout, pod, message),
            None => Report::new(Topic::DrainTimeout, node, Some(node_name.into()), message),
        });
    }

    fn queue(&self, report: Report) {
        let Some(Queues { per_node, cluster_wide }) = &self.queues else { return };
        let queue = if report.is_cluster_wide() { cluster_wide } else { per_node };
        let Ok(place) = queue.try_reserve() else { return Outcome::Dropped.count(&self.metrics) };
        if self.limit.lock().admits(report.subject(), Instant::now()) {
            place.send(report);
        } else {
            Outcome::Limited.count(&self.metrics);
        }
    }
}
