//! The iptables chains of the ipvs mode.
//!
//! The built-in chains are not kube-proxy's, so the chains that they jump to are only emptied. Those
//! that [stay after the iptables mode](crate::node::migration::iptables) stay here too.

use anyhow::Context;
use sluice_model::Family;

use super::sets;
use crate::node::firewall::{Iptables, Removal};
use crate::node::migration::iptables::{CANARY, has};

/// In the nat table, only the ipvs mode has it. It goes last, so it shows unfinished work.
pub(crate) const NODE_PORT: &str = "KUBE-NODE-PORT";

pub(super) fn exist(family: Family) -> anyhow::Result<bool> {
    for iptables in Iptables::both(family) {
        if has(&iptables.chains("nat")?, NODE_PORT) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Removes the rules that drop and masquerade. Open connections need neither. The
/// [canary](super::canary) must have replaced the rules that jump to them.
pub(super) fn remove_service_rules(family: Family) -> anyhow::Result<()> {
    sets::empty_hairpins(family)?;
    remove(family, "nat", Removal::Flush, &[NODE_PORT])?;
    remove(family, "nat", Removal::Delete, &["KUBE-LOAD-BALANCER"])?;
    remove(family, "filter", Removal::Flush, &["KUBE-PROXY-FIREWALL", "KUBE-IPVS-OUT-FILTER"])?;
    remove(family, "filter", Removal::Delete, &["KUBE-SOURCE-RANGES-FIREWALL"])
}

/// Call it when no Service address is the node's any more. Until then this chain keeps clients from
/// reaching the node's own ports through one.
pub(super) fn remove_guard(family: Family) -> anyhow::Result<()> {
    remove(family, "filter", Removal::Flush, &["KUBE-IPVS-FILTER"])
}

pub(super) fn remove_last(family: Family) -> anyhow::Result<()> {
    remove(family, "nat", Removal::Delete, &[NODE_PORT])
}

fn remove(
    family: Family,
    table: &'static str,
    removal: Removal,
    chains: &[&str],
) -> anyhow::Result<()> {
    Iptables::both(family).into_iter().try_for_each(|it| remove_from(it, table, removal, chains))
}

/// It does nothing in a backend that the ipvs mode has not used.
pub(super) fn remove_from(
    iptables: Iptables,
    table: &'static str,
    removal: Removal,
    chains: &[&str],
) -> anyhow::Result<()> {
    // A kube-proxy that has come back in the iptables mode uses some of the same names.
    let nat = iptables.chains("nat")?;
    if !has(&nat, NODE_PORT) || has(&nat, CANARY) {
        return Ok(());
    }
    let found = iptables.chains(table)?;
    let chains = Vec::from_iter(chains.iter().copied().filter(|it| has(&found, it)));
    iptables.remove(table, removal, &chains).context(iptables)
}
