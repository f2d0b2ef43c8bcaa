//! The chains, their names and their hooks. [`rules`](super::rules) has their contents.

use std::fmt;
use std::num::NonZeroU32;

use sluice_model::{Host, TrafficPath};
use sluice_netfilter::nft::{Hook, HookKind, HookPoint, Name};

use super::affinity::PinMap;
use super::failover::FailoverChain;
use super::key::{FrontendKey, Scope};
use super::port_ranges::RangeList;
use super::set::Set;
use super::slots::Picker;

/// The version of the stored layout, as the name of an empty chain. Unlike a table's comment, that
/// name can be changed without replacing the table.
const LAYOUT: &str = "layout-2";

/// Just ahead of kube-proxy's -100 and 100, so that rules it has left behind cannot act first.
const BEFORE_DNAT: i32 = -105;
const BEFORE_SNAT: i32 = 95;
/// Just behind it. The kernel runs all NAT chains together, so this is still before [`AFTER_DNAT`].
const LAST_DNAT: i32 = -99;
/// The earliest that NAT chains can have. They end at the first translation, whoever makes it.
const FIRST_NAT: i32 = -199;
/// Ahead of the programs that may change the connection's mark.
const AFTER_CONNTRACK: i32 = -195;
/// Where a new connection has its endpoint, and ahead of the filters that may drop it.
const AFTER_DNAT: i32 = -95;

/// The variants are ordered so that a chain comes after those that it calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Chain {
    Layout,
    /// Gives the packet the ID of its port range among these.
    Ranges(RangeList),
    /// Gives the packet the ID of its port range, or none.
    LoadRange,
    /// Translates to the endpoint in one slot, if that slot is full.
    Draw(FrontendKey, Scope, Picker),
    Failover(FailoverChain),
    /// Drops the clients that a frontend does not allow. It looks for ranges of these prefix lengths.
    SourceRanges(FrontendKey, Vec<u8>),
    /// Gives the packet the number of its Service port.
    LoadPortNumber,
    /// Translates to the endpoint in a slot.
    Pick(FrontendKey, Scope, Picker),
    /// Translates to the endpoint that the packet's pin names.
    PickPinned(FrontendKey, Scope),
    /// Gives the packet its client's pin, or none. The map exists as long as this chain does.
    LoadPin(PinMap),
    /// What [`Chain::Sticky`] does, for a port range. It comes after the route, which needs the
    /// range's ID where the pin would be.
    StickyRange(Scope, Picker),
    /// [`FrontendKey::Address`] stands for NodePorts too.
    NoEndpoints(FrontendKey),
    /// Drops under the internal policy Local.
    NoLocalEndpoints(FrontendKey),
    Route(Route, Choice),
    /// Follows a client's pin while its endpoint is in use, and otherwise deletes the pin.
    Sticky(PinMap, Route),
    /// Pins a client to the endpoint that it was given, for this many seconds.
    RecordPin(PinMap, NonZeroU32),
    /// Find the [`Chain::RecordPin`] for a translated connection.
    AffinityOfRange,
    Affinity,
    NodePorts,
    PortRanges,
    Services,
    /// Route the connections that arrive, and those that the node makes.
    Received,
    Sent,
    /// These lead there ahead of kube-proxy's chains, or else behind them.
    Prerouting,
    Output,
    LatePrerouting,
    LateOutput,
    /// Notice that kube-proxy routes. With failover, its filter chains do that.
    SupersededPrerouting,
    SupersededOutput,
    /// Record pins, for endpoints on the node's own addresses and for all others.
    AffinityInput,
    AffinityPostrouting,
    Postrouting,
    /// Resets dead connections, as their packets arrive and as the node sends them.
    ResetPrerouting,
    ResetOutput,
}

impl Chain {
    /// The chains that every table has.
    pub(crate) const FIXED: [Self; 15] = [
        Self::Layout,
        Self::AffinityOfRange,
        Self::Affinity,
        Self::NodePorts,
        Self::PortRanges,
        Self::Services,
        Self::Received,
        Self::Sent,
        Self::LatePrerouting,
        Self::LateOutput,
        Self::Prerouting,
        Self::Output,
        Self::AffinityInput,
        Self::AffinityPostrouting,
        Self::Postrouting,
    ];

    const OPTIONAL: [Self; 4] = [
        Self::SupersededPrerouting,
        Self::SupersededOutput,
        Self::ResetPrerouting,
        Self::ResetOutput,
    ];

    /// The chains that [`fixed`](Self::fixed) gives under any settings.
    pub(crate) fn known() -> impl Iterator<Item = Self> {
        let failover = FailoverChain::retries().chain(FailoverChain::filters()).map(Self::Failover);
        let called = [Self::LoadRange, Self::LoadPortNumber].into_iter();
        called.chain(failover).chain(Self::FIXED).chain(Self::OPTIONAL)
    }

    /// The chains that do not depend on Services. They are chosen when the table is taken over.
    pub(crate) fn fixed(host: &Host) -> impl Iterator<Item = Self> + use<> {
        let (failover, resets) = (host.failover, host.reset_dead_flows);
        Self::known().filter(move |chain| match chain {
            Self::Failover(_) => failover,
            Self::SupersededPrerouting | Self::SupersededOutput => !failover,
            Self::ResetPrerouting | Self::ResetOutput => resets,
            _ => true,
        })
    }

    /// Whether it is one of the fixed chains that Services' chains call.
    pub(crate) fn is_called_by_services(&self) -> bool {
        matches!(
            self,
            Self::LoadRange | Self::LoadPortNumber | Self::Failover(FailoverChain::Retry(..))
        )
    }

    /// A picker after the chains that it draws with, and any other chain alone.
    pub(crate) fn with_draws(self) -> Vec<Self> {
        let Self::Pick(keyed_by, scope, picker) = self else { return vec![self] };
        let mut chains =
            Vec::from_iter(picker.draws().into_iter().map(|it| Self::Draw(keyed_by, scope, it)));
        chains.dedup();
        chains.push(self);
        chains
    }

    pub(crate) fn name(&self) -> Name {
        match self {
            Self::Layout => LAYOUT.into(),
            Self::Failover(chain) => chain.name().into(),
            Self::Ranges(list) => list.chain_name().into(),
            Self::LoadRange => "load-range".into(),
            Self::Draw(keyed_by, scope, draw) => {
                format!("draw-{}-{draw}", Set::Backends(*keyed_by, *scope).name()).into()
            }
            Self::Pick(keyed_by, scope, picker) => {
                format!("pick-{}-{picker}", Set::Backends(*keyed_by, *scope).name()).into()
            }
            Self::StickyRange(scope, picker) => {
                format!("sticky-{}-{picker}", Set::Backends(FrontendKey::Range, *scope).name())
                    .into()
            }
            Self::PickPinned(keyed_by, scope) => {
                format!("recall-{}", Set::Pinned(*keyed_by, *scope).name()).into()
            }
            Self::NoEndpoints(FrontendKey::Range) => "no-endpoints-for-range".into(),
            Self::NoEndpoints(_) => "no-endpoints".into(),
            Self::NoLocalEndpoints(FrontendKey::Range) => "no-local-endpoints-for-range".into(),
            Self::NoLocalEndpoints(_) => "no-local-endpoints".into(),
            Self::Route(route, Choice::Slot) => route.to_string().into(),
            Self::Route(route, Choice::Pinned) => format!("{route}-pinned").into(),
            Self::SourceRanges(FrontendKey::Range, _) => "range-source-ranges".into(),
            Self::SourceRanges(..) => "source-ranges".into(),
            Self::LoadPortNumber => "load-port-number".into(),
            Self::LoadPin(map) => format!("load-pin/{}", map.identifier()).into(),
            Self::Sticky(map, route) => format!("sticky/{}/{route}", map.identifier()).into(),
            Self::RecordPin(map, seconds) => {
                format!("remember/{}/{seconds}s", map.identifier()).into()
            }
            Self::Affinity => "affinity".into(),
            Self::AffinityOfRange => "affinity-of-range".into(),
            Self::PortRanges => "port-ranges".into(),
            Self::NodePorts => "nodeports".into(),
            Self::Services => "services".into(),
            Self::Received => "received".into(),
            Self::Sent => "sent-by-node".into(),
            Self::LatePrerouting => "late-prerouting".into(),
            Self::LateOutput => "late-output".into(),
            Self::SupersededPrerouting => "superseded-prerouting".into(),
            Self::SupersededOutput => "superseded-output".into(),
            Self::Prerouting => "prerouting".into(),
            Self::Output => "output".into(),
            Self::AffinityInput => "affinity-input".into(),
            Self::AffinityPostrouting => "affinity-postrouting".into(),
            Self::Postrouting => "postrouting".into(),
            Self::ResetPrerouting => "reset-prerouting".into(),
            Self::ResetOutput => "reset-output".into(),
        }
    }

    pub(crate) fn hook(&self) -> Option<Hook> {
        let (point, priority) = match self {
            Self::Prerouting => (HookPoint::Prerouting, BEFORE_DNAT),
            Self::Output => (HookPoint::Output, BEFORE_DNAT),
            Self::LatePrerouting => (HookPoint::Prerouting, LAST_DNAT),
            Self::LateOutput => (HookPoint::Output, LAST_DNAT),
            Self::SupersededPrerouting => (HookPoint::Prerouting, AFTER_DNAT),
            Self::SupersededOutput => (HookPoint::Output, AFTER_DNAT),
            Self::AffinityInput => (HookPoint::Input, FIRST_NAT),
            Self::AffinityPostrouting => (HookPoint::Postrouting, FIRST_NAT),
            Self::Postrouting => (HookPoint::Postrouting, BEFORE_SNAT),
            Self::ResetPrerouting => (HookPoint::Prerouting, AFTER_CONNTRACK),
            Self::ResetOutput => (HookPoint::Output, AFTER_CONNTRACK),
            Self::Failover(FailoverChain::Prerouting) => (HookPoint::Prerouting, AFTER_DNAT),
            Self::Failover(FailoverChain::Output) => (HookPoint::Output, AFTER_DNAT),
            _ => return None,
        };
        let kind = if Self::FIXED.contains(self) { HookKind::Nat } else { HookKind::Filter };
        Some(Hook { kind, point, priority })
    }
}

/// How a frontend that has endpoints is routed. Frontends with equal routes share a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Route {
    pub(crate) keyed_by: FrontendKey,
    pub(crate) path: TrafficPath,
    /// For the endpoints for outside clients, if those are separate.
    pub(crate) local: Option<Picker>,
    /// For the main endpoints.
    pub(crate) main: Picker,
}

/// How an endpoint is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Choice {
    /// By the route's pickers.
    Slot,
    /// By the client's pin. Except for a port range, the chain returns if that endpoint is not in use.
    Pinned,
}

impl Route {
    /// The chains in which the route ends.
    pub(crate) fn pickers(self, choice: Choice) -> impl Iterator<Item = Chain> {
        [Some(self.main_picker(choice)), self.local_picker(choice)].into_iter().flatten()
    }

    pub(crate) fn main_picker(self, choice: Choice) -> Chain {
        self.picker(choice, Scope::Main, self.main)
    }

    pub(crate) fn local_picker(self, choice: Choice) -> Option<Chain> {
        Some(self.picker(choice, Scope::Local, self.local?))
    }

    fn picker(self, choice: Choice, scope: Scope, picker: Picker) -> Chain {
        match (choice, self.keyed_by) {
            (Choice::Slot, keyed_by) => Chain::Pick(keyed_by, scope, picker),
            (Choice::Pinned, FrontendKey::Range) => Chain::StickyRange(scope, picker),
            (Choice::Pinned, keyed_by) => Chain::PickPinned(keyed_by, scope),
        }
    }
}

/// Part of a chain's name.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let main = self.main;
        let prefix = if self.keyed_by == FrontendKey::NodePort { "nodeport" } else { "external" };
        if self.keyed_by == FrontendKey::Range {
            f.write_str("range-")?;
        }
        match (self.path, self.local) {
            (TrafficPath::Internal, _) => write!(f, "cluster-ip-{main}"),
            (TrafficPath::InternalLocal, _) => write!(f, "cluster-ip-local-{main}"),
            (TrafficPath::External, _) => write!(f, "{prefix}-{main}"),
            (TrafficPath::ExternalOverflow, _) => write!(f, "{prefix}-{main}-overflow"),
            (TrafficPath::ExternalLocal, Some(local)) => write!(f, "{prefix}-{main}-local-{local}"),
            (TrafficPath::ExternalLocal, None) => write!(f, "{prefix}-{main}-local-0"),
        }
    }
}
