//! One proxy's way through the steps, in one cluster.

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use serde_json::Value;
use sluice_lab::{
    Endpoint, Protocol, Proxy, Service, Source,
    addresses::PODS,
    measure::{commits::CommitTimer, samples::Samples, usage},
    tool,
};

use crate::{
    check::{Flow, Stopwatch, TimedOut},
    cluster::Cluster,
    report::{Cell, Column, Row},
    shape::Change,
};

/// Longer than sluice's default min-sync-period, so that each step finds the proxy at rest.
const QUIET: Duration = Duration::from_millis(25);
/// No further round of add, change and delete begins after this time.
const TIME_FOR_ROUNDS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum ProxyKind {
    /// On its defaults
    Sluice,
    /// In nftables mode, with a min-sync-period of 0
    KubeProxy,
}

impl ProxyKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sluice => "sluice",
            Self::KubeProxy => "kube-proxy",
        }
    }
}

/// Takes every step, up to the first that exceeds `limit`. It leaves the node without rules.
pub(crate) fn run(cluster: &mut Cluster, kind: ProxyKind, limit: Duration, rounds: u32) -> Row {
    cluster.fill_conntrack();
    let commits = CommitTimer::start(cluster.node());
    let mut trial = Trial {
        cluster,
        kind,
        limit,
        commits,
        row: Row::default(),
        peak_memory: 0,
        longest_commit: Duration::ZERO,
    };
    let ended = (trial.with_proxy(|trial, proxy, started| trial.start(proxy, started, rounds)))
        .and_then(|()| {
            // To a pod that they have never had: after a restart, kube-proxy 1.34 does not refill
            // the chain of an endpoint that it had just removed.
            trial.cluster.switch_all(2);
            trial.with_proxy(Trial::restart)
        });

    let Trial { cluster, mut row, peak_memory, longest_commit, .. } = trial;
    let cell = if ended.is_ok() { Cell::Is } else { Cell::Over };
    row[Column::Memory] = cell(peak_memory as f64);
    row[Column::Commit] = cell(longest_commit.as_secs_f64());
    cluster.node().nft("flush ruleset");
    cluster.switch_all(0);
    row
}

struct Trial<'a> {
    cluster: &'a mut Cluster,
    kind: ProxyKind,
    limit: Duration,
    commits: CommitTimer,
    row: Row,
    peak_memory: u64,
    longest_commit: Duration,
}

impl Trial<'_> {
    /// Starts the proxy, hands it to `steps` with the time of its start, and kills it.
    fn with_proxy(
        &mut self,
        steps: impl FnOnce(&mut Self, &Proxy, Instant) -> Result<(), TimedOut>,
    ) -> Result<(), TimedOut> {
        let (node, api) = (self.cluster.node(), &self.cluster.api);
        let command = match self.kind {
            ProxyKind::Sluice => node.sluice(api).args(self.cluster.shape.sluice_flags.to_vec()),
            // In nftables mode the first flag sets the nftables period.
            ProxyKind::KubeProxy => node.kube_proxy(api).args([
                "--iptables-min-sync-period=0s",
                "--kube-api-content-type=application/json",
            ]),
        };
        let started = Instant::now();
        let proxy = command.spawn();
        let (ended, peak) = usage::with_peak_memory(&proxy, || steps(self, &proxy, started));
        usage::kill_with_children(&proxy);
        if ended.is_err() && self.kind == ProxyKind::Sluice {
            proxy.print_log();
        }
        self.peak_memory = self.peak_memory.max(peak);
        self.note_longest_commit();
        let Cluster { api, batch, .. } = &*self.cluster;
        api.delete(&batch.services);
        api.delete(&batch.slices);
        ended
    }

    /// Times the start, and then rounds of add, change and delete.
    fn start(&mut self, proxy: &Proxy, started: Instant, rounds: u32) -> Result<(), TimedOut> {
        let checks = self.cluster.checks(&self.cluster.probed);
        let stopwatch = self.stopwatch(proxy, started);
        let time = stopwatch.until_routed(&checks, Flow::New).and_then(|time| {
            // This opens the flows that the later steps must move.
            stopwatch.until_routed(&checks, Flow::Existing).map(|_| time)
        });
        self.record(Column::Start, time, &mut Vec::new())?;

        // The two watches have no order, so the slices come first and a step is only one write.
        self.cluster.api.apply(&self.cluster.batch.slices);
        self.rest(proxy);
        let is_ejection = self.cluster.shape.change == Change::Ejection;
        let (began, [mut adds, mut changes, mut deletes]) = (Instant::now(), Default::default());
        for round in (1..=rounds).take_while(|_| began.elapsed() < TIME_FOR_ROUNDS) {
            self.record(Column::Add, self.add(proxy), &mut adds)?;
            if !is_ejection {
                let switch = self.cluster.switch(1, round as usize % 2);
                self.record(Column::Change, self.change(proxy, &switch), &mut changes)?;
            }
            self.record(Column::Delete, self.delete(proxy), &mut deletes)?;
        }
        match self.kind {
            _ if !is_ejection => {}
            ProxyKind::Sluice => self.record(Column::Change, self.eject(proxy), &mut changes)?,
            ProxyKind::KubeProxy => self.row[Column::Change] = Cell::Never,
        }
        Ok(())
    }

    /// Times the restart, before which the probed Services have changed, and then a repair.
    fn restart(&mut self, proxy: &Proxy, started: Instant) -> Result<(), TimedOut> {
        let checks = self.cluster.checks(&self.cluster.probed);
        let time = self.stopwatch(proxy, started).until_routed(&checks, Flow::Existing);
        self.record(Column::Restart, time, &mut Vec::new())?;
        self.rest(proxy);
        self.note_longest_commit();
        self.record(Column::Repair, self.repair(proxy), &mut Vec::new())?;
        self.rest(proxy);
        Ok(())
    }

    fn add(&self, proxy: &Proxy) -> Result<Duration, TimedOut> {
        let Cluster { api, batch, .. } = &*self.cluster;
        let checks = self.cluster.checks(&batch.probed);
        self.step(proxy, || api.apply(&batch.services), |it| it.until_routed(&checks, Flow::New))
    }

    fn change(&self, proxy: &Proxy, slices: &[Value]) -> Result<Duration, TimedOut> {
        let (api, checks) = (&self.cluster.api, self.cluster.checks(&self.cluster.probed[..1]));
        self.step(proxy, || api.apply(slices), |it| it.until_routed(&checks, Flow::Existing))
    }

    fn delete(&self, proxy: &Proxy) -> Result<Duration, TimedOut> {
        let Cluster { api, batch, .. } = &*self.cluster;
        let checks = self.cluster.checks(&batch.probed);
        self.step(proxy, || api.delete(&batch.services), |it| it.until_unrouted(&checks))
    }

    fn eject(&self, proxy: &Proxy) -> Result<Duration, TimedOut> {
        let Cluster { client, servers: [.., failing], .. } = &*self.cluster;
        failing.nft(
            "table ip fault { chain in { type filter hook input priority 0; \
             meta l4proto tcp reject with tcp reset; }; }",
        );
        let services = self.cluster.workloads().map(|it| it.first_address());
        let time = self.step(proxy, || (), |it| it.until_ejected(client, services));
        failing.nft("delete table ip fault");
        time
    }

    /// The time for which the Services are down, without that which the flush itself takes.
    fn repair(&self, proxy: &Proxy) -> Result<Duration, TimedOut> {
        let checks = self.cluster.checks(&self.cluster.probed);
        let mut nft = tool("nft");
        nft.arg("flush ruleset");
        let nft = self.cluster.node().spawn(nft);
        let flushed = loop {
            if let Some(at) = checks[0].unanswered_at().or(nft.status().map(|_| Instant::now())) {
                break at;
            }
            thread::sleep(Duration::from_millis(2));
        };
        self.commits.take_longest();
        let (waiting, ended) = mpsc::channel();
        let time = thread::scope(|scope| {
            if self.kind == ProxyKind::KubeProxy {
                let api = &self.cluster.api;
                scope.spawn(move || keep_changing(api, &ended));
            }
            let _waiting = waiting;
            self.stopwatch(proxy, flushed).until_routed(&checks, Flow::New)
        });
        assert!(nft.wait().success(), "cannot flush the ruleset: {}", nft.log());
        time
    }

    /// Times `wait` from the start of `write`, and then lets the proxy come to rest.
    fn step(
        &self,
        proxy: &Proxy,
        write: impl FnOnce(),
        wait: impl FnOnce(Stopwatch) -> Result<Duration, TimedOut>,
    ) -> Result<Duration, TimedOut> {
        let stopwatch = self.stopwatch(proxy, Instant::now());
        write();
        wait(stopwatch).inspect(|_| self.rest(proxy))
    }

    /// Adds `time` to the `earlier` ones of its column, which then holds their median.
    fn record(
        &mut self,
        column: Column,
        time: Result<Duration, TimedOut>,
        earlier: &mut Vec<f64>,
    ) -> Result<(), TimedOut> {
        self.row[column] = Cell::Over(self.limit.as_secs_f64());
        earlier.push(time?.as_secs_f64());
        self.row[column] = Cell::Is(Samples::new(earlier.clone()).median());
        Ok(())
    }

    fn stopwatch<'a>(&self, proxy: &'a Proxy, started: Instant) -> Stopwatch<'a> {
        Stopwatch { started, limit: self.limit, proxy }
    }

    fn rest(&self, proxy: &Proxy) {
        usage::wait_until_idle(proxy, QUIET, self.limit);
    }

    fn note_longest_commit(&mut self) {
        self.longest_commit = self.longest_commit.max(self.commits.take_longest());
    }
}

/// kube-proxy notices a flush only when a sync fails, and repairs it in the next. So that it is not
/// its sync period that is measured, one small Service changes until the channel closes.
fn keep_changing(api: &impl Source, ended: &mpsc::Receiver<()>) {
    let service = Service::new("changing", 1).protocols(&[Protocol::Tcp]);
    for number in [1, 2].into_iter().cycle() {
        api.apply_service(&service, &[Endpoint::new(PODS.pair(number), "far")]);
        if ended.recv_timeout(Duration::from_millis(50)) != Err(RecvTimeoutError::Timeout) {
            return api.delete_service(&service);
        }
    }
}
