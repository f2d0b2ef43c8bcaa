//! The sync thread: takes what has changed, writes it to the kernel, and then tells the rest.

mod pace;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Instant;
use std::{mem, thread};

use sluice_config::Settings;
use sluice_model::{Changes, Name, Planner, Revision};
use tokio::sync::watch;
use tracing::{debug, error, info, warn};

use self::pace::{Next, Pace};
use crate::conntrack::Conntrack;
use crate::events::Events;
use crate::health::Health;
use crate::inbox::Inbox;
use crate::kernel::{Kernel, Written};
use crate::metrics::{Metrics, SyncMeter};
use crate::relay::Relay;
use crate::{memory, sysctl};

pub(crate) struct Syncer {
    settings: watch::Receiver<Arc<Settings>>,
    /// The conntrack settings that were last applied.
    sysctls: Option<sluice_config::Conntrack>,
    inbox: Arc<Inbox>,
    planner: Planner,
    kernel: Kernel,
    pace: Pace,
    /// The revisions of syncs that have failed, each from the last plan that was committed.
    uncommitted: BTreeMap<Name, Revision>,
    has_synced: bool,
    health: Arc<Health>,
    relay: Arc<Relay>,
    conntrack: Conntrack,
    meter: SyncMeter,
    events: Arc<Events>,
}

/// The parts that act on what has been committed.
pub(crate) struct Followers {
    pub(crate) health: Arc<Health>,
    pub(crate) relay: Arc<Relay>,
    pub(crate) conntrack: Conntrack,
}

impl Syncer {
    pub(crate) fn new(
        settings: watch::Receiver<Arc<Settings>>,
        kernel: Kernel,
        inbox: Arc<Inbox>,
        Followers { health, relay, conntrack }: Followers,
        metrics: Arc<Metrics>,
        events: Arc<Events>,
    ) -> Self {
        let first = settings.borrow().clone();
        Self {
            sysctls: None,
            planner: Planner::new(&first.routing),
            pace: Pace::new(first.min_sync_period),
            uncommitted: BTreeMap::new(),
            has_synced: false,
            settings,
            inbox,
            kernel,
            health,
            relay,
            conntrack,
            meter: SyncMeter::new(metrics),
            events,
        }
    }

    pub(crate) fn run(mut self) {
        loop {
            let now = Instant::now();
            match self.pace.next(now, self.kernel.has_garbage()) {
                Next::Sync => {
                    let succeeded = self.sync();
                    self.meter.ended(now.elapsed(), succeeded);
                    self.pace.synced(Instant::now(), succeeded);
                }
                Next::CollectGarbage => {
                    if let Err(error) = self.kernel.collect_garbage() {
                        self.meter.cleanup_failed();
                        warn!("cannot remove unused chains, which do no harm: {error}");
                    }
                }
                Next::Hold(until) => thread::sleep(until - now),
                Next::AwaitChange(until) => {
                    if let Some(since) = self.inbox.wait(until) {
                        self.health.queued(since);
                        self.pace.changed();
                    }
                }
            }
        }
    }

    fn sync(&mut self) -> bool {
        let started = Instant::now();
        let changes = self.inbox.take();
        self.meter.taken(&changes);
        let Changes { services, node, service_cidrs, mut problems, .. } = changes;
        self.health.set_node(node.as_ref());
        // After the inbox, so that a reload that is missed here leaves its request for a sync.
        let settings = self.settings.borrow().clone();
        self.pace.set_min_period(settings.min_sync_period);
        self.health.set_sync_period(settings.sync_period);
        let routing = &settings.routing;
        let revisions =
            self.planner.update(routing, node.as_ref(), &service_cidrs, services, &mut problems);
        problems.into_iter().for_each(|problem| self.events.problem(problem));

        let result = self.kernel.sync(&self.planner, &revisions);
        self.remember(revisions);
        match result {
            Ok(written) => {
                let committed = Vec::from_iter(mem::take(&mut self.uncommitted).into_values());
                self.publish(&committed);
                self.log(&committed, written, started);
                self.has_synced = true;
                let services = committed.len();
                drop(committed);
                memory::release_after(services);
                let new_sysctls =
                    self.sysctls.replace(settings.conntrack) != Some(settings.conntrack);
                if new_sysctls {
                    sysctl::apply(&settings.conntrack);
                }
                // After the sysctls: a sweep can miss entries while the hash table is resized.
                if new_sysctls || self.pace.is_retrying() {
                    self.conntrack.take_over(&self.planner);
                }
                true
            }
            Err(error) => {
                error!("cannot write the rules, and will try again: {error}");
                false
            }
        }
    }

    fn remember(&mut self, revisions: Vec<Revision>) {
        for revision in revisions {
            match self.uncommitted.entry(revision.name.clone()) {
                Entry::Occupied(mut earlier) => earlier.get_mut().new = revision.new,
                Entry::Vacant(place) => _ = place.insert(revision),
            }
        }
    }

    /// Whatever speaks for the node learns of a change here, once it is in the kernel.
    fn publish(&mut self, committed: &[Revision]) {
        self.relay.commit(committed);
        if self.has_synced {
            self.conntrack.commit(&self.planner, committed);
        }
        let checks = (committed.iter())
            .map(|it| (it.name.clone(), it.new.as_ref().and_then(|plan| plan.health_check())));
        self.health.commit(self.planner.host(), checks);
        self.meter.commit(committed);
        self.health.synced();
    }

    fn log(&self, committed: &[Revision], written: Written, started: Instant) {
        let (services, took) = (committed.len(), started.elapsed());
        let Written { operations, commits, longest_commit } = written;
        if !self.has_synced || self.pace.is_retrying() {
            info!(services, operations, commits, ?longest_commit, ?took, "the rules are in force");
        } else {
            debug!(services, operations, commits, ?longest_commit, ?took, "synced");
        }
    }
}
