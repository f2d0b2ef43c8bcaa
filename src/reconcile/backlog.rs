//! The Services whose rules lag behind their plans: because they are yet to be committed, or
//! because the kernel refuses them. It reads no clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Backoff, Name, Plan, Planner, Revision};

/// Finding each costs a read of the tables. With more, the fault is not the Services'.
const MOST_REFUSED: usize = 32;
const RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

#[derive(Debug)]
pub(super) struct Backlog {
    services: BTreeMap<Name, Record>,
    retry_at: Option<Instant>,
    backoff: Backoff,
}

#[derive(Debug)]
struct Record {
    /// The plan that the subscribers know. `None` if there is none, as after a restart.
    committed: Option<Arc<Plan>>,
    desired: Option<Arc<Plan>>,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// The next sync writes the desired plan.
    Pending,
    /// The kernel has refused the desired plan, so the committed one stays in force.
    Refused,
    /// The same, but it has changed since or its retry is due. It must pass a rehearsal before it
    /// joins a sync, where a refusal would hold up every other Service.
    ToRehearse,
    /// The kernel has refused even the committed plan. The next sync withdraws that.
    Withdrawing,
}

impl Record {
    fn revision(&self, name: &Name, new: Option<&Arc<Plan>>) -> Revision {
        Revision { name: name.clone(), old: self.committed.clone(), new: new.cloned() }
    }

    /// The plan in force after the next sync.
    fn next(&self) -> Option<&Arc<Plan>> {
        match self.state {
            State::Pending => self.desired.as_ref(),
            State::Refused | State::ToRehearse => self.committed.as_ref(),
            State::Withdrawing => None,
        }
    }
}

impl Backlog {
    pub(super) fn new() -> Self {
        Self { services: BTreeMap::new(), retry_at: None, backoff: RETRIES }
    }

    pub(super) fn add(&mut self, revisions: Vec<Revision>) {
        for Revision { name, old, new } in revisions {
            let first = Record { committed: old, desired: None, state: State::Pending };
            let record = self.services.entry(name).or_insert(first);
            record.state = match record.state {
                _ if new.is_none() => State::Pending,
                State::Refused => State::ToRehearse,
                state => state,
            };
            record.desired = new;
        }
    }

    /// What the next sync writes.
    pub(super) fn pending(&self) -> Vec<Revision> {
        let each = self.services.iter();
        let written =
            each.filter(|(_, it)| matches!(it.state, State::Pending | State::Withdrawing));
        written.map(|(name, it)| it.revision(name, it.next())).collect()
    }

    /// The plans in force after the next sync. Outdated ones come first, so that the present owner
    /// of an address gets it.
    pub(super) fn plans<'a>(&'a self, planner: &'a Planner) -> Vec<(&'a Name, &'a Arc<Plan>)> {
        let outdated = self.held_back().filter_map(|(name, it)| Some((name, it.next()?)));
        let is_current = |name| self.services.get(name).is_none_or(|it| it.state == State::Pending);
        outdated.chain(planner.plans().into_iter().filter(|it| is_current(it.0))).collect()
    }

    /// The refused Services that have no plan to go back to, as after a restart, each with its
    /// desired plan. Whatever rules they have in the kernel stay.
    pub(super) fn preserved(&self) -> impl Iterator<Item = (&Name, &Arc<Plan>)> {
        let unknown = self.held_back().filter(|(_, it)| it.next().is_none());
        unknown.filter_map(|(name, it)| Some((name, it.desired.as_ref()?)))
    }

    /// The refused Services, each with its desired plan.
    pub(super) fn refused(&self) -> BTreeMap<Name, Arc<Plan>> {
        self.held_back()
            .filter_map(|(name, it)| Some((name.clone(), it.desired.clone()?)))
            .collect()
    }

    /// The kernel has refused what a sync wrote for `name`. Returns its desired plan, or `None` if
    /// there is nothing to hold back.
    pub(super) fn refuse(&mut self, name: &Name, planner: &Planner) -> Option<Arc<Plan>> {
        let desired = planner.plan(name)?.clone();
        let state = self.services.get(name).map(|it| it.state);
        if state.is_none_or(|it| it == State::Pending) && self.held_back().count() >= MOST_REFUSED {
            return None;
        }
        // A Service without a record has its desired plan in force, and a repair has rewritten that.
        let plan = Some(desired.clone());
        let in_force = Record { committed: plan.clone(), desired: plan, state: State::Refused };
        let record = self.services.entry(name.clone()).or_insert(in_force);
        record.next()?;
        record.state =
            if state == Some(State::Pending) { State::Refused } else { State::Withdrawing };
        Some(desired)
    }

    /// Passes each refused Service that deserves another try to `is_accepted`.
    pub(super) fn rehearse(&mut self, mut is_accepted: impl FnMut(&Revision) -> bool) {
        for (name, record) in &mut self.services {
            if record.state == State::ToRehearse {
                let passes = is_accepted(&record.revision(name, record.desired.as_ref()));
                record.state = if passes { State::Pending } else { State::Refused };
            }
        }
    }

    /// All that was pending is in the kernel, and is returned.
    pub(super) fn committed(&mut self, now: Instant) -> Vec<Revision> {
        let written = self.pending();
        self.services.retain(|_, record| {
            if record.state == State::Withdrawing {
                (record.committed, record.state) = (None, State::Refused);
            }
            record.state != State::Pending
        });
        if self.services.is_empty() {
            (self.retry_at, self.backoff) = (None, RETRIES);
        } else if self.services.values().any(|it| it.state == State::ToRehearse) {
            // This sync had to read the tables back before anything could be rehearsed.
            self.retry_at = Some(now);
        } else if self.retry_at.is_none() {
            self.retry_at = Some(now + self.backoff.fail());
        }
        written
    }

    pub(super) fn retry_at(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Has the next sync rehearse every refused Service.
    pub(super) fn retry(&mut self) {
        self.retry_at = None;
        let refused = self.services.values_mut().filter(|it| it.state == State::Refused);
        refused.for_each(|record| record.state = State::ToRehearse);
    }

    fn held_back(&self) -> impl Iterator<Item = (&Name, &Record)> {
        self.services.iter().filter(|(_, record)| record.state != State::Pending)
    }
}
