//! What a drain costs in a large cluster: `cargo bench -p sluice-drain --bench drain`. Under
//! `cargo test` it runs at a tiny size, and its figures mean nothing.
//!
//! One real gate asks, and another answers in place of each peer. Requests and answers are encoded
//! and parsed as on the wire, but there are no sockets. The asking node's clock is made up: it advances
//! by the measured time of each call, by an assumed cost for each connection, and by the wait for the
//! network. All nodes commit a change at the same moment, so a hook's time runs from the last condition.

mod node;

use std::collections::{BTreeMap, HashMap};
use std::env;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sluice_drain::protocol::{self, Answer, Question};
use sluice_drain::{Action, DrainRequest, NodeStatus, Outcome, RequestId};

use self::node::{Node, pod_address};

/// Two round trips of 1 ms: one to connect, and one for the request.
const NETWORK: Duration = Duration::from_millis(2);
/// 100 pods end each second in the cluster.
const POD_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
struct Scenario {
    name: &'static str,
    nodes: usize,
    endpoints: usize,
    ports: u16,
    /// How many pods of the asking node end. Every second pod that ends is one of them.
    hooks: usize,
    /// Whether the peers ignore the parameter `more`, as release 0.1.0 does.
    has_old_peers: bool,
}

#[derive(Default)]
struct Figures {
    requests: u32,
    asker_cpu: Duration,
    peer_cpu: Duration,
    commits: u32,
    peer_commit_cpu: Duration,
    slowest_hook: Duration,
}

struct Run {
    scenario: Scenario,
    connection_cost: Duration,
    asker: Node,
    peer: Node,
    now: Instant,
    /// The answers on their way, by the time of their arrival.
    answers: BTreeMap<(Instant, RequestId), Vec<u8>>,
    last_path: (Arc<[Question]>, String),
    /// When each held pod was marked terminating.
    marked: HashMap<RequestId, Instant>,
    figures: Figures,
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    *total += started.elapsed();
    result
}

impl Run {
    fn measure(scenario: Scenario, connection_cost: Duration) -> Figures {
        let now = Instant::now();
        let [asker, peer] = [scenario.hooks, 0].map(|local| Node::new(&scenario, local, now));
        let (answers, last_path, marked, figures) = Default::default();
        let mut run = Self {
            scenario,
            connection_cost,
            asker,
            peer,
            now,
            answers,
            last_path,
            marked,
            figures,
        };
        for pod in 0..scenario.hooks {
            let request = DrainRequest::parse("", pod_address(pod)).unwrap();
            run.on_asker(|node, now| {
                node.gate.handle_drain_request(RequestId(pod as u64), request, now)
            });
        }
        let mut next_pod = run.now;
        while !run.asker.gate.is_idle() {
            let next_answer = run.answers.first_key_value().map(|((at, _), _)| *at);
            let next = [next_answer, run.asker.gate.poll_timeout()].into_iter().flatten();
            run.now = run.now.max(next.fold(next_pod, Instant::min));
            if next_pod <= run.now {
                run.end_pod(next_pod);
                next_pod += POD_INTERVAL;
            }
            // One answer for each pass is the most work that a driver can cause.
            if let Some(entry) = run.answers.first_entry().filter(|it| it.key().0 <= run.now) {
                let ((_, id), body) = entry.remove_entry();
                run.on_asker(|node, now| {
                    let answer: Answer = serde_json::from_slice(&body).unwrap();
                    node.gate.handle_peer_answer(id, Some(&answer), now);
                });
            }
            run.on_asker(|node, now| node.gate.handle_timeout(now));
            while let Some(action) = run.on_asker(|node, _| node.gate.poll_action()) {
                run.perform(action);
            }
        }
        run.figures
    }

    fn on_asker<T>(&mut self, work: impl FnOnce(&mut Node, Instant) -> T) -> T {
        let mut took = Duration::ZERO;
        let result = timed(&mut took, || work(&mut self.asker, self.now));
        self.figures.asker_cpu += took;
        self.now += took;
        result
    }

    fn end_pod(&mut self, at: Instant) {
        let (count, Scenario { hooks, endpoints, .. }) =
            (self.figures.commits as usize, self.scenario);
        let pod = if count % 2 == 0 && count / 2 < hooks {
            self.marked.insert(RequestId(count as u64 / 2), at);
            count / 2
        } else {
            // The last pod stays ready.
            hooks + count % (endpoints - hooks - 1)
        };
        let [own, peers] = [&mut self.asker, &mut self.peer].map(|node| node.end_pod(pod));
        self.on_asker(|node, now| node.gate.handle_commit(&own, now));
        timed(&mut self.figures.peer_commit_cpu, || self.peer.gate.handle_commit(&peers, self.now));
        self.figures.commits += 1;
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::AskPeer(id, _, _, questions) => {
                if !Arc::ptr_eq(&self.last_path.0, &questions) {
                    let path = self.on_asker(|_, _| protocol::path(&questions));
                    self.last_path = (questions, path);
                }
                self.figures.requests += 1;
                self.now += self.connection_cost;
                let mut took = Duration::ZERO;
                let body = timed(&mut took, || self.answer(id));
                self.figures.peer_cpu += took;
                self.answers.insert((self.now + NETWORK + took, id), body);
            }
            Action::LookUpNode(node) => {
                self.asker.gate.handle_node_status(node, NodeStatus::Ready, self.now);
            }
            Action::Release(id, _, _, release) => {
                assert_eq!(release.outcome, Outcome::Drained, "{release:?}");
                self.figures.slowest_hook =
                    self.figures.slowest_hook.max(self.now - self.marked[&id]);
            }
            _ => {}
        }
    }

    fn answer(&mut self, id: RequestId) -> Vec<u8> {
        let mut query = &self.last_path.1[protocol::PATH.len() + 1..];
        if self.scenario.has_old_peers {
            query = query.split("&more=").next().unwrap();
        }
        self.peer.gate.handle_peer_request(id, protocol::parse(query).unwrap(), self.now);
        match self.peer.gate.poll_action() {
            Some(Action::AnswerPeer(_, answer)) => serde_json::to_vec(&answer).unwrap(),
            other => panic!("a peer that is in sync answers at once, but it did {other:?}"),
        }
    }
}

fn main() {
    let (nodes, endpoints, hooks) = match env::args().any(|it| it == "--bench") {
        true => (5000, 5000, 50),
        false => (20, 200, 8),
    };
    let one =
        Scenario { name: "One pod", nodes, endpoints, ports: 1, hooks: 1, has_old_peers: false };
    let drain = Scenario { name: "Node drain", ports: 10, hooks, ..one };
    let scenarios = [
        one,
        Scenario { nodes: nodes / 10, ..drain },
        drain,
        Scenario { name: "Node drain, peers without `more`", has_old_peers: true, ..drain },
    ];
    println!(
        "| Scenario | Nodes | Assumed cost of a connection | Requests | Slowest hook | Asking gate's CPU \
         | Peer's CPU for a request | Peer's CPU for a commit |\n|---|---|---|---|---|---|---|---|"
    );
    for scenario in scenarios {
        for cost in [0, 50, 100] {
            let it = Run::measure(scenario, Duration::from_micros(cost));
            println!(
                "| {} | {} | {cost} µs | {} | {} ms | {} ms | {} µs | {} µs |",
                scenario.name,
                scenario.nodes,
                it.requests,
                it.slowest_hook.as_millis(),
                it.asker_cpu.as_millis(),
                (it.peer_cpu / it.requests).as_micros(),
                (it.peer_commit_cpu / it.commits).as_micros(),
            );
        }
    }
}
