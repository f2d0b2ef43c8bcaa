//! Lets an instance catch up with another before it writes, so that rules never go back in time.
//!
//! The resource versions are in the store. This adds the signals between the hand-over and the
//! reflectors.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sluice_model::Kind;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::store::StoreReader;

/// How long a watch gets to deliver what another instance has seen, before we list instead.
const LAG: Duration = Duration::from_secs(1);

/// A `resourceVersion` for each resource, by its plural name. Manifests have none.
pub(crate) type Versions = BTreeMap<String, u64>;

#[derive(Clone)]
pub(crate) struct Progress {
    store: StoreReader,
    /// The kinds that an API server has listed. Every reflector waits for this.
    lists: watch::Sender<Lists>,
    /// Signals each advance of a version, for which only a hand-over waits.
    advances: watch::Sender<()>,
    /// Whether the first lists must come from etcd, because a server's cache may be behind the
    /// rules that the node has. A node without rules is better off with whatever a cache holds.
    pub(crate) needs_consistent_lists: bool,
    /// Cancelled when a list fails for the first time.
    pub(crate) list_failed: CancellationToken,
}

type Lists = BTreeMap<Kind, LastList>;

struct LastList {
    /// When it began, if it came from etcd.
    consistent_at: Option<Instant>,
    needs_repeat: bool,
}

impl Progress {
    pub(crate) fn new(store: StoreReader, needs_consistent_lists: bool) -> Self {
        let (lists, advances, list_failed) = Default::default();
        Self { store, lists, advances, needs_consistent_lists, list_failed }
    }

    /// The versions that another instance must reach to have all that this one has.
    pub(crate) fn versions(&self) -> Versions {
        let reached = |kind| self.store.read(|cluster| cluster.versions(kind).reached);
        self.lists.borrow().keys().map(|&kind| (kind.plural().into(), reached(kind))).collect()
    }

    /// Returns when the store is no older than `theirs`.
    pub(crate) async fn catch_up(&self, theirs: &Versions) {
        let asked = Instant::now();
        // A list from etcd ends the wait whatever its version, which a restore may have lowered.
        let is_behind = |kind: Kind, list: &LastList| {
            let seen = self.store.read(|cluster| cluster.versions(kind).seen);
            theirs.get(kind.plural()).is_some_and(|&it| it > seen)
                && list.consistent_at < Some(asked)
        };
        let caught_up = || async {
            let is_level =
                |&(): &()| !self.lists.borrow().iter().any(|(&kind, it)| is_behind(kind, it));
            // It fails only without a sender, and we are one.
            _ = self.advances.subscribe().wait_for(is_level).await;
        };
        if timeout(LAG, caught_up()).await.is_err() {
            self.lists.send_modify(|lists| {
                lists.iter_mut().for_each(|(&kind, it)| it.needs_repeat = is_behind(kind, it));
            });
            caught_up().await;
        }
    }

    /// A list is in the store. If it came from etcd, `consistent_at` is when it began.
    pub(crate) fn listed(&self, kind: Kind, consistent_at: Option<Instant>) {
        let list = LastList { consistent_at, needs_repeat: false };
        self.lists.send_modify(|lists| _ = lists.insert(kind, list));
        self.advanced();
    }

    /// The version of an event or a bookmark is in the store.
    pub(crate) fn advanced(&self) {
        self.advances.send_if_modified(|()| self.advances.receiver_count() > 0);
    }

    /// Returns when `kind` must be listed from etcd.
    pub(crate) async fn list_needed(&self, kind: Kind) {
        let is_needed = |lists: &Lists| lists.get(&kind).is_some_and(|it| it.needs_repeat);
        _ = self.lists.subscribe().wait_for(is_needed).await;
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;
    use crate::state::store::Store;

    #[tokio::test]
    async fn an_older_view_waits_for_its_watch_and_then_for_a_list() {
        let store = Store::default().writer();
        let progress = Progress::new(store.reader(), false);
        let list = |version| {
            store.edit(|cluster| cluster.listed_at(Kind::Service, version, 0));
            progress.listed(Kind::Service, Some(Instant::now()));
        };
        let theirs = |version| Versions::from([("services".into(), version), ("new".into(), 99)]);
        list(5);
        let (seven, nine) = (theirs(7), theirs(9));

        let mut level = pin!(progress.catch_up(&seven));
        assert_eq!(level.as_mut().now_or_never(), None);
        store.edit(|cluster| cluster.bookmarked_at(Kind::Service, 7));
        progress.advanced();
        assert_eq!(level.now_or_never(), Some(()));
        assert_eq!(progress.versions()["services"], 5);

        let mut level = pin!(progress.catch_up(&nine));
        tokio::select! {
            () = &mut level => panic!("version 7 is not level with 9"),
            () = progress.list_needed(Kind::Service) => {}
        }
        list(3);
        assert_eq!(level.now_or_never(), Some(()));
    }
}
