//! When a terminating endpoint that this node still chooses under a Local policy may stop.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use sluice_model::{
    Backend, Basis, Destination, Family, Frontend, FrontendKind, Name, Policy, SelectedPlan,
};

use super::Balancers;
use super::probes::Verdict;
use crate::node::interfaces;

/// New connections have ceased when there has been none for so long.
const QUIET: Duration = Duration::from_secs(1);

/// Such an endpoint.
pub(crate) struct LastResort {
    since: Instant,
    /// Those that lead to it.
    frontends: Vec<Frontend>,
    /// For the sake of a ready endpoint that has only other ports.
    health_passes: bool,
}

/// Why it may not stop yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Delay {
    HealthPasses,
    Prober(IpAddr),
    Unprobed,
    ShortHistory,
    Arriving,
    Unreadable,
}

impl LastResort {
    /// `None` if `backend` is not one. `earlier` is what it was under the plan before.
    pub(crate) fn of(
        plan: &SelectedPlan,
        backend: Backend,
        earlier: Option<&Self>,
    ) -> Option<Self> {
        let family = Family::of(backend.address);
        let frontends: Vec<_> = (plan.ports(family).iter())
            .filter(|it| {
                it.local.basis == Basis::Terminating && it.local.backends.contains(&backend)
            })
            .flat_map(|port| port.frontends.iter().copied())
            .filter(|frontend| plan.policy(frontend.kind) == Policy::Local)
            .collect();
        (!frontends.is_empty()).then(|| Self {
            since: earlier.map_or_else(Instant::now, |it| it.since),
            frontends,
            health_passes: plan.health_check().is_some_and(|it| it.ready_local[family] > Some(0)),
        })
    }
}

impl Balancers {
    /// The first thing that `endpoint` still waits for.
    pub(crate) fn delay(
        &self,
        service: &Name,
        endpoint: &LastResort,
        now: Instant,
    ) -> Option<Delay> {
        let is_internal = |it: &Frontend| it.kind == FrontendKind::ClusterIp;
        let waited = now.saturating_duration_since(endpoint.since) >= self.unprobed_wait;
        let unprobed = (!waited).then_some(Delay::Unprobed);
        let external = || match self.verdict(service, now) {
            Verdict::Unknown => unprobed,
            // The balancer has no cause to let go, however quiet it is.
            _ if endpoint.health_passes => Some(Delay::HealthPasses),
            Verdict::Awaits(source) => Some(Delay::Prober(source)),
            Verdict::Told => self.may_miss_a_prober(service, now).then_some(Delay::ShortHistory),
        };
        let frontends = || endpoint.frontends.iter();
        (frontends().any(|it| !is_internal(it)).then(external).flatten())
            .or(unprobed.filter(|_| frontends().any(is_internal)))
            .or_else(|| frontends().find_map(|it| self.traffic(it.destination)))
    }

    fn verdict(&self, service: &Name, now: Instant) -> Verdict {
        let is_own = |ip| interfaces::is_own(&self.addresses, ip);
        self.probes.verdict(service, is_own, self.unprobed_wait, now)
    }

    /// A slow one has not shown itself yet to an instance that is younger than the Service.
    fn may_miss_a_prober(&self, service: &Name, now: Instant) -> bool {
        let state = self.state.lock();
        let record = |family| state.records.get(&(service.clone(), family));
        now.saturating_duration_since(state.took_over) < self.unprobed_wait
            && Family::BOTH.into_iter().filter_map(record).any(|it| it.made <= state.took_over)
    }

    fn traffic(&self, to: Destination) -> Option<Delay> {
        match self.arrivals.any_within(to, QUIET) {
            Ok(any) => any.then_some(Delay::Arriving),
            Err(_) => Some(Delay::Unreadable),
        }
    }
}

impl fmt::Display for Delay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Prober(source) => {
                return write!(f, "{source} has not seen its health port fail for four intervals");
            }
            Self::HealthPasses => "its health port passes, as another port has a ready endpoint",
            Self::Unprobed => "--drain-unprobed-wait has not passed",
            Self::ShortHistory => "sluice has not run long enough to know who probes it",
            Self::Arriving => "new connections still arrive",
            Self::Unreadable => "nftables does not tell whether connections still arrive",
        })
    }
}
