//! The requests for a list and a watch, and their answers as chunks of bytes.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, HeaderValue, RETRY_AFTER};
use http_body_util::{BodyExt, Limited};
use kube::client::Body;
use sluice_model::{ApiStatus, Kind, Name};
use tokio::time::timeout;

use super::failure::Failure;

const PAGE_ITEMS: &str = "500";
const MAX_ERROR_BYTES: usize = 64 << 10;

/// Where the API keeps a kind.
pub(super) struct Resource {
    prefix: &'static str,
    pub(super) group: &'static str,
    pub(super) plural: &'static str,
}

impl Resource {
    pub(super) fn of(kind: Kind) -> Self {
        let (prefix, group, plural) = match kind {
            Kind::Service => ("/api", "", "services"),
            Kind::EndpointSlice => ("/apis/", "discovery.k8s.io", "endpointslices"),
            Kind::Node => ("/api", "", "nodes"),
            Kind::ServiceCidr => ("/apis/", "networking.k8s.io", "servicecidrs"),
        };
        Self { prefix, group, plural }
    }
}

/// How recent a list must be.
#[derive(Clone, Debug)]
pub(super) enum Freshness {
    /// Whatever the server's cache holds, which is cheapest.
    Any,
    /// No older than what we have seen, even from a server that lags behind the last one.
    NotOlderThan(String),
    /// As etcd has it now.
    Latest,
}

#[derive(Clone, Copy)]
pub(super) enum Query<'a> {
    List(&'a Freshness),
    NextPage { token: &'a str },
    Watch { from: &'a str, seconds: u64 },
}

impl Query<'_> {
    /// For the objects of `kind` that decide the rules.
    pub(super) fn path(self, kind: Kind, node_name: &str) -> String {
        let selector = match kind {
            Kind::EndpointSlice => {
                Some(("labelSelector", "!service.kubernetes.io/headless".into()))
            }
            Kind::Node => Some(("fieldSelector", format!("metadata.name={node_name}"))),
            // Services of other proxies are wanted too: their ClusterIPs must be left alone.
            Kind::Service | Kind::ServiceCidr => None,
        };
        let Resource { prefix, group, plural } = Resource::of(kind);
        format!("{prefix}{group}/v1/{plural}?{}", self.encode(selector))
    }

    /// For the slices of one Service.
    pub(super) fn slices_of(self, service: &Name) -> String {
        let selector = ("labelSelector", format!("kubernetes.io/service-name={}", service.name()));
        let Resource { prefix, group, plural } = Resource::of(Kind::EndpointSlice);
        let (namespace, query) = (service.namespace(), self.encode(Some(selector)));
        format!("{prefix}{group}/v1/namespaces/{namespace}/{plural}?{query}")
    }

    fn encode(self, selector: Option<(&str, String)>) -> String {
        let mut query = form_urlencoded::Serializer::new(String::new());
        match self {
            Self::List(Freshness::Any) => {
                query.extend_pairs([("resourceVersion", "0"), ("limit", PAGE_ITEMS)])
            }
            // With a limit, servers before 1.33 would go to etcd instead of their cache.
            Self::List(Freshness::NotOlderThan(version)) => query
                .append_pair("resourceVersion", version)
                .append_pair("resourceVersionMatch", "NotOlderThan"),
            // In one piece, so that no continue token can expire a second time.
            Self::List(Freshness::Latest) => &mut query,
            Self::NextPage { token } => {
                query.extend_pairs([("continue", token), ("limit", PAGE_ITEMS)])
            }
            Self::Watch { from, seconds } => query
                .extend_pairs([("watch", "true"), ("allowWatchBookmarks", "true")])
                .append_pair("resourceVersion", from)
                .append_pair("timeoutSeconds", &seconds.to_string()),
        };
        query.extend_pairs(selector).finish()
    }
}

/// The body of a successful answer.
pub(super) struct Answer {
    body: Body,
    silence: Duration,
}

impl Answer {
    /// No wait, for the head or for any chunk, lasts longer than `silence`.
    pub(super) async fn get(
        client: &kube::Client,
        path: String,
        silence: Duration,
    ) -> Result<Self, Failure> {
        let request = http::Request::get(path)
            .header(ACCEPT, HeaderValue::from_static("application/json"))
            .body(Body::empty())
            .map_err(kube::Error::HttpError)?;
        let response = timeout(silence, client.send(request)).await;
        let (head, body) = response.map_err(|_| Failure::Silent(silence))??.into_parts();
        if head.status.is_success() {
            return Ok(Self { body, silence });
        }

        let body = timeout(silence, Limited::new(body, MAX_ERROR_BYTES).collect()).await;
        let body = body.ok().and_then(Result::ok).map(|body| body.to_bytes()).unwrap_or_default();
        let message = match serde_json::from_slice::<ApiStatus>(&body) {
            Ok(status) => status.message,
            Err(_) => String::from_utf8_lossy(&body).trim().chars().take(200).collect(),
        };
        let retry_after = (head.headers.get(RETRY_AFTER))
            .and_then(|seconds| seconds.to_str().ok()?.parse().ok())
            .map(Duration::from_secs);
        let status = ApiStatus { code: head.status.as_u16(), message };
        Err(Failure::Refused { status, retry_after })
    }

    /// The next bytes, or `None` at the end. It is safe to cancel.
    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let frame = timeout(self.silence, self.body.frame()).await;
        let frame = frame.map_err(|_| Failure::Silent(self.silence))?.transpose()?;
        Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
    }
}
