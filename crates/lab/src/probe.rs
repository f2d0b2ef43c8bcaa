//! Opens one new connection to find out which backend answers it.

use std::{
    fmt,
    io::{self, ErrorKind, Read},
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::fd::AsFd,
    sync::atomic::{AtomicUsize, Ordering},
    time::{Duration, Instant},
};

use nix::{
    libc,
    poll::{PollFd, PollFlags, poll},
};
use socket2::{Domain, Socket, Type};

use crate::{Answer, DEADLINE, Family, Outcome, outcome::ignore_local_drop, sctp};

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}

impl Protocol {
    /// All three.
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// The name that Kubernetes uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

/// Hands out source ports in sequence. A port that the kernel picks may have been used a moment
/// ago, and would then follow its old conntrack entry instead of the rules.
#[derive(Debug, Default)]
pub(crate) struct SourcePorts {
    probes: AtomicUsize,
    traffic: AtomicUsize,
}

impl SourcePorts {
    pub(crate) fn for_probe(&self) -> u16 {
        Self::next(&self.probes, 11_000..30_000)
    }

    /// Traffic soon reuses its ports, so it has a range of its own. Otherwise it would meet the
    /// conntrack entries that probes left while there were no rules.
    pub(crate) fn for_traffic(&self) -> u16 {
        Self::next(&self.traffic, 32_768..65_535)
    }

    fn next(counter: &AtomicUsize, range: Range<u16>) -> u16 {
        range.start + (counter.fetch_add(1, Ordering::Relaxed) % range.len()) as u16
    }
}

/// How to make a new connection.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    protocol: Protocol,
    to: SocketAddr,
    from: IpAddr,
    from_port: Option<u16>,
    timeout: Duration,
}

impl Probe {
    /// A probe from the host's own address. It gives up before TCP would send a second SYN, so
    /// one lost packet shows as [`Outcome::Silent`].
    pub fn new(protocol: Protocol, to: SocketAddr) -> Self {
        let from = Family::of(to.ip()).unspecified();
        Self { protocol, to, from, from_port: None, timeout: Duration::from_millis(900) }
    }

    /// Uses another of the host's addresses as the source.
    pub fn from(self, from: IpAddr) -> Self {
        Self { from, ..self }
    }

    /// Uses this source port for every TCP or UDP connection.
    pub fn from_port(self, port: u16) -> Self {
        Self { from_port: Some(port), ..self }
    }

    /// Sets how long to wait for the first packet back.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(crate) fn send(self, port: impl Fn() -> u16) -> Outcome {
        if self.protocol == Protocol::Sctp {
            let from = SocketAddr::new(self.from, port());
            return sctp::probe(from, self.to, Instant::now() + self.timeout)
                .unwrap_or_else(Outcome::from);
        }
        self.connect(port).map_or_else(|outcome| outcome, |mut connection| connection.exchange())
    }

    pub(crate) fn connect(self, port: impl Fn() -> u16) -> Result<Connection, Outcome> {
        let socket = match self.protocol {
            Protocol::Tcp => {
                let socket = self.bind(Type::STREAM, port)?;
                // Closing with a reset leaves no TIME_WAIT to use up the source ports.
                socket.set_linger(Some(Duration::ZERO))?;
                self.handshake(&socket)?;
                // The kernel completes the handshake at once, but on a busy machine the backend
                // can take long to answer.
                socket.set_read_timeout(Some(DEADLINE))?;
                socket
            }
            Protocol::Udp => {
                let socket = self.bind(Type::DGRAM, port)?;
                socket.connect(&self.to.into())?;
                socket.set_read_timeout(Some(self.timeout))?;
                socket
            }
            Protocol::Sctp => panic!("the lab's SCTP ends with the INIT ACK; use a probe"),
        };
        Ok(Connection(socket))
    }

    fn bind(self, kind: Type, port: impl Fn() -> u16) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(self.to), kind, None)?;
        for _ in 0..1000 {
            match socket
                .bind(&SocketAddr::new(self.from, self.from_port.unwrap_or_else(&port)).into())
            {
                // A process that another thread is starting may hold the last socket for a moment.
                Err(error) if error.kind() == ErrorKind::AddrInUse => {
                    if self.from_port.is_some() {
                        std::thread::sleep(Duration::from_millis(5));
                    }
                }
                result => return result.map(|()| socket),
            }
        }
        Err(ErrorKind::AddrInUse.into())
    }

    fn handshake(self, socket: &Socket) -> io::Result<()> {
        socket.set_nonblocking(true)?;
        match socket.connect(&self.to.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => {}
        }
        let started = Instant::now();
        loop {
            let late = started.elapsed() >= self.timeout;
            // The pause grows, so that hundreds of waiting clients do not load the machine.
            // It ends at the timeout, or the kernel would repeat the SYN of a 900 ms probe.
            let left = self.timeout.saturating_sub(started.elapsed()).as_millis() + 1;
            let pause = (started.elapsed().as_millis() / 10).clamp(2, 100).min(left) as u8;
            let done = poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)], pause)? > 0;
            // Over veth an ICMP error arrives while connect() still holds the socket. The kernel
            // then keeps it as a soft error, which wakes nobody but can be asked for.
            match socket.take_error()? {
                Some(error) => return Err(error),
                None if done => return socket.set_nonblocking(false),
                None if late => return Err(ErrorKind::TimedOut.into()),
                None => {}
            }
        }
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} to {}", self.protocol.name(), self.to)?;
        if self.from.is_unspecified() { Ok(()) } else { write!(f, " from {}", self.from) }
    }
}

/// An open TCP connection, or a UDP flow with a fixed source port.
#[derive(Debug)]
pub struct Connection(Socket);

impl Connection {
    /// Asks the backend once more who it is.
    pub fn exchange(&mut self) -> Outcome {
        self.ask().map_or_else(Outcome::from, Outcome::Answered)
    }

    /// The socket, to set a timeout, read its address or close one half.
    pub fn socket(&self) -> &Socket {
        &self.0
    }

    fn ask(&mut self) -> io::Result<Answer> {
        ignore_local_drop(self.0.send(b"?\n"))?;
        let mut line = [0; 512];
        match self.0.read(&mut line)? {
            0 => Err(ErrorKind::UnexpectedEof.into()),
            length => Answer::parse(&line[..length]),
        }
    }
}
