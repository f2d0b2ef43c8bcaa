//! The rules that decide the table's [precedence](crate::layout::precedence).

use sluice_model::Host;
use sluice_netfilter::nft::{Compare, SetUpdate};

use super::common::{IS_TRANSLATED, LOCAL, clear_priority, masquerade_bit};
use crate::layout::chain::Chain;
use crate::layout::field::{FIB_DADDR_TYPE, META_MARK, META_PRIORITY};
use crate::layout::precedence::{LEFT_PRIORITY, SUPERSEDED_TIMEOUT};
use crate::layout::set::Set;
use crate::layout::statement::{ACCEPT, BitOperator, Constant, Rule, Statement, goto};

const LEFT: Constant = Constant::Hex(LEFT_PRIORITY);

pub(super) fn early(route: Chain, host: &Host) -> Vec<Rule> {
    let mut rules = vec![
        vec![Set::Running.contains(), goto(route)],
        vec![Set::ClusterIps.contains(), META_PRIORITY.set_to(LEFT)],
    ];
    if host.replaces_ipvs {
        let mark = Statement::Assign(META_MARK, masquerade_bit(host, BitOperator::Or));
        rules.push([&to_local_cluster_ip()[..], &[Set::Superseded.lacks(), mark]].concat());
    }
    rules
}

/// It does not ask whether a daemon runs, since one may have started after the packet passed the
/// early chain.
pub(super) fn late(route: Chain, host: &Host) -> Vec<Rule> {
    let bit = masquerade_bit(host, BitOperator::And);
    let is_marked = Statement::Match(bit, Compare::IsNot, Constant::Number(0));
    let notice_ipvs = [&to_local_cluster_ip()[..], &[is_marked, note_successor()]].concat();
    (host.replaces_ipvs.then_some(notice_ipvs).into_iter())
        .chain([vec![META_PRIORITY.is(LEFT), clear_priority()]])
        .chain([vec![Set::Superseded.lacks(), goto(route)]])
        .collect()
}

/// No daemon runs, and the ClusterIP is the node's own, as IPVS needs it to be.
fn to_local_cluster_ip() -> [Statement; 2] {
    [META_PRIORITY.is(LEFT), FIB_DADDR_TYPE.is(LOCAL)]
}

fn note_successor() -> Statement {
    Set::Superseded.update(SetUpdate::Refresh(SUPERSEDED_TIMEOUT))
}

/// For a filter chain after the translation. A program that redirects connections to the node
/// itself, as a transparent proxy does, is no successor.
pub(super) fn notice_kube_proxy() -> Rule {
    vec![
        META_PRIORITY.is(LEFT),
        clear_priority(),
        IS_TRANSLATED,
        FIB_DADDR_TYPE.is_not(LOCAL),
        note_successor(),
    ]
}

/// Keeps failover from acting on kube-proxy's connections.
pub(super) fn accept_if_superseded() -> Rule {
    vec![Set::Superseded.contains(), Set::Running.lacks(), ACCEPT]
}
