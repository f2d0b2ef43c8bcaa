//! Connections to the API server: kube's own stack, but with TCP keepalives and without retries,
//! which would hide an outage from the log and from our backoff.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use http::Request;
use http::header::{AUTHORIZATION, PROXY_AUTHORIZATION};
use http::uri::Scheme;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::{Body, ConfigExt};
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

use super::failure::causes;
use super::proxy::{Connector, Proxy};
use super::tls;
use super::token::BearerToken;

/// Covers DNS and TLS too. The kernel repeats a SYN after 1, 3 and 7 seconds and then not until
/// 15, so a longer wait would be late to notice that the server is back.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// A watch sends nothing, so only a keepalive shows that the server's machine has restarted, or
/// that its address has moved to another. This bounds how long that goes unnoticed.
const KEEPALIVE: Duration = Duration::from_secs(3);
/// After so many more go unanswered, the connection is given up. One that outlived a longer cut would
/// wait for the server's next retransmission, which by then is over 5 s away.
const KEEPALIVE_PROBES: u32 = 3;
const KEEPALIVE_RETRY: Duration = Duration::from_secs(1);

pub(super) fn client(config: &Config, proxy: Option<Proxy>) -> anyhow::Result<Client> {
    let token = BearerToken::of(&config.auth_info)?.map(Arc::new);
    let basic_auth = if token.is_none() { config.auth_layer()? } else { None };
    // A tunnel takes the proxy's password in its CONNECT, and must not pass it on to the server.
    let forwarder = proxy.as_ref().filter(|proxy| proxy.forwards_to(&config.cluster_url));
    let proxy_authorization = forwarder.and_then(Proxy::authorization);
    let authorize = move |mut request: Request<Body>| {
        if let Some(token) = &token {
            request.headers_mut().insert(AUTHORIZATION, token.header(Instant::now()));
        }
        if let Some(header) = &proxy_authorization {
            request.headers_mut().insert(PROXY_AUTHORIZATION, header.clone());
        }
        request
    };

    let mut connector = TimeoutConnector::new(connector(config, proxy.clone())?);
    connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let http: legacy::Client<_, Body> =
        legacy::Builder::new(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector);
    let name_proxy = move |error: legacy::Error| match &proxy {
        Some(proxy) => BoxError::from(format!("through {proxy}: {}", causes(&error))),
        None => error.into(),
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(basic_auth)
        .layer(config.extra_headers_layer()?)
        .map_request(authorize)
        .map_err(name_proxy)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

fn connector(config: &Config, proxy: Option<Proxy>) -> anyhow::Result<HttpsConnector<Connector>> {
    let uses_tls = config.cluster_url.scheme() == Some(&Scheme::HTTPS)
        || proxy.as_ref().is_some_and(Proxy::uses_tls);
    let tls = tls::client_config(config, uses_tls)?;
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name = name.clone().try_into().context("tls-server-name is not a host's name")?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    Ok(https.enable_http1().wrap_connector(Connector { tcp: tcp(), proxy, tls: Arc::new(tls) }))
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    // The first request follows the end of the TLS handshake, and would wait 40 ms for its delayed ACK.
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE_RETRY));
    tcp.set_keepalive_retries(Some(KEEPALIVE_PROBES));
    tcp
}
