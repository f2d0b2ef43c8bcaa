//! Groups sweeps into as few walks of the kernel's table as is worthwhile.

use std::fmt;

use sluice_model::{Family, Protocol, StaleFlows, Sweep};
use sluice_netfilter::conntrack::Filter;

/// Reading this many entries costs about as much as one more walk over the hash buckets.
pub(super) const ENTRIES_PER_WALK: u32 = 8192;

/// The kernel passes over an entry at least this much faster than it reports one.
const MOST_PORTS: usize = 4;
/// In a smaller table, that many walks over the hash buckets would cost more than they save.
const BY_PORT_FROM: u32 = ENTRIES_PER_WALK * MOST_PORTS as u32;

/// Sweeps that share one dump. There is at least one.
pub(super) struct Group(Vec<Sweep>);

/// Whether the sweep is only for handshakes, which retry.
pub(super) fn can_wait(sweep: Sweep) -> bool {
    sweep.protocol == Protocol::Tcp
}

/// The walks for the sweeps that are `ready`, in a table of so many entries, the urgent ones
/// first. Those that are `waiting` come along if that is free.
pub(super) fn plan(mut ready: Vec<Sweep>, waiting: Vec<Sweep>, entries: u32) -> Vec<Group> {
    if entries <= ENTRIES_PER_WALK && !ready.is_empty() {
        return vec![Group([ready, waiting].concat())];
    }
    // The kernel filters by protocol only within one family.
    ready.sort_by_key(|&sweep| can_wait(sweep));
    ready.into_iter().map(|sweep| Group(vec![sweep])).collect()
}

pub(super) fn family(family: Family) -> sluice_netfilter::Family {
    sluice_rules::table(family).family
}

impl Group {
    pub(super) fn sweeps(&self) -> impl Iterator<Item = Sweep> {
        self.0.iter().copied()
    }

    pub(super) fn can_wait(&self) -> bool {
        self.sweeps().all(can_wait)
    }

    /// The filter of each walk, in a table of so many entries. A large table is walked once for each
    /// port that can have `stale` flows, if those are few.
    pub(super) fn filters(&self, stale: &StaleFlows, entries: u32) -> Vec<Filter> {
        let ports = match self.0[..] {
            // Few TCP flows are unanswered, so that filter is narrow already.
            [sweep] if entries >= BY_PORT_FROM && !can_wait(sweep) => {
                stale.ports(sweep, MOST_PORTS)
            }
            _ => None,
        };
        let by_port = |port| Filter { port: Some(port), ..self.filter() };
        ports.map_or_else(|| vec![self.filter()], |it| it.into_iter().map(by_port).collect())
    }

    /// The narrowest filter that admits the flows of all its sweeps.
    fn filter(&self) -> Filter {
        let family = self.shared(|sweep| sweep.family).map(family);
        let protocol = self.shared(|sweep| sweep.protocol).map(Protocol::number);
        Filter { family, protocol, port: None, only_unanswered: self.can_wait() }
    }

    fn shared<T: PartialEq>(&self, field: impl Fn(Sweep) -> T) -> Option<T> {
        let mut values = self.sweeps().map(field);
        values.next().filter(|first| values.all(|value| value == *first))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.sweeps().map(|sweep| format!("{}/{}", sweep.family, sweep.protocol));
        f.write_str(&Vec::from_iter(names).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn both(protocol: Protocol) -> Vec<Sweep> {
        Family::BOTH.map(|family| Sweep { protocol, family }).into()
    }

    fn filters(walks: &[Group]) -> Vec<Filter> {
        walks.iter().map(Group::filter).collect()
    }

    #[test]
    fn a_small_table_is_read_once_for_everything() {
        let walks = plan(both(Protocol::Udp), both(Protocol::Tcp), 100);
        assert_eq!(filters(&walks), [Filter::default()]);
        assert_eq!(walks[0].to_string(), "IPv4/udp,IPv6/udp,IPv4/tcp,IPv6/tcp");
    }

    #[test]
    fn a_large_table_is_only_read_through_a_filter() {
        use sluice_netfilter::Family::{Ip, Ip6};
        let ready = [both(Protocol::Tcp), both(Protocol::Udp)].concat();
        let expected = [(Ip, 17, false), (Ip6, 17, false), (Ip, 6, true), (Ip6, 6, true)].map(
            |(family, protocol, only_unanswered)| Filter {
                family: Some(family),
                protocol: Some(protocol),
                port: None,
                only_unanswered,
            },
        );
        assert_eq!(filters(&plan(ready, both(Protocol::Sctp), 250_000)), expected);
    }
}
