//! The nodes that run sluice, or have done, from the slices of its headless Service.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{Api, ListParams};
use parking_lot::Mutex;
use sluice_model::Name;
use tokio::time::timeout;

use super::NodeName;
use crate::source::{ApiSource, SliceNews};

/// How many vanished nodes an answer names.
pub(super) const MOST_VANISHED: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(85);

#[derive(Default)]
pub(super) struct Directory {
    own: Box<str>,
    slices: HashMap<String, Vec<(NodeName, IpAddr)>>,
    /// The other nodes. One whose pod has vanished has no address, and stays: so do its rules.
    nodes: BTreeMap<NodeName, Arc<[IpAddr]>>,
    /// Those that vanished last, the latest first.
    vanished: VecDeque<NodeName>,
    is_known: bool,
    is_stale: bool,
}

impl Directory {
    pub(super) fn follow(api: &ApiSource, service: &Name, own: &str) -> Arc<Mutex<Self>> {
        let directory = Arc::new(Mutex::new(Self { own: own.into(), ..Self::default() }));
        let shared = directory.clone();
        api.follow_slices(service.clone(), move |news| shared.lock().hear(news));
        directory
    }

    pub(super) async fn read_once(
        client: kube::Client,
        service: &Name,
        own: &str,
    ) -> anyhow::Result<Self> {
        let api = Api::<EndpointSlice>::namespaced(client, service.namespace());
        let selector = format!("kubernetes.io/service-name={}", service.name());
        let parameters = ListParams::default().labels(&selector).match_any();
        let mut directory = Self { own: own.into(), ..Self::default() };
        directory.hear(SliceNews::Listed(timeout(TIMEOUT, api.list(&parameters)).await??.items));
        Ok(directory)
    }

    /// A Service without endpoints is more likely a wrong name than a cluster without nodes.
    pub(super) fn is_known(&self) -> bool {
        self.is_known
    }

    /// Whether a node may have joined unnoticed.
    pub(super) fn is_stale(&self) -> bool {
        self.is_stale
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

    fn hear(&mut self, news: SliceNews) {
        match news {
            SliceNews::Listed(slices) => {
                self.slices.clear();
                slices.into_iter().for_each(|slice| self.set(slice));
            }
            SliceNews::Changed(slice) => self.set(*slice),
            SliceNews::Deleted(name) => _ = self.slices.remove(&name),
            SliceNews::Stale => return self.is_stale = true,
            SliceNews::Current => return self.is_stale = false,
        }
        self.update();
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
