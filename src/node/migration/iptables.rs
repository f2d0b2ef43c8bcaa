//! Removes the Service rules of a kube-proxy that ran in the iptables mode.
//!
//! iptables shares its tables between programs, so their age does not say who came first. Two
//! marks in the kernel do, and they outlast a restart of sluice:
//!
//! - A sluice that starts alone on a node adds an empty table, the [`marker`], if it finds such rules.
//! - Every kube-proxy adds a canary chain as it starts. When the one that came before us has
//!   stopped, we delete its canary and the marker.
//!
//! So rules without a canary belong to no running kube-proxy, and a canary without the marker
//! belongs to a kube-proxy that came after us. If we take a kube-proxy for stopped that is not, it
//! misses its canary within a sync period and writes all its rules again.

use anyhow::Context;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, Operation, Table};
use sluice_rules::table;
use tracing::{info, warn};

use super::CLEANUP;
use crate::node::firewall::{Iptables, Removal};
use crate::node::nftables;

pub(super) const CANARY: &str = "KUBE-PROXY-CANARY";
/// In the nat table, only the iptables mode has it. It goes last, so it shows unfinished work.
pub(crate) const NODE_PORTS: &str = "KUBE-NODEPORTS";
/// The chains that drop and reject. Those that open the host's [firewall](crate::node::firewall) are
/// not removed here.
const FILTERS: [&str; 3] = ["KUBE-SERVICES", "KUBE-EXTERNAL-SERVICES", "KUBE-PROXY-FIREWALL"];
/// `KUBE-MARK-MASQ` and `KUBE-POSTROUTING` stay, because network plugins use them for host ports.
const DISPATCHERS: [&str; 2] = ["KUBE-SERVICES", NODE_PORTS];
/// The chains of Services and endpoints. Each kind jumps only to later ones.
const PREFIXES: [&str; 6] =
    ["KUBE-FW-", "KUBE-EXT-", "KUBE-XLB-", "KUBE-SVL-", "KUBE-SVC-", "KUBE-SEP-"];

pub(crate) fn marker(family: Family) -> Table {
    Table { name: "sluice-migration", ..table(family) }
}

/// Notes that any rules in `family` are older than sluice.
pub(super) fn note_predecessor(family: Family) -> anyhow::Result<()> {
    for iptables in Iptables::both(family) {
        if has(&iptables.chains("nat")?, NODE_PORTS) {
            let add = [(marker(family), Operation::AddTable)];
            return nftables::commit(&mut Connection::open()?, &add);
        }
    }
    Ok(())
}

/// Notes that the kube-proxy that came before us has stopped. No packet's path changes.
pub(super) fn note_stop(family: Family) -> anyhow::Result<()> {
    let mut connection = Connection::open()?;
    if connection.table_handle(marker(family))?.is_none() {
        return Ok(());
    }
    for iptables in Iptables::both(family) {
        // kube-proxy watches the one in mangle, and then waits for the others to go.
        for table in ["mangle", "filter", "nat"] {
            if has(&iptables.chains(table)?, CANARY) {
                iptables.remove(table, Removal::Delete, &[CANARY]).context(iptables)?;
            }
        }
    }
    nftables::commit(&mut connection, &[(marker(family), Operation::DeleteTable)])
}

/// Call it only when sluice's rules are in force. It can be repeated after a failure.
pub(super) fn remove(iptables: Iptables) -> anyhow::Result<()> {
    let nat = iptables.chains("nat")?;
    if !has(&nat, NODE_PORTS) || Connection::open()?.table_handle(table(iptables.family))?.is_none()
    {
        return Ok(());
    }
    if has(&nat, CANARY) {
        warn!(
            "kube-proxy's rules in {iptables} may be newer than sluice's, so they stay; to go \
             back to kube-proxy, stop sluice; otherwise, {CLEANUP}"
        );
        return Ok(());
    }
    // The built-in chains are not kube-proxy's, so the chains that they jump to are only emptied.
    let filter = iptables.chains("filter")?;
    for (table, found, wanted) in [("nat", &nat, &DISPATCHERS[..]), ("filter", &filter, &FILTERS)] {
        let chains = Vec::from_iter(wanted.iter().copied().filter(|it| has(found, it)));
        iptables.remove(table, Removal::Flush, &chains)?;
    }
    let of_kind = |prefix: &'static str| {
        nat.iter().map(String::as_str).filter(move |it| it.starts_with(prefix))
    };
    let unreachable = Vec::from_iter(PREFIXES.into_iter().flat_map(of_kind).chain([NODE_PORTS]));
    iptables.remove("nat", Removal::Delete, &unreachable)?;
    info!("removed the Service rules that kube-proxy left behind in {iptables}");
    Ok(())
}

pub(super) fn has(chains: &[String], name: &str) -> bool {
    chains.iter().any(|it| it == name)
}
