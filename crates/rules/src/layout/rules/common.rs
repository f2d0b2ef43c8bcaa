//! Statements and rules that several chains use.

use sluice_model::{Host, Protocol};

use crate::layout::field::{CT_STATUS, META_L4PROTO, META_MARK, META_PRIORITY};
use crate::layout::key::FrontendKey;
use crate::layout::set::{CounterKind, Set};
use crate::layout::statement::{BitOperator, Constant, Expression, Rule, Statement};

/// `RTN_LOCAL`, the route type of the node's own addresses.
pub(super) const LOCAL: Constant = Constant::Symbol("local", 2);

/// The connection's destination has been translated (`IPS_DST_NAT`).
pub(super) const IS_TRANSLATED: Statement =
    Statement::MatchFlags(CT_STATUS, Constant::Symbol("dnat", 0x20));

pub(super) const NO_PRIORITY: Constant = Constant::Symbol("none", 0);

/// Removes the pin or the number that the packet carries.
pub(super) fn clear_priority() -> Statement {
    META_PRIORITY.set_to(NO_PRIORITY)
}

/// The packet's mark, combined with the bit that asks for masquerade.
pub(super) fn masquerade_bit(host: &Host, operator: BitOperator) -> Expression {
    Expression::Bitwise(META_MARK, operator, Constant::Hex(host.masquerade_bit.mask()))
}

/// The rules that refuse a packet for which `tests` hold. TCP gets a reset, because the kernel limits
/// the rate of ICMP errors, and a client that gets none hangs.
pub(super) fn reject(tests: &[Statement]) -> [Rule; 2] {
    let is_tcp = META_L4PROTO.is(Constant::Protocol(Protocol::Tcp));
    [
        [&[is_tcp], tests, &[Statement::RejectWithReset]].concat(),
        [tests, &[Statement::Reject]].concat(),
    ]
}

/// `refusal` is a rule that ends in a reject or a drop. With `--service-metrics`, a copy that also
/// counts goes first for each of `keys`. The original stays, so that a missing counter lets no
/// packet through.
pub(super) fn count_refusal(host: &Host, keys: &[FrontendKey], refusal: Rule) -> Vec<Rule> {
    let counted = |&keyed_by| {
        let mut rule = refusal.clone();
        rule.insert(refusal.len() - 1, count(keyed_by, CounterKind::Rejected));
        rule
    };
    let mut rules = Vec::from_iter(keys.iter().filter(|_| host.service_metrics).map(counted));
    rules.push(refusal);
    rules
}

/// Each element of these sets has a counter, so looking the frontend up counts the packet.
pub(super) fn count(keyed_by: FrontendKey, kind: CounterKind) -> Statement {
    Set::Counters(keyed_by, kind).contains()
}
