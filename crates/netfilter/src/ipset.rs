//! Reading and removing ipsets. Attribute numbers are those of `linux/netfilter/ipset/ip_set.h`.

use std::net::IpAddr;

use netlink_packet_core::{NLA_F_NET_BYTEORDER, NLM_F_ACK, NLM_F_DUMP};
use nix::errno::Errno;

use crate::Error;
use crate::socket::Socket;
use crate::wire::{Attributes, Header, Writer};

/// `IPSET_CMD_*` in `NFNL_SUBSYS_IPSET`.
const DESTROY: u16 = 0x603;
const FLUSH: u16 = 0x604;
const LIST: u16 = 0x607;
const DELETE: u16 = 0x60a;

/// `IPSET_PROTOCOL_MIN`, which every kernel speaks.
const VERSION: u8 = 6;

/// `IPSET_ATTR_*`.
const PROTOCOL: u16 = 1;
const SETNAME: u16 = 2;
const DATA: u16 = 7;
const ADT: u16 = 8;
const DATA_IP: u16 = 1;
const DATA_PORT: u16 = 4;
const DATA_PROTO: u16 = 7;
const IPADDR_IPV4: u16 = 1;
const IPADDR_IPV6: u16 = 2;

/// A member of a set. The set's type decides which parts it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Member {
    /// Its first address.
    pub address: Option<IpAddr>,
    /// The protocol's number in the IP header.
    pub protocol: Option<u8>,
    /// Its port.
    pub port: Option<u16>,
}

impl Member {
    fn read(data: Attributes<'_>) -> Self {
        let address = |ip: Attributes<'_>| {
            (ip.fixed::<4>(IPADDR_IPV4).map(IpAddr::from))
                .or_else(|| ip.fixed::<16>(IPADDR_IPV6).map(IpAddr::from))
        };
        Self {
            address: data.nested(DATA_IP).and_then(address),
            protocol: data.fixed(DATA_PROTO).map(u8::from_be_bytes),
            port: data.fixed(DATA_PORT).map(u16::from_be_bytes),
        }
    }
}

/// A socket to ipset, in the network namespace of the thread that opened it.
///
/// A set that does not exist counts as empty. The first request makes the kernel load its module.
#[derive(Debug)]
pub struct Connection(Socket);

impl Connection {
    /// Opens the socket.
    pub fn open() -> Result<Self, Error> {
        Socket::open().map(Self)
    }

    /// The members of `set`.
    pub fn members(&mut self, set: &str) -> Result<Vec<Member>, Error> {
        let mut members = Vec::new();
        let read = |reply: Attributes<'_>| {
            let items = reply.nested(ADT).unwrap_or_default().iter();
            members.extend(items.map(|data| Member::read(Attributes(data.value()))));
        };
        self.ask("list", LIST, set, |_| {}, read)?;
        Ok(members)
    }

    /// Takes `address` out of a set of type `hash:ip`, if it is there.
    pub fn delete(&mut self, set: &str, address: IpAddr) -> Result<(), Error> {
        let ip = |out: &mut Writer| match address {
            IpAddr::V4(ip) => out.raw(IPADDR_IPV4 | NLA_F_NET_BYTEORDER, &ip.octets()),
            IpAddr::V6(ip) => out.raw(IPADDR_IPV6 | NLA_F_NET_BYTEORDER, &ip.octets()),
        };
        self.ask("change", DELETE, set, |out| out.nest(DATA, |out| out.nest(DATA_IP, ip)), |_| {})
    }

    /// Empties `set`.
    pub fn flush(&mut self, set: &str) -> Result<(), Error> {
        self.ask("empty", FLUSH, set, |_| {}, |_| {})
    }

    /// Removes `set`. Fails with `EBUSY` while a rule refers to it.
    pub fn destroy(&mut self, set: &str) -> Result<(), Error> {
        match self.ask("destroy", DESTROY, set, |_| {}, |_| {}) {
            // `IPSET_ERR_BUSY` lies outside the system's error numbers.
            Err(Error::Refused { request, errno: Errno::UnknownErrno }) => {
                Err(Error::Refused { request, errno: Errno::EBUSY })
            }
            result => result,
        }
    }

    /// Every request names a set, because one without a name would apply to all of them.
    fn ask(
        &mut self,
        verb: &str,
        kind: u16,
        set: &str,
        attributes: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Attributes<'_>),
    ) -> Result<(), Error> {
        let flags = if kind == LIST { NLM_F_DUMP } else { NLM_F_ACK };
        let write = |out: &mut Writer| {
            out.raw(PROTOCOL, &[VERSION]);
            out.text(SETNAME, set);
            attributes(out);
        };
        let header = Header { kind, flags, ..Header::default() };
        let result = self.0.exchange(&format!("{verb} the ipset {set}"), header, write, |reply| {
            each(reply.attributes());
            Ok(())
        });
        match result {
            Err(Error::Refused { errno: Errno::ENOENT, .. }) => Ok(()),
            result => result.map(drop),
        }
    }
}
