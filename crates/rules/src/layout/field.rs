//! The fields that a rule can read from a packet, its connection or the kernel.
//!
//! A new field is one line in the table below. Netlink, text and JSON all follow from that line.

use nftables::expr::{FibFlag, MetaKey};
use sluice_model::{Family, PerFamily, Protocol};
use sluice_netfilter::nft::Direction::{self, Original, Reply};
use sluice_netfilter::nft::{PayloadBase, Source};

use self::DataType::*;

// The numbers are offsets in the header, or values of `NFT_META_*`, `NFT_CT_*` and `NFTA_FIB_F_*`.
// Where there are two, they are for IPv4 and IPv6.
pub(crate) const IP_SADDR: Field = ip("saddr", 12, 8, Address);
pub(crate) const IP_DADDR: Field = ip("daddr", 16, 24, Address);
const IP_PROTOCOL: Field = ip("protocol", 9, 6, InetProto);
pub(crate) const TH_SPORT: Field = transport(None, "sport", 0, InetService);
pub(crate) const TCP_SPORT: Field = transport(Some(Protocol::Tcp), "sport", 0, InetService);
pub(crate) const TH_DPORT: Field = transport(None, "dport", 2, InetService);
pub(crate) const TCP_DPORT: Field = transport(Some(Protocol::Tcp), "dport", 2, InetService);
pub(crate) const TCP_ACKSEQ: Field = transport(Some(Protocol::Tcp), "ackseq", 8, SequenceNumber);
pub(crate) const TCP_FLAGS: Field = transport(Some(Protocol::Tcp), "flags", 13, Byte);
pub(crate) const ICMP_TYPE: Field = icmp("type", 0);
pub(crate) const ICMP_CODE: Field = icmp("code", 1);
pub(crate) const META_PRIORITY: Field = meta("meta priority", MetaKey::Priority, 2, ClassId);
pub(crate) const META_MARK: Field = meta("meta mark", MetaKey::Mark, 3, Mark);
pub(crate) const IIFNAME: Field = meta("iifname", MetaKey::Iifname, 6, InterfaceName);
pub(crate) const META_L4PROTO: Field = meta("meta l4proto", MetaKey::L4proto, 16, InetProto);
pub(crate) const CT_STATE: Field = ct(None, "state", 0, CtState);
pub(crate) const CT_DIRECTION: Field = ct(None, "direction", 1, CtDirection);
pub(crate) const CT_STATUS: Field = ct(None, "status", 2, CtStatus);
pub(crate) const CT_MARK: Field = ct(None, "mark", 3, Mark);
pub(crate) const CT_PROTOCOL: Field = ct(None, "protocol", 10, InetProto);
pub(crate) const CT_ORIGINAL_DPORT: Field = ct(Some(Original), "proto-dst", 12, InetService);
pub(crate) const CT_ORIGINAL_DADDR: Field = ct_address(Original, "daddr", 20, 22);
pub(crate) const CT_ORIGINAL_SPORT: Field = ct(Some(Original), "proto-src", 11, InetService);
pub(crate) const CT_ORIGINAL_SADDR: Field = ct_address(Original, "saddr", 19, 21);
pub(crate) const CT_REPLY_SPORT: Field = ct(Some(Reply), "proto-src", 11, InetService);
pub(crate) const CT_REPLY_SADDR: Field = ct_address(Reply, "saddr", 19, 21);
pub(crate) const FIB_SADDR_TYPE: Field = fib_type("saddr", FibFlag::Saddr, 1);
pub(crate) const FIB_DADDR_TYPE: Field = fib_type("daddr", FibFlag::Daddr, 2);

/// A value that the kernel loads with one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Field {
    pub(crate) selector: Selector,
    pub(crate) data_type: DataType,
}

/// Where the value of a field comes from, and what `nft` calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Selector {
    Payload { header: Header, name: &'static str, offset: PerFamily<u32> },
    Octet { offset: u32 },
    Meta { text: &'static str, json: MetaKey, key: u32 },
    Ct { direction: Option<Direction>, name: &'static str, key: PerFamily<u32> },
    FibType { text: &'static str, json: FibFlag, flag: u32 },
    Numgen { modulus: u32 },
}

/// A header of the packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    Ip,
    /// The header of one protocol, or with `None` that of any protocol, which `nft` calls `th`.
    Transport(Option<Protocol>),
    /// That of ICMP or of ICMPv6, by the table's family.
    Icmp,
}

impl Header {
    /// The number of the protocol that a packet must have for this header to be there.
    pub(crate) fn protocol(self, family: Family) -> Option<u8> {
        match self {
            Self::Ip => None,
            Self::Transport(protocol) => protocol.map(Protocol::number),
            Self::Icmp => Some(if family == Family::V4 { 1 } else { 58 }),
        }
    }
}

/// The data types of `nft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DataType {
    Integer,
    Byte,
    SequenceNumber,
    Address,
    InetProto,
    InetService,
    Mark,
    ClassId,
    CtState,
    CtDirection,
    CtStatus,
    FibAddressType,
    InterfaceName,
}

/// The numbers are those of `enum byteorder` in `nft`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ByteOrder {
    Host = 1,
    Network = 2,
}

/// How `nft` names and stores a data type.
pub(crate) struct TypeInfo {
    pub(crate) name: &'static str,
    /// The value of `enum datatypes`.
    pub(crate) number: u32,
    /// The length in bytes, without padding.
    pub(crate) length: u32,
    pub(crate) byte_order: ByteOrder,
}

impl DataType {
    pub(crate) fn info(self, family: Family) -> TypeInfo {
        use ByteOrder::{Host, Network};
        let (name, number, length, byte_order) = match self {
            Integer => ("integer", 4, 4, Host),
            Byte => ("integer", 4, 1, Network),
            SequenceNumber => ("integer", 4, 4, Network),
            Address if family == Family::V4 => ("ipv4_addr", 7, 4, Network),
            Address => ("ipv6_addr", 8, 16, Network),
            InetProto => ("inet_proto", 12, 1, Network),
            InetService => ("inet_service", 13, 2, Network),
            Mark => ("mark", 19, 4, Host),
            ClassId => ("classid", 23, 4, Host),
            CtState => ("ct_state", 26, 4, Host),
            CtDirection => ("ct_dir", 27, 1, Host),
            CtStatus => ("ct_status", 28, 4, Host),
            FibAddressType => ("fib_addrtype", 38, 4, Host),
            InterfaceName => ("ifname", 41, 16, Host),
        };
        TypeInfo { name, number, length, byte_order }
    }

    /// The number of 4-byte registers that a value fills.
    pub(crate) fn registers(self, family: Family) -> u32 {
        self.info(family).length.div_ceil(4)
    }
}

impl Field {
    /// The field that a rule reads for this one. The kernel reads a small part of a header inline,
    /// and needs a function call for `meta`. Only IPv4 has the protocol at a fixed place.
    pub(crate) fn in_rule(self, family: Family) -> Self {
        if self == META_L4PROTO && family == Family::V4 { IP_PROTOCOL } else { self }
    }

    /// The octets of a field of the IP header, from the last to the first.
    pub(crate) fn octets(self, family: Family) -> impl Iterator<Item = Self> {
        let Source::Payload { base: PayloadBase::Network, offset, length } = self.source(family)
        else {
            unreachable!("{self:?} is not in the IP header");
        };
        (offset..offset + length).rev().map(octet)
    }

    /// What the kernel loads for this field.
    pub(crate) fn source(self, family: Family) -> Source {
        match self.selector {
            Selector::Payload { header, offset, .. } => Source::Payload {
                base: match header {
                    Header::Ip => PayloadBase::Network,
                    Header::Transport(_) | Header::Icmp => PayloadBase::Transport,
                },
                offset: offset[family],
                length: self.data_type.info(family).length,
            },
            Selector::Octet { offset } => {
                Source::Payload { base: PayloadBase::Network, offset, length: 1 }
            }
            Selector::Meta { key, .. } => Source::Meta(key),
            Selector::Ct { direction, key, .. } => Source::Ct(key[family], direction),
            Selector::FibType { flag, .. } => Source::FibType(flag),
            Selector::Numgen { modulus } => Source::Random(modulus),
        }
    }
}

/// A random number below `modulus`.
pub(crate) const fn numgen(modulus: u32) -> Field {
    Field { selector: Selector::Numgen { modulus }, data_type: Integer }
}

/// The octet at `offset` in the IP header.
pub(crate) const fn octet(offset: u32) -> Field {
    Field { selector: Selector::Octet { offset }, data_type: Byte }
}

const fn ip(name: &'static str, v4: u32, v6: u32, data_type: DataType) -> Field {
    let offset = PerFamily { v4, v6 };
    Field { selector: Selector::Payload { header: Header::Ip, name, offset }, data_type }
}

const fn transport(
    of: Option<Protocol>,
    name: &'static str,
    at: u32,
    data_type: DataType,
) -> Field {
    let (header, offset) = (Header::Transport(of), PerFamily { v4: at, v6: at });
    Field { selector: Selector::Payload { header, name, offset }, data_type }
}

const fn icmp(name: &'static str, at: u32) -> Field {
    let (header, offset) = (Header::Icmp, PerFamily { v4: at, v6: at });
    Field { selector: Selector::Payload { header, name, offset }, data_type: Byte }
}

const fn meta(text: &'static str, json: MetaKey, key: u32, data_type: DataType) -> Field {
    Field { selector: Selector::Meta { text, json, key }, data_type }
}

const fn ct(direction: Option<Direction>, name: &'static str, key: u32, of: DataType) -> Field {
    let key = PerFamily { v4: key, v6: key };
    Field { selector: Selector::Ct { direction, name, key }, data_type: of }
}

const fn ct_address(direction: Direction, name: &'static str, v4: u32, v6: u32) -> Field {
    let (direction, key) = (Some(direction), PerFamily { v4, v6 });
    Field { selector: Selector::Ct { direction, name, key }, data_type: Address }
}

const fn fib_type(text: &'static str, json: FibFlag, flag: u32) -> Field {
    Field { selector: Selector::FibType { text, json, flag }, data_type: FibAddressType }
}
