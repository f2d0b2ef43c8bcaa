//! The rules of `loadBalancerSourceRanges`.

use ipnet::IpNet;
use sluice_model::{Family, Host};
use sluice_netfilter::nft::Compare;

use super::common::count_refusal;
use crate::layout::chain::Chain;
use crate::layout::field::IP_SADDR;
use crate::layout::key::FrontendKey;
use crate::layout::set::Set;
use crate::layout::statement::Statement::MatchSet;
use crate::layout::statement::{BitOperator, DROP, Expression, RETURN, Rule, jump};

/// The rule that drops the clients whom the packet's frontend does not allow.
pub(super) fn check(keyed_by: FrontendKey) -> Rule {
    vec![Set::Restricted(keyed_by).contains(), jump(Chain::SourceRanges(keyed_by, Vec::new()))]
}

/// Everything is looked up twice before a client is dropped, because a commit can move its range to
/// a set that the packet has already passed, or lift the restriction.
pub(super) fn rules(
    keyed_by: FrontendKey,
    lengths: &[u8],
    host: &Host,
    family: Family,
) -> Vec<Rule> {
    let admit = |&length: &u8| {
        let range = IpNet::new_assert(family.unspecified(), length);
        let source = match length < range.max_prefix_len() {
            true => {
                Expression::Bitwise(IP_SADDR, BitOperator::And, IpNet::from(range.netmask()).into())
            }
            false => IP_SADDR.into(),
        };
        let frontend = keyed_by.fields(&[]).into_iter().map(Expression::from);
        let key = Expression::Concat(frontend.chain([source]).collect());
        vec![MatchSet(key, Compare::Is, Set::AllowedSources(keyed_by, length)), RETURN]
    };
    let refuse = count_refusal(host, &[keyed_by], vec![Set::Restricted(keyed_by).contains(), DROP]);
    lengths.iter().chain(lengths).map(admit).chain(refuse).collect()
}
