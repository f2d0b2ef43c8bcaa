//! What kube-proxy has left on the node.

use sluice_config::Settings;
use sluice_model::Family;
use sluice_netfilter::nft::{Connection, Table};
use sluice_rules::table;
use sluice_status::doctor::{Check, Finding};

use super::inconclusive;
use crate::node::firewall::Iptables;
use crate::node::migration::iptables::NODE_PORTS;
use crate::node::migration::ipvs::addresses::{self, LINK};
use crate::node::migration::ipvs::{NODE_PORT, Remains};
use crate::node::migration::{CLEANUP, Migration};

pub(super) async fn check(families: &[Family], settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Ok(Some(migration)) = Migration::survey(families, settings, true)
        && migration.kube_proxy_may_run().await
    {
        let remedy = "stop it once sluice's rules are in force";
        findings.push(Check::Leftovers.warning("kube-proxy is still running", remedy));
    }
    for found in [nftables(families), iptables(families, NODE_PORTS), ipvs(families, settings)] {
        findings.extend(found.unwrap_or_else(|it| vec![inconclusive(Check::Leftovers, &it)]));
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

/// `chain` is a nat chain that only one mode has. `KUBE-SERVICES` would not do, because a migration
/// leaves it.
fn iptables(families: &[Family], chain: &str) -> anyhow::Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for iptables in families.iter().copied().flat_map(Iptables::both) {
        if iptables.chains("nat")?.iter().any(|it| it == chain) {
            let message =
                format!("kube-proxy's iptables chains remain in {iptables} nat, and may be stale");
            findings.push(Check::Leftovers.warning(message, CLEANUP));
        }
    }
    Ok(findings)
}

fn ipvs(families: &[Family], settings: &Settings) -> anyhow::Result<Vec<Finding>> {
    let (mut scheduling, mut findings) = (0, Vec::new());
    if let Some(Remains { servers, routes }) =
        Remains::find(families, &settings.ipvs_exclude_cidrs)?
    {
        scheduling = servers.iter().filter(|it| it.is_scheduling).count();
        let (servers, routes) = (servers.len(), routes.len());
        if scheduling == 0 && servers + routes > 0 && !addresses::has_link()? {
            return Ok(vec![Check::Leftovers.ok(format!(
                "virtual servers ({servers}) and local routes ({routes}) of the ipvs mode are \
                 still in use; sluice removes each when nothing needs it"
            ))]);
        }
    }
    let bound = addresses::bound()?.len();
    if bound > 0 {
        let message = format!(
            "Service addresses remain on {LINK} ({bound}), so the node treats them as its own"
        );
        findings.push(Check::Leftovers.warning(message, CLEANUP));
    }
    if scheduling > 0 {
        let message =
            format!("kube-proxy's virtual servers remain in IPVS ({scheduling}), and may be stale");
        findings.push(Check::Leftovers.warning(message, CLEANUP));
    }
    findings.extend(iptables(families, NODE_PORT)?);
    Ok(findings)
}
