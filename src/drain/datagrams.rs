//! The sockets of the peer protocol's [datagrams](sluice_drain::protocol::datagram).

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use sluice_drain::RequestId;
use sluice_drain::protocol::Answer;
use sluice_drain::protocol::datagram::{self, MAX_BYTES};
use sluice_model::{Backoff, Family, PerFamily};
use sluice_netfilter::buffer;
use socket2::{Domain, Socket, Type};
use tokio::io::ReadBuf;
use tokio::net::UdpSocket;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::input::Inputs;
use crate::http::wildcard;
use crate::state::lease::WriteLease;

/// Thousands of nodes may answer at the same moment. Memory is used only while they wait to be read.
const BUFFER: usize = 16 << 20;
/// So many datagrams are sent before the answers are read.
const BURST: usize = 32;
/// So many requests wait for the gate, which holds only some of them. Others wait in the socket.
const MAX_OPEN_REQUESTS: usize = 1024;
/// After a hand-over the other instance holds the port for a moment longer.
const RETRIES: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_secs(60));
const WARN_AFTER: Duration = Duration::from_secs(1);

/// Sends this node's requests. It has no socket until there is one.
pub(super) struct Client {
    /// Added to the gate's IDs, so that only those who see a request can answer it.
    secret: u64,
    sockets: PerFamily<Option<UdpSocket>>,
    queue: VecDeque<(RequestId, SocketAddr, Arc<str>)>,
}

impl Client {
    pub(super) fn new() -> Self {
        // The standard library seeds this hash from the operating system.
        let secret = RandomState::new().hash_one(());
        Self { secret, sockets: PerFamily::default(), queue: VecDeque::new() }
    }

    pub(super) fn enqueue(&mut self, id: RequestId, to: SocketAddr, query: Arc<str>) {
        let family = Family::of(to.ip());
        if self.sockets[family].is_none() {
            let log = |error: &_| debug!("cannot open a socket for datagrams to {to}: {error}");
            self.sockets[family] = bind(family, 0).inspect_err(log).ok();
        }
        self.queue.push_back((id, to, query));
    }

    pub(super) fn has_sent_all(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn cancel(&mut self) {
        self.queue = VecDeque::new();
    }

    /// Sends some of the queue, and returns the answers that have come. It waits until it can do either.
    pub(super) async fn exchange(&mut self) -> Vec<(RequestId, Answer)> {
        poll_fn(|context| match (self.receive(context), self.send(context)) {
            (None, 0) => Poll::Pending,
            (answers, _) => Poll::Ready(answers.unwrap_or_default()),
        })
        .await
    }

    /// Returns how many have left the queue. One that cannot be sent counts as lost.
    fn send(&mut self, context: &mut Context<'_>) -> usize {
        let sent = self.queue.iter().take(BURST).take_while(|(id, to, query)| {
            let request = datagram::request(id.0.wrapping_add(self.secret), query);
            let socket = self.sockets[Family::of(to.ip())].as_ref();
            socket.is_none_or(|it| it.poll_send_to(context, &request, *to).is_ready())
        });
        let count = sent.count();
        self.queue.drain(..count);
        count
    }

    /// `None` if nothing has come. The runtime limits how much one call reads.
    fn receive(&self, context: &mut Context<'_>) -> Option<Vec<(RequestId, Answer)>> {
        let (mut answers, mut bytes) = (None::<Vec<_>>, [0; MAX_BYTES]);
        for socket in Family::BOTH.iter().filter_map(|&it| self.sockets[it].as_ref()) {
            while let mut buffer = ReadBuf::new(&mut bytes)
                && socket.poll_recv_from(context, &mut buffer).is_ready()
            {
                let answer = datagram::parse_answer(buffer.filled());
                let answer = answer.map(|(id, it)| (RequestId(id.wrapping_sub(self.secret)), it));
                answers.get_or_insert_default().extend(answer);
            }
        }
        answers
    }
}

/// Answers other nodes while this instance writes the rules, since no other can confirm anything.
pub(super) async fn serve(
    family: Family,
    port: u16,
    inputs: Inputs,
    lease: WriteLease,
) -> Infallible {
    let mut backoff = RETRIES;
    loop {
        lease.until_writer(true).await;
        match bind(family, port) {
            Ok(socket) => {
                backoff.reset();
                tokio::select! {
                    () = lease.until_writer(false) => {}
                    never = answer(&socket, &inputs) => match never {},
                }
            }
            Err(error) => {
                let pause = backoff.fail();
                if pause >= WARN_AFTER {
                    warn!(
                        "--drain-port: cannot listen on UDP port {port} in {family}: {error}; other nodes ask this one over TCP, which slows drains in a large cluster; retrying"
                    );
                }
                sleep(pause).await;
            }
        }
    }
}

async fn answer(socket: &UdpSocket, inputs: &Inputs) -> Infallible {
    let (mut open, mut buffer) = (FuturesUnordered::new(), [0; MAX_BYTES]);
    loop {
        tokio::select! {
            Some(_) = open.next() => {}
            received = socket.recv_from(&mut buffer), if open.len() < MAX_OPEN_REQUESTS => {
                let Ok((length, peer)) = received else { continue };
                let Some((reply_to, questions)) = datagram::parse_request(&buffer[..length]) else {
                    continue;
                };
                open.push(async move {
                    let answer = datagram::answer(reply_to, inputs.ask(questions).await?)?;
                    socket.send_to(&answer, peer).await.ok()
                });
            }
        }
    }
}

fn bind(family: Family, port: u16) -> io::Result<UdpSocket> {
    let address = SocketAddr::new(wildcard(family), port);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    if family == Family::V6 {
        socket.set_only_v6(true)?;
    }
    buffer::grow_receive(&socket, BUFFER)?;
    // A datagram to a lost neighbour stays in the send buffer until ARP gives up.
    buffer::grow_send(&socket, BUFFER)?;
    socket.bind(&address.into())?;
    UdpSocket::from_std(socket.into())
}
