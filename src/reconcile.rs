//! The sync thread: takes what has changed from the store, writes it to the kernel, and then
//! publishes a [`Commit`] to its subscribers.

mod backlog;
mod early;
pub(crate) mod kernel;
mod repair;
mod scheduler;
mod shares;

use std::sync::Arc;
use std::time::Instant;

use sluice_config::Settings;
use sluice_model::{
    Changes, Commit, Destination, Key, Kind, Name, Origin, Plan, Planner, Problem, Reason,
    Revision, Routing, SliceVersions,
};
use sluice_rules::Precedence;
use tokio::sync::watch;
use tracing::{debug, error, info, warn};

use self::backlog::Backlog;
use self::kernel::{Drift, Failure, Kernel, Synced, Written};
use self::repair::RepairSchedule;
use self::scheduler::{Next, SyncScheduler};
use crate::node::{memory, sysctl};
use crate::state::committed::Subscriber;
use crate::state::lease::{Permit, WriteLease};
use crate::state::store::Store;
use crate::telemetry::events::Events;
use crate::telemetry::metrics::{Metrics, SyncMeter};

pub(crate) struct Reconciler {
    settings: watch::Receiver<Arc<Settings>>,
    /// The conntrack settings that were last applied.
    sysctls: Option<sluice_config::Conntrack>,
    store: Store,
    planner: Planner,
    kernel: Kernel,
    lease: WriteLease,
    scheduler: SyncScheduler,
    repairs: RepairSchedule,
    /// When the rules' precedence over kube-proxy's is next renewed.
    renew_at: Instant,
    backlog: Backlog,
    /// What the next commit will be.
    origin: Origin,
    sequence: u64,
    /// How far the slices had come when changes were last taken.
    versions: SliceVersions,
    /// They hear of each commit in this order.
    subscribers: Vec<Arc<dyn Subscriber>>,
    meter: SyncMeter,
    events: Arc<Events>,
}

impl Reconciler {
    pub(crate) fn new(
        settings: watch::Receiver<Arc<Settings>>,
        store: Store,
        kernel: Kernel,
        lease: WriteLease,
        subscribers: Vec<Arc<dyn Subscriber>>,
        metrics: Arc<Metrics>,
        events: Arc<Events>,
    ) -> Self {
        let first = settings.borrow().clone();
        Self {
            sysctls: None,
            planner: Planner::new(&first.routing),
            scheduler: SyncScheduler::new(first.min_sync_period),
            repairs: RepairSchedule::new(),
            renew_at: Instant::now() + Precedence::RENEWAL,
            backlog: Backlog::new(),
            origin: Origin::Planned,
            sequence: 0,
            versions: SliceVersions::default(),
            settings,
            store,
            kernel,
            lease,
            subscribers,
            meter: SyncMeter::new(metrics),
            events,
        }
    }

    pub(crate) fn run(mut self) {
        self.work_during_lists();
        loop {
            self.update_shares();
            let now = Instant::now();
            let next_timer = earlier(self.run_timers(now), self.planner.next_step());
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
                Next::CollectGarbage => self.collect_garbage(),
                Next::Hold(until) => self.hold(next_timer.map_or(until, |it| it.min(until))),
                Next::AwaitChange(until) => {
                    if self.store.wait(earlier(until, next_timer)) {
                        self.scheduler.changed();
                    }
                }
            }
        }
    }

    /// Audits the tables, and asks for the syncs that no change asks for: repairs, and retries of
    /// refused Services. Returns when to call it again.
    fn run_timers(&mut self, now: Instant) -> Option<Instant> {
        if self.origin != Origin::Updated || self.scheduler.is_retrying() {
            return None;
        }
        let is_due = |at: Option<Instant>| at.is_some_and(|at| at <= now);
        if self.renew_at <= now {
            self.renew_precedence(now);
        }
        let period = self.settings.borrow().sync_period;
        if is_due(self.repairs.audit_at(now, period)) {
            self.kernel.audit();
            self.repairs.audited(now);
        }
        let repair_at = self.kernel.has_drift().then(|| self.repairs.repair_at(now));
        if is_due(repair_at) {
            self.kernel.forget();
        }
        let retry_at = self.backlog.retry_at();
        if is_due(retry_at) {
            self.backlog.retry();
        }
        let sync_at = earlier(repair_at, retry_at);
        if is_due(sync_at) {
            self.store.waker().wake();
            self.scheduler.changed();
        }
        [sync_at, self.repairs.audit_at(now, period), Some(self.renew_at)]
            .into_iter()
            .flatten()
            .min()
    }

    /// A failure harms no routing, and a table that someone has damaged is repaired anyway.
    fn renew_precedence(&mut self, now: Instant) {
        self.renew_at = now + Precedence::RENEWAL;
        if let Some(_permit) = self.lease.permit()
            && let Err(error) = self.kernel.claim_precedence()
        {
            debug!("cannot keep the rules ahead of kube-proxy's, and will try again: {error}");
        }
    }

    fn collect_garbage(&mut self) {
        let Some(_permit) = self.lease.permit() else { return self.kernel.forget() };
        let result = self.kernel.collect_garbage();
        self.scheduler.collected(Instant::now(), result.is_ok());
        if let Err(error) = result {
            self.meter.cleanup_failed();
            warn!("cannot remove unused chains, which do no harm, and will try again: {error}");
            if !self.kernel.is_known() {
                self.store.waker().wake();
            }
        }
    }

    /// Without a permit it only plans, while another instance writes. Returns whether it succeeded.
    fn sync(&mut self, permit: Option<&Permit>) -> bool {
        let started = Instant::now();
        let changes = self.store.take();
        self.meter.taken(&changes);
        // After the store, so that a reload that is missed here leaves its request for a sync.
        let settings = self.settings.borrow().clone();
        self.scheduler.set_min_period(settings.min_sync_period);
        self.planner.set_min_sync_period(settings.min_sync_period);
        self.versions = changes.slice_versions;
        self.backlog.add(self.planner.advance(started));
        let revisions = self.plan(changes, &settings);
        self.backlog.add(revisions);
        // The first sync after a hand-over must not undo the ejections and ramps that came with it.
        let observed = self.take_observations();
        self.backlog.add(observed);
        if permit.is_none_or(Permit::is_first) {
            // What another instance has written is no damage to repair, and must be read back.
            self.kernel.forget();
            self.sysctls = None;
            self.origin = if permit.is_some() { Origin::TookOver } else { Origin::Planned };
        }
        if permit.is_none() {
            self.kernel.discard_early_work();
            // Only the writer can know what the kernel refuses.
            self.backlog.retry();
            self.backlog.rehearse(|_| true);
            let planned = self.backlog.committed(Instant::now());
            self.publish(planned, false, Vec::new());
            return true;
        }
        let Synced { written, was_full, drift, removed_frontends } = match self.write() {
            Ok(synced) => synced,
            Err(error) => {
                error!("cannot write the rules, and will try again: {error}");
                return false;
            }
        };
        let committed = self.backlog.committed(Instant::now());
        let services = committed.len();
        if let Some(drift) = drift.filter(|_| self.origin == Origin::Updated) {
            self.report_repair(&drift, written, services);
        }
        // Before the conntrack cleanup, which can miss entries while the hash table is resized.
        let new_sysctls = self.sysctls.replace(settings.conntrack) != Some(settings.conntrack);
        if new_sysctls {
            sysctl::apply(&settings.conntrack);
        }
        self.publish(committed, new_sysctls || was_full, removed_frontends);
        self.log(services, written, started);
        self.origin = Origin::Updated;
        memory::release_after(services);
        true
    }

    fn plan(&mut self, changes: Changes, settings: &Settings) -> Vec<Revision> {
        let Changes { services, node, service_cidrs, mut problems, .. } = changes;
        let failover = settings.routing.failover && self.kernel.has_failover();
        let routing = &Routing { failover, ..settings.routing.clone() };
        let revisions =
            self.planner.update(routing, node.as_ref(), &service_cidrs, services, &mut problems);
        problems.into_iter().for_each(|problem| self.events.problem(problem));
        revisions
    }

    /// Commits the backlog, but for the Services that the kernel refuses.
    fn write(&mut self) -> Result<Synced, sluice_netfilter::Error> {
        if self.kernel.is_known() {
            self.backlog.rehearse(|revision| {
                let result = self.kernel.rehearse(revision);
                if let (Err(error), Some(plan)) = (&result, &revision.new) {
                    self.events.problem(refusal(revision.name.clone(), plan, error));
                }
                result.is_ok()
            });
        }
        loop {
            let preserved = self.backlog.preserved().map(|it| it.0.clone()).collect();
            let plans = || self.backlog.plans(&self.planner);
            let Failure { error, refused } = match self.kernel.sync(
                self.planner.host(),
                &self.backlog.pending(),
                preserved,
                plans,
            ) {
                Ok(synced) => {
                    if synced.was_full {
                        self.meter.read_back();
                    }
                    return Ok(synced);
                }
                Err(failure) => failure,
            };
            let Some(name) = refused else { return Err(error) };
            let Some(plan) = self.backlog.refuse(&name, &self.planner) else {
                return Err(error);
            };
            self.events.problem(refusal(name, &plan, &error));
        }
    }

    fn report_repair(&mut self, drift: &Drift, written: Written, changed_services: usize) {
        self.repairs.repaired(Instant::now());
        let (operations, wait) = (written.operations, self.repairs.wait());
        // Without a notification, only writes that no change of ours explains are evidence.
        if operations == 0 || (*drift == Drift::Unheard && changed_services > 0) {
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

    /// Everything that answers for the node learns of a change here.
    fn publish(
        &mut self,
        revisions: Vec<Revision>,
        check_all_flows: bool,
        removed_frontends: Vec<Destination>,
    ) {
        self.sequence += 1;
        // Without the preserved Services, their flows would count as those of deleted ones.
        let all_plans = || {
            let plans =
                self.backlog.plans(&self.planner).into_iter().chain(self.backlog.preserved());
            plans.map(|(_, plan)| plan.clone()).collect()
        };
        let commit = Arc::new(Commit {
            sequence: self.sequence,
            origin: self.origin,
            host: self.planner.host().clone(),
            changes: revisions.into_iter().map(Into::into).collect(),
            refused: self.backlog.refused(),
            versions: self.versions,
            all_plans: check_all_flows.then(all_plans),
            removed_frontends,
        });
        self.meter.commit(&commit);
        self.subscribers.iter().for_each(|subscriber| subscriber.on_commit(&commit));
        self.store.committed();
    }

    fn log(&self, services: usize, written: Written, started: Instant) {
        let (Written { operations, commits, longest_commit }, took) = (written, started.elapsed());
        if self.origin == Origin::TookOver || self.scheduler.is_retrying() {
            info!(services, operations, commits, ?longest_commit, ?took, "the rules are in force");
        } else {
            debug!(services, operations, commits, ?longest_commit, ?took, "synced");
        }
    }
}

fn refusal(name: Name, plan: &Plan, error: &sluice_netfilter::Error) -> Problem {
    Problem {
        object: Key { kind: Kind::Service, name },
        uid: plan.service.uid.clone(),
        reason: Reason::RulesRefused,
        message: format!(
            "{error}; this version of the Service is set aside and will be tried again, and its \
             earlier rules stay in force. Undo its last change, or see the node's kernel log"
        ),
    }
}

/// `None` is never.
fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    one.into_iter().chain(other).min()
}
