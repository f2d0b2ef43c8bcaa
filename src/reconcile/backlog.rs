//! How the kernel lags behind the planner: by revisions that are yet to be committed, and by those
//! that it has refused. It reads no clock.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Name, Plan, Planner, Revision};

use sluice_model::Backoff;

/// Finding each costs a reading of the tables. With more, the fault is not the Services'.
const MOST_SET_ASIDE: usize = 32;
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

#[derive(Debug)]
pub(super) struct Backlog {
    /// Each from the last plan that was committed.
    pending: BTreeMap<Name, Revision>,
    /// Each from the plan that stays in force to the one that was refused.
    aside: BTreeMap<Name, Revision>,
    retry_at: Option<Instant>,
    backoff: Backoff,
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self { pending: BTreeMap::new(), aside: BTreeMap::new(), retry_at: None, backoff: RETRIES }
    }

    /// A Service that was set aside is tried again when it changes.
    pub(super) fn add(&mut self, revisions: Vec<Revision>) {
        for revision in revisions {
            if let Some(refused) = self.aside.remove(&revision.name) {
                self.merge(refused);
            }
            self.merge(revision);
        }
    }

    pub(super) fn pending(&self) -> Vec<Revision> {
        self.pending.values().cloned().collect()
    }

    /// The plans in force once all that is pending is committed. Outdated ones come first, so that
    /// the present owner of an address gets it.
    pub(super) fn plans<'a>(&'a self, planner: &'a Planner) -> Vec<(&'a Name, &'a Arc<Plan>)> {
        let kept = self.aside.iter().filter_map(|(name, it)| Some((name, it.old.as_ref()?)));
        let current = planner.plans().into_iter().filter(|it| !self.aside.contains_key(it.0));
        kept.chain(current).collect()
    }

    /// The Services that are set aside with no plan to go back to, as after a restart, each with
    /// the plan that it should have. Whatever rules they have in the kernel stay.
    pub(super) fn spared(&self) -> impl Iterator<Item = (&Name, &Arc<Plan>)> {
        let unknown = self.aside.iter().filter(|(_, it)| it.old.is_none());
        unknown.filter_map(|(name, it)| Some((name, it.new.as_ref()?)))
    }

    /// Goes back to the Service's last committed plan or, if that is the one refused, to none.
    /// Returns the plan that it should have, or `None` if it cannot be set aside.
    pub(super) fn set_aside(&mut self, name: &Name, planner: &Planner) -> Option<Arc<Plan>> {
        let find = |plans: Vec<(&Name, &Arc<Plan>)>| {
            plans.into_iter().find(|it| it.0 == name).map(|it| it.1.clone())
        };
        let (wanted, refused) = (find(planner.plans())?, find(self.plans(planner))?);
        if self.aside.len() >= MOST_SET_ASIDE && !self.aside.contains_key(name) {
            return None;
        }
        let revision = |old, new| Revision { name: name.clone(), old, new };
        let kept = match self.pending.remove(name) {
            Some(pending) => pending.old,
            None => {
                self.merge(revision(Some(refused), None));
                None
            }
        };
        self.aside.insert(name.clone(), revision(kept, Some(wanted.clone())));
        Some(wanted)
    }

    /// All that was pending is in the kernel.
    pub(super) fn committed(&mut self, now: Instant) -> Vec<Revision> {
        if self.aside.is_empty() {
            (self.retry_at, self.backoff) = (None, RETRIES);
        } else if self.retry_at.is_none() {
            self.retry_at = Some(now + self.backoff.fail());
        }
        mem::take(&mut self.pending).into_values().collect()
    }

    /// The Services that are set aside, each with the plan that it should have.
    pub(super) fn refused(&self) -> BTreeMap<Name, Arc<Plan>> {
        self.aside.iter().filter_map(|(name, it)| Some((name.clone(), it.new.clone()?))).collect()
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Makes all that was set aside pending again.
    pub(super) fn retry(&mut self) {
        self.retry_at = None;
        mem::take(&mut self.aside).into_values().for_each(|refused| self.merge(refused));
    }

    fn merge(&mut self, revision: Revision) {
        match self.pending.entry(revision.name.clone()) {
            Entry::Occupied(mut earlier) => earlier.get_mut().new = revision.new,
            Entry::Vacant(place) => _ = place.insert(revision),
        }
    }
}
