//! The routes of the gate's port: `/drain` for preStop hooks, and the peer protocol.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use ::http::{Method, StatusCode};
use sluice_drain::protocol::{self, MAX_QUESTIONS};
use sluice_drain::{DrainRequest, Outcome, Release, RequestId};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::timeout;
use tracing::{debug, warn};

use super::input::{HookReply, Input, Inputs};
use crate::http::{self, ConnectInfo, Handler, Request, Response};
use crate::node::interfaces;

#[derive(Clone)]
pub(super) struct Routes {
    inputs: Inputs,
    addresses: watch::Receiver<BTreeSet<IpAddr>>,
    port: u16,
    next_id: Arc<AtomicU64>,
}

/// Tells the gate when a request's task ends, also if its connection was closed.
struct OpenRequest<'a>(RequestId, &'a Inputs);

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        self.1.send(Input::RequestClosed(self.0));
    }
}

impl Handler for Routes {
    /// A hook whose caller has gone must not be held, or it would delay a shutdown.
    const CANCELS_ON_EOF: bool = true;

    async fn answer(&self, request: Request, info: ConnectInfo) -> Response {
        let query = request.uri.query().unwrap_or_default();
        let response = match (&request.method, request.uri.path()) {
            (&Method::GET, "/drain") => self.answer_hook(query, info).await,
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
        port: u16,
    ) -> Self {
        Self { inputs, addresses, port, next_id: Arc::default() }
    }

    fn open(&self) -> OpenRequest<'_> {
        OpenRequest(RequestId(self.next_id.fetch_add(1, Ordering::Relaxed)), &self.inputs)
    }

    async fn answer_hook(&self, query: &str, info: ConnectInfo) -> Option<Response> {
        // Only the node's own connections are redirected. With `route_localnet`, a neighbour can
        // reach a loopback address as well.
        let is_redirected = info.local.ip().is_loopback() && !info.original.ip().is_loopback();
        if !is_redirected && !interfaces::is_own(&self.addresses, info.peer.ip()) {
            return Some(http::text(
                StatusCode::FORBIDDEN,
                "only the node itself may call /drain\n",
            ));
        }
        let request = DrainRequest::parse(query, info.original.ip())
            .and_then(|it| it.resolve_host_network(&self.addresses.borrow()));
        let request = match request {
            Ok(request) => request,
            Err(error) => {
                warn!("the preStop hook of the pod at {} is refused: {error}", info.original.ip());
                return Some(http::text(StatusCode::BAD_REQUEST, format!("{error}\n")));
            }
        };
        let release = self.hold(request).await?;
        let timed_out = release.outcome == Outcome::Timeout;
        let status = if timed_out { StatusCode::GATEWAY_TIMEOUT } else { StatusCode::OK };
        Some(http::json(status, serde_json::to_vec(&release).expect("every key is a string")))
    }

    async fn hold(&self, request: DrainRequest) -> Option<Release> {
        debug!(address = %request.address, "holding a preStop hook");
        let (open, started, (sender, mut replies)) =
            (self.open(), Instant::now(), mpsc::unbounded_channel());
        self.inputs.send(Input::DrainRequest(open.0, request, sender));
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
            self.inputs.send(Input::ForwardFailed(open.0));
        }
    }

    /// Sends a hook to the instance that now has the port. `None` if that one does not answer it.
    async fn forward(&self, mut request: DrainRequest) -> Option<Release> {
        let send = async |request: &DrainRequest| {
            let path = format!("/drain?{}", request.query());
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
        let (open, (sender, answer)) = (self.open(), oneshot::channel());
        self.inputs.send(Input::PeerRequest(open.0, questions, sender));
        let body = serde_json::to_vec(&answer.await.ok()?).expect("every key is a string");
        Some(http::json(StatusCode::OK, body))
    }
}
