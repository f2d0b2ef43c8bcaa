//! The rules of session affinity, which keep a [pin](crate::layout::pin) for each client.

use std::num::NonZeroU32;
use std::time::Duration;

use sluice_model::{Host, Protocol};
use sluice_netfilter::nft::SetUpdate;

use super::common::{NO_PRIORITY, clear_priority};
use super::failover::pin_is_untried;
use super::port_ranges::load_range;
use super::source_ranges;
use crate::layout::affinity::{OVERFLOW_TIMEOUT, PinMap};
use crate::layout::chain::{Chain, Choice, Route};
use crate::layout::dispatch::NumberKind;
use crate::layout::field::{
    CT_ORIGINAL_DADDR, CT_ORIGINAL_DPORT, CT_PROTOCOL, IP_DADDR, META_L4PROTO,
};
use crate::layout::key::{BACKEND, FrontendKey, Scope};
use crate::layout::pin::{NUMBER, PIN};
use crate::layout::port_ranges::RANGE;
use crate::layout::set::Set;
use crate::layout::slots::Picker;
use crate::layout::statement::Statement::{self, Assign, Dnat, UpdateSet};
use crate::layout::statement::{
    ACCEPT, Constant, Expression, RETURN, Rule, concat, goto, hash, jump,
};

/// The kernel checks every element of a map for each new rule that reads it. So this is the only
/// such rule, and it outlasts changes of route.
pub(super) fn load_pin(map: &PinMap) -> Vec<Rule> {
    let load = vec![Assign(PIN, Set::Clients(map.clone()).look_up()), RETURN];
    prepare_key(map).into_iter().chain([load, vec![clear_priority()]]).collect()
}

pub(super) fn sticky(map: &PinMap, route: Route, host: &Host) -> Vec<Rule> {
    let [pinned, anew] = [Choice::Pinned, Choice::Slot].map(|it| Chain::Route(route, it));
    follow_pin(map, &pinned, anew, host)
}

pub(super) fn sticky_range(scope: Scope, picker: Picker, host: &Host) -> Vec<Rule> {
    let pinned = Chain::PickPinned(FrontendKey::Range, scope);
    follow_pin(&PinMap::Ranges, &pinned, Chain::Pick(FrontendKey::Range, scope, picker), host)
}

/// Follows the client's pin. If its endpoint is no longer in use or has just failed this connection,
/// the pin is deleted, and an endpoint is chosen anew.
fn follow_pin(map: &PinMap, pinned: &Chain, anew: Chain, host: &Host) -> Vec<Rule> {
    let follow =
        |tests: &[Statement]| [&[PIN.is_not(NO_PRIORITY)], tests, &[jump(pinned.clone())]].concat();
    let mut rules = vec![vec![jump(Chain::LoadPin(map.clone()))]];
    if host.failover {
        let is_not_tcp = META_L4PROTO.is_not(Constant::Protocol(Protocol::Tcp));
        rules.extend([follow(&pin_is_untried()), follow(&[is_not_tcp])]);
    } else {
        rules.push(follow(&[]));
    }
    rules.extend(prepare_key(map));
    rules.push(vec![Set::Clients(map.clone()).update(SetUpdate::Delete)]);
    // The range has been looked up again, and an edit may have replaced the one that was checked.
    rules.extend((*map == PinMap::Ranges).then(|| source_ranges::check(FrontendKey::Range)));
    rules.push(vec![goto(anew)]);
    rules
}

pub(super) fn pick_pinned(keyed_by: FrontendKey, scope: Scope) -> Vec<Rule> {
    vec![vec![Dnat(Set::Pinned(keyed_by, scope).look_up())]]
}

/// A client that has a pin keeps it, and only its timeout starts again. The update fails when the
/// map is full, which ends its rule.
pub(super) fn record_pin(map: &PinMap, seconds: NonZeroU32) -> Vec<Rule> {
    let set = Set::Clients(map.clone());
    let update = SetUpdate::Refresh(Duration::from_secs(seconds.get().into()));
    let pin = hash(if *map == PinMap::Ranges { &[IP_DADDR, RANGE] } else { BACKEND });
    let record = UpdateSet { update, key: set.key_in_rules(), value: Some(pin), set };
    let overflow = |protocol| {
        let note = Set::AffinityOverflows.update(SetUpdate::Refresh(OVERFLOW_TIMEOUT));
        vec![clear_priority(), CT_PROTOCOL.is(Constant::Protocol(protocol)), note]
    };
    let mut rules = Vec::from_iter(prepare_key(map));
    rules.push(vec![record, clear_priority(), ACCEPT]);
    rules.extend(Protocol::ALL.map(overflow));
    rules
}

/// Finds the recorder of a translated connection.
///
/// Another Service's port may have a NodePort's number. Its clients then refresh their pin for that
/// NodePort, or get one that names no endpoint and is deleted at its first use.
pub(super) fn dispatch() -> Vec<Rule> {
    let record = Set::Chains(NumberKind::Recorder).vmap();
    let [address, node_port] = load_number(NumberKind::Recorder, &record);
    let range = vec![Set::RangeAddresses.contains(), jump(Chain::AffinityOfRange)];
    [address, vec![range], node_port].concat()
}

pub(super) fn dispatch_range() -> Vec<Rule> {
    let key = concat(&[CT_ORIGINAL_DADDR, META_L4PROTO, RANGE]).into();
    let recorder = Expression::Map(key, Set::Numbers(NumberKind::Recorder, FrontendKey::Range));
    let record = vec![Assign(NUMBER, recorder), Set::Chains(NumberKind::Recorder).vmap()];
    vec![load_range(), record, vec![clear_priority()]]
}

pub(super) fn load_port_number() -> Vec<Rule> {
    load_number(NumberKind::Port, &RETURN).concat()
}

/// What must precede a rule that reads the key of `map` from the packet.
fn prepare_key(map: &PinMap) -> Option<Rule> {
    match map {
        PinMap::Own(_) => None,
        PinMap::Shared => Some(vec![jump(Chain::LoadPortNumber)]),
        PinMap::Ranges => Some(load_range()),
    }
}

/// Looks the connection's frontend up, before or after its translation. There is a rule for each
/// protocol, because `nft` knows the type of the original port only after a test for one protocol.
fn load_number(kind: NumberKind, then: &Statement) -> [Vec<Rule>; 2] {
    let original = [CT_ORIGINAL_DADDR, META_L4PROTO, CT_ORIGINAL_DPORT];
    let keys = [(FrontendKey::Address, &original[..]), (FrontendKey::NodePort, &original[1..])];
    keys.map(|(keyed_by, key)| {
        let load =
            Assign(NUMBER, Expression::Map(concat(key).into(), Set::Numbers(kind, keyed_by)));
        Protocol::ALL
            .map(|it| vec![META_L4PROTO.is(Constant::Protocol(it)), load.clone(), then.clone()])
            .into()
    })
}
