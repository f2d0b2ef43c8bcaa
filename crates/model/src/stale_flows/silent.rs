//! Which unlisted endpoints have stopped answering, and which of their connections to reset.
//!
//! The evidence is the clients' own traffic. A probe from the node would prove nothing: a
//! NetworkPolicy can deny it, and a pod can close its listener and still serve its connections.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::{Backend, Backoff};

/// TCP acknowledges within 500 ms, whatever the application does. The rest allows for lost packets.
const SILENCE: Duration = Duration::from_secs(2);
/// An endpoint counts as silent for this long after its last stalled connection, so that a client
/// which turns to the next connection in its pool does not wait for [`SILENCE`] again.
const MEMORY: Duration = Duration::from_secs(5);
/// A busy connection always has data in flight, and so looks stalled. Counting slows every packet on
/// the node down, so an endpoint that has answered is left alone for a while.
const PAUSES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(15));

/// A TCP connection, as its client sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId {
    /// Its source.
    pub client: SocketAddr,
    /// Its destination, before the translation.
    pub server: SocketAddr,
}

/// What conntrack knows of the data that a client has sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// The endpoint has acknowledged all of it.
    Acknowledged,
    /// Some of it is unacknowledged.
    Outstanding,
    /// Nothing, because a flowtable forwards the packets. No rule would see the endpoint's answers.
    Offloaded,
}

/// The state of one connection to an unlisted endpoint.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionSample {
    /// The connection.
    pub id: ConnectionId,
    /// Its endpoint.
    pub backend: Backend,
    /// What has become of its client's data.
    pub delivery: Delivery,
}

/// An endpoint's TCP packets, since the rules began to count them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PacketCounts {
    /// Those that clients have sent to it.
    pub sent: u64,
    /// Those that it has sent to anyone.
    pub received: u64,
}

/// What the rules must do until the next sample. No rule is needed while it is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Resets {
    /// The endpoints whose packets are counted.
    pub counted: BTreeSet<Backend>,
    /// The connections whose next packet is answered with a reset. Their endpoints are counted.
    pub dead: BTreeSet<ConnectionId>,
}

/// Judges endpoints by periodic samples of their connections.
#[derive(Debug, Default)]
pub struct SilentEndpoints {
    endpoints: HashMap<Backend, Endpoint>,
    /// The connections whose data was outstanding in the last sample.
    outstanding: HashSet<ConnectionId>,
}

#[derive(Debug)]
struct Endpoint {
    state: State,
    pauses: Backoff,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// It is counted once a connection stalls, but not before this time.
    Uncounted { until: Instant },
    /// It has sent nothing since counting began. `asked_at` is when a packet to it was first seen.
    Counted { asked_at: Option<Instant> },
    /// It has left a packet unanswered for [`SILENCE`], and has sent nothing since.
    Silent { last_stalled_at: Instant },
}

/// One endpoint's part of a sample.
#[derive(Default)]
struct Connections {
    /// Those whose data was outstanding in this sample and in the last.
    stalled: Vec<ConnectionId>,
    has_offloaded: bool,
}

impl SilentEndpoints {
    /// Takes in all the connections to unlisted endpoints, and the `counts`, read after them, of the
    /// endpoints that the last call named.
    pub fn sample(
        &mut self,
        connections: impl Iterator<Item = ConnectionSample>,
        counts: &HashMap<Backend, PacketCounts>,
        now: Instant,
    ) -> Resets {
        let by_endpoint = self.group(connections);
        self.endpoints.retain(|backend, _| by_endpoint.contains_key(backend));
        let mut resets = Resets::default();
        for (backend, connections) in by_endpoint {
            let unknown = Endpoint { state: State::Uncounted { until: now }, pauses: PAUSES };
            let endpoint = self.endpoints.entry(backend).or_insert(unknown);
            endpoint.advance(&connections, counts.get(&backend).copied(), now);
            if !matches!(endpoint.state, State::Uncounted { .. }) {
                resets.counted.insert(backend);
            }
            // An idle connection is spared until it stalls too. The fault may lie between the
            // endpoint and one client.
            if matches!(endpoint.state, State::Silent { .. }) {
                resets.dead.extend(connections.stalled);
            }
        }
        resets
    }

    fn group(
        &mut self,
        connections: impl Iterator<Item = ConnectionSample>,
    ) -> HashMap<Backend, Connections> {
        let before = std::mem::take(&mut self.outstanding);
        let mut by_endpoint = HashMap::<_, Connections>::new();
        for ConnectionSample { id, backend, delivery } in connections {
            let group = by_endpoint.entry(backend).or_default();
            group.has_offloaded |= delivery == Delivery::Offloaded;
            if delivery == Delivery::Outstanding {
                self.outstanding.insert(id);
                group.stalled.extend(before.get(&id));
            }
        }
        by_endpoint
    }
}

impl Endpoint {
    fn advance(&mut self, connections: &Connections, counts: Option<PacketCounts>, now: Instant) {
        let is_stalled = !connections.stalled.is_empty();
        let uncounted = State::Uncounted { until: now };
        self.state = match (self.state, counts) {
            _ if connections.has_offloaded => uncounted,
            (State::Uncounted { until }, _) if is_stalled && until <= now => {
                State::Counted { asked_at: None }
            }
            (State::Uncounted { .. }, _) => self.state,
            (_, None) => uncounted,
            (_, Some(PacketCounts { received: 1.., .. })) => {
                State::Uncounted { until: now + self.pauses.fail() }
            }
            (State::Silent { last_stalled_at }, _) if !is_stalled => {
                if now < last_stalled_at + MEMORY { self.state } else { uncounted }
            }
            (State::Silent { .. }, _) => State::Silent { last_stalled_at: now },
            (State::Counted { .. }, _) if !is_stalled => uncounted,
            (State::Counted { asked_at: Some(at) }, _) if at + SILENCE <= now => {
                State::Silent { last_stalled_at: now }
            }
            // Outstanding data alone is no evidence. A client that probes a closed window gets no
            // acknowledgement of its byte, but it does get an answer.
            (State::Counted { asked_at }, Some(counts)) => {
                State::Counted { asked_at: asked_at.or((counts.sent > 0).then_some(now)) }
            }
        };
    }
}

#[cfg(test)]
mod tests;
