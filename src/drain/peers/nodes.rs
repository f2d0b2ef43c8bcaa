//! Which Nodes need not confirm. Each is looked up when it holds a hook, and none is watched.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ListParams};
use parking_lot::Mutex;
use tokio::time::timeout;
use tracing::debug;

use super::NodeName;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    /// It is Ready, or the API server will not say.
    Counts,
    NotReady,
    Deleted,
}

impl Status {
    /// How long it is believed. An excuse lasts longer, so that those of a whole zone can be
    /// gathered before the first runs out.
    fn lifetime(self) -> Duration {
        Duration::from_secs(if self == Self::Counts { 2 } else { 10 })
    }
}

#[derive(Default)]
pub(super) struct Nodes(Mutex<HashMap<NodeName, (Status, Instant)>>);

impl Nodes {
    pub(super) fn is_excused(&self, node: &str) -> bool {
        self.cached(node).is_some_and(|status| status != Status::Counts)
    }

    pub(super) async fn look_up(&self, client: &kube::Client, node: &NodeName) -> Status {
        if let Some(status) = self.cached(node) {
            return status;
        }
        // A list, because kube-proxy's role allows no `get`; from the server's cache.
        let by_name = ListParams::default().fields(&format!("metadata.name={node}")).match_any();
        let status = match timeout(TIMEOUT, Api::<Node>::all(client.clone()).list(&by_name)).await {
            // A peer that is known only by its address has no Node to excuse it.
            Ok(Ok(_)) if node.parse::<std::net::IpAddr>().is_ok() => Status::Counts,
            Ok(Ok(list)) => list.items.first().map_or(Status::Deleted, status),
            failure => {
                debug!("cannot look up Node {node:?}: {:?}", failure.map(Result::err));
                Status::Counts
            }
        };
        let (mut cache, now) = (self.0.lock(), Instant::now());
        cache.retain(|_, (_, until)| *until > now);
        cache.insert(node.clone(), (status, now + status.lifetime()));
        status
    }

    fn cached(&self, node: &str) -> Option<Status> {
        self.0.lock().get(node).filter(|(_, until)| *until > Instant::now()).map(|it| it.0)
    }
}

/// A Node that has not reported yet counts.
fn status(node: &Node) -> Status {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let not_ready = conditions.any(|it| it.type_ == "Ready" && it.status != "True");
    if not_ready { Status::NotReady } else { Status::Counts }
}
