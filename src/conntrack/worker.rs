//! The conntrack thread: which walk is next, and when.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use sluice_model::{Family, Origin, PerFamily, Protocol, StaleFlows, Sweep};
use sluice_netfilter::Error;
use sluice_netfilter::conntrack::{Connection, Filter};
use tokio::sync::watch;
use tracing::{debug, warn};

use super::budget::Budgets;
use super::groups::{self, can_wait};
use super::queue::{CountRequest, Queue, Requests};
use super::unlisted::{Found, UnlistedConnections};
use super::walk::{Action, Criteria, cpu_time, walk};
use crate::node::memory;
use crate::state::lease::WriteLease;
use crate::state::store::StoreReader;
use crate::telemetry::metrics::Metrics;

/// A packet that met the old rules enters the table only as it leaves the network stack, which can
/// be after the commit. A cleanup waits this long for such packets.
const PACKETS_IN_FLIGHT: Duration = Duration::from_millis(20);
/// An endpoint that moves from one slice to another can be in neither for a moment.
const RESET_DELAY: Duration = Duration::from_millis(500);
/// While walks fail, endpoints that were removed before this are forgotten, which bounds the memory.
const RESET_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Worker {
    inputs: Inputs,
    criteria: Criteria,
    unlisted: UnlistedConnections,
    budgets: Budgets,
    udp_cleaned: watch::Sender<u64>,
    addresses: watch::Receiver<BTreeSet<IpAddr>>,
    metrics: Arc<Metrics>,
    lease: WriteLease,
    store: StoreReader,
}

/// The queue, and what has been read from it.
#[derive(Default)]
struct Inputs {
    queue: Arc<Queue>,
    /// That of the last commit.
    sequence: u64,
    awaited_udp: u64,
    /// An endpoint may have been ejected, so clients wait for the next cleanup.
    has_ejection: bool,
    /// Pending cleanups were left to another instance, and no commit has checked every flow since.
    has_dropped_work: bool,
    counts: Vec<CountRequest>,
}

impl Inputs {
    fn read(&mut self, criteria: &mut Criteria) {
        let Requests { commits, counts, awaited_udp } = self.queue.take();
        self.awaited_udp = awaited_udp;
        self.counts.extend(counts);
        for commit in commits {
            self.sequence = commit.sequence;
            self.has_ejection |=
                commit.changes.iter().flat_map(|it| &it.new).any(|it| it.has_observations());
            if commit.origin == Origin::Updated {
                criteria.stale.revise(&commit.host, &commit.changes);
                criteria.removed.revise(&commit.host, &commit.changes, Instant::now());
                criteria.unlisted.revise(&commit.host, &commit.changes, Instant::now());
            }
            if let Some(plans) = &commit.all_plans {
                self.has_dropped_work = false;
                let (host, removed) = (&commit.host, &commit.removed_frontends);
                criteria.stale.take_over(host, plans, removed);
                criteria.unlisted.take_over(host, plans, removed, Instant::now());
            }
        }
    }
}

impl Worker {
    pub(super) fn new(
        queue: Arc<Queue>,
        udp_cleaned: watch::Sender<u64>,
        addresses: watch::Receiver<BTreeSet<IpAddr>>,
        metrics: Arc<Metrics>,
        lease: WriteLease,
        store: StoreReader,
    ) -> Self {
        let inputs = Inputs { queue, ..Inputs::default() };
        let (criteria, budgets) = (Criteria::default(), Budgets::new(Instant::now()));
        let unlisted = UnlistedConnections::default();
        Self { inputs, criteria, unlisted, budgets, udp_cleaned, addresses, metrics, lease, store }
    }

    pub(super) fn run(mut self) {
        loop {
            self.inputs.read(&mut self.criteria);
            let Criteria { stale, removed, unlisted } = &self.criteria;
            self.inputs.has_ejection &= stale.due().next().is_some();
            if !self.inputs.has_dropped_work && !stale.due().any(is_udp) {
                self.report_udp_cleaned(self.inputs.sequence);
            }
            let delete_at = stale.due().map(|sweep| self.ready_at(sweep)).min();
            let mark_at =
                removed.since().map(|it| (it + RESET_DELAY).max(self.budgets.reset.ready_at()));
            let count_at = self.inputs.counts.first().map(|_| self.budgets.count.ready_at());
            let search_at =
                unlisted.since().map(|it| (it + RESET_DELAY).max(self.budgets.search.ready_at()));
            let sample_at = self.unlisted.has_work().then(|| self.budgets.sample.ready_at());
            match [delete_at, mark_at, count_at, search_at, sample_at].into_iter().flatten().min() {
                Some(at) if at <= Instant::now() => match Some(at) {
                    next if next == mark_at => self.mark_dead(),
                    next if next == delete_at => self.delete_stale(),
                    next if next == search_at => self.search_unlisted(),
                    next if next == sample_at => self.sample_unlisted(),
                    _ => self.count_open(),
                },
                next => self.inputs.queue.wait(next, stale.due().any(can_wait)),
            }
        }
    }

    fn ready_at(&self, sweep: Sweep) -> Instant {
        let Budgets { tcp, udp, awaited, .. } = &self.budgets;
        let usual = if can_wait(sweep) { tcp } else { udp }.ready_at();
        let is_awaited = self.inputs.has_ejection
            || is_udp(sweep) && self.inputs.awaited_udp > *self.udp_cleaned.borrow();
        if is_awaited { usual.min(awaited.ready_at()) } else { usual }
    }

    fn report_udp_cleaned(&self, sequence: u64) {
        self.udp_cleaned.send_if_modified(|it| mem::replace(it, sequence) != sequence);
    }

    /// Does every sweep that is due and that its budget allows.
    fn delete_stale(&mut self) {
        let Some(_permit) = self.lease.permit() else {
            // Whoever becomes the writer checks every flow.
            (self.criteria.stale, self.inputs.has_dropped_work) = (StaleFlows::default(), true);
            return;
        };
        let (stale, now) = (&self.criteria.stale, Instant::now());
        let (epoch, sequence, frontends) = (stale.epoch(), self.inputs.sequence, stale.frontends());
        let (ready, waiting): (Vec<_>, Vec<_>) =
            stale.due().partition(|&it| self.ready_at(it) <= now);
        let mut udp_left = stale.due().filter(|&it| is_udp(it)).count();
        let has_ejection = self.inputs.has_ejection;
        thread::sleep(PACKETS_IN_FLIGHT);
        // If conntrack cannot be reached, the walks will say so.
        let entries = Connection::open().and_then(|mut it| it.count()).unwrap_or(0);
        // In a small table the search for unlisted endpoints costs next to nothing on the same walk.
        let searches =
            entries <= groups::ENTRIES_PER_WALK && self.criteria.unlisted.since().is_some();
        for group in groups::plan(ready, waiting, entries) {
            let (started, mut deleted) = (Instant::now(), PerFamily::default());
            let mut found = searches.then(Found::default);
            let filters = match searches {
                true => vec![Filter::default()],
                false => group.filters(&self.criteria.stale, entries),
            };
            let (result, cpu) = self.walk(filters, Action::Delete(&mut deleted, found.as_mut()));
            let took = started.elapsed();
            let budget =
                if group.can_wait() { &mut self.budgets.tcp } else { &mut self.budgets.udp };
            budget.spend(Instant::now(), cpu, result.is_ok());
            let udp = group.sweeps().filter(|&sweep| is_udp(sweep)).count();
            if udp > 0 || has_ejection {
                self.budgets.awaited.spend(Instant::now(), cpu, result.is_ok());
            }
            for family in Family::BOTH {
                if deleted[family] > 0 || group.sweeps().any(|sweep| sweep.family == family) {
                    self.metrics.conntrack_reconciled(family, took, deleted[family]);
                }
            }
            if let Err(error) = result {
                warn!(
                    "cannot remove stale conntrack entries ({group}), and will try again: {error}; \
                     if this lasts, run `modprobe nf_conntrack_netlink` on the node"
                );
                continue;
            }
            group.sweeps().for_each(|sweep| self.criteria.stale.clear(sweep, epoch));
            if let Some(found) = found {
                if group.can_wait() {
                    self.budgets.search.spend(Instant::now(), cpu, true);
                }
                self.follow(found, started, cpu);
            }
            udp_left -= udp;
            if udp_left == 0 {
                self.report_udp_cleaned(sequence);
            }
            let deleted = deleted.v4 + deleted.v6;
            debug!(flows = %group, entries, deleted, ?took, ?cpu, "swept conntrack");
        }
        memory::release_after(frontends.saturating_sub(self.criteria.stale.frontends()));
    }

    /// It needs no permit, since an instance that has taken over has not seen these endpoints go.
    fn mark_dead(&mut self) {
        let (now, removed) = (Instant::now(), &mut self.criteria.removed);
        let Some(by) = now.checked_sub(RESET_DELAY) else { return };
        removed.postpone_listed(|name| self.store.read(|cluster| cluster.snapshot(name)), now);
        if removed.since().is_none_or(|since| since > by) {
            return;
        }
        let filter = |family| Filter {
            family: Some(groups::family(family)),
            protocol: Some(Protocol::Tcp.number()),
            ..Filter::default()
        };
        let families = Family::BOTH.into_iter().filter(|&it| removed.has(it));
        let (filters, mut marked) = (Vec::from_iter(families.map(filter)), 0);
        let (result, cpu) = self.walk(filters, Action::Mark(by, &mut marked));
        self.budgets.reset.spend(Instant::now(), cpu, result.is_ok());
        match result {
            Ok(()) => {
                self.criteria.removed.clear(by);
                debug!(marked, ?cpu, "marked dead connections");
            }
            Err(error) => {
                now.checked_sub(RESET_TIMEOUT)
                    .into_iter()
                    .for_each(|by| self.criteria.removed.clear(by));
                warn!("cannot mark dead connections, and will try again: {error}");
            }
        }
    }

    fn search_unlisted(&mut self) {
        let (began, endpoints) = (Instant::now(), &self.criteria.unlisted);
        let family = match Family::BOTH.map(|it| endpoints.has(it)) {
            [true, true] => None,
            [true, false] => Some(groups::family(Family::V4)),
            [false, _] => Some(groups::family(Family::V6)),
        };
        let filter = Filter { family, protocol: Some(Protocol::Tcp.number()), ..Filter::default() };
        let mut found = Found::default();
        let (result, cpu) = self.walk([filter], Action::Collect(&mut found));
        self.budgets.search.spend(Instant::now(), cpu, result.is_ok());
        if let Err(error) = result {
            return warn!("cannot look for dead connections, and will try again: {error}");
        }
        self.follow(found, began, cpu);
    }

    /// Takes in what a search that `began` then has found.
    fn follow(&mut self, found: Found, began: Instant, cpu: Duration) {
        let frontends = self.criteria.unlisted.frontends();
        if let Some(by) = began.checked_sub(PACKETS_IN_FLIGHT).filter(|_| !found.is_partial) {
            self.criteria.unlisted.searched(by);
        }
        self.unlisted.replace(found);
        self.unlisted.trim(&mut self.criteria.unlisted, &self.addresses.borrow());
        memory::release_after(frontends.saturating_sub(self.criteria.unlisted.frontends()));
        let connections = self.unlisted.len();
        debug!(connections, ?cpu, "searched conntrack for unlisted endpoints");
    }

    fn sample_unlisted(&mut self) {
        if self.lease.permit().is_none() {
            // Whoever becomes the writer finds the connections again, and needs the tables' name.
            (self.unlisted, self.criteria.unlisted) = Default::default();
            return;
        }
        let (own, before) = (self.addresses.borrow().clone(), cpu_time());
        let result = self.unlisted.sample(&self.criteria.unlisted, &own);
        self.unlisted.trim(&mut self.criteria.unlisted, &own);
        self.budgets.sample.spend(
            Instant::now(),
            cpu_time().saturating_sub(before),
            result.is_ok(),
        );
        if let Err(error) = result {
            warn!("cannot reset dead connections, and will try again: {error}");
        }
    }

    fn count_open(&mut self) {
        let requests = mem::take(&mut self.inputs.counts);
        let mut counts: HashMap<_, _> = requests
            .iter()
            .flat_map(|it| &it.ports)
            .map(|it| (it.address, BTreeMap::new()))
            .collect();
        let (result, cpu) = self.walk([Filter::default()], Action::Count(&mut counts));
        self.budgets.count.spend(Instant::now(), cpu, result.is_ok());
        if let Err(error) = result {
            return warn!("cannot count open connections: {error}");
        }
        for CountRequest { ports, reply } in requests {
            // A target port can also lie in a range.
            let open = BTreeMap::from_iter(ports.into_iter().flat_map(|it| {
                let counts = counts[&it.address].range(it.ports);
                counts.map(move |(port, &count)| ((it.address, port), count))
            }));
            _ = reply.send(open.into_values().sum());
        }
    }

    /// Makes one walk for each filter. Also returns the CPU time that they took.
    fn walk(
        &mut self,
        filters: impl IntoIterator<Item = Filter>,
        mut action: Action<'_>,
    ) -> (Result<(), Error>, Duration) {
        let (own, before) = (self.addresses.borrow().clone(), cpu_time());
        let result = filters.into_iter().try_for_each(|filter| {
            walk(filter, &mut action, &own, &mut self.criteria, |it| self.inputs.read(it))
        });
        (result, cpu_time().saturating_sub(before))
    }
}

fn is_udp(sweep: Sweep) -> bool {
    sweep.protocol == Protocol::Udp
}
