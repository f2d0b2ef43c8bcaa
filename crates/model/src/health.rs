//! What this node has observed of endpoints, as opposed to what the API objects say of them.
//!
//! Failover writes it, and only the [`Distribution`](crate::Distribution) reads it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Instant;

use crate::{Backend, Candidate, Family, PodId, Protocol, ServicePort};

/// One port of a Service in one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortKey {
    /// Its family.
    pub family: Family,
    /// Its protocol.
    pub protocol: Protocol,
    /// Its number on the ClusterIP.
    pub number: NonZeroU16,
    /// Set for a port range, of which nothing is ever observed.
    pub last: Option<NonZeroU16>,
}

impl PortKey {
    /// The key of `port` in `family`.
    pub fn new(family: Family, port: &ServicePort) -> Self {
        Self { family, protocol: port.protocol, number: port.port, last: port.last_port }
    }
}

/// The endpoints of one port about which something has been observed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortHealth(pub BTreeMap<Backend, (PodId, Health)>);

impl PortHealth {
    /// What holds for `candidate`. An observation ends when its address passes to another pod.
    pub fn of(&self, candidate: &Candidate) -> Option<Health> {
        let &(pod, health) = self.0.get(&candidate.backend)?;
        (pod == candidate.pod).then_some(health)
    }
}

/// The addresses of those `candidates` of a port range that a TCP port has ejected as out of reach.
///
/// A range's own failures eject nothing, because one closed port says nothing of the others.
pub(crate) fn unreachable(
    health: &BTreeMap<PortKey, Arc<PortHealth>>,
    candidates: &[Candidate],
) -> Vec<IpAddr> {
    let ports = health.iter().filter(|(key, _)| key.protocol == Protocol::Tcp);
    let ejected = ports.flat_map(|(_, port)| &port.0).filter(|(_, (_, health))| {
        health.ejection().is_some_and(|it| it.cause != FailureCause::Refused)
    });
    let pods = BTreeSet::from_iter(ejected.map(|(backend, (pod, _))| (backend.address, *pod)));
    let lost = candidates.iter().filter(|it| pods.contains(&(it.backend.address, it.pod)));
    lost.map(|it| it.backend.address).collect()
}

/// What has been observed of one endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It has answered while another endpoint failed, so retries prefer it.
    Answering,
    /// It has failed a connection and a probe. It keeps its share, but retries avoid it.
    Suspect,
    /// It gets no new connections, and its UDP flows move.
    Ejected(Ejection),
    /// It has its share again, and the next connection to it is reported.
    OnTrial,
    /// It has been given a trial connection, and gets no other until the outcome is known.
    AwaitingTrial(Ejection),
}

impl Health {
    /// The ejection that keeps new connections away from it, if there is one.
    pub fn ejection(self) -> Option<Ejection> {
        match self {
            Self::Ejected(ejection) | Self::AwaitingTrial(ejection) => Some(ejection),
            Self::Answering | Self::Suspect | Self::OnTrial => None,
        }
    }
}

/// Why and for how long an endpoint is ejected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ejection {
    /// How it failed.
    pub cause: FailureCause,
    /// When it was ejected.
    pub since: Instant,
    /// It stays ejected until then even if it answers, because it has been ejected recently.
    pub not_before: Instant,
    /// When it gets a trial connection, unless it has answered a probe by then.
    pub until: Instant,
}

/// How a connection attempt or a datagram fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum FailureCause {
    /// The endpoint answers a SYN with a reset.
    Refused,
    /// An ICMP error comes back.
    Unreachable,
    /// Nothing comes back.
    Unanswered,
}

impl FailureCause {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Refused, Self::Unreachable, Self::Unanswered];

    /// The word in metrics, in JSON and in the names of sets.
    pub fn name(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Unreachable => "unreachable",
            Self::Unanswered => "unanswered",
        }
    }
}

/// Completes a sentence whose subject is the endpoint.
impl fmt::Display for FailureCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Refused => "refuses connections",
            Self::Unreachable => "is reported unreachable by ICMP",
            Self::Unanswered => "does not answer",
        })
    }
}
