//! One conntrack entry.

use std::net::{IpAddr, SocketAddr};

use arrayvec::ArrayVec;

use crate::Family;
use crate::wire::{Attributes, Writer};

/// `CTA_*`.
pub(super) const TUPLE_ORIG: u16 = 1;
const TUPLE_REPLY: u16 = 2;
pub(super) const STATUS: u16 = 3;
const PROTOINFO: u16 = 4;
pub(super) const TIMEOUT: u16 = 7;
pub(super) const MARK: u16 = 8;
const ID: u16 = 12;
const ZONE: u16 = 18;
const TUPLE_IP: u16 = 1;
pub(super) const TUPLE_PROTO: u16 = 2;
const IP_V4_SRC: u16 = 1;
const IP_V4_DST: u16 = 2;
const IP_V6_SRC: u16 = 3;
const IP_V6_DST: u16 = 4;
pub(super) const PROTO_NUM: u16 = 1;
const PROTO_SRC_PORT: u16 = 2;
pub(super) const PROTO_DST_PORT: u16 = 3;
const PROTOINFO_TCP: u16 = 1;
const PROTOINFO_SCTP: u16 = 3;
const PROTOINFO_STATE: u16 = 1;
const PROTOINFO_TCP_FLAGS_ORIGINAL: u16 = 4;

/// `IPS_*`.
const SEEN_REPLY: u32 = 1 << 1;
const ASSURED: u32 = 1 << 2;
const OFFLOAD: u32 = 1 << 14;
/// Replies that take a flowtable leave no trace in the entry, so an offloaded flow counts as answered.
pub(super) const ANSWERED: u32 = SEEN_REPLY | OFFLOAD;

/// `TCP_CONNTRACK_SYN_RECV`.
const SYN_RECV: u8 = 2;

/// `IPPROTO_TCP`.
const TCP: u8 = 6;

/// A tracked connection of a protocol with ports.
///
/// A `Flow` can only be made from a reply of the kernel, so it always has a tuple. A delete request
/// without a tuple would flush the whole table.
#[derive(Clone, Debug)]
pub struct Flow {
    /// The protocol's number in the IP header.
    pub protocol: u8,
    /// The source of the first packet.
    pub source: SocketAddr,
    /// The destination of the first packet.
    pub destination: SocketAddr,
    /// Where replies come from: the destination, after any translation.
    pub reply_source: SocketAddr,
    /// Whether a reply has been seen, or the flow is offloaded.
    pub answered: bool,
    /// Whether it is a TCP or SCTP connection that has been accepted and has not ended.
    pub open: bool,
    /// Whether conntrack has seen a whole handshake. A FIN in place of its last ACK does not count.
    pub assured: bool,
    /// Whether it is a TCP connection whose handshake lacks only the client's ACK.
    pub awaits_ack: bool,
    /// Whether a flowtable forwards its packets, past conntrack and the hooks.
    pub offloaded: bool,
    /// Whether the source has sent TCP data that the other end has not acknowledged.
    pub unacknowledged: bool,
    key: Key,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Key {
    family: Family,
    /// The original tuple as the kernel sent it, because it contains the zone if that applies to
    /// one direction only. With a zone and in IPv6, it takes 80 bytes.
    tuple: ArrayVec<u8, 128>,
    zone: Option<[u8; 2]>,
    id: u32,
}

impl Flow {
    /// `None` for a protocol without ports.
    pub(super) fn read(entry: Attributes<'_>) -> Option<Self> {
        let (original, reply) = (entry.nested(TUPLE_ORIG)?, entry.nested(TUPLE_REPLY)?);
        let source = end(original, IP_V4_SRC, IP_V6_SRC, PROTO_SRC_PORT)?;
        let protocol = *original.nested(TUPLE_PROTO)?.raw(PROTO_NUM)?.first()?;
        let status = entry.number(STATUS)?;
        let offloaded = status & OFFLOAD != 0;
        Some(Self {
            protocol,
            source,
            destination: end(original, IP_V4_DST, IP_V6_DST, PROTO_DST_PORT)?,
            reply_source: end(reply, IP_V4_SRC, IP_V6_SRC, PROTO_SRC_PORT)?,
            answered: status & ANSWERED != 0,
            // The kernel reports no state for an offloaded entry. A FIN or a reset ends the offload.
            open: offloaded && protocol == TCP || is_open(entry),
            assured: status & ASSURED != 0,
            awaits_ack: matches!(state(entry, PROTOINFO_TCP), Some([SYN_RECV])),
            offloaded,
            unacknowledged: is_unacknowledged(entry),
            key: Key {
                family: if source.is_ipv4() { Family::Ip } else { Family::Ip6 },
                tuple: original.0.try_into().ok()?,
                zone: entry.fixed(ZONE),
                id: entry.number(ID)?,
            },
        })
    }

    pub(super) fn family(&self) -> Family {
        self.key.family
    }

    pub(super) fn is_same_entry(&self, other: &Self) -> bool {
        self.key == other.key
    }

    pub(super) fn write_key(&self, out: &mut Writer) {
        out.nest(TUPLE_ORIG, |out| out.bytes.extend_from_slice(&self.key.tuple));
        if let Some(zone) = self.key.zone {
            out.raw(ZONE, &zone);
        }
        out.number(ID, self.key.id);
    }
}

pub(super) fn write_tuple(
    protocol: u8,
    source: SocketAddr,
    destination: SocketAddr,
    out: &mut Writer,
) {
    let address = |out: &mut Writer, of: SocketAddr, v4, v6| match of.ip() {
        IpAddr::V4(ip) => out.raw(v4, &ip.octets()),
        IpAddr::V6(ip) => out.raw(v6, &ip.octets()),
    };
    out.nest(TUPLE_ORIG, |out| {
        out.nest(TUPLE_IP, |out| {
            address(out, source, IP_V4_SRC, IP_V6_SRC);
            address(out, destination, IP_V4_DST, IP_V6_DST);
        });
        out.nest(TUPLE_PROTO, |out| {
            out.raw(PROTO_NUM, &[protocol]);
            out.raw(PROTO_SRC_PORT, &source.port().to_be_bytes());
            out.raw(PROTO_DST_PORT, &destination.port().to_be_bytes());
        });
    });
}

fn state(entry: Attributes<'_>, protocol: u16) -> Option<&[u8]> {
    entry.nested(PROTOINFO)?.nested(protocol)?.raw(PROTOINFO_STATE)
}

fn is_open(entry: Attributes<'_>) -> bool {
    let state = |protocol| state(entry, protocol);
    // From SYN_RECV to LAST_ACK, and from COOKIE_ECHOED to SHUTDOWN_RECD.
    matches!(state(PROTOINFO_TCP), Some([2..=6])) || matches!(state(PROTOINFO_SCTP), Some([3..=6]))
}

fn is_unacknowledged(entry: Attributes<'_>) -> bool {
    /// `IP_CT_TCP_FLAG_DATA_UNACKNOWLEDGED`.
    const UNACKNOWLEDGED: u8 = 0x10;
    let tcp = entry.nested(PROTOINFO).and_then(|it| it.nested(PROTOINFO_TCP));
    let flags = tcp.and_then(|it| it.raw(PROTOINFO_TCP_FLAGS_ORIGINAL));
    matches!(flags, Some([flags, ..]) if flags & UNACKNOWLEDGED != 0)
}

fn end(tuple: Attributes<'_>, v4: u16, v6: u16, port: u16) -> Option<SocketAddr> {
    let addresses = tuple.nested(TUPLE_IP)?;
    let address = (addresses.fixed::<4>(v4).map(IpAddr::from))
        .or_else(|| addresses.fixed::<16>(v6).map(IpAddr::from))?;
    Some(SocketAddr::new(address, u16::from_be_bytes(tuple.nested(TUPLE_PROTO)?.fixed(port)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const UDP: u8 = 17;

    /// An entry as `ctnetlink_fill_info` writes it. Few kernels that run tests have flowtables.
    fn entry(protocol: u8, status: u32, tcp_state: Option<u8>) -> Flow {
        let [client, server] = ["10.0.0.1:40000", "10.0.0.2:80"].map(|it| it.parse().unwrap());
        let (mut out, mut reply) = (Writer::default(), Writer::default());
        write_tuple(protocol, client, server, &mut out);
        write_tuple(protocol, server, client, &mut reply);
        out.raw(TUPLE_REPLY, Attributes(&reply.bytes).raw(TUPLE_ORIG).unwrap());
        out.number(STATUS, status);
        out.number(ID, 1);
        if let Some(state) = tcp_state {
            out.nest(PROTOINFO, |out| {
                out.nest(PROTOINFO_TCP, |out| out.raw(PROTOINFO_STATE, &[state]))
            });
        }
        Flow::read(Attributes(&out.bytes)).unwrap()
    }

    #[test]
    fn an_offloaded_entry_is_answered_and_for_tcp_open() {
        const TIME_WAIT: u8 = 7;
        for (protocol, status, state, answered_and_open) in [
            (TCP, SEEN_REPLY | OFFLOAD, None, (true, true)),
            (TCP, OFFLOAD, None, (true, true)),
            (UDP, OFFLOAD, None, (true, false)),
            (TCP, SEEN_REPLY, Some(TIME_WAIT), (true, false)),
            (UDP, 0, None, (false, false)),
        ] {
            let flow = entry(protocol, status, state);
            assert_eq!((flow.answered, flow.open), answered_and_open, "{flow:?}");
        }
    }
}
