//! The rules of the base chains, and of the chains that find a packet's frontend.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use sluice_model::{
    AddressAction, AddressClause, Addresses, Family, Host, NodePortScope, Stack, Stage,
};
use sluice_netfilter::nft::Compare;

use super::common::{IS_TRANSLATED, LOCAL, count, masquerade_bit, reject};
use crate::layout::chain::Chain;
use crate::layout::dispatch::NumberKind;
use crate::layout::failover::PROBE_PRIORITY;
use crate::layout::field::*;
use crate::layout::key::FrontendKey;
use crate::layout::pin::NUMBER;
use crate::layout::set::{CounterKind, Set};
use crate::layout::statement::Statement::*;
use crate::layout::statement::{ACCEPT, BitOperator, Constant, DROP, Rule, concat, jump};

/// The conntrack mark of a connection that is to be reset. It is a whole value and not a bit, so
/// that the marks of other programs cannot be mistaken for it.
pub const DEAD_FLOW_MARK: u32 = 0x736c_7565;

const ORIGINAL: Constant = Constant::Symbol("original", 0);

pub(super) fn received(host: &Host, family: Family) -> Vec<Rule> {
    [vec![vec![jump(Chain::Services)]], address_rules(Stage::Received, host, family)].concat()
}

pub(super) fn sent(host: &Host, family: Family) -> Vec<Rule> {
    let stage = |stage| address_rules(stage, host, family);
    // An endpoint can have its frontend's address and port, and a probe must not go to its sibling.
    let skip_probes = vec![META_PRIORITY.is(Constant::Number(PROBE_PRIORITY)), ACCEPT];
    let look_up = (host.failover.then_some(skip_probes).into_iter())
        .chain(masquerade_cluster_ips(host))
        .chain([vec![jump(Chain::Services)]]);
    [stage(Stage::BeforeLookup), look_up.collect(), stage(Stage::Sent)].concat()
}

/// A node that holds the ClusterIPs, as IPVS leaves it, sends from the one that it connects to, and no
/// reply finds its way back there.
fn masquerade_cluster_ips(host: &Host) -> Option<Rule> {
    let is_from_cluster_ip = MatchSet(IP_SADDR.into(), Compare::Is, Set::ClusterIps);
    let mark = Assign(META_MARK, masquerade_bit(host, BitOperator::Or));
    (!host.masquerade_all).then(|| vec![is_from_cluster_ip, Set::ClusterIps.contains(), mark])
}

/// A connection does not count as translated if its frontend is its endpoint's own address and port.
pub(super) fn record_pins() -> Vec<Rule> {
    vec![vec![Set::AffinityEndpoints.contains(), jump(Chain::Affinity)]]
}

pub(super) fn postrouting(host: &Host, family: Family) -> Vec<Rule> {
    let marked = Match(masquerade_bit(host, BitOperator::And), Compare::IsNot, Constant::Number(0));
    let unmark = Assign(META_MARK, masquerade_bit(host, BitOperator::Xor));
    address_rules(Stage::Leaving, host, family)
        .into_iter()
        .chain([vec![marked, unmark, Masquerade], hairpin(family)])
        .collect()
}

/// Masquerades a pod that a Service has sent to itself. The addresses are compared in the packet, so
/// this holds whichever node the slices name. Most connections differ in the first octet tested.
fn hairpin(family: Family) -> Rule {
    let pairs = IP_SADDR.octets(family).zip(IP_DADDR.octets(family));
    let equal =
        pairs.map(|(from, to)| MatchSet(concat(&[from, to]), Compare::Is, Set::EqualOctets));
    equal.chain([IS_TRANSLATED, Masquerade]).collect()
}

/// The direction is tested because the reset itself passes these chains, as a reply.
pub(super) fn reset_dead_flows() -> Vec<Rule> {
    let is_dead = CT_MARK.is(Constant::Hex(DEAD_FLOW_MARK));
    vec![vec![is_dead, CT_DIRECTION.is(ORIGINAL), RejectWithReset]]
}

pub(super) fn services(host: &Host, family: Family) -> Vec<Rule> {
    let to_ranges = vec![vec![Set::RangeAddresses.contains(), jump(Chain::PortRanges)]];
    [dispatch(host, FrontendKey::Address), to_ranges, to_node_ports(&host.stacks[family], family)]
        .concat()
}

/// The frontend is looked up twice. A look-up can miss an element at the moment it is replaced,
/// and a commit can empty the slots of the chain that the first look-up named.
pub(super) fn dispatch(host: &Host, keyed_by: FrontendKey) -> Vec<Rule> {
    let count = host.service_metrics.then(|| vec![count(keyed_by, CounterKind::New)]);
    count.into_iter().chain([look_up_route(keyed_by), look_up_route(keyed_by)]).collect()
}

pub(super) fn look_up_route(keyed_by: FrontendKey) -> Rule {
    let route = Set::Numbers(NumberKind::Route, keyed_by).look_up();
    vec![Assign(NUMBER, route), Set::Chains(NumberKind::Route).vmap()]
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

/// Translates the model's clauses for the connections that are not for a frontend.
fn address_rules(stage: Stage, host: &Host, family: Family) -> Vec<Rule> {
    let rules = |clause: AddressClause| {
        let port = clause.tcp_port.map(|port| TCP_DPORT.is(Constant::Number(port.get().into())));
        let addresses = match clause.addresses {
            Addresses::LocalEndpoints => vec![Set::LocalEndpoints.contains()],
            Addresses::PodCidr(range) => vec![IP_DADDR.is(range)],
            Addresses::ClusterIps => vec![Set::ClusterIps.contains()],
            Addresses::NotDelegated(range) => vec![IP_DADDR.is(range), Set::DelegatedIps.lacks()],
            Addresses::Delegated(range) => vec![IP_DADDR.is(range), Set::DelegatedIps.contains()],
        };
        let not_to_node = clause.except_node_addresses.then(|| FIB_DADDR_TYPE.is_not(LOCAL));
        let tests = Vec::from_iter(port.into_iter().chain(addresses).chain(not_to_node));
        match clause.action {
            AddressAction::Redirect => vec![[tests, vec![Redirect]].concat()],
            AddressAction::Reject => reject(&tests).into(),
            AddressAction::Drop => vec![[tests, vec![DROP]].concat()],
        }
    };
    stage.clauses(host, family).into_iter().flat_map(rules).collect()
}
