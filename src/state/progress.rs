//! How far into the cluster's history our view reaches, so that two instances can compare.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::timeout;

/// How long a watch gets to deliver what another instance has seen, before we list instead.
const LAG: Duration = Duration::from_secs(1);

/// A `resourceVersion` for each resource. Manifests have none.
pub(crate) type Versions = BTreeMap<String, u64>;

#[derive(Default)]
pub(crate) struct Progress(watch::Sender<State>);

#[derive(Default)]
struct State {
    marks: BTreeMap<&'static str, Mark>,
    distrusts_caches: bool,
}

#[derive(Default)]
struct Mark {
    /// Nothing before this is missing from our view.
    seen: u64,
    /// The last version that may have changed our view. Unlike a bookmark, another watch gets it too.
    changed: u64,
    /// When the last list from etcd began.
    fresh_at: Option<Instant>,
    needs_list: bool,
}

impl Progress {
    /// Makes the first lists come from etcd. A server's cache may be behind a predecessor's rules.
    pub(crate) fn distrust_caches(&self) {
        self.0.send_modify(|state| state.distrusts_caches = true);
    }

    pub(crate) fn versions(&self) -> Versions {
        self.0.borrow().marks.iter().map(|(&name, mark)| (name.into(), mark.changed)).collect()
    }

    /// Returns when our view is no older than `theirs`.
    pub(crate) async fn catch_up(&self, theirs: &Versions) {
        let asked = Instant::now();
        // A list from etcd ends the wait whatever its version, which a restore may have lowered.
        let is_behind = |name: &str, mark: &Mark| {
            theirs.get(name).is_some_and(|&it| it > mark.seen) && mark.fresh_at < Some(asked)
        };
        let is_level = |state: &State| !state.marks.iter().any(|(name, it)| is_behind(name, it));
        if timeout(LAG, self.until(is_level)).await.is_err() {
            self.0.send_modify(|state| {
                state.marks.iter_mut().for_each(|(name, it)| it.needs_list = is_behind(name, it));
            });
            self.until(is_level).await;
        }
    }

    pub(crate) fn distrusts_caches(&self) -> bool {
        self.0.borrow().distrusts_caches
    }

    /// A list is in the store. If it came from etcd, `fresh_at` is when it began.
    pub(crate) fn listed(&self, resource: &'static str, version: &str, fresh_at: Option<Instant>) {
        let version = version.parse().unwrap_or(0);
        let mark = Mark { seen: version, changed: version, fresh_at, needs_list: false };
        self.0.send_modify(|state| _ = state.marks.insert(resource, mark));
    }

    /// An event is in the store, or a bookmark has come.
    pub(crate) fn watched(&self, resource: &'static str, version: &str, changed: bool) {
        self.0.send_modify(|state| {
            let mark = state.marks.entry(resource).or_default();
            mark.seen = version.parse().unwrap_or(0);
            mark.changed = if changed { mark.seen } else { mark.changed };
        });
    }

    /// Returns when `resource` must be listed from etcd.
    pub(crate) async fn list_needed(&self, resource: &str) {
        self.until(|state| state.marks.get(resource).is_some_and(|it| it.needs_list)).await;
    }

    async fn until(&self, condition: impl FnMut(&State) -> bool) {
        // It fails only without a sender, and we are one.
        _ = self.0.subscribe().wait_for(condition).await;
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn an_older_view_waits_for_its_watch_and_then_for_a_list() {
        let progress = Progress::default();
        let theirs = |version| Versions::from([("services".into(), version), ("new".into(), 99)]);
        progress.listed("services", "5", Some(Instant::now()));
        let (seven, nine) = (theirs(7), theirs(9));

        let mut level = pin!(progress.catch_up(&seven));
        assert_eq!(level.as_mut().now_or_never(), None);
        progress.watched("services", "7", false);
        assert_eq!(level.now_or_never(), Some(()));
        assert_eq!(progress.versions()["services"], 5);

        let mut level = pin!(progress.catch_up(&nine));
        tokio::select! {
            () = &mut level => panic!("version 7 is not level with 9"),
            () = progress.list_needed("services") => {}
        }
        progress.listed("services", "3", Some(Instant::now()));
        assert_eq!(level.now_or_never(), Some(()));
    }
}
