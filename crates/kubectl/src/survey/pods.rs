//! Finds the pod to ask on each node.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::ResourceExt;
use kube::core::PartialObjectMeta;

use crate::api::{Api, Error};
use crate::arguments::Scope;
use crate::words::list;

const SYSTEM: &str = "kube-system";
/// sluice's own label, and then those that distributions give to kube-proxy, whose image may have
/// been swapped. On a node with both pods, the first is the one that routes.
const SELECTORS: [&str; 3] =
    ["app.kubernetes.io/name=sluice", "k8s-app=kube-proxy", "component=kube-proxy"];
const CONTAINERS: [&str; 2] = ["sluice", "kube-proxy"];

pub(super) struct Found {
    /// A node may have no pod of either proxy.
    pub(super) nodes: BTreeMap<String, Option<ProxyPod>>,
    pub(super) notes: Vec<String>,
}

/// A pod that may run sluice. Its image's name proves nothing, so only asking it tells.
#[derive(Debug)]
pub(super) struct ProxyPod {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) container: String,
    /// Why the container does not run.
    pub(super) stopped: Option<String>,
    preference: Preference,
}

/// The greater is asked. In an upgrade, the newer of two ready pods writes the rules.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Preference {
    has_our_label: bool,
    is_running: bool,
    is_staying: bool,
    is_ready: bool,
    created: Option<jiff::Timestamp>,
}

pub(super) async fn find(
    api: &Api,
    scope: &Scope,
    namespace: Option<&str>,
) -> anyhow::Result<Found> {
    let mut found = Found { nodes: BTreeMap::new(), notes: Vec::new() };
    let selectors = scope.selector.as_deref().map_or(SELECTORS.to_vec(), |it| vec![it]);
    for (index, selector) in selectors.iter().enumerate() {
        let is_ours = index == 0;
        let first_choice = namespace.or((!is_ours).then_some(SYSTEM));
        let mut listed = found.add_pods(api, first_choice, selector, is_ours).await;
        if let (Err(Error::Forbidden(_)), None) = (&listed, first_choice) {
            listed = found.add_pods(api, Some(SYSTEM), selector, is_ours).await;
            found.notes.push(format!(
                "only {SYSTEM} was searched, because you may not list the pods of all namespaces"
            ));
        }
        if let Err(error) = listed {
            bail!(
                "cannot list the pods with the label {selector}: {error}; if sluice runs in another \
                 namespace, give --proxy-namespace"
            );
        }
    }
    ensure!(
        !found.nodes.is_empty(),
        "no pod on the host network in {} has any of the labels {}; if sluice is installed, give \
         --proxy-namespace or --selector, and otherwise begin with `kubectl sluice preflight`",
        namespace.unwrap_or("the cluster"),
        list(&selectors)
    );
    let add = |node: PartialObjectMeta<Node>| _ = found.nodes.entry(node.name_any()).or_default();
    if let Err(error) = api.for_each::<Node, _>(None, Some("kubernetes.io/os!=windows"), add).await
    {
        found.notes.push(format!("nodes that have no pod of a proxy are not shown: {error}"));
    }
    if let Some(unknown) = scope.nodes.iter().find(|it| !found.nodes.contains_key(*it)) {
        bail!(
            "--node: found no Linux node {unknown:?}; give a name that `kubectl get nodes` shows"
        );
    }
    found.nodes.retain(|name, _| scope.nodes.is_empty() || scope.nodes.contains(name));
    Ok(found)
}

impl Found {
    async fn add_pods(
        &mut self,
        api: &Api,
        namespace: Option<&str>,
        selector: &str,
        is_ours: bool,
    ) -> Result<(), Error> {
        let add = |pod: Pod| {
            let Some((node, new)) = ProxyPod::of(pod, is_ours) else { return };
            let best = self.nodes.entry(node).or_default();
            if best.as_ref().is_none_or(|old| old.preference < new.preference) {
                *best = Some(new);
            }
        };
        api.for_each::<Pod, _>(namespace, Some(selector), add).await
    }
}

impl ProxyPod {
    /// The pod and its node. Anyone can copy a label, but few may use the host's network.
    fn of(pod: Pod, has_our_label: bool) -> Option<(String, Self)> {
        let spec = pod.spec.filter(|it| it.host_network == Some(true))?;
        let is_named = |name: &&String| CONTAINERS.contains(&name.as_str());
        let mut names = spec.containers.iter().map(|it| &it.name);
        let container = names.clone().find(is_named).or(names.next())?.clone();

        let status = pod.status.unwrap_or_default();
        let its = status.container_statuses.into_iter().flatten().find(|it| it.name == container);
        let is_ready = its.as_ref().is_some_and(|it| it.ready);
        let state = its.and_then(|it| it.state).unwrap_or_default();
        let stopped = state.running.is_none().then(|| {
            (state.waiting.and_then(|it| it.reason))
                .or(state.terminated.and_then(|it| it.reason))
                .or(status.phase)
                .unwrap_or_else(|| "Unknown".to_owned())
        });
        let metadata = pod.metadata;
        let preference = Preference {
            has_our_label,
            is_running: stopped.is_none(),
            is_staying: metadata.deletion_timestamp.is_none(),
            is_ready,
            created: metadata.creation_timestamp.map(|it| it.0),
        };
        let (namespace, name) = (metadata.namespace?, metadata.name?);
        Some((spec.node_name?, Self { namespace, name, container, stopped, preference }))
    }
}
