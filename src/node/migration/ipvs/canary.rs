//! The rule whose absence tells a stopped sluice's rules that kube-proxy's ipvs mode is back.
//!
//! IPVS sees a connection only after all NAT rules, so these cannot watch it translate one. They can
//! see that a ClusterIP is the node's own. But so it is during a drain, and while kube-proxy's first
//! sync is still under way. kube-proxy ends each sync by rewriting the nat chain `KUBE-SERVICES`.
//! sluice therefore leaves one rule there, which clears the masquerade bit, and its own rules set
//! the bit before that chain and test it afterwards.

use anyhow::Context;
use sluice_model::{Family, MarkBit};
use sluice_netfilter::nft::Connection;
use sluice_netfilter::xtables::{BuiltIn, Chains, Conditions, Edit, Rule, Target};

use super::chains::{self, NODE_PORT};
use crate::node::firewall::{Iptables, Removal};
use crate::node::migration::iptables::{CANARY, NODE_PORTS, has};

const SERVICES: &str = "KUBE-SERVICES";
const CALLERS: [BuiltIn; 2] = [BuiltIn::Prerouting, BuiltIn::Output];
/// With it kube-proxy takes the jumps for its own, and adds no others.
const COMMENT: &str = "kubernetes service portals";
/// The nat chains that show which backend kube-proxy would use, the surest first. Its image chooses
/// the kubelet's.
const SIGNS: [&str; 3] = [NODE_PORT, SERVICES, "KUBE-KUBELET-CANARY"];

/// Puts the rule in the place of kube-proxy's. Call it only while `kube-ipvs0` is missing.
pub(super) fn place(family: Family, bit: MarkBit) -> anyhow::Result<()> {
    let mut backends = Vec::new();
    for iptables in Iptables::both(family) {
        let nat = iptables.chains("nat")?;
        // The iptables mode has the chain, and its translations can be seen.
        if has(&nat, CANARY) || has(&nat, NODE_PORTS) {
            return Ok(());
        }
        backends.extend(SIGNS.iter().position(|it| has(&nat, it)).map(|sign| (sign, iptables)));
    }
    // kube-proxy would never remove a second rule from the other backend.
    let Some(&(_, chosen)) = backends.iter().min_by_key(|it| it.0) else { return Ok(()) };
    let names = CALLERS.map(BuiltIn::name);
    (chosen.update(&mut Connection::open()?, "nat", &names, |found| edits(found, bit)))
        .with_context(|| format!("cannot write {SERVICES} in {chosen}"))?;
    let mut others = Iptables::both(family).into_iter().filter(|&it| it != chosen);
    others.try_for_each(|it| chains::remove_from(it, "nat", Removal::Flush, &[SERVICES]))
}

fn edits(found: &Chains, bit: MarkBit) -> Vec<Edit> {
    let jump = Rule::Jump(SERVICES.into());
    let lacks_jump =
        |from: &BuiltIn| found.get(from.name()).is_none_or(|it| !it.rules.contains(&jump));
    let jumps = CALLERS.into_iter().filter(lacks_jump).map(|from| Edit::AddJump {
        from,
        position: 0,
        to: SERVICES,
        conditions: Conditions::comment(COMMENT),
    });
    [Edit::SetTarget(SERVICES, Target::clear_mark(bit.mask()))].into_iter().chain(jumps).collect()
}

/// Removes the rule, if no kube-proxy has done so.
pub(crate) fn remove(family: Family) -> anyhow::Result<()> {
    // A kube-proxy that routes anything has a jump among its rules.
    let empty = |found: &Chains| {
        let is_ours = found.get(SERVICES).is_some_and(|it| it.rules == [Rule::Other]);
        Vec::from_iter(is_ours.then(|| Edit::SetAccepts(SERVICES, Vec::new())))
    };
    for iptables in Iptables::both(family) {
        iptables.update(&mut Connection::open()?, "nat", &[SERVICES], empty).context(iptables)?;
    }
    Ok(())
}
