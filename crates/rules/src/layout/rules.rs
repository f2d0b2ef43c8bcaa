//! The rules of each chain. They follow from the chain's name and the node's settings, and never
//! from endpoints.

mod affinity;
mod base;
mod common;
mod failover;
mod reset;
mod route;
mod source_ranges;

use sluice_model::{Family, Host};

pub use self::base::DEAD_FLOW_MARK;
use self::common::{count_refusal, reject};
pub(super) use self::reset::reset_silent_endpoints;
use super::chain::Chain;
use super::key::FrontendKey;
use super::statement::{DROP, Rule};

impl Chain {
    pub(crate) fn rules(&self, host: &Host, family: Family) -> Vec<Rule> {
        match self {
            Self::Layout => Vec::new(),
            &Self::Failover(chain) => failover::rules(chain, host, family),
            &Self::Draw(keyed_by, scope, modulus) => route::draw(keyed_by, scope, modulus),
            &Self::Pick(keyed_by, scope, class) => route::pick(keyed_by, scope, class, host),
            &Self::PickPinned(keyed_by, scope) => affinity::pick_pinned(keyed_by, scope),
            Self::NoEndpoints => {
                let refusals = reject(&[]).map(|it| count_refusal(host, &FrontendKey::BOTH, it));
                [vec![source_ranges::check()], refusals.concat()].concat()
            }
            Self::NoLocalEndpoints => count_refusal(host, &[FrontendKey::Address], vec![DROP]),
            &Self::Route(route, choice) => route::rules(route, choice, host, family),
            Self::SourceRanges(lengths) => source_ranges::rules(lengths, host, family),
            Self::LoadPortNumber => affinity::load_port_number(),
            Self::LoadPin(map) => affinity::load_pin(map),
            Self::Sticky(map, route) => affinity::sticky(map, *route, host),
            Self::RecordPin(map, seconds) => affinity::record_pin(map, *seconds),
            Self::Affinity => affinity::dispatch(),
            Self::NodePorts => base::dispatch(host, FrontendKey::NodePort),
            Self::Services => base::services(host, family),
            Self::Prerouting => base::prerouting(host, family),
            Self::Output => base::output(host, family),
            Self::AffinityInput | Self::AffinityPostrouting => base::record_pins(),
            Self::Postrouting => base::postrouting(host, family),
            Self::ResetPrerouting | Self::ResetOutput => base::reset_dead_flows(),
        }
    }
}
