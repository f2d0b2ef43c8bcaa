//! The instances that run in this network namespace. Registering needs `CAP_NET_ADMIN`.
//!
//! Anyone can bind any abstract socket name, and a peer's capabilities cannot be read across PID
//! namespaces. But only `CAP_NET_ADMIN` can join a multicast group of nfnetlink, and
//! `/proc/net/netlink` lists the members by port number. So an instance binds names that contain a
//! random number, and then joins a group that the kernel does not use, with that number as its
//! port. A name is trusted only while its number is listed, which ends with the process.
//!
//! Every release must keep the groups and the names.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{fmt, fs, io};

use nix::libc::NETLINK_NETFILTER;
use nix::sys::socket::{self, AddressFamily, NetlinkAddr, SockFlag, SockProtocol, SockType};
use socket2::{Domain, SockAddr, Socket, Type};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Group {
    /// One entry for each daemon.
    Daemons = 1 << 30,
    /// One for each connection that a daemon makes to another.
    Callers = 1 << 29,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Id(pub(super) u32);

/// What an instance's Unix socket is for.
#[derive(Clone, Copy)]
pub(crate) enum SocketKind {
    Handover,
    Caller,
    Control,
}

/// An entry in the registry. Drop it before the sockets whose names it authenticates.
pub(crate) struct Registration {
    _socket: OwnedFd,
}

impl Id {
    /// The kernel assigns process IDs and negative numbers as netlink ports, so this avoids both.
    pub(crate) fn random() -> Self {
        Self(fastrand::u32(1 << 23..1 << 31))
    }

    pub(crate) fn address(self, kind: SocketKind) -> io::Result<SockAddr> {
        let name = match kind {
            SocketKind::Handover => "handover",
            SocketKind::Caller => "caller",
            SocketKind::Control => "control",
        };
        SockAddr::unix(format!("\0sluice/{self}/{name}"))
    }

    pub(crate) fn bind(self, kind: SocketKind) -> io::Result<Socket> {
        let r#type =
            if matches!(kind, SocketKind::Control) { Type::STREAM } else { Type::SEQPACKET };
        let socket = Socket::new(Domain::UNIX, r#type.nonblocking(), None)?;
        socket.bind(&self.address(kind)?)?;
        Ok(socket)
    }

    /// Authenticates the socket names with this ID, all of which must be bound already.
    pub(crate) fn register(self, group: Group) -> io::Result<Registration> {
        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkNetFilter);
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(self.0, group as u32))?;
        Ok(Registration { _socket: socket })
    }
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:08x}", self.0)
    }
}

pub(crate) fn members(group: Group) -> io::Result<BTreeSet<Id>> {
    const PATH: &str = "/proc/thread-self/net/netlink";
    let read = || {
        let explain = |it: io::Error| io::Error::new(it.kind(), format!("{PATH}: {it}"));
        fs::read_to_string(PATH).map_err(explain)
    };
    // The file comes a page at a time, and can skip a line if a socket closes in between.
    Ok([read()?, read()?].iter().flat_map(|listing| parse(listing, group)).collect())
}

fn parse(listing: &str, group: Group) -> impl Iterator<Item = Id> {
    listing.lines().filter_map(move |line| {
        let mut fields = line.split_whitespace().skip(1);
        let (protocol, port, groups) = (fields.next()?, fields.next()?, fields.next()?);
        let is_member = protocol.parse() == Ok(NETLINK_NETFILTER)
            && u32::from_str_radix(groups, 16) == Ok(group as u32);
        port.parse().ok().filter(|_| is_member).map(Id)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nfnetlink_sockets_in_that_group_alone_count() {
        let listing = "sk Eth Pid Groups Rmem\n\
                       0 12 7 40000000 0\n0 0 8 40000000 0\n0 12 9 ffffffff 0\n0 12 10 20000000 0";
        assert_eq!(Vec::from_iter(parse(listing, Group::Daemons)), [Id(7)]);
        assert_eq!(Vec::from_iter(parse(listing, Group::Callers)), [Id(10)]);
    }
}
