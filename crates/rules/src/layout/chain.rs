//! The chains. A chain's rules follow from its name and the node's settings, never from endpoints.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;
use std::sync::Arc;

use ipnet::IpNet;
use sluice_model::{Family, Host, NodePortScope, Protocol, Stack};
use sluice_netfilter::nft::Compare::{Is, IsNot};
use sluice_netfilter::nft::{Hook, HookKind, HookPoint, Name};

use crate::DEAD_FLOW_MARK;
use crate::compile::frontend::PortId;
use crate::layout::counters::{count_new, count_refusal};
use crate::layout::route::{Choice, Route, guard};
use crate::layout::set::{FrontendKey, Scope, Set};
use crate::layout::slots::SizeClass;
use crate::layout::statement::Statement::{self, *};
use crate::layout::statement::{End, Field, Rule};

/// The version of the stored layout, as the name of an empty chain: unlike a table's comment, that
/// can be changed without replacing the table.
const LAYOUT: &str = "layout-1";

/// Just ahead of kube-proxy's -100 and 100, so that its leftovers cannot get in first.
const BEFORE_DNAT: i32 = -105;
const BEFORE_SNAT: i32 = 95;
/// Before other programs can change the connection's mark.
const AFTER_CONNTRACK: i32 = -195;

/// A chain comes after those that it calls.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Chain {
    Layout,
    /// Translates to a random endpoint.
    Pick(FrontendKey, Scope, SizeClass),
    /// Translates to the endpoint that the packet's pin names.
    PickPinned(FrontendKey, Scope),
    NoEndpoints,
    /// Drops under the internal policy Local. Only a node that counts needs a chain for that.
    NoLocalEndpoints,
    Route(Route, Choice),
    /// Follows a client's pin while it is good, and otherwise forgets it.
    Sticky(Arc<PortId>, Route),
    /// Pins a client, for so many seconds, to the endpoint that it got.
    RecordPin(Arc<PortId>, NonZeroU32),
    /// Finds the [`Chain::RecordPin`] for a translated connection.
    Affinity,
    NodePorts,
    Services,
    Prerouting,
    Output,
    Input,
    Postrouting,
    /// Resets dead connections, as their packets arrive and as the node sends them.
    ResetPrerouting,
    ResetOutput,
}

impl Chain {
    /// The chains that every table has.
    pub(crate) const FIXED: [Self; 8] = [
        Self::Layout,
        Self::Affinity,
        Self::NodePorts,
        Self::Services,
        Self::Prerouting,
        Self::Output,
        Self::Input,
        Self::Postrouting,
    ];

    pub(crate) const RESETS: [Self; 2] = [Self::ResetPrerouting, Self::ResetOutput];

    /// The chains that a table has whatever its Services. They are settled when it is made.
    pub(crate) fn fixed(host: &Host) -> impl Iterator<Item = &'static Self> + use<> {
        let resets: &[Self] = if host.reset_dead_flows { &Self::RESETS } else { &[] };
        Self::FIXED.iter().chain(resets)
    }

    pub(crate) fn name(&self) -> Name {
        match self {
            Self::Layout => LAYOUT.into(),
            Self::Pick(keyed_by, scope, class) => {
                format!("pick-{}-{}", Set::Backends(*keyed_by, *scope).name(), class.size()).into()
            }
            Self::PickPinned(keyed_by, scope) => {
                format!("recall-{}", Set::Pinned(*keyed_by, *scope).name()).into()
            }
            Self::NoEndpoints => "no-endpoints".into(),
            Self::NoLocalEndpoints => "no-local-endpoints".into(),
            Self::Route(route, Choice::Random) => route.to_string().into(),
            Self::Route(route, Choice::Pinned) => format!("{route}-pinned").into(),
            Self::Sticky(port, route) => format!("sticky/{}/{route}", port.identifier()).into(),
            Self::RecordPin(port, seconds) => {
                format!("remember/{}/{seconds}s", port.identifier()).into()
            }
            Self::Affinity => "affinity".into(),
            Self::NodePorts => "nodeports".into(),
            Self::Services => "services".into(),
            Self::Prerouting => "prerouting".into(),
            Self::Output => "output".into(),
            Self::Input => "input".into(),
            Self::Postrouting => "postrouting".into(),
            Self::ResetPrerouting => "reset-prerouting".into(),
            Self::ResetOutput => "reset-output".into(),
        }
    }

    pub(crate) fn hook(&self) -> Option<Hook> {
        let (point, priority) = match self {
            Self::Prerouting => (HookPoint::Prerouting, BEFORE_DNAT),
            Self::Output => (HookPoint::Output, BEFORE_DNAT),
            Self::Input => (HookPoint::Input, BEFORE_SNAT),
            Self::Postrouting => (HookPoint::Postrouting, BEFORE_SNAT),
            Self::ResetPrerouting => (HookPoint::Prerouting, AFTER_CONNTRACK),
            Self::ResetOutput => (HookPoint::Output, AFTER_CONNTRACK),
            _ => return None,
        };
        let kind = if Self::RESETS.contains(self) { HookKind::Filter } else { HookKind::Nat };
        Some(Hook { kind, point, priority })
    }

    pub(crate) fn rules(&self, host: &Host, family: Family) -> Vec<Rule> {
        let stack = &host.stacks[family];
        match self {
            Self::Layout => Vec::new(),
            &Self::Pick(keyed_by, scope, class) => pick(keyed_by, scope, class),
            &Self::PickPinned(keyed_by, scope) => {
                vec![vec![Dnat(keyed_by.key(&[Field::Pin]), Set::Pinned(keyed_by, scope))]]
            }
            Self::NoEndpoints => {
                [guard(host), count_refusal(host, &FrontendKey::BOTH, vec![Reject])].concat()
            }
            Self::NoLocalEndpoints => count_refusal(host, &[FrontendKey::Address], vec![Drop]),
            Self::Route(route, choice) => route.rules(*choice, host, family),
            Self::Sticky(port, route) => vec![
                vec![ClearPin],
                vec![LoadPin(port.clone()), Jump(Self::Route(*route, Choice::Pinned))],
                vec![DeletePin(port.clone())],
                vec![ClearPin, Goto(Self::Route(*route, Choice::Random))],
            ],
            // Saving fails when the map is full, so clearing has a rule of its own.
            Self::RecordPin(port, seconds) => {
                vec![vec![ComputePin, SavePin(port.clone(), *seconds)], vec![ClearPin]]
            }
            Self::Affinity => affinity(),
            Self::NodePorts => dispatch(host, FrontendKey::NodePort),
            Self::Services => {
                [dispatch(host, FrontendKey::Address), to_node_ports(stack, family)].concat()
            }
            // What arrives for an address that the node holds is for some local program.
            Self::Prerouting => entrance(stack, &[OnNode(End::Destination, IsNot)]),
            Self::Output => [to_drain_gate(host, stack), entrance(stack, &[])].concat(),
            Self::Input => vec![vec![Translated, Jump(Self::Affinity)]],
            Self::Postrouting => postrouting(host, stack),
            // The reset itself passes here, as a reply.
            Self::ResetPrerouting | Self::ResetOutput => {
                vec![vec![ConnectionMark(DEAD_FLOW_MARK), FromClient, Reset]]
            }
        }
    }
}

/// Twice, because a look-up can miss an element at the moment it is replaced, and because the
/// chain that it names may be of no use a moment later.
fn dispatch(host: &Host, keyed_by: FrontendKey) -> Vec<Rule> {
    let look_up = vec![Dispatch(keyed_by.key(&[]), Set::Frontends(keyed_by))];
    count_new(host, keyed_by).into_iter().chain([look_up.clone(), look_up]).collect()
}

fn to_node_ports(stack: &Stack, family: Family) -> Vec<Rule> {
    let loopback = match family {
        Family::V4 => IpNet::new_assert(Ipv4Addr::new(127, 0, 0, 0).into(), 8),
        Family::V6 => IpAddr::from(Ipv6Addr::LOCALHOST).into(),
    };
    let rule = |range: Option<IpNet>| {
        let has_loopback = range.is_none_or(|range| range.contains(&loopback));
        let within = range.map(|range| Within(End::Destination, Is, range));
        let not_loopback = has_loopback.then_some(Within(End::Destination, IsNot, loopback));
        let rest = [OnNode(End::Destination, Is), Jump(Chain::NodePorts)];
        within.into_iter().chain(not_loopback).chain(rest).collect()
    };
    match &stack.nodeports {
        NodePortScope::All => vec![rule(None)],
        NodePortScope::Within(ranges) => ranges.iter().copied().map(Some).map(rule).collect(),
    }
}

/// The kubelet sends a pod's preStop hook to the pod's address.
fn to_drain_gate(host: &Host, stack: &Stack) -> Vec<Rule> {
    let Some(port) = host.drain_port else { return Vec::new() };
    let ranges = stack.pod_cidrs.iter().map(|&range| Within(End::Destination, Is, range));
    let pods = [In(Is, Set::LocalEndpoints)].into_iter().chain(ranges);
    pods.map(|is_pod| vec![TcpPort(port.get()), is_pod, Redirect]).collect()
}

/// Routes Services, and then stops what is for a ClusterIP but has found no frontend.
fn entrance(stack: &Stack, only_if: &[Statement]) -> Vec<Rule> {
    let mut rules = vec![
        vec![Jump(Chain::Services)],
        [&[In(Is, Set::ClusterIps)], only_if, &[Reject]].concat(),
    ];
    rules.extend(stack.service_cidrs.iter().map(|&range| {
        let unallocated = [Within(End::Destination, Is, range), In(IsNot, Set::DelegatedIps)];
        [&unallocated, only_if, &[Drop]].concat()
    }));
    rules
}

fn pick(keyed_by: FrontendKey, scope: Scope, class: SizeClass) -> Vec<Rule> {
    let draw =
        |below| vec![Dnat(keyed_by.key(&[Field::Slot(below)]), Set::Backends(keyed_by, scope))];
    // A packet that left untranslated would leave a conntrack entry that misleads its retries.
    // Local slots also vanish when the policy becomes Cluster, so there the packet returns, to be
    // dispatched again.
    let end = (scope == Scope::Main).then(|| vec![Drop]);
    class.draws().map(draw).chain(end).collect()
}

/// `nft` knows the type of the original port only after a test for one protocol.
///
/// Another Service's port may have a NodePort's number. Its clients then refresh their pin for that
/// NodePort, or get one that names no endpoint and is dropped at its first use.
fn affinity() -> Vec<Rule> {
    let key = [Field::OriginalDestination, Field::Protocol, Field::OriginalPort];
    let keys = [(FrontendKey::Address, &key[..]), (FrontendKey::NodePort, &key[1..])];
    let rules = |(keyed_by, key): (FrontendKey, &[Field])| {
        let dispatch = Dispatch(key.to_vec(), Set::Affinity(keyed_by));
        Protocol::ALL.map(|protocol| vec![Statement::Protocol(protocol), dispatch.clone()])
    };
    keys.into_iter().flat_map(rules).collect()
}

fn postrouting(host: &Host, stack: &Stack) -> Vec<Rule> {
    // By now the other proxy has had its turn.
    let untranslated =
        |&range| vec![Within(End::Destination, Is, range), In(Is, Set::DelegatedIps), Drop];
    let bit = host.masquerade_bit;
    (stack.service_cidrs.iter().map(untranslated))
        .chain([
            vec![Translated, Jump(Chain::Affinity)],
            vec![Marked(bit), Unmark(bit), Masquerade],
            vec![Translated, In(Is, Set::Hairpins), Masquerade],
        ])
        .collect()
}
