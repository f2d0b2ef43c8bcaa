//! What the gate asks its driver to do.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use sluice_model::{Destination, EndpointPorts, Pod};

use crate::protocol::{Answer, NodeName};
use crate::request::{DrainRequest, Release};
use crate::wakeups::Topic;

/// Identifies a request until it is answered. The side that starts the request chooses the number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// Work for the driver. Where it has a result, the method that takes the result is named.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// These hooks have come, changed or gone; `hook` gives their state. This comes before their
    /// releases.
    HooksChanged(BTreeSet<RequestId>),
    /// Answer a hook, whose pod is at this address and is given if a slice has named it.
    Release(RequestId, IpAddr, Option<Arc<Pod>>, Release),
    /// Send what is left of a hook to the instance that has taken over, and relay its answer.
    /// Then call `handle_request_closed`, or `handle_forward_failed` if there was no answer.
    Forward(RequestId, DrainRequest),
    /// Answer a peer's request.
    AnswerPeer(RequestId, Answer),
    /// Get this path from a node at this address, for `handle_peer_answer`.
    AskPeer(RequestId, NodeName, IpAddr, Arc<str>),
    /// Send a [request](crate::protocol::datagram::request) with this text to this address. If an
    /// answer comes, it is for `handle_peer_answer`. After the last, call `handle_datagrams_sent`.
    SendDatagram(RequestId, IpAddr, Arc<str>),
    /// Abort every [`Self::AskPeer`] and [`Self::SendDatagram`] that is under way.
    CancelPeerRequests,
    /// Read a Node from the API server, for `handle_node_status`.
    LookUpNode(NodeName),
    /// Have the slices committed up to this version. A change to nothing that this node uses causes
    /// no sync by itself, and only a sync advances the committed version.
    SyncSlices(u64),
    /// Raise the priority of the pending UDP cleanup for the commit with this sequence number.
    PrioritizeUdpCleanup(u64),
    /// Read when these frontends last had a new connection, for `handle_arrivals`. Hooks wait for
    /// the result even beyond their timeout, so supply it at once.
    ReadArrivals(BTreeSet<Destination>),
    /// Count the open connections to a hook's ports, for `handle_connection_count`. The next
    /// count may be asked for at once, so the driver sets the pace.
    CountConnections(RequestId, Vec<EndpointPorts>),
}

/// One pass over the gate's conditions. It collects what they need in order to make progress.
pub(crate) struct Pass {
    pub(crate) now: Instant,
    /// The earliest time at which a condition changes by itself.
    pub(crate) timeout: Option<Instant>,
    /// What the request that is being checked depends on.
    pub(crate) topics: BTreeSet<Topic>,
    pub(crate) slices_to_sync: Option<u64>,
    pub(crate) udp_cleanup: Option<u64>,
    /// The frontends whose arrivals matter, and whether what is known of any is too old.
    pub(crate) frontends: BTreeSet<Destination>,
    pub(crate) must_read_arrivals: bool,
}

impl Pass {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            now,
            timeout: None,
            topics: BTreeSet::new(),
            slices_to_sync: None,
            udp_cleanup: None,
            frontends: BTreeSet::new(),
            must_read_arrivals: false,
        }
    }

    /// Whether `deadline` is still ahead. If so, there will be another pass when it comes.
    pub(crate) fn is_before(&mut self, deadline: Instant) -> bool {
        if self.now < deadline {
            self.timeout = Some(self.timeout.map_or(deadline, |it| it.min(deadline)));
        }
        self.now < deadline
    }
}
