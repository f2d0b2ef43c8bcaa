//! The answers of port 10249.

mod services;

use std::convert::Infallible;
use std::sync::Arc;

use ::http::header::CONTENT_TYPE;
use ::http::{HeaderValue, StatusCode};
use serde_json::json;
use sluice_config::Settings;
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;

pub(crate) use self::services::ServiceMeter;
use crate::http::{self, ConnectInfo, FixedPort, Handler, Request, Response, Server};
use crate::node::affinity;
use crate::state::store::StoreReader;
use crate::telemetry::metrics::Metrics;

/// The classic format, which every Prometheus reads. OpenMetrics has no place for a gauge and a
/// counter that both end in `_total`, and writes kube-proxy's `le="1"` as `le="1.0"`.
const FORMAT: HeaderValue = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");

#[derive(Clone)]
pub(crate) struct Port {
    metrics: Arc<Metrics>,
    store: StoreReader,
    settings: watch::Receiver<Arc<Settings>>,
    /// One scrape at a time, so that many cannot take the CPU from syncs and probes. It holds the meter
    /// of `--service-metrics`.
    turn: Arc<Mutex<Option<ServiceMeter>>>,
}

impl Port {
    pub(crate) fn new(
        metrics: Arc<Metrics>,
        store: StoreReader,
        settings: watch::Receiver<Arc<Settings>>,
        services: Option<ServiceMeter>,
    ) -> Self {
        Self { metrics, store, settings, turn: Arc::new(Mutex::new(services)) }
    }

    /// It returns only if it must not retry a port that is taken.
    pub(crate) async fn serve(self, server: Server) -> anyhow::Result<Infallible> {
        let Settings { metrics_address: address, bind_hard_fail: hard_fail, .. } =
            **self.settings.borrow();
        let port =
            FixedPort { paths: "/metrics", flag: "--metrics-bind-address", address, hard_fail };
        port.serve(&server, &self.metrics.families, self.clone()).await
    }

    async fn scrape(&self) -> anyhow::Result<String> {
        let (metrics, store) = (self.metrics.clone(), self.store.clone());
        let mut turn = self.turn.clone().lock_owned().await;
        let render = move || {
            store.read(|cluster| metrics.read(cluster));
            // The other metrics matter most when the kernel cannot be read.
            if let Ok(overflows) = affinity::overflows(&metrics.families) {
                metrics.affinity_overflows.set(overflows.len() as f64);
            }
            let stale = store.stale_since().map(|since| since.elapsed());
            let mut text = metrics.render(stale.unwrap_or_default())?;
            turn.iter_mut().try_for_each(|services| services.write(&mut text))?;
            Ok(text)
        };
        spawn_blocking(render).await?
    }
}

impl Handler for Port {
    async fn answer(&self, request: Request, _: ConnectInfo) -> Response {
        match request.uri.path() {
            "/metrics" => match self.scrape().await {
                Ok(text) => {
                    let mut response = http::text(StatusCode::OK, text);
                    response.headers_mut().insert(CONTENT_TYPE, FORMAT);
                    response
                }
                Err(error) => http::text(StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            },
            "/configz" => {
                let config = self.settings.borrow().to_v1alpha1();
                http::json(StatusCode::OK, json!({"kubeproxy.config.k8s.io": config}).to_string())
            }
            "/proxyMode" => http::text(StatusCode::OK, "nftables"),
            "/healthz" => http::text(StatusCode::OK, "ok"),
            _ => http::not_found(),
        }
    }
}
