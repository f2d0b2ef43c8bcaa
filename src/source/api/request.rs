//! The requests for a list and a watch, and their answers as chunks of bytes.

use std::time::Duration;

use bytes::Bytes;
use http::header::{
    ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, HeaderValue, RETRY_AFTER,
};
use http_body_util::BodyExt;
use kube::client::Body;
use sluice_model::{ApiStatus, Encoding, Kind, Name};
use tokio::task::yield_now;
use tokio::time::timeout;

use super::failure::Failure;
use super::gzip::Inflater;

const PAGE_ITEMS: &str = "500";
const MAX_ERROR_BYTES: usize = 64 << 10;
/// A server that sends nothing for this long is given up. It is longer than any watch.
const SILENCE: Duration = Duration::from_secs(85);

/// The objects that a list or a watch asks for.
pub(super) struct Collection {
    pub(super) kind: Kind,
    namespace: Option<String>,
    selector: Option<(&'static str, String)>,
}

impl Collection {
    /// The objects of `kind` that decide the rules.
    pub(super) fn of(kind: Kind, node_name: &str) -> Self {
        let selector = match kind {
            Kind::EndpointSlice => {
                Some(("labelSelector", "!service.kubernetes.io/headless".into()))
            }
            Kind::Node => Some(("fieldSelector", format!("metadata.name={node_name}"))),
            // Services of other proxies are wanted too: their ClusterIPs must be left alone.
            Kind::Service | Kind::ServiceCidr => None,
        };
        Self { kind, namespace: None, selector }
    }

    pub(super) fn slices_of(service: &Name) -> Self {
        let selector = ("labelSelector", format!("kubernetes.io/service-name={}", service.name()));
        let namespace = Some(service.namespace().into());
        Self { kind: Kind::EndpointSlice, namespace, selector: Some(selector) }
    }

    /// No object of the same kind. A consistent list of it reads one key, and gives etcd's revision.
    pub(super) fn empty(&self) -> Self {
        let is_namespaced = matches!(self.kind, Kind::Service | Kind::EndpointSlice);
        let namespace = self.namespace.clone().or_else(|| is_namespaced.then(|| "default".into()));
        let selector = ("fieldSelector", "metadata.name=sluice-revision-check".into());
        Self { kind: self.kind, namespace, selector: Some(selector) }
    }

    pub(super) fn path(&self, query: Query<'_>) -> String {
        let (version, plural) = (self.kind.api_version(), self.kind.plural());
        let root = if version.contains('/') { "apis" } else { "api" };
        let scope = self.namespace.as_ref().map_or(String::new(), |it| format!("namespaces/{it}/"));
        format!("/{root}/{version}/{scope}{plural}?{}", query.encode(self.selector.clone()))
    }
}

/// How recent a list must be.
#[derive(Clone, Debug, PartialEq)]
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
pub(super) struct ResponseBody {
    pub(super) encoding: Encoding,
    body: Body,
    inflater: Option<Inflater>,
}

impl ResponseBody {
    /// No wait, for the head or for any chunk, lasts longer than [`SILENCE`].
    pub(super) async fn get(
        client: &kube::Client,
        path: String,
        accepts_gzip: bool,
    ) -> Result<Self, Failure> {
        let mut request =
            http::Request::get(path).header(ACCEPT, HeaderValue::from_static(Encoding::ACCEPT));
        if accepts_gzip {
            request = request.header(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let request = request.body(Body::empty()).map_err(kube::Error::HttpError)?;
        let response = timeout(SILENCE, client.send(request)).await;
        let (head, body) = response.map_err(|_| Failure::Silent(SILENCE))??.into_parts();
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let is_gzip = header(CONTENT_ENCODING).is_some_and(|it| it.eq_ignore_ascii_case("gzip"));
        let encoding = Encoding::of(header(CONTENT_TYPE).unwrap_or_default());
        let body = Self { encoding, body, inflater: is_gzip.then(Inflater::new) };
        if head.status.is_success() {
            return Ok(body);
        }

        let message = timeout(SILENCE, body.into_message()).await.unwrap_or_default();
        let retry_after = header(RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
        let status = ApiStatus { code: head.status.as_u16(), message };
        Err(Failure::Refused { status, retry_after: retry_after.map(Duration::from_secs) })
    }

    /// The next bytes, or `None` at the end. It is safe to cancel.
    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Failure> {
        let Some(inflater) = &mut self.inflater else { return receive(&mut self.body).await };
        if inflater.needs_input() {
            match receive(&mut self.body).await? {
                Some(input) => inflater.push(input),
                None => return Ok(inflater.finish().map(|()| None)?),
            }
        } else {
            // What one read brings can inflate to megabytes, and the health ports share this thread.
            yield_now().await;
        }
        Ok(Some(inflater.inflate()?))
    }

    /// The message of a `Status`, or else the start of what a proxy has answered.
    async fn into_message(mut self) -> String {
        let mut body = Vec::new();
        while body.len() < MAX_ERROR_BYTES
            && let Ok(Some(chunk)) = self.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
        let body = Bytes::from(body);
        match ApiStatus::decode(self.encoding, &body) {
            Ok(status) => status.message,
            Err(_) => String::from_utf8_lossy(&body).trim().chars().take(200).collect(),
        }
    }
}

async fn receive(body: &mut Body) -> Result<Option<Bytes>, Failure> {
    let frame = timeout(SILENCE, body.frame()).await;
    let frame = frame.map_err(|_| Failure::Silent(SILENCE))?.transpose()?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}
