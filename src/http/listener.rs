//! Listening sockets: the one place where they are made, and the loop that accepts from them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sluice_model::Family;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::task::{JoinHandle, yield_now};
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{debug, warn};

use super::connection::{TIMEOUTS, serve};
use super::pool::Pool;
use super::sockets::{Mode, Sockets};
use super::turns::{PER_TURN, Turns};
use super::{ConnectInfo, Handler, Throttle};

/// The limit on open connections, over all ports of a [`Server`].
const CONNECTIONS: u64 = 1024;
const BACKLOG: i32 = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// Takes an accepted connection, its listener's queue for requests, and a token that is cancelled
/// when the connection should end soon. The listener accepts the next connection when the returned future has finished.
pub(super) type OnAccept = Arc<
    dyn Fn(TcpStream, ConnectInfo, Turns, CancellationToken) -> BoxFuture<'static, ()>
        + Send
        + Sync,
>;

/// The address that listens on all addresses of a family.
pub(crate) fn wildcard(family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::UNSPECIFIED.into(),
        Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
    }
}

/// An address that could not be bound.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}{}", remedy(cause))]
pub(crate) struct ListenError {
    pub(crate) address: SocketAddr,
    cause: io::Error,
}

fn remedy(error: &io::Error) -> &'static str {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EADDRINUSE) => "; stop the process that holds the port (`ss -tlnp` names it)",
        Some(Errno::EADDRNOTAVAIL) => "; choose an address that this node has",
        Some(Errno::EACCES) => "; choose a port above 1023, or grant CAP_NET_BIND_SERVICE",
        Some(Errno::EMFILE | Errno::ENFILE) => "; raise the limit on open files",
        _ => "",
    }
}

/// Opens ports. All ports of a server and its clones share one limit on connections.
#[derive(Clone)]
pub(crate) struct Server {
    pool: Pool,
    sockets: Arc<Sockets>,
    warnings: Arc<Throttle>,
    local_turns: Turns,
    binds_any_address: bool,
}

impl Server {
    /// Also raises the process's limit on open files: each health port takes one for each address.
    pub(crate) fn new(sockets: Arc<Sockets>) -> Self {
        Self::with_share(sockets, 1)
    }

    /// A server for a port with few clients. It has an eighth of the usual limit on connections.
    pub(crate) fn small(sockets: Arc<Sockets>) -> Self {
        Self::with_share(sockets, 8)
    }

    fn with_share(sockets: Arc<Sockets>, divisor: u64) -> Self {
        // Clients must leave descriptors for the watches and for netlink.
        let capacity = raise_file_limit().map_or(CONNECTIONS, |files| files / 4);
        let pool = Pool::new((capacity.min(CONNECTIONS) / divisor).max(1) as usize);
        let (warnings, local_turns) = Default::default();
        Self { pool, sockets, warnings, local_turns, binds_any_address: false }
    }

    /// Also listens on addresses that the node does not have. They answer whenever it gets them.
    pub(crate) fn with_freebind(self) -> Self {
        Self { binds_any_address: true, ..self }
    }

    pub(crate) fn sockets(&self) -> &Arc<Sockets> {
        &self.sockets
    }

    /// Whether this instance may open new ports. It may not during or after a hand-over.
    pub(super) fn may_listen(&self) -> bool {
        self.sockets.mode() == Mode::Serving
    }

    /// Serves a connection that has no IP addresses. A shutdown does not wait for it.
    pub(crate) async fn serve_local(&self, stream: UnixStream, handler: impl Handler) {
        let unused = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
        let (info, permit) = (
            ConnectInfo { peer: unused, local: unused, original: unused },
            self.pool.admit().await,
        );
        tokio::spawn(serve(
            stream,
            info,
            handler,
            permit,
            self.local_turns.clone(),
            CancellationToken::new(),
            TIMEOUTS,
        ));
    }

    /// Answers the HTTP requests of each accepted connection with `handler`.
    pub(super) fn serve_http(&self, handler: impl Handler) -> OnAccept {
        let server = self.clone();
        Arc::new(move |stream, info, turns, closing| {
            let (server, handler) = (server.clone(), handler.clone());
            Box::pin(async move {
                let permit = server.pool.admit().await;
                server
                    .sockets
                    .spawn(serve(stream, info, handler, permit, turns, closing, TIMEOUTS));
            })
        })
    }

    /// Listens on `address`, in its own family only. It may overlap with our `others`, as a wildcard
    /// does with every address on its port; the kernel gives each connection to the closest match.
    pub(super) fn listen(
        &self,
        others: &[&Listener],
        address: SocketAddr,
        on_accept: OnAccept,
    ) -> Result<Listener, ListenError> {
        let socket = match self.sockets.take_inherited(address) {
            Some(socket) => Ok(socket),
            None => self.bind_beside(others, address),
        };
        let socket = socket.and_then(|socket| TcpListener::from_std(socket.into()));
        let socket = Arc::new(socket.map_err(|cause| ListenError { address, cause })?);
        self.sockets.register(address, &socket);
        debug!(%address, "listening");
        let (weak, closing) = (Arc::downgrade(&socket), CancellationToken::new());
        let accepting = self.clone().accept(socket, on_accept, closing.clone());
        let task = self.sockets.accepting.spawn(accepting);
        Ok(Listener { socket: weak, task, closing: closing.drop_guard() })
    }

    fn bind_beside(&self, others: &[&Listener], address: SocketAddr) -> io::Result<Socket> {
        let own = Vec::from_iter(others.iter().filter_map(|other| other.socket.upgrade()));
        let inherited = self.sockets.inherited_on(address.port());
        let own = own.iter().map(|it| SockRef::from(&**it));
        let others = Vec::from_iter(own.chain(inherited.iter().map(SockRef::from)));
        // `SO_REUSEPORT` is on only for this moment. Left on, it would let another process take a
        // share of the probes unnoticed.
        let share = |on| others.iter().try_for_each(|other| other.set_reuse_port(on));
        let socket =
            share(true).and_then(|()| bind(address, !others.is_empty(), self.binds_any_address));
        share(false).and(socket)
    }

    async fn accept(
        self,
        socket: Arc<TcpListener>,
        on_accept: OnAccept,
        closing: CancellationToken,
    ) {
        let mut modes = self.sockets.modes();
        let new_keep_alive = || self.sockets.no_keep_alive.child_token().drop_guard();
        let (mut keep_alive, mut accepting) = (new_keep_alive(), false);
        let turns = Turns::default();
        for count in (1..=PER_TURN).cycle() {
            // Each new connection has a head to parse before it queues for its turn.
            if count == PER_TURN {
                yield_now().await;
            }
            let mode = *modes.borrow_and_update();
            match mode {
                Mode::Serving | Mode::Yielding => accepting = true,
                // Clients that keep a connection alive move on to the instance that serves.
                Mode::Standby => (keep_alive, accepting) = (new_keep_alive(), false),
                Mode::Closed => break,
            }
            let accepted = tokio::select! {
                biased;
                () = closing.cancelled() => return,
                _ = modes.changed() => continue,
                accepted = socket.accept(), if accepting => accepted,
            };
            match accepted.and_then(|(stream, peer)| prepare(stream, peer)) {
                Ok((stream, info)) => {
                    on_accept(stream, info, turns.clone(), keep_alive.token().clone()).await
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => self.recover(&error).await,
            }
        }
        // Closing the socket would reset the connections that are queued on it.
        for _ in (0..BACKLOG).take_while(|_| accepting) {
            match accept_queued(&socket) {
                Ok((stream, info)) => {
                    on_accept(stream, info, turns.clone(), keep_alive.token().clone()).await
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => {}
            }
        }
    }

    async fn recover(&self, error: &io::Error) {
        let errno = error.raw_os_error().map(Errno::from_raw);
        let out_of_files = matches!(errno, Some(Errno::EMFILE | Errno::ENFILE));
        if self.warnings.admits() {
            warn!("cannot accept a connection, and will keep trying: {error}{}", remedy(error));
        }
        // The pause comes first, so that the connection accepted last gets its answer.
        sleep(ACCEPT_PAUSE).await;
        if out_of_files {
            self.pool.evict_half();
            sleep(ACCEPT_PAUSE).await;
        }
    }
}

/// An open port. When it is dropped the port closes, and its connections finish their request.
pub(super) struct Listener {
    socket: Weak<TcpListener>,
    task: JoinHandle<()>,
    closing: DropGuard,
}

impl Listener {
    /// Closes the port as a drop does, and returns when the address is free again.
    pub(super) async fn close(self) {
        drop(self.closing);
        // A task that panicked has also dropped the socket.
        let _ = self.task.await;
    }
}

fn bind(address: SocketAddr, overlapping: bool, freebind: bool) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // The connections of an earlier process may still be in TIME_WAIT.
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(overlapping)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
        // A new address cannot otherwise be bound until duplicate address detection has ended.
        socket.set_freebind_v6(true)?;
    } else if freebind {
        socket.set_freebind_v4(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    socket.set_reuse_port(false)?;
    Ok(socket)
}

/// Asks the kernel, which may know of a connection that the runtime has not noticed yet.
fn accept_queued(socket: &TcpListener) -> io::Result<(TcpStream, ConnectInfo)> {
    let (stream, _) = SockRef::from(socket).accept()?;
    stream.set_nonblocking(true)?;
    let stream = TcpStream::from_std(stream.into())?;
    let peer = stream.peer_addr()?;
    prepare(stream, peer)
}

fn prepare(stream: TcpStream, peer: SocketAddr) -> io::Result<(TcpStream, ConnectInfo)> {
    stream.set_nodelay(true)?;
    let local = stream.local_addr()?;
    let socket = SockRef::from(&stream);
    let original =
        if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() };
    let original = original.ok().and_then(|address| address.as_socket()).unwrap_or(local);
    Ok((stream, ConnectInfo { peer, local, original }))
}

/// Returns the limit now in force.
fn raise_file_limit() -> nix::Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard))
}
