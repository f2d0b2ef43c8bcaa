//! The answers to probes, in kube-proxy's form.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use ::http::{HeaderName, StatusCode};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;
use sluice_drain::Probe;
use sluice_model::{Family, Name};
use tokio_util::sync::CancellationToken;

use super::status::{NEVER, Status};
use super::{Health, readiness};
use crate::http::{self, ConnectInfo, Handler, Request, Response};
use crate::telemetry::metrics::Metrics;

const WEIGHT: HeaderName = HeaderName::from_static("x-load-balancing-endpoint-weight");

/// Serves `/healthz`, `/livez` and `/readyz`.
#[derive(Clone)]
pub(crate) struct NodeProbes {
    pub(crate) health: Arc<Health>,
    pub(crate) metrics: Arc<Metrics>,
    /// Cancelled when a shutdown begins.
    pub(crate) leaving: CancellationToken,
}

impl Handler for NodeProbes {
    async fn answer(&self, request: Request, _: ConnectInfo) -> Response {
        let status = (self.health.status)();
        let question = match request.uri.path() {
            "/healthz" => Question::Healthz,
            "/livez" => Question::Livez,
            "/readyz" => return readiness::answer(&status, self.leaving.is_cancelled()),
            _ => return http::not_found(),
        };
        let has_found_rules = self.health.checks.lock().has_found_rules();
        let status = if has_found_rules { status.with_found_rules() } else { status };
        let answer =
            node_answer(question, &status, &self.health.families, Instant::now(), Timestamp::now());
        match question {
            Question::Healthz => self.metrics.healthz_answered(answer.status()),
            Question::Livez => self.metrics.livez_answered(answer.status()),
        }
        answer
    }
}

/// Serves every `healthCheckNodePort`, whatever the path and method.
#[derive(Clone)]
pub(super) struct ServiceProbes(pub(super) Arc<Health>);

impl Handler for ServiceProbes {
    async fn answer(&self, _: Request, ConnectInfo { local, peer, .. }: ConnectInfo) -> Response {
        let keeps_up = self.0.keeps_up();
        let checks = self.0.checks.lock();
        match checks.claimants(local.port(), Family::of(local.ip())).next() {
            Some((service, endpoints)) => {
                let answer = service_answer(service, endpoints, keeps_up);
                let passed = answer.status().is_success();
                (self.0.on_probe)(Probe { service: service.clone(), source: peer.ip(), passed });
                answer
            }
            // The listener is about to close.
            None => http::text(StatusCode::SERVICE_UNAVAILABLE, "no Service has this port\n"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Question {
    /// Should the node get traffic?
    Healthz,
    /// Does the proxy work, or would a restart help?
    Livez,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeBody {
    last_updated: Timestamp,
    current_time: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_eligible: Option<bool>,
    healthy: bool,
    status: BTreeMap<String, FamilyBody>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyBody {
    last_updated: Timestamp,
    healthy: bool,
}

fn node_answer(
    question: Question,
    status: &Status,
    families: &[Family],
    now: Instant,
    current_time: Timestamp,
) -> Response {
    // Unlike kube-proxy, a node that has no rules yet does not ask for traffic.
    let healthy =
        status.keeps_up(now) && (question == Question::Livez || status.last_sync.is_some());
    let node_eligible = (question == Question::Healthz).then_some(status.node_eligible);
    let passes = healthy && node_eligible != Some(false);
    let family = |family: &Family| {
        Some((family.to_string(), FamilyBody { last_updated: status.last_sync?, healthy }))
    };
    let body = NodeBody {
        last_updated: if passes { current_time } else { status.last_sync.unwrap_or(NEVER) },
        current_time,
        node_eligible,
        healthy,
        status: families.iter().filter_map(family).collect(),
    };
    http::json(code(passes), serde_json::to_vec(&body).expect("every key is a string"))
}

fn service_answer(service: &Name, endpoints: u32, keeps_up: bool) -> Response {
    let (namespace, name) = (Value::from(service.namespace()), Value::from(service.name()));
    let body = format!(
        "{{\n\
         \t\"service\": {{\n\
         \t\t\"namespace\": {namespace},\n\
         \t\t\"name\": {name}\n\
         \t}},\n\
         \t\"localEndpoints\": {endpoints},\n\
         \t\"serviceProxyHealthy\": {keeps_up}\n\
         }}"
    );
    let mut response = http::json(code(endpoints > 0 && keeps_up), body);
    response.headers_mut().insert(WEIGHT, endpoints.into());
    response
}

fn code(passes: bool) -> StatusCode {
    if passes { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

#[cfg(test)]
mod tests;
