//! The gate's conditions, on a made-up clock.

mod confirm;
mod local_fallback;
mod peers;
mod release;
mod simulation;

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_model::{
    Backend, Commit, Conditions, Endpoint, Family, Name, Origin, PerFamily, Place, Plan, Planner,
    Pod, Protocol, Routing, Service, ServicePort, Slice, SlicePort, SliceVersions, Snapshot,
};

use crate::protocol::{Answer, Question};
use crate::*;

const READY: Conditions = Conditions { ready: true, serving: true, terminating: false };
const ENDING: Conditions = Conditions { ready: false, serving: true, terminating: true };
/// Pod 1, which sends the hooks, is terminating, and pod 2 has replaced it.
const REPLACED: &[(u8, Conditions)] = &[(1, ENDING), (2, READY)];
const BOTH_READY: &[(u8, Conditions)] = &[(1, READY), (2, READY)];
const PORT: NonZeroU16 = NonZeroU16::MIN;
const HOOK: RequestId = RequestId(0);

fn ip(host: u8) -> IpAddr {
    [10, 0, 0, host].into()
}

fn backend(host: u8) -> Backend {
    Backend { address: ip(host), port: PORT.get() }
}

fn web() -> Name {
    Name::new("default", "web")
}

fn question(version: u64, host: u8) -> Question {
    Question { version, service: web(), backend: backend(host) }
}

/// The questions in a path, or in the query of a datagram.
fn questions_in(text: &str) -> Vec<Question> {
    protocol::parse(text.trim_start_matches(protocol::PATH).trim_start_matches('?')).unwrap()
}

/// Pod 1 is on this node, and the others are elsewhere.
fn slice(service: &Name, port: &ServicePort, pods: &[(u8, Conditions)]) -> Slice {
    let endpoint = |&(host, conditions): &(u8, _)| {
        let node = if host == 1 { Place::Here } else { Place::Elsewhere };
        Endpoint {
            pod: Default::default(),
            address: ip(host),
            conditions,
            node,
            node_hint: Place::Unstated,
            zone_hint: None,
        }
    };
    Slice {
        service: service.clone(),
        family: Family::V4,
        ports: [SlicePort { name: port.name.clone(), protocol: port.protocol, port: PORT }].into(),
        endpoints: pods.iter().map(endpoint).collect(),
        zone_hints: Box::default(),
        local_pods: [(ip(1), Pod { name: Name::new("default", "one"), uid: None }.into())].into(),
        pod_names: Default::default(),
        weight: 1,
    }
}

/// A gate with its driver. Each commit has the next version of the slices.
struct Rig {
    gate: DrainGate,
    now: Instant,
    planner: Planner,
    /// What the next commit is made of.
    service: Service,
    node: sluice_model::Node,
    origin: Origin,
    refused: BTreeMap<Name, Arc<Plan>>,
    sequence: u64,
    versions: SliceVersions,
    /// When the last new connection came; `Err` if nftables cannot be read.
    last_arrival: Result<Option<Instant>, ()>,
    releases: HashMap<RequestId, Release>,
    /// The actions that the rig does not carry out by itself.
    actions: Vec<Action>,
}

impl Rig {
    /// Without other nodes.
    fn new() -> Self {
        Self::with_peers(None)
    }

    fn with_peers(peers: Option<Name>) -> Self {
        let (now, unprobed_wait) = (Instant::now(), Duration::from_secs(15));
        let port = ServicePort::new("", Protocol::Tcp, PORT);
        let service = Service {
            cluster_ips: PerFamily { v4: Some([10, 96, 0, 1].into()), v6: None },
            ports: [port].into(),
            ..Service::default()
        };
        let (node_name, max_peer_requests) = ("own".into(), MAX_PEER_REQUESTS);
        let config = Config { node_name, peers, unprobed_wait, max_peer_requests };
        Self {
            gate: DrainGate::new(config, now),
            now,
            planner: Planner::new(&Routing::default()),
            service,
            node: Default::default(),
            origin: Origin::TookOver,
            refused: BTreeMap::new(),
            sequence: 0,
            versions: SliceVersions::default(),
            last_arrival: Ok(None),
            releases: HashMap::new(),
            actions: Vec::new(),
        }
    }

    /// Gives the gate one input, and then polls it.
    fn input(&mut self, input: impl FnOnce(&mut DrainGate, Instant)) {
        input(&mut self.gate, self.now);
        while let Some(action) = self.gate.poll_action() {
            match action {
                Action::HooksChanged(_) => {}
                Action::Release(id, _, _, release) => _ = self.releases.insert(id, release),
                Action::ReadArrivals(frontends) => {
                    let ages = self.last_arrival.ok().map(|last| {
                        let age = last.map_or(Duration::MAX, |at| self.now - at);
                        frontends.into_iter().map(|it| (it, age)).collect()
                    });
                    self.gate.handle_arrivals(ages, self.now);
                }
                other => self.actions.push(other),
            }
        }
    }

    /// The gate is woken only when it asks to be, so a missing timer fails the test.
    fn wait(&mut self, milliseconds: u64) {
        let end = self.now + Duration::from_millis(milliseconds);
        while let Some(at) = self.gate.poll_timeout().filter(|at| *at <= end) {
            assert!(at > self.now, "the gate asks to be woken in the past");
            self.now = at;
            self.input(DrainGate::handle_timeout);
        }
        self.now = end;
    }

    fn snapshot(&self, name: &Name, pods: &[(u8, Conditions)]) -> Snapshot {
        let slices = self.service.ports.iter().map(|port| slice(name, port, pods).into());
        Snapshot { service: Some(self.service.clone().into()), slices: slices.collect() }
    }

    fn commit(&mut self, pods: &[(u8, Conditions)]) {
        self.commit_all(vec![(web(), self.snapshot(&web(), pods))]);
    }

    fn commit_all(&mut self, changed: Vec<(Name, Snapshot)>) {
        let revisions = self.planner.update(
            &Routing { drain_port: Some(PORT), ..Routing::default() },
            Some(&self.node),
            &[],
            changed,
            &mut Vec::new(),
        );
        self.sequence += 1;
        self.versions.reached += 1;
        self.versions.changed = self.versions.reached;
        let commit = Commit {
            sequence: self.sequence,
            origin: self.origin,
            host: self.planner.host().clone(),
            changes: revisions.into_iter().map(Into::into).collect(),
            refused: self.refused.clone(),
            versions: self.versions,
            all_plans: None,
            removed_frontends: Vec::new(),
        };
        if self.origin == Origin::TookOver {
            self.origin = Origin::Updated;
        }
        self.input(|gate, now| gate.handle_commit(&commit, now));
    }

    /// A commit in which the kernel refuses the Service with these pods.
    fn refuse(&mut self, pods: &[(u8, Conditions)]) {
        let (routing, changed) = (Routing::default(), vec![(web(), self.snapshot(&web(), pods))]);
        let mut revisions =
            Planner::new(&routing).update(&routing, None, &[], changed, &mut Vec::new());
        self.refused.insert(web(), revisions.remove(0).new.unwrap());
        self.commit_all(Vec::new());
        self.refused.clear();
    }

    fn watch(&mut self, received: u64, is_stale: bool) {
        let progress = WatchProgress { received, is_stale, ..WatchProgress::default() };
        self.input(|gate, now| gate.handle_watch_progress(progress, now));
    }

    fn lose_slices(&mut self) {
        let SliceVersions { reached: received, lists, .. } = self.versions;
        let progress = WatchProgress { received, lists, is_stale: true, are_slices_stale: true };
        self.input(|gate, now| gate.handle_watch_progress(progress, now));
    }

    /// The slices are listed at this version, which the next commit has.
    fn relist(&mut self, received: u64) {
        let lists = self.versions.lists + 1;
        self.versions = SliceVersions { reached: received - 1, changed: 0, lists };
        let progress = WatchProgress { received, lists, ..WatchProgress::default() };
        self.input(|gate, now| gate.handle_watch_progress(progress, now));
    }

    fn hook(&mut self, query: &str) {
        let request = DrainRequest::parse(query, ip(1)).unwrap();
        self.releases.clear();
        self.input(|gate, now| gate.handle_drain_request(HOOK, request, now));
    }

    fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    #[track_caller]
    fn assert_held(&self, blockers: &[Blocker]) {
        let held = self.gate.pending().next().map(|(_, hook)| &hook.blockers[..]);
        assert_eq!(held, Some(blockers), "{:?}", self.releases);
    }

    #[track_caller]
    fn assert_released(&self, outcome: Outcome, after_milliseconds: u64) {
        let held = Vec::from_iter(self.gate.pending().map(|(_, hook)| &hook.blockers));
        let release = self.releases.get(&HOOK).map(|it| (it.outcome, it.waited_seconds));
        let waited = Duration::from_millis(after_milliseconds).as_secs_f64();
        assert_eq!(release, Some((outcome, waited)), "held by {held:?}");
    }
}
