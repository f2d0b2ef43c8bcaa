//! Finds the daemon of this container, and sends requests to its control socket.

use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, bail};
use http::StatusCode;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use socket2::{Domain, Socket, Type};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::handover::registry::{self, Group, Id, SocketKind};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Requests `path` from the daemon `pid`, or else from the daemon of this container. Returns the
/// status and the body.
pub(super) async fn get(pid: Option<i32>, path: &str) -> anyhow::Result<(StatusCode, String)> {
    let stream = UnixStream::from_std(find(pid)?.into())?;
    // A status can list every Service, so its size has no limit.
    let response =
        timeout(TIMEOUT, crate::http::get_on(stream, "localhost", path, usize::MAX)).await;
    let Ok(response) = response else {
        bail!(
            "the daemon has not answered within {TIMEOUT:?}; check whether it is frozen or starved of CPU"
        )
    };
    let (head, body) = response.context("the daemon does not answer")?.into_parts();
    Ok((head.status, String::from_utf8(body.into())?))
}

/// The daemon's process ID, if it has the same user and mounts as this process. The flags of any
/// other process cannot be trusted, because a kubeconfig can run a program.
pub(crate) fn own_daemon() -> Option<i32> {
    let daemon = getsockopt(&find(None).ok()?, sockopt::PeerCredentials).ok()?;
    (daemon.uid() == geteuid().as_raw() && has_our_mounts(daemon.pid())).then_some(daemon.pid())
}

fn find(wanted: Option<i32>) -> anyhow::Result<Socket> {
    let daemons = registry::members(Group::Daemons)?.into_iter().filter_map(|id| connect(id).ok());
    // The kernel gives 0 for a process outside our PID namespace.
    let mut found = Vec::from_iter(
        daemons.filter(|&(pid, _)| pid != 0 && wanted.is_none_or(|wanted| wanted == pid)),
    );
    // Under `hostPID` all are visible, but each container still has its own mounts.
    let is_ours = |&(pid, _): &(i32, Socket)| has_our_mounts(pid);
    if found.iter().any(is_ours) {
        found.retain(is_ours);
    }
    if found.len() > 1 {
        let pids = Vec::from_iter(found.iter().map(|(pid, _)| pid));
        bail!("several daemons run here, as processes {pids:?}; choose one with --pid");
    }
    let (_, daemon) = found.pop().context(
        "no daemon is running here; run this in sluice's own container, or on its node with --pid",
    )?;
    Ok(daemon)
}

fn has_our_mounts(pid: i32) -> bool {
    let mounts = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    mounts(&pid.to_string()) == mounts("self")
}

fn connect(id: Id) -> io::Result<(i32, Socket)> {
    // A blocking connect would hang on a frozen instance whose backlog is full.
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&id.address(SocketKind::Control)?)?;
    Ok((getsockopt(&socket, sockopt::PeerCredentials)?.pid(), socket))
}
