//! What kube-proxy has left on the node.

use nix::ifaddrs::getifaddrs;
use sluice_config::Settings;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, Table};
use sluice_rules::table;
use sluice_status::doctor::{Check, Finding};

use super::inconclusive;
use crate::node::firewall::Iptables;
use crate::node::migration::Migration;
use crate::node::migration::iptables::NODE_PORTS;

/// A nat chain of the iptables mode and one of the ipvs mode. `KUBE-SERVICES` would not do, because
/// a migration leaves it, empty.
const KUBE_PROXY_CHAINS: [&str; 2] = [NODE_PORTS, "KUBE-NODE-PORT"];
const CLEANUP: &str = "once kube-proxy has stopped, run `kube-proxy --cleanup` here, or reboot";

pub(super) async fn check(families: &[Family], settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Ok(Some(migration)) = Migration::survey(families, settings.metrics_address)
        && migration.kube_proxy_may_run().await
    {
        let remedy = "stop it once sluice's rules are in force";
        findings.push(Check::Leftovers.warning("kube-proxy is still running", remedy));
    }
    for search in [nftables, iptables, ipvs] {
        findings.extend(
            search(families).unwrap_or_else(|it| vec![inconclusive(Check::Leftovers, &it)]),
        );
    }
    if findings.is_empty() {
        findings.push(Check::Leftovers.ok("kube-proxy has left nothing on this node"));
    }
    findings
}

fn nftables(families: &[Family]) -> anyhow::Result<Vec<Finding>> {
    let (mut connection, mut findings) = (Connection::open()?, Vec::new());
    for ours in families.iter().copied().map(table) {
        let ip = ours.family;
        if connection.table_handle(Table { name: "kube-proxy", ..ours })?.is_some() {
            findings.push(Check::Leftovers.warning(
                format!("the table {ip} kube-proxy remains"),
                format!("once kube-proxy has stopped, run `nft delete table {ip} kube-proxy`"),
            ));
        }
    }
    Ok(findings)
}

fn iptables(families: &[Family]) -> anyhow::Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for iptables in families.iter().copied().flat_map(Iptables::both) {
        if iptables.chains("nat")?.iter().any(|it| KUBE_PROXY_CHAINS.contains(&it.as_str())) {
            let message =
                format!("kube-proxy's iptables chains remain in {iptables} nat, and may be stale");
            findings.push(Check::Leftovers.warning(message, CLEANUP));
        }
    }
    Ok(findings)
}

fn ipvs(_: &[Family]) -> anyhow::Result<Vec<Finding>> {
    let addresses = getifaddrs()?.filter(|it| it.interface_name == "kube-ipvs0");
    let count = (addresses.filter_map(|it| it.address))
        .filter(|it| it.as_sockaddr_in().is_some() || it.as_sockaddr_in6().is_some())
        .count();
    let message = format!(
        "Service addresses remain on kube-ipvs0 ({count}), so the node treats them as its own"
    );
    Ok(Vec::from_iter((count > 0).then(|| Check::Leftovers.warning(message, CLEANUP))))
}
