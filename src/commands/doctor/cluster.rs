//! The API server or the manifests, and the drain gate's peers.

use std::time::Duration;

use anyhow::Context;
use sluice_config::Settings;
use sluice_model::{Changes, Family, Name};
use sluice_status::doctor::{Check, Finding};
use tokio::time::timeout;

use super::failure;
use crate::commands::objects;
use crate::drain::peers::check_reachability;
use crate::source::{ApiSource, Source};

const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// How many peers a message names.
const MAX_NAMED_PEERS: usize = 5;

/// Also returns the families in use: those of the ServiceCIDRs and the pod CIDRs, or else IPv4.
pub(super) async fn check(settings: &Settings) -> (Vec<Finding>, Vec<Family>) {
    let read = timeout(READ_TIMEOUT, read(settings))
        .await
        .with_context(|| format!("the objects did not arrive within {READ_TIMEOUT:?}"));
    let (changes, api) = match read.flatten() {
        Ok(read) => read,
        Err(error) => {
            let remedy = "pass the daemon's own --kubeconfig, --master, --config or -f";
            return (vec![failure(Check::Source, &error, remedy)], vec![Family::V4]);
        }
    };
    let Changes { services, node, service_cidrs: mut cidrs, problems, .. } = changes;
    let origin = if api.is_some() { "the API server" } else { "the manifests" };
    let mut findings =
        vec![Check::Source.ok(format!("Services read from {origin}: {}", services.len()))];
    findings.extend(problems.first().map(|first| {
        Check::Source.warning(
            format!("problems in objects: {}; the first is {first}", problems.len()),
            "correct the objects; `sluice status` lists them",
        )
    }));
    if node.is_none() && api.is_some() {
        findings.push(Check::Source.failure(
            format!("the cluster has no Node {:?}", settings.node_name),
            "pass this node's name as --hostname-override",
        ));
    }
    if let (Some(api), Some(service), Some(port)) =
        (api, &settings.drain_peers, settings.routing.drain_port)
    {
        findings.push(peers(&api, service, port.get(), &settings.node_name).await);
    }
    cidrs.extend(node.into_iter().flat_map(|it| it.pod_cidrs));
    let is_used = |family: &Family| match family {
        Family::V4 => cidrs.is_empty() || cidrs.iter().any(|it| it.addr().is_ipv4()),
        Family::V6 => cidrs.iter().any(|it| it.addr().is_ipv6()),
    };
    (findings, Family::BOTH.into_iter().filter(is_used).collect())
}

async fn read(settings: &Settings) -> anyhow::Result<(Changes, Option<ApiSource>)> {
    let source = Source::open(settings).await?;
    let api = source.api().cloned();
    Ok((objects::read(source).await?, api))
}

async fn peers(api: &ApiSource, service: &Name, port: u16, own: &str) -> Finding {
    match check_reachability(api, service, port, own).await {
        Ok((all, unreachable)) if unreachable.is_empty() => {
            let nodes = if all == 1 { "node" } else { "nodes" };
            Check::Peers.ok(format!("asked {all} {nodes} on port {port}; every Ready one answered"))
        }
        Ok((all, unreachable)) => {
            let named = unreachable[..unreachable.len().min(MAX_NAMED_PEERS)].join(", ");
            Check::Peers.failure(
                format!("{} of {all} other nodes do not answer: {named}", unreachable.len()),
                format!("open TCP port {port} between the nodes, and check that sluice runs on those named"),
            )
        }
        Err(error) => failure(Check::Peers, &error, "check access to the EndpointSlices"),
    }
}
