//! Asks an endpoint whether it accepts connections, without its application seeing one.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt::Priority};
use sluice_failover::{Probe, ProbeOutcome};
use sluice_model::{Backend, FailureCause};
use sluice_rules::PROBE_PRIORITY;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;
use tokio::time::timeout;

pub(super) async fn send(backend: Backend) -> ProbeOutcome {
    let connected =
        timeout(Probe::TIMEOUT, half_open((backend.address, backend.port).into())).await;
    match connected.map(|result| result.map_err(|error| error.raw_os_error().map(Errno::from_raw)))
    {
        Ok(Ok(())) => Ok(()),
        Ok(Err(Some(Errno::ECONNREFUSED))) => Err(FailureCause::Refused),
        // ICMPv6 "administratively prohibited" is EACCES, and a blackhole route is EINVAL.
        Ok(Err(Some(
            Errno::EHOSTUNREACH
            | Errno::ENETUNREACH
            | Errno::EHOSTDOWN
            | Errno::EACCES
            | Errno::EINVAL,
        ))) => Err(FailureCause::Unreachable),
        // Another error, such as a lack of ports, says nothing of the endpoint.
        Ok(Err(_)) | Err(_) => Err(FailureCause::Unanswered),
    }
}

/// Without quick acknowledgements the kernel holds the last packet of the handshake back, and without
/// lingering it then sends a reset instead. So the endpoint never accepts the connection.
async fn half_open(to: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM.nonblocking(), None)?;
    setsockopt(&socket, Priority, &PROBE_PRIORITY.cast_signed())?;
    socket.set_tcp_quickack(false)?;
    socket.set_linger(Some(Duration::ZERO))?;
    TcpSocket::from_std_stream(socket.into()).connect(to).await.map(drop)
}
