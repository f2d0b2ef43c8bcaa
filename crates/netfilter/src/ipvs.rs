//! Reading and removing the virtual servers of IPVS, over generic netlink.
//!
//! Attribute numbers are those of `linux/ip_vs.h`. All numbers but ports are in the host's order.

use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{NLM_F_ACK, NLM_F_DUMP};
use netlink_sys::protocols::NETLINK_GENERIC;
use nix::errno::Errno;

use crate::socket::Socket;
use crate::wire::{Attributes, Header, Writer};
use crate::{Error, Family};

/// `GENL_ID_CTRL`, `CTRL_CMD_GETFAMILY` and `CTRL_ATTR_*`.
const CONTROLLER: u16 = 16;
const GET_FAMILY: u8 = 3;
const FAMILY_ID: u16 = 1;
const FAMILY_NAME: u16 = 2;

/// `IPVS_CMD_*`.
const SET_SERVICE: u8 = 2;
const DEL_SERVICE: u8 = 3;
const GET_SERVICE: u8 = 4;
const GET_DEST: u8 = 8;

/// `IPVS_CMD_ATTR_*`, `IPVS_SVC_ATTR_*` and `IPVS_DEST_ATTR_*`.
const SERVICE: u16 = 1;
const DEST: u16 = 2;
const AF: u16 = 1;
const PROTOCOL: u16 = 2;
const ADDR: u16 = 3;
const PORT: u16 = 4;
const SCHED_NAME: u16 = 6;
const FLAGS: u16 = 7;
const TIMEOUT: u16 = 8;
const NETMASK: u16 = 9;
const ACTIVE_CONNS: u16 = 7;
const INACT_CONNS: u16 = 8;

/// `IP_VS_SVC_F_PERSISTENT`.
const PERSISTENT: u32 = 1;
const NO_SCHEDULER: &str = "none";

/// A virtual server that is known by its address, and not by a firewall mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VirtualServer {
    /// The protocol's number in the IP header.
    pub protocol: u8,
    /// What clients connect to.
    pub address: SocketAddr,
    /// Whether it has a scheduler, and so takes new connections.
    pub is_scheduling: bool,
}

impl VirtualServer {
    fn read(service: Attributes<'_>) -> Option<Self> {
        let number = |kind| service.fixed(kind).map(u16::from_ne_bytes);
        let octets = service.fixed::<16>(ADDR)?;
        let ip = match number(AF)? == Family::Ip as u16 {
            true => IpAddr::from(*octets.first_chunk::<4>()?),
            false => IpAddr::from(octets),
        };
        Some(Self {
            protocol: number(PROTOCOL)?.try_into().ok()?,
            address: SocketAddr::new(ip, u16::from_be_bytes(service.fixed(PORT)?)),
            is_scheduling: service.text(SCHED_NAME)? != NO_SCHEDULER,
        })
    }

    fn write_key(self, out: &mut Writer) {
        let mut octets = [0; 16];
        let family = match self.address.ip() {
            IpAddr::V4(ip) => {
                octets[..4].copy_from_slice(&ip.octets());
                Family::Ip
            }
            IpAddr::V6(ip) => {
                octets = ip.octets();
                Family::Ip6
            }
        };
        out.raw(AF, &(family as u16).to_ne_bytes());
        out.raw(PROTOCOL, &u16::from(self.protocol).to_ne_bytes());
        out.raw(ADDR, &octets);
        out.raw(PORT, &self.address.port().to_be_bytes());
    }
}

/// A socket to IPVS, in the network namespace of the thread that opened it.
#[derive(Debug)]
pub struct Connection {
    socket: Socket,
    /// The number that the kernel has given to the IPVS family of messages.
    kind: u16,
}

impl Connection {
    /// `None` if the kernel has no IPVS. If it has a module for that, it loads it.
    pub fn open() -> Result<Option<Self>, Error> {
        let (mut socket, mut kind) = (Socket::open_to(NETLINK_GENERIC)?, None);
        let header = header(CONTROLLER, GET_FAMILY, NLM_F_ACK);
        let name = |out: &mut Writer| out.text(FAMILY_NAME, "IPVS");
        let result = socket.exchange("find IPVS", header, name, |reply| {
            kind = reply.attributes().fixed(FAMILY_ID).map(u16::from_ne_bytes);
            Ok(())
        });
        match result {
            Err(Error::Refused { errno: Errno::ENOENT, .. }) => Ok(None),
            Err(error) => Err(error),
            Ok(_) => Ok(Some(Self { socket, kind: kind.ok_or(Error::Malformed)? })),
        }
    }

    /// Those of all programs.
    pub fn virtual_servers(&mut self) -> Result<Vec<VirtualServer>, Error> {
        let (header, mut servers) = (header(self.kind, GET_SERVICE, NLM_F_DUMP), Vec::new());
        self.socket.exchange(
            "list the virtual servers of IPVS",
            header,
            |_| {},
            |reply| {
                servers.extend(reply.attributes().nested(SERVICE).and_then(VirtualServer::read));
                Ok(())
            },
        )?;
        Ok(servers)
    }

    /// Whether IPVS holds a connection of `server`. An inactive one counts, since it may be a
    /// handshake, a half-closed connection or a UDP flow.
    pub fn has_connections(&mut self, server: VirtualServer) -> Result<bool, Error> {
        let mut has_any = false;
        let read = |reply: Attributes<'_>| {
            let real_server = reply.nested(DEST).ok_or(Error::Malformed)?;
            for kind in [ACTIVE_CONNS, INACT_CONNS] {
                has_any |= real_server.fixed(kind).ok_or(Error::Malformed)? != [0; 4];
            }
            Ok(())
        };
        self.ask("read", GET_DEST, server, |_| {}, read)?;
        Ok(has_any)
    }

    /// Makes `server` refuse new connections and keep those that it has. It loses its scheduler, and
    /// its persistence, by which a known client would get past the scheduler.
    pub fn stop_scheduling(&mut self, server: VirtualServer) -> Result<(), Error> {
        // IPv6 has a prefix length in place of the mask.
        let whole_address: u32 = if server.address.is_ipv4() { u32::MAX } else { 128 };
        let settings = |out: &mut Writer| {
            out.text(SCHED_NAME, NO_SCHEDULER);
            // The new values, and the flags to which they apply.
            out.raw(FLAGS, [0, PERSISTENT].map(u32::to_ne_bytes).as_flattened());
            out.raw(TIMEOUT, &[0; 4]);
            out.raw(NETMASK, &whole_address.to_ne_bytes());
        };
        self.ask("change", SET_SERVICE, server, settings, |_| Ok(()))
    }

    /// Removes `server` with its real servers, which ends its connections.
    pub fn delete(&mut self, server: VirtualServer) -> Result<(), Error> {
        self.ask("delete", DEL_SERVICE, server, |_| {}, |_| Ok(()))
    }

    fn ask(
        &mut self,
        verb: &str,
        command: u8,
        server: VirtualServer,
        settings: impl FnOnce(&mut Writer),
        mut each: impl FnMut(Attributes<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let flags = if command == GET_DEST { NLM_F_DUMP } else { NLM_F_ACK };
        let write = |out: &mut Writer| {
            out.nest(SERVICE, |out| {
                server.write_key(out);
                settings(out);
            });
        };
        let request = format!("{verb} the virtual server {}", server.address);
        let header = header(self.kind, command, flags);
        match self.socket.exchange(&request, header, write, |reply| each(reply.attributes())) {
            // Another program has just deleted it.
            Err(Error::Refused { errno: Errno::ESRCH, .. }) => Ok(()),
            result => result.map(drop),
        }
    }
}

/// `struct genlmsghdr` has the size of `struct nfgenmsg`, with the command in place of the family.
fn header(kind: u16, command: u8, flags: u16) -> Header {
    Header { kind, flags, family: command, ..Header::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FWMARK: u16 = 5;

    #[test]
    fn a_virtual_server_is_read_as_it_is_written_unless_it_has_a_firewall_mark() {
        for (address, scheduler) in [("10.96.0.1:443", "rr"), ("[fd00::a]:53", "none")] {
            let address = address.parse().unwrap();
            let server = VirtualServer { protocol: 17, address, is_scheduling: scheduler == "rr" };
            let mut out = Writer::default();
            server.write_key(&mut out);
            out.text(SCHED_NAME, scheduler);
            assert_eq!(VirtualServer::read(Attributes(&out.bytes)), Some(server));
        }
        let mut out = Writer::default();
        out.raw(AF, &2u16.to_ne_bytes());
        out.raw(FWMARK, &7u32.to_ne_bytes());
        out.text(SCHED_NAME, "rr");
        assert_eq!(VirtualServer::read(Attributes(&out.bytes)), None);
    }
}
