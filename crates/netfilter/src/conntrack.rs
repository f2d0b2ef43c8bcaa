//! The kernel's table of tracked connections.

mod flow;
#[cfg(fuzzing)]
pub mod fuzzing;

use std::net::SocketAddr;

use netlink_packet_core::NLM_F_ACK;
use nix::errno::Errno;

pub use self::flow::Flow;
use self::flow::{
    ANSWERED, MARK, PROTO_DST_PORT, PROTO_NUM, STATUS, TIMEOUT, TUPLE_ORIG, TUPLE_PROTO,
};
use crate::socket::Socket;
use crate::wire::{Header, Message, Writer};
use crate::{Error, Family};

/// `IPCTNL_MSG_CT_*` in `NFNL_SUBSYS_CTNETLINK`.
const NEW: u16 = 0x100;
const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const GET_STATS: u16 = 0x105;

/// `CTA_*`.
const FILTER: u16 = 25;
const STATUS_MASK: u16 = 26;
const STATS_GLOBAL_ENTRIES: u16 = 1;
const FILTER_ORIG_FLAGS: u16 = 1;
const FILTER_FLAG_PROTO_NUM: u32 = 1 << 3;
const FILTER_FLAG_DST_PORT: u32 = 1 << 5;

/// Which flows to list.
///
/// The kernel walks its whole hash table, which all namespaces share, whatever is asked for. A
/// filter saves only the cost of encoding each entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    /// Only this family.
    pub family: Option<Family>,
    /// Only the protocol with this number in the IP header.
    pub protocol: Option<u8>,
    /// Only flows whose first packet was for this port.
    pub port: Option<u16>,
    /// Only flows that are not [answered](Flow::answered).
    pub only_unanswered: bool,
}

impl Filter {
    fn write(self, out: &mut Writer) {
        // The kernel refuses a tuple without a family.
        if let (Some(protocol), Some(_)) = (self.protocol, self.family) {
            out.nest(TUPLE_ORIG, |out| {
                out.nest(TUPLE_PROTO, |out| {
                    out.raw(PROTO_NUM, &[protocol]);
                    self.port.iter().for_each(|it| out.raw(PROTO_DST_PORT, &it.to_be_bytes()));
                })
            });
            // Unlike other numbers, these flags are in the host's byte order.
            let flags = (FILTER_FLAG_PROTO_NUM | self.port.map_or(0, |_| FILTER_FLAG_DST_PORT))
                .to_ne_bytes();
            out.nest(FILTER, |out| out.raw(FILTER_ORIG_FLAGS, &flags));
        }
        if self.only_unanswered {
            out.number(STATUS, 0);
            out.number(STATUS_MASK, ANSWERED);
        }
    }

    fn admits(self, flow: &Flow) -> bool {
        self.family.is_none_or(|family| family == flow.family())
            && self.protocol.is_none_or(|protocol| protocol == flow.protocol)
            && self.port.is_none_or(|port| port == flow.destination.port())
            && !(self.only_unanswered && flow.answered)
    }
}

/// A socket to conntrack, in the network namespace of the thread that opened it.
///
/// It serves one request at a time. To delete flows while they are listed, open two.
#[derive(Debug)]
pub struct Connection(Socket);

impl Connection {
    /// Opens the socket.
    pub fn open() -> Result<Self, Error> {
        Socket::open().map(Self)
    }

    /// The number of entries in this namespace. The kernel answers without walking the table.
    pub fn count(&mut self) -> Result<u32, Error> {
        let header = Header { kind: GET_STATS, flags: NLM_F_ACK, ..Header::default() };
        let mut count = None;
        let read = |reply: Message<'_>| {
            count = reply.attributes().number(STATS_GLOBAL_ENTRIES);
            Ok(())
        };
        self.0.exchange("count conntrack entries", header, |_| {}, read)?;
        count.ok_or(Error::Malformed)
    }

    /// Passes each flow that `filter` admits to `each`, as it arrives. A flow that is created or
    /// deleted during the listing may be left out, and any flow may come twice.
    pub fn list(
        &mut self,
        filter: Filter,
        mut each: impl FnMut(&Flow) -> Result<(), Error>,
    ) -> Result<(), Error> {
        const REQUEST: &str = "list conntrack entries";
        let family = filter.family.map_or(0, |family| family as u8);
        let header = Header { kind: GET, family, ..Header::default() };
        // Kernels ignore the protocol filter before 5.8, and the status filter before 5.15.
        let mut admit = |message: Message<'_>| match Flow::read(message.attributes()) {
            Some(flow) if filter.admits(&flow) => each(&flow),
            _ => Ok(()),
        };
        match self.0.dump(REQUEST, header, |out| filter.write(out), &mut admit) {
            Err(Error::Refused { errno: Errno::EINVAL | Errno::EOPNOTSUPP, .. }) => {
                self.0.dump(REQUEST, header, |_| {}, admit)
            }
            result => result,
        }
        .map(drop)
    }

    /// The present state of a flow, or `None` if it has ended.
    pub fn refresh(&mut self, flow: &Flow) -> Result<Option<Flow>, Error> {
        let mut found = None;
        self.address("read a conntrack entry", GET, flow, None, |reply| {
            found = Flow::read(reply.attributes());
        })?;
        Ok(found.filter(|found| found.is_same_entry(flow)))
    }

    /// The flow whose first packet had these addresses, in the default zone.
    pub fn find(
        &mut self,
        protocol: u8,
        source: SocketAddr,
        destination: SocketAddr,
    ) -> Result<Option<Flow>, Error> {
        let family = if source.is_ipv4() { Family::Ip } else { Family::Ip6 };
        let header =
            Header { kind: GET, flags: NLM_F_ACK, family: family as u8, ..Header::default() };
        let mut found = None;
        let read = |reply: Message<'_>| {
            found = Flow::read(reply.attributes());
            Ok(())
        };
        let write = |out: &mut Writer| flow::write_tuple(protocol, source, destination, out);
        match self.0.exchange("read a conntrack entry", header, write, read) {
            Err(Error::Refused { errno: Errno::ENOENT, .. }) => Ok(None),
            result => result.map(|_| found),
        }
    }

    /// Deletes a flow, but not a later one with the same addresses. Returns `false` if it had
    /// ended.
    pub fn delete(&mut self, flow: &Flow) -> Result<bool, Error> {
        match self.address("delete a conntrack entry", DELETE, flow, None, |_| {}) {
            // Older kernels refuse to delete an entry that is offloaded.
            Err(Error::Refused { errno: Errno::EBUSY, .. }) => self.expire(flow),
            result => result,
        }
    }

    /// Ends a flow by taking away the time that it has left. Returns `false` if it had ended.
    pub fn expire(&mut self, flow: &Flow) -> Result<bool, Error> {
        // The kernel removes an expired entry when a look-up meets it.
        Ok(self.update("expire a conntrack entry", flow, (TIMEOUT, 0))?
            && self.refresh(flow)?.is_none())
    }

    /// Replaces a flow's conntrack mark. Returns `false` if the flow had ended.
    pub fn mark(&mut self, flow: &Flow, mark: u32) -> Result<bool, Error> {
        self.update("mark a conntrack entry", flow, (MARK, mark))
    }

    fn update(&mut self, request: &str, flow: &Flow, attribute: (u16, u32)) -> Result<bool, Error> {
        // An update ignores the id, so the entry is checked first. Without `NLM_F_CREATE`, an
        // update creates no entry.
        Ok(self.refresh(flow)?.is_some()
            && self.address(request, NEW, flow, Some(attribute), |_| {})?)
    }

    /// Sends a request about one entry, and returns whether the entry exists.
    fn address(
        &mut self,
        request: &str,
        kind: u16,
        flow: &Flow,
        attribute: Option<(u16, u32)>,
        mut reply: impl FnMut(Message<'_>),
    ) -> Result<bool, Error> {
        let family = flow.family() as u8;
        let header = Header { kind, flags: NLM_F_ACK, family, ..Header::default() };
        let each = |message: Message<'_>| {
            reply(message);
            Ok(())
        };
        let write = |out: &mut Writer| {
            flow.write_key(out);
            attribute.into_iter().for_each(|(kind, value)| out.number(kind, value));
        };
        match self.0.exchange(request, header, write, each) {
            Err(Error::Refused { errno: Errno::ENOENT, .. }) => Ok(false),
            result => result.map(|_| true),
        }
    }
}
