//! The rules that find a connection's [port range](crate::layout::port_ranges). They read conntrack,
//! so they serve before and after the translation, and for replies and ICMP errors.

use sluice_model::Host;
use sluice_netfilter::nft::Compare;

use super::base::look_up_route;
use super::common::{clear_priority, count};
use crate::layout::chain::Chain;
use crate::layout::field::{CT_ORIGINAL_DPORT, CT_PROTOCOL};
use crate::layout::key::FrontendKey;
use crate::layout::port_ranges::{RANGE, RangeList, RangePart};
use crate::layout::set::{CounterKind, Set};
use crate::layout::statement::{Constant, RETURN, Rule, Statement, goto, jump};

/// The rule that gives the packet the ID of its range, if frontends of this kind need one.
pub(super) fn load_if_needed(keyed_by: FrontendKey) -> Option<Rule> {
    (keyed_by == FrontendKey::Range).then(load_range)
}

pub(super) fn load_range() -> Rule {
    vec![jump(Chain::LoadRange)]
}

pub(super) fn compare(list: &RangeList) -> Vec<Rule> {
    let port = |sense, port: u16| {
        Statement::Match(CT_ORIGINAL_DPORT.into(), sense, Constant::Number(port.into()))
    };
    let rule = |&RangePart { protocol, ports: [first, last], id }| {
        vec![
            CT_PROTOCOL.is(Constant::Protocol(protocol)),
            port(Compare::AtLeast, first),
            port(Compare::AtMost, last),
            RANGE.set_to(Constant::Hex(id)),
            RETURN,
        ]
    };
    let to_section = |section: RangeList| {
        let &RangePart { protocol, ports: [_, last], .. } = section.parts.last()?;
        let is_protocol = CT_PROTOCOL.is(Constant::Protocol(protocol));
        Some(vec![is_protocol, port(Compare::AtMost, last), goto(Chain::Ranges(section))])
    };
    let sections = Vec::from_iter(list.sections().filter_map(to_section));
    if sections.is_empty() { list.parts.iter().map(rule).collect() } else { sections }
}

/// The address is looked up twice, because a look-up can miss an element that is being replaced.
pub(super) fn load() -> Vec<Rule> {
    let look_up = vec![Set::RangeLists.vmap()];
    vec![vec![clear_priority()], look_up.clone(), look_up]
}

/// As for a declared port, the frontend is looked up twice.
pub(super) fn dispatch(host: &Host) -> Vec<Rule> {
    let count = host.service_metrics.then(|| vec![count(FrontendKey::Range, CounterKind::New)]);
    let look_up = || look_up_route(FrontendKey::Range);
    let rest = [look_up(), load_range(), look_up(), vec![clear_priority()]];
    [load_range()].into_iter().chain(count).chain(rest).collect()
}
