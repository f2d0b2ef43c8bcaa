//! A connection between two instances: one JSON message a packet, some with sockets attached.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::libc::cmsghdr;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use serde::{Deserialize, Serialize};
use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};

use super::ejections::Ejected;
use super::ramps::Ramping;
use super::registry::{self, Group, Id, Registration, SocketKind};
use crate::state::progress::Versions;

/// The newest protocol that we speak. Each side names its own, and both use the lower. Unknown
/// fields and messages are skipped, so most additions need no new one.
pub(super) const PROTOCOL: u32 = 1;
/// `SCM_MAX_FD`. Another release may send that many.
const MAX_SOCKETS: usize = 253;
const SOCKETS_PER_MESSAGE: usize = 128;
// musl's `sendmsg` refuses more control data than this, so it cannot send `MAX_SOCKETS`.
const _: () = assert!(size_of::<cmsghdr>() + size_of::<[RawFd; SOCKETS_PER_MESSAGE]>() <= 1024);
const MAX_MESSAGE_BYTES: usize = 16 * 1024;

/// Of the instances that have listed the cluster, the one with the greatest rank writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Rank {
    /// Whether the instance is not shutting down.
    pub(super) staying: bool,
    /// When its process started, in clock ticks since boot.
    pub(super) started: u64,
    pub(super) id: u32,
}

/// The messages, in the order of a hand-over. The caller ends its claim by closing the connection.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub(super) enum Message {
    /// To the caller: how far we have followed the cluster.
    Hello { protocol: u32, versions: Versions },
    /// From the caller: stop writing.
    Claim { protocol: u32, rank: Rank },
    /// To the caller: no, and don't ask again until this connection closes.
    Denied { rank: Rank },
    /// To the caller, with listening sockets attached.
    Sockets,
    /// To the caller: some of the endpoints that are in slow start.
    Ramps { ramps: Vec<Ramping> },
    /// To the caller: we have stopped, and have written nothing later than `versions`.
    Granted {
        versions: Versions,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        ejections: Vec<Ejected>,
    },
    /// From the instance that won: the rules are in force, and the ports are served.
    Serving,
    #[serde(other)]
    Unknown,
}

pub(super) struct Link {
    _registration: Option<Registration>,
    /// Of type `SOCK_SEQPACKET`, which the runtime polls like a stream.
    socket: UnixStream,
}

impl Link {
    /// Connects to an instance, and returns `None` if that instance is gone.
    pub(super) fn connect(peer: Id) -> io::Result<Option<Self>> {
        let id = Id::random();
        let socket = id.bind(SocketKind::Caller)?;
        let registration = id.register(Group::Callers)?;
        match socket.connect(&peer.address(SocketKind::Handover)?) {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => return Ok(None),
            other => other?,
        }
        // Any process can bind the name of an instance that has died.
        if !registry::members(Group::Daemons)?.contains(&peer) {
            return Ok(None);
        }
        Ok(Some(Self {
            _registration: Some(registration),
            socket: UnixStream::from_std(OwnedFd::from(socket).into())?,
        }))
    }

    /// Accepts the next connection, and returns `None` if its socket is not in the registry.
    pub(super) async fn accept(listener: &UnixListener) -> io::Result<Option<Self>> {
        let (socket, _) = listener.accept().await?;
        // The address that `accept` returns has lost its abstract name.
        let name = SockRef::from(&socket).peer_addr()?;
        let name = name.as_abstract_namespace();
        let is_named = |id: &Id| {
            id.address(SocketKind::Caller).is_ok_and(|it| it.as_abstract_namespace() == name)
        };
        if name.is_none() || !registry::members(Group::Callers)?.iter().any(is_named) {
            return Ok(None);
        }
        Ok(Some(Self { _registration: None, socket }))
    }

    pub(super) async fn send(&self, message: &Message) -> io::Result<()> {
        self.send_with(message, &[]).await
    }

    pub(super) async fn send_sockets(&self, sockets: Vec<OwnedFd>) -> io::Result<()> {
        for some in sockets.chunks(SOCKETS_PER_MESSAGE) {
            let some = Vec::from_iter(some.iter().map(AsRawFd::as_raw_fd));
            self.send_with(&Message::Sockets, &some).await?;
        }
        Ok(())
    }

    async fn send_with(&self, message: &Message, sockets: &[RawFd]) -> io::Result<()> {
        let bytes = serde_json::to_vec(message)?;
        let send = || {
            let (data, rights) = ([IoSlice::new(&bytes)], [ControlMessage::ScmRights(sockets)]);
            let rights = if sockets.is_empty() { &[][..] } else { &rights };
            Ok(sendmsg::<()>(self.socket.as_raw_fd(), &data, rights, MsgFlags::MSG_NOSIGNAL, None)?)
        };
        self.socket.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    /// The next message that we know. The end of the connection is an error.
    pub(super) async fn receive(&self) -> io::Result<(Message, Vec<OwnedFd>)> {
        loop {
            let (bytes, sockets) =
                self.socket.async_io(Interest::READABLE, || receive(&self.socket)).await?;
            if bytes.is_empty() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            match serde_json::from_slice(&bytes)? {
                Message::Unknown => {}
                message => return Ok((message, sockets)),
            }
        }
    }
}

#[allow(unsafe_code)]
fn receive(socket: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut bytes = vec![0; MAX_MESSAGE_BYTES];
    let mut control = nix::cmsg_space!([RawFd; MAX_SOCKETS]);
    let (mut data, flags) = ([IoSliceMut::new(&mut bytes)], MsgFlags::MSG_CMSG_CLOEXEC);
    let packet = recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut control), flags)?;
    let mut sockets = Vec::new();
    for attachment in packet.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = attachment {
            // SAFETY: the kernel has just made these descriptors, and nothing else knows them.
            sockets.extend(received.into_iter().map(|it| unsafe { OwnedFd::from_raw_fd(it) }));
        }
    }
    let length = packet.bytes;
    bytes.truncate(length);
    Ok((bytes, sockets))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn protocol_1_keeps_its_form_and_skips_additions() {
        let rank = Rank { staying: true, started: 5, id: 9 };
        let versions = || Versions::from([("services".into(), 7)]);
        let read = |text: &str| serde_json::from_str::<Message>(text).unwrap();
        for (message, text) in [
            (
                Message::Hello { protocol: 1, versions: versions() },
                r#"{"type":"hello","protocol":1,"versions":{"services":7}}"#,
            ),
            (
                Message::Claim { protocol: 1, rank },
                r#"{"type":"claim","protocol":1,"rank":{"staying":true,"started":5,"id":9}}"#,
            ),
            (
                Message::Denied { rank },
                r#"{"type":"denied","rank":{"staying":true,"started":5,"id":9}}"#,
            ),
            (Message::Sockets, r#"{"type":"sockets"}"#),
            (
                Message::Granted { versions: versions(), ejections: Vec::new() },
                r#"{"type":"granted","versions":{"services":7}}"#,
            ),
            (Message::Serving, r#"{"type":"serving"}"#),
        ] {
            assert_eq!(serde_json::to_string(&message).unwrap(), text);
            assert_eq!(read(&text.replacen('{', r#"{"later":[1],"#, 1)), message);
        }
        assert_eq!(read(r#"{"type":"later","with":1}"#), Message::Unknown);
    }
}
