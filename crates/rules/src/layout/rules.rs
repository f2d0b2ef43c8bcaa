//! The rules of each chain. They follow from the chain's name and the node's settings, and never
//! from endpoints.

mod affinity;
mod base;
mod common;
mod failover;
mod port_ranges;
mod precedence;
mod reset;
mod route;
mod source_ranges;

use sluice_model::{Family, Host};

pub use self::base::DEAD_FLOW_MARK;
pub(super) use self::reset::reset_silent_endpoints;
use super::chain::Chain;
use super::key::FrontendKey;
use super::statement::Rule;

impl Chain {
    pub(crate) fn rules(&self, host: &Host, family: Family) -> Vec<Rule> {
        match self {
            Self::Layout => Vec::new(),
            &Self::Failover(chain) => failover::rules(chain, host, family),
            Self::Ranges(list) => port_ranges::compare(list),
            Self::LoadRange => port_ranges::load(),
            Self::PortRanges => port_ranges::dispatch(host),
            &Self::Draw(keyed_by, scope, draw) => route::draw(keyed_by, scope, draw),
            &Self::Pick(keyed_by, scope, picker) => route::pick(keyed_by, scope, picker, host),
            &Self::PickPinned(keyed_by, scope) => affinity::pick_pinned(keyed_by, scope),
            &Self::StickyRange(scope, picker) => affinity::sticky_range(scope, picker, host),
            &Self::NoEndpoints(keyed_by) => route::no_endpoints(keyed_by, host),
            &Self::NoLocalEndpoints(keyed_by) => route::no_local_endpoints(keyed_by, host),
            &Self::Route(route, choice) => route::rules(route, choice, host, family),
            Self::SourceRanges(keyed_by, lengths) => {
                source_ranges::rules(*keyed_by, lengths, host, family)
            }
            Self::LoadPortNumber => affinity::load_port_number(),
            Self::LoadPin(map) => affinity::load_pin(map),
            Self::Sticky(map, route) => affinity::sticky(map, *route, host),
            Self::RecordPin(map, seconds) => affinity::record_pin(map, *seconds),
            Self::AffinityOfRange => affinity::dispatch_range(),
            Self::Affinity => affinity::dispatch(),
            Self::NodePorts => base::dispatch(host, FrontendKey::NodePort),
            Self::Services => base::services(host, family),
            Self::Received => base::received(host, family),
            Self::Sent => base::sent(host, family),
            Self::Prerouting => precedence::early(Self::Received, host),
            Self::Output => precedence::early(Self::Sent, host),
            Self::LatePrerouting => precedence::late(Self::Received, host),
            Self::LateOutput => precedence::late(Self::Sent, host),
            Self::SupersededPrerouting | Self::SupersededOutput => {
                vec![precedence::notice_kube_proxy()]
            }
            Self::AffinityInput | Self::AffinityPostrouting => base::record_pins(),
            Self::Postrouting => base::postrouting(host, family),
            Self::ResetPrerouting | Self::ResetOutput => base::reset_dead_flows(),
        }
    }
}
