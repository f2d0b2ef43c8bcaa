//! Which conntrack entries the committed changes have made stale.
//!
//! A flow is stale for a known cause: its endpoint was seen to go, its frontend to open, or its
//! source ranges to change. Being unknown is not enough, since the flow may be another program's,
//! or follow a commit that has yet to be reported. Only a take-over, before which anything may have
//! happened, treats unknown flows as stale.

mod removed;
mod silent;
mod unlisted;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::sync::Arc;

use ipnet::IpNet;

pub use self::removed::RemovedEndpoints;
pub use self::silent::{
    ConnectionId, ConnectionSample, Delivery, PacketCounts, Resets, SilentEndpoints,
};
pub use self::unlisted::UnlistedEndpoints;
use crate::{
    Backend, Candidate, Destination, Family, FrontendIndex, FrontendKind, Health, Host, Plan,
    Protocol, SelectedPlan, ServiceChange,
};

/// Past this many departures from one frontend, every flow to an endpoint that does not serve is stale. That
/// bounds the memory while sweeps fail.
const MOST_DEPARTURES: usize = 16_384;

/// What matters of a conntrack entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// Who sent the first packet.
    pub client: IpAddr,
    /// What the client connected to.
    pub destination: Destination,
    /// Where its packets go: the destination itself, unless that was translated.
    pub backend: Backend,
    /// Whether a reply has been seen.
    pub answered: bool,
}

impl Flow {
    /// Its endpoint as a port range lists it, if it may have come through one.
    fn endpoint_of_range(self) -> Option<Backend> {
        let keeps_port = self.backend.port == self.destination.port;
        keeps_port.then_some(Backend::of_range(self.backend.address))
    }

    /// The forms in which a declared port or a port range would list its endpoint.
    fn listed_as(&self) -> impl Iterator<Item = Backend> {
        [self.backend].into_iter().chain(self.endpoint_of_range())
    }

    fn is_translated(&self) -> bool {
        (self.destination.address, self.destination.port)
            != (self.backend.address, self.backend.port)
    }
}

/// The flows that one pass over the conntrack table looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sweep {
    /// Their protocol.
    pub protocol: Protocol,
    /// Their family.
    pub family: Family,
}

impl Sweep {
    fn of(destination: Destination) -> Self {
        Self { protocol: destination.protocol, family: Family::of(destination.address) }
    }
}

/// A place in the sequence of commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(NonZeroU64);

impl Default for Epoch {
    fn default() -> Self {
        Self(NonZeroU64::MIN)
    }
}

/// The clean-up that is pending.
///
/// Report each commit with [`revise`](Self::revise). For each sweep that is [`due`](Self::due),
/// note the [`epoch`](Self::epoch), delete the flows that are [stale](Self::is_stale), and then
/// [`clear`](Self::clear) up to that epoch. Commits may be reported at any point in between.
#[derive(Debug, Default)]
pub struct StaleFlows {
    epoch: Epoch,
    host: Option<Arc<Host>>,
    pending: BTreeMap<Sweep, PendingSweep>,
    /// The ClusterIPs that another proxy translates, or has done. Kept only during a take-over.
    delegated: Option<HashSet<IpAddr>>,
}

#[derive(Debug, Default)]
struct PendingSweep {
    frontends: FrontendIndex<StaleFrontend>,
    /// Since when ClusterIPs that no Service has count as stale. Meanwhile `frontends` is complete.
    orphans: Option<Epoch>,
}

/// Which flows a frontend may keep.
#[derive(Debug, Default)]
struct Allowed {
    /// Sorted, and without the ejected endpoints. Policies and hints only steer new flows, but for UDP
    /// under the drain gate.
    serving: Arc<[Backend]>,
    /// `None` if anyone may connect.
    sources: Option<Box<[IpNet]>>,
}

/// Each cause has the epoch at which it last arose.
#[derive(Debug, Default)]
struct StaleFrontend {
    allowed: Allowed,
    departed: BTreeMap<Backend, Epoch>,
    /// Endpoints may have gone that `departed` does not name.
    unobserved: Option<Epoch>,
    /// Earlier flows were not translated.
    opened: Option<Epoch>,
    /// Earlier flows may be from clients that are now shut out.
    restricted: Option<Epoch>,
}

impl StaleFlows {
    /// Takes in the changes of one commit.
    pub fn revise(&mut self, host: &Arc<Host>, changes: &[ServiceChange]) {
        let before = self.advance(host);
        let now = self.epoch;
        // A destination can pass from one Service to another, so all changes count together.
        let changes = changes.iter().filter(|it| !it.is_step_of_ramp());
        let mut old = allowed(changes.clone().filter_map(|it| it.old.as_ref()));
        let plans = changes.filter_map(|it| it.new.as_ref());
        self.note_delegated(plans.clone().map(|it| &**it));
        for (destination, new) in allowed(plans) {
            let family = Family::of(destination.address);
            let moved = destination.is_node_port()
                && (before.as_ref())
                    .is_some_and(|it| it.stacks[family].nodeports != host.stacks[family].nodeports);
            let old = old.remove(&destination);
            let opened = old.is_none() || moved;
            self.change(destination, &old.unwrap_or_default(), new, opened.then_some(now));
        }
        for (destination, old) in old {
            self.change(destination, &old, Allowed::default(), None);
        }
    }

    /// Takes in every plan, after a commit over rules that were not known: at start, or after a
    /// failure that may have left some changes in force. Those rules also had the frontends `removed`.
    pub fn take_over(&mut self, host: &Arc<Host>, plans: &[Arc<Plan>], removed: &[Destination]) {
        self.advance(host);
        let now = Some(self.epoch);
        self.delegated.get_or_insert_default();
        self.note_delegated(plans.iter().map(Arc::as_ref));
        // Their slots would not do: a flow can lead to an endpoint that was no longer chosen.
        for &destination in removed {
            let frontend = self.frontend(destination);
            (frontend.unobserved, frontend.allowed) = (now, Allowed::default());
        }
        for (destination, new) in
            plans.iter().flat_map(|it| allowed([&SelectedPlan::new(it.clone())]))
        {
            let frontend = self.frontend(destination);
            (frontend.unobserved, frontend.opened, frontend.restricted) = (now, now, now);
            frontend.allowed = new;
        }
        for family in Family::BOTH {
            if !host.stacks[family].service_cidrs.is_empty() {
                for protocol in Protocol::ALL {
                    self.pending.entry(Sweep { protocol, family }).or_default().orphans = now;
                }
            }
        }
    }

    /// The last commit that was reported.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// The sweeps that may find a stale flow.
    pub fn due(&self) -> impl Iterator<Item = Sweep> {
        self.pending.keys().copied()
    }

    /// The destination ports of all the flows that `sweep` may find stale, if there are at most `most`.
    pub fn ports(&self, sweep: Sweep, most: usize) -> Option<BTreeSet<u16>> {
        let pending = self.pending.get(&sweep).filter(|it| it.orphans.is_none())?;
        let mut ports = BTreeSet::new();
        let mut all = pending.frontends.keys().flat_map(|it| it.ports());
        all.all(|port| !ports.insert(port) || ports.len() <= most).then_some(ports)
    }

    /// How many frontends have flows that may be stale.
    pub fn frontends(&self) -> usize {
        self.pending.values().map(|pending| pending.frontends.len()).sum()
    }

    /// Whether `flow` must go, on a node that has the addresses `own`.
    pub fn is_stale(&self, flow: &Flow, own: &BTreeSet<IpAddr>) -> bool {
        let Destination { address, protocol, .. } = flow.destination;
        let sweep = Sweep::of(flow.destination);
        let (Some(pending), Some(host)) = (self.pending.get(&sweep), &self.host) else {
            return false;
        };
        if protocol == Protocol::Tcp && flow.answered {
            return false;
        }
        let stack = &host.stacks[sweep.family];
        let mut frontends = pending.frontends.find_all(flow.destination, host, own).map(|it| it.1);
        if frontends.clone().next().is_none() {
            return pending.orphans.is_some()
                && flow.is_translated()
                && stack.service_cidrs.iter().any(|range| range.contains(&address))
                && self.delegated.as_ref().is_some_and(|it| !it.contains(&address));
        }
        // Serving comes first because an endpoint on the host network can have the very address and
        // port of its frontend, and then its flows look untranslated. And a range that has been
        // edited leaves its flows to its successor.
        let is_served = |it: &StaleFrontend| flow.listed_as().any(|to| it.allowed.serves(&to));
        frontends.clone().any(|it| it.shuts_out(flow))
            || !frontends.clone().any(is_served) && frontends.any(|it| it.is_stale(flow))
    }

    /// Forgets what a complete sweep, begun after `swept`, has dealt with.
    pub fn clear(&mut self, sweep: Sweep, swept: Epoch) {
        let Some(pending) = self.pending.get_mut(&sweep) else { return };
        pending.orphans.take_if(|since| *since <= swept);
        pending.frontends.retain(|_, frontend| {
            frontend.departed.retain(|_, since| *since > swept);
            let mut is_pending = !frontend.departed.is_empty();
            for cause in [&mut frontend.unobserved, &mut frontend.opened, &mut frontend.restricted]
            {
                cause.take_if(|since| *since <= swept);
                is_pending |= cause.is_some();
            }
            is_pending
        });
        if pending.frontends.is_empty() && pending.orphans.is_none() {
            self.pending.remove(&sweep);
        }
        if self.pending.values().all(|pending| pending.orphans.is_none()) {
            self.delegated = None;
        }
    }

    /// Returns the host of the commit before.
    fn advance(&mut self, host: &Arc<Host>) -> Option<Arc<Host>> {
        self.epoch.0 = self.epoch.0.saturating_add(1);
        self.host.replace(host.clone())
    }

    fn note_delegated<'a>(&mut self, plans: impl Iterator<Item = &'a Plan>) {
        let Some(delegated) = &mut self.delegated else { return };
        for plan in plans.filter(|plan| plan.service.delegated) {
            delegated.extend(Family::BOTH.iter().filter_map(|&it| plan.service.cluster_ips[it]));
        }
    }

    fn change(
        &mut self,
        destination: Destination,
        old: &Allowed,
        new: Allowed,
        opened: Option<Epoch>,
    ) {
        let now = self.epoch;
        let mut departed = old.serving.iter().filter(|it| !new.serves(it)).peekable();
        let restricted = (new.sources.is_some() && new.sources != old.sources).then_some(now);
        let is_known = (self.pending.get(&Sweep::of(destination)))
            .is_some_and(|pending| pending.frontends.contains_key(&destination));
        if !is_known && opened.or(restricted).is_none() && departed.peek().is_none() {
            return;
        }
        let frontend = self.frontend(destination);
        frontend.departed.extend(departed.map(|&backend| (backend, now)));
        if frontend.departed.len() > MOST_DEPARTURES {
            frontend.departed.clear();
            frontend.unobserved = Some(now);
        }
        frontend.opened = opened.or(frontend.opened);
        frontend.restricted = restricted.or(frontend.restricted);
        frontend.allowed = new;
    }

    fn frontend(&mut self, destination: Destination) -> &mut StaleFrontend {
        let pending = self.pending.entry(Sweep::of(destination)).or_default();
        pending.frontends.entry(destination).or_default()
    }
}

impl Allowed {
    fn serves(&self, backend: &Backend) -> bool {
        self.serving.binary_search(backend).is_ok()
    }

    fn admits(&self, client: IpAddr) -> bool {
        self.sources.as_ref().is_none_or(|ranges| ranges.iter().any(|it| it.contains(&client)))
    }
}

impl StaleFrontend {
    /// The rules check the source of a flow's first packet only, and one that is never answered
    /// would pass for ever. kube-proxy checks each packet until there is an answer.
    fn shuts_out(&self, flow: &Flow) -> bool {
        self.restricted.is_some() && !flow.answered && !self.allowed.admits(flow.client)
    }

    /// For a flow whose endpoint does not serve.
    fn is_stale(&self, flow: &Flow) -> bool {
        if flow.listed_as().any(|backend| self.departed.contains_key(&backend)) {
            true
        } else if flow.is_translated() {
            self.unobserved.is_some()
        } else {
            // Whoever answers, such as a program on this node, keeps the flow.
            self.opened.is_some() && !flow.answered
        }
    }
}

fn allowed<'a>(plans: impl IntoIterator<Item = &'a SelectedPlan>) -> HashMap<Destination, Allowed> {
    let mut all = HashMap::new();
    for plan in plans {
        for port in Family::BOTH.into_iter().flat_map(|family| plan.ports(family)) {
            let alive =
                port.candidates.iter().filter(|it| it.conditions.ready || it.conditions.serving);
            let serving: Arc<[_]> = alive.clone().map(|candidate| candidate.backend).collect();
            let drains = plan.host().drain_port.is_some() && port.port.protocol == Protocol::Udp;
            let kept = |kind| -> Arc<[_]> {
                if !drains && !plan.has_observations() {
                    return serving.clone();
                }
                let path = port.path(kind);
                let shares = Vec::from_iter(path.policies().filter_map(|it| port.distribution(it)));
                let stays = |it: &&Candidate| {
                    let is_ejected = matches!(port.health_of(it), Some(Health::Ejected(_)))
                        || port.is_unreachable(it);
                    let is_drained =
                        drains && it.conditions.terminating && !port.selects(path, it.backend);
                    !(is_ejected || is_drained)
                        || shares.iter().any(|shares| shares.contains(it.backend))
                };
                alive.clone().filter(stays).map(|candidate| candidate.backend).collect()
            };
            let (internal, external) =
                (kept(FrontendKind::ClusterIp), kept(FrontendKind::NodePort));
            for &frontend in &port.frontends {
                let is_internal = frontend.kind == FrontendKind::ClusterIp;
                let serving = if is_internal { &internal } else { &external };
                all.extend(plan.served(frontend.destination).map(|to| {
                    let sources = plan.allowed_sources(frontend).map(Vec::into_boxed_slice);
                    (to, Allowed { serving: serving.clone(), sources })
                }));
            }
        }
    }
    all
}

#[cfg(test)]
mod tests;
