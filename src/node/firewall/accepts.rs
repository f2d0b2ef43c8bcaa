//! Which rules open the filter table of iptables, and which edits put them there.

use std::collections::BTreeSet;

use sluice_netfilter::Family;
use sluice_netfilter::xtables::{BuiltIn, Chain, Chains, Conditions, Edit, Rule};

pub(super) const FORWARD: &str = "SLUICE-FORWARD";
pub(super) const HEALTH_CHECKS: &str = "SLUICE-HEALTH-CHECKS";
const THEIR_FORWARD: &str = "KUBE-FORWARD";
const THEIR_HEALTH_CHECKS: &str = "KUBE-NODEPORTS";
/// It is there from the start of a kube-proxy until the migration notes its stop.
const THEIR_CANARY: &str = "KUBE-PROXY-CANARY";

/// Each of our chains, with the chain that calls it and its counterparts in kube-proxy's modes.
const JUMPS: [(BuiltIn, &str, &[&str]); 2] = [
    (BuiltIn::Forward, FORWARD, &[THEIR_FORWARD]),
    (BuiltIn::Input, HEALTH_CHECKS, &[THEIR_HEALTH_CHECKS, "KUBE-NODE-PORT"]),
];

/// What one family's firewall must accept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Accepts {
    pub(super) family: Family,
    /// The mark of the connections that will be masqueraded.
    pub(super) masquerade_mark: u32,
    /// Whether to accept a pod that a Service has sent to itself. kube-proxy marks such a packet,
    /// but sluice's rules recognise it only after the firewall.
    pub(super) hairpins: bool,
    pub(super) health_check_ports: BTreeSet<u16>,
}

/// The chains that [`open`] and [`close`] need to see.
pub(super) fn chain_names() -> impl Iterator<Item = &'static str> {
    let built_in = BuiltIn::FILTER.map(BuiltIn::name);
    built_in.into_iter().chain([FORWARD, HEALTH_CHECKS, THEIR_HEALTH_CHECKS, THEIR_CANARY])
}

/// The edits after which a table with these `chains` accepts `accepts`.
pub(super) fn open(chains: &Chains, accepts: &Accepts) -> Vec<Edit> {
    if !is_in_use(chains) {
        return Vec::new();
    }
    let mut forward = vec![Conditions::established(), Conditions::marked(accepts.masquerade_mark)];
    forward.extend(accepts.hairpins.then(|| Conditions::hairpin(accepts.family)));
    let ports = accepts.health_check_ports.iter().copied().map(Conditions::tcp_port).collect();

    let mut edits = Vec::new();
    for (name, wanted) in [(FORWARD, forward), (HEALTH_CHECKS, ports)] {
        let rules = Vec::from_iter(wanted.iter().cloned().map(Rule::Accept));
        if chains.get(name).is_none_or(|chain| chain.rules != rules) {
            edits.push(Edit::SetAccepts(name, wanted));
        }
    }
    for (from, to, theirs) in JUMPS {
        if jumps(chains, from, &[to]).next().is_none() {
            // kube-proxy inserts its jumps first. What others have put before them stays before ours.
            let position = jumps(chains, from, theirs).next().map_or(0, |it| it + 1);
            edits.push(Edit::AddJump { from, position, to, conditions: Conditions::default() });
        }
    }
    // A kube-proxy that has stopped would keep the ports of deleted Services open.
    let has_their_ports = chains.get(THEIR_HEALTH_CHECKS).is_some_and(|it| !it.rules.is_empty());
    if has_their_ports && !chains.contains_key(THEIR_CANARY) {
        edits.push(Edit::SetAccepts(THEIR_HEALTH_CHECKS, Vec::new()));
    }
    edits
}

/// The edits after which a table with these `chains` has nothing of ours.
pub(super) fn close(chains: &Chains) -> Vec<Edit> {
    let jumps = BuiltIn::FILTER.into_iter().flat_map(|from| {
        jumps(chains, from, &[FORWARD, HEALTH_CHECKS])
            .rev()
            .map(move |it| Edit::DeleteRule(from, it))
    });
    let ours = [FORWARD, HEALTH_CHECKS].into_iter().filter(|it| chains.contains_key(it));
    jumps.chain(ours.map(Edit::DeleteChain)).collect()
}

/// A table that is in use is opened before it drops anything, so that no connection fails when it
/// starts to. An unused one must stay empty: some programs choose the backend that has more rules.
fn is_in_use(chains: &Chains) -> bool {
    let is_used = |chain: &Chain| chain.drops || !chain.rules.is_empty();
    chains.contains_key(FORWARD)
        || BuiltIn::FILTER.iter().any(|it| chains.get(it.name()).is_some_and(is_used))
}

/// The positions at which `from` jumps to any of `to`.
fn jumps(chains: &Chains, from: BuiltIn, to: &[&str]) -> impl DoubleEndedIterator<Item = usize> {
    let rules = chains.get(from.name()).map_or(&[][..], |chain| &chain.rules);
    let is_jump =
        move |rule: &Rule| matches!(rule, Rule::Jump(name) if to.contains(&name.as_str()));
    rules.iter().enumerate().filter_map(move |(position, rule)| is_jump(rule).then_some(position))
}
