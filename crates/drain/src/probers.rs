//! Which load balancers probe each health port, how often, and what they were answered.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Commit, Family, Host, Name, Origin, PodMatch};

use crate::action::Pass;

/// A source must see the port fail for this many of its intervals. If it is silent for as many, it
/// no longer counts.
const INTERVALS: u32 = 4;
/// Added to that silence, since a source with a short interval is easily late.
const LATENESS: Duration = Duration::from_secs(1);
/// Probes that are closer together are one round, from several checkers behind one address.
const ROUND: Duration = Duration::from_millis(20);
/// A source is a load balancer once it has probed so often. Until then it may be a stray client, and
/// is waited for only while its next probe could be on its way.
const ESTABLISHED: usize = 4;
/// No load balancer is slower than this by default. After a longer silence a source starts afresh.
const LONGEST_INTERVAL: Duration = Duration::from_secs(35);
/// How many sources are tracked for one Service.
const MAX_SOURCES: usize = 256;
/// How long a source that probed only once is kept when there is no room for another.
const SINGLE_PROBE_KEPT: Duration = Duration::from_secs(60);

/// A request to a `healthCheckNodePort`.
#[derive(Debug)]
pub struct Probe {
    /// The port's Service.
    pub service: Name,
    /// Where it came from.
    pub source: IpAddr,
    /// Whether it was answered with 200.
    pub passed: bool,
}

pub(crate) struct Probers {
    /// Also how long a source that has probed once is given to probe again.
    pub(crate) unprobed_wait: Duration,
    pub(crate) own_addresses: BTreeSet<IpAddr>,
    /// Since when this instance has been the one that answers probes.
    took_over: Instant,
    /// That of the last commit.
    host: Option<Arc<Host>>,
    services: HashMap<Name, Sources>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Nothing probes.
    Unprobed,
    /// More sources probe than are tracked.
    TooMany,
    /// This source may still take the node for healthy.
    Awaiting(IpAddr),
    /// Every source has seen the port fail for long enough.
    AllFailed,
}

#[derive(Default)]
struct Sources {
    known: BTreeMap<IpAddr, Source>,
    /// When there was last no room for one, or for a probe on its way to the gate.
    overflowed: Option<Instant>,
    /// Whether the port existed before this instance took over.
    is_inherited: bool,
}

#[derive(Clone, Copy)]
struct Source {
    last: Instant,
    /// The latest gaps between its rounds; zero where there has been none yet.
    gaps: [Duration; 8],
    failing_since: Option<Instant>,
}

impl Probers {
    pub(crate) fn new(unprobed_wait: Duration, took_over: Instant) -> Self {
        let (own_addresses, host, services) = Default::default();
        Self { unprobed_wait, own_addresses, took_over, host, services }
    }

    pub(crate) fn apply(&mut self, commit: &Commit, now: Instant) {
        self.host = Some(commit.host.clone());
        for change in &commit.changes {
            match change.new.as_ref().and_then(|it| it.service.health_check_port) {
                Some(_) => _ = self.services.entry(change.name.clone()).or_default(),
                None => _ = self.services.remove(&change.name),
            }
        }
        if commit.origin != Origin::Updated {
            self.took_over = now;
            self.services.values_mut().for_each(|it| it.is_inherited = true);
        }
    }

    pub(crate) fn record(&mut self, Probe { service, source, passed }: Probe, now: Instant) {
        // Before the first commit, pods cannot be told from load balancers.
        if self.host.is_some() && !self.is_pod(source) {
            self.services.entry(service).or_default().record(source, passed, now);
        }
    }

    /// A pod that polls the port, such as a monitor, says nothing about the load balancer.
    fn is_pod(&self, source: IpAddr) -> bool {
        let Some(host) = &self.host else { return false };
        let stack = &host.stacks[Family::of(source)];
        let cluster = match &stack.pods {
            Some(PodMatch::Source(ranges)) => &ranges[..],
            _ => &[],
        };
        cluster.iter().chain(&stack.pod_cidrs).any(|range| range.contains(&source))
    }

    /// The longest that the load balancers which probe now can hold a pod, once the port fails.
    pub(crate) fn longest_wait(&self, service: &Name, now: Instant) -> Duration {
        let sources = self.services.get(service).into_iter().flat_map(|it| &it.known);
        let balancers = sources.filter(|&(&address, it)| {
            !self.is_own(address) && it.is_established() && now < it.expires(self.unprobed_wait)
        });
        // The first probe that fails may be an interval away.
        balancers.filter_map(|(_, it)| it.interval()).max().unwrap_or_default() * (INTERVALS + 1)
    }

    fn is_own(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.own_addresses.contains(&address)
    }

    /// Any source may have sent the probes that were not recorded, and they may have passed.
    pub(crate) fn record_missed(&mut self, service: Name, now: Instant) {
        self.services.entry(service).or_default().overflowed = Some(now);
    }

    pub(crate) fn verdict(&self, service: &Name, pass: &mut Pass) -> Verdict {
        let is_own = |address| self.is_own(address);
        let sources = self.services.get(service);
        sources.map_or(Verdict::Unprobed, |it| it.verdict(is_own, self.unprobed_wait, pass))
    }

    /// Whether a slow source may have probed an earlier instance, and not yet this one.
    pub(crate) fn may_miss_one(&self, service: &Name, pass: &mut Pass) -> bool {
        self.services.get(service).is_some_and(|it| it.is_inherited)
            && pass.is_before(self.took_over + self.unprobed_wait)
    }
}

impl Sources {
    fn record(&mut self, from: IpAddr, passed: bool, now: Instant) {
        if self.known.len() >= MAX_SOURCES && !self.known.contains_key(&from) {
            self.known.retain(|_, source| now < source.expires(SINGLE_PROBE_KEPT));
            if self.known.len() >= MAX_SOURCES {
                self.overflowed = Some(now);
                return;
            }
        }
        let new = Source { last: now, gaps: Default::default(), failing_since: None };
        let source = self.known.entry(from).or_insert(new);
        if now - source.last > LONGEST_INTERVAL {
            *source = new;
        } else if now - source.last >= ROUND {
            source.gaps.rotate_right(1);
            (source.gaps[0], source.last) = (now - source.last, now);
        }
        source.failing_since = (!passed).then(|| source.failing_since.unwrap_or(now));
    }

    fn verdict(&self, is_own: impl Fn(IpAddr) -> bool, wait: Duration, pass: &mut Pass) -> Verdict {
        let mut verdict = Verdict::Unprobed;
        for (&address, source) in &self.known {
            if is_own(address) || !pass.is_before(source.expires(wait)) {
                continue;
            }
            if source.stops_sending().is_none_or(|at| pass.is_before(at)) {
                return Verdict::Awaiting(address);
            }
            // A stray client's requests say nothing about a load balancer that does not probe.
            if source.is_established() {
                verdict = Verdict::AllFailed;
            }
        }
        let has_overflowed =
            self.overflowed.is_some_and(|at| pass.is_before(at + SINGLE_PROBE_KEPT));
        if has_overflowed { Verdict::TooMany } else { verdict }
    }
}

impl Source {
    /// The longest gap, since balancers probe faster once a check has failed.
    fn interval(&self) -> Option<Duration> {
        self.gaps.into_iter().max().filter(|gap| !gap.is_zero())
    }

    fn is_established(&self) -> bool {
        !self.gaps[ESTABLISHED - 2].is_zero()
    }

    /// When it ceases to count if it stays silent. `wait` is the limit until it is established.
    fn expires(&self, wait: Duration) -> Instant {
        self.last
            + match self.interval() {
                Some(interval) if self.is_established() => interval * INTERVALS + LATENESS,
                Some(interval) => wait.min(interval + interval / 2 + LATENESS),
                None => wait,
            }
    }

    /// When its load balancer has stopped using this node, if that can be told yet.
    fn stops_sending(&self) -> Option<Instant> {
        Some(self.failing_since? + self.interval()? * INTERVALS)
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::Verdict::{AllFailed, Awaiting, TooMany, Unprobed};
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
        assert!(sources.known.len() <= MAX_SOURCES);
        sources.verdict(|it| it == ip(OWN), Duration::from_secs(15), &mut Pass::new(time(at)))
    }

    /// One probe that passes at 0, and refusals from then until `end`.
    fn prober(from: u32, interval: usize, end: u64) -> Vec<(u32, u64, bool)> {
        (0..=end).step_by(interval).map(|at| (from, at, at == 0)).collect()
    }

    #[test]
    fn each_source_needs_four_of_its_own_intervals() {
        let both = |end| [prober(1, 100, end), prober(2, 2000, end)].concat();
        assert_eq!(verdict(&both(499), 499), Awaiting(ip(1)));
        assert_eq!(verdict(&both(9999), 9999), Awaiting(ip(2)));
        assert_eq!(verdict(&both(10_000), 10_000), AllFailed);
    }

    #[test]
    fn a_pass_starts_the_count_again_and_a_burst_does_not_shorten_it() {
        let again = [prober(1, 1000, 6000), vec![(1, 7000, true), (1, 8000, false)]].concat();
        assert_eq!(verdict(&again, 11_999), Awaiting(ip(1)));
        let burst = [prober(1, 1000, 3000), (3001..3019).map(|at| (1, at, false)).collect()];
        assert_eq!(verdict(&burst.concat(), 4999), Awaiting(ip(1)));
    }

    #[test]
    fn the_silent_the_one_off_and_the_node_itself_do_not_hold_for_ever() {
        let stopped = [0, 1000, 2000, 3000].map(|at| (1, at, true));
        assert_eq!([7999, 8000].map(|at| verdict(&stopped, at)), [Awaiting(ip(1)), Unprobed]);
        let once = [(1, 0, false)];
        assert_eq!([14_999, 15_000].map(|at| verdict(&once, at)), [Awaiting(ip(1)), Unprobed]);
        assert_eq!(verdict(&prober(OWN, 100, 1000), 1000), Unprobed);
    }

    #[test]
    fn stray_requests_hold_only_until_a_next_one_is_overdue() {
        let balancer = |end| prober(1, 100, end);
        let with = |stray: &[u64], at| {
            let mut probes =
                [balancer(at), stray.iter().map(|&at| (2, at, true)).collect()].concat();
            probes.sort_by_key(|it| it.1);
            verdict(&probes, at)
        };
        assert_eq!([18_499, 18_500].map(|at| with(&[0, 7000], at)), [Awaiting(ip(2)), AllFailed]);
        assert_eq!(with(&[0, 20_000, 40_000], 55_000), AllFailed);
        assert_eq!(with(&[0, 60_000, 120_000, 180_000, 240_000], 255_000), AllFailed);
    }

    #[test]
    fn stray_requests_that_get_503_do_not_stand_for_a_load_balancer() {
        let refused = [0, 200, 400, 600].map(|at| (1, at, false));
        let verdicts = [2, 3, 4].map(|count| verdict(&refused[..count], 1000));
        assert_eq!(verdicts, [Unprobed, Unprobed, AllFailed]);
    }

    #[test]
    fn too_many_sources_are_not_all_tracked_and_give_no_verdict() {
        let crowd = |size: u32| Vec::from_iter((10..10 + size).flat_map(|it| prober(it, 100, 500)));
        assert_eq!([256, 300].map(|size| verdict(&crowd(size), 500)), [AllFailed, TooMany]);
    }
}
