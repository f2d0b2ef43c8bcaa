//! The conditions for the release of a hook. [`DrainState::check`] lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{Backend, EndpointPorts, EndpointUsage, LocalEndpoint, Name, Pod};

use crate::action::Pass;
use crate::blocker::Blocker;
use crate::local_endpoints::PodKey;
use crate::local_fallback::{Arrivals, TerminatingFallback};
use crate::node::NodeState;
use crate::peers::{Peers, QuestionId};
use crate::probers::Probers;
use crate::protocol::{MAX_QUESTIONS, Question};
use crate::request::{DrainRequest, Outcome};
use crate::wakeups::Topic;

/// How long an endpoint that moves between two slices may be in neither.
const SLICE_MOVE: Duration = Duration::from_millis(500);

/// A hook that is being held.
pub struct DrainState {
    /// What it asks for.
    pub request: DrainRequest,
    /// Its pod, once a slice has named it.
    pub pod: Option<Arc<Pod>>,
    /// What it is waiting for.
    pub blockers: Vec<Blocker>,
    pub(crate) started: Instant,
    /// When it may next be forwarded to another instance; `None` while that one has it.
    pub(crate) forward_at: Option<Instant>,
    /// Every endpoint that the pod has had since the hook came. Some may have left their slices.
    endpoints: BTreeMap<(Name, Backend), Endpoint>,
    /// The version of the slices that had been received when the time to settle ran out.
    settle_version: Option<u64>,
    /// Set for as long as only open connections hold the hook. Only a count that began in that
    /// time is final, because new connections could come before it.
    connections: Option<Connections>,
    is_counting: bool,
}

#[derive(Default)]
struct Connections {
    has_count_begun: bool,
    open: Option<usize>,
}

#[derive(Default)]
struct Endpoint {
    usage: EndpointUsage,
    /// For the endpoint of port ranges, the ports that they have had since the hook came.
    ranges: Vec<EndpointPorts>,
    fallback: Option<TerminatingFallback>,
    /// How long the cloud's load balancer holds it if it becomes one.
    cloud_wait: Option<Duration>,
    /// The peers are asked for as long as this node does not choose it under the Cluster policy.
    question: Option<QuestionId>,
    /// The commit whose UDP cleanup it waits for.
    udp_commit: Option<u64>,
    /// When it left the slices, and the version that had been received `SLICE_MOVE` later.
    missing: Option<(Instant, Option<u64>)>,
}

/// Everything that the conditions read.
pub(crate) struct Observations {
    pub(crate) node: NodeState,
    pub(crate) peers: Peers,
    pub(crate) probers: Probers,
    pub(crate) arrivals: Arrivals,
}

impl DrainState {
    pub(crate) fn new(request: DrainRequest, seen: &mut Observations, now: Instant) -> Self {
        let known = |it: &Question| ((it.service.clone(), it.backend), Endpoint::default());
        let mut state = Self {
            endpoints: request.known.iter().map(known).collect(),
            request,
            pod: None,
            blockers: Vec::new(),
            started: now,
            forward_at: Some(now),
            settle_version: None,
            connections: None,
            is_counting: false,
        };
        state.follow(None, seen, now);
        state
    }

    /// The outcome, or every condition that does not hold.
    pub(crate) fn check(
        &mut self,
        seen: &Observations,
        pass: &mut Pass,
    ) -> Result<Outcome, Vec<Blocker>> {
        let node = &seen.node;
        let mut blockers = Vec::from_iter((!node.is_written).then_some(Blocker::RulesNotWritten));
        // The hook may well come before the slices change.
        let is_terminating = self.endpoints.values().any(|it| !it.usage.live);
        // The instance that forwarded the hook may have been ahead of this one.
        let is_behind = !node.has_committed(self.request.known_version(), pass);
        if is_terminating {
            blockers.extend(is_behind.then_some(Blocker::ChangesNotWritten));
            for ((service, _), endpoint) in &mut self.endpoints {
                blockers.extend(endpoint.cluster_blocker(service, seen));
                blockers.extend(endpoint.move_blocker(service, node, pass));
                blockers.extend(endpoint.udp_blocker(service, node, pass));
                blockers.extend(endpoint.local_blocker(service, seen, pass));
            }
        } else if pass.is_before(self.started + self.request.settle) {
            let service = self.endpoints.keys().next().map(|it| it.0.clone());
            blockers.push(service.map_or(Blocker::NotAnEndpoint, Blocker::NotTerminating));
        } else {
            blockers.extend(outdated_rules_blocker(&mut self.settle_version, node, pass));
        }
        if self.request.flows_closed && is_terminating && blockers.is_empty() {
            let open = self.connections.get_or_insert_default().open;
            blockers.extend((open != Some(0)).then_some(Blocker::OpenConnections(open)));
        } else if !pass.must_read_arrivals {
            self.connections = None;
        }
        // After the count, which need not wait for it.
        let is_early = pass.is_before(self.started + self.request.min);
        blockers.extend(is_early.then_some(Blocker::Minimum));
        if blockers.is_empty() {
            let is_drained = is_terminating
                && self.endpoints.iter().all(|((service, _), endpoint)| {
                    endpoint
                        .fallback
                        .as_ref()
                        .is_none_or(|it| it.can_be_drained(service, &seen.probers, pass))
                });
            return Ok(if is_drained { Outcome::Drained } else { Outcome::Unconfirmed });
        }
        let mut distinct = Vec::new();
        for blocker in blockers {
            if !distinct.contains(&blocker) {
                distinct.push(blocker);
            }
        }
        Err(distinct)
    }

    /// What can change its endpoints, or the conditions for any of them.
    pub(crate) fn topics(&self) -> BTreeSet<Topic> {
        let mut topics = BTreeSet::from_iter(self.keys().map(Topic::Pod));
        for ((service, _), endpoint) in &self.endpoints {
            topics.insert(Topic::Service(service.clone()));
            topics.extend(endpoint.question.map(|_| Topic::Peers));
            topics.extend(endpoint.fallback.as_ref().map(|_| Topic::Probes(service.clone())));
        }
        topics
    }

    /// Each of the pod's endpoints has one of these keys.
    fn keys(&self) -> impl Iterator<Item = PodKey> + use<> {
        let given = self.request.port.map_or(PodKey::Address(self.request.address), PodKey::Port);
        [given].into_iter().chain(self.pod.as_ref().map(|pod| PodKey::Name(pod.name.clone())))
    }

    /// How long it may be held.
    pub(crate) fn timeout(&self, probers: &Probers, now: Instant) -> Duration {
        let deadlines = (self.endpoints.iter()).filter_map(|((service, _), it)| {
            it.fallback.as_ref()?.cloud_deadline(service, probers, now)
        });
        self.request.timeout(deadlines.max().map_or(Duration::ZERO, |it| it - self.started))
    }

    /// Why [`Self::check`] has returned [`Outcome::Unconfirmed`].
    pub(crate) fn doubt(&self) -> String {
        match self.endpoints.iter().find(|(_, it)| it.fallback.is_some()) {
            Some(((service, _), _)) => format!(
                "it is this node's last endpoint of Service {service}, whose traffic policy is Local, and no load balancer is known to have stopped sending; for outside clients, annotate the Service with sluice/local-overflow=true"
            ),
            None => "no Service lists it as terminating".into(),
        }
    }

    /// The ports whose open connections are to be counted, if a count is due.
    pub(crate) fn begin_count(&mut self) -> Option<Vec<EndpointPorts>> {
        self.connections
            .as_mut()
            .filter(|it| !self.is_counting && it.open != Some(0))?
            .has_count_begun = true;
        self.is_counting = true;
        let backends = BTreeSet::from_iter(self.endpoints.keys().map(|it| it.1)).into_iter();
        let declared = backends.filter(|it| it.port != Backend::SAME_PORT);
        let ranges = self.endpoints.values().flat_map(|it| it.ranges.iter().cloned());
        Some(declared.map(EndpointPorts::from).chain(ranges).collect())
    }

    pub(crate) fn end_count(&mut self, open: Option<usize>) {
        self.is_counting = false;
        self.connections.iter_mut().filter(|it| it.has_count_begun).for_each(|it| it.open = open);
    }

    /// Brings the pod's endpoints up to date with the Services in `changed`, or with all.
    pub(crate) fn follow(
        &mut self,
        mut changed: Option<&BTreeSet<Name>>,
        Observations { node, peers, .. }: &mut Observations,
        now: Instant,
    ) {
        let is_in = |set: Option<&BTreeSet<_>>, name: &Name| set.is_none_or(|it| it.contains(name));
        let local = |keys| Iterator::flat_map(keys, |key| node.local.find(&key));
        let is_named = |it: &LocalEndpoint| self.request.names(it.backend);
        if self.pod.is_none() {
            self.pod =
                local(self.keys()).filter(|it| is_named(it.1)).find_map(|it| it.1.pod.clone());
            // The pod ties its other family and its other ports to the hook, in any Service.
            changed = changed.filter(|_| self.pod.is_none());
        }
        let is_ours = |it: &LocalEndpoint| is_named(it) || it.pod.is_some() && it.pod == self.pod;
        for (service, endpoint) in local(self.keys()).filter(|it| is_ours(it.1)) {
            self.endpoints.entry((service.clone(), endpoint.backend)).or_insert_with(|| {
                self.connections = None;
                Endpoint::default()
            });
        }

        let version = self.version(node);
        for ((service, backend), endpoint) in &mut self.endpoints {
            if !is_in(changed, service) {
                continue;
            }
            let (is_refused, plan) = (node.is_refused(service), node.plan(service));
            let usage = plan.map(|it| it.usage(*backend)).unwrap_or_default();
            if is_refused || usage != endpoint.usage {
                endpoint.udp_commit = None;
            }
            endpoint.usage = usage;
            if let Some(plan) = plan.filter(|_| backend.port == Backend::SAME_PORT) {
                let mut ranges = plan.ranges_at(backend.address);
                ranges.retain(|it| !endpoint.ranges.contains(it));
                endpoint.ranges.append(&mut ranges);
            }
            if plan.is_some_and(|it| !it.lists(*backend)) {
                endpoint.missing.get_or_insert((now, None));
            } else if endpoint.missing.take().is_some() {
                // A peer may have confirmed while it was in neither slice, and choose it again now.
                endpoint.question.take().into_iter().for_each(|it| peers.withdraw(it));
                endpoint.udp_commit = None;
            }
            let (written, earlier) = (plan.filter(|_| !is_refused), endpoint.fallback.take());
            endpoint.fallback =
                written.and_then(|it| TerminatingFallback::of(it, *backend, earlier.as_ref(), now));
            endpoint.cloud_wait = plan.and_then(|it| it.cloud_detection_time());
            if is_refused || usage.live || usage.published || usage.cluster {
                endpoint.question.take().into_iter().for_each(|it| peers.withdraw(it));
            } else if endpoint.question.is_none() {
                let question = Question { version, service: service.clone(), backend: *backend };
                endpoint.question = Some(peers.ask(question, now));
            }
        }
    }

    /// The slices, which had reached `earlier`, have been listed again. If etcd was restored, no node
    /// may reach the versions that the hook waits for, and a peer that has confirmed may choose the pod
    /// again. Call [`Self::follow`] for all Services next.
    pub(crate) fn forget_versions(&mut self, earlier: u64, seen: &mut Observations) {
        self.withdraw_questions(&mut seen.peers);
        self.settle_version = None;
        for endpoint in self.endpoints.values_mut() {
            endpoint.question = None;
            endpoint.missing.iter_mut().for_each(|(_, version)| *version = None);
        }
        let is_catching_up =
            (earlier..self.request.known_version()).contains(&seen.node.versions.reached);
        if !is_catching_up {
            self.request.known.iter_mut().for_each(|it| it.version = 0);
        }
    }

    /// The version of the slices that the pod's endpoints are known as of.
    fn version(&self, node: &NodeState) -> u64 {
        node.versions.changed.max(self.request.known_version())
    }

    /// What is left of the request, for an instance that takes it over. The endpoints that the
    /// other instance could find by itself come last, since only so many fit.
    pub(crate) fn remainder(
        &self,
        Observations { node, probers, .. }: &Observations,
        now: Instant,
    ) -> DrainRequest {
        let mut endpoints = Vec::from_iter(&self.endpoints);
        endpoints.sort_by_key(|(_, it)| it.usage.live);
        // The other instance has caught up with this one, or has listed an etcd that was restored.
        let version = if node.versions_blocker().is_some() { 0 } else { self.version(node) };
        let known = endpoints.into_iter().take(MAX_QUESTIONS).map(|((service, backend), _)| {
            Question { version, service: service.clone(), backend: *backend }
        });
        // The other instance begins the cloud's time anew, and cannot lengthen a given timeout.
        let (waited, cloud_wait) =
            (now - self.started, self.endpoints.values().filter_map(|it| it.cloud_wait).max());
        let needed = cloud_wait.map_or(Duration::ZERO, |it| waited.max(self.request.settle) + it);
        let timeout = self.timeout(probers, now).max(self.request.timeout(needed));
        self.request.after(waited, timeout, known.collect())
    }

    pub(crate) fn withdraw_questions(&self, peers: &mut Peers) {
        self.endpoints.values().filter_map(|it| it.question).for_each(|it| peers.withdraw(it));
    }
}

/// Why the slices might say more than the rules show. `awaited` remembers the version that had been
/// received when this was first asked, since waiting for later ones might never end.
fn outdated_rules_blocker(
    awaited: &mut Option<u64>,
    node: &NodeState,
    pass: &mut Pass,
) -> Option<Blocker> {
    if node.watch.is_stale {
        *awaited = None;
        return Some(Blocker::WatchStale);
    }
    let version = *awaited.get_or_insert(node.watch.received);
    (!node.has_committed(version, pass)).then_some(Blocker::ChangesNotWritten)
}

impl Endpoint {
    /// Why this node or another may still choose it among the endpoints of the whole cluster.
    fn cluster_blocker(&self, service: &Name, seen: &Observations) -> Option<Blocker> {
        let blocker = match self.question {
            Some(question) => {
                return seen.peers.blocker(question).or_else(|| seen.node.versions_blocker());
            }
            None if self.usage.live => Blocker::NotTerminating,
            None if seen.node.is_refused(service) => Blocker::RulesRefused,
            None if self.usage.published => Blocker::PublishedAsReady,
            None => Blocker::NoReadyEndpoint,
        };
        Some(blocker(service.clone()))
    }

    /// Why it may be on its way to another slice, where it could be chosen again.
    fn move_blocker(
        &mut self,
        service: &Name,
        node: &NodeState,
        pass: &mut Pass,
    ) -> Option<Blocker> {
        let (since, version) = self.missing.as_mut()?;
        if pass.is_before(*since + SLICE_MOVE) {
            return Some(Blocker::MayBeMoving(service.clone()));
        }
        outdated_rules_blocker(version, node, pass)
    }

    fn udp_blocker(
        &mut self,
        service: &Name,
        node: &NodeState,
        pass: &mut Pass,
    ) -> Option<Blocker> {
        // An instance starts its first cleanup only when it has written the rules.
        if self.question.is_none() || !node.is_written {
            self.udp_commit = None;
            return None;
        }
        let has_moved = node.has_moved_udp_flows(service, &mut self.udp_commit, pass);
        (!has_moved).then(|| Blocker::UdpFlows(service.clone()))
    }

    /// Why connections may still come to this node, which chooses it under a Local policy.
    fn local_blocker(
        &self,
        service: &Name,
        seen: &Observations,
        pass: &mut Pass,
    ) -> Option<Blocker> {
        let delay = self.fallback.as_ref()?.delay(service, &seen.probers, &seen.arrivals, pass)?;
        Some(Blocker::LocalFallback(service.clone(), delay))
    }
}
