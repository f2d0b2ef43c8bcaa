//! What one sync has changed, for the parts of the daemon that act on it.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};

use crate::{Destination, Family, Host, Name, PerFamily, Plan, PortPlan, Revision, SliceVersions};

/// The outcome of one sync. It holds selections, which are large, so do not keep it.
#[derive(Debug)]
pub struct Commit {
    /// Counts this instance's commits, from 1.
    pub sequence: u64,
    /// Whether it is in the kernel.
    pub origin: Origin,
    /// What applies to all Services.
    pub host: Arc<Host>,
    /// The Services that differ from the commit before, sorted by name.
    pub changes: Vec<ServiceChange>,
    /// Every Service that the kernel refuses, with the plan that it refuses. The rules of these
    /// are older than `versions`.
    pub refused: BTreeMap<Name, Arc<Plan>>,
    /// How far the slices had come.
    pub versions: SliceVersions,
    /// Every plan, if the conntrack table may hold flows that no change explains: at start, after
    /// a repair, and after a failed sync.
    pub all_plans: Option<Vec<Arc<Plan>>>,
    /// With `all_plans`, the frontends that were found in the kernel and have been removed, such as
    /// those of a Service that was deleted while no instance ran.
    pub removed_frontends: Vec<Destination>,
}

/// How a [`Commit`] came about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// Another instance writes the rules. This one has only planned them, and cannot know whether
    /// the kernel has them.
    Planned,
    /// This instance has written them, for the first time since it became the writer.
    TookOver,
    /// This instance has written them, and those of the commit before.
    Updated,
}

/// One Service before and after a [`Commit`].
#[derive(Debug)]
pub struct ServiceChange {
    /// The Service.
    pub name: Name,
    /// `None` if it is new.
    pub old: Option<SelectedPlan>,
    /// `None` if it is gone.
    pub new: Option<SelectedPlan>,
}

impl ServiceChange {
    /// Whether at most the progress of slow start differs, which changes no endpoint's use.
    pub(crate) fn is_step_of_ramp(&self) -> bool {
        self.old.as_ref().zip(self.new.as_ref()).is_some_and(|(old, new)| {
            old.has_same_objects(new)
                && old.has_same_frontends(new)
                && old.health().eq(new.health())
                && [old, new].iter().flat_map(|it| &it.observed).all(|it| it.upcoming.is_empty())
        })
    }
}

impl From<Revision> for ServiceChange {
    fn from(Revision { name, old, new }: Revision) -> Self {
        Self { name, old: old.map(SelectedPlan::new), new: new.map(SelectedPlan::new) }
    }
}

/// A plan that remembers its selections, so that its readers and its clones share the work of making
/// them.
#[derive(Clone, Debug)]
pub struct SelectedPlan {
    plan: Arc<Plan>,
    ports: Arc<PerFamily<OnceLock<Vec<PortPlan>>>>,
}

impl SelectedPlan {
    /// Nothing is selected until someone asks.
    pub fn new(plan: Arc<Plan>) -> Self {
        Self { plan, ports: Arc::default() }
    }

    /// The plan alone, which is cheap to keep.
    pub fn plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// The same as [`Plan::select`].
    pub fn ports(&self, family: Family) -> &[PortPlan] {
        self.ports[family].get_or_init(|| self.plan.select(family))
    }
}

impl Deref for SelectedPlan {
    type Target = Plan;

    fn deref(&self) -> &Plan {
        &self.plan
    }
}
