//! What kube-proxy has left on the node.

use nix::ifaddrs::getifaddrs;
use sluice_config::Settings;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, Table};
use sluice_rules::table;
use sluice_status::doctor::{Check, Finding};

use super::inconclusive;
use crate::node::firewall;
use crate::node::migration::Migration;

/// The kubelet has chains named `KUBE-` too, but not this one.
const KUBE_PROXY_CHAIN: &str = "KUBE-SERVICES";
const CLEANUP: &str = "once kube-proxy has stopped, run `kube-proxy --cleanup` here, or reboot";

pub(super) async fn check(families: &[Family], settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Ok(Some(migration)) = Migration::survey(families, settings.metrics_address)
        && migration.kube_proxy_may_run().await
    {
        let remedy = "stop it once sluice's rules are in force";
        findings.push(Check::Leftovers.warning("kube-proxy is still running", remedy));
    }
    for search in [nftables, legacy_iptables, ipvs] {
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
        for name in ["nat", "filter"] {
            let found = connection.read_table(Table { name, ..ours })?;
            if found.is_some_and(|it| it.chains.contains_key(KUBE_PROXY_CHAIN)) {
                findings.push(stale_chains(&format!("{ip} {name}")));
            }
        }
    }
    Ok(findings)
}

fn legacy_iptables(_: &[Family]) -> anyhow::Result<Vec<Finding>> {
    Ok(firewall::legacy_tables_with(KUBE_PROXY_CHAIN)?.iter().map(|it| stale_chains(it)).collect())
}

fn stale_chains(table: &str) -> Finding {
    let message = format!("kube-proxy's iptables chains remain in {table}, and may be stale");
    Check::Leftovers.warning(message, CLEANUP)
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
