//! What all ports of the process have in common: whether this instance serves them, their
//! listening sockets, and the connections that a shutdown waits for.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use socket2::Socket;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How long an inherited socket waits for a port to ask for it.
const UNCLAIMED_TIMEOUT: Duration = Duration::from_secs(5);

/// This instance's part in serving the ports, which a hand-over changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    /// This instance accepts connections and opens new ports.
    #[default]
    Serving,
    /// Another instance has our sockets, but does not answer yet or may have stopped. This
    /// instance accepts connections, and opens no new port.
    Yielding,
    /// Another instance answers. Our sockets stay open, so that they outlive it if it dies.
    Standby,
    /// The process is shutting down, and no port will open again.
    Closed,
}

#[derive(Default)]
pub(crate) struct Sockets {
    mode: watch::Sender<Mode>,
    open: Mutex<HashMap<SocketAddr, Weak<TcpListener>>>,
    inherited: Mutex<HashMap<SocketAddr, Inherited>>,
    pub(super) no_keep_alive: CancellationToken,
    pub(super) accepting: TaskTracker,
    connections: TaskTracker,
}

struct Inherited {
    socket: Socket,
    expires: Option<Instant>,
}

impl Sockets {
    pub(crate) fn modes(&self) -> watch::Receiver<Mode> {
        self.mode.subscribe()
    }

    pub(super) fn mode(&self) -> Mode {
        *self.mode.borrow()
    }

    /// Whether a new connection to one of our ports may come to this instance.
    pub(crate) fn is_accepting(&self) -> bool {
        matches!(self.mode(), Mode::Serving | Mode::Yielding)
    }

    /// Opens the ports, on inherited sockets where there are any.
    pub(crate) fn serve(self: &Arc<Self>) {
        self.switch(&[Mode::Yielding, Mode::Standby], Mode::Serving);
        self.expire_inherited();
    }

    pub(crate) fn stand_by(&self) {
        self.switch(&[Mode::Serving, Mode::Yielding], Mode::Standby);
    }

    /// Answers again on the sockets that we kept while standing by.
    pub(crate) fn resume(&self) {
        self.switch(&[Mode::Standby], Mode::Yielding);
    }

    /// Copies of all listening sockets, for a successor. No more are opened after this.
    pub(crate) fn export_listeners(&self) -> io::Result<Vec<OwnedFd>> {
        self.switch(&[Mode::Serving], Mode::Yielding);
        let open = Vec::from_iter(self.open.lock().values().filter_map(Weak::upgrade));
        let inherited = self.inherited.lock();
        let inherited = inherited.values().map(|it| it.socket.as_fd());
        open.iter().map(AsFd::as_fd).chain(inherited).map(|it| it.try_clone_to_owned()).collect()
    }

    /// Keeps a predecessor's sockets until [`Self::serve`]. Connections queue on them meanwhile.
    pub(crate) fn inherit(&self, sockets: Vec<OwnedFd>) {
        for socket in sockets.into_iter().map(Socket::from) {
            let address = socket.local_addr().ok().and_then(|it| it.as_socket());
            let is_ours = |it: &_| self.open.lock().get(it).is_some_and(|it| it.strong_count() > 0);
            if let Some(address) = address.filter(|it| !is_ours(it) && self.mode() != Mode::Closed)
            {
                self.inherited.lock().insert(address, Inherited { socket, expires: None });
            }
        }
    }

    /// Starts the timeout after which inherited sockets that no port has asked for are closed.
    pub(crate) fn expire_inherited(self: &Arc<Self>) {
        let (mut inherited, expires) = (self.inherited.lock(), Instant::now() + UNCLAIMED_TIMEOUT);
        if inherited.is_empty() {
            return;
        }
        inherited.values_mut().for_each(|it| it.expires = it.expires.or(Some(expires)));
        let this = self.clone();
        tokio::spawn(async move {
            sleep(UNCLAIMED_TIMEOUT).await;
            this.inherited.lock().retain(|_, it| it.expires.is_none_or(|at| at > expires));
        });
    }

    /// From now on each HTTP connection ends with its next answer.
    pub(crate) fn end_keep_alives(&self) {
        self.no_keep_alive.cancel();
    }

    /// Closes all ports. Open connections go on.
    pub(crate) async fn close(&self) {
        self.mode.send_replace(Mode::Closed);
        self.inherited.lock().clear();
        self.accepting.close();
        self.accepting.wait().await;
        self.connections.close();
    }

    /// Runs a connection that a shutdown waits for.
    pub(crate) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        self.connections.spawn(connection);
    }

    pub(crate) fn connections(&self) -> usize {
        self.connections.len()
    }

    /// Waits for [`Self::close`], and then for the last connection.
    pub(crate) async fn drained(&self) {
        self.connections.wait().await;
    }

    pub(super) fn take_inherited(&self, address: SocketAddr) -> Option<Socket> {
        self.inherited.lock().remove(&address).map(|it| it.socket)
    }

    /// Copies of the inherited sockets of a port, which may be in the way of a new one.
    pub(super) fn inherited_on(&self, port: u16) -> Vec<Socket> {
        let inherited = self.inherited.lock();
        let same = inherited.iter().filter(|(address, _)| address.port() == port);
        same.filter_map(|(_, it)| it.socket.try_clone().ok()).collect()
    }

    pub(super) fn register(&self, address: SocketAddr, socket: &Arc<TcpListener>) {
        let mut open = self.open.lock();
        if open.len() == open.capacity() {
            open.retain(|_, it| it.strong_count() > 0);
        }
        open.insert(address, Arc::downgrade(socket));
    }

    fn switch(&self, from: &[Mode], to: Mode) {
        self.mode.send_if_modified(|mode| {
            let applies = from.contains(mode);
            *mode = if applies { to } else { *mode };
            applies
        });
    }
}
