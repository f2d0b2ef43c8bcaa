//! Which open TCP connections lead to an endpoint that has left its Service's slices.
//!
//! A reset cannot be undone, so only an endpoint that was seen to go counts, even after a take-over.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use super::Flow;
use crate::{
    Destination, Family, FrontendIndex, Host, Name, Plan, Protocol, ServiceChange, Snapshot,
};

/// The resets that are still to be made. There are none unless [`Host::reset_dead_flows`] is set.
#[derive(Debug, Default)]
pub struct RemovedEndpoints {
    host: Option<Arc<Host>>,
    /// When each address left each Service.
    gone: HashMap<Name, HashMap<IpAddr, Instant>>,
    /// The TCP frontends that those Services had.
    frontends: FrontendIndex<Name>,
}

impl RemovedEndpoints {
    /// Takes in the changes of a commit that was made at `now`.
    pub fn revise(&mut self, host: &Arc<Host>, changes: &[ServiceChange], now: Instant) {
        if !host.reset_dead_flows {
            return;
        }
        self.host = Some(host.clone());
        for ServiceChange { name, old, new } in changes {
            let listed: HashSet<_> = new.iter().flat_map(|plan| addresses(plan)).collect();
            let mut gone = self.gone.remove(name).unwrap_or_default();
            gone.extend(old.iter().flat_map(|plan| addresses(plan)).map(|it| (it, now)));
            gone.retain(|address, _| !listed.contains(address));
            // The slices of another proxy's Service are not ours to judge.
            if gone.is_empty() || new.as_ref().is_some_and(|plan| plan.service.delegated) {
                continue;
            }
            self.gone.insert(name.clone(), gone);
            for destination in old.iter().flat_map(|plan| tcp_frontends(plan)) {
                self.frontends.cut_out(destination);
                self.frontends.insert(destination, name.clone());
            }
        }
        // A destination can pass to another Service, which may list the same endpoints.
        for ServiceChange { name, new, .. } in changes {
            for destination in new.iter().flat_map(|plan| tcp_frontends(plan)) {
                let parts = self.frontends.cut_out(destination);
                self.frontends.extend(parts.into_iter().filter(|(_, owner)| owner == name));
            }
        }
    }

    /// Counts the endpoints that the `latest` objects still list as having left only `now`. Commits
    /// lag behind the objects, and omit a Service that the kernel refuses.
    pub fn postpone_listed(&mut self, latest: impl Fn(&Name) -> Snapshot, now: Instant) {
        for (name, gone) in &mut self.gone {
            let Snapshot { service: Some(_), slices } = latest(name) else { continue };
            for endpoint in slices.iter().flat_map(|slice| &slice.endpoints) {
                gone.entry(endpoint.address).and_modify(|left| *left = now);
            }
        }
    }

    /// When the first endpoint left that is not yet [cleared](Self::clear).
    pub fn since(&self) -> Option<Instant> {
        self.gone.values().flat_map(HashMap::values).min().copied()
    }

    /// Whether there may be dead connections in `family`.
    pub fn has(&self, family: Family) -> bool {
        self.gone.values().flat_map(HashMap::keys).any(|&it| Family::of(it) == family)
    }

    /// Whether the endpoint of `flow` has been gone since `by`, on a node with the addresses `own`.
    pub fn is_dead(&self, flow: &Flow, own: &BTreeSet<IpAddr>, by: Instant) -> bool {
        let service =
            self.host.as_ref().and_then(|it| self.frontends.find(flow.destination, it, own));
        let left = service.and_then(|it| self.gone.get(it)?.get(&flow.backend.address));
        flow.is_translated() && left.is_some_and(|left| *left <= by)
    }

    /// Forgets the endpoints that had left at `by`.
    pub fn clear(&mut self, by: Instant) {
        self.gone.retain(|_, gone| {
            gone.retain(|_, left| *left > by);
            !gone.is_empty()
        });
        self.frontends.retain(|_, service| self.gone.contains_key(service));
        self.gone.shrink_to_fit();
    }
}

/// In whatever state, and for whatever port.
pub(super) fn addresses(plan: &Plan) -> impl Iterator<Item = IpAddr> {
    plan.slices.iter().flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.address)
}

pub(super) fn tcp_frontends(plan: &Plan) -> impl Iterator<Item = Destination> {
    let all = Family::BOTH.into_iter().flat_map(|family| plan.frontends(family));
    let tcp = all.map(|(it, _)| it.destination).filter(|it| it.protocol == Protocol::Tcp);
    tcp.flat_map(|to| plan.served(to))
}
