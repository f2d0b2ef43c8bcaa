//! The conntrack thread: deletes the entries that commits have made wrong.

mod budget;
mod counter;
mod progress;
mod reset;
mod walk;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::mpsc;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::time::ClockId;
use sluice_model::{
    Backend, Commit, Destination, Family, Flow, Origin, PerFamily, Protocol, RemovedEndpoints,
    StaleFlows, Sweep,
};
use sluice_netfilter::Error;
use sluice_netfilter::conntrack::{self, Connection};
use tokio::sync::watch;
use tracing::{debug, warn};

use self::budget::Budget;
pub(crate) use self::counter::ConnectionCounter;
use self::progress::CommitCounts;
pub(crate) use self::progress::{Awaited, UdpSweeps};
use self::walk::Walk;
use crate::node::memory;
use crate::state::committed::Subscriber;
use crate::state::lease::WriteLease;
use crate::state::store::StoreReader;
use crate::telemetry::metrics::Metrics;

/// A packet that met the old rules enters the table only as it leaves the network stack, which can
/// be after the commit. A sweep waits this long for such packets.
const STRAGGLERS: Duration = Duration::from_millis(20);

/// While a TCP sweep awaits its turn, so many revisions of TCP Services may go unread. Waking the
/// thread costs more than reading one.
const PATIENCE: isize = 256;

/// The sync thread's way to the conntrack thread. It never blocks.
pub(crate) struct Conntrack {
    commits: mpsc::Sender<Arc<Commit>>,
    thread: Thread,
    patience: Arc<AtomicIsize>,
    progress: Arc<CommitCounts>,
}

impl Conntrack {
    /// Starts the thread. `addresses` are the node's own.
    pub(crate) fn start(
        addresses: watch::Receiver<BTreeSet<IpAddr>>,
        metrics: Arc<Metrics>,
        lease: WriteLease,
        store: StoreReader,
    ) -> anyhow::Result<Self> {
        let (sender, commits) = mpsc::channel();
        let now = Instant::now();
        let patience = Arc::<AtomicIsize>::default();
        let progress = Arc::<CommitCounts>::default();
        let sweeper = Sweeper {
            commits,
            patience: patience.clone(),
            addresses,
            metrics,
            lease,
            store,
            stale_flows: StaleFlows::default(),
            urgent: Budget::urgent(now),
            patient: Budget::patient(now),
            hurried: Budget::hurried(now),
            resetting: Budget::resetting(now),
            dead: RemovedEndpoints::default(),
            heard: 0,
            progress: progress.clone(),
        };
        let thread = thread::Builder::new().name("conntrack".into());
        let thread = thread.spawn(|| sweeper.run()).context("cannot start a thread")?;
        Ok(Self { commits: sender, thread: thread.thread().clone(), patience, progress })
    }

    pub(crate) fn udp_sweeps(&self) -> UdpSweeps {
        UdpSweeps { progress: self.progress.clone(), thread: self.thread.clone() }
    }
}

impl Subscriber for Conntrack {
    fn on_commit(&self, commit: &Arc<Commit>) {
        if commit.origin == Origin::Planned {
            return;
        }
        self.commits.send(commit.clone()).expect("the conntrack thread has crashed");
        self.progress.sent.fetch_add(1, Ordering::SeqCst);
        let plans = commit.changes.iter().flat_map(|it| it.old.iter().chain(&it.new));
        let only_tcp =
            plans.flat_map(|it| &it.service.ports).all(|it| it.protocol == Protocol::Tcp);
        let can_wait = only_tcp && !commit.host.reset_dead_flows && commit.all_plans.is_none();
        let count = commit.changes.len().cast_signed();
        if self.patience.fetch_sub(count, Ordering::SeqCst) <= count || !can_wait {
            self.thread.unpark();
        }
    }
}

struct Sweeper {
    commits: mpsc::Receiver<Arc<Commit>>,
    /// How many more revisions may be sent without waking it.
    patience: Arc<AtomicIsize>,
    addresses: watch::Receiver<BTreeSet<IpAddr>>,
    metrics: Arc<Metrics>,
    lease: WriteLease,
    store: StoreReader,
    stale_flows: StaleFlows,
    urgent: Budget,
    patient: Budget,
    hurried: Budget,
    resetting: Budget,
    dead: RemovedEndpoints,
    /// How many commits have been read.
    heard: u64,
    progress: Arc<CommitCounts>,
}

impl Sweeper {
    fn run(mut self) {
        loop {
            // From here on a commit is either read below, or wakes the thread.
            self.patience.store(0, Ordering::SeqCst);
            self.catch_up();
            if !self.stale_flows.due().any(is_udp) {
                self.progress.swept.store(self.heard, Ordering::SeqCst);
            }
            if self.stale_flows.due().any(walk::can_wait) {
                self.patience.store(PATIENCE, Ordering::SeqCst);
            }
            let reset_at = self.reset_at();
            let next =
                self.stale_flows.due().map(|sweep| self.ready_at(sweep)).chain(reset_at).min();
            match next.map(|at| at.saturating_duration_since(Instant::now())) {
                None => thread::park(),
                Some(Duration::ZERO) if next == reset_at => self.reset(),
                Some(Duration::ZERO) => self.round(),
                Some(wait) => thread::park_timeout(wait),
            }
        }
    }

    fn ready_at(&self, sweep: Sweep) -> Instant {
        if walk::can_wait(sweep) {
            self.patient.ready_at()
        } else if is_udp(sweep) && self.progress.is_awaited() {
            self.urgent.ready_at().min(self.hurried.ready_at())
        } else {
            self.urgent.ready_at()
        }
    }

    fn absorb(&mut self, commit: Arc<Commit>) {
        self.heard += 1;
        if commit.origin == Origin::Updated {
            self.stale_flows.revise(&commit.host, &commit.changes);
            self.dead.revise(&commit.host, &commit.changes, Instant::now());
        }
        if let Some(plans) = &commit.all_plans {
            self.stale_flows.take_over(&commit.host, plans);
        }
    }

    fn catch_up(&mut self) {
        while let Ok(commit) = self.commits.try_recv() {
            self.absorb(commit);
        }
    }

    /// Does every sweep that is due and can be afforded.
    fn round(&mut self) {
        self.catch_up();
        let Some(_permit) = self.lease.permit() else {
            // Whoever becomes the writer sweeps for everything.
            self.stale_flows = StaleFlows::default();
            return;
        };
        let (epoch, now) = (self.stale_flows.epoch(), Instant::now());
        let (ready, waiting): (Vec<_>, Vec<_>) =
            self.stale_flows.due().partition(|&sweep| self.ready_at(sweep) <= now);
        let (heard, mut udp_left) =
            (self.heard, self.stale_flows.due().filter(|&it| is_udp(it)).count());
        thread::sleep(STRAGGLERS);
        // If conntrack cannot be reached, the walks will say so.
        let entries = Connection::open().and_then(|mut it| it.count()).unwrap_or(0);
        let before = self.stale_flows.frontends();
        for walk in walk::plan(ready, waiting, entries) {
            let (started, cpu_before) = (Instant::now(), cpu_time());
            let mut deleted = PerFamily::default();
            let result = self.walk(&walk, &mut deleted);
            let (took, cpu) = (started.elapsed(), cpu_time().saturating_sub(cpu_before));
            let budget = if walk.can_wait() { &mut self.patient } else { &mut self.urgent };
            budget.spend(Instant::now(), cpu, result.is_ok());
            let udp = walk.sweeps().filter(|&sweep| is_udp(sweep)).count();
            if udp > 0 {
                self.hurried.spend(Instant::now(), cpu, result.is_ok());
            }
            for family in Family::BOTH {
                if deleted[family] > 0 || walk.sweeps().any(|sweep| sweep.family == family) {
                    self.metrics.conntrack_reconciled(family, took, deleted[family]);
                }
            }
            match result {
                Ok(()) => {
                    walk.sweeps().for_each(|sweep| self.stale_flows.clear(sweep, epoch));
                    udp_left -= udp;
                    if udp_left == 0 {
                        self.progress.swept.store(heard, Ordering::SeqCst);
                    }
                    let deleted = deleted.v4 + deleted.v6;
                    debug!(flows = %walk, entries, deleted, ?took, ?cpu, "swept conntrack");
                }
                Err(error) => warn!(
                    "cannot remove stale conntrack entries ({walk}), and will try again: {error}; \
                     if this lasts, run `modprobe nf_conntrack_netlink` on the node"
                ),
            }
        }
        memory::release_after(before.saturating_sub(self.stale_flows.frontends()));
    }

    fn walk(&mut self, walk: &Walk, deleted: &mut PerFamily<u64>) -> Result<(), Error> {
        let own = self.addresses.borrow().clone();
        let is_wrong = |stale_flows: &StaleFlows, flow: &_| {
            describe(flow).is_some_and(|flow| stale_flows.is_stale(&flow, &own))
        };
        let mut editor = Connection::open()?;
        Connection::open()?.list(walk.filter(), |flow| {
            if !is_wrong(&self.stale_flows, flow) {
                return Ok(());
            }
            // Since it was listed, its endpoint may have come back, or its handshake completed.
            self.catch_up();
            let flow = if flow.answered { Some(flow.clone()) } else { editor.refresh(flow)? };
            if let Some(flow) = flow.filter(|flow| is_wrong(&self.stale_flows, flow)) {
                deleted[Family::of(flow.destination.ip())] += u64::from(editor.delete(&flow)?);
            }
            Ok(())
        })
    }
}

fn is_udp(sweep: Sweep) -> bool {
    sweep.protocol == Protocol::Udp
}

fn describe(flow: &conntrack::Flow) -> Option<Flow> {
    let protocol = Protocol::from_number(flow.protocol)?;
    let (to, backend) = (flow.destination, flow.reply_source);
    Some(Flow {
        client: flow.source.ip(),
        destination: Destination { address: to.ip(), protocol, port: to.port() },
        backend: Backend { address: backend.ip(), port: backend.port() },
        answered: flow.answered,
    })
}

/// This thread's, which includes the kernel's walk of the table.
fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}
