//! The nodes that run sluice, or have done, from the slices of its headless Service.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{Api, ListParams, WatchEvent, WatchParams};
use parking_lot::Mutex;
use sluice_model::Name;
use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::NodeName;
use crate::source::Delays;

/// How many vanished nodes an answer names.
pub(super) const MOST_VANISHED: usize = 16;
const WATCH_SECONDS: u32 = 60;
const SILENCE: Duration = Duration::from_secs(85);

#[derive(Default)]
pub(super) struct Directory {
    own: Box<str>,
    slices: HashMap<String, Vec<(NodeName, IpAddr)>>,
    /// The other nodes. One whose pod has vanished has no address, and stays: so do its rules.
    nodes: BTreeMap<NodeName, Arc<[IpAddr]>>,
    /// Those that vanished last, the latest first.
    vanished: VecDeque<NodeName>,
    is_known: bool,
}

impl Directory {
    pub(super) fn follow(client: kube::Client, service: &Name, own: &str) -> Arc<Mutex<Self>> {
        let directory = Arc::new(Mutex::new(Self { own: own.into(), ..Self::default() }));
        let api = Api::namespaced(client, service.namespace());
        tokio::spawn(follow(api, selector(service), directory.clone()));
        directory
    }

    pub(super) async fn read_once(
        client: kube::Client,
        service: &Name,
        own: &str,
    ) -> anyhow::Result<Self> {
        let api = Api::<EndpointSlice>::namespaced(client, service.namespace());
        let parameters = ListParams::default().labels(&selector(service)).match_any();
        let mut directory = Self { own: own.into(), ..Self::default() };
        timeout(SILENCE, api.list(&parameters))
            .await??
            .into_iter()
            .for_each(|it| directory.set(it));
        directory.update();
        Ok(directory)
    }

    /// A Service without endpoints is more likely a wrong name than a cluster without nodes.
    pub(super) fn is_known(&self) -> bool {
        self.is_known
    }

    /// Each node, and whether its pod is in the slices.
    pub(super) fn all(&self) -> impl Iterator<Item = (&NodeName, bool)> {
        self.nodes.iter().map(|(node, addresses)| (node, !addresses.is_empty()))
    }

    pub(super) fn present(&self) -> impl Iterator<Item = (NodeName, Arc<[IpAddr]>)> {
        let present = self.nodes.iter().filter(|(_, addresses)| !addresses.is_empty());
        present.map(|(node, addresses)| (node.clone(), addresses.clone()))
    }

    pub(super) fn vanished(&self) -> Vec<NodeName> {
        self.vanished.iter().cloned().collect()
    }

    pub(super) fn has(&self, node: &str) -> bool {
        *self.own == *node || self.nodes.contains_key(node)
    }

    /// Forgets a deleted Node, once its pod has gone too.
    pub(super) fn forget(&mut self, node: &str) {
        if self.nodes.get(node).is_some_and(|addresses| addresses.is_empty()) {
            self.nodes.remove(node);
            self.vanished.retain(|it| **it != *node);
        }
    }

    /// Conditions play no part: a sluice that is not ready has rules all the same.
    fn set(&mut self, slice: EndpointSlice) {
        let peers = slice.endpoints.into_iter().filter_map(|endpoint| {
            let address: IpAddr = endpoint.addresses.first()?.parse().ok()?;
            Some((endpoint.node_name.unwrap_or_else(|| address.to_string()).into(), address))
        });
        self.slices.insert(slice.metadata.name.unwrap_or_default(), peers.collect());
    }

    fn update(&mut self) {
        let mut listed = HashMap::<_, Vec<_>>::new();
        for (node, address) in self.slices.values().flatten() {
            listed.entry(node.clone()).or_default().push(*address);
        }
        self.is_known |= !listed.is_empty();
        listed.remove(&*self.own);
        self.vanished.retain(|node| !listed.contains_key(node));
        for (node, addresses) in &mut self.nodes {
            if !std::mem::take(addresses).is_empty() && !listed.contains_key(node) {
                self.vanished.push_front(node.clone());
            }
        }
        self.vanished.truncate(MOST_VANISHED);
        for (node, mut addresses) in listed {
            addresses.sort_unstable();
            addresses.dedup();
            self.nodes.insert(node, addresses.into());
        }
    }
}

fn selector(service: &Name) -> String {
    format!("kubernetes.io/service-name={}", service.name())
}

async fn follow(api: Api<EndpointSlice>, selector: String, directory: Arc<Mutex<Directory>>) {
    let mut outage = None;
    loop {
        let started = Instant::now();
        let Err(error) = list_and_watch(&api, &selector, &directory).await;
        if outage.is_none() || started.elapsed() > Duration::from_secs(WATCH_SECONDS.into()) {
            outage = Some((Instant::now(), Delays::new(fastrand::Rng::new())));
            match directory.lock().is_known {
                true => debug!("cannot follow the slices of --drain-peers: {error:#}"),
                false => {
                    warn!("cannot follow the slices of --drain-peers, and will retry: {error:#}")
                }
            }
        }
        if let Some((since, delays)) = &mut outage {
            sleep(delays.after_failure(since.elapsed(), None)).await;
        }
    }
}

async fn list_and_watch(
    api: &Api<EndpointSlice>,
    selector: &str,
    directory: &Mutex<Directory>,
) -> anyhow::Result<std::convert::Infallible> {
    let list =
        timeout(SILENCE, api.list(&ListParams::default().labels(selector).match_any())).await??;
    let mut version = list.metadata.resource_version.unwrap_or_default();
    {
        let mut directory = directory.lock();
        directory.slices.clear();
        list.items.into_iter().for_each(|slice| directory.set(slice));
        directory.update();
    }
    let parameters = WatchParams::default().labels(selector).timeout(WATCH_SECONDS);
    loop {
        let opened = Instant::now();
        let mut events = pin!(timeout(SILENCE, api.watch(&parameters, &version)).await??);
        while let Some(event) = timeout(SILENCE, events.try_next()).await?? {
            let mut directory = directory.lock();
            match event {
                WatchEvent::Added(slice) | WatchEvent::Modified(slice) => {
                    version = slice.metadata.resource_version.clone().unwrap_or(version);
                    directory.set(slice);
                }
                WatchEvent::Deleted(slice) => {
                    version = slice.metadata.resource_version.unwrap_or(version);
                    directory.slices.remove(&slice.metadata.name.unwrap_or_default());
                }
                WatchEvent::Bookmark(bookmark) => version = bookmark.metadata.resource_version,
                WatchEvent::Error(status) => anyhow::bail!("{status}"),
            }
            directory.update();
        }
        anyhow::ensure!(opened.elapsed() > Duration::from_secs(1), "the watch ended at once");
    }
}
