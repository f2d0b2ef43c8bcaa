//! Empties the queues into the API server, one request at a time.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::events::v1::Event;
use kube::api::{Api, PostParams};
use sluice_model::Backoff;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{debug, warn};

use super::report::Report;
use super::sampling;
use crate::telemetry::metrics::Metrics;

/// The pause between two Events of a queue.
const PAUSE: Duration = Duration::from_millis(200);
const TIMEOUT: Duration = Duration::from_secs(10);
/// The retries take about two minutes, which outlasts a restart of the API server.
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
const RETRIES: usize = 7;

/// What became of an Event.
#[derive(Clone, Copy)]
pub(super) enum Outcome {
    Sent,
    Duplicate,
    LeftToOthers,
    Limited,
    Dropped,
    Failed,
}

impl Outcome {
    pub(super) fn count(self, metrics: &Metrics) {
        let label = match self {
            Self::Sent => "sent",
            Self::Duplicate => "duplicate",
            Self::LeftToOthers => "left_to_others",
            Self::Limited => "limited",
            Self::Dropped => "dropped",
            Self::Failed => "failed",
        };
        metrics.events.with_label_values(&[label]).inc();
    }
}

#[derive(Clone)]
pub(super) struct Sender {
    pub(super) client: kube::Client,
    pub(super) node_name: Arc<str>,
    pub(super) metrics: Arc<Metrics>,
}

impl Sender {
    pub(super) async fn send_all(self, mut queue: mpsc::Receiver<Report>) {
        while let Some(report) = queue.recv().await {
            self.send(&report).await;
        }
    }

    /// Sends only the Events for which this node is among the few that are chosen.
    pub(super) async fn send_sampled(self, mut queue: mpsc::Receiver<Report>) {
        let (counted, mut nodes) = watch::channel(None);
        tokio::spawn(sampling::count_nodes(self.client.clone(), counted));
        let mut random = fastrand::Rng::new();
        while let Some(report) = queue.recv().await {
            let Ok(Some(nodes)) = nodes.wait_for(Option::is_some).await.map(|it| *it) else {
                return;
            };
            match sampling::draw_delay(nodes, &mut random) {
                Some(delay) => {
                    sleep_until((report.created + delay).into()).await;
                    self.send(&report).await;
                }
                None => Outcome::LeftToOthers.count(&self.metrics),
            }
        }
    }

    async fn send(&self, report: &Report) {
        self.create(&report.event(&self.node_name)).await.count(&self.metrics);
        sleep(PAUSE).await;
    }

    /// An attempt that is repeated has the same name, so it cannot make a second Event.
    async fn create(&self, event: &Event) -> Outcome {
        let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
        let api = Api::<Event>::namespaced(self.client.clone(), namespace);
        let mut backoff = BACKOFF;
        let mut retries = (0..RETRIES).map(move |_| backoff.fail());
        loop {
            match timeout(TIMEOUT, api.create(&PostParams::default(), event)).await {
                Ok(Ok(_)) => return Outcome::Sent,
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {
                    return Outcome::Duplicate;
                }
                Ok(Err(kube::Error::Api(status))) if matches!(status.code, 400 | 402..=428) => {
                    warn!(
                        "an Event is refused: {:?}; sluice needs to create events.events.k8s.io",
                        status.message
                    );
                    return Outcome::Failed;
                }
                // The watches report an outage.
                Ok(Err(error)) => debug!("cannot send an Event: {error}"),
                Err(_) => debug!("cannot send an Event: no answer in {TIMEOUT:?}"),
            }
            let Some(pause) = retries.next() else { return Outcome::Failed };
            sleep(pause.mul_f64(1.0 + fastrand::f64())).await;
        }
    }
}
