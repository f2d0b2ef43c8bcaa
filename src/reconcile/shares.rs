//! Writes what failover has observed and the steps of slow start, without waiting for `--min-sync-period`.
//!
//! Such a commit changes only how connections are shared among the endpoints of the last sync. It
//! takes no change from the store, so it confirms nothing to the drain gate.

use std::time::Instant;

use sluice_model::{Family, Name, Origin, Plan, Revision};
use tracing::{debug, error};

use super::Reconciler;

impl Reconciler {
    /// Adds the latest observations, and the ramps that a hand-over has brought, to the plans.
    pub(super) fn take_observations(&mut self) -> Vec<Revision> {
        let (health, ramps) = self.store.take_observations();
        let set = |((name, port), health)| self.planner.set_health(&name, port, health);
        let mut revisions = Vec::from_iter(health.into_iter().filter_map(set));
        revisions.extend(self.planner.adopt(&ramps, Instant::now()));
        revisions
    }

    pub(super) fn update_shares(&mut self) {
        let mut revisions = self.take_observations();
        // The revisions of one Service follow each other, and the last has them all.
        for revision in revisions.chunk_by(|a, b| a.name == b.name).filter_map(<[_]>::last) {
            if self.store.reader().read(|cluster| cluster.has_changed(&revision.name)) {
                self.hurry_if_exhausted(&revision.name);
            }
        }
        revisions.extend(self.planner.advance(Instant::now()));
        self.write_now(revisions);
    }

    /// Waits for `--min-sync-period`. Meanwhile a rollout may stop every endpoint that the rules
    /// know, so the changes that wait are looked at as they come.
    pub(super) fn hold(&mut self, until: Instant) {
        let mut revisions = Vec::new();
        for (name, snapshot) in self.store.hold(until, self.planner.host().failover) {
            self.hurry_if_exhausted(&name);
            revisions.extend(self.planner.set_upcoming(&name, snapshot.slices));
        }
        self.write_now(revisions);
    }

    fn hurry_if_exhausted(&mut self, name: &Name) {
        if self.planner.plan(name).is_some_and(|plan| is_exhausted(plan)) {
            self.scheduler.hurry();
        }
    }

    /// If it cannot be written now, it stays in the backlog for the sync that is due anyway.
    fn write_now(&mut self, revisions: Vec<Revision>) {
        if revisions.is_empty() {
            return;
        }
        self.backlog.add(revisions);
        let is_in_sync = self.origin == Origin::Updated
            && self.kernel.is_known()
            && !self.scheduler.is_retrying();
        let Some(_permit) = self.lease.permit().filter(|it| is_in_sync && !it.is_first()) else {
            return;
        };
        let started = Instant::now();
        match self.write() {
            Ok(synced) => {
                let committed = self.backlog.committed(Instant::now());
                let (services, operations) = (committed.len(), synced.written.operations);
                self.publish(committed, synced.was_full, synced.removed_frontends);
                debug!(services, operations, took = ?started.elapsed(), "wrote new shares");
            }
            Err(error) => {
                error!("cannot write the rules, and will try again: {error}");
                self.store.waker().wake();
                self.scheduler.synced(Instant::now(), false);
            }
        }
    }
}

/// Whether every endpoint that some client could be given is ejected.
fn is_exhausted(plan: &Plan) -> bool {
    plan.has_observations()
        && Family::BOTH.into_iter().flat_map(|family| plan.select(family)).any(|port| {
            let mut policies = port.frontends.iter().flat_map(|it| port.path(it.kind).policies());
            port.observed().next().is_some() && policies.any(|policy| port.is_exhausted(policy))
        })
}
