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
pub(super) fn check() -> Rule {
    vec![Set::Restricted.contains(), jump(Chain::SourceRanges(Vec::new()))]
}

/// Everything is looked up twice before a client is dropped, because a commit can move its range to
/// a set that the packet has already passed, or lift the restriction.
pub(super) fn rules(lengths: &[u8], host: &Host, family: Family) -> Vec<Rule> {
    let admit = |&length: &u8| {
        let range = IpNet::new_assert(family.unspecified(), length);
        let source = match length < range.max_prefix_len() {
            true => {
                Expression::Bitwise(IP_SADDR, BitOperator::And, IpNet::from(range.netmask()).into())
            }
            false => IP_SADDR.into(),
        };
        let frontend = FrontendKey::Address.fields(&[]).into_iter().map(Expression::from);
        let key = Expression::Concat(frontend.chain([source]).collect());
        vec![MatchSet(key, Compare::Is, Set::AllowedSources(length)), RETURN]
    };
    let refuse =
        count_refusal(host, &[FrontendKey::Address], vec![Set::Restricted.contains(), DROP]);
    lengths.iter().chain(lengths).map(admit).chain(refuse).collect()
}
