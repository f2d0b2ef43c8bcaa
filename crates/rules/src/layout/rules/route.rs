//! The rules that take a frontend's connections to an endpoint: which clients are admitted, which
//! are masqueraded, and which endpoints serve them.

use sluice_model::hashing::SEED;
use sluice_model::{Clause, Clients, Family, Host, PodMatch, TrafficPath};
use sluice_netfilter::nft::{Compare, SetUpdate};

use super::common::{LOCAL, clear_priority, count_refusal, masquerade_bit, reject};
use super::failover::retry_if_repeated;
use super::port_ranges::load_if_needed;
use super::source_ranges;
use crate::layout::arrivals::{ARRIVAL_TIMEOUT, SENDER_TIMEOUT};
use crate::layout::chain::{Chain, Choice, Route};
use crate::layout::field::{FIB_SADDR_TYPE, IIFNAME, IP_SADDR, META_MARK, TH_SPORT, numgen};
use crate::layout::key::{FrontendKey, Scope};
use crate::layout::set::Set;
use crate::layout::slots::{Hashing, Picker};
use crate::layout::statement::Statement::{self, Assign, Dnat, Match};
use crate::layout::statement::{BitOperator, Constant, DROP, Expression, Rule, concat, goto, jump};

/// Translates the clauses of the route's traffic path into rules.
pub(super) fn rules(route: Route, choice: Choice, host: &Host, family: Family) -> Vec<Rule> {
    let Route { keyed_by, path, .. } = route;
    let record_arrival =
        || vec![Set::Arrivals(keyed_by).update(SetUpdate::Refresh(ARRIVAL_TIMEOUT))];
    let record_sender = || vec![Set::Senders(keyed_by).update(SetUpdate::Add(SENDER_TIMEOUT))];
    let mark = || Assign(META_MARK, masquerade_bit(host, BitOperator::Or));
    let clear = (choice == Choice::Slot).then(|| vec![clear_priority()]);
    let mut rules = Vec::from_iter(load_if_needed(keyed_by).or(clear));
    rules.extend(match (path, keyed_by) {
        (TrafficPath::InternalLocal, _) if host.drain_port.is_some() => Some(record_arrival()),
        (
            TrafficPath::External | TrafficPath::ExternalLocal | TrafficPath::ExternalOverflow,
            FrontendKey::Address | FrontendKey::Range,
        ) => Some(source_ranges::check(keyed_by)),
        _ => None,
    });
    for Clause { clients, masquerade, policy } in path.clauses(host, family) {
        for mut rule in client_tests(clients, host.stacks[family].pods.as_ref()) {
            rule.extend(masquerade.then(mark));
            if policy == Some(path.main_policy()) {
                rule.push(goto(route.main_picker(choice)));
            } else if policy.is_some() {
                // An update fails when its set is full, which ends the rule, so each has its own.
                rules.extend([record_sender(), record_arrival()]);
                let Some(picker) = route.local_picker(choice) else {
                    rule.push(DROP);
                    rules.extend(count_refusal(host, &[keyed_by], rule));
                    continue;
                };
                rule.push(goto(picker));
            }
            rules.push(rule);
        }
    }
    rules
}

pub(super) fn no_endpoints(keyed_by: FrontendKey, host: &Host) -> Vec<Rule> {
    let counted: &[_] =
        if keyed_by == FrontendKey::Range { &[keyed_by] } else { &FrontendKey::PORTS };
    let refusals = reject(&[]).into_iter().flat_map(|it| count_refusal(host, counted, it));
    load_if_needed(keyed_by)
        .into_iter()
        .chain([source_ranges::check(keyed_by)])
        .chain(refusals)
        .collect()
}

pub(super) fn no_local_endpoints(keyed_by: FrontendKey, host: &Host) -> Vec<Rule> {
    load_if_needed(keyed_by)
        .into_iter()
        .chain(count_refusal(host, &[keyed_by], vec![DROP]))
        .collect()
}

/// The kernel checks each new element of a map against every rule that reads the map. So all the
/// tries of a picker share this one.
pub(super) fn draw(keyed_by: FrontendKey, scope: Scope, draw: Picker) -> Vec<Rule> {
    let slot = match draw {
        Picker::Random(modulus) => numgen(modulus).into(),
        Picker::Hash(Hashing { with_port, tier }) => {
            let input = concat(if with_port { &[IP_SADDR, TH_SPORT] } else { &[IP_SADDR] }).into();
            Expression::Jhash { input, modulus: tier.slots, seed: SEED, offset: tier.start }
        }
    };
    let frontend = keyed_by.fields(&[]).into_iter().map(Expression::from);
    let key = Expression::Concat(frontend.chain([slot]).collect());
    vec![vec![Dnat(Expression::Map(key.into(), Set::Backends(keyed_by, scope)))]]
}

/// Draws slots until one holds an endpoint.
pub(super) fn pick(keyed_by: FrontendKey, scope: Scope, picker: Picker, host: &Host) -> Vec<Rule> {
    let draw = |draw| vec![jump(Chain::Draw(keyed_by, scope, draw))];
    // A packet that left untranslated would leave a conntrack entry that misleads its retries.
    // Local slots also vanish when the policy becomes Cluster, so there the packet returns, to be
    // dispatched again.
    let end = (scope == Scope::Main).then(|| vec![DROP]);
    let retry = host.failover.then(|| retry_if_repeated(keyed_by, scope));
    retry.into_iter().chain(picker.draws().into_iter().map(draw)).chain(end).collect()
}

/// The conditions of the rules that together match `clients`.
fn client_tests(clients: Clients, pods: Option<&PodMatch>) -> Vec<Rule> {
    let tests = |sense| pods.map(|pods| pod_tests(pods, sense)).unwrap_or_default();
    match clients {
        Clients::All => vec![Vec::new()],
        // A client is a pod if any test matches, and is not a pod only if none does.
        Clients::Pods => tests(Compare::Is).into_iter().map(|test| vec![test]).collect(),
        Clients::NotPods => vec![tests(Compare::IsNot)],
        Clients::Node => vec![vec![FIB_SADDR_TYPE.is(LOCAL)]],
    }
}

fn pod_tests(pods: &PodMatch, sense: Compare) -> Vec<Statement> {
    let interface = |name| vec![Match(IIFNAME.into(), sense, name)];
    match pods {
        PodMatch::Source(ranges) => {
            ranges.iter().map(|&range| Match(IP_SADDR.into(), sense, range.into())).collect()
        }
        PodMatch::Interface(name) => interface(Constant::Interface(name.clone())),
        PodMatch::InterfacePrefix(name) => interface(Constant::InterfacePrefix(name.clone())),
    }
}
