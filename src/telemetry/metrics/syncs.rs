//! What the sync thread reports. The work is in proportion to what changed.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use prometheus::{GaugeVec, IntGaugeVec};
use sluice_model::{
    Basis, Changes, Commit, FailureCause, Family, FrontendKind, Policy, PortPlan, Reason,
    SelectedPlan, ServiceChange,
};

use super::{Metrics, label};

/// Bounds memory while syncs keep failing.
const MAX_TRIGGERS: usize = 1 << 16;

pub(crate) struct SyncMeter {
    metrics: Arc<Metrics>,
    /// When the changes were made that are not yet in the kernel.
    triggers: Vec<(Family, Timestamp)>,
    /// The first sync, and each after a failure, reads the tables back.
    next_is_full: bool,
}

impl SyncMeter {
    pub(crate) fn new(metrics: Arc<Metrics>) -> Self {
        Self { metrics, triggers: Vec::new(), next_is_full: true }
    }

    /// A sync begins.
    pub(crate) fn taken(&mut self, changes: &Changes) {
        self.metrics.set_to_now(&self.metrics.last_queued);
        self.metrics.service_changes.inc_by(changes.service_updates);
        self.metrics.slice_changes.inc_by(changes.slice_updates);
        // The first list brings changes of any age, which this process was not there to program.
        let recent = changes.triggers.iter().filter(|(.., time)| *time >= self.metrics.started);
        let room = MAX_TRIGGERS - self.triggers.len();
        self.triggers.extend(recent.map(|&(_, family, time)| (family, time)).take(room));
    }

    /// A sync has ended. One commit serves all families, so it counts for each.
    pub(crate) fn ended(&mut self, took: Duration, succeeded: bool) {
        let metrics = &self.metrics;
        let of_its_kind = match mem::replace(&mut self.next_is_full, !succeeded) {
            true => &metrics.full_sync_duration,
            false => &metrics.partial_sync_duration,
        };
        for family in metrics.each_family() {
            metrics.sync_duration.with_label_values(&family).observe(took.as_secs_f64());
            of_its_kind.with_label_values(&family).observe(took.as_secs_f64());
            metrics.sync_failures.with_label_values(&family).inc_by(u64::from(!succeeded));
        }
    }

    /// Everything taken so far is in the kernel.
    pub(crate) fn commit(&mut self, commit: &Commit) {
        self.time_changes();
        let (metrics, committed) = (&self.metrics, &commit.changes);
        metrics.objects_with(Reason::RulesRefused).set(commit.refused.len() as i64);
        // Finding a series by its labels costs more than the rest of this, and most commits change none.
        let add = |gauges: &IntGaugeVec, labels: &[&str], change| {
            if change != 0 || commit.sequence == 1 {
                gauges.with_label_values(labels).add(change);
            }
        };
        for &family in &metrics.families {
            let stranded = |name, kind| {
                let change = change(committed, |plan| stranded_ports(plan, family, kind));
                add(&metrics.no_local_endpoints, &[label(family), name], change);
            };
            stranded("internal", FrontendKind::ClusterIp);
            stranded("external", FrontendKind::NodePort);
            for (name, policy) in [("Cluster", Policy::Cluster), ("Local", Policy::Local)] {
                let change = change(committed, |plan| fallback_ports(plan, family, policy));
                add(&metrics.fallback_ports, &[label(family), name], change);
            }
        }
        for cause in FailureCause::ALL {
            add(&metrics.ejected, &[cause.name()], change(committed, |plan| ejected(plan, cause)));
        }
        let losers = change(committed, |plan| usize::from(plan.has_lost()));
        metrics.objects_with(Reason::AddressConflict).add(losers);
    }

    fn time_changes(&mut self) {
        let (metrics, now) = (&self.metrics, Timestamp::now());
        metrics.set_to_now(&metrics.last_sync);
        for (family, time) in mem::take(&mut self.triggers) {
            // The time is from another machine's clock.
            let took = now.duration_since(time).as_secs_f64().max(0.0);
            metrics.programming_duration.with_label_values(&[label(family)]).observe(took);
        }
    }

    /// The sync that is under way has read the tables back.
    pub(crate) fn read_back(&mut self) {
        self.next_is_full = true;
    }

    pub(crate) fn repaired(&self) {
        self.metrics.repairs.inc();
    }

    pub(crate) fn cleanup_failed(&self) {
        for family in self.metrics.each_family() {
            self.metrics.cleanup_failures.with_label_values(&family).inc();
        }
    }
}

impl Metrics {
    pub(super) fn set_to_now(&self, time: &GaugeVec) {
        let now = Timestamp::now().as_duration().as_secs_f64();
        self.each_family().for_each(|family| time.with_label_values(&family).set(now));
    }
}

/// By how much `changes` change the sum of `count` over all plans.
fn change(changes: &[ServiceChange], count: impl Fn(&SelectedPlan) -> usize) -> i64 {
    let count = |plan: &Option<SelectedPlan>| plan.as_ref().map_or(0, &count) as i64;
    changes.iter().map(|it| count(&it.new) - count(&it.old)).sum()
}

fn ejected(plan: &SelectedPlan, cause: FailureCause) -> usize {
    let families = Family::BOTH.into_iter().filter(|_| plan.has_observations());
    let observed = families.flat_map(|family| plan.ports(family)).flat_map(PortPlan::observed);
    observed.filter(|(_, health)| health.ejection().is_some_and(|it| it.cause == cause)).count()
}

/// The ports whose traffic through a frontend of this `kind` is dropped, because only other nodes have endpoints.
fn stranded_ports(plan: &SelectedPlan, family: Family, kind: FrontendKind) -> usize {
    if [plan.service.internal_policy, plan.service.external_policy] == [Policy::Cluster; 2] {
        return 0;
    }
    let ports = plan.ports(family).iter();
    ports
        .filter(|it| {
            it.policy(kind) == Policy::Local
                && it.local.backends.is_empty()
                && !it.cluster.backends.is_empty()
        })
        .count()
}

/// The ports whose traffic under `policy` goes to terminating endpoints.
fn fallback_ports(plan: &SelectedPlan, family: Family, policy: Policy) -> usize {
    if !plan.has_terminating() {
        return 0;
    }
    let falls_back = |port: &&PortPlan| {
        let selection = port.selection(policy);
        selection.basis == Basis::Terminating
            && port.frontends.iter().any(|it| port.policy(it.kind) == policy)
    };
    plan.ports(family).iter().filter(falls_back).count()
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use sluice_model::Name;

    use super::*;

    #[test]
    fn a_change_is_timed_once_when_it_reaches_the_kernel() {
        let metrics = Metrics::new(&Family::BOTH);
        let mut meter = SyncMeter::new(metrics.clone());
        let hours = |count| metrics.started + SignedDuration::from_hours(count);
        let trigger = |time| (Name::new("default", "web"), Family::V6, time);
        let timed = |family| metrics.programming_duration.with_label_values(&[family]);

        let triggers = [hours(-1), hours(0), hours(1)].map(trigger).into();
        meter.taken(&Changes { triggers, ..Changes::default() });
        meter.ended(Duration::ZERO, false);
        assert_eq!(timed("IPv6").get_sample_count(), 0);
        for _ in 0..2 {
            meter.taken(&Changes::default());
            meter.time_changes();
            meter.ended(Duration::ZERO, true);
        }

        assert_eq!(["IPv4", "IPv6"].map(|family| timed(family).get_sample_count()), [0, 2]);
        assert!((0.0..3600.0).contains(&timed("IPv6").get_sample_sum()));
        let syncs = [&metrics.full_sync_duration, &metrics.partial_sync_duration];
        assert_eq!(syncs.map(|it| it.with_label_values(&["IPv4"]).get_sample_count()), [2, 1]);
        assert_eq!(metrics.sync_failures.with_label_values(&["IPv4"]).get(), 1);
    }
}
