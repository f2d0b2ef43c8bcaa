//! `--service-metrics`: the kernel counts by frontend, and each scrape adds that up by Service port.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::mem;
use std::num::NonZeroU16;
use std::sync::Arc;

use sluice_model::{Destination, Family, Name, Plan, Protocol};
use sluice_netfilter::Error;
use sluice_netfilter::nft::Connection;
use sluice_rules::{CounterKind, Counters};
use tracing::warn;

use crate::node::memory;
use crate::state::committed::CommittedReader;

const FAMILIES: [(CounterKind, &str, &str); 2] = [
    (
        CounterKind::New,
        "sluice_service_connections_total",
        "New connections to a Service port, the rejected ones included",
    ),
    (
        CounterKind::Rejected,
        "sluice_service_rejected_connections_total",
        "Those that were rejected or dropped for want of an endpoint, or by source ranges",
    ),
];

type Readings = HashMap<(Destination, CounterKind), u64>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct PortId {
    service: Name,
    number: NonZeroU16,
    /// Set for a port range.
    last: Option<NonZeroU16>,
    protocol: Protocol,
}

pub(crate) struct ServiceMeter {
    connection: Connection,
    families: Vec<Family>,
    committed: CommittedReader,
    ledger: Ledger,
}

/// Totals that only grow. A plain sum would fall when a port loses a frontend, and Prometheus would
/// take all that is left for new connections.
#[derive(Default)]
struct Ledger {
    /// The kernel's counters, as far as they are in the totals or from before our time.
    booked: Readings,
    totals: HashMap<(PortId, CounterKind), u64>,
}

impl ServiceMeter {
    /// Counts from now on. The kernel's counters outlive an instance.
    pub(crate) fn open(families: &[Family], committed: CommittedReader) -> Result<Self, Error> {
        let mut connection = Connection::open()?;
        let ledger = Ledger { booked: read(&mut connection, families)?, ..Ledger::default() };
        Ok(Self { connection, families: families.to_vec(), committed, ledger })
    }

    /// Appends the families as text. A registry would need a kilobyte for each series.
    pub(super) fn write(&mut self, out: &mut String) -> fmt::Result {
        match read(&mut self.connection, &self.families) {
            Ok(readings) => {
                let plans = self.committed.borrow().plans.clone();
                self.ledger.book(&readings, frontends(&plans, &self.families));
            }
            Err(error) => warn!("cannot read the counters, so the Services' stand still: {error}"),
        }
        for (kind, metric, help) in FAMILIES {
            writeln!(out, "# HELP {metric} {help}\n# TYPE {metric} counter")?;
            for ((port, _), total) in self.ledger.totals.iter().filter(|it| it.0.1 == kind) {
                let (number, protocol) = (port.number, port.protocol.to_string().to_uppercase());
                let last = port.last.map(|it| format!("-{it}")).unwrap_or_default();
                // The decoder admits only DNS labels, so nothing needs an escape.
                let (name, namespace) = (port.service.name(), port.service.namespace());
                write!(out, r#"{metric}{{port="{number}{last}",protocol="{protocol}","#)?;
                writeln!(
                    out,
                    r#"service_name="{name}",service_namespace="{namespace}"}} {total}"#
                )?;
            }
        }
        memory::release_after(self.ledger.totals.len());
        Ok(())
    }
}

impl Ledger {
    fn book(
        &mut self,
        readings: &Readings,
        frontends: impl Iterator<Item = (PortId, Destination)>,
    ) {
        let Self { mut booked, totals } = mem::take(self);
        for (port, to) in frontends {
            for kind in [CounterKind::New, CounterKind::Rejected] {
                let before = booked.remove(&(to, kind)).unwrap_or(0);
                // A listing can miss an element. A counter that has fallen was made anew.
                let now = readings.get(&(to, kind)).copied().unwrap_or(before);
                self.booked.insert((to, kind), now);
                let total = (self.totals.entry((port.clone(), kind)))
                    .or_insert_with_key(|key| totals.get(key).copied().unwrap_or(0));
                *total = total.saturating_add(now.checked_sub(before).unwrap_or(now));
            }
        }
        // These wait for a plan: the first sync may not have come yet.
        self.booked.extend(booked.into_iter().filter(|(key, _)| readings.contains_key(key)));
    }
}

fn frontends<'a>(
    plans: &'a HashMap<Name, Arc<Plan>>,
    families: &'a [Family],
) -> impl Iterator<Item = (PortId, Destination)> + 'a {
    plans.iter().flat_map(move |(name, plan)| {
        families.iter().flat_map(|&family| plan.frontends(family)).map(|(frontend, index)| {
            let port = &plan.service.ports[index];
            let id = PortId {
                service: name.clone(),
                number: port.port,
                last: port.last_port,
                protocol: port.protocol,
            };
            (id, frontend.destination)
        })
    })
}

fn read(connection: &mut Connection, families: &[Family]) -> Result<Readings, Error> {
    let mut readings = Readings::new();
    for counters in families.iter().copied().flat_map(Counters::of) {
        let (table, set) = counters.set();
        connection.read_elements(table, &set, |element| {
            readings.extend(counters.read(&element).map(|(to, it)| ((to, counters.kind), it)));
        })?;
    }
    Ok(readings)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Books what the kernel has for some NodePorts, of which `owned` are those of one Service port.
    fn total(ledger: &mut Ledger, counts: &[(u16, u64)], owned: &[u16]) -> Option<u64> {
        let to = |port| Destination::node_port(Family::V4, Protocol::Tcp, port);
        let service = Name::new("shop", "web");
        let port = PortId { service, number: NonZeroU16::MIN, last: None, protocol: Protocol::Tcp };
        let readings =
            counts.iter().map(|&(it, count)| ((to(it), CounterKind::New), count)).collect();
        ledger.book(&readings, owned.iter().map(|&it| (port.clone(), to(it))));
        ledger.totals.get(&(port, CounterKind::New)).copied()
    }

    #[test]
    fn a_total_only_grows_and_counts_nothing_twice() {
        let ledger = &mut Ledger::default();
        assert_eq!(total(ledger, &[(1, 5), (2, 7)], &[1, 2]), Some(12));
        assert_eq!(total(ledger, &[(2, 8)], &[1, 2]), Some(13), "a listing misses one");
        assert_eq!(total(ledger, &[(1, 6), (2, 8)], &[1, 2]), Some(14));
        assert_eq!(total(ledger, &[(1, 6)], &[1]), Some(14), "a frontend goes");
        assert_eq!(total(ledger, &[(1, 2)], &[1]), Some(16), "a repair makes the counter anew");
        assert_eq!(total(ledger, &[(1, 2)], &[]), None, "no Service is known");
        assert_eq!(total(ledger, &[(1, 3)], &[1]), Some(1), "another takes the frontend");
        total(ledger, &[], &[]);
        assert!(ledger.booked.is_empty() && ledger.totals.is_empty());
    }
}
