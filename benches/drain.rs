//! What a drain costs in a large cluster: `cargo bench --bench drain`. Under `cargo test` it runs at a
//! tiny size, and its figures mean nothing.
//!
//! One sluice holds the hooks. It watches a stand-in for the API server, in which 100 pods of one
//! Service end each second. A cluster of two nodes has a second sluice. In a larger one two threads
//! stand for all the other nodes, since a second sluice would take half of a small machine.

use std::env;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;
use sluice_lab::Family::V4;
use sluice_lab::addresses::{CLIENTS, PODS};
use sluice_lab::{
    DRAIN_PORT, Endpoint, Host, Lab, Node, Protocol, Service, Source, StubApi, wait_for,
};
use socket2::SockRef;

const SLICE_SIZE: usize = 100;
/// 100 pods end each second in the cluster.
const POD_INTERVAL: Duration = Duration::from_millis(10);
const METRICS_PORT: u16 = 10249;

#[derive(Clone, Copy)]
struct Scenario {
    name: &'static str,
    nodes: u32,
    endpoints: u32,
    ports: u16,
    /// How many pods of the asking node end, one in every two intervals.
    hooks: u32,
    /// Whether the peers' UDP port can be reached.
    has_udp: bool,
}

struct Figures {
    /// From the write that marks a pod terminating until its hook is answered.
    slowest_hook: Duration,
    datagrams: usize,
    connections: usize,
    /// That of the thread `drain` of each sluice.
    cpu: Vec<Duration>,
}

fn main() {
    let (nodes, endpoints, hooks, rounds) = match env::args().any(|it| it == "--bench") {
        true => (5000, 5000, 50, 5),
        false => (150, 200, 4, 1),
    };
    let one = Scenario { name: "One pod", nodes, endpoints, ports: 1, hooks: 1, has_udp: true };
    let drain = Scenario { name: "Node drain", ports: 10, hooks, ..one };
    let closed = Scenario { name: "One pod, UDP closed", has_udp: false, ..one };
    println!("Medians of {rounds} rounds. In brackets is the longest time.\n");
    println!(
        "| Scenario | Nodes | Slowest hook | Datagrams | Connections | CPU of each gate |\n\
         |---|---|---|---|---|---|"
    );
    for scenario in [one, Scenario { nodes: 2, ..drain }, drain, closed] {
        let mut figures = Vec::from_iter((0..rounds).map(|_| measure(scenario)));
        figures.sort_by_key(|it| it.slowest_hook);
        let (Figures { slowest_hook, datagrams, connections, cpu }, longest) =
            (&figures[rounds / 2], figures[rounds - 1].slowest_hook);
        let [slowest_hook, longest] = [*slowest_hook, longest].map(|it| it.as_millis());
        let Scenario { name, nodes, .. } = scenario;
        let cpu = Vec::from_iter(cpu.iter().map(|it| format!("{} ms", it.as_millis()))).join(", ");
        println!(
            "| {name} | {nodes} | {slowest_hook} ms ({longest} ms) | {datagrams} | {connections} \
             | {cpu} |"
        );
    }
}

fn measure(scenario: Scenario) -> Figures {
    let lab = Lab::new();
    let (api, asker) = (StubApi::start(&lab), &lab.nodes[0]);
    let real = if scenario.nodes == 2 { &lab.nodes[..] } else { &lab.nodes[..1] };
    list_peers(&api, real, scenario.nodes);
    let crowd = Crowd::open(&lab.client);
    let mut web = Service::new("web", 1).only(V4).protocols(&[Protocol::Tcp]);
    for index in 1..scenario.ports {
        web = web.port(&format!("port-{index}"), Protocol::Tcp, 1000 + index, 9000 + index);
    }
    let remote = |it| Endpoint::new(PODS.pair(30_000 + it), "elsewhere");
    let local = |it| Endpoint::new(asker.pod_cidrs().pair(2 + it), asker.name());
    let remote = Vec::from_iter((0..scenario.endpoints).map(remote));
    let mut local = Vec::from_iter((0..scenario.hooks).map(local));
    let slices = Vec::from_iter(remote.chunks(SLICE_SIZE));
    let slice = |index, pods: &[Endpoint]| web.slice(&format!("remote-{index}"), V4, pods);
    api.apply(&Vec::from_iter(slices.iter().enumerate().map(|(index, it)| slice(index, it))));
    api.apply(&[web.object(), web.slice("local", V4, &local)]);
    let start = |node: &Node| node.sluice(&api).arg("--drain-peers=default/sluice").start();
    let proxies = Vec::from_iter(real.iter().map(start));

    let is_over = AtomicBool::new(false);
    let end_remote_pods = || {
        let started = Instant::now();
        // The last pod of each slice stays ready.
        for count in (0..slices.len() * (SLICE_SIZE - 1)).take_while(|_| !is_over.load(Relaxed)) {
            let (index, ended) = (count % slices.len(), count / slices.len());
            let mut pods = slices[index].to_vec();
            pods[..=ended].iter_mut().for_each(|it| *it = it.terminating());
            api.apply(&[slice(index, &pods)]);
            thread::sleep((POD_INTERVAL * (count as u32 + 1)).saturating_sub(started.elapsed()));
        }
    };
    let cpu = || Vec::from_iter(proxies.iter().map(|it| it.thread_cpu_time("drain")));
    thread::scope(|scope| {
        let datagrams = scope.spawn(|| crowd.answer_datagrams(scenario.has_udp));
        let connections = scope.spawn(|| crowd.answer_connections());
        let hooks = Vec::from_iter(local.iter().map(|pod| {
            let address = pod.ips[0];
            scope.spawn(move || {
                let reply = asker.get((address, DRAIN_PORT).into(), "/drain").expect("an answer");
                assert_eq!(reply.json()["outcome"], "drained", "{reply:?}");
                Instant::now()
            })
        }));
        wait_until_held(asker, scenario.hooks);
        let before = cpu();
        scope.spawn(end_remote_pods);
        let marked = Vec::from_iter((0..local.len()).map(|index| {
            thread::sleep(2 * POD_INTERVAL);
            local[index] = local[index].terminating();
            api.apply(&[web.slice("local", V4, &local)]);
            Instant::now()
        }));
        let times = hooks.into_iter().zip(marked).map(|(it, at)| it.join().expect("a hook") - at);
        let (slowest_hook, after) = (times.max().expect("a hook"), cpu());
        is_over.store(true, Relaxed);
        crowd.close();
        let [datagrams, connections] =
            [datagrams, connections].map(|it| it.join().expect("the crowd"));
        Figures {
            slowest_hook,
            datagrams,
            connections,
            cpu: after.iter().zip(before).map(|(after, before)| *after - before).collect(),
        }
    })
}

/// The nodes of the crowd have no names, so that one host may answer for them all.
fn list_peers(api: &StubApi, real: &[Node], nodes: u32) {
    let service = Service::new("sluice", 0).only(V4);
    let other = |it| Endpoint::new(CLIENTS.pair(it), "").with(json!({"nodeName": null}));
    let others = Vec::from_iter((real.len() as u32..nodes).map(other));
    let slices = others.chunks(SLICE_SIZE).enumerate();
    api.apply(&Vec::from_iter(slices.map(|(index, it)| service.slice(&index.to_string(), V4, it))));
    api.apply(&service.peer_slices(real));
    api.apply(&Vec::from_iter(real.iter().map(Node::object)));
}

/// Nodes that confirm every question at once. Each method returns how many requests have come.
struct Crowd(UdpSocket, TcpListener);

impl Crowd {
    fn open(host: &Host) -> Self {
        let address = (V4.unspecified(), DRAIN_PORT);
        let bind =
            || UdpSocket::bind(address).and_then(|it| Ok(Self(it, TcpListener::bind(address)?)));
        let crowd = host.netns().run(bind).expect("listen");
        // Without root, a burst may overflow the socket.
        _ = setsockopt(&crowd.0, sockopt::RcvBufForce, &(32 << 20));
        SockRef::from(&crowd.1).listen(1024).expect("listen");
        crowd
    }

    fn answer_datagrams(&self, is_open: bool) -> usize {
        let (mut request, mut count) = ([0; 1200], 0);
        while let Ok((2.., asker)) = self.0.recv_from(&mut request) {
            let id = &request["/peer/v2/drained?id=".len()..][..16];
            let answer =
                [br#"{"id":""#, id, br#"","node":"crowd","confirmed":[[0,255]]}"#].concat();
            if is_open {
                self.0.send_to(&answer, asker).expect("answer");
            }
            count += 1;
        }
        count
    }

    fn answer_connections(&self) -> usize {
        let body = json!({"node": "crowd", "confirmed": Vec::from_iter(0..512)});
        let (answer, mut request) = (format!("HTTP/1.0 200 OK\r\n\r\n{body}"), [0; 16_384]);
        let streams = self.1.incoming().map_while(Result::ok);
        streams
            .map(|mut it| it.read(&mut request).and_then(|_| it.write_all(answer.as_bytes())))
            .count()
    }

    /// Ends both threads.
    fn close(&self) {
        self.0.send_to(b".", (V4.loopback(), DRAIN_PORT)).expect("send to itself");
        SockRef::from(&self.1).shutdown(Shutdown::Read).expect("stop listening");
    }
}

fn wait_until_held(node: &Host, hooks: u32) {
    let metrics = || node.get((V4.loopback(), METRICS_PORT).into(), "/metrics").expect("metrics");
    let line = format!("sluice_drain_held {hooks}");
    wait_for("the hooks to be held", metrics, |it| it.body.lines().any(|it| it == line));
}
