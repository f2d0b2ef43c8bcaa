//! What the gate knows of this node's rules, and of how current they are.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Commit, Name, Origin, Plan, Protocol, SelectedPlan, SliceVersions};

use crate::action::Pass;
use crate::blocker::Blocker;
use crate::local_endpoints::{LocalEndpoints, PodKey};
use crate::wakeups::Topic;

/// Selections are costly to make and large to keep, so hooks and questions share them this long.
const SELECTIONS_KEPT: Duration = Duration::from_secs(5);

/// How far this node's watches of the API server have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WatchProgress {
    /// The version of the slices that has been received, whether or not it is committed.
    pub received: u64,
    /// Whether changes may have been missed.
    pub is_stale: bool,
    /// Whether that is so for the slices. etcd may then have been restored unnoticed.
    pub are_slices_stale: bool,
    /// [`SliceVersions::lists`] of the slices that have been received.
    pub lists: u64,
}

#[derive(Default)]
pub(crate) struct NodeState {
    /// That of the last commit; 0 before the first.
    pub(crate) sequence: u64,
    /// Whether this instance wrote the last commit, and is still the one that writes.
    pub(crate) is_written: bool,
    pub(crate) versions: SliceVersions,
    pub(crate) watch: WatchProgress,
    /// The last commit whose stale UDP flows have been deleted.
    pub(crate) udp_cleaned: u64,
    plans: HashMap<Name, Arc<Plan>>,
    refused: BTreeMap<Name, Arc<Plan>>,
    /// The endpoints on this node, in committed and in refused plans.
    pub(crate) local: LocalEndpoints,
    selections: HashMap<Name, SelectedPlan>,
    selections_expire: Option<Instant>,
}

impl NodeState {
    /// Returns the Services that have changed, and the keys of their local endpoints that may be new.
    pub(crate) fn apply(&mut self, commit: &Commit) -> (BTreeSet<Name>, Vec<PodKey>) {
        (self.sequence, self.versions) = (commit.sequence, commit.versions);
        self.is_written = commit.origin != Origin::Planned;
        let differs = |name: &&Name| {
            self.refused.get(name).map(Arc::as_ptr) != commit.refused.get(name).map(Arc::as_ptr)
        };
        let refusals = self.refused.keys().chain(commit.refused.keys()).filter(differs);
        let mut changed = BTreeSet::from_iter(refusals.cloned());
        self.refused.clone_from(&commit.refused);
        let mut keys = Vec::new();
        for change in &commit.changes {
            match &change.new {
                Some(new) => self.plans.insert(change.name.clone(), new.plan().clone()),
                None => self.plans.remove(&change.name),
            };
            keys.extend(self.update(&change.name, change.new.as_ref()));
            changed.remove(&change.name);
        }
        for name in &changed {
            let committed = self.plans.get(name).cloned().map(SelectedPlan::new);
            keys.extend(self.update(name, committed.as_ref()));
        }
        changed.extend(commit.changes.iter().map(|it| it.name.clone()));
        (changed, keys)
    }

    fn update(&mut self, service: &Name, committed: Option<&SelectedPlan>) -> BTreeSet<PodKey> {
        let refused = self.refused.get(service).cloned().map(SelectedPlan::new);
        // A Service that is being asked about keeps the selections that the sync has made.
        if self.selections.remove(service).is_some() {
            let latest = refused.as_ref().or(committed);
            self.selections.extend(latest.map(|it| (service.clone(), it.clone())));
        }
        let plans = committed.into_iter().chain(&refused);
        self.local.set(service, plans.flat_map(SelectedPlan::local_endpoints).collect())
    }

    /// Whether the kernel keeps older rules for `service`, because it refuses the latest.
    pub(crate) fn is_refused(&self, service: &Name) -> bool {
        self.refused.contains_key(service)
    }

    /// The latest plan of `service`, even if it is refused; `None` if the Service is gone.
    pub(crate) fn plan(&mut self, service: &Name) -> Option<&SelectedPlan> {
        let plan = self.refused.get(service).or(self.plans.get(service))?;
        let select = || SelectedPlan::new(plan.clone());
        Some(self.selections.entry(service.clone()).or_insert_with(select))
    }

    pub(crate) fn expire_selections(&mut self, pass: &mut Pass) {
        if !self.selections.is_empty()
            && !pass.is_before(*self.selections_expire.get_or_insert(pass.now + SELECTIONS_KEPT))
        {
            (self.selections, self.selections_expire) = (HashMap::new(), None);
        }
    }

    /// Why the committed versions may be from before a restore of etcd, and so cannot be compared
    /// with those of another node. A change to this wakes every request.
    pub(crate) fn versions_blocker(&self) -> Option<Blocker> {
        if self.watch.are_slices_stale {
            return Some(Blocker::WatchStale);
        }
        (self.versions.lists < self.watch.lists).then_some(Blocker::ChangesNotWritten)
    }

    /// Whether the slices as of `version`, or later ones, have been committed.
    pub(crate) fn has_committed(&self, version: u64, pass: &mut Pass) -> bool {
        let has_committed = self.sequence > 0 && self.versions.reached >= version;
        pass.topics.extend((!has_committed).then_some(Topic::Version(version)));
        if !has_committed && self.watch.received >= version {
            pass.slices_to_sync = pass.slices_to_sync.max(Some(version));
        }
        has_committed
    }

    /// Whether the UDP flows of `service` follow its written rules. `awaited` remembers the commit
    /// that was the last when this was first asked, since waiting for later ones might never end.
    pub(crate) fn has_moved_udp_flows(
        &self,
        service: &Name,
        awaited: &mut Option<u64>,
        pass: &mut Pass,
    ) -> bool {
        let mut ports = self.plans.get(service).into_iter().flat_map(|it| &it.service.ports);
        if ports.all(|port| port.protocol != Protocol::Udp)
            || self.udp_cleaned >= *awaited.get_or_insert(self.sequence)
        {
            return true;
        }
        pass.topics.insert(Topic::UdpCleanup);
        pass.udp_cleanup = pass.udp_cleanup.max(*awaited);
        false
    }
}
