//! Opens TCP connections, and sees at which pod they arrive.

use std::{
    net::{IpAddr, SocketAddr, TcpListener},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use sluice_lab::{Family::V4, Node, POD_PORT, Pod};
use socket2::{Domain, Socket, Type};

/// The longest wait for a proxy to route a Service, follow a change or become idle.
pub(crate) const LIMIT: Duration = Duration::from_secs(600);
const PODS: usize = 10;

/// A client pod, and the listeners of the server pods.
///
/// One thread acts as both client and server. The kernel does the whole handshake within `connect`,
/// so a probe waits for no other thread to be scheduled.
pub(crate) struct Prober {
    client: Pod,
    start_client: Pod,
    servers: Vec<(Pod, TcpListener)>,
}

pub(crate) struct Arrival {
    pub(crate) pod: IpAddr,
    /// From the SYN to its answer.
    pub(crate) round_trip: Duration,
}

/// A [`Prober`] on a thread that is inside the client pod.
pub(crate) struct Client<'a>(&'a Prober);

impl Prober {
    pub(crate) fn new(node: &Node) -> Self {
        let server = |number| {
            let pod = node.pod(&format!("server-{number}"));
            pod.stop();
            let listener = pod.netns().run(|| TcpListener::bind(pod.at(V4, POD_PORT)));
            (pod, listener.expect("listen in a pod"))
        };
        Self {
            client: node.pod("client"),
            start_client: node.pod("start-client"),
            servers: (0..PODS).map(server).collect(),
        }
    }

    pub(crate) fn pods(&self) -> Vec<IpAddr> {
        self.servers.iter().map(|(pod, _)| pod.ip(V4)).collect()
    }

    /// Like [`run`](Self::run), but from another pod. A SYN that meets no rule leaves a conntrack
    /// entry, which under kube-proxy fails later connections from the same address and port for two
    /// minutes.
    pub(crate) fn run_during_start<T: Send>(&self, work: impl FnOnce(Client) -> T + Send) -> T {
        self.start_client.netns().run(|| work(Client(self)))
    }

    pub(crate) fn run<T: Send>(&self, work: impl FnOnce(Client) -> T + Send) -> T {
        self.client.netns().run(|| work(Client(self)))
    }
}

impl Client<'_> {
    /// Opens a connection and resets it, which leaves no socket in TIME_WAIT.
    pub(crate) fn connect(&self, to: SocketAddr, timeout: Duration) -> Option<Arrival> {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).expect("make a socket");
        socket.set_linger(Some(Duration::ZERO)).expect("set SO_LINGER");
        let sent = Instant::now();
        socket.connect_timeout(&to.into(), timeout).ok()?;
        let round_trip = sent.elapsed();

        let source = socket.local_addr().ok()?.as_socket()?;
        let servers = &self.0.servers;
        let mut waiting = Vec::from_iter(
            servers.iter().map(|(_, listener)| PollFd::new(listener.as_fd(), PollFlags::POLLIN)),
        );
        loop {
            poll(&mut waiting, PollTimeout::try_from(timeout).ok()?).ok()?;
            let (pod, listener) = &servers[waiting.iter().position(|it| it.any() == Some(true))?];
            let (stream, peer) = listener.accept().expect("accept a connection");
            // A probe that was given up can arrive late. NAT may have changed the port.
            if peer == source || stream.take_error().is_ok_and(|reset| reset.is_none()) {
                drop(socket);
                return Some(Arrival { pod: pod.ip(V4), round_trip });
            }
        }
    }
}
