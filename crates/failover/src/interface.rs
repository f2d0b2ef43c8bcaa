//! What goes into the [`Detector`](crate::Detector), and what comes out.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Backend, Destination, FailureCause, Name, Plan, PortHealth, PortKey, Protocol};

/// One port of one Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId {
    /// The Service.
    pub service: Name,
    /// The port.
    pub key: PortKey,
}

/// The rules have seen an endpoint fail a client.
#[derive(Clone, Debug)]
pub struct Failure {
    /// The port that the client asked for.
    pub port: PortId,
    /// How it failed.
    pub cause: FailureCause,
    /// The client's address and port.
    pub client: SocketAddr,
    /// What the client connected to.
    pub destination: Destination,
    /// The number by which the rules know the endpoint.
    pub pin: u32,
    /// When the rules saw it.
    pub at: Instant,
}

/// A TCP connection attempt, and the endpoint that it has been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Attempt {
    /// The client's address and port.
    pub client: SocketAddr,
    /// What the client connected to.
    pub destination: Destination,
    /// The endpoint.
    pub backend: Backend,
}

/// A SYN from this node to an endpoint.
#[derive(Clone, Debug)]
pub struct Probe {
    /// The port on whose behalf it is sent.
    pub port: PortId,
    /// Where to send it.
    pub backend: Backend,
    /// When it was asked for.
    pub started: Instant,
}

impl Probe {
    /// How long to wait for an answer. An endpoint that takes 2 s is slow, and not dead.
    pub const TIMEOUT: Duration = Duration::from_millis(2500);
}

/// What a [`Probe`] has met: an answer, or a failure.
pub type ProbeOutcome = Result<(), FailureCause>;

/// What the detector may look up at any time.
pub trait Observations {
    /// The committed plan of a Service.
    fn plan(&mut self, service: &Name) -> Option<Arc<Plan>>;

    /// How long ago `backend` answered any client, if that was within the last second.
    fn last_answer(&mut self, protocol: Protocol, backend: Backend) -> Option<Duration>;

    /// Whether any endpoint has recently answered a connection from `client` to `to`.
    fn has_served(&mut self, client: IpAddr, to: Destination) -> bool;
}

/// What the detector wants done.
#[derive(Clone, Debug)]
pub enum Action {
    /// Send this probe, and pass its outcome to [`handle_probe`](crate::Detector::handle_probe).
    Probe(Probe),
    /// If this attempt is still unanswered, delete its conntrack entry. The client's next SYN then
    /// goes to another endpoint.
    Reassign(Attempt),
    /// Route by this from now on.
    Publish(PortId, Arc<PortHealth>),
    /// Tell the operator that an episode has begun.
    Ejected(PortId, Backend, FailureCause),
    /// Tell the operator that it has ended.
    Returned(PortId, Backend),
}
