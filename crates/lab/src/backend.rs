//! Servers that answer with their name and the source address they saw.

use std::net::{self, IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::Mutex;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::{Answer, Family, Netns, runtime::runtime, sctp};

/// Listeners on one port, for TCP, UDP and SCTP in both families.
///
/// The answer is the line `NAME SOURCE`. TCP sends it for each line that it reads, UDP for each
/// datagram, and SCTP as the cookie of an INIT ACK. Dropping the backend closes everything.
#[derive(Debug)]
pub struct Backend {
    listeners: Mutex<JoinSet<()>>,
    /// Copies of the TCP listeners.
    tcp: Mutex<Vec<Socket>>,
    netns: Netns,
    port: u16,
    _connections: DropGuard,
}

impl Backend {
    pub(crate) fn start(netns: &Netns, name: &str, ips: [IpAddr; 2], port: u16) -> Self {
        let connections = CancellationToken::new();
        let mut listeners = JoinSet::new();
        let mut copies = Vec::new();
        let _context = runtime().enter();
        for ip in ips {
            let address = SocketAddr::new(ip, port);
            let (tcp, udp, sctp) = (netns.run(|| bind(address)))
                .unwrap_or_else(|error| panic!("cannot listen on {address}: {error}"));
            copies.push(tcp.try_clone().expect("copy a socket").into());
            let name = || name.to_owned();
            let register = |socket| UdpSocket::from_std(socket).expect("register a socket");
            let tcp = TcpListener::from_std(tcp).expect("register a socket");
            listeners.spawn(serve_tcp(Acceptor {
                listener: tcp,
                name: name(),
                connections: connections.clone(),
            }));
            listeners.spawn(serve_udp(register(udp), name()));
            listeners.spawn(serve_sctp(register(sctp), port, name()));
        }
        Self {
            listeners: Mutex::new(listeners),
            tcp: Mutex::new(copies),
            netns: netns.clone(),
            port,
            _connections: connections.drop_guard(),
        }
    }

    /// Closes the listeners before it returns. Open TCP connections go on.
    ///
    /// Closing a listener resets the connections that it has answered but not yet handed over, which
    /// no proxy can save. So that a test sees only what a proxy can, new SYNs are refused first, and
    /// the handshakes under way may finish.
    pub fn stop(&self) {
        const NO_INTERFACE: Option<NonZeroU32> = NonZeroU32::new(i32::MAX as u32);
        self.netns.run(|| {
            for listener in self.tcp.lock().drain(..) {
                listener.bind_device_by_index_v4(NO_INTERFACE).expect("rebind a listener");
            }
            // A forged SYN's handshake never finishes.
            let deadline = Instant::now() + Duration::from_millis(500);
            while has_handshakes(self.port).expect("list sockets") && Instant::now() < deadline {}
        });
        self.close();
    }

    fn close(&self) {
        runtime().block_on(self.listeners.lock().shutdown());
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.close();
    }
}

fn has_handshakes(port: u16) -> io::Result<bool> {
    const SYN_RECV: &str = "03";
    let sockets = fs::read_to_string("/proc/thread-self/net/tcp")?
        + &fs::read_to_string("/proc/thread-self/net/tcp6")?;
    let port = format!(":{port:04X}");
    Ok(sockets.lines().any(|line| {
        let fields = Vec::from_iter(line.split_whitespace().take(4));
        matches!(fields[..], [_, local, _, SYN_RECV] if local.ends_with(&port))
    }))
}

fn bind(address: SocketAddr) -> io::Result<(net::TcpListener, net::UdpSocket, net::UdpSocket)> {
    let domain = Domain::for_address(address);
    let tcp = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
    tcp.set_reuse_address(true)?;
    tcp.bind(&address.into())?;
    tcp.listen(4096)?;
    let udp = Socket::new(domain, Type::DGRAM.nonblocking(), None)?;
    udp.bind(&address.into())?;
    let sctp = sctp::socket(address.ip())?;
    sctp.set_nonblocking(true)?;
    Ok((tcp.into(), udp.into(), sctp.into()))
}

fn answer(name: &str, source: IpAddr) -> Vec<u8> {
    Answer { pod: name.into(), source }.to_line().into_bytes()
}

struct Acceptor {
    listener: TcpListener,
    name: String,
    connections: CancellationToken,
}

impl Acceptor {
    fn serve(&self, stream: TcpStream, peer: SocketAddr) {
        let exchange = answer_each_line(stream, answer(&self.name, peer.ip()));
        runtime().spawn(self.connections.clone().run_until_cancelled_owned(exchange));
    }
}

/// Closing a listener resets the connections in its accept queue. They arrived before the stop,
/// and are still queued only because the machine is busy, so they are accepted and served first.
impl Drop for Acceptor {
    fn drop(&mut self) {
        let _context = runtime().enter();
        while let Ok((socket, peer)) = SockRef::from(&self.listener).accept() {
            socket.set_nonblocking(true).expect("set a socket's mode");
            let stream = TcpStream::from_std(socket.into()).expect("register a socket");
            self.serve(stream, peer.as_socket().expect("an IP address"));
        }
    }
}

async fn serve_tcp(acceptor: Acceptor) {
    loop {
        let (stream, peer) = acceptor.listener.accept().await.expect("accept a connection");
        acceptor.serve(stream, peer);
    }
}

async fn answer_each_line(mut stream: TcpStream, answer: Vec<u8>) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut lines = BufReader::new(reader).lines();
    while lines.next_line().await?.is_some() {
        writer.write_all(&answer).await?;
    }
    Ok(())
}

async fn serve_udp(socket: UdpSocket, name: String) {
    while let Ok((_, peer)) = socket.recv_from(&mut [0; 64]).await {
        let _ = socket.send_to(&answer(&name, peer.ip()), peer).await;
    }
}

async fn serve_sctp(socket: UdpSocket, port: u16, name: String) {
    let mut buffer = [0; 512];
    while let Ok((length, peer)) = socket.recv_from(&mut buffer).await {
        let packet = sctp::after_ip_header(Family::of(peer.ip()), &buffer[..length]);
        if let Some(reply) = sctp::acknowledge(packet, port, &answer(&name, peer.ip())) {
            let _ = socket.send_to(&reply, peer).await;
        }
    }
}
