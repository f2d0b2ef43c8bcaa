//! The symptoms of a load balancer that ignores a health port.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use sluice_model::{Basis, Destination, Family, FrontendKind, Name, SelectedPlan};

use super::arrivals::Listing;

/// An episode is over after this long without a connection that shows the symptom.
const EPISODE_GAP: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Symptom {
    LateConnections,
    NonReadyRequests,
}

/// The history of one Service's health port in one family.
pub(super) struct PortHistory {
    created: Instant,
    /// For this long after `created`, a port that has never passed may get connections.
    grace: Duration,
    phase: Phase,
    /// The frontends at which a connection may be a symptom.
    frontends: Vec<Destination>,
    sender: Option<IpAddr>,
    /// The current episode, with the time of its latest connection.
    episode: Option<(Symptom, Instant)>,
}

#[derive(Clone, Copy)]
enum Phase {
    NeverPassed,
    Passing,
    /// `emptied` is when the last terminating endpoint went.
    Failing {
        since: Instant,
        emptied: Option<Instant>,
    },
}

impl Symptom {
    pub(super) const BOTH: [Self; 2] = [Self::LateConnections, Self::NonReadyRequests];

    pub(super) fn reason(self) -> &'static str {
        match self {
            Self::LateConnections => "LateConnections",
            Self::NonReadyRequests => "NonReadyRequests",
        }
    }

    pub(super) fn message(self, service: &Name, source: IpAddr, late_after: Duration) -> String {
        let what = match self {
            Self::LateConnections => format!(
                "still reach a terminating endpoint {late_after:?} after this node's health port \
                 began to fail"
            ),
            Self::NonReadyRequests => {
                "arrive at this node, whose health port has never passed".into()
            }
        };
        format!(
            "Service {service}: outside connections, such as one from {source}, {what}; \
             check that its load balancer probes spec.healthCheckNodePort, and how often"
        )
    }
}

impl PortHistory {
    pub(super) fn new(created: Instant, grace: Duration) -> Self {
        let phase = Phase::NeverPassed;
        Self { created, grace, phase, frontends: Vec::new(), sender: None, episode: None }
    }

    pub(super) fn follow(
        &mut self,
        plan: &SelectedPlan,
        family: Family,
        passes: bool,
        now: Instant,
    ) {
        if passes {
            *self = Self { phase: Phase::Passing, ..Self::new(self.created, self.grace) };
            return;
        }
        let mut ports = Vec::from_iter(plan.ports(family));
        let drains = ports.iter().any(|port| port.local.basis == Basis::Terminating);
        let emptied = (!drains).then_some(now);
        self.phase = match self.phase {
            Phase::NeverPassed if !drains => Phase::NeverPassed,
            Phase::Failing { emptied: Some(_), .. } if !drains => return,
            Phase::Failing { since, .. } => Phase::Failing { since, emptied },
            // An endpoint that still serves was ready once, perhaps before sluice started.
            Phase::NeverPassed | Phase::Passing => Phase::Failing { since: now, emptied },
        };
        if matches!(self.phase, Phase::Failing { emptied: Some(_), .. }) {
            // The frontends stay watched until their connections have been read once more.
            return;
        }
        ports.retain(|port| !drains || port.local.basis == Basis::Terminating);
        self.frontends = (ports.iter().flat_map(|port| &port.frontends))
            .filter(|it| matches!(it.kind, FrontendKind::LoadBalancer | FrontendKind::NodePort))
            .map(|it| it.destination)
            .collect();
    }

    pub(super) fn watched(&self) -> &[Destination] {
        &self.frontends
    }

    pub(super) fn shows(&self, symptom: Symptom) -> bool {
        self.episode.is_some_and(|(it, _)| it == symptom)
    }

    /// The symptom and a sample source, if an episode begins.
    pub(super) fn observe(
        &mut self,
        listing: &Listing,
        late_after: Duration,
        now: Instant,
    ) -> Option<(Symptom, IpAddr)> {
        self.episode.take_if(|(_, last)| now - *last >= EPISODE_GAP);
        let begun = self.begin_or_prolong(listing, late_after);
        if matches!(self.phase, Phase::Failing { emptied: Some(_), .. }) {
            (self.frontends, self.episode) = (Vec::new(), None);
        }
        begun
    }

    fn begin_or_prolong(
        &mut self,
        listing: &Listing,
        late_after: Duration,
    ) -> Option<(Symptom, IpAddr)> {
        let arrivals = self.frontends.iter().filter_map(|to| Some((*listing.last.get(to)?, *to)));
        let (last, to) = arrivals.max()?;
        self.sender = listing.sender(to).or(self.sender);
        let symptom = match self.phase {
            Phase::NeverPassed if last >= self.created && last - self.created >= self.grace => {
                Symptom::NonReadyRequests
            }
            Phase::Failing { since, emptied }
                if last >= since && last.min(emptied.unwrap_or(last)) - since >= late_after =>
            {
                Symptom::LateConnections
            }
            _ => return None,
        };
        let (source, is_new) = (self.sender?, !self.shows(symptom));
        self.episode = Some((symptom, last));
        is_new.then_some((symptom, source))
    }
}
