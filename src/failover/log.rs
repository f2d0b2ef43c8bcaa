//! Waits until the rules have made a report.

use std::io::{self, ErrorKind};
use std::os::unix::net;

use nix::libc::ENOBUFS;
use sluice_rules::LOG_GROUP;
use tokio::net::UnixDatagram;

/// It is a netlink socket, but only `recv` is called, which is the same for all datagram sockets.
pub(super) struct Log(UnixDatagram);

impl Log {
    pub(super) fn listen() -> anyhow::Result<Self> {
        let socket = net::UnixDatagram::from(sluice_netfilter::log::listen(LOG_GROUP)?);
        socket.set_nonblocking(true)?;
        Ok(Self(UnixDatagram::from_std(socket)?))
    }

    /// Returns when there has been a report since the last call.
    pub(super) async fn next(&self) -> io::Result<()> {
        let mut result = self.0.recv(&mut [0]).await;
        loop {
            match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.raw_os_error() != Some(ENOBUFS) => return Err(error),
                _ => result = self.0.try_recv(&mut [0]),
            }
        }
    }
}
