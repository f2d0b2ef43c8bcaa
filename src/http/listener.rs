//! Listening sockets: the one place where they are made, and the loop that accepts from them.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;
use sluice_model::Family;
use socket2::{Domain, SockRef, Socket, Type};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::{debug, warn};

use super::connection::{TIMEOUTS, serve};
use super::pool::Pool;
use super::{Ends, Handler};

/// Over all ports together.
const CONNECTIONS: u64 = 1024;
const BACKLOG: i32 = 4096;
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The address that stands for all of a family's.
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
    address: SocketAddr,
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

/// Opens ports. They share one cap on connections, as do those of its clones.
#[derive(Clone)]
pub(crate) struct Server {
    pool: Pool,
    last_warning: Arc<Mutex<Option<Instant>>>,
}

impl Server {
    /// Also raises the process's limit on open files: each health port takes one for each address.
    pub(crate) fn new() -> Self {
        // Clients must leave descriptors for the watches and for netlink.
        let capacity = raise_file_limit().map_or(CONNECTIONS, |files| files / 4);
        let pool = Pool::new(capacity.clamp(1, CONNECTIONS) as usize);
        Self { pool, last_warning: Arc::default() }
    }

    /// Serves `address`, in its own family alone.
    pub(crate) fn listen(
        &self,
        address: SocketAddr,
        handler: impl Handler,
    ) -> Result<Listener, ListenError> {
        self.listen_beside(&[], address, handler)
    }

    /// Serves `address` although it overlaps with our `others`, as a wildcard does with every
    /// address on its port. The kernel gives each connection to the closest match.
    pub(crate) fn listen_beside(
        &self,
        others: &[&Listener],
        address: SocketAddr,
        handler: impl Handler,
    ) -> Result<Listener, ListenError> {
        let pool = self.pool.clone();
        self.open(others, address, move |stream, ends, closing| {
            let (pool, handler) = (pool.clone(), handler.clone());
            async move {
                let seat = pool.admit().await;
                tokio::spawn(serve(stream, ends, handler, seat, closing, TIMEOUTS));
            }
        })
    }

    /// Gives each connection to `admit`, with a token that is cancelled when the port closes. The
    /// next is accepted when that has finished.
    pub(crate) fn open<Admitted: Future<Output = ()> + Send + 'static>(
        &self,
        others: &[&Listener],
        address: SocketAddr,
        admit: impl Fn(TcpStream, Ends, CancellationToken) -> Admitted + Send + 'static,
    ) -> Result<Listener, ListenError> {
        // `SO_REUSEPORT` is on only for this moment. Left on, it would let another process take a
        // share of the probes unnoticed.
        let share = |on| {
            others.iter().try_for_each(|other| SockRef::from(&*other.socket).set_reuse_port(on))
        };
        let socket = share(true).and_then(|()| bind(address, !others.is_empty()));
        let socket = share(false).and(socket).map_err(|cause| ListenError { address, cause })?;
        let socket = Arc::new(socket);
        debug!(%address, "listening");
        let closing = CancellationToken::new();
        let task = tokio::spawn(self.clone().accept(socket.clone(), admit, closing.clone()));
        Ok(Listener { socket, task, closing: closing.drop_guard() })
    }

    async fn accept<Admitted: Future<Output = ()>>(
        self,
        socket: Arc<TcpListener>,
        admit: impl Fn(TcpStream, Ends, CancellationToken) -> Admitted,
        closing: CancellationToken,
    ) {
        while let Some(accepted) = closing.run_until_cancelled(socket.accept()).await {
            match accepted.and_then(|(stream, peer)| prepare(stream, peer)) {
                Ok((stream, ends)) => {
                    let admitted = admit(stream, ends, closing.clone());
                    admitted.await;
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => self.recover(&error).await,
            }
        }
    }

    async fn recover(&self, error: &io::Error) {
        let errno = error.raw_os_error().map(Errno::from_raw);
        let out_of_files = matches!(errno, Some(Errno::EMFILE | Errno::ENFILE));
        if self.may_warn() {
            warn!("cannot accept a connection, and will keep trying: {error}{}", remedy(error));
        }
        // The pause comes first, so that the connection accepted last gets its answer.
        sleep(ACCEPT_PAUSE).await;
        if out_of_files {
            self.pool.evict_half();
            sleep(ACCEPT_PAUSE).await;
        }
    }

    fn may_warn(&self) -> bool {
        let mut last = self.last_warning.lock();
        let due = last.is_none_or(|last| last.elapsed() >= WARNING_INTERVAL);
        if due {
            *last = Some(Instant::now());
        }
        due
    }
}

/// An open port. When it is dropped the port closes, and its connections finish their request.
pub(crate) struct Listener {
    socket: Arc<TcpListener>,
    task: JoinHandle<()>,
    closing: DropGuard,
}

impl Listener {
    /// Like dropping it, but the address is free again on return.
    pub(crate) async fn close(self) {
        drop(self.closing);
        // A task that panicked has let go of the socket too.
        let _ = self.task.await;
    }
}

fn bind(address: SocketAddr, overlapping: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    // The connections of an earlier process may still be in TIME_WAIT.
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(overlapping)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
        // A new address cannot otherwise be bound until duplicate address detection has ended.
        socket.set_freebind_v6(true)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    socket.set_reuse_port(false)?;
    TcpListener::from_std(socket.into())
}

fn prepare(stream: TcpStream, peer: SocketAddr) -> io::Result<(TcpStream, Ends)> {
    stream.set_nodelay(true)?;
    let local = stream.local_addr()?;
    Ok((stream, Ends { peer, local }))
}

/// Returns the limit now in force.
fn raise_file_limit() -> nix::Result<u64> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard))
}
