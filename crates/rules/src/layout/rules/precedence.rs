//! The rules that decide the table's [precedence](crate::layout::precedence).

use sluice_netfilter::nft::SetUpdate;

use super::common::{IS_TRANSLATED, LOCAL, clear_priority};
use crate::layout::chain::Chain;
use crate::layout::field::{FIB_DADDR_TYPE, META_PRIORITY};
use crate::layout::precedence::{LEFT_PRIORITY, SUPERSEDED_TIMEOUT};
use crate::layout::set::Set;
use crate::layout::statement::{ACCEPT, Constant, Rule, goto};

const LEFT: Constant = Constant::Hex(LEFT_PRIORITY);

pub(super) fn early(route: Chain) -> Vec<Rule> {
    vec![
        vec![Set::Running.contains(), goto(route)],
        vec![Set::ClusterIps.contains(), META_PRIORITY.set_to(LEFT)],
    ]
}

/// It does not ask whether a daemon runs, since one may have started after the packet passed the
/// early chain.
pub(super) fn late(route: Chain) -> Vec<Rule> {
    vec![vec![META_PRIORITY.is(LEFT), clear_priority()], vec![Set::Superseded.lacks(), goto(route)]]
}

/// For a filter chain after the translation. A program that redirects connections to the node
/// itself, as a transparent proxy does, is no successor.
pub(super) fn notice_kube_proxy() -> Rule {
    let note = Set::Superseded.update(SetUpdate::Refresh(SUPERSEDED_TIMEOUT));
    vec![
        META_PRIORITY.is(LEFT),
        clear_priority(),
        IS_TRANSLATED,
        FIB_DADDR_TYPE.is_not(LOCAL),
        note,
    ]
}

/// Keeps failover from acting on kube-proxy's connections.
pub(super) fn accept_if_superseded() -> Rule {
    vec![Set::Superseded.contains(), Set::Running.lacks(), ACCEPT]
}
