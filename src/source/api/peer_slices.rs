//! The slices of the `--drain-peers` Service. The main watch leaves headless slices out, and its
//! decoder the names of nodes.

use std::time::Instant;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use serde::Deserialize;
use sluice_model::{ApiStatus, Kind, ListEnd, Name, StreamError};

use super::failure::Failure;
use super::reflector::Store;
use super::request::{Answer, Query};

/// What has become of the slices, or of the watch.
pub(crate) enum SliceNews {
    /// These are all.
    Listed(Vec<EndpointSlice>),
    Changed(Box<EndpointSlice>),
    Deleted(String),
    /// Changes may be missed from now on.
    Stale,
    Current,
}

pub(super) struct PeerSlices<F> {
    pub(super) service: Name,
    pub(super) tell: F,
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Vec<EndpointSlice>,
}

#[derive(Deserialize)]
#[serde(tag = "type", content = "object", rename_all = "UPPERCASE")]
enum Event {
    #[serde(alias = "ADDED")]
    Modified(Box<EndpointSlice>),
    Deleted(Box<EndpointSlice>),
    Bookmark(Box<EndpointSlice>),
    Error(ApiStatus),
}

impl<F: Fn(SliceNews)> PeerSlices<F> {
    /// Returns the version that the watch has reached.
    fn apply(&self, line: &[u8]) -> Result<Option<String>, Failure> {
        let (news, version) = match serde_json::from_slice(line).map_err(StreamError::from)? {
            Event::Modified(mut slice) => {
                let version = slice.metadata.resource_version.take();
                (SliceNews::Changed(slice), version)
            }
            Event::Deleted(slice) => {
                let name = slice.metadata.name.unwrap_or_default();
                (SliceNews::Deleted(name), slice.metadata.resource_version)
            }
            Event::Bookmark(slice) => return Ok(slice.metadata.resource_version),
            Event::Error(status) => return Err(Failure::Aborted(status)),
        };
        (self.tell)(news);
        Ok(version)
    }
}

impl<F: Fn(SliceNews)> Store for PeerSlices<F> {
    type Listing = Vec<EndpointSlice>;

    const MEANWHILE: &str = "preStop hooks are held";

    fn kind(&self) -> Kind {
        Kind::EndpointSlice
    }

    fn subject(&self) -> &str {
        "the slices of --drain-peers"
    }

    fn path(&self, query: Query<'_>) -> String {
        query.slices_of(&self.service)
    }

    fn begin_list(&self) -> Self::Listing {
        Vec::new()
    }

    async fn read_page(
        &self,
        mut page: Answer,
        into: &mut Self::Listing,
    ) -> Result<ListEnd, Failure> {
        let mut body = Vec::new();
        while let Some(chunk) = page.chunk().await? {
            body.extend_from_slice(&chunk);
        }
        let Page { metadata, items } = serde_json::from_slice(&body).map_err(StreamError::from)?;
        into.extend(items);
        Ok(ListEnd {
            resource_version: metadata.resource_version.unwrap_or_default(),
            continue_token: metadata.continue_.filter(|token| !token.is_empty()),
        })
    }

    fn finish_list(&self, slices: Self::Listing, _: &str, _: Option<Instant>) {
        (self.tell)(SliceNews::Listed(slices));
    }

    async fn read_events(&self, mut watch: Answer, version: &mut String) -> Result<(), Failure> {
        let mut line = Vec::new();
        while let Some(chunk) = watch.chunk().await? {
            for part in chunk.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(part);
                if line.ends_with(b"\n") && !line.trim_ascii().is_empty() {
                    if let Some(reached) = self.apply(&line)? {
                        *version = reached;
                    }
                    line.clear();
                }
            }
        }
        Ok(())
    }

    fn mark_stale(&self, _: Instant) {
        (self.tell)(SliceNews::Stale);
    }

    fn mark_current(&self) {
        (self.tell)(SliceNews::Current);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[test]
    fn every_type_of_event_moves_the_version_or_ends_the_watch() {
        let heard = RefCell::new(Vec::new());
        let store =
            PeerSlices { service: Name::new("a", "b"), tell: |it| heard.borrow_mut().push(it) };
        let slice = r#"{"kind":"EndpointSlice","apiVersion":"discovery.k8s.io/v1","addressType":"",
            "metadata":{"name":"s","resourceVersion":"7"},"endpoints":null,"ports":null}"#;
        for sort in ["ADDED", "MODIFIED", "BOOKMARK", "DELETED"] {
            let line = format!(r#"{{"type":"{sort}","object":{slice}}}"#);
            assert_eq!(store.apply(line.as_bytes()).unwrap().as_deref(), Some("7"), "{sort}");
        }
        let expired = store.apply(br#"{"type":"ERROR","object":{"kind":"Status","code":410}}"#);
        assert!(expired.unwrap_err().needs_relist());
        use SliceNews::{Changed, Deleted};
        assert!(matches!(&heard.borrow()[..], [Changed(_), Changed(_), Deleted(it)] if it == "s"));
    }
}
