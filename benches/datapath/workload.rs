//! The traffic that is measured.
//!
//! One thread is both client and server. Over veth the kernel delivers a packet within the call that
//! sends it, so no measurement waits for another thread to be scheduled.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use sluice_lab::Protocol::{Tcp, Udp};
use sluice_lab::{
    ControlPlane, DEADLINE, Family::V4, Lab, Node, POD_PORT, Pod, Proxy, ProxyCommand, Service,
    Source, wait_for,
};
use socket2::SockRef;

use crate::median;

/// The rules of failover apply only to a Service that has several.
const ENDPOINTS: usize = 4;
/// It fits the first receive window, so a write needs no reader to complete.
const CHUNK: usize = 32 * 1024;

pub(crate) type Workload = fn(&Datapath, Duration) -> io::Result<f64>;
pub(crate) const WORKLOADS: [(&str, Workload); 6] = [
    ("First packet: a handshake, µs", first_packet),
    ("Connections a second, thousands", connections),
    ("TCP, bulk, Gbit/s", tcp_bulk),
    ("TCP, packets a second, thousands", tcp_packets),
    ("UDP, answered, packets a second, thousands", udp_answered),
    ("UDP, one way, packets a second, thousands", udp_one_way),
];

/// A node with a proxy, a client pod, and a Service that leads to other pods of the node.
pub(crate) struct Datapath {
    service: SocketAddr,
    client: Pod,
    listeners: Vec<TcpListener>,
    udp_servers: Vec<UdpSocket>,
    _alive: (Proxy, Vec<Pod>, Node),
}

impl Datapath {
    pub(crate) fn start(
        lab: &Lab,
        cluster: &ControlPlane,
        number: u8,
        proxy: impl FnOnce(&Node) -> ProxyCommand,
    ) -> Self {
        let node = lab.extra_node(number);
        cluster.api.create(&node.object());
        let pods = Vec::from_iter((0..ENDPOINTS).map(|it| node.pod(&format!("server-{it}"))));
        let web = Service::new(&format!("web-{number}"), number.into());
        let web = web.protocols(&[Tcp, Udp]).only(V4);
        cluster.apply_service(&web, &Vec::from_iter(pods.iter().map(Pod::ready)));
        let (proxy, client, service) =
            (proxy(&node).start(), node.pod("client"), web.cluster_ip(V4));
        wait_for("the Service to answer", || client.probe(Tcp, service), |it| it.pod().is_some());

        let listen = |pod: &Pod| {
            pod.stop();
            let address = pod.at(V4, POD_PORT);
            let bind = || io::Result::Ok((TcpListener::bind(address)?, UdpSocket::bind(address)?));
            pod.netns().run(bind).expect("listen in a pod")
        };
        let (listeners, udp_servers) = pods.iter().map(listen).unzip();
        Self { service, client, listeners, udp_servers, _alive: (proxy, pods, node) }
    }

    pub(crate) fn measure(&self, workload: Workload, time: Duration) -> f64 {
        self.client.netns().run(|| workload(self, time)).expect("traffic through the Service")
    }

    /// Returns both ends, and the time of the handshake.
    fn connect(&self) -> io::Result<([TcpStream; 2], Duration)> {
        let started = Instant::now();
        let client = TcpStream::connect(self.service)?;
        let handshake = started.elapsed();
        // Closing with a reset leaves no socket in TIME_WAIT.
        SockRef::from(&client).set_linger(Some(Duration::ZERO))?;
        let (server, _) = first_readable(&self.listeners)?.accept()?;
        Ok(([client, server], handshake))
    }

    fn established(&self) -> io::Result<[TcpStream; 2]> {
        let (ends, _) = self.connect()?;
        for end in &ends {
            end.set_nodelay(true)?;
            end.set_read_timeout(Some(DEADLINE))?;
            end.set_write_timeout(Some(DEADLINE))?;
        }
        Ok(ends)
    }

    /// Returns the client's socket, and that of the server which its flow leads to.
    fn udp_flow(&self, source: SocketAddr) -> io::Result<(UdpSocket, &UdpSocket)> {
        let client = UdpSocket::bind(source)?;
        client.connect(self.service)?;
        client.send(&[0])?;
        let server = first_readable(&self.udp_servers)?;
        server.recv(&mut [0])?;
        for end in [&client, server] {
            end.set_read_timeout(Some(DEADLINE))?;
        }
        Ok((client, server))
    }
}

fn first_packet(datapath: &Datapath, time: Duration) -> io::Result<f64> {
    let mut handshakes = Vec::new();
    rate(time, || datapath.connect().map(|(_, took)| handshakes.push(took.as_secs_f64())))?;
    Ok(median(handshakes) * 1e6)
}

fn connections(datapath: &Datapath, time: Duration) -> io::Result<f64> {
    Ok(rate(time, || datapath.connect().map(drop))? / 1e3)
}

fn tcp_bulk(datapath: &Datapath, time: Duration) -> io::Result<f64> {
    let ([client, server], mut chunk) = (datapath.established()?, vec![0; CHUNK]);
    Ok(rate(time, || transfer(&client, &server, &mut chunk))? * (8 * CHUNK) as f64 / 1e9)
}

/// A byte goes each way in turn, so each packet carries the acknowledgement of the one before.
fn tcp_packets(datapath: &Datapath, time: Duration) -> io::Result<f64> {
    let [client, server] = datapath.established()?;
    let exchange = || {
        transfer(&client, &server, &mut [0])?;
        transfer(&server, &client, &mut [0])
    };
    Ok(2.0 * rate(time, exchange)? / 1e3)
}

fn udp_answered(datapath: &Datapath, time: Duration) -> io::Result<f64> {
    let (client, server) = datapath.udp_flow(datapath.client.at(V4, 0))?;
    let exchange = || {
        client.send(&[0])?;
        let (_, source) = server.recv_from(&mut [0])?;
        server.send_to(&[0], source)?;
        client.recv(&mut [0]).map(drop)
    };
    Ok(2.0 * rate(time, exchange)? / 1e3)
}

fn udp_one_way(datapath: &Datapath, time: Duration) -> io::Result<f64> {
    // Below the ephemeral ports, so that no conntrack entry of an answered flow is met again.
    let (client, server) =
        datapath.udp_flow(datapath.client.at(V4, fastrand::u16(2000..POD_PORT)))?;
    Ok(rate(time, || client.send(&[0]).and_then(|_| server.recv(&mut [0])).map(drop))? / 1e3)
}

fn transfer(mut from: &TcpStream, mut to: &TcpStream, bytes: &mut [u8]) -> io::Result<()> {
    from.write_all(bytes)?;
    to.read_exact(bytes)
}

/// Repeats `step` for about `time`, and returns the steps a second. The first one warms the caches,
/// and is not counted.
fn rate(time: Duration, mut step: impl FnMut() -> io::Result<()>) -> io::Result<f64> {
    step()?;
    let (started, mut steps) = (Instant::now(), 0.0);
    while steps == 0.0 || started.elapsed() < time {
        step()?;
        steps += 1.0;
    }
    Ok(steps / started.elapsed().as_secs_f64())
}

fn first_readable<T: AsFd>(sockets: &[T]) -> io::Result<&T> {
    let mut waiting =
        Vec::from_iter(sockets.iter().map(|it| PollFd::new(it.as_fd(), PollFlags::POLLIN)));
    poll(&mut waiting, 30_000_u16)?;
    let position = waiting.iter().position(|it| it.any() == Some(true));
    Ok(&sockets[position.ok_or(io::ErrorKind::TimedOut)?])
}
