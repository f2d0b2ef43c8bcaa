//! Which TCP connections lead to an endpoint that their Service does not list.
//!
//! Such an endpoint may be healthy, so this only chooses the connections from which
//! [`SilentEndpoints`](super::SilentEndpoints) learns whether it answers.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::Flow;
use super::removed::{addresses, tcp_frontends};
use crate::{Destination, Family, FrontendIndex, Host, Plan, Protocol, ServiceChange, Slice};

/// The frontends that may have such connections.
///
/// When a search is [due](Self::since), walk the conntrack table for the flows that are
/// [unlisted](Self::is_unlisted), and report that with [`searched`](Self::searched). Then
/// [`retain`](Self::retain) what those flows need, for as long as they last.
#[derive(Debug, Default)]
pub struct UnlistedEndpoints {
    host: Option<Arc<Host>>,
    frontends: FrontendIndex<Frontend>,
    since: Option<Instant>,
}

#[derive(Clone, Debug)]
struct Frontend {
    listed: Arc<Listed>,
    /// When it last lost an endpoint, unless a search has begun since.
    lost_at: Option<Instant>,
}

/// The addresses in a Service's slices.
#[derive(Debug, Default)]
struct Listed {
    /// `None` if the Service is gone.
    plan: Option<Arc<Plan>>,
    /// Sorted, and made only for a Service that has connections.
    addresses: OnceLock<Box<[IpAddr]>>,
}

impl UnlistedEndpoints {
    /// Takes in the changes of a commit that was made at `now`.
    pub fn revise(&mut self, host: &Arc<Host>, changes: &[ServiceChange], now: Instant) {
        self.host = Some(host.clone());
        for ServiceChange { old, new, .. } in changes {
            let (Some(old), new) = (old, new.as_ref().map(|it| it.plan())) else { continue };
            if new.is_some_and(|plan| plan.service.delegated) {
                // The slices of another proxy's Service are not ours to judge.
                tcp_frontends(old).for_each(|to| _ = self.frontends.cut_out(to));
            } else if !host.reset_dead_flows && may_have_lost(old, new.map(Arc::as_ref)) {
                self.add(tcp_frontends(old), new, now);
            }
        }
        if self.frontends.is_empty() {
            return;
        }
        // An endpoint can return, and a destination can pass to another Service.
        for plan in changes.iter().filter_map(|it| it.new.as_ref()) {
            let listed = Listed::of(Some(plan.plan()));
            for destination in tcp_frontends(plan) {
                for (part, old) in self.frontends.cut_out(destination) {
                    self.frontends.insert(part, Frontend { listed: listed.clone(), ..old });
                }
            }
        }
    }

    /// Takes in every plan, and the frontends that only the old rules had, after a time in which any
    /// endpoint may have left.
    pub fn take_over(
        &mut self,
        host: &Arc<Host>,
        plans: &[Arc<Plan>],
        removed: &[Destination],
        now: Instant,
    ) {
        self.host = Some(host.clone());
        self.add(removed.iter().copied().filter(|it| it.protocol == Protocol::Tcp), None, now);
        plans.iter().for_each(|plan| self.add(tcp_frontends(plan), Some(plan), now));
    }

    /// Since when a search has been due.
    pub fn since(&self) -> Option<Instant> {
        self.since
    }

    /// How many frontends it holds.
    pub fn frontends(&self) -> usize {
        self.frontends.len()
    }

    /// Whether a search must include `family`.
    pub fn has(&self, family: Family) -> bool {
        self.frontends.keys().any(|it| Family::of(it.address) == family)
    }

    /// Whether the Service of `flow` lacks its endpoint, on a node with the addresses `own`.
    pub fn is_unlisted(&self, flow: &Flow, own: &BTreeSet<IpAddr>) -> bool {
        let frontend =
            self.host.as_ref().and_then(|it| self.frontends.find(flow.destination, it, own));
        flow.is_translated() && frontend.is_some_and(|it| !it.listed.has(flow.backend.address))
    }

    /// Records a search that has found the connections of all endpoints that had left `by` then.
    pub fn searched(&mut self, by: Instant) {
        self.frontends.values_mut().for_each(|it| _ = it.lost_at.take_if(|at| *at <= by));
        self.since = self.frontends.values().filter_map(|it| it.lost_at).min();
    }

    /// Forgets the frontends that await no search, and that no connection to `destinations` meets.
    pub fn retain(
        &mut self,
        destinations: impl Iterator<Item = Destination>,
        own: &BTreeSet<IpAddr>,
    ) {
        let Some(host) = &self.host else { return };
        let found = destinations.flat_map(|to| self.frontends.find_all(to, host, own));
        let used: HashSet<_> = found.map(|(&to, _)| to).collect();
        self.frontends.retain(|to, frontend| frontend.lost_at.is_some() || used.contains(to));
    }

    fn add(
        &mut self,
        destinations: impl Iterator<Item = Destination>,
        plan: Option<&Arc<Plan>>,
        now: Instant,
    ) {
        let listed = Listed::of(plan);
        for to in destinations {
            self.frontends.cut_out(to);
            self.frontends.insert(to, Frontend { listed: listed.clone(), lost_at: Some(now) });
            self.since.get_or_insert(now);
        }
    }
}

impl Listed {
    fn of(plan: Option<&Arc<Plan>>) -> Arc<Self> {
        Arc::new(Self { plan: plan.cloned(), ..Self::default() })
    }

    fn has(&self, address: IpAddr) -> bool {
        let all = || BTreeSet::from_iter(self.plan.iter().flat_map(|plan| addresses(plan)));
        self.addresses.get_or_init(|| all().into_iter().collect()).binary_search(&address).is_ok()
    }
}

/// It reads only the slices that differ, so an address that another slice repeats counts as lost.
fn may_have_lost(old: &Plan, new: Option<&Plan>) -> bool {
    let new = new.map_or(&[][..], |plan| &plan.slices);
    let kept: HashSet<_> = addresses_only_in(new, &old.slices).collect();
    addresses_only_in(&old.slices, new).any(|address| !kept.contains(&address))
}

fn addresses_only_in(slices: &[Arc<Slice>], others: &[Arc<Slice>]) -> impl Iterator<Item = IpAddr> {
    let differing = slices.iter().filter(|slice| !others.iter().any(|it| Arc::ptr_eq(it, slice)));
    differing.flat_map(|slice| &slice.endpoints).map(|endpoint| endpoint.address)
}
