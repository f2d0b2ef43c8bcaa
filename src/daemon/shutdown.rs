//! From the first signal to the exit code.

use std::io;
use std::time::Duration;

use anyhow::{Context, bail};
use sluice_model::Family;
use sluice_netfilter::nft::Connection;
use sluice_rules::Precedence;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::http::Sockets;
use crate::node::nftables;
use crate::state::lease::{Role, WriteLease};

/// How long the exit waits for a write that is under way.
const LAST_WRITE: Duration = Duration::from_secs(1);

pub(crate) struct Shutdown {
    signals: [Signal; 2],
    /// Cancelled by the first signal.
    pub(crate) begun: CancellationToken,
    delay: Duration,
    timeout: Duration,
}

impl Shutdown {
    /// Call it early: PID 1 gets no signal for which it has no handler.
    pub(crate) fn new(delay: Duration, timeout: Duration) -> io::Result<Self> {
        let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        Ok(Self { signals, begun: CancellationToken::new(), delay, timeout })
    }

    /// Returns when the process is to exit; with an error if that cuts a connection. The rest of
    /// the daemon must run until then. The ports stay open until `held` has ended.
    pub(crate) async fn run(
        mut self,
        sockets: &Sockets,
        held: impl Future<Output = ()>,
    ) -> anyhow::Result<()> {
        let (delay, limit) = (self.delay, self.timeout);
        self.signal().await;
        self.begun.cancel();
        sockets.end_keep_alives();
        info!(?delay, "stopping; the rules stay");
        let finish = async {
            sleep(delay).await;
            held.await;
            sockets.close().await;
            info!(connections = sockets.connections(), "the ports are closed");
            timeout(limit, sockets.drained()).await.ok().with_context(|| {
                let open = sockets.connections();
                format!("--shutdown-timeout of {limit:?} has passed; connections cut: {open}")
            })
        };
        tokio::select! {
            result = finish => result,
            () = self.signal() => bail!("stopped at once by a second signal"),
        }
    }

    async fn signal(&mut self) {
        let [terminate, interrupt] = &mut self.signals;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Lets the rules of a kube-proxy that may start next come first, unless another instance has taken over.
pub(super) async fn release_precedence(lease: &WriteLease, families: &[Family]) {
    if lease.role() != Role::Writer || !lease.has_written() {
        return;
    }
    _ = timeout(LAST_WRITE, lease.resign(Role::Undecided)).await;
    let release = Vec::from_iter(families.iter().flat_map(|&it| Precedence(it).release()));
    let commit = || nftables::commit(&mut Connection::open()?, &release);
    if let Err(error) = commit() {
        warn!("the rules stay ahead of any kube-proxy's for up to half a minute: {error:#}");
    }
}
