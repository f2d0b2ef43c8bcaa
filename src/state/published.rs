//! The plans that are in the kernel, for whoever is asked about them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use sluice_model::{Host, LocalEndpoint, Name, Plan, Revision, SliceVersions};
use tokio::sync::watch;

use crate::state::store::Inbox;

/// Written by the sync thread after each commit.
#[derive(Clone)]
pub(crate) struct Committed {
    state: watch::Sender<State>,
    inbox: Arc<Inbox>,
}

#[derive(Default)]
pub(crate) struct State {
    /// `None` before the first commit.
    pub(crate) host: Option<Arc<Host>>,
    pub(crate) plans: HashMap<Name, Arc<Plan>>,
    /// The Services that have endpoints on this node. Kept only while the drain gate is on.
    pub(crate) local: BTreeMap<Name, Vec<LocalEndpoint>>,
    /// The Services that are set aside, each with the plan that the kernel refuses. For these,
    /// `plans` lags behind `versions`, or lacks rules that an earlier instance wrote.
    pub(crate) refused: BTreeMap<Name, Arc<Plan>>,
    pub(crate) versions: SliceVersions,
}

impl Committed {
    pub(crate) fn new(inbox: Arc<Inbox>) -> Self {
        Self { state: watch::Sender::default(), inbox }
    }

    pub(crate) fn commit(
        &self,
        host: &Arc<Host>,
        revisions: &[Revision],
        refused: BTreeMap<Name, Arc<Plan>>,
        versions: SliceVersions,
    ) {
        self.state.send_modify(|state| {
            (state.host, state.refused, state.versions) = (Some(host.clone()), refused, versions);
            for Revision { name, new, .. } in revisions {
                let gated = new.as_ref().filter(|_| host.drain_port.is_some());
                match gated.map(|plan| plan.local_endpoints()).filter(|it| !it.is_empty()) {
                    Some(endpoints) => _ = state.local.insert(name.clone(), endpoints),
                    None => _ = state.local.remove(name),
                }
                match new {
                    Some(plan) => _ = state.plans.insert(name.clone(), plan.clone()),
                    None => _ = state.plans.remove(name),
                }
            }
        });
    }

    /// The state, and word of each commit. The sync thread waits while it is borrowed.
    pub(crate) fn watch(&self) -> watch::Receiver<State> {
        self.state.subscribe()
    }

    /// How far the watch of slices has come, committed or not.
    pub(crate) fn received(&self) -> u64 {
        self.inbox.edit(|cluster| cluster.slice_versions().reached)
    }

    /// Whether the slices as of `version`, or later ones, are in the kernel.
    pub(crate) fn has_reached(&self, version: u64) -> bool {
        let reached = {
            let state = self.state.borrow();
            state.host.is_some() && state.versions.reached >= version
        };
        // A change to nothing that this node uses causes no sync, and only a sync moves the version.
        if !reached && self.received() >= version {
            self.inbox.wake();
        }
        reached
    }
}
