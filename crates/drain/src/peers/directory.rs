//! The nodes that run sluice, or have done, from the slices of its headless Service.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::mem;
use std::net::IpAddr;

use sluice_model::Peer;

use crate::protocol::NodeName;

/// How many vanished nodes an answer names.
pub(super) const MAX_VANISHED: usize = 16;

/// A change to the slices of the `--drain-peers` Service, or to their watch.
#[derive(Debug)]
pub enum PeerUpdate {
    /// These are all the slices, by name.
    Listed(HashMap<String, Vec<Peer>>),
    /// The slice of this name has these endpoints. It has none if it is deleted.
    Changed(String, Vec<Peer>),
    /// Whether changes may be missed from now on.
    Stale(bool),
}

/// The other nodes and their addresses.
#[derive(Default)]
pub struct Directory {
    own: NodeName,
    slices: HashMap<String, Vec<Peer>>,
    /// Each has an address as often as the slices list it, which is twice while it moves between two.
    /// A node whose pod has vanished has no address. It stays, because its rules do.
    nodes: BTreeMap<NodeName, Vec<IpAddr>>,
    /// The nodes that vanished last, the latest first.
    vanished: VecDeque<NodeName>,
    is_known: bool,
    is_stale: bool,
}

impl Directory {
    /// An empty directory for the node `own`.
    pub fn new(own: NodeName) -> Self {
        Self { own, ..Self::default() }
    }

    /// Whether the Service has ever had an endpoint. If not, a wrong name is more likely than a
    /// cluster without nodes.
    pub fn is_known(&self) -> bool {
        self.is_known
    }

    /// Whether a node may have joined unnoticed.
    pub(super) fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// Each node with its addresses, sorted by name.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (&NodeName, &Vec<IpAddr>)> {
        self.nodes.iter()
    }

    pub(super) fn addresses(&self, node: &str) -> &[IpAddr] {
        self.nodes.get(node).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn vanished(&self) -> Vec<NodeName> {
        self.vanished.iter().cloned().collect()
    }

    pub(super) fn contains(&self, node: &str) -> bool {
        *self.own == *node || self.nodes.contains_key(node)
    }

    /// Forgets a deleted Node if its pod has gone too, and returns whether it did.
    pub(super) fn forget(&mut self, node: &str) -> bool {
        self.vanished.retain(|it| **it != *node);
        self.nodes.get(node).is_some_and(Vec::is_empty) && self.nodes.remove(node).is_some()
    }

    /// Returns the nodes that are new.
    pub fn apply(&mut self, update: PeerUpdate) -> Vec<NodeName> {
        let (added, removed) = match update {
            PeerUpdate::Listed(slices) => {
                let added = slices.values().flatten().cloned().collect();
                (added, mem::replace(&mut self.slices, slices).into_values().flatten().collect())
            }
            PeerUpdate::Changed(name, none) if none.is_empty() => {
                (none, self.slices.remove(&name).unwrap_or_default())
            }
            PeerUpdate::Changed(name, endpoints) => {
                (endpoints.clone(), self.slices.insert(name, endpoints).unwrap_or_default())
            }
            PeerUpdate::Stale(is_stale) => {
                self.is_stale = is_stale;
                return Vec::new();
            }
        };
        self.is_known |= !added.is_empty();
        let (mut new, mut vanished) = (Vec::new(), BTreeSet::new());
        for (node, address) in added.into_iter().filter(|(node, _)| *node != self.own) {
            self.vanished.retain(|it| *it != node);
            let addresses = self.nodes.entry(node).or_insert_with_key(|node| {
                new.push(node.clone());
                Vec::new()
            });
            addresses.insert(addresses.partition_point(|it| *it < address), address);
        }
        for (node, address) in removed {
            let Some(addresses) = self.nodes.get_mut(&node) else { continue };
            if let Ok(index) = addresses.binary_search(&address) {
                addresses.remove(index);
            }
            vanished.extend(addresses.is_empty().then_some(node));
        }
        vanished.into_iter().for_each(|node| self.vanished.push_front(node));
        self.vanished.truncate(MAX_VANISHED);
        new
    }
}
