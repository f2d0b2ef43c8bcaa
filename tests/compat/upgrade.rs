//! An upgrade of one node under traffic, followed by a rollback.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use serde_json::json;
use sluice_lab::{
    Connection, DEADLINE, Family, Frontend, Host, Node, Outcome, Pod, Probe, Protocol, Service,
    Signal, Source, Traffic, addresses::CLIENTS, wait_for, wait_for_eq,
};

use crate::{
    cluster::{Cluster, HeldHook, endpoint},
    release::{
        Daemon,
        Release::{self, New, Old},
    },
};

/// The pause between two connections of one client.
const PAUSE: Duration = Duration::from_millis(3);
/// The source ranges admit the first 256 addresses of [`CLIENTS`].
const ADMITTED_CLIENT: u32 = 255;
const DENIED_CLIENT: u32 = 256;
const PINNED_CLIENTS: u32 = 32;

#[derive(Clone, Copy, PartialEq)]
enum Strategy {
    /// The next instance starts first and takes over, as with a DaemonSet's `maxSurge`.
    Surge,
    /// The running instance exits first, as with `maxUnavailable`.
    StopThenStart,
}

#[test]
#[ignore = "run by tests/compat/run"]
fn a_surge_upgrade_and_its_rollback_disturb_no_client() {
    upgrade_and_roll_back(Strategy::Surge);
}

#[test]
#[ignore = "run by tests/compat/run"]
fn a_stop_then_start_upgrade_and_its_rollback_disturb_no_client() {
    upgrade_and_roll_back(Strategy::StopThenStart);
}

fn upgrade_and_roll_back(strategy: Strategy) {
    let workload = Workload::deploy(strategy);
    let old = workload.cluster.start_daemon(Old, workload.node(), &[]);
    workload.cluster.settle();
    let pins = workload.pins();
    let mut clients = Clients::start(&workload);

    let new = workload.replace(old, New, &clients);
    let moved = workload.pins().into_iter().filter(|(client, now)| pins[client] != *now);
    let moved = Vec::from_iter(moved.map(|(client, _)| client));
    assert!(moved.is_empty(), "the upgrade moved these pinned clients: {moved:?}");
    clients.assert_undisturbed("the upgrade");

    // An older release need not understand the pins of a newer one, so they may move here.
    let _old = workload.replace(new, Old, &clients);
    clients.assert_undisturbed("the rollback");
}

/// The Services and pods. The first node changes its version, and the second keeps the old one.
struct Workload {
    strategy: Strategy,
    /// Has ClientIP affinity.
    sticky: Service,
    /// Has source ranges.
    restricted: Service,
    /// Loses one pod, through the drain gate, during each change of version.
    rolling: Service,
    pods: [Pod; 3],
    client_pod: Pod,
    peer: Daemon,
    cluster: Cluster,
}

impl Workload {
    fn deploy(strategy: Strategy) -> Self {
        let cluster = Cluster::start();
        let [a, b] = &cluster.lab.nodes;
        let pods = [a.pod("one"), a.pod("two"), b.pod("three")];
        let range = |family: Family| format!("{}/{}", CLIENTS.nth(family, 0), family.pick(24, 120));
        let ranges = json!({"spec": {"loadBalancerSourceRanges": Family::ALL.map(range)}});
        let sticky = Service::new("sticky", 1).exposed().affinity(3600);
        let restricted = Service::new("restricted", 2).external_local().with(ranges);
        let rolling = Service::new("rolling", 3);
        for service in [&sticky, &restricted, &rolling] {
            cluster.api.apply_service(service, &pods.each_ref().map(endpoint));
        }
        let (client_pod, peer) = (a.pod("client"), cluster.start_daemon(Old, b, &[]));
        Self { strategy, sticky, restricted, rolling, pods, client_pod, peer, cluster }
    }

    fn node(&self) -> &Node {
        &self.cluster.lab.nodes[0]
    }

    /// The pod that each of many outside clients reaches through the Service with affinity.
    #[track_caller]
    fn pins(&self) -> BTreeMap<IpAddr, Outcome> {
        let clients = (1..=PINNED_CLIENTS).flat_map(|number| CLIENTS.pair(number));
        let connect = |client| {
            let probe = Probe::new(Protocol::Tcp, self.sticky.load_balancer(Family::of(client)));
            let outcome = self.cluster.lab.client.send(probe.from(client));
            assert!(outcome.pod().is_some(), "{probe} from {client}: {outcome:?}");
            (client, outcome)
        };
        clients.map(connect).collect()
    }

    /// Replaces the first node's daemon while a preStop hook is held. The hook's pod closes its
    /// listener as soon as the hook returns, so a release that comes too early fails connections.
    fn replace(&self, running: Daemon, release: Release, clients: &Clients) -> Daemon {
        // A node that is down holds no hook itself, but the hooks of its peers wait for it.
        let (pod_node, holder) = match self.strategy {
            Strategy::Surge => (self.node(), &running),
            Strategy::StopThenStart => (&self.cluster.lab.nodes[1], &self.peer),
        };
        let leaving = pod_node.pod(&format!("leaving-for-{release:?}").to_lowercase());
        let set_leaving = |leaving| {
            let endpoints = Vec::from_iter(self.pods.iter().map(endpoint).chain([leaving]));
            self.cluster.api.set_endpoints(&self.rolling, &endpoints);
        };
        set_leaving(endpoint(&leaving));
        self.cluster.settle();
        let hook = HeldHook::send(&leaving, holder);

        let next = match self.strategy {
            Strategy::Surge => {
                let next = self.cluster.start_daemon(release, self.node(), &[]);
                wait_for_eq("standingBy", || running.status()["standingBy"].take(), true);
                hook.wait_until_held_by(&next);
                running.process.signal(Signal::SIGTERM);
                set_leaving(endpoint(&leaving).terminating());
                next
            }
            Strategy::StopThenStart => {
                running.process.signal(Signal::SIGTERM);
                running.process.wait();
                set_leaving(endpoint(&leaving).terminating());
                clients.wait_for_more(100);
                hook.wait_until_held_by(&self.peer);
                self.cluster.start_daemon(release, self.node(), &[])
            }
        };
        hook.assert_drained();
        // Connections that were routed just before the release finish their handshake first.
        clients.wait_for_more(1);
        leaving.stop();
        assert!(running.process.wait().success(), "the {:?} daemon failed", running.release);
        self.cluster.settle();
        // A daemon removes the unused parts of the previous table up to a second after it has taken
        // over. With their pauses, these connections span more than twice that time.
        (0..8).for_each(|_| clients.wait_for_more(100));
        next
    }
}

/// Connections through the first node, which go on while its daemon is replaced.
struct Clients {
    /// Each of these connections must succeed.
    admitted: Vec<(String, Traffic)>,
    /// The source ranges must drop each of these.
    denied: Vec<(String, Traffic)>,
    /// Open TCP connections and UDP flows, each with its first answer.
    open: Vec<(Connection, Outcome)>,
}

impl Clients {
    fn start(workload: &Workload) -> Self {
        let Workload { sticky, restricted, rolling, client_pod, .. } = workload;
        let (node, outside) = (workload.node(), &workload.cluster.lab.client);
        let tcp = |address| Probe::new(Protocol::Tcp, address);
        let start = |host: &Host, probe: Probe| {
            (format!("{}: {probe}", host.name()), host.parallel_traffic(probe, 1, PAUSE))
        };
        let (mut admitted, mut denied, mut open) = (Vec::new(), Vec::new(), Vec::new());
        for family in Family::ALL {
            let from =
                |number| tcp(restricted.load_balancer(family)).from(CLIENTS.nth(family, number));
            admitted.extend([
                start(node, tcp(rolling.cluster_ip(family))),
                start(client_pod, tcp(sticky.cluster_ip(family))),
                start(outside, tcp(sticky.address(Frontend::NodePort, family, node))),
                start(outside, from(ADMITTED_CLIENT)),
            ]);
            // The kernel completes an admitted handshake at once, so a short timeout misses none.
            denied.push(start(outside, from(DENIED_CLIENT).timeout(PAUSE)));

            for protocol in [Protocol::Tcp, Protocol::Udp] {
                for (host, address) in [
                    (&**client_pod, restricted.cluster_ip(family)),
                    (outside, sticky.external_ip(family)),
                ] {
                    let mut connection = host.connect(protocol, address).expect("a connection");
                    connection.socket().set_read_timeout(Some(DEADLINE)).expect("set a timeout");
                    let answer = connection.exchange();
                    assert!(answer.pod().is_some(), "{protocol:?} to {address}: {answer:?}");
                    open.push((connection, answer));
                }
            }
        }
        if workload.strategy == Strategy::Surge {
            // The daemon itself listens on this port, so it shows that the sockets are handed over.
            admitted.push(start(node, tcp((Family::V4.loopback(), sticky.node_port()).into())));
        }
        let clients = Self { admitted, denied, open };
        clients.wait_for_more(10);
        clients
    }

    /// Waits until each admitted client has made `count` more connections, or has had a failure.
    fn wait_for_more(&self, count: usize) {
        let goals = Vec::from_iter(self.admitted.iter().map(|(_, it)| it.tally().total() + count));
        for ((name, traffic), goal) in self.admitted.iter().zip(goals) {
            wait_for(name, || traffic.tally(), |it| it.total() >= goal || it.failures() > 0);
        }
    }

    #[track_caller]
    fn assert_undisturbed(&mut self, change: &str) {
        for (name, traffic) in &self.admitted {
            let tally = traffic.take();
            assert_eq!(tally.failures(), 0, "{change} failed connections of {name}: {tally:?}");
        }
        for (name, traffic) in &self.denied {
            let tally = traffic.take();
            let outcomes = Vec::from_iter(tally.0.keys());
            assert_eq!(outcomes, [&Outcome::Silent], "{change} did not drop {name}: {tally:?}");
        }
        for (connection, answer) in &mut self.open {
            assert_eq!(connection.exchange(), *answer, "{change} broke or moved {connection:?}");
        }
    }
}
