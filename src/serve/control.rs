//! The control socket: HTTP on an abstract Unix socket, which reaches one instance where a port
//! would reach whichever serves it. Any process in the network namespace may ask; nothing changes.

use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::os::unix::net;
use std::time::Duration;

use socket2::Socket;
use tokio::net::UnixListener;
use tokio::time::sleep;
use tracing::debug;

use crate::http::{Handler, Server};

const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// Serves until the process ends, through a hand-over and a shutdown.
pub(crate) async fn serve(
    socket: Socket,
    server: Server,
    handler: impl Handler,
) -> anyhow::Result<Infallible> {
    let listener = UnixListener::from_std(net::UnixListener::from(OwnedFd::from(socket)))?;
    loop {
        match listener.accept().await {
            Ok((stream, _)) => server.serve_local(stream, handler.clone()).await,
            Err(error) => {
                debug!("cannot accept on the control socket: {error}");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}
