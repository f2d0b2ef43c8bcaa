//! The keys and values of elements, as fields and as bytes.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::Arc;

use sluice_model::{Backend, Destination, Family, Name, Protocol, ServicePort};
use sluice_netfilter::nft::Bytes;

use super::field::{Field, IP_DADDR, META_L4PROTO, TH_DPORT};
use super::pin::PIN;
use super::port_ranges::{self, RANGE};

/// The fields of an endpoint.
pub(crate) const BACKEND: &[Field] = &[IP_DADDR, TH_DPORT];

/// The longest comment that `nft` accepts. It also leaves room in a chain's name.
pub(crate) const LONGEST_TEXT: usize = 128;

/// What a set's keys map to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Data {
    Nothing,
    Verdict,
    Fields(&'static [Field]),
}

impl Data {
    pub(crate) fn fields(self) -> Option<&'static [Field]> {
        if let Self::Fields(fields) = self { Some(fields) } else { None }
    }
}

/// The fields by which a packet's frontend is looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FrontendKey {
    /// By address, protocol and port.
    Address,
    /// By protocol and port, on any of the node's NodePort addresses.
    NodePort,
    /// By address, protocol and the [ID of a port range](super::port_ranges).
    Range,
}

/// The name of the set for one kind of key. Each element names its set, so no name is allocated.
macro_rules! prefixed {
    ($keyed_by:expr, $name:literal) => {
        match $keyed_by {
            FrontendKey::Address => concat!("address-", $name),
            FrontendKey::NodePort => concat!("nodeport-", $name),
            FrontendKey::Range => concat!("range-", $name),
        }
    };
}
pub(super) use prefixed;

impl FrontendKey {
    pub(crate) const ALL: [Self; 3] = [Self::Address, Self::NodePort, Self::Range];
    /// Those of declared ports.
    pub(crate) const PORTS: [Self; 2] = [Self::Address, Self::NodePort];
    /// Those that can have source ranges.
    pub(crate) const RESTRICTABLE: [Self; 2] = [Self::Address, Self::Range];

    pub(crate) fn of(destination: Destination) -> Self {
        match destination {
            it if it.is_range() => Self::Range,
            it if it.is_node_port() => Self::NodePort,
            _ => Self::Address,
        }
    }

    /// The fields of the key, followed by `more`.
    pub(crate) fn fields(self, more: &[Field]) -> Vec<Field> {
        let key: &[_] = match self {
            Self::Address => &[IP_DADDR, META_L4PROTO, TH_DPORT],
            Self::NodePort => &[META_L4PROTO, TH_DPORT],
            Self::Range => &[IP_DADDR, META_L4PROTO, RANGE],
        };
        [key, more].concat()
    }

    /// The key of a map from a frontend and a pin. The pin of a range takes the place of its ID.
    pub(crate) fn with_pin(self) -> Vec<Field> {
        self.fields(if self == Self::Range { &[] } else { &[PIN] })
    }

    /// The fields of its endpoints.
    pub(crate) fn backend(self) -> Data {
        Data::Fields(if self == Self::Range { &[IP_DADDR] } else { BACKEND })
    }
}

/// Which of a frontend's two sets of endpoints is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Scope {
    /// For every client that [`Scope::Local`] does not cover.
    Main,
    /// For outside clients, under the external policy Local.
    Local,
}

impl Scope {
    pub(crate) const BOTH: [Self; 2] = [Self::Main, Self::Local];
}

/// A Service port. Two ports that differ must differ in [`identifier`](Self::identifier), or one
/// would release the other's chains. The port's name is therefore not part of it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PortId {
    pub(crate) service: Name,
    pub(crate) protocol: Protocol,
    number: NonZeroU16,
}

impl PortId {
    pub(crate) fn new(service: &Name, port: &ServicePort) -> Arc<Self> {
        Arc::new(Self { service: service.clone(), protocol: port.protocol, number: port.port })
    }

    pub(crate) fn placeholder() -> Arc<Self> {
        let (protocol, number) = (Protocol::Tcp, NonZeroU16::MIN);
        Arc::new(Self { service: Name::new("", ""), protocol, number })
    }

    /// The part of the names of the port's chains and map that identifies it. Decoding admits only
    /// Service names that [`sanitize`] leaves unchanged.
    pub(crate) fn identifier(&self) -> String {
        format!("{}/{}/{}", sanitize(self.service.as_str()), self.protocol, self.number)
    }
}

/// Replaces the characters that `nft` would not read as part of one word.
pub(crate) fn sanitize(text: &str) -> String {
    let is_plain = |it: char| it.is_ascii_alphanumeric() || "-./".contains(it);
    text.chars().map(|it| if is_plain(it) { it } else { '_' }).take(LONGEST_TEXT).collect()
}

/// Builds a key or a value, field by field.
#[derive(Clone, Debug, Default)]
pub(crate) struct Packer(pub(crate) Bytes);

impl Packer {
    pub(crate) fn address(self, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.field(&address.octets()),
            IpAddr::V6(address) => self.field(&address.octets()),
        }
    }

    pub(crate) fn frontend(to: Destination) -> Self {
        let start =
            if to.is_node_port() { Self::default() } else { Self::default().address(to.address) };
        let start = start.octet(to.protocol.number());
        if to.is_range() { start.number(port_ranges::id(to)) } else { start.port(to.port) }
    }

    /// The key for [`FrontendKey::with_pin`].
    pub(crate) fn pinned(to: Destination, pin: u32) -> Self {
        match to.is_range() {
            true => Self::default().address(to.address).octet(to.protocol.number()).number(pin),
            false => Self::frontend(to).number(pin),
        }
    }

    pub(crate) fn octet(self, octet: u8) -> Self {
        self.field(&[octet, 0, 0, 0])
    }

    pub(crate) fn backend(backend: Backend) -> Self {
        let address = Self::default().address(backend.address);
        if backend.port == Backend::SAME_PORT { address } else { address.port(backend.port) }
    }

    /// A slot, a pin or a [number](super::dispatch).
    pub(crate) fn number(self, number: u32) -> Self {
        self.field(&number.to_ne_bytes())
    }

    pub(crate) fn port(self, port: u16) -> Self {
        let [high, low] = port.to_be_bytes();
        self.field(&[high, low, 0, 0])
    }

    fn field(mut self, bytes: &[u8]) -> Self {
        self.0.try_extend_from_slice(bytes).expect("the longest key has 48 bytes");
        self
    }
}

/// Takes apart what a [`Packer`] has built. Each method returns `None` for bytes that a `Packer`
/// never builds.
pub(crate) struct Unpacker<'a> {
    pub(crate) family: Family,
    pub(crate) rest: &'a [u8],
}

impl Unpacker<'_> {
    pub(crate) fn address(&mut self) -> Option<IpAddr> {
        match self.family {
            Family::V4 => self.take::<4>().map(IpAddr::from),
            Family::V6 => self.take::<16>().map(IpAddr::from),
        }
    }

    pub(crate) fn protocol(&mut self) -> Option<Protocol> {
        Protocol::from_number(self.octet()?)
    }

    pub(crate) fn octet(&mut self) -> Option<u8> {
        let [octet, 0, 0, 0] = self.take()? else { return None };
        Some(octet)
    }

    pub(crate) fn port(&mut self) -> Option<u16> {
        let [high, low, 0, 0] = self.take()? else { return None };
        Some(u16::from_be_bytes([high, low]))
    }

    pub(crate) fn number(&mut self) -> Option<u32> {
        self.take().map(u32::from_ne_bytes)
    }

    pub(crate) fn frontend(&mut self, keyed_by: FrontendKey) -> Option<Destination> {
        if keyed_by == FrontendKey::NodePort {
            return Some(Destination::node_port(self.family, self.protocol()?, self.port()?));
        }
        let address = self.address().filter(|address| !address.is_unspecified())?;
        let protocol = self.protocol()?;
        if keyed_by == FrontendKey::Address {
            return Some(Destination::new(address, protocol, self.port()?));
        }
        let (port, last) = port_ranges::ports_of(self.number()?)?;
        Some(Destination { address, protocol, port, last_port: Some(last) })
    }

    pub(crate) fn backend(&mut self, keyed_by: FrontendKey) -> Option<Backend> {
        let address = self.address()?;
        if keyed_by == FrontendKey::Range {
            return Some(Backend::of_range(address));
        }
        Some(Backend { address, port: self.port().filter(|&it| it != Backend::SAME_PORT)? })
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*field)
    }
}
