//! The reasons to hold a hook, in words for the pod's owner.

use std::fmt;
use std::sync::Arc;

use sluice_model::Name;

use crate::serve::balancers::Delay;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Hold {
    NoRules,
    NotListed,
    NotTerminating(Name),
    Stale,
    Behind,
    Refused(Name),
    Chosen(Name),
    Published(Name),
    Local(Name, Delay),
    PeersUnknown(Name),
    PeersStale,
    /// The first few.
    Peers(Vec<(Arc<str>, Silence)>),
    UdpFlows(Name),
    /// How many, once they have been counted.
    Connections(Option<usize>),
    Minimum,
    PassedOn,
}

/// Why a node has not confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Silence {
    Lags,
    Unreachable,
    Vanished,
}

impl fmt::Display for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRules => write!(f, "this node has not written its rules yet"),
            Self::NotListed => write!(f, "no Service has it as an endpoint on this node"),
            Self::NotTerminating(service) => {
                write!(f, "it is not marked terminating in Service {service}")
            }
            Self::Stale => write!(f, "this node's watch of the API server is stale"),
            Self::Behind => write!(f, "this node has changes that it has not written yet"),
            Self::Refused(service) => {
                write!(f, "this node's kernel refuses the new rules of Service {service}")
            }
            Self::Chosen(service) => {
                write!(f, "Service {service} still uses it, for want of a ready endpoint")
            }
            Self::Published(service) => write!(
                f,
                "Service {service} lists it as ready while it terminates; \
                 see its publishNotReadyAddresses"
            ),
            Self::Local(service, delay) => {
                write!(f, "Service {service} has a Local policy, and {delay}")
            }
            Self::PeersUnknown(service) => {
                write!(f, "no peers are known; check --drain-peers={service} and its slices")
            }
            Self::PeersStale => write!(f, "this node's watch of its peers is stale"),
            Self::Peers(nodes) => nodes.iter().enumerate().try_for_each(|(index, (node, why))| {
                let why = match why {
                    Silence::Lags => "has not caught up",
                    Silence::Unreachable => "does not answer",
                    Silence::Vanished => "has lost its sluice pod",
                };
                write!(
                    f,
                    "{}node {} {why}",
                    if index == 0 { "" } else { ", " },
                    node.escape_debug()
                )
            }),
            Self::UdpFlows(service) => {
                write!(f, "this node has not moved the UDP flows of Service {service} yet")
            }
            Self::Connections(Some(count)) => write!(f, "connections to it are open: {count}"),
            Self::Connections(None) => write!(f, "its open connections have not been counted yet"),
            Self::Minimum => write!(f, "the time in ?min= has not passed"),
            Self::PassedOn => write!(f, "the instance that took over holds it; ask that one"),
        }
    }
}
