//! The objects of one kind that decide the rules, on their way to the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use sluice_model::{Kind, ListDecoder, ListEnd, Listing, Update, WatchDecoder, WatchEvent};
use tracing::{debug, warn};

use super::ApiSource;
use super::failure::Failure;
use super::reflector::Store;
use super::request::{Answer, Freshness, Query, Resource};
use crate::node::memory;
use crate::state::progress::Progress;
use crate::state::store::StoreWriter;

pub(super) struct Objects {
    kind: Kind,
    node_name: Arc<str>,
    store: StoreWriter,
    progress: Arc<Progress>,
    /// Whether the last list was.
    was_empty: AtomicBool,
}

pub(super) struct Staged {
    listing: Listing,
    count: usize,
    started: Instant,
}

impl Objects {
    pub(super) fn new(source: &ApiSource, kind: Kind, store: &StoreWriter) -> Self {
        Self {
            kind,
            node_name: Arc::clone(&source.node_name),
            store: store.clone(),
            progress: Arc::clone(&source.progress),
            was_empty: AtomicBool::new(false),
        }
    }

    fn plural(&self) -> &'static str {
        Resource::of(self.kind).plural
    }

    fn stage(&self, items: &mut Vec<Update>, into: &mut Staged) {
        if !items.is_empty() {
            into.count += items.len();
            self.store.edit(|cluster| {
                items.drain(..).for_each(|update| cluster.stage(&mut into.listing, update));
            });
        }
    }
}

impl Store for Objects {
    type Listing = Staged;

    fn kind(&self) -> Kind {
        self.kind
    }

    fn path(&self, query: Query<'_>) -> String {
        query.path(self.kind, &self.node_name)
    }

    fn first_list(&self) -> Freshness {
        if self.progress.distrusts_caches() { Freshness::Latest } else { Freshness::Any }
    }

    fn begin_list(&self) -> Staged {
        Staged { listing: Listing::new(self.kind), count: 0, started: Instant::now() }
    }

    async fn read_page(&self, mut page: Answer, into: &mut Staged) -> Result<ListEnd, Failure> {
        let (mut decoder, mut items) = (ListDecoder::new(self.kind, &self.node_name), Vec::new());
        while let Some(chunk) = page.chunk().await? {
            decoder.push(&chunk, &mut items)?;
            self.stage(&mut items, into);
        }
        let end = decoder.finish(&mut items)?;
        self.stage(&mut items, into);
        Ok(end)
    }

    fn finish_list(&self, staged: Staged, version: &str, fresh_at: Option<Instant>) {
        let Staged { listing, count, started } = staged;
        self.store.edit(|cluster| {
            cluster.finish(listing);
            if self.kind == Kind::EndpointSlice {
                cluster.slices_listed_at(version.parse().unwrap_or(0));
            }
        });
        self.progress.listed(self.plural(), version, fresh_at);
        memory::release_after(count);
        debug!(kind = %self.kind, count, version, took = ?started.elapsed(), "listed");

        let was_empty = self.was_empty.swap(count == 0, Ordering::Relaxed);
        if self.kind == Kind::Node && count == 0 && !was_empty {
            warn!(
                "the cluster has no Node called {:?}; if this node has another name, pass it \
                 with --hostname-override, or no endpoint will count as local",
                self.node_name
            );
        }
    }

    async fn read_events(&self, mut watch: Answer, version: &mut String) -> Result<(), Failure> {
        let mut decoder = WatchDecoder::new(self.kind, &self.node_name);
        while let Some(chunk) = watch.chunk().await? {
            decoder.push(&chunk);
            while let Some(event) = decoder.next_event()? {
                let (update, resource_version) = match event {
                    WatchEvent::Progress { update, resource_version } => (update, resource_version),
                    WatchEvent::Failure(status) => return Err(Failure::Aborted(status)),
                };
                let changed = update.is_some();
                if let Some(update) = update {
                    self.store.edit(|cluster| cluster.apply(update));
                }
                if let Some(reached) = resource_version {
                    self.progress.watched(self.plural(), &reached, changed);
                    *version = reached;
                }
            }
        }
        Ok(())
    }

    /// Another instance has seen what the watch does not deliver.
    async fn outrun(&self) {
        self.progress.list_needed(self.plural()).await;
    }

    fn mark_stale(&self, since: Instant) {
        self.store.mark_stale(self.kind, since);
    }

    fn mark_current(&self) {
        self.store.mark_current(self.kind);
    }

    fn do_without(&self) {
        self.store.edit(|cluster| cluster.finish(Listing::new(self.kind)));
    }
}
