//! A blocking nfnetlink socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_DUMP_INTR};
use netlink_sys::protocols::NETLINK_NETFILTER;
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, getsockopt, recv, sockopt};

use crate::wire::{Header, Message, Writer, messages};
use crate::{Error, buffer};

/// `NLMSG_ERROR`, which with a code of 0 is an acknowledgement.
const ERROR: u16 = 2;
/// `NLMSG_DONE`.
const DONE: u16 = 3;
/// A dump comes in pieces of at most 32 KiB, and no single message of ours is over 64 KiB.
const RECEIVE_BUFFER: usize = 128 * 1024;
/// The kernel refuses a datagram that comes closer than this to the size of the send buffer.
const SEND_OVERHEAD: usize = 32;

#[derive(Debug)]
pub(crate) struct Socket {
    socket: netlink_sys::Socket,
    buffer: Vec<u8>,
}

/// How a dump ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dump {
    Consistent,
    /// A commit happened during the dump, so items may be missing or repeated.
    Interrupted,
}

impl Socket {
    pub(crate) fn open() -> Result<Self, Error> {
        Self::open_to(NETLINK_NETFILTER)
    }

    /// For another netlink protocol whose messages have the same framing.
    pub(crate) fn open_to(protocol: isize) -> Result<Self, Error> {
        let mut socket = netlink_sys::Socket::new(protocol)?;
        socket.bind_auto()?;
        // Otherwise each error carries a copy of its request, and a few fill the receive buffer.
        socket.set_cap_ack(true)?;
        Ok(Self { socket, buffer: vec![0; RECEIVE_BUFFER] })
    }

    /// Asks for a send buffer that takes `wanted` bytes at once, and returns how many it does take.
    pub(crate) fn grow_send_buffer(&self, wanted: usize) -> Result<usize, Error> {
        buffer::grow_send(&self.socket, wanted)?;
        Ok(getsockopt(&self.socket, sockopt::SndBuf)?.saturating_sub(SEND_OVERHEAD).min(wanted))
    }

    /// Asks for a receive buffer of `wanted` bytes.
    pub(crate) fn grow_receive_buffer(&self, wanted: usize) -> Result<(), Error> {
        Ok(buffer::grow_receive(&self.socket, wanted)?)
    }

    /// The socket's netlink port, which the kernel puts in the notifications of its commits.
    pub(crate) fn port(&self) -> Result<u32, Error> {
        let mut address = netlink_sys::SocketAddr::new(0, 0);
        self.socket.get_address(&mut address)?;
        Ok(address.port_number())
    }

    pub(crate) fn subscribe(&self, group: u32, on: bool) -> Result<(), Error> {
        Ok(if on { self.socket.add_membership(group) } else { self.socket.drop_membership(group) }?)
    }

    /// Passes on the messages that are waiting.
    pub(crate) fn drain(&mut self, mut each: impl FnMut(Message<'_>)) -> Result<(), Error> {
        loop {
            match self.receive(MsgFlags::MSG_DONTWAIT) {
                Ok(datagram) => messages(datagram).try_for_each(|it| it.map(&mut each))?,
                Err(Errno::EAGAIN) => return Ok(()),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Sends requests of which the last asks for an acknowledgement, and returns the sequence
    /// number and reason of the first that was refused.
    pub(crate) fn transact(&mut self, requests: &[u8]) -> Result<Option<(u32, Errno)>, Error> {
        self.send(requests)?;
        // The kernel does the work inside the call above, so all its replies are already queued.
        let (mut acknowledged, mut refusal) = (false, None);
        loop {
            let datagram = match self.receive(MsgFlags::MSG_DONTWAIT) {
                Ok(datagram) => datagram,
                Err(Errno::EAGAIN) => break,
                // There were more refusals than the buffer holds. The first ones can still be read.
                Err(Errno::ENOBUFS) => continue,
                Err(errno) => return Err(errno.into()),
            };
            for message in messages(datagram) {
                let message = message?;
                match (message.kind, message.code()?) {
                    (ERROR, 0) => acknowledged = true,
                    (ERROR, code) => refusal = refusal.or(Some((message.sequence, errno(code)))),
                    _ => {}
                }
            }
        }
        if refusal.is_none() && !acknowledged {
            return Err(io::Error::other("the kernel's acknowledgement was lost").into());
        }
        Ok(refusal)
    }

    /// Sends requests for single objects, and passes on those that exist. All replies must fit the
    /// receive buffer. `request` names them in an error.
    pub(crate) fn look_up(
        &mut self,
        request: &str,
        requests: &[u8],
        mut each: impl FnMut(Message<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.send(requests)?;
        // All replies are read, so that none is mistaken for the reply to a later request.
        let mut outcome = Ok(());
        loop {
            let datagram = match self.receive(MsgFlags::MSG_DONTWAIT) {
                Ok(datagram) => datagram,
                Err(Errno::EAGAIN) => return outcome,
                Err(Errno::ENOBUFS) => {
                    outcome = Err(Errno::ENOBUFS.into());
                    continue;
                }
                Err(errno) => return Err(errno.into()),
            };
            for message in messages(datagram) {
                let message = message?;
                outcome = outcome.and_then(|()| match (message.kind, errno(message.code()?)) {
                    (ERROR, Errno::ENOENT) => Ok(()),
                    (ERROR, errno) => Err(Error::Refused { request: request.to_owned(), errno }),
                    _ => each(message),
                });
            }
        }
    }

    /// Asks for a dump and passes on each of its messages. `request` names it in an error.
    pub(crate) fn dump(
        &mut self,
        request: &str,
        header: Header,
        filter: impl FnOnce(&mut Writer),
        each: impl FnMut(Message<'_>) -> Result<(), Error>,
    ) -> Result<Dump, Error> {
        self.exchange(request, Header { flags: NLM_F_DUMP, ..header }, filter, each)
    }

    /// Sends a request that asks for a dump or an acknowledgement, and passes on each reply.
    pub(crate) fn exchange(
        &mut self,
        request: &str,
        header: Header,
        attributes: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Message<'_>) -> Result<(), Error>,
    ) -> Result<Dump, Error> {
        let mut out = Writer::default();
        out.message(header, attributes);
        self.send(&out.bytes)?;
        // A socket runs one dump at a time, so this one is read to its end even if `each` fails.
        let mut outcome = Ok(Dump::Consistent);
        loop {
            for message in messages(self.receive(MsgFlags::empty())?) {
                let message = message?;
                if message.flags & NLM_F_DUMP_INTR != 0 {
                    outcome = outcome.and(Ok(Dump::Interrupted));
                }
                if matches!(message.kind, DONE | ERROR) {
                    return match message.code()? {
                        0 => outcome,
                        code => {
                            Err(Error::Refused { request: request.to_owned(), errno: errno(code) })
                        }
                    };
                }
                outcome = outcome.and_then(|so_far| each(message).map(|()| so_far));
            }
        }
    }

    fn send(&self, bytes: &[u8]) -> io::Result<()> {
        self.socket.send(bytes, 0).map(drop)
    }

    fn receive(&mut self, flags: MsgFlags) -> Result<&[u8], Errno> {
        loop {
            match recv(self.socket.as_raw_fd(), &mut self.buffer, flags | MsgFlags::MSG_TRUNC) {
                Ok(length) => return self.buffer.get(..length).ok_or(Errno::EMSGSIZE),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn errno(code: i32) -> Errno {
    Errno::from_raw(code.saturating_neg())
}
