//! When a terminating endpoint that this node still chooses under a Local policy may stop.
//!
//! The terminating fallback itself is chosen in `crates/model/src/select.rs`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sluice_model::{
    Backend, Basis, Destination, Family, Frontend, FrontendKind, Name, Policy, SelectedPlan,
};

use crate::action::Pass;
use crate::blocker::FallbackDelay;
use crate::probers::{Probers, Verdict};

/// New connections have stopped when there has been none for this long.
const QUIET: Duration = Duration::from_secs(1);
/// A reading that shows no new connection is trusted for this long.
const READING_VALID: Duration = Duration::from_millis(5);

/// A terminating endpoint that this node still chooses, because it has no ready one.
pub(crate) struct TerminatingFallback {
    since: Instant,
    /// The frontends that lead to it.
    frontends: Vec<Frontend>,
    /// The health port still passes, because of a ready endpoint that has only other ports.
    health_passes: bool,
    /// How long the load balancer of this node's cloud needs to notice a failing health port.
    cloud_wait: Option<Duration>,
}

/// When frontends last had a new connection, as last read from the kernel.
#[derive(Default)]
pub(crate) struct Arrivals {
    pub(crate) read_at: Option<Instant>,
    /// The age of each one's last connection at that time; `None` if the reading failed.
    pub(crate) ages: Option<BTreeMap<Destination, Duration>>,
}

impl TerminatingFallback {
    /// `None` if `backend` is not one in `plan`. `earlier` is what it was under the plan before.
    pub(crate) fn of(
        plan: &SelectedPlan,
        backend: Backend,
        earlier: Option<&Self>,
        now: Instant,
    ) -> Option<Self> {
        let ports = plan.ports(Family::of(backend.address));
        let frontends: Vec<_> = (ports.iter())
            .filter(|it| it.local.basis == Basis::Terminating && it.local.contains(backend))
            .flat_map(|port| {
                port.frontends.iter().filter(|it| port.policy(it.kind) == Policy::Local).copied()
            })
            .collect();
        let health_passes = plan.service.health_check_port.is_some()
            && ports.iter().any(|it| it.local.basis == Basis::Ready);
        let cloud_wait = plan.cloud_detection_time().filter(|_| !frontends.iter().all(is_internal));
        // A load balancer's time begins only when the health port fails.
        let since =
            earlier.filter(|it| health_passes || !it.health_passes).map_or(now, |it| it.since);
        (!frontends.is_empty()).then_some(Self { since, frontends, health_passes, cloud_wait })
    }

    /// On a cloud, the time until which its load balancer may hold it.
    pub(crate) fn cloud_deadline(
        &self,
        service: &Name,
        probers: &Probers,
        now: Instant,
    ) -> Option<Instant> {
        Some(self.since + self.cloud_wait?.max(probers.longest_wait(service, now)))
    }

    /// Whether all who send to it can have been told to stop. A load balancer that does not probe
    /// cannot, and nor can this node's own clients.
    pub(crate) fn can_be_drained(
        &self,
        service: &Name,
        probers: &Probers,
        pass: &mut Pass,
    ) -> bool {
        !self.frontends.iter().any(is_internal)
            && probers.verdict(service, pass) == Verdict::AllFailed
    }

    /// The first thing that the endpoint still waits for.
    pub(crate) fn delay(
        &self,
        service: &Name,
        probers: &Probers,
        arrivals: &Arrivals,
        pass: &mut Pass,
    ) -> Option<FallbackDelay> {
        let unprobed = pass.is_before(self.since + probers.unprobed_wait);
        let unprobed = unprobed.then_some(FallbackDelay::Unprobed);
        let cloud =
            self.cloud_wait.filter(|&it| pass.is_before(self.since + it)).map(FallbackDelay::Cloud);
        let external = || match probers.verdict(service, pass) {
            Verdict::Unprobed | Verdict::TooMany => cloud.or(unprobed),
            // The load balancer has no reason to stop, however quiet it is now.
            _ if self.health_passes => Some(FallbackDelay::HealthPasses),
            Verdict::Awaiting(source) => Some(FallbackDelay::Prober(source)),
            Verdict::AllFailed => {
                cloud.or(probers.may_miss_one(service, pass).then_some(FallbackDelay::ShortHistory))
            }
        };
        ((!self.frontends.iter().all(is_internal)).then(external).flatten())
            .or(unprobed.filter(|_| self.frontends.iter().any(is_internal)))
            .or_else(|| arrivals.delay(&self.frontends, pass))
    }
}

fn is_internal(frontend: &Frontend) -> bool {
    frontend.kind == FrontendKind::ClusterIp
}

impl Arrivals {
    fn delay(&self, frontends: &[Frontend], pass: &mut Pass) -> Option<FallbackDelay> {
        let destinations = || frontends.iter().map(|it| it.destination);
        pass.frontends.extend(destinations());
        match (self.read_at, &self.ages) {
            (Some(at), Some(ages)) => {
                let youngest = destinations().filter_map(|it| ages.get(&it)).min();
                if youngest.is_some_and(|&age| pass.is_before(at + QUIET.saturating_sub(age))) {
                    return Some(FallbackDelay::Arriving);
                }
                if pass.now - at <= READING_VALID && destinations().all(|it| ages.contains_key(&it))
                {
                    return None;
                }
            }
            (Some(at), None) if pass.is_before(at + QUIET / 10) => {
                return Some(FallbackDelay::ArrivalsUnknown);
            }
            _ => {}
        }
        pass.must_read_arrivals = true;
        Some(FallbackDelay::ArrivalsUnknown)
    }
}
