//! The words of which rules are made. Netlink, text and JSON are all derived from these.

mod lower;

use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use sluice_model::{Family, InterfaceName, MarkBit, Protocol};
use sluice_netfilter::nft::Compare;

pub(crate) use self::lower::lower;
use crate::compile::frontend::PortId;
use crate::layout::chain::Chain;
use crate::layout::set::{FrontendKey, Set};

/// Statements, up to the first that fails.
pub(crate) type Rule = Vec<Statement>;

/// A part of a key or a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Source,
    Destination,
    Protocol,
    Port,
    ConnectionProtocol,
    /// The address before translation.
    OriginalDestination,
    /// The port before translation.
    OriginalPort,
    /// A random slot below this one.
    Slot(u32),
    /// Look-ups cannot nest, so a pin passes from one to the next in the packet's priority. The
    /// mark, which is the only other such place, belongs to the CNI.
    Pin,
}

/// One end of a packet's way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Source,
    Destination,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    /// Tests whether an address is in a range.
    Within(End, Compare, IpNet),
    /// Tests whether an address is one of the node's.
    OnNode(End, Compare),
    /// Tests the name of the interface that the packet came in by.
    Interface(Compare, InterfaceName),
    /// Tests the start of that name.
    InterfacePrefix(Compare, InterfaceName),
    /// Tests the protocol.
    Protocol(Protocol),
    /// Tests for TCP, and for this destination port.
    TcpPort(u16),
    /// Tests whether the destination has been translated.
    Translated,
    /// Tests whether the connection has this mark.
    ConnectionMark(u32),
    /// Tests whether the packet goes the way of its connection's first.
    FromClient,
    /// Tests whether the packet's key is in a set.
    In(Compare, Set),
    /// Tests a bit of the mark.
    Marked(MarkBit),
    /// Sets a bit of the mark.
    Mark(MarkBit),
    /// Clears a bit of the mark that is set.
    Unmark(MarkBit),
    /// Follows the verdict that a map has for this key.
    Dispatch(Vec<Field>, Set),
    /// Sends the connection to the endpoint that a map has for this key.
    Dnat(Vec<Field>, Set),
    /// Sets the packet's pin to none.
    ClearPin,
    /// Sets the packet's pin to the client's.
    LoadPin(Arc<PortId>),
    /// Sets the packet's pin to that of its destination.
    ComputePin,
    /// Gives the client the packet's pin for so many seconds. One that has a pin keeps it, and
    /// only gets the time.
    SavePin(Arc<PortId>, NonZeroU32),
    /// Forgets the client's pin.
    DeletePin(Arc<PortId>),
    /// Notes the time of this connection to its frontend.
    NoteArrival(FrontendKey),
    /// Notes its source, unless the frontend has a recent one.
    NoteSender(FrontendKey),
    Masquerade,
    Redirect,
    Reject,
    Reset,
    Drop,
    Jump(Chain),
    Goto(Chain),
}

impl Field {
    /// In bytes, without padding.
    pub(crate) fn length(self, family: Family) -> u32 {
        match (self, family) {
            (Self::Source | Self::Destination | Self::OriginalDestination, Family::V6) => 16,
            (Self::Protocol | Self::ConnectionProtocol, _) => 1,
            (Self::Port | Self::OriginalPort, _) => 2,
            _ => 4,
        }
    }

    /// How many registers it fills.
    pub(crate) fn words(self, family: Family) -> u32 {
        self.length(family).div_ceil(4)
    }
}

impl From<End> for Field {
    fn from(end: End) -> Self {
        match end {
            End::Source => Self::Source,
            End::Destination => Self::Destination,
        }
    }
}
