//! Who probes each health port, how often, and what they were told.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sluice_model::Name;

/// For so many of its intervals a source must be refused. After as many of silence it has gone.
const INTERVALS: u32 = 4;
/// Added to that silence, since a quick prober is easily late.
const LATENESS: Duration = Duration::from_secs(1);
/// Probes that are closer together are one round, of several checkers behind one address.
const ROUND: Duration = Duration::from_millis(20);
/// For one Service.
const MOST_SOURCES: usize = 256;
/// How long a source that came once is kept where room is short.
const STRANGERS_KEPT: Duration = Duration::from_secs(60);

#[derive(Clone, Default)]
pub(crate) struct Probes(Arc<Mutex<HashMap<Name, Sources>>>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// Nothing probes, or more than can be followed.
    Unknown,
    /// This source may still take the node for healthy.
    Awaits(IpAddr),
    /// Every source has been refused for long enough.
    Told,
}

#[derive(Default)]
struct Sources {
    known: BTreeMap<IpAddr, Source>,
    /// When there was last no room for one.
    crowded: Option<Instant>,
}

struct Source {
    last: Instant,
    /// The latest gaps between its rounds; zero where there has been none yet.
    gaps: [Duration; 8],
    refused_since: Option<Instant>,
}

impl Probes {
    pub(crate) fn record(&self, service: &Name, from: IpAddr, passed: bool) {
        let mut services = self.0.lock();
        services.entry(service.clone()).or_default().record(from, passed, Instant::now());
    }

    pub(super) fn forget(&self, service: &Name) {
        self.0.lock().remove(service);
    }

    /// A source that has come only once gets `patience` to come again.
    pub(super) fn verdict(
        &self,
        service: &Name,
        is_own: impl Fn(IpAddr) -> bool,
        patience: Duration,
        now: Instant,
    ) -> Verdict {
        self.0.lock().get(service).map_or(Verdict::Unknown, |it| it.verdict(is_own, patience, now))
    }
}

impl Sources {
    fn record(&mut self, from: IpAddr, passed: bool, now: Instant) {
        if self.known.len() >= MOST_SOURCES && !self.known.contains_key(&from) {
            self.known.retain(|_, source| !source.has_gone(STRANGERS_KEPT, now));
            if self.known.len() >= MOST_SOURCES {
                self.crowded = Some(now);
                return;
            }
        }
        let new = Source { last: now, gaps: Default::default(), refused_since: None };
        let source = self.known.entry(from).or_insert(new);
        if now - source.last >= ROUND {
            source.gaps.rotate_right(1);
            (source.gaps[0], source.last) = (now - source.last, now);
        }
        source.refused_since = (!passed).then(|| source.refused_since.unwrap_or(now));
    }

    fn verdict(
        &self,
        is_own: impl Fn(IpAddr) -> bool,
        patience: Duration,
        now: Instant,
    ) -> Verdict {
        let mut verdict = Verdict::Unknown;
        for (&address, source) in &self.known {
            if is_own(address) || source.has_gone(patience, now) {
                continue;
            }
            if !source.is_told(now) {
                return Verdict::Awaits(address);
            }
            verdict = Verdict::Told;
        }
        let is_crowded = self.crowded.is_some_and(|at| now - at < STRANGERS_KEPT);
        if is_crowded { Verdict::Unknown } else { verdict }
    }
}

impl Source {
    /// The longest gap, since balancers probe faster once a check has failed.
    fn interval(&self) -> Option<Duration> {
        self.gaps.into_iter().max().filter(|gap| !gap.is_zero())
    }

    fn has_gone(&self, patience: Duration, now: Instant) -> bool {
        now - self.last >= self.interval().map_or(patience, |it| it * INTERVALS + LATENESS)
    }

    fn is_told(&self, now: Instant) -> bool {
        let refusal = self.refused_since.zip(self.interval());
        refusal.is_some_and(|(since, interval)| now - since >= interval * INTERVALS)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::Verdict::{Awaits, Told, Unknown};
    use super::*;

    const OWN: u32 = 9;

    fn ip(number: u32) -> IpAddr {
        Ipv4Addr::from(number).into()
    }

    /// Each probe is a source, its time in milliseconds, and whether it passed.
    fn verdict(probes: &[(u32, u64, bool)], at: u64) -> Verdict {
        let (start, mut sources) = (Instant::now(), Sources::default());
        let time = |milliseconds| start + Duration::from_millis(milliseconds);
        probes.iter().for_each(|&(from, at, passed)| sources.record(ip(from), passed, time(at)));
        assert!(sources.known.len() <= MOST_SOURCES);
        sources.verdict(|it| it == ip(OWN), Duration::from_secs(15), time(at))
    }

    /// One probe that passes at 0, and refusals from then until `end`.
    fn prober(from: u32, interval: usize, end: u64) -> Vec<(u32, u64, bool)> {
        (0..=end).step_by(interval).map(|at| (from, at, at == 0)).collect()
    }

    #[test]
    fn each_source_needs_four_of_its_own_intervals() {
        let both = |end| [prober(1, 100, end), prober(2, 2000, end)].concat();
        assert_eq!(verdict(&both(499), 499), Awaits(ip(1)));
        assert_eq!(verdict(&both(9999), 9999), Awaits(ip(2)));
        assert_eq!(verdict(&both(10_000), 10_000), Told);
    }

    #[test]
    fn a_pass_starts_the_count_again_and_a_burst_does_not_shorten_it() {
        let again = [prober(1, 1000, 6000), vec![(1, 7000, true), (1, 8000, false)]].concat();
        assert_eq!(verdict(&again, 11_999), Awaits(ip(1)));
        let burst = [prober(1, 1000, 1000), (1001..1019).map(|at| (1, at, false)).collect()];
        assert_eq!(verdict(&burst.concat(), 4999), Awaits(ip(1)));
    }

    #[test]
    fn the_silent_the_one_off_and_the_node_itself_do_not_hold_for_ever() {
        let stopped = [(1, 0, true), (1, 1000, true)];
        assert_eq!([5999, 6000].map(|at| verdict(&stopped, at)), [Awaits(ip(1)), Unknown]);
        let once = [(1, 0, false)];
        assert_eq!([14_999, 15_000].map(|at| verdict(&once, at)), [Awaits(ip(1)), Unknown]);
        assert_eq!(verdict(&prober(OWN, 100, 1000), 1000), Unknown);
    }

    #[test]
    fn a_crowd_is_bounded_and_proves_nothing() {
        let crowd = |size: u32| Vec::from_iter((10..10 + size).flat_map(|it| prober(it, 100, 500)));
        assert_eq!([256, 300].map(|size| verdict(&crowd(size), 500)), [Told, Unknown]);
    }
}
