//! The reasons for which a hook is held, with their text for the pod's owner.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use sluice_model::Name;

use crate::protocol::NodeName;

/// A condition for the release of a hook that does not hold yet. A name is that of a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the text below explains each variant")]
pub enum Blocker {
    RulesNotWritten,
    NotAnEndpoint,
    NotTerminating(Name),
    MayBeMoving(Name),
    WatchStale,
    ChangesNotWritten,
    RulesRefused(Name),
    NoReadyEndpoint(Name),
    PublishedAsReady(Name),
    LocalFallback(Name, FallbackDelay),
    PeersUnknown(Name),
    PeersStale,
    /// The first few nodes that have not confirmed.
    Peers(Vec<(NodeName, PeerProblem)>),
    UdpFlows(Name),
    /// Their number, once they have been counted.
    OpenConnections(Option<usize>),
    Minimum,
    Forwarded,
}

/// Why a node has not confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerProblem {
    /// It has not written the change yet.
    Lagging,
    /// The last request to it failed.
    Unreachable,
    /// Its sluice pod has left the slices.
    Vanished,
}

/// Why a pod that this node still chooses under a Local policy may not stop yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the text below explains each variant")]
pub enum FallbackDelay {
    HealthPasses,
    Prober(IpAddr),
    Cloud(Duration),
    Unprobed,
    ShortHistory,
    Arriving,
    ArrivalsUnknown,
}

impl fmt::Display for Blocker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::RulesNotWritten => write!(f, "this node has not written its rules yet"),
            Self::NotAnEndpoint => write!(f, "no Service has it as an endpoint on this node"),
            Self::NotTerminating(service) => {
                write!(f, "it is not marked terminating in Service {service}")
            }
            Self::MayBeMoving(service) => {
                write!(
                    f,
                    "it has just left an EndpointSlice of Service {service}, and may be moving to another"
                )
            }
            Self::WatchStale => write!(f, "this node's watch of the API server is stale"),
            Self::ChangesNotWritten => {
                write!(f, "this node has not written the latest EndpointSlices to its rules yet")
            }
            Self::RulesRefused(service) => {
                write!(f, "this node's kernel refuses the new rules of Service {service}")
            }
            Self::NoReadyEndpoint(service) => {
                write!(f, "Service {service} still uses it, because no other endpoint is ready")
            }
            Self::PublishedAsReady(service) => write!(
                f,
                "Service {service} lists it as ready while it terminates; \
                 see the Service's publishNotReadyAddresses"
            ),
            Self::LocalFallback(service, delay) => {
                write!(f, "Service {service} has a Local policy, and {delay}")
            }
            Self::PeersUnknown(service) => write!(
                f,
                "the other nodes are unknown; check --drain-peers={service}, and that this Service \
                 has endpoints"
            ),
            Self::PeersStale => {
                write!(f, "this node's watch of the --drain-peers Service is stale")
            }
            Self::Peers(nodes) => nodes.iter().enumerate().try_for_each(|(index, (node, why))| {
                let why = match why {
                    PeerProblem::Lagging => "has not caught up with the change",
                    PeerProblem::Unreachable => "does not answer",
                    PeerProblem::Vanished => "has lost its sluice pod",
                };
                let separator = if index == 0 { "" } else { ", " };
                write!(f, "{separator}node {} {why}", node.escape_debug())
            }),
            Self::UdpFlows(service) => {
                write!(f, "this node has not moved the UDP flows of Service {service} yet")
            }
            Self::OpenConnections(Some(count)) => write!(f, "connections to it are open: {count}"),
            Self::OpenConnections(None) => {
                write!(f, "its open connections have not been counted yet")
            }
            Self::Minimum => write!(f, "the time in the hook's min parameter has not passed"),
            Self::Forwarded => {
                write!(f, "the hook was forwarded to the sluice instance that took over this node")
            }
        }
    }
}

impl fmt::Display for FallbackDelay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Prober(source) => {
                return write!(
                    f,
                    "the load balancer at {source} has not seen the health port fail for four \
                     probe intervals yet"
                );
            }
            Self::Cloud(wait) => {
                return write!(
                    f,
                    "the cloud's load balancer needs {wait:?} to notice that the health port fails"
                );
            }
            Self::HealthPasses => {
                "its health port passes, because another of its ports has a ready endpoint here"
            }
            Self::Unprobed => "--drain-unprobed-wait has not passed",
            Self::ShortHistory => {
                "sluice has not run long enough to know which load balancers probe this node"
            }
            Self::Arriving => "new connections still arrive",
            Self::ArrivalsUnknown => {
                "sluice cannot read from nftables whether new connections still arrive"
            }
        })
    }
}
