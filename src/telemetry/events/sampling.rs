//! Chooses the few nodes that report a problem that all nodes see, without any coordination.
//!
//! Each node draws a delay of up to one second for each node in the cluster, so at any size one
//! node a second has its turn. Those whose turn comes after [`WINDOW`] stay silent. Looking first
//! whether the Event exists would cost a request from every node, and kube-proxy's role forbids it.

use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ListParams};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::debug;

use sluice_model::Backoff;

/// About ten nodes send. That none does has a chance of e^-10, or 1 in 22,000.
const WINDOW: Duration = Duration::from_secs(10);
const RECOUNT: Duration = Duration::from_secs(60 * 60);
const RETRIES: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(120));
const TIMEOUT: Duration = Duration::from_secs(30);
/// The size that is assumed if the API server does not give the number of nodes.
const ASSUMED_NODES: u32 = 50;

/// How long this node waits before it reports, or `None` if it leaves that to others.
pub(super) fn draw_delay(nodes: u32, random: &mut fastrand::Rng) -> Option<Duration> {
    Some(Duration::from_secs(nodes.into()).mul_f64(random.f64())).filter(|&delay| delay < WINDOW)
}

/// Keeps `nodes` at the size of the cluster. It counts ahead of need, as at the moment of a problem
/// all nodes would ask at once.
pub(super) async fn count_nodes(client: kube::Client, nodes: watch::Sender<Option<u32>>) {
    let mut backoff = RETRIES;
    while !nodes.is_closed() {
        let pause = match timeout(TIMEOUT, count(&client)).await.ok().flatten() {
            Some(count) => {
                debug!("the cluster has {count} nodes");
                nodes.send_replace(Some(count));
                backoff.reset();
                RECOUNT
            }
            None => backoff.fail(),
        };
        sleep(pause.mul_f64(1.0 + fastrand::f64())).await;
    }
}

/// Fetches one Node's metadata, with which the server tells how many more there are.
async fn count(client: &kube::Client) -> Option<u32> {
    let first = ListParams::default().limit(1);
    match Api::<Node>::all(client.clone()).list_metadata(&first).await {
        Ok(page) => {
            let is_last = page.metadata.continue_.is_none_or(|token| token.is_empty());
            Some(match page.metadata.remaining_item_count {
                Some(others) => u32::try_from(others).unwrap_or(0).saturating_add(1),
                None if is_last => 1,
                None => ASSUMED_NODES,
            })
        }
        Err(kube::Error::Api(status)) if status.code == 403 => Some(ASSUMED_NODES),
        Err(error) => {
            debug!("cannot count the nodes: {error}");
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_nodes_report_soon_whatever_the_size_of_the_cluster() {
        let mut random = fastrand::Rng::with_seed(1);
        for nodes in [1, 2, 10, 100, 5000] {
            let mut requests = 0;
            for _ in 0..100 {
                let delays =
                    Vec::from_iter((0..nodes).flat_map(|_| draw_delay(nodes, &mut random)));
                let first = delays.iter().min().expect("some node reports");
                assert!(*first < WINDOW.min(Duration::from_secs(nodes.into())));
                requests += delays.len();
            }
            assert!(requests < 100 * 12, "{nodes} nodes sent {requests}");
        }
    }
}
