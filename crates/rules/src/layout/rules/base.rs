//! The rules of the base chains, and of the chains that find a packet's frontend.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use sluice_model::{Family, Host, NodePortScope, Stack};
use sluice_netfilter::nft::Compare;

use super::common::{LOCAL, count, masquerade_bit};
use crate::layout::chain::Chain;
use crate::layout::field::*;
use crate::layout::key::FrontendKey;
use crate::layout::set::{Set, Tally};
use crate::layout::statement::Statement::{self, *};
use crate::layout::statement::{BitOperator, Constant, DROP, Rule, jump};

/// The conntrack mark of a connection that is to be reset. It is a whole value and not a bit, so
/// that the marks of other programs cannot be mistaken for it.
pub const DEAD_FLOW_MARK: u32 = 0x736c_7565;

/// The connection's destination has been translated (`IPS_DST_NAT`).
const IS_TRANSLATED: Statement = MatchFlags(CT_STATUS, Constant::Symbol("dnat", 0x20));
const ORIGINAL: Constant = Constant::Symbol("original", 0);

/// A packet that arrives for one of the node's own addresses is for a local program, so it is
/// never refused.
pub(super) fn prerouting(stack: &Stack) -> Vec<Rule> {
    route_or_refuse(stack, &[FIB_DADDR_TYPE.is_not(LOCAL)])
}

pub(super) fn output(host: &Host, stack: &Stack) -> Vec<Rule> {
    [to_drain_gate(host, stack), route_or_refuse(stack, &[])].concat()
}

pub(super) fn input() -> Vec<Rule> {
    vec![vec![IS_TRANSLATED, jump(Chain::Affinity)]]
}

pub(super) fn postrouting(host: &Host, stack: &Stack) -> Vec<Rule> {
    // The other proxy has seen the packet by now, and has left it untranslated.
    let untranslated = |&range| vec![IP_DADDR.is(range), Set::DelegatedIps.contains(), DROP];
    let marked = Match(masquerade_bit(host, BitOperator::And), Compare::IsNot, Constant::Number(0));
    let unmark = Assign(META_MARK, masquerade_bit(host, BitOperator::Xor));
    (stack.service_cidrs.iter().map(untranslated))
        .chain([
            vec![IS_TRANSLATED, jump(Chain::Affinity)],
            vec![marked, unmark, Masquerade],
            vec![IS_TRANSLATED, Set::Hairpins.contains(), Masquerade],
        ])
        .collect()
}

/// The direction is tested because the reset itself passes these chains, as a reply.
pub(super) fn reset_dead_flows() -> Vec<Rule> {
    let is_dead = CT_MARK.is(Constant::Hex(DEAD_FLOW_MARK));
    vec![vec![is_dead, CT_DIRECTION.is(ORIGINAL), RejectWithReset]]
}

pub(super) fn services(host: &Host, family: Family) -> Vec<Rule> {
    [dispatch(host, FrontendKey::Address), to_node_ports(&host.stacks[family], family)].concat()
}

/// The frontend is looked up twice. A look-up can miss an element at the moment it is replaced,
/// and a commit can empty the slots of the chain that the first look-up named.
pub(super) fn dispatch(host: &Host, keyed_by: FrontendKey) -> Vec<Rule> {
    let count = host.service_metrics.then(|| vec![count(keyed_by, Tally::New)]);
    let look_up = vec![Set::Frontends(keyed_by).vmap()];
    count.into_iter().chain([look_up.clone(), look_up]).collect()
}

fn to_node_ports(stack: &Stack, family: Family) -> Vec<Rule> {
    let loopback = match family {
        Family::V4 => IpNet::new_assert(Ipv4Addr::new(127, 0, 0, 0).into(), 8),
        Family::V6 => IpAddr::from(Ipv6Addr::LOCALHOST).into(),
    };
    let rule = |range: Option<IpNet>| {
        let has_loopback = range.is_none_or(|range| range.contains(&loopback));
        (range.map(|range| IP_DADDR.is(range)).into_iter())
            .chain(has_loopback.then(|| IP_DADDR.is_not(loopback)))
            .chain([FIB_DADDR_TYPE.is(LOCAL), jump(Chain::NodePorts)])
            .collect()
    };
    match &stack.nodeports {
        NodePortScope::All => vec![rule(None)],
        NodePortScope::Within(ranges) => ranges.iter().copied().map(Some).map(rule).collect(),
    }
}

/// The kubelet sends a pod's preStop hook to the pod's address, so it is redirected to sluice.
fn to_drain_gate(host: &Host, stack: &Stack) -> Vec<Rule> {
    let Some(port) = host.drain_port.map(|it| u32::from(it.get())) else { return Vec::new() };
    let ranges = stack.pod_cidrs.iter().map(|&range| IP_DADDR.is(range));
    let pods = [Set::LocalEndpoints.contains()].into_iter().chain(ranges);
    pods.map(|is_pod| vec![TCP_DPORT.is(Constant::Number(port)), is_pod, Redirect]).collect()
}

/// Routes Services, and then refuses the packets for a ClusterIP that matched no frontend.
fn route_or_refuse(stack: &Stack, refuse_if: &[Statement]) -> Vec<Rule> {
    let unknown_port = [&[Set::ClusterIps.contains()], refuse_if, &[Reject]].concat();
    let unallocated =
        |&range| [&[IP_DADDR.is(range), Set::DelegatedIps.lacks()], refuse_if, &[DROP]].concat();
    let rules = [vec![jump(Chain::Services)], unknown_port];
    rules.into_iter().chain(stack.service_cidrs.iter().map(unallocated)).collect()
}
