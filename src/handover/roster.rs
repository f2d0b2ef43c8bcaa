//! Who else runs in this network namespace, in a list that needs `CAP_NET_ADMIN` to get on.
//!
//! Anyone can bind any abstract socket name, and a peer's capabilities cannot be read across PID
//! namespaces. But only `CAP_NET_ADMIN` can join a multicast group of nfnetlink, and
//! `/proc/net/netlink` lists the members by port number. So an instance binds names that contain a
//! random number, and then joins a group that the kernel does not use, with that number as its
//! port. A name is believed only while its number is listed, which ends with the process.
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

/// What a socket is for.
#[derive(Clone, Copy)]
pub(crate) enum Door {
    Handover,
    Caller,
    Control,
}

/// An entry in the roster. Drop it before the sockets that it vouches for.
pub(crate) struct Badge {
    _socket: OwnedFd,
}

impl Id {
    /// Above the process IDs and below the negative numbers, which the kernel hands out as ports.
    pub(crate) fn random() -> Self {
        Self(fastrand::u32(1 << 23..1 << 31))
    }

    pub(crate) fn address(self, door: Door) -> io::Result<SockAddr> {
        let door = match door {
            Door::Handover => "handover",
            Door::Caller => "caller",
            Door::Control => "control",
        };
        SockAddr::unix(format!("\0sluice/{self}/{door}"))
    }

    pub(crate) fn bind(self, door: Door) -> io::Result<Socket> {
        let kind = if matches!(door, Door::Control) { Type::STREAM } else { Type::SEQPACKET };
        let socket = Socket::new(Domain::UNIX, kind.nonblocking(), None)?;
        socket.bind(&self.address(door)?)?;
        Ok(socket)
    }

    /// Vouches for the names with this number, all of which must be bound already.
    pub(crate) fn enrol(self, group: Group) -> io::Result<Badge> {
        let (flags, protocol) = (SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkNetFilter);
        let socket = socket::socket(AddressFamily::Netlink, SockType::Raw, flags, protocol)?;
        socket::bind(socket.as_raw_fd(), &NetlinkAddr::new(self.0, group as u32))?;
        Ok(Badge { _socket: socket })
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
