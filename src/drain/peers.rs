//! Finds the other nodes in the API server, and sends them the gate's questions.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::ensure;
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ListParams};
use sluice_drain::protocol::{self, Answer, REQUEST_TIMEOUT};
use sluice_drain::{Directory, MAX_PEER_REQUESTS, NodeStatus};
use sluice_model::Name;
use sluice_status::Diagnosis;
use tokio::time::timeout;
use tracing::debug;

use crate::http;
use crate::source::ApiSource;

const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn ask(node: &str, address: SocketAddr, path: &str) -> anyhow::Result<Answer> {
    let reply = timeout(REQUEST_TIMEOUT, http::get(address, path)).await??;
    ensure!(reply.status().is_success(), "it answers {}", reply.status());
    let answer: Answer = serde_json::from_slice(reply.body())?;
    ensure!(answer.is_from(node), "another node, {:?}, answers at its address", answer.node);
    Ok(answer)
}

/// A Node that has not reported yet, or that cannot be read, counts as Ready.
pub(super) async fn node_status(client: kube::Client, node: &str) -> NodeStatus {
    // A peer that is known only by its address has no Node that could exempt it.
    if node.parse::<IpAddr>().is_ok() {
        return NodeStatus::Ready;
    }
    // kube-proxy's role allows no `get`, so this is a list, which the server's cache may answer.
    let by_name = ListParams::default().fields(&format!("metadata.name={node}")).match_any();
    match timeout(LOOK_UP_TIMEOUT, Api::<Node>::all(client).list(&by_name)).await {
        Ok(Ok(list)) => list.items.first().map_or(NodeStatus::Deleted, |node| {
            let mut conditions = node.status.iter().flat_map(|it| it.conditions.iter().flatten());
            let not_ready = conditions.any(|it| it.type_ == "Ready" && it.status != "True");
            if not_ready { NodeStatus::NotReady } else { NodeStatus::Ready }
        }),
        failure => {
            debug!("cannot look up Node {node:?}: {:?}", failure.map(Result::err));
            NodeStatus::Ready
        }
    }
}

/// Contacts each peer once, for `sluice doctor`. Returns how many there are, and the Ready ones that
/// do not answer, each with the reason.
pub(crate) async fn check_reachability(
    api: &ApiSource,
    service: &Name,
    port: u16,
    own: &str,
) -> anyhow::Result<(usize, Vec<String>)> {
    let (client, mut directory) = (api.client(), Directory::new(own.into()));
    directory.apply(api.read_peers(service).await?);
    ensure!(
        directory.is_known(),
        Diagnosis::new(
            format!("the Service {service} has no endpoints"),
            "give --drain-peers the headless Service that selects sluice's pods"
        )
    );
    let checks = stream::iter(directory.nodes()).map(async |(node, addresses)| {
        // One address that answers is enough, as it is for the gate.
        let mut last_error = None;
        for &address in addresses {
            last_error =
                Some(ask(node, SocketAddr::new(address, port), protocol::PATH).await.err()?);
        }
        let is_ready = node_status(client.clone(), node).await == NodeStatus::Ready;
        last_error.filter(|_| is_ready).map(|error| format!("{node} ({error})"))
    });
    let failures: Vec<_> = checks.buffered(MAX_PEER_REQUESTS).collect().await;
    Ok((failures.len(), failures.into_iter().flatten().collect()))
}
