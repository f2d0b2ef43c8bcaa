//! Finds the daemon of this container, and asks it.

use std::fs;
use std::io::{self, Read, Write};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;
use socket2::{Domain, Socket, Type};

use crate::handover::roster::{self, Door, Group, Id};

const PATIENCE: Duration = Duration::from_secs(10);

/// The daemon's answer at `path`, which may be that it has found nothing. What it says in refusing
/// becomes the error.
pub(crate) fn ask(pid: Option<i32>, path: &str) -> anyhow::Result<String> {
    let (code, body) = get(find(pid)?, path).context("the daemon does not answer")?;
    ensure!(matches!(code, Some(200 | 404)), "{}", body.trim_end());
    Ok(body)
}

/// The daemon's process, if it has our user and our files. Another's flags are not to be trusted: a
/// kubeconfig can run a program.
pub(crate) fn own_daemon() -> Option<i32> {
    let daemon = getsockopt(&find(None).ok()?, sockopt::PeerCredentials).ok()?;
    (daemon.uid() == geteuid().as_raw() && has_our_mounts(daemon.pid())).then_some(daemon.pid())
}

/// The status, and the body.
pub(super) fn get(mut daemon: Socket, path: &str) -> anyhow::Result<(Option<u16>, String)> {
    daemon.set_nonblocking(false)?;
    daemon.set_read_timeout(Some(PATIENCE))?;
    // Version 1.0 rules out chunks and keep-alive, so the body is all that follows the head.
    daemon.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    match daemon.read_to_string(&mut answer) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            bail!("it has been silent for {PATIENCE:?}; see whether it is frozen or starved of CPU")
        }
        other => other?,
    };
    let (head, body) = answer.split_once("\r\n\r\n").context("it closed the connection")?;
    Ok((head.split(' ').nth(1).and_then(|code| code.parse().ok()), body.into()))
}

pub(super) fn find(wanted: Option<i32>) -> anyhow::Result<Socket> {
    let daemons = roster::members(Group::Daemons)?.into_iter().filter_map(|id| connect(id).ok());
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
        "no daemon is running here; run this in sluice's own container, or on its node with its --pid",
    )?;
    Ok(daemon)
}

fn has_our_mounts(pid: i32) -> bool {
    let mounts = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    mounts(&pid.to_string()) == mounts("self")
}

fn connect(id: Id) -> io::Result<(i32, Socket)> {
    // Not blocking, or another instance that is frozen with a full backlog would hold us up.
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    socket.connect(&id.address(Door::Control)?)?;
    Ok((getsockopt(&socket, sockopt::PeerCredentials)?.pid(), socket))
}
