//! The rules of session affinity, which keep a [pin](crate::layout::pin) for each client.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use sluice_model::{Host, Protocol};
use sluice_netfilter::nft::SetUpdate;

use super::common::clear_pin;
use super::failover::pin_is_untried;
use crate::layout::affinity::OVERFLOW_TIMEOUT;
use crate::layout::chain::{Chain, Choice, Route};
use crate::layout::field::{CT_ORIGINAL_DADDR, CT_ORIGINAL_DPORT, CT_PROTOCOL, META_L4PROTO};
use crate::layout::key::{BACKEND, FrontendKey, PortId, Scope};
use crate::layout::pin::PIN;
use crate::layout::set::Set;
use crate::layout::statement::Statement::{Assign, Dnat, Vmap};
use crate::layout::statement::{ACCEPT, Constant, Rule, concat, goto, hash, jump};

/// Follows the client's pin. If its endpoint is no longer in use or has just failed this connection,
/// the pin is deleted, and an endpoint is chosen anew.
pub(super) fn sticky(port: &Arc<PortId>, route: Route, host: &Host) -> Vec<Rule> {
    let untried = (host.failover && port.protocol == Protocol::Tcp).then(pin_is_untried);
    let follow = untried.into_iter().flatten().chain([jump(Chain::Route(route, Choice::Pinned))]);
    let clients = || Set::Clients(port.clone());
    vec![
        vec![clear_pin()],
        [Assign(PIN, clients().look_up())].into_iter().chain(follow).collect(),
        vec![clients().update(SetUpdate::Delete)],
        vec![clear_pin(), goto(Chain::Route(route, Choice::Random))],
    ]
}

pub(super) fn pick_pinned(keyed_by: FrontendKey, scope: Scope) -> Vec<Rule> {
    vec![vec![Dnat(Set::Pinned(keyed_by, scope).look_up())]]
}

/// A client that has a pin keeps it, and only its timeout starts again. The update fails when the
/// map is full, which ends the first rule.
pub(super) fn record_pin(port: &Arc<PortId>, seconds: NonZeroU32) -> Vec<Rule> {
    let refresh = SetUpdate::Refresh(Duration::from_secs(seconds.get().into()));
    let (record, overflow) = (
        Set::Clients(port.clone()).update(refresh),
        Set::AffinityOverflows.update(SetUpdate::Refresh(OVERFLOW_TIMEOUT)),
    );
    vec![
        vec![Assign(PIN, hash(BACKEND)), record, clear_pin(), ACCEPT],
        vec![clear_pin(), CT_PROTOCOL.is(Constant::Protocol(port.protocol)), overflow],
    ]
}

/// Finds the frontend of a connection. There is a rule for each protocol, because `nft`
/// knows the type of the original port only after a test for one protocol.
///
/// Another Service's port may have a NodePort's number. Its clients then refresh their pin for that
/// NodePort, or get one that names no endpoint and is deleted at its first use.
pub(super) fn dispatch() -> Vec<Rule> {
    let original = [CT_ORIGINAL_DADDR, META_L4PROTO, CT_ORIGINAL_DPORT];
    let keys = [(FrontendKey::Address, &original[..]), (FrontendKey::NodePort, &original[1..])];
    let rules = keys.map(|(keyed_by, key)| {
        let look_up = Vmap(concat(key), Set::Affinity(keyed_by));
        Protocol::ALL.map(|it| vec![META_L4PROTO.is(Constant::Protocol(it)), look_up.clone()])
    });
    rules.concat()
}
