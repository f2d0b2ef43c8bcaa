//! `sluice doctor`: what on this node would keep Service traffic from flowing. It changes nothing.

mod cluster;
mod leftovers;
mod network;
mod report;

use anyhow::ensure;
use sluice_config::{Format, Settings};

use self::report::{Check, Finding, Report, Status};
use crate::commands::output;
use crate::node::firewall;
use crate::reconcile::kernel::Kernel;

pub(crate) async fn run(settings: &Settings, format: Format) -> anyhow::Result<()> {
    let report = Report { findings: examine(settings).await };
    output::print(match format {
        Format::Text => report.text(output::is_coloured()),
        Format::Json => serde_json::to_string_pretty(&report)? + "\n",
    })?;
    let failures = report.findings.iter().filter(|it| it.status == Status::Failure).count();
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}

async fn examine(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    match Kernel::open() {
        Ok(mut kernel) => {
            findings.push(Check::Privileges.ok("nftables can be read and written"));
            findings.extend(features(&mut kernel, settings));
            findings.push(host_firewall());
            findings.extend(leftovers::check(kernel.families(), settings).await);
        }
        Err(error) => findings.push(Check::Privileges.failure_from(
            &error,
            "run as root on the node; until then the kernel and its rules cannot be checked",
        )),
    }
    let (about_cluster, families) = cluster::check(settings).await;
    findings.extend(families.iter().map(|&family| network::forwarding(family)));
    findings.push(network::bridges(&families).await);
    findings.push(network::conntrack());
    findings.extend(about_cluster);
    findings
}

fn features(kernel: &mut Kernel, settings: &Settings) -> Vec<Finding> {
    let remedy = "load the module on the node with modprobe, or use another kernel";
    match kernel.survey_features(&settings.routing) {
        Ok(doubts) if doubts.is_empty() => vec![Check::Kernel.ok("has all that the rules need")],
        Ok(doubts) => doubts.into_iter().map(|it| Check::Kernel.warning(it, remedy)).collect(),
        Err(error) => vec![Check::Kernel.failure_from(&error, remedy)],
    }
}

fn host_firewall() -> Finding {
    match firewall::dropping_chains() {
        (chains, _) if !chains.is_empty() => Check::Firewall.warning(
            format!("drops by default in {}", chains.join(", ")),
            "accept Service traffic there (in forward: `ct status dnat accept`) and the health \
             check ports",
        ),
        (_, Some(error)) => Check::Firewall.unknown(&error),
        _ => Check::Firewall.ok("no input or forward chain drops by default"),
    }
}
