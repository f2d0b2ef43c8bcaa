//! `sluice doctor`: what on this node would keep Service traffic from flowing. It changes nothing.

mod cluster;
mod failover;
mod leftovers;
mod network;

use anyhow::ensure;
use sluice_config::{Format, Settings};
use sluice_model::Family;
use sluice_rules::MAX_PINNED_CLIENTS;
use sluice_status::doctor::{Check, Diagnosis, Finding, Report};

use crate::commands::output;
use crate::node::affinity;
use crate::reconcile::kernel::Kernel;

pub(crate) async fn run(settings: &Settings, format: Format) -> anyhow::Result<()> {
    let report = Report { findings: run_checks(settings).await };
    output::print_answer(&report, format)?;
    let failures = report.failures();
    ensure!(failures == 0, "{failures} of the checks failed");
    Ok(())
}

async fn run_checks(settings: &Settings) -> Vec<Finding> {
    let mut findings = Vec::new();
    match Kernel::open() {
        Ok(mut kernel) => {
            findings.push(Check::Privileges.ok("nftables can be read and written"));
            findings.extend(features(&mut kernel, settings));
            findings.extend(failover::check(&kernel, settings).await);
            findings.extend(full_affinity(kernel.families()));
            findings.push(network::firewall(settings.mode));
            findings.extend(leftovers::check(kernel.families(), settings).await);
        }
        Err(error) => findings.push(failure(
            Check::Privileges,
            &error,
            "run as root on the node; until then the kernel and its rules cannot be checked",
        )),
    }
    findings.extend(scheduler(settings));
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
        Ok(warnings) if warnings.is_empty() => {
            vec![Check::Kernel.ok("the kernel has every feature that the rules need")]
        }
        Ok(warnings) => warnings.into_iter().map(|it| Check::Kernel.warning(it, remedy)).collect(),
        Err(error) => vec![failure(Check::Kernel, &error, remedy)],
    }
}

fn scheduler(settings: &Settings) -> Option<Finding> {
    let replaced = settings.replaced_scheduler()?;
    Some(match settings.ipvs_scheduler {
        None => Check::Scheduler.ok(replaced),
        Some(_) => Check::Scheduler.warning(
            replaced,
            "annotate the Services that need more with sluice/balance, sluice/slow-start or \
             sluice/split, and then remove the scheduler from the configuration",
        ),
    })
}

fn full_affinity(families: &[Family]) -> Vec<Finding> {
    let warn = |to| {
        Check::Affinity.warning(
            format!(
                "session affinity at {to} has met its limit of {MAX_PINNED_CLIENTS} clients, or the \
                 limit that it shares with other Services, so further clients are balanced at random"
            ),
            "shorten the Service's sessionAffinityConfig.clientIP.timeoutSeconds",
        )
    };
    match affinity::overflows(families) {
        Ok(overflows) => overflows.into_iter().map(warn).collect(),
        Err(error) => vec![inconclusive(Check::Affinity, &error.into())],
    }
}

/// `fallback_remedy` is for an error that is not a [`Diagnosis`], and so has no remedy of its own.
fn failure(check: Check, error: &anyhow::Error, fallback_remedy: &str) -> Finding {
    match error.downcast_ref() {
        Some(Diagnosis { problem, remedy }) => check.failure(problem, remedy),
        None => check.failure(format!("{error:#}"), fallback_remedy),
    }
}

/// A check that could not be made has not passed, so it is a warning.
fn inconclusive(check: Check, error: &anyhow::Error) -> Finding {
    let problem = format!("the check could not be made: {error:#}");
    check.warning(problem, "run as root in the node's own network namespace")
}
