//! The sets and maps, which hold all that is known about Services.

mod user_data;

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use sluice_model::{Backend, Destination, Family, Host, Protocol};
use sluice_netfilter::nft::{self, Bytes, Name, SetData};

use crate::compile::frontend::PortId;
use crate::layout::counters::Tally;
use crate::layout::statement::Field;

/// How a frontend is recognised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum FrontendKey {
    /// By address, protocol and port.
    Address,
    /// By protocol and port, on any of the node's NodePort addresses.
    NodePort,
}

/// A frontend has up to two sets of endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Scope {
    /// For all its clients but those below.
    Main,
    /// For outside clients, under the external policy Local.
    Local,
}

/// In older kernels, such as 6.1, a look-up finds neither the old nor the new ranges while a commit replaces
/// them. So there are two copies, which change in different commits, and either admits a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum RangeCopy {
    First,
    Second,
}

/// A set or a map.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Set {
    /// Frontend to the chain that routes it.
    Frontends(FrontendKey),
    /// Frontend and slot to endpoint.
    Backends(FrontendKey, Scope),
    /// Frontend and pin to endpoint, for the endpoints in use of Services with affinity.
    Pinned(FrontendKey, Scope),
    /// Frontend to the chain that records a client's pin.
    Affinity(FrontendKey),
    /// The frontends that have source ranges.
    Restricted,
    /// Their source ranges.
    AllowedSources(RangeCopy),
    /// The ClusterIPs that we route.
    ClusterIps,
    /// The ClusterIPs that another proxy routes.
    DelegatedIps,
    /// Each endpoint that may be on this node, as source and destination.
    Hairpins,
    /// Each endpoint that is on this node, if the drain gate is on.
    LocalEndpoints,
    /// The frontends that have lately had a connection under a policy Local. The packet path fills it.
    Arrivals(FrontendKey),
    /// Such a frontend's address, or NodePort, to the source of one of those connections.
    Senders(FrontendKey),
    /// Every frontend, with a counter, if the node counts.
    Counters(FrontendKey, Tally),
    /// Client to pin, for one Service port. The packet path fills it.
    Clients(Arc<PortId>),
}

/// What a set's keys map to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Data {
    Nothing,
    Verdict,
    Fields(&'static [Field]),
}

/// The start of the name of each [`Set::Clients`].
pub(crate) const CLIENTS: &str = "clients/";

impl FrontendKey {
    pub(crate) const BOTH: [Self; 2] = [Self::Address, Self::NodePort];

    pub(crate) fn of(destination: Destination) -> Self {
        if destination.is_node_port() { Self::NodePort } else { Self::Address }
    }

    /// The key of a frontend, followed by `more`.
    pub(crate) fn key(self, more: &[Field]) -> Vec<Field> {
        let address: &[_] = if self == Self::Address { &[Field::Destination] } else { &[] };
        [address, &[Field::Protocol, Field::Port], more].concat()
    }
}

impl Scope {
    pub(crate) const BOTH: [Self; 2] = [Self::Main, Self::Local];
}

impl Set {
    /// The sets that a table has whatever its Services.
    pub(crate) fn fixed(host: &Host) -> impl Iterator<Item = Self> {
        let is_wanted = |set: &Self| host.service_metrics || !set.has_counters();
        Self::known().into_iter().filter(is_wanted)
    }

    /// The same under any settings.
    pub(crate) fn known() -> Vec<Self> {
        let mut sets = vec![
            Self::Restricted,
            Self::AllowedSources(RangeCopy::First),
            Self::AllowedSources(RangeCopy::Second),
            Self::ClusterIps,
            Self::DelegatedIps,
            Self::Hairpins,
            Self::LocalEndpoints,
        ];
        for keyed_by in FrontendKey::BOTH {
            sets.extend([Self::Frontends(keyed_by), Self::Affinity(keyed_by)]);
            sets.extend([Self::Arrivals(keyed_by), Self::Senders(keyed_by)]);
            sets.extend(Scope::BOTH.map(|scope| Self::Backends(keyed_by, scope)));
            sets.extend(Scope::BOTH.map(|scope| Self::Pinned(keyed_by, scope)));
            sets.extend(Tally::BOTH.map(|tally| Self::Counters(keyed_by, tally)));
        }
        sets.sort();
        sets
    }

    /// A set whose type changes must get a new name, so that old and new can stand side by side
    /// while a table is taken over.
    pub(crate) fn name(&self) -> Name {
        use {FrontendKey::*, Scope::*};
        Name::Borrowed(match self {
            Self::Frontends(Address) => "addresses",
            Self::Frontends(NodePort) => "nodeports",
            Self::Backends(Address, Main) => "address-backends",
            Self::Backends(Address, Local) => "address-local-backends",
            Self::Backends(NodePort, Main) => "nodeport-backends",
            Self::Backends(NodePort, Local) => "nodeport-local-backends",
            Self::Pinned(Address, Main) => "address-pins",
            Self::Pinned(Address, Local) => "address-local-pins",
            Self::Pinned(NodePort, Main) => "nodeport-pins",
            Self::Pinned(NodePort, Local) => "nodeport-local-pins",
            Self::Affinity(Address) => "address-affinity",
            Self::Affinity(NodePort) => "nodeport-affinity",
            Self::Arrivals(Address) => "address-arrivals",
            Self::Arrivals(NodePort) => "nodeport-arrivals",
            Self::Senders(Address) => "address-senders",
            Self::Senders(NodePort) => "nodeport-senders",
            Self::Counters(Address, Tally::New) => "address-connections",
            Self::Counters(NodePort, Tally::New) => "nodeport-connections",
            Self::Counters(Address, Tally::Rejected) => "address-rejections",
            Self::Counters(NodePort, Tally::Rejected) => "nodeport-rejections",
            Self::Restricted => "restricted",
            Self::AllowedSources(RangeCopy::First) => "allowed-sources",
            Self::AllowedSources(RangeCopy::Second) => "allowed-sources-copy",
            Self::ClusterIps => "cluster-ips",
            Self::DelegatedIps => "delegated-ips",
            Self::Hairpins => "hairpins",
            Self::LocalEndpoints => "local-endpoints",
            Self::Clients(port) => return format!("{CLIENTS}{}", port.identifier()).into(),
        })
    }

    pub(crate) fn key(&self) -> Vec<Field> {
        match self {
            Self::Frontends(keyed_by)
            | Self::Affinity(keyed_by)
            | Self::Arrivals(keyed_by)
            | Self::Counters(keyed_by, _) => keyed_by.key(&[]),
            // nft 1.0.6 aborts on a rule that changes a map with a key of more than 16 bytes.
            Self::Senders(FrontendKey::Address) => vec![Field::Destination],
            Self::Senders(keyed_by) => keyed_by.key(&[]),
            Self::Backends(keyed_by, _) => keyed_by.key(&[Field::Slot(2)]),
            Self::Pinned(keyed_by, _) => keyed_by.key(&[Field::Pin]),
            Self::Restricted => FrontendKey::Address.key(&[]),
            // In a look-up of ranges, some versions of `nft` swap the bytes of `meta l4proto`.
            Self::AllowedSources(_) => {
                vec![Field::Destination, Field::ConnectionProtocol, Field::Port, Field::Source]
            }
            Self::ClusterIps | Self::DelegatedIps | Self::LocalEndpoints => {
                vec![Field::Destination]
            }
            Self::Hairpins => vec![Field::Source, Field::Destination],
            Self::Clients(_) => vec![Field::Source],
        }
    }

    pub(crate) fn data(&self) -> Data {
        match self {
            Self::Frontends(_) | Self::Affinity(_) => Data::Verdict,
            Self::Backends(..) | Self::Pinned(..) => {
                Data::Fields(&[Field::Destination, Field::Port])
            }
            Self::Clients(_) => Data::Fields(&[Field::Pin]),
            Self::Senders(_) => Data::Fields(&[Field::Source]),
            _ => Data::Nothing,
        }
    }

    /// Whether `nft` must be told the expressions, not just their types. It has no name for the
    /// type of a slot, and otherwise translates to a port only after a test of the protocol.
    pub(crate) fn needs_typeof(&self) -> bool {
        matches!(self, Self::Backends(..) | Self::Pinned(..))
    }

    pub(crate) fn has_intervals(&self) -> bool {
        matches!(self, Self::AllowedSources(_))
    }

    pub(crate) fn has_counters(&self) -> bool {
        matches!(self, Self::Counters(..))
    }

    /// No size is declared for these. The kernel then allows 65,535 elements, and does not
    /// allocate for them in advance.
    pub(crate) fn is_dynamic(&self) -> bool {
        matches!(self, Self::Clients(_) | Self::Arrivals(_) | Self::Senders(_))
    }

    /// The declaration of a [`Set::Clients`], but for its name.
    pub(crate) fn any_clients(family: Family) -> nft::Set {
        Self::Clients(PortId::placeholder()).declare(family)
    }

    pub(crate) fn declare(&self, family: Family) -> nft::Set {
        let key = self.key();
        nft::Set {
            name: self.name(),
            key_type: user_data::type_number(&key, family),
            key_fields: key.iter().map(|field| field.length(family)).collect(),
            data: match self.data() {
                Data::Nothing => SetData::Nothing,
                Data::Verdict => SetData::Verdict,
                Data::Fields(fields) => SetData::Bytes {
                    data_type: user_data::type_number(fields, family),
                    length: fields.iter().map(|field| field.words(family) * 4).sum(),
                },
            },
            intervals: self.has_intervals(),
            dynamic: self.is_dynamic(),
            counters: self.has_counters(),
            user_data: user_data::of(self, family),
        }
    }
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
        start.field(&[to.protocol.number(), 0, 0, 0]).port(to.port)
    }

    pub(crate) fn backend(backend: Backend) -> Self {
        Self::default().address(backend.address).port(backend.port)
    }

    /// A slot or a pin.
    pub(crate) fn number(self, number: u32) -> Self {
        self.field(&number.to_ne_bytes())
    }

    fn port(self, port: u16) -> Self {
        let [high, low] = port.to_be_bytes();
        self.field(&[high, low, 0, 0])
    }

    fn field(mut self, bytes: &[u8]) -> Self {
        self.0.try_extend_from_slice(bytes).expect("the longest key has 40 bytes");
        self
    }
}

/// Takes apart what a [`Packer`] has built. Each method gives `None` for what none builds.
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
        let [number, 0, 0, 0] = self.take()? else { return None };
        Protocol::from_number(number)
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
        Some(Destination { address, protocol: self.protocol()?, port: self.port()? })
    }

    pub(crate) fn backend(&mut self) -> Option<Backend> {
        Some(Backend { address: self.address()?, port: self.port()? })
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*field)
    }
}

/// The prefix that reaches from `first` to `last`, if there is one.
pub(crate) fn prefix(first: IpAddr, last: IpAddr) -> Option<IpNet> {
    let mut ranges = (0..=128).filter_map(|length| IpNet::new(first, length).ok());
    ranges.find(|range| range.network() == first && range.broadcast() == last)
}
