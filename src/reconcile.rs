//! The sync thread: takes what has changed, writes it to the kernel, and then tells the rest.

mod backlog;
pub(crate) mod kernel;
mod repair;
mod scheduler;

use std::sync::Arc;
use std::thread;
use std::time::Instant;

use sluice_config::Settings;
use sluice_model::{Changes, Key, Kind, Planner, Problem, Reason, Revision, SliceVersions};
use tokio::sync::watch;
use tracing::{debug, error, info, warn};

use self::backlog::Backlog;
use self::kernel::{Drift, Failure, Kernel, Synced, Written};
use self::repair::RepairSchedule;
use self::scheduler::{Next, SyncScheduler};
use crate::conntrack::Conntrack;
use crate::node::memory;
use crate::node::sysctl;
use crate::serve::balancers::Balancers;
use crate::serve::health::Health;
use crate::serve::relay::Relay;
use crate::state::lease::{Permit, WriteLease};
use crate::state::published::Committed;
use crate::state::store::Inbox;
use crate::telemetry::events::Events;
use crate::telemetry::metrics::{Metrics, SyncMeter};

pub(crate) struct Syncer {
    settings: watch::Receiver<Arc<Settings>>,
    /// The conntrack settings that were last applied.
    sysctls: Option<sluice_config::Conntrack>,
    inbox: Arc<Inbox>,
    planner: Planner,
    kernel: Kernel,
    lease: WriteLease,
    scheduler: SyncScheduler,
    repairs: RepairSchedule,
    backlog: Backlog,
    has_synced: bool,
    health: Arc<Health>,
    relay: Arc<Relay>,
    conntrack: Conntrack,
    committed: Committed,
    balancers: Arc<Balancers>,
    meter: SyncMeter,
    events: Arc<Events>,
}

/// The parts that act on what has been committed.
pub(crate) struct Audience {
    pub(crate) health: Arc<Health>,
    pub(crate) relay: Arc<Relay>,
    pub(crate) conntrack: Conntrack,
    pub(crate) committed: Committed,
    pub(crate) balancers: Arc<Balancers>,
}

impl Syncer {
    pub(crate) fn new(
        settings: watch::Receiver<Arc<Settings>>,
        kernel: Kernel,
        lease: WriteLease,
        inbox: Arc<Inbox>,
        Audience { health, relay, conntrack, committed, balancers }: Audience,
        metrics: Arc<Metrics>,
        events: Arc<Events>,
    ) -> Self {
        let first = settings.borrow().clone();
        Self {
            sysctls: None,
            planner: Planner::new(&first.routing),
            scheduler: SyncScheduler::new(first.min_sync_period),
            repairs: RepairSchedule::new(),
            backlog: Backlog::new(),
            has_synced: false,
            settings,
            inbox,
            kernel,
            lease,
            health,
            relay,
            conntrack,
            committed,
            balancers,
            meter: SyncMeter::new(metrics),
            events,
        }
    }

    pub(crate) fn run(mut self) {
        loop {
            let now = Instant::now();
            let look_again = self.look_out(now);
            match self.scheduler.next(now, self.kernel.has_garbage()) {
                Next::Sync => {
                    let permit = self.lease.enter();
                    let started = Instant::now();
                    let succeeded = self.sync(permit.as_ref());
                    if let Some(permit) = permit {
                        self.meter.ended(started.elapsed(), succeeded);
                        permit.synced(succeeded);
                    }
                    self.scheduler.synced(Instant::now(), succeeded);
                }
                Next::CollectGarbage => {
                    let Some(_permit) = self.lease.permit() else {
                        self.kernel.forget();
                        continue;
                    };
                    if let Err(error) = self.kernel.collect_garbage() {
                        self.meter.cleanup_failed();
                        warn!("cannot remove unused chains, which do no harm: {error}");
                    }
                }
                Next::Hold(until) => thread::sleep(until - now),
                Next::AwaitChange(until) => {
                    if let Some(since) = self.inbox.wait(earlier(until, look_again)) {
                        self.health.queued(since);
                        self.scheduler.changed();
                    }
                }
            }
        }
    }

    /// Asks for the syncs that no change asks for: repairs, and new tries of what was refused.
    /// Returns when to look again.
    fn look_out(&mut self, now: Instant) -> Option<Instant> {
        if !self.has_synced || self.scheduler.is_retrying() {
            return None;
        }
        let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= now);
        let period = self.settings.borrow().sync_period;
        if is_due(self.repairs.audit_at(now, period)) {
            self.kernel.audit();
            self.repairs.audited(now);
        }
        let repair_at = self.kernel.is_suspect().then(|| self.repairs.repair_at(now));
        if is_due(repair_at) {
            self.kernel.forget();
        }
        let retry_at = self.backlog.retry_at();
        if is_due(retry_at) {
            self.backlog.retry();
        }
        let sync_at = earlier(repair_at, retry_at);
        if is_due(sync_at) {
            self.health.queued(now);
            self.scheduler.changed();
        }
        earlier(sync_at, self.repairs.audit_at(now, period))
    }

    /// Without a permit it writes nothing, and publishes what another instance is writing.
    fn sync(&mut self, permit: Option<&Permit>) -> bool {
        let started = Instant::now();
        let changes = self.inbox.take();
        self.meter.taken(&changes);
        let Changes { services, node, service_cidrs, mut problems, slice_versions, .. } = changes;
        self.health.set_node(node.as_ref());
        // After the inbox, so that a reload that is missed here leaves its request for a sync.
        let settings = self.settings.borrow().clone();
        self.scheduler.set_min_period(settings.min_sync_period);
        self.health.set_sync_period(settings.sync_period);
        let routing = &settings.routing;
        let revisions =
            self.planner.update(routing, node.as_ref(), &service_cidrs, services, &mut problems);
        problems.into_iter().for_each(|problem| self.events.problem(problem));

        self.backlog.add(revisions);
        if permit.is_none_or(Permit::is_first) {
            // What another instance has written is no damage to repair, and must be read back.
            self.kernel.forget();
            (self.has_synced, self.sysctls) = (false, None);
        }
        if permit.is_none() {
            let planned = self.backlog.committed(Instant::now());
            self.publish(&planned, slice_versions);
            return true;
        }
        match self.write() {
            Ok(Synced { written, was_full, drift }) => {
                let committed = self.backlog.committed(Instant::now());
                if let Some(drift) = drift.filter(|_| self.has_synced) {
                    self.report_repair(&drift, written, &committed);
                }
                self.publish(&committed, slice_versions);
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
                if new_sysctls || was_full {
                    let plans = self.backlog.plans(&self.planner).into_iter();
                    // Or the flows of a spared Service would count as those of a deleted one.
                    let plans = plans.chain(self.backlog.spared());
                    self.conntrack.take_over(&self.planner, plans.map(|it| it.1.clone()).collect());
                }
                true
            }
            Err(error) => {
                error!("cannot write the rules, and will try again: {error}");
                false
            }
        }
    }

    /// Commits the backlog, but for the Services that the kernel refuses.
    fn write(&mut self) -> Result<Synced, sluice_netfilter::Error> {
        loop {
            let spared = self.backlog.spared().map(|it| it.0.clone()).collect();
            let plans = || self.backlog.plans(&self.planner);
            let Failure { error, refused } =
                match self.kernel.sync(self.planner.host(), &self.backlog.pending(), spared, plans)
                {
                    Ok(synced) => {
                        if synced.was_full {
                            self.meter.read_back();
                        }
                        return Ok(synced);
                    }
                    Err(failure) => failure,
                };
            let Some(name) = refused else { return Err(error) };
            let Some(plan) = self.backlog.set_aside(&name, &self.planner) else {
                return Err(error);
            };
            self.events.problem(Problem {
                object: Key { kind: Kind::Service, name },
                uid: plan.service.uid.clone(),
                reason: Reason::RulesRefused,
                message: format!(
                    "{error}; this version is set aside, and will be tried again. \
                     Undo its last change, or see the node's kernel log"
                ),
            });
        }
    }

    fn report_repair(&mut self, drift: &Drift, written: Written, committed: &[Revision]) {
        self.repairs.repaired(Instant::now());
        let (operations, wait) = (written.operations, self.repairs.wait());
        // Without a notice, only writes that no change of ours explains are evidence.
        if operations == 0 || (*drift == Drift::Unheard && !committed.is_empty()) {
            return debug!("read the tables back after a commit by {drift}");
        }
        self.meter.repaired();
        warn!(operations, "repaired the rules, which {drift} had changed");
        if !wait.is_zero() {
            warn!(
                "the rules keep being changed, so the next repair waits {wait:?}; \
                 make {drift} leave the tables named sluice alone"
            );
        }
    }

    /// Whatever speaks for the node learns of a change here, once it is in the kernel.
    fn publish(&mut self, committed: &[Revision], versions: SliceVersions) {
        self.relay.commit(committed);
        if self.has_synced {
            self.conntrack.commit(&self.planner, committed);
        }
        let checks = (committed.iter())
            .map(|it| (it.name.clone(), it.new.as_ref().and_then(|plan| plan.health_check())));
        self.health.commit(self.planner.host(), checks);
        self.balancers.commit(committed, !self.has_synced);
        let refused = self.backlog.refused();
        let set_aside = refused.len();
        self.committed.commit(self.planner.host(), committed, refused, versions);
        self.meter.commit(committed);
        self.meter.refused(set_aside);
        self.health.synced();
    }

    fn log(&self, committed: &[Revision], written: Written, started: Instant) {
        let (services, took) = (committed.len(), started.elapsed());
        let Written { operations, commits, longest_commit } = written;
        if !self.has_synced || self.scheduler.is_retrying() {
            info!(services, operations, commits, ?longest_commit, ?took, "the rules are in force");
        } else {
            debug!(services, operations, commits, ?longest_commit, ?took, "synced");
        }
    }
}

/// `None` is never.
fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}
