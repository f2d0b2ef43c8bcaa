//! Answers from the rules that an earlier process has left, until this one has synced.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sluice_model::{Family, HealthCheck, Host, Name, Node, PerFamily, Routing};
use sluice_netfilter::Error;
use sluice_netfilter::nft::Connection;
use sluice_rules::{HealthRecord, table};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::Health;
use super::checks::Check;
use crate::http::Sockets;

/// An ordinary start has synced by then, and need not read the tables twice.
const FIRST_SYNC: Duration = Duration::from_secs(1);

impl Health {
    /// Once a list has failed or the first sync is late, takes the answers from the kernel.
    pub(crate) async fn answer_from_kernel(
        self: Arc<Self>,
        routing: Routing,
        sockets: Arc<Sockets>,
        list_failed: CancellationToken,
    ) {
        _ = timeout(FIRST_SYNC, list_failed.cancelled()).await;
        let mut modes = sockets.modes();
        // Another instance may write the rules while it has the ports, so each return reads anew.
        while !self.checks.lock().has_commit() {
            if sockets.is_accepting() {
                self.read_kernel(&routing).await;
            }
            if modes.changed().await.is_err() {
                return;
            }
        }
    }

    async fn read_kernel(&self, routing: &Routing) {
        let families = self.families.clone();
        match spawn_blocking(move || read(&families)).await {
            Ok(Ok(Some(records))) => {
                let (node, checks) = merge(records);
                let count = checks.len();
                if self.checks.lock().adopt(&Host::new(routing, Some(&node), &[]), checks) {
                    self.ports_changed.notify_one();
                    info!(
                        health_ports = count,
                        "answering health checks from the rules in the kernel until the first sync"
                    );
                }
            }
            Ok(Err(error)) => warn!(
                "cannot read the rules in the kernel, so health checks fail until the first sync: \
                 {error}; run `sluice doctor` on this node"
            ),
            // There are no rules, or the process is ending.
            Ok(Ok(None)) | Err(_) => {}
        }
    }
}

/// `None` unless every family has rules.
fn read(families: &[Family]) -> Result<Option<Vec<(Family, HealthRecord)>>, Error> {
    let mut connection = Connection::open()?;
    let read = |&family: &Family| {
        let Some(found) = connection.read_table(table(family))? else { return Ok(None) };
        let record = HealthRecord::read(family, &found, |set, each| {
            connection.read_elements(table(family), set, each)
        });
        Ok(record?.map(|it| (family, it)))
    };
    families.iter().map(read).collect()
}

fn merge(records: Vec<(Family, HealthRecord)>) -> (Node, BTreeMap<Name, Check>) {
    let (mut node, mut checks) = (Node::default(), BTreeMap::new());
    for (family, record) in records {
        node.primary_ips[family] = record.primary_ip;
        for (service, recorded) in record.checks {
            let answer = HealthCheck { port: recorded.port, ready_local: PerFamily::default() };
            let check =
                checks.entry(service).or_insert(Check { answer, balancer_ips: Box::default() });
            check.answer.ready_local[family] = Some(recorded.ready_local);
            check.balancer_ips =
                check.balancer_ips.iter().copied().chain(recorded.balancer_ips).collect();
        }
    }
    (node, checks)
}
