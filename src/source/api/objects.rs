//! Writes the objects that decide the rules to the store.

use std::mem;
use std::time::Instant;

use sluice_model::{Kind, Listing};
use tracing::{debug, warn};

use super::ApiSource;
use super::reflector::{Event, Reflector, Target};
use super::request::Collection;
use crate::node::memory;
use crate::state::progress::Progress;
use crate::state::store::StoreWriter;

pub(super) fn reflector(
    source: &ApiSource,
    kind: Kind,
    store: &StoreWriter,
    progress: &Progress,
) -> Reflector<Kind> {
    let (store, progress, node_name) = (store.clone(), progress.clone(), source.node_name.clone());
    let target = Target {
        collection: Collection::of(kind, &node_name),
        schema: kind,
        subject: kind.plural(),
        consequence: "The rules stay as they are",
    };
    let (mut listing, mut count, mut started) = (Listing::new(kind), 0, Instant::now());
    let (mut newest, mut last_list_was_empty) = (0, false);
    Reflector::new(source, target, move |event| match event {
        Event::ListStarted => {
            (listing, count, newest, started) = (Listing::new(kind), 0, 0, Instant::now());
        }
        Event::ListItems(items) => {
            count += items.len();
            newest = items.iter().map(|it| it.version).fold(newest, u64::max);
            store.edit(|cluster| items.into_iter().for_each(|it| cluster.stage(&mut listing, it)));
        }
        Event::Listed { version, consistent_at } => {
            store.edit(|cluster| {
                cluster.finish(mem::replace(&mut listing, Listing::new(kind)));
                cluster.listed_at(kind, version, newest);
            });
            progress.listed(kind, consistent_at);
            memory::release_after(count);
            debug!(%kind, count, version, took = ?started.elapsed(), "listed");
            let was_empty = mem::replace(&mut last_list_was_empty, count == 0);
            if kind == Kind::Node && count == 0 && !was_empty {
                warn!(
                    "the cluster has no Node called {node_name:?}; if this node has another name, \
                     pass it with --hostname-override, or no endpoint will count as local"
                );
            }
        }
        Event::Changed { update, version } => {
            store.edit(|cluster| {
                cluster.apply(update);
                cluster.watched_to(kind, version);
            });
            progress.advanced();
        }
        Event::Bookmark(version) => {
            store.edit(|cluster| cluster.bookmarked_at(kind, version));
            progress.advanced();
        }
        Event::Stale(since) => store.mark_stale(kind, since),
        Event::Current => store.mark_current(kind),
        Event::Unavailable => store.edit(|cluster| cluster.finish(Listing::new(kind))),
    })
}
