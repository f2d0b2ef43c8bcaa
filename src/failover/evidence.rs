//! Reads what the rules of failover have recorded in the kernel.

use std::collections::{BTreeSet, HashMap};
use std::iter::once;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_failover::{Attempt, Failure, Observations, PortId};
use sluice_model::{
    Backend, Destination, FailureCause, Family, FrontendKind, Name, Plan, Protocol,
};
use sluice_netfilter::{Error, conntrack, nft};
use sluice_rules::{Record, Report, Reports, Rescues, range_pin};
use tokio::sync::watch;
use tracing::debug;

use super::Parts;
use crate::state::committed::CommittedReader;
use crate::telemetry::metrics::Metrics;

/// Each reading lists all the reports of the last second, so the pause after it grows with them.
const PAUSE: Duration = Duration::from_millis(2);
const PAUSE_PER_REPORT: Duration = Duration::from_micros(300);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// An element that is this much younger than at the last reading has expired and been added again.
const NEW_REPORT: Duration = Duration::from_millis(500);

pub(super) struct Evidence {
    families: Vec<Family>,
    committed: CommittedReader,
    addresses: watch::Receiver<BTreeSet<IpAddr>>,
    metrics: Arc<Metrics>,
    nftables: nft::Connection,
    conntrack: conntrack::Connection,
    /// The reports of the last reading, with their times.
    known: HashMap<Report, Instant>,
    /// The kernel's counters at the last reading. They outlive an instance.
    rescues: HashMap<(Family, FailureCause), u64>,
}

impl Evidence {
    pub(super) fn open(parts: &Parts) -> Result<Self, Error> {
        let mut evidence = Self {
            families: parts.families.clone(),
            committed: parts.committed.clone(),
            addresses: parts.addresses.clone(),
            metrics: parts.metrics.clone(),
            nftables: nft::Connection::open()?,
            conntrack: conntrack::Connection::open()?,
            known: HashMap::new(),
            rescues: HashMap::new(),
        };
        evidence.rescues = evidence.read_rescues()?;
        Ok(evidence)
    }

    /// The failures that are new since the last call, and how long to wait before the next.
    pub(super) fn read_failures(&mut self) -> Result<(Vec<Failure>, Duration), Error> {
        let mut reports = HashMap::new();
        for set in self.families.iter().copied().flat_map(Reports::of) {
            let now = Instant::now();
            let add = |element| {
                reports.extend(
                    set.read(&element).and_then(|(it, age)| Some((it, now.checked_sub(age)?))),
                )
            };
            let (table, name) = set.set();
            self.nftables.sample_elements(table, name, add)?;
        }
        let (committed, own) = (self.committed.borrow(), self.addresses.borrow());
        let is_new = |(report, at): &(&Report, &Instant)| {
            self.known.get(report).is_none_or(|&it| **at > it + NEW_REPORT)
        };
        let resolve = |(&Report { cause, client, destination, pin }, &at)| {
            let (service, key) =
                committed.frontends.find(destination, committed.host.as_ref()?, &own)?.clone();
            Some(Failure { port: PortId { service, key }, cause, client, destination, pin, at })
        };
        let mut failures = Vec::from_iter(reports.iter().filter(is_new).filter_map(resolve));
        failures.sort_by_key(|it| it.at);
        let pause = LONGEST_PAUSE.min(PAUSE + PAUSE_PER_REPORT * reports.len() as u32);
        self.known = reports;
        Ok((failures, pause))
    }

    /// The endpoint that a report about a port range names by its pin.
    pub(super) fn endpoint_of_range(&mut self, failure: &Failure) -> Option<IpAddr> {
        let PortId { service, key } = &failure.port;
        let range =
            Destination { port: key.number.get(), last_port: key.last, ..failure.destination };
        let mut listed = self.plan(service)?.select_port(*key)?.candidates.into_iter();
        Some(listed.find(|it| range_pin(range, it.backend) == failure.pin)?.backend.address)
    }

    /// Deletes the attempt's conntrack entry, unless it has been answered or has moved on.
    pub(super) fn reassign(&mut self, Attempt { client, destination, backend }: Attempt) {
        let to = (destination.address, destination.port).into();
        let result = self.conntrack.find(Protocol::Tcp.number(), client, to).and_then(|flow| {
            let flow = flow.filter(|it| {
                !it.answered && it.reply_source == (backend.address, backend.port).into()
            });
            flow.map_or(Ok(false), |flow| self.conntrack.delete(&flow))
        });
        debug!(%client, %to, %backend, ?result, "tried to take a connection attempt from its endpoint");
    }

    /// If the failure is that of a SYN which the entry of an earlier connection leads to an endpoint
    /// that gets no new connections, deletes that entry. Any other endpoint's connection is spared,
    /// since the SYN may be forged, and the endpoint can answer it.
    pub(super) fn end_abandoned(&mut self, failure: &Failure) {
        let Failure { ref port, cause, client, destination, .. } = *failure;
        if (port.key.protocol, cause) != (Protocol::Tcp, FailureCause::Unanswered) {
            return;
        }
        let to = (destination.address, destination.port).into();
        let found = self.conntrack.find(Protocol::Tcp.number(), client, to).ok().flatten();
        // The reported SYN's own handshake may have gone on since.
        let is_earlier = |flow: &conntrack::Flow| match flow.assured {
            true => self.age(&Record::reused(client, destination)).is_some(),
            false => flow.answered && !flow.awaits_ack,
        };
        let Some(flow) = found.filter(is_earlier) else { return };
        let result = match self.is_in_use(port, flow.reply_source) {
            true => Ok(false),
            false => self.conntrack.delete(&flow),
        };
        debug!(%client, %to, ?result, "a new connection has met the entry of an earlier one");
    }

    fn is_in_use(&mut self, PortId { service, key }: &PortId, endpoint: SocketAddr) -> bool {
        let Some(port) = self.plan(service).and_then(|it| it.select_port(*key)) else {
            return false;
        };
        let backend = match key.last {
            Some(_) => Backend::of_range(endpoint.ip()),
            None => Backend { address: endpoint.ip(), port: endpoint.port() },
        };
        let kinds = [FrontendKind::ClusterIp, FrontendKind::NodePort].into_iter();
        let policies = kinds.flat_map(|it| port.path(it).policies());
        policies.filter_map(|it| port.distribution(it)).any(|it| it.contains(backend))
    }

    /// Brings the metric up to date with the kernel's counters.
    pub(super) fn count_rescues(&mut self) {
        let Ok(counts) = self.read_rescues() else { return };
        for (key @ (_, cause), count) in counts {
            // A counter that has fallen was made anew.
            let before = self.rescues.insert(key, count).filter(|&it| it <= count).unwrap_or(0);
            self.metrics.rescues.with_label_values(&[cause.name()]).inc_by(count - before);
        }
    }

    fn read_rescues(&mut self) -> Result<HashMap<(Family, FailureCause), u64>, Error> {
        let mut counts = HashMap::new();
        for &family in &self.families {
            let add = |element| {
                counts
                    .extend(Rescues(family).read(&element).map(|(cause, it)| ((family, cause), it)))
            };
            let (table, name) = Rescues(family).set();
            self.nftables.sample_elements(table, name, add)?;
        }
        Ok(counts)
    }

    /// An error counts as no record, which can delay an ejection but cannot cause one: no sibling
    /// would be seen to answer either.
    fn age(&mut self, record: &Record) -> Option<Duration> {
        let (mut age, key) = (None, once(vec![record.key.clone()]));
        self.nftables
            .look_up_elements(record.table, record.set(), key, |it| age = record.age(&it))
            .ok()?;
        age
    }
}

impl Observations for Evidence {
    fn plan(&mut self, service: &Name) -> Option<Arc<Plan>> {
        self.committed.borrow().plans.get(service).cloned()
    }

    fn last_answer(&mut self, protocol: Protocol, backend: Backend) -> Option<Duration> {
        self.age(&Record::answer(protocol, backend))
    }

    fn has_served(&mut self, client: IpAddr, to: Destination) -> bool {
        self.age(&Record::served(client, to)).is_some()
    }
}
