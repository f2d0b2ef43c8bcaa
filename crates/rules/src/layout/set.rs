//! The sets and maps, which hold all that is known about Services.

use ipnet::IpNet;
use sluice_model::{Family, Host};
use sluice_netfilter::nft::{self, Name, SetData};

use super::affinity::PinMap;
use super::dispatch::NumberKind;
use super::failover::FailoverSet;
use super::field::{
    CT_ORIGINAL_DADDR, CT_ORIGINAL_DPORT, CT_PROTOCOL, Field, IP_DADDR, IP_SADDR, TH_DPORT, numgen,
    octet,
};
use super::key::{Data, FrontendKey, PortId, Scope, prefixed};
use super::pin::{NUMBER, PIN};
use super::reset::ResetSet;
use super::user_data;

/// What is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum CounterKind {
    /// The first packets of connections, whether or not they are routed.
    New,
    /// The first packets that are rejected or dropped.
    Rejected,
}

/// A set or a map.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Set {
    /// Frontend to a number. Every frontend has a [`NumberKind::Route`].
    Numbers(NumberKind, FrontendKey),
    /// Number to chain, for the [`NumberKind::CHAINS`].
    Chains(NumberKind),
    /// Frontend and slot to endpoint.
    Backends(FrontendKey, Scope),
    /// Frontend and pin to endpoint, for the endpoints in use of Services with affinity.
    Pinned(FrontendKey, Scope),
    /// The addresses of those endpoints. Other connections are spared the search for a recorder.
    AffinityEndpoints,
    /// The destinations whose clients did not fit their map of pins. Rules fill this set.
    AffinityOverflows,
    /// The addresses that have port ranges. Connections to others keep their priority.
    RangeAddresses,
    /// Such an address, to the chain that finds the range of a port.
    RangeLists,
    /// The frontends that have source ranges.
    Restricted(FrontendKey),
    /// Their source ranges of one prefix length. A set of intervals would be copied for each commit,
    /// and before Linux 6.1.135 and 6.12.24 its look-up ignores one octet of an IPv6 address.
    AllowedSources(FrontendKey, u8),
    /// These two decide the rules' [precedence](super::precedence).
    Running,
    Superseded,
    /// The ClusterIPs that we route.
    ClusterIps,
    /// The ClusterIPs that another proxy routes.
    DelegatedIps,
    /// Each octet, twice. A rule has no other way to compare two fields of a packet.
    EqualOctets,
    /// Each endpoint that is on this node, if the drain gate is on.
    LocalEndpoints,
    /// The ClusterIP and the load balancer IPs of each Service that has a health check port, with
    /// that port and the number of its ready local endpoints. No rule reads it: it is for a process
    /// that starts while the API server is down.
    HealthChecks,
    /// The node's primary address, while there is such a Service, for the same process.
    PrimaryIp,
    /// The frontends that recently had a connection under a Local policy. Rules fill this set.
    Arrivals(FrontendKey),
    /// The address or NodePort of such a frontend, to the source of one of those connections.
    Senders(FrontendKey),
    /// Every frontend, with a counter. It exists only with `--service-metrics`.
    Counters(FrontendKey, CounterKind),
    /// It exists only with failover.
    Failover(FailoverSet),
    /// It is in a [table of its own](super::reset).
    Reset(ResetSet),
    /// Client to pin. Rules fill this map.
    Clients(PinMap),
}

impl CounterKind {
    pub(crate) const BOTH: [Self; 2] = [Self::New, Self::Rejected];
}

impl Set {
    /// The sets that do not depend on Services.
    pub(crate) fn fixed(host: &Host) -> impl Iterator<Item = Self> {
        let is_wanted = |set: &Self| match set {
            Self::Counters(..) => host.service_metrics,
            Self::Failover(_) => host.failover,
            _ => true,
        };
        Self::ever_fixed().into_iter().filter(is_wanted)
    }

    /// Every set that a table of `family` can have, but for the ports' own maps of clients.
    pub(crate) fn known(family: Family) -> impl Iterator<Item = Self> {
        let longest = IpNet::from(family.unspecified()).max_prefix_len();
        let sources = FrontendKey::RESTRICTABLE
            .into_iter()
            .flat_map(move |it| (1..=longest).map(move |length| Self::AllowedSources(it, length)));
        let clients = [PinMap::Shared, PinMap::Ranges].map(Self::Clients);
        Self::ever_fixed().into_iter().chain(sources).chain(clients)
    }

    /// The sets that [`fixed`](Self::fixed) gives under any settings.
    fn ever_fixed() -> Vec<Self> {
        let mut sets = vec![
            Self::AffinityEndpoints,
            Self::AffinityOverflows,
            Self::RangeAddresses,
            Self::RangeLists,
            Self::Running,
            Self::Superseded,
            Self::ClusterIps,
            Self::DelegatedIps,
            Self::EqualOctets,
            Self::LocalEndpoints,
            Self::HealthChecks,
            Self::PrimaryIp,
        ];
        for keyed_by in FrontendKey::ALL {
            sets.extend(NumberKind::ALL.map(|kind| Self::Numbers(kind, keyed_by)));
            sets.extend([Self::Arrivals(keyed_by), Self::Senders(keyed_by)]);
            sets.extend(Scope::BOTH.map(|scope| Self::Backends(keyed_by, scope)));
            sets.extend(Scope::BOTH.map(|scope| Self::Pinned(keyed_by, scope)));
            sets.extend(CounterKind::BOTH.map(|kind| Self::Counters(keyed_by, kind)));
        }
        sets.retain(|it| *it != Self::Numbers(NumberKind::Port, FrontendKey::Range));
        sets.extend(FrontendKey::RESTRICTABLE.map(Self::Restricted));
        sets.extend(NumberKind::CHAINS.map(Self::Chains));
        sets.extend(FailoverSet::all().map(Self::Failover));
        sets.sort();
        sets
    }

    /// A set whose type changes must get a new name, so that old and new can stand side by side
    /// while a table is taken over.
    pub(crate) fn name(&self) -> Name {
        use {NumberKind::*, Scope::*};
        Name::Borrowed(match self {
            Self::Numbers(Route, it) => prefixed!(it, "routes"),
            Self::Numbers(Recorder, it) => prefixed!(it, "recorders"),
            Self::Numbers(Port, it) => prefixed!(it, "port-numbers"),
            Self::Chains(Route) => "routes",
            Self::Chains(_) => "recorders",
            Self::Backends(it, Main) => prefixed!(it, "backends"),
            Self::Backends(it, Local) => prefixed!(it, "local-backends"),
            Self::Pinned(it, Main) => prefixed!(it, "pins"),
            Self::Pinned(it, Local) => prefixed!(it, "local-pins"),
            Self::Arrivals(it) => prefixed!(it, "arrivals"),
            Self::Senders(it) => prefixed!(it, "senders"),
            Self::Counters(it, CounterKind::New) => prefixed!(it, "connections"),
            Self::Counters(it, CounterKind::Rejected) => prefixed!(it, "rejections"),
            Self::AffinityEndpoints => "affinity-endpoints",
            Self::AffinityOverflows => "affinity-overflows",
            Self::RangeAddresses => "range-addresses",
            Self::RangeLists => "range-lists",
            Self::Restricted(FrontendKey::Range) => "range-restricted",
            Self::Restricted(_) => "restricted",
            Self::AllowedSources(keyed_by, length) => {
                let prefix = if *keyed_by == FrontendKey::Range { "range-" } else { "" };
                return format!("{prefix}allowed-sources-{length}").into();
            }
            Self::Running => "running",
            Self::Superseded => "superseded",
            Self::ClusterIps => "cluster-ips",
            Self::DelegatedIps => "delegated-ips",
            Self::EqualOctets => "equal-octets",
            Self::LocalEndpoints => "local-endpoints",
            Self::HealthChecks => "health-checks",
            Self::PrimaryIp => "primary-ip",
            Self::Failover(set) => set.name(),
            Self::Reset(set) => set.name(),
            Self::Clients(map) => return map.name(),
        })
    }

    pub(crate) fn key(&self) -> Vec<Field> {
        match self {
            Self::Chains(_) => vec![NUMBER],
            Self::Numbers(_, keyed_by) | Self::Arrivals(keyed_by) | Self::Counters(keyed_by, _) => {
                keyed_by.fields(&[])
            }
            Self::Backends(keyed_by, _) => keyed_by.fields(&[numgen(2)]),
            Self::Pinned(keyed_by, _) => keyed_by.with_pin(),
            Self::Restricted(keyed_by) => keyed_by.fields(&[]),
            Self::AllowedSources(keyed_by, _) => keyed_by.fields(&[IP_SADDR]),
            Self::RangeAddresses | Self::RangeLists => vec![CT_ORIGINAL_DADDR],
            Self::ClusterIps
            | Self::DelegatedIps
            | Self::LocalEndpoints
            | Self::PrimaryIp
            | Self::AffinityEndpoints => {
                vec![IP_DADDR]
            }
            Self::AffinityOverflows => vec![CT_ORIGINAL_DADDR, CT_PROTOCOL, CT_ORIGINAL_DPORT],
            Self::Running | Self::Superseded => vec![numgen(1)],
            Self::EqualOctets => vec![octet(0), octet(1)],
            // `nft` has no type for a plain number, and prints that of a port in decimal.
            Self::HealthChecks => vec![IP_DADDR, TH_DPORT, TH_DPORT],
            Self::Failover(set) => set.key(),
            Self::Reset(set) => set.key(),
            Self::Clients(PinMap::Own(_)) => vec![IP_SADDR],
            // nft 1.0.6 aborts on a rule that changes a map with a key of more than 16 bytes.
            Self::Senders(FrontendKey::Address | FrontendKey::Range) => vec![IP_DADDR],
            Self::Senders(keyed_by) => keyed_by.fields(&[]),
            // For the same reason, a hash stands for the client.
            Self::Clients(PinMap::Shared | PinMap::Ranges) => vec![NUMBER, numgen(2)],
        }
    }

    pub(crate) fn data(&self) -> Data {
        match self {
            Self::Numbers(..) => Data::Fields(&[NUMBER]),
            Self::Chains(_) | Self::RangeLists => Data::Verdict,
            Self::Backends(keyed_by, _) | Self::Pinned(keyed_by, _) => keyed_by.backend(),
            Self::Clients(_) => Data::Fields(&[PIN]),
            Self::Senders(_) => Data::Fields(&[IP_SADDR]),
            Self::Failover(set) => set.data(),
            _ => Data::Nothing,
        }
    }

    /// Whether `nft` must be told the expressions, not just their types. It has no name for the
    /// type of a slot or an octet, and otherwise translates to a port only after a test of the protocol.
    pub(crate) fn needs_typeof(&self) -> bool {
        matches!(
            self,
            Self::Backends(..)
                | Self::Pinned(..)
                | Self::EqualOctets
                | Self::Running
                | Self::Superseded
                | Self::Clients(PinMap::Shared | PinMap::Ranges)
                | Self::Failover(FailoverSet::Alternatives(..) | FailoverSet::Attempts)
        )
    }

    /// Whether nearly every Service has elements in it.
    pub(crate) fn has_every_service(&self) -> bool {
        use {FailoverSet::*, FrontendKey::Address, Scope::Main};
        matches!(
            self,
            Self::Numbers(NumberKind::Route, Address)
                | Self::Backends(Address, Main)
                | Self::ClusterIps
                | Self::Failover(Frontends(Address) | Alternatives(Address, Main))
        )
    }

    pub(crate) fn has_counters(&self) -> bool {
        matches!(
            self,
            Self::Counters(..)
                | Self::Failover(FailoverSet::Rescues)
                | Self::Reset(ResetSet::Sent | ResetSet::Received)
        )
    }

    /// Without one, the kernel allows 65,535 elements in a set that rules fill.
    pub(crate) fn size(&self) -> Option<u32> {
        if let Self::Clients(map) = self { Some(map.size()) } else { None }
    }

    /// Whether its elements expire, and are no part of the ruleset. Nearly all such sets are filled by rules.
    pub(crate) fn is_dynamic(&self) -> bool {
        match self {
            Self::Failover(set) => set.timeout().is_some(),
            Self::Running | Self::Superseded => true,
            _ => matches!(
                self,
                Self::Clients(_) | Self::AffinityOverflows | Self::Arrivals(_) | Self::Senders(_)
            ),
        }
    }

    /// The declaration that all maps of a [`PinMap::Own`] share, apart from their names.
    pub(crate) fn any_clients(family: Family) -> nft::Set {
        Self::Clients(PinMap::Own(PortId::placeholder())).declare(family)
    }

    pub(crate) fn declare(&self, family: Family) -> nft::Set {
        let (key, data) = (self.key(), self.data());
        let length =
            |fields: &[Field]| fields.iter().map(|it| it.data_type.registers(family) * 4).sum();
        nft::Set {
            name: self.name(),
            key_type: user_data::type_number(&key, family),
            key_length: length(&key),
            data: match data {
                Data::Nothing => SetData::Nothing,
                Data::Verdict => SetData::Verdict,
                Data::Fields(fields) => SetData::Bytes {
                    data_type: user_data::type_number(fields, family),
                    length: length(fields),
                },
            },
            dynamic: self.is_dynamic(),
            size: self.size(),
            counters: self.has_counters(),
            user_data: user_data::of(&key, data, self.needs_typeof(), family),
        }
    }
}
