//! Many gates in one cluster, under faults that follow from a seed.
//!
//! Two properties are checked. A hook is never answered `drained` while a node that counts can still
//! choose its pod, or while a load balancer sends to a node that does. And once the faults have
//! ended, every hook is answered.
//!
//! `SEEDS=0..5000 cargo test -p sluice-drain simulation` runs more seeds.

mod api;
mod faults;
mod instance;

use std::collections::BTreeSet;

use fastrand::Rng;
use sluice_model::Policy;

use self::api::Api;
use self::instance::Instance;
use super::*;

const TICK: Duration = Duration::from_millis(50);
const SECOND: u64 = 20;
const NODES: usize = 6;
/// This node never fails, so a new instance always has a peer that remembers the vanished nodes.
const WITNESS: usize = 0;

/// The pod with number `n` runs on node `n % NODES`.
type PodNumber = u8;

fn node_of(pod: PodNumber) -> usize {
    usize::from(pod) % NODES
}

fn node_name(node: usize) -> protocol::NodeName {
    node.to_string().into()
}

struct Node {
    instance: Option<Instance>,
    /// The version of the slices that its rules follow. They outlive the instance.
    kernel: usize,
    /// The ticks until which its watches, its syncs and its drain port stand still.
    watch_lags: u64,
    sync_lags: u64,
    is_silent: u64,
    hand_overs: u8,
    probers: Vec<Prober>,
}

/// A load balancer. It stops sending to a node after three failures in a row.
struct Prober {
    interval: u64,
    phase: u64,
    failures: u32,
}

/// A request to a peer: the asking node, the tick at which its instance started, its ID, and whether
/// it is a datagram.
type Caller = (usize, u64, RequestId, bool);

enum Event {
    Hook(PodNumber),
    MarkTerminating(PodNumber),
    Answer(Caller, Option<Answer>),
    TakeOver(usize),
}

struct Simulation {
    seed: u64,
    rng: Rng,
    start: Instant,
    tick: u64,
    api: Api,
    nodes: Vec<Node>,
    events: BTreeMap<u64, Vec<Event>>,
    /// The pods whose hooks have been sent and not answered.
    waiting: BTreeSet<PodNumber>,
    drained: usize,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let api = Api::new(rng.bool());
        let mut node = |_| {
            let count = if api.is_local { rng.usize(1..=3) } else { 0 };
            let mut prober = |_| {
                let interval = rng.u64(SECOND / 2..=10 * SECOND);
                Prober { interval, phase: rng.u64(..interval), failures: 0 }
            };
            let probers = (0..count).map(&mut prober).collect();
            let (kernel, watch_lags, sync_lags, is_silent, hand_overs) = Default::default();
            Node { instance: None, kernel, watch_lags, sync_lags, is_silent, hand_overs, probers }
        };
        let nodes = (0..NODES).map(&mut node).collect();
        let (events, waiting) = Default::default();
        let mut this = Self {
            seed,
            rng,
            start: Instant::now(),
            tick: 0,
            api,
            nodes,
            events,
            waiting,
            drained: 0,
        };
        (0..NODES).for_each(|node| this.start_instance(node));
        this
    }

    fn now(&self) -> Instant {
        self.start + TICK * self.tick as u32
    }

    /// The event comes after at least one tick, and at most `latest`.
    fn schedule(&mut self, latest: u64, event: Event) {
        self.events.entry(self.tick + self.rng.u64(1..=latest)).or_default().push(event);
    }

    /// Returns how many pods were drained.
    fn run(mut self) -> usize {
        while self.tick < 60 * SECOND {
            self.inject_fault();
            self.step();
        }
        self.end_faults();
        // A load balancer needs up to 50 s.
        while self.tick < 65 * SECOND || !self.waiting.is_empty() && self.tick < 130 * SECOND {
            self.step();
        }
        let gates = self.nodes.iter().filter_map(|it| it.instance.as_ref());
        let held = Vec::from_iter(gates.flat_map(|it| it.gate.pending()).map(|it| &it.1.blockers));
        assert!(
            self.waiting.is_empty(),
            "seed {}: {:?} are held by {held:?}",
            self.seed,
            self.waiting
        );
        self.drained
    }

    fn step(&mut self) {
        self.tick += 1;
        let now = self.now();
        for event in self.events.remove(&self.tick).unwrap_or_default() {
            match event {
                Event::Hook(pod) => {
                    self.send_hook(pod, "timeout=1h&settle=1h");
                }
                Event::MarkTerminating(pod) => self.api.mark_terminating(pod),
                Event::Answer((.., true), None) => {}
                Event::Answer((node, started, id, _), answer) => {
                    if let Some(it) =
                        self.nodes[node].instance.as_mut().filter(|it| it.started == started)
                    {
                        it.gate.handle_peer_answer(id, answer.as_ref(), now);
                    }
                }
                Event::TakeOver(node) => self.take_over(node),
            }
        }
        for node in 0..NODES {
            self.follow_api(node);
            self.probe(node);
            self.poll(node);
        }
    }

    fn send_hook(&mut self, pod: PodNumber, query: &str) {
        let (request, now) = (DrainRequest::parse(query, ip(pod)).unwrap(), self.now());
        if let Some(instance) = &mut self.nodes[node_of(pod)].instance {
            instance.gate.handle_drain_request(RequestId(pod.into()), request, now);
            self.waiting.insert(pod);
        }
    }

    fn probe(&mut self, index: usize) {
        let (now, node) = (self.now(), &mut self.nodes[index]);
        for (number, prober) in (200..).zip(&mut node.probers) {
            if self.tick % prober.interval == prober.phase {
                let passed = node.instance.is_some() && self.api.has_ready_pod(node.kernel, index);
                prober.failures = if passed { 0 } else { prober.failures + 1 };
                if let Some(instance) = &mut node.instance {
                    instance
                        .gate
                        .handle_probe(Probe { service: web(), source: ip(number), passed }, now);
                }
            }
        }
    }

    /// The gate is woken only when it asks to be, so a missing timer leaves a hook unanswered.
    fn poll(&mut self, node: usize) {
        let now = self.now();
        while let Some(instance) = &mut self.nodes[node].instance {
            let gate = &mut instance.gate;
            match gate.poll_action() {
                None if gate.poll_timeout().is_some_and(|at| at <= now) => gate.handle_timeout(now),
                None => break,
                Some(Action::ReadArrivals(frontends)) => {
                    // Traffic is so sparse that it never holds a hook.
                    let ages = frontends.into_iter().map(|it| (it, Duration::MAX)).collect();
                    gate.handle_arrivals(Some(ages), now);
                }
                Some(Action::LookUpNode(name)) => {
                    let status = self.api.statuses[name.parse::<usize>().unwrap()].0;
                    gate.handle_node_status(name, status, now);
                }
                Some(Action::SyncSlices(_)) => instance.must_sync = true,
                Some(Action::AskPeer(id, name, _, path)) => {
                    let caller = (node, instance.started, id, false);
                    self.ask(caller, name.parse().unwrap(), &path);
                }
                Some(Action::SendDatagram(id, IpAddr::V4(to), query)) => {
                    let (caller, peer) = ((node, instance.started, id, true), to.octets()[3]);
                    instance.gate.handle_datagrams_sent(now);
                    // One in three is lost, and as many arrive twice.
                    (0..self.rng.u8(..3)).for_each(|_| self.ask(caller, peer.into(), &query));
                }
                Some(Action::AnswerPeer(id, answer)) => {
                    let caller = instance.callers.remove(&id).unwrap();
                    self.schedule(6, Event::Answer(caller, Some(answer)));
                }
                Some(Action::Release(RequestId(pod), _, _, release)) => {
                    self.judge(pod as PodNumber, &release);
                }
                // A cancelled request may still be answered, which the gate must ignore.
                Some(_) => {}
            }
        }
    }

    fn ask(&mut self, caller: Caller, peer: usize, text: &str) {
        let (now, peer) = (self.now(), &mut self.nodes[peer]);
        match &mut peer.instance {
            Some(instance) if peer.is_silent <= self.tick => {
                let id = RequestId(self.rng.u64(256..));
                instance.callers.insert(id, caller);
                instance.gate.handle_peer_request(id, questions_in(text), now);
            }
            _ => self.schedule(3 * SECOND, Event::Answer(caller, None)),
        }
    }

    fn judge(&mut self, pod: PodNumber, release: &Release) {
        let (context, own) = (format!("seed {}, pod {pod}", self.seed), node_of(pod));
        assert_eq!(release.outcome, Outcome::Drained, "{context}");
        let asker = self.nodes[own].instance.as_ref().unwrap();
        for (index, node) in self.nodes.iter().enumerate() {
            // A Node that was not Ready stays exempt for 10 s.
            let (status, exempt_until) = self.api.statuses[index];
            let is_exempt = status != NodeStatus::Ready || self.tick <= exempt_until;
            let counts = index == own || asker.can_know(index) && !is_exempt;
            assert!(
                !(counts && self.api.may_choose(node.kernel, pod)),
                "{context}: node {index} can choose it"
            );
        }
        let node = &self.nodes[own];
        let is_sent_to = node.probers.iter().any(|it| it.failures < 3);
        assert!(
            !is_sent_to || self.api.has_ready_pod(node.kernel, own),
            "{context}: a load balancer still sends"
        );
        self.api.remove(pod);
        self.waiting.remove(&pod);
        self.drained += 1;
    }
}

#[test]
fn a_pod_is_never_drained_too_early_and_always_in_the_end() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..50".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range, such as 0..100");
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let drained: usize = seeds.clone().map(|seed| Simulation::new(seed).run()).sum();
    assert!(drained >= 3 * seeds.count(), "only {drained} pods were drained");
}
