//! One relayed connection. Each end sees what it would have seen of the other: data, a half-close
//! or a reset.

use std::io;
use std::net::Shutdown;
use std::time::Duration;

use sluice_model::{Backend, Name};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tracing::debug;

use crate::http::ConnectInfo;

/// A close looks like a half-close until something is sent. If the other end then stays silent,
/// these probes find out.
const KEEPALIVE: Duration = Duration::from_secs(15);
const BUFFER: usize = 16 * 1024;

pub(super) async fn relay(
    client: TcpStream,
    info: ConnectInfo,
    service: &Name,
    connecting: impl Future<Output = io::Result<(Backend, TcpStream)>>,
) {
    let ConnectInfo { peer: from, local: to, .. } = info;
    debug!(%service, %from, %to, "relay opened");
    let connected = tokio::select! {
        connected = connecting => connected,
        error = failure(&client) => Err(error),
    };
    let (backend, server) = match connected {
        Ok(connected) => connected,
        Err(error) => {
            reset(&client);
            return debug!(%service, %from, %to, %error, "relay closed");
        }
    };
    match copy_both_ways(&client, server).await {
        Ok((sent, received)) => {
            debug!(%service, %from, %to, %backend, sent, received, "relay closed")
        }
        Err(error) => {
            reset(&client);
            debug!(%service, %from, %to, %backend, %error, "relay closed");
        }
    }
}

/// Makes dropping `stream` reset it, so that its peer cannot take a failure for the end of the data.
pub(super) fn reset(stream: &TcpStream) {
    _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

async fn copy_both_ways(client: &TcpStream, server: TcpStream) -> io::Result<(u64, u64)> {
    server.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
    for stream in [client, &server] {
        SockRef::from(stream).set_tcp_keepalive(&keepalive)?;
    }
    let copying = async { tokio::try_join!(copy(client, &server), copy(&server, client)) };
    // A reset must also be noticed on a side that is not being read: after its half-close, or while
    // the other side takes no more. Copying is first, to pass on what came before the reset.
    let result = tokio::select! {
        biased;
        result = copying => result,
        error = failure(client) => Err(error),
        error = failure(&server) => Err(error),
    };
    result.inspect_err(|_| reset(&server))
}

/// Copies to the end of the data, passes that end on, and returns the number of bytes.
async fn copy(from: &TcpStream, to: &TcpStream) -> io::Result<u64> {
    let (mut buffer, mut total) = (vec![0; BUFFER], 0);
    loop {
        let length = from.async_io(Interest::READABLE, || from.try_read(&mut buffer)).await?;
        if length == 0 {
            return SockRef::from(to).shutdown(Shutdown::Write).map(|()| total);
        }
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            rest = &rest[to.async_io(Interest::WRITABLE, || to.try_write(rest)).await?..];
        }
        total += length as u64;
    }
}

async fn failure(stream: &TcpStream) -> io::Error {
    match stream.ready(Interest::ERROR).await.and_then(|_| stream.take_error()) {
        Ok(Some(error)) | Err(error) => error,
        Ok(None) => io::ErrorKind::ConnectionReset.into(),
    }
}
