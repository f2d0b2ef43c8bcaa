//! Rollouts behind a real load balancer, with the lab as kubelet and controller.

use std::{
    fmt, panic,
    sync::atomic::{AtomicU16, Ordering},
    thread,
    time::{Duration, Instant},
};

use crate::{
    ControlPlane, Endpoint, Family::V4, HEALTHZ_PORT, Lab, Node, Pod, Probe, Protocol::Tcp, Proxy,
    Response, Service, Source, Tally, Traffic, balancer::Balancer, wait_for,
};

/// The node of each replica, before and after. The second node loses its only pod in the first
/// step, and has one again after the third.
const MOVES: [(usize, usize); 3] = [(1, 0), (0, 0), (0, 1)];
/// How long every other hook comes before the slice changes.
const HEAD_START: Duration = Duration::from_millis(100);
/// A rollout is over when so many connections in a row have been answered.
const CALM: usize = 200;

/// The proxy on the nodes, and what a pod does before it closes its listener.
#[derive(Clone, Copy, Debug)]
pub enum Setup {
    /// sluice, and the drain gate's hook.
    Gate,
    /// sluice, and no hook.
    NoHook,
    /// kube-proxy, and a sleep.
    KubeProxy(Duration),
}

/// An external traffic policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    /// The balancer probes the proxy's own health port.
    Cluster,
    /// The balancer probes the Service's.
    Local,
}

/// A Deployment that is replaced one pod at a time, each new pod before an old one stops.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// Its Service's policy.
    pub policy: Policy,
    /// The number of replicas, from 1 to 3.
    pub replicas: usize,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.replicas == 1 { "" } else { "s" };
        write!(f, "{:?}, {} replica{plural}", self.policy, self.replicas)
    }
}

/// What the rollouts that run side by side have in common.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    /// The proxy and the hook.
    pub setup: Setup,
    /// Whether the second node has a min-sync-period of 10 s, and not the proxy's default.
    pub slow_node: bool,
    /// The number of clients for each rollout. On a busy machine one client spends most of its
    /// time waiting.
    pub clients: usize,
    /// The pause between two connections of one client.
    pub pause: Duration,
    /// Each rollout waits between its steps until it has seen this many connections in all.
    pub least_connections: usize,
}

/// What became of a [`Case`].
#[derive(Debug)]
pub struct Report {
    /// The rollout that this report describes.
    pub case: Case,
    /// Every connection from before its first step until failures had ceased after its last.
    pub tally: Tally,
    /// From the first new pod until the last old one had stopped.
    pub took: Duration,
    /// The gate's answer to each hook.
    pub replies: Vec<Response>,
}

/// A lab with an API server. Its rounds must all use the same proxy, as the rules stay.
pub struct Testbed {
    cluster: ControlPlane,
    lab: Lab,
    next_service: AtomicU16,
}

impl Testbed {
    /// Starts the API server, and lists both nodes as the gate's peers.
    pub fn start() -> Self {
        let lab = Lab::new();
        let cluster = ControlPlane::start(&lab);
        cluster.apply(&Service::new("sluice", 1).only(V4).peer_slices(&lab.nodes));
        Self { cluster, lab, next_service: AtomicU16::new(1) }
    }

    /// Starts the proxies, runs `cases` side by side, and gives `judge` the reports while the
    /// proxies' logs can still be shown.
    pub fn run<T>(&self, round: Round, cases: &[Case], judge: impl FnOnce(Vec<Report>) -> T) -> T {
        // These come first, so that even the slow node has them in its first sync.
        let deployments = Vec::from_iter(cases.iter().map(|&case| Deployment::create(self, case)));
        let [first, second] = &self.lab.nodes;
        let _proxies = [
            self.proxy(first, round.setup, false),
            self.proxy(second, round.setup, round.slow_node),
        ];
        judge(thread::scope(|scope| {
            let running = deployments.iter().map(|it| scope.spawn(move || it.roll_out(round)));
            let reports = Vec::from_iter(running).into_iter().map(|thread| thread.join());
            reports.map(|it| it.unwrap_or_else(|why| panic::resume_unwind(why))).collect()
        }))
    }

    fn proxy(&self, node: &Node, setup: Setup, slow: bool) -> Proxy {
        let command = match setup {
            Setup::Gate | Setup::NoHook => {
                // A new sluice waits this long for slow probers, which would hide the wait for 503s.
                let sluice = node.sluice(&self.cluster).arg("--drain-unprobed-wait=3s");
                sluice.arg("--drain-peers=default/sluice")
            }
            Setup::KubeProxy(_) => node.kube_proxy(&self.cluster),
        };
        command.args(slow.then_some("--iptables-min-sync-period=10s")).start()
    }
}

struct Deployment<'a> {
    testbed: &'a Testbed,
    case: Case,
    service: Service,
    /// Each old pod, and the one that replaces it.
    pods: Vec<(Pod, Pod)>,
}

impl<'a> Deployment<'a> {
    fn create(testbed: &'a Testbed, case: Case) -> Self {
        let number = testbed.next_service.fetch_add(1, Ordering::Relaxed);
        let service = Service::new(&format!("web-{number}"), number).protocols(&[Tcp]).only(V4);
        let service = match case.policy {
            Policy::Cluster => service.exposed(),
            Policy::Local => service.external_local(),
        };
        let pod = |node: usize, name: String| testbed.lab.nodes[node].pod(&name);
        let pods = Vec::from_iter(MOVES[..case.replicas].iter().enumerate().map(
            |(index, &(from, to))| {
                (pod(from, format!("old-{index}")), pod(to, format!("new-{index}")))
            },
        ));
        let endpoints = Vec::from_iter(pods.iter().map(|(old, _)| old.ready()));
        testbed.cluster.apply_service(&service, &endpoints);
        Self { testbed, case, service, pods }
    }

    fn roll_out(&self, round: Round) -> Report {
        let lab = &self.testbed.lab;
        let balancer = self.start_balancer();
        let traffic = lab.client.parallel_traffic(
            Probe::new(Tcp, balancer.address),
            round.clients,
            round.pause,
        );
        traffic.wait_for_more(CALM);

        let (started, mut replies) = (Instant::now(), Vec::new());
        let mut took = Duration::ZERO;
        for (step, (old, _)) in self.pods.iter().enumerate() {
            self.publish(step, Some(old.ready()));
            // This is `minReadySeconds`. No hook helps a balancer that has no node to send to.
            balancer.wait_until(&lab.nodes[MOVES[step].1], true);
            thread::scope(|scope| {
                let kubelet = scope.spawn(|| stop(old, round.setup));
                if matches!(round.setup, Setup::Gate) && step % 2 == 0 {
                    thread::sleep(HEAD_START);
                }
                self.publish(step, Some(old.terminating()));
                replies.extend(kubelet.join().unwrap_or_else(|why| panic::resume_unwind(why)));
            });
            took = started.elapsed();
            self.publish(step, None);
            let due = (round.least_connections * (step + 1)).div_ceil(self.pods.len());
            // Each wait is for a small number, so that slow traffic does not reach the deadline.
            while traffic.tally().total() < due {
                traffic.wait_for_more(CALM);
            }
        }
        wait_for_calm(&traffic);
        Report { case: self.case, tally: traffic.stop(), took, replies }
    }

    /// Returns once the old pods can be reached and the load balancer has marked their nodes up.
    fn start_balancer(&self) -> Balancer {
        let (lab, is_local) = (&self.testbed.lab, self.case.policy == Policy::Local);
        let health_port = if is_local { self.service.health_port() } else { HEALTHZ_PORT };
        let balancer = Balancer::start(lab, &self.service, health_port);
        for node in &lab.nodes {
            let up = !is_local || self.pods.iter().any(|(old, _)| old.node().name() == node.name());
            if up {
                let probe = || lab.client.probe(Tcp, node.at(V4, self.service.node_port()));
                wait_for("the node port to answer", probe, |outcome| outcome.pod().is_some());
            }
            balancer.wait_until(node, up);
        }
        balancer
    }

    /// Writes the slice: the new pods up to `step`, that step's old one, and the later old ones.
    fn publish(&self, step: usize, leaving: Option<Endpoint>) {
        let new = self.pods[..=step].iter().map(|(_, new)| new.ready());
        let old = self.pods[step + 1..].iter().map(|(old, _)| old.ready());
        let endpoints = Vec::from_iter(new.chain(leaving).chain(old));
        self.testbed.cluster.set_endpoints(&self.service, &endpoints);
    }
}

/// Does what the kubelet does: the hook, then the signal, whatever the hook's result.
fn stop(pod: &Pod, setup: Setup) -> Option<Response> {
    let reply = match setup {
        Setup::Gate => Some(pod.pre_stop("/drain").expect("the gate answers the hook")),
        Setup::NoHook => None,
        Setup::KubeProxy(sleep) => {
            thread::sleep(sleep);
            None
        }
    };
    pod.stop();
    reply
}

fn wait_for_calm(traffic: &Traffic) {
    let further_failures = || {
        let before = traffic.tally().failures();
        traffic.wait_for_more(CALM);
        traffic.tally().failures() - before
    };
    wait_for("connections to stop failing", further_failures, |&count| count == 0);
}
