//! The listeners, the HTTP/1 server behind all of our ports, and a client.
//!
//! Anyone who can reach the node can reach these ports, and a load balancer takes the node out of
//! service if they do not answer. So a new connection is always accepted, and at the limit an old one
//! is closed to make room.

mod client;
mod connection;
mod fixed;
mod listener;
mod listener_set;
mod pool;
mod sockets;
mod throttle;
mod turns;

use std::net::SocketAddr;

use ::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use ::http::{HeaderValue, StatusCode};
use bytes::Bytes;
use http_body_util::Full;

pub(crate) use client::{get, get_on};
pub(crate) use fixed::FixedPort;
pub(crate) use listener::{ListenError, Server, wildcard};
pub(crate) use listener_set::{ListenerEvent, ListenerSet};
pub(crate) use sockets::Sockets;
pub(crate) use throttle::Throttle;

/// A request's head. Bodies are not read.
pub(crate) type Request = ::http::request::Parts;
pub(crate) type Response = ::http::Response<Full<Bytes>>;

/// The addresses at the two ends of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConnectInfo {
    pub(crate) peer: SocketAddr,
    pub(crate) local: SocketAddr,
    /// What the peer connected to, which differs from `local` if a rule has redirected it.
    pub(crate) original: SocketAddr,
}

/// Answers the requests of a port.
pub(crate) trait Handler: Clone + Send + Sync + 'static {
    /// Whether to drop a request when its client stops sending. Otherwise the client may half-close
    /// the connection and still get the answer, as from Go's server.
    const CANCELS_ON_EOF: bool = false;

    /// Whether every other connection is closed before that of `request`, at the limit.
    fn is_evicted_last(_request: &Request) -> bool {
        false
    }

    /// Whether the connection is closed only after those of ordinary clients, whatever it is doing.
    fn is_privileged(&self, _info: ConnectInfo) -> bool {
        false
    }

    fn answer(&self, request: Request, info: ConnectInfo) -> impl Future<Output = Response> + Send;
}

pub(crate) fn json(status: StatusCode, body: impl Into<Bytes>) -> Response {
    response(status, "application/json", body.into())
}

pub(crate) fn text(status: StatusCode, body: impl Into<Bytes>) -> Response {
    response(status, "text/plain; charset=utf-8", body.into())
}

pub(crate) fn not_found() -> Response {
    text(StatusCode::NOT_FOUND, "404 page not found\n")
}

fn response(status: StatusCode, content_type: &'static str, body: Bytes) -> Response {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
