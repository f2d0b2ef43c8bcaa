//! What `explain` and `status` say about failover.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::open_enum::open_enum;

/// Why and for how long a node gives an endpoint no new connections.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ejection {
    /// How the endpoint failed.
    pub cause: FailureCause,
    /// When it was ejected.
    pub since: Timestamp,
    /// It stays ejected until then even if it answers, because it has failed repeatedly.
    pub not_before: Option<Timestamp>,
    /// When it gets a trial connection, unless it has returned by then. `None` while the node waits
    /// for the outcome of one.
    pub until: Option<Timestamp>,
}

open_enum! {
    /// How a connection attempt or a datagram fails.
    FailureCause {
        /// The endpoint answers a SYN with a reset.
        Refused = "refused",
        /// An ICMP error comes back.
        Unreachable = "unreachable",
        /// Nothing comes back.
        Unanswered = "unanswered",
    }
}

open_enum! {
    /// Whether failover applies to a frontend.
    Failover {
        /// It does.
        On = "on",
        /// The node has `--failover=false`, or its kernel lacks a feature.
        OffForNode = "offForNode",
        /// The Service has the annotation `sluice/failover: "false"`.
        OffForService = "offForService",
        /// The protocol is SCTP.
        OffForProtocol = "offForProtocol",
    }
}

impl Failover {
    /// `None` if it is on.
    pub(crate) fn why_off(&self) -> Option<&str> {
        Some(match self {
            Self::On => return None,
            Self::OffForNode => "off on this node, by --failover=false or a missing kernel feature",
            Self::OffForService => "off for this Service, by the annotation sluice/failover",
            Self::OffForProtocol => "off, because it covers only TCP and UDP",
            Self::Other(name) => name,
        })
    }
}

impl fmt::Display for Ejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} since {:.0}; ", self.cause, self.since)?;
        if let Some(time) = self.not_before {
            write!(f, "has failed repeatedly, so stays out until {time:.0} at least; ")?;
        }
        match self.until {
            Some(time) => write!(f, "next trial at {time:.0}"),
            None => f.write_str("a trial connection is under way"),
        }
    }
}
