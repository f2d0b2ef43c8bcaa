//! The kernel's network settings, and the host's firewall.

use std::fs;

use anyhow::{Context, bail};
use futures_util::TryStreamExt;
use netlink_packet_route::link::{InfoKind, LinkAttribute, LinkInfo, LinkMessage};
use sluice_config::Mode;
use sluice_model::Family;
use sluice_netfilter::nft::DroppingChain;
use sluice_status::doctor::{Check, Finding};

use super::inconclusive;
use crate::handover::registry::{self, Group};
use crate::node::firewall;

fn sysctl(name: &str) -> anyhow::Result<u64> {
    let text = fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
    Ok(text.with_context(|| format!("cannot read {name}"))?.trim().parse()?)
}

pub(super) fn forwarding(family: Family) -> Finding {
    let name = match family {
        Family::V4 => "net.ipv4.ip_forward",
        Family::V6 => "net.ipv6.conf.all.forwarding",
    };
    match sysctl(name) {
        Ok(0) => Check::Forwarding.failure(
            format!("{name} is 0, so the node forwards no packet to a pod"),
            format!("run `sysctl -w {name}=1`, and keep it in /etc/sysctl.d"),
        ),
        Ok(_) => Check::Forwarding.ok(format!("{name} is on")),
        Err(error) => inconclusive(Check::Forwarding, &error),
    }
}

pub(super) fn firewall(mode: Mode) -> Finding {
    const ACCEPT: &str = "accept Service traffic there (in forward: `ct status dnat accept`) and \
                          the health check ports";
    let (chains, error) = firewall::dropping_chains();
    let names =
        |chains: &[DroppingChain]| Vec::from_iter(chains.iter().map(|it| &*it.name)).join(", ");
    let warn = |chains, remedy: &str| {
        Check::Firewall
            .warning(format!("packets are dropped by default in {}", names(chains)), remedy)
    };
    let opens = firewall::is_opened_in(mode);
    let (ours, others): (Vec<_>, Vec<_>) =
        chains.into_iter().partition(|it| opens && it.is_iptables);
    let is_running = || registry::members(Group::Daemons).is_ok_and(|it| !it.is_empty());
    if others.iter().any(|it| it.is_iptables) {
        warn(
            &others,
            &format!("{ACCEPT}; with --proxy-mode=iptables, sluice opens iptables itself"),
        )
    } else if !others.is_empty() {
        warn(&others, ACCEPT)
    } else if !ours.is_empty() && is_running() {
        warn(
            &ours,
            "move the jump to sluice's chain ahead of the rule that drops; if there is no such \
             jump, sluice has not synced yet, or its log says why it cannot add one",
        )
    } else if let Some(error) = error {
        inconclusive(Check::Firewall, &error)
    } else if !ours.is_empty() {
        Check::Firewall.ok(format!("sluice will open {} for Service traffic", names(&ours)))
    } else {
        Check::Firewall.ok("no input or forward chain drops Service traffic by default")
    }
}

/// A reply between two pods on one bridge is translated back only if the bridge calls netfilter.
pub(super) async fn bridges(families: &[Family]) -> Finding {
    let bridges = match bridge_names().await {
        Ok(names) if names.is_empty() => return Check::Bridges.ok("this node has no bridge"),
        Ok(names) => names.join(", "),
        Err(error) => return inconclusive(Check::Bridges, &error),
    };
    let names = families.iter().map(|family| match family {
        Family::V4 => "net.bridge.bridge-nf-call-iptables",
        Family::V6 => "net.bridge.bridge-nf-call-ip6tables",
    });
    let off = Vec::from_iter(names.filter(|name| sysctl(name).unwrap_or(0) == 0));
    if off.is_empty() {
        return Check::Bridges.ok(format!("traffic on {bridges} passes netfilter"));
    }
    Check::Bridges.warning(
        format!("traffic on {bridges} bypasses netfilter, which breaks Services between pods on one bridge"),
        format!("if pods are attached to it, run `modprobe br_netfilter; sysctl -w {}=1`", off.join("=1 ")),
    )
}

async fn bridge_names() -> anyhow::Result<Vec<String>> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    let links = handle.link().get().execute().try_filter_map(async |link| Ok(bridge_name(link)));
    tokio::select! {
        biased;
        () = connection => bail!("the netlink socket failed"),
        names = links.try_collect() => Ok(names?),
    }
}

fn bridge_name(link: LinkMessage) -> Option<String> {
    let (mut name, mut is_bridge) = (None, false);
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(it) => name = Some(it.to_string()),
            LinkAttribute::LinkInfo(it) => {
                is_bridge = it.contains(&LinkInfo::Kind(InfoKind::Bridge))
            }
            _ => {}
        }
    }
    name.filter(|_| is_bridge)
}

pub(super) fn conntrack() -> Finding {
    match ["count", "max"].map(|it| sysctl(&format!("net.netfilter.nf_conntrack_{it}"))) {
        [Ok(count), Ok(max)] => table_usage(count, max),
        [Err(error), _] | [_, Err(error)] => Check::Conntrack
            .warning(format!("{error:#}"), "run `modprobe nf_conntrack`, or start sluice"),
    }
}

fn table_usage(count: u64, max: u64) -> Finding {
    let Some(percent) = (count * 100).checked_div(max) else {
        return Check::Conntrack.ok(format!("the table holds {count} entries and has no limit"));
    };
    let message = format!("the table holds {count} of at most {max} entries ({percent}%)");
    let remedy = "raise --conntrack-max-per-core or net.netfilter.nf_conntrack_max; a full table \
                  drops new connections";
    match percent {
        ..75 => Check::Conntrack.ok(message),
        75..95 => Check::Conntrack.warning(message, remedy),
        _ => Check::Conntrack.failure(message, remedy),
    }
}

#[cfg(test)]
mod tests {
    use sluice_status::doctor::Severity::{Failure, Ok, Warning};

    use super::*;

    /// The limit is the machine's, so no test can lower it.
    #[test]
    fn a_filling_table_warns_and_then_fails() {
        let status = |(count, max)| table_usage(count, max).status;
        let usages = [(749, 1000), (750, 1000), (949, 1000), (950, 1000), (1100, 1000), (5, 0)];
        assert!(usages.map(status) == [Ok, Warning, Warning, Failure, Failure, Ok]);
    }
}
