//! What the sync thread publishes: each [`Commit`], and the state that the commits add up to.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::Timestamp;
use sluice_model::{
    Commit, Destination, Family, FrontendIndex, Host, Name, Origin, Plan, PortKey, SelectedPlan,
    ServiceChange,
};
use tokio::sync::watch;

/// A part of the daemon that acts on each commit.
pub(crate) trait Subscriber: Send + Sync {
    /// Called on the sync thread, so it must be quick and must not block.
    fn on_commit(&self, commit: &Arc<Commit>);
}

/// The sum of the commits so far.
#[derive(Default)]
pub(crate) struct Committed {
    /// Whether this instance has written these rules itself, and no other can have written since.
    /// If not, they are what it has planned while another writes.
    pub(crate) is_written: bool,
    /// That of the last commit.
    pub(crate) sequence: u64,
    /// When the last commit was made; `None` before the first.
    pub(crate) last_sync: Option<Timestamp>,
    /// `None` before the first commit.
    pub(crate) host: Option<Arc<Host>>,
    pub(crate) plans: HashMap<Name, Arc<Plan>>,
    /// The Service and the port of each frontend that has failover.
    pub(crate) frontends: FrontendIndex<(Name, PortKey)>,
    /// The Services that the kernel refuses, each with the plan that it refuses. For these,
    /// `plans` has an older version, or lacks rules that an earlier instance wrote.
    pub(crate) refused: BTreeMap<Name, Arc<Plan>>,
}

/// Reads [`Committed`], and hears of its changes. The sync thread waits while it is borrowed.
pub(crate) type CommittedReader = watch::Receiver<Committed>;

/// Writes [`Committed`].
#[derive(Clone, Default)]
pub(crate) struct Publisher(watch::Sender<Committed>);

impl Publisher {
    pub(crate) fn reader(&self) -> CommittedReader {
        self.0.subscribe()
    }

    /// Another instance is about to write.
    pub(super) fn revoke(&self) {
        self.0.send_modify(|state| state.is_written = false);
    }
}

impl Subscriber for Publisher {
    fn on_commit(&self, commit: &Arc<Commit>) {
        self.0.send_modify(|state| {
            (state.sequence, state.is_written) =
                (commit.sequence, commit.origin != Origin::Planned);
            (state.last_sync, state.host) = (Some(Timestamp::now()), Some(commit.host.clone()));
            state.refused = commit.refused.clone();
            index_frontends(&mut state.frontends, &commit.changes);
            for ServiceChange { name, new, .. } in &commit.changes {
                match new {
                    Some(new) => _ = state.plans.insert(name.clone(), new.plan().clone()),
                    None => _ = state.plans.remove(name),
                }
            }
        });
    }
}

/// All removals come first, since a frontend can pass from one Service to another.
fn index_frontends(index: &mut FrontendIndex<(Name, PortKey)>, changes: &[ServiceChange]) {
    let changes = changes.iter().filter(|it| match (&it.old, &it.new) {
        (Some(old), Some(new)) => !old.has_same_frontends(new),
        _ => true,
    });
    for change in changes.clone() {
        for (to, _) in frontends(change.old.as_ref()) {
            if index.get(&to).is_some_and(|(owner, _)| *owner == change.name) {
                index.remove(&to);
            }
        }
    }
    for change in changes {
        index.extend(
            frontends(change.new.as_ref()).map(|(to, port)| (to, (change.name.clone(), port))),
        );
    }
}

fn frontends(plan: Option<&SelectedPlan>) -> impl Iterator<Item = (Destination, PortKey)> {
    let families = plan
        .filter(|it| it.has_failover())
        .into_iter()
        .flat_map(|plan| Family::BOTH.map(|it| (plan, it)));
    families.flat_map(|(plan, family)| {
        plan.frontends(family).flat_map(move |(it, index)| {
            let key = PortKey::new(family, &plan.service.ports[index]);
            plan.served(it.destination).map(move |to| (to, key))
        })
    })
}
