//! Whether failover can retry connections and eject endpoints.
//!
//! When it cannot, the node routes as it would without failover, so no finding is a failure.

use sluice_config::Settings;
use sluice_model::Family;
use sluice_netfilter::nft::Connection;
use sluice_rules::{RECORDS_PER_SET, record_sets, table};
use sluice_status::doctor::{Check, Finding};
use sluice_status::status::Status;

use super::inconclusive;
use crate::commands::{client, inspect};
use crate::reconcile::kernel::Kernel;
use crate::serve::inspect::STATUS;

/// Elements expire all the time, so a set that overflows is seldom seen with its last place taken.
const NEARLY_FULL: usize = RECORDS_PER_SET / 10 * 9;

/// The kernel's features must have been surveyed.
pub(super) async fn check(kernel: &Kernel, settings: &Settings) -> Vec<Finding> {
    if !settings.routing.failover {
        return vec![Check::Failover.ok("failover is off, by --failover=false")];
    }
    if !kernel.has_failover() {
        return vec![Check::Failover.warning(
            "failover is off, because the kernel lacks a feature",
            "load the module that the kernel check names, and restart sluice",
        )];
    }
    let mut findings = Vec::new();
    for result in [daemon_problem().await, full_sets(kernel.families())] {
        findings.extend(result.unwrap_or_else(|it| vec![inconclusive(Check::Failover, &it)]));
    }
    if findings.is_empty() {
        findings.push(Check::Failover.ok("nothing keeps failover from working"));
    }
    findings
}

async fn daemon_problem() -> anyhow::Result<Vec<Finding>> {
    let Some(pid) = client::own_daemon() else { return Ok(Vec::new()) };
    let status: Status = inspect::ask(Some(pid), STATUS).await?;
    let problem = status.daemon.and_then(|it| it.failover_problem);
    Ok(Vec::from_iter(problem.map(|it| Check::Failover.warning(it.problem, it.remedy))))
}

fn full_sets(families: &[Family]) -> anyhow::Result<Vec<Finding>> {
    let (mut connection, mut findings) = (Connection::open()?, Vec::new());
    for table in families.iter().copied().map(table) {
        let Some(found) = connection.read_table(table)? else { continue };
        for name in record_sets() {
            let Some(set) = found.sets.get(name) else { continue };
            let mut count = set.count().unwrap_or(0) as usize;
            if set.count().is_none() {
                connection.sample_elements(table, name, |_| count += 1)?;
            }
            if count >= NEARLY_FULL {
                findings.push(Check::Failover.warning(
                    format!(
                        "the set {name} in {} {} holds {count} of at most {RECORDS_PER_SET} \
                         elements, and failover misses the connections that do not fit",
                        table.family, table.name
                    ),
                    "look for a flood of connections, or for a busy Service whose endpoints fail; \
                     the elements expire within seconds",
                ));
            }
        }
    }
    Ok(findings)
}
