//! The routes of the gate's port: `/drain` for preStop hooks and pods, and the peer protocol.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use ::http::{Method, StatusCode};
use sluice_drain::protocol::{self, MAX_QUESTIONS};
use sluice_drain::{DrainRequest, Outcome, Release};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tracing::{debug, warn};

use super::input::{HookReply, Input, Inputs};
use super::local_pods::{LocalPods, Refusal};
use crate::http::{self, ConnectInfo, Handler, Request, Response};
use crate::node::interfaces;

const DRAIN_PATH: &str = "/drain";

#[derive(Clone)]
pub(super) struct Routes {
    inputs: Inputs,
    addresses: watch::Receiver<BTreeSet<IpAddr>>,
    local_pods: LocalPods,
    port: u16,
}

impl Handler for Routes {
    /// A hook whose caller has gone must not be held, or it would delay a shutdown.
    const CANCELS_ON_EOF: bool = true;

    /// Only the node and a limited number of calls from its pods are held. Any other request for
    /// this path is answered without waiting, so nobody can use the path to fill the port.
    fn is_evicted_last(request: &Request) -> bool {
        request.uri.path() == DRAIN_PATH
    }

    /// A hook must not be closed for a flood while its request waits to be read.
    fn is_privileged(&self, info: ConnectInfo) -> bool {
        is_redirected(info)
            || self.addresses.borrow().contains(&info.peer.ip())
            || info.peer.ip().is_loopback()
    }

    async fn answer(&self, request: Request, info: ConnectInfo) -> Response {
        let query = request.uri.query().unwrap_or_default();
        let response = match (&request.method, request.uri.path()) {
            (&Method::GET, DRAIN_PATH) => self.answer_drain(query, info).await,
            (&Method::GET, protocol::PATH) => self.answer_peer(query).await,
            _ => Some(http::not_found()),
        };
        let crashed =
            || http::text(StatusCode::INTERNAL_SERVER_ERROR, "the drain gate has crashed\n");
        response.unwrap_or_else(crashed)
    }
}

impl Routes {
    pub(super) fn new(
        inputs: Inputs,
        addresses: watch::Receiver<BTreeSet<IpAddr>>,
        local_pods: LocalPods,
        port: u16,
    ) -> Self {
        Self { inputs, addresses, local_pods, port }
    }

    async fn answer_drain(&self, query: &str, info: ConnectInfo) -> Option<Response> {
        if is_redirected(info) || interfaces::is_own(&self.addresses, info.peer.ip()) {
            self.answer_node(query, info.original.ip()).await
        } else {
            self.answer_pod(query, info.peer.ip()).await
        }
    }

    /// The kubelet's hook, or a call from a host-network pod or another instance.
    async fn answer_node(&self, query: &str, destination: IpAddr) -> Option<Response> {
        let request = DrainRequest::parse(query, destination)
            .and_then(|it| it.resolve_host_network(&self.addresses.borrow()));
        match request {
            Ok(request) => self.answer_on_release(request).await,
            Err(error) => {
                warn!("the preStop hook of the pod at {destination} is refused: {error}");
                Some(refuse(StatusCode::BAD_REQUEST, error))
            }
        }
    }

    async fn answer_pod(&self, query: &str, source: IpAddr) -> Option<Response> {
        let _permit = match self.local_pods.admit(source) {
            Ok(permit) => permit,
            Err(refusal) => {
                let status = match refusal {
                    Refusal::Starting => StatusCode::SERVICE_UNAVAILABLE,
                    Refusal::Stranger(_) => StatusCode::FORBIDDEN,
                    Refusal::TooManyCalls => StatusCode::TOO_MANY_REQUESTS,
                };
                return Some(refuse(status, refusal));
            }
        };
        match DrainRequest::parse(query, source) {
            Ok(request) if request.is_only_about(source) => self.answer_on_release(request).await,
            Ok(_) => {
                let reason = format!(
                    "the pod at {source} may ask only about itself; remove address, known and passed"
                );
                Some(refuse(StatusCode::FORBIDDEN, reason))
            }
            Err(error) => Some(refuse(StatusCode::BAD_REQUEST, error)),
        }
    }

    async fn answer_on_release(&self, request: DrainRequest) -> Option<Response> {
        let release = self.hold(request).await?;
        let timed_out = release.outcome == Outcome::Timeout;
        let status = if timed_out { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::OK };
        Some(http::json(status, serde_json::to_vec(&release).expect("every key is a string")))
    }

    async fn hold(&self, request: DrainRequest) -> Option<Release> {
        debug!(address = %request.address, "holding a preStop hook");
        let (open, started, (sender, mut replies)) =
            (self.inputs.open(), Instant::now(), mpsc::unbounded_channel());
        self.inputs.send(Input::DrainRequest(open.id, request, sender));
        loop {
            let remainder = match replies.recv().await? {
                HookReply::Release(release) => return Some(release),
                HookReply::Forward(remainder) => remainder,
            };
            if let Some(release) = self.forward(remainder).await {
                return Some(Release {
                    waited_seconds: started.elapsed().as_secs_f64(),
                    ..release
                });
            }
            self.inputs.send(Input::ForwardFailed(open.id));
        }
    }

    /// Sends a hook to the instance that now has the port. `None` if that one does not answer it.
    async fn forward(&self, mut request: DrainRequest) -> Option<Release> {
        let send = async |request: &DrainRequest| {
            let path = format!("{DRAIN_PATH}?{}", request.query());
            let reply = http::get((Ipv4Addr::LOCALHOST, self.port).into(), &path);
            timeout(request.timeout(Duration::ZERO) + Duration::from_secs(1), reply)
                .await
                .ok()?
                .ok()
        };
        let mut reply = send(&request).await?;
        if reply.status() == StatusCode::BAD_REQUEST {
            // An older release, as in a rollback, refuses the parameter `known`.
            request.known.clear();
            reply = send(&request).await?;
        }
        serde_json::from_slice(reply.body()).ok()
    }

    async fn answer_peer(&self, query: &str) -> Option<Response> {
        let Some(questions) = protocol::parse(query) else {
            let usage =
                format!("give up to {MAX_QUESTIONS} of q=VERSION,NAMESPACE/SERVICE,ADDRESS:PORT\n");
            return Some(http::text(StatusCode::BAD_REQUEST, usage));
        };
        let answer = self.inputs.ask(questions).await?;
        let body = serde_json::to_vec(&answer).expect("every key is a string");
        Some(http::json(StatusCode::OK, body))
    }
}

/// Only the node's own connections are redirected. With `route_localnet`, a neighbour can reach a
/// loopback address as well.
fn is_redirected(info: ConnectInfo) -> bool {
    info.local.ip().is_loopback() && !info.original.ip().is_loopback()
}

fn refuse(status: StatusCode, reason: impl Display) -> Response {
    http::text(status, format!("{reason}\n"))
}
