//! Large Services and floods. Neither may delay the answer to a load balancer.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use sluice_lab::Family::V4;
use sluice_lab::addresses::PODS;
use sluice_lab::{
    DRAIN_PORT, Endpoint, Lab, Manifests, Node, Protocol, Proxy, Service, Source, wait_for,
};

use super::rig::assert_outcome;
use crate::metrics::wait_for_value;

/// The default timeout of a kubelet's probe, and of many load balancers'.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const ENDPOINTS: u32 = 5000;

/// A node of its own, so that the large Service reaches no other test's nodes.
struct Site {
    lab: Lab,
    manifests: Manifests,
    large: Service,
    /// The Service whose health port is probed.
    probed: Service,
}

impl Site {
    fn new(ports: u16) -> Self {
        let mut large = Service::new("large", 1).only(V4).protocols(&[Protocol::Tcp]);
        for index in 1..ports {
            large = large.port(&format!("port-{index}"), Protocol::Tcp, 1000 + index, 9000 + index);
        }
        let probed = Service::new("probed", 2).only(V4).external_local();
        let site = Self { lab: Lab::new(), manifests: Manifests::new(), large, probed };
        let remote = Vec::from_iter(
            (0..ENDPOINTS).map(|it| Endpoint::new(PODS.pair(30_000 + it), "elsewhere")),
        );
        let slices = remote.chunks(1000).enumerate();
        let mut objects = Vec::from_iter(
            slices.map(|(index, it)| site.large.slice(&format!("remote-{index}"), V4, it)),
        );
        objects.push(site.large.object());
        objects.extend(site.probed.objects(&[site.pod(200)]));
        site.manifests.apply(&objects);
        site
    }

    fn node(&self) -> &Node {
        &self.lab.nodes[0]
    }

    fn pod(&self, number: u32) -> Endpoint {
        Endpoint::new(self.node().pod_cidrs().pair(number), self.node().name())
    }

    fn start(&self) -> Proxy {
        let flags = ["--drain-peers=default/sluice", "--metrics-bind-address=0.0.0.0:10249"];
        let proxy = self.node().sluice(&self.manifests).args(flags).start();
        wait_for("the health port", || self.probe().ok(), |it| *it == Some(200));
        proxy
    }

    fn probe(&self) -> io::Result<u16> {
        Ok(self.lab.client.get(self.node().at(V4, self.probed.health_port()), "/")?.status)
    }

    /// Probes on new connections until `work` has ended, and at least 10 times.
    ///
    /// A busy machine can hold any process up once. A port that is starved is late again at once.
    #[track_caller]
    fn assert_probes_pass_during(&self, name: &str, work: impl FnOnce() + Send) {
        thread::scope(|scope| {
            let (work, mut late) = (scope.spawn(work), Vec::new());
            for _ in (0..100_000).take_while(|&count| count < 10 || !work.is_finished()) {
                let (started, status) = (Instant::now(), self.probe());
                late.extend(Some(started.elapsed()).filter(|&it| it >= PROBE_TIMEOUT));
                let is_starved = late.len() > 1 || late.iter().any(|&it| it > 3 * PROBE_TIMEOUT);
                assert!(matches!(status, Ok(200)) && !is_starved, "{name}: {status:?}, {late:?}");
                thread::sleep(Duration::from_millis(20));
            }
        });
    }

    fn connect(&self, to: SocketAddr) -> TcpStream {
        let stream = self.lab.client.netns().run(|| TcpStream::connect(to)).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        stream.set_write_timeout(Some(Duration::from_secs(20))).unwrap();
        stream
    }

    /// Keeps `connections` full of `request` for a second, and opens those again that are closed.
    fn flood(&self, to: SocketAddr, connections: usize, request: &str) {
        let (bytes, mut buffer) = (request.repeat(16_384 / request.len() + 1), vec![0; 1 << 16]);
        let connect = || {
            let stream = TcpStream::connect_timeout(&to, Duration::from_secs(10)).unwrap();
            stream.set_nonblocking(true).unwrap();
            socket2::SockRef::from(&stream).set_send_buffer_size(32_768).unwrap();
            (stream, 0)
        };
        self.lab.client.netns().run(|| {
            let mut streams = Vec::from_iter((0..connections).map(|_| connect()));
            for _ in 0..10 {
                for entry in &mut streams {
                    _ = entry.0.read(&mut buffer);
                    match entry.0.write(&bytes.as_bytes()[entry.1..]) {
                        Ok(written) => entry.1 = (entry.1 + written) % bytes.len(),
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                        Err(_) => *entry = connect(),
                    }
                }
                thread::sleep(Duration::from_millis(100));
            }
        });
    }
}

fn get(path: &str) -> String {
    format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n")
}

/// 64 questions, each of which the node confirms.
fn peer_request() -> String {
    let question = |it: u32| format!("q=0,default/large,{}:8080", PODS.nth(V4, 20_000 + it));
    get(&format!("/peer/v1/drained?{}", Vec::from_iter((0..64).map(question)).join("&")))
}

#[test]
fn probes_are_answered_whatever_arrives_on_another_port() {
    let site = Site::new(1);
    let _proxy = site.start();
    let [drain, metrics, healthz] = [DRAIN_PORT, 10249, 10256].map(|it| site.node().at(V4, it));
    let stream = site.connect(drain);
    site.assert_probes_pass_during("1,000 pipelined peer requests", || {
        let last = peer_request().replace("Host", "Connection: close\r\nHost");
        thread::scope(|scope| {
            scope.spawn(|| (&stream).write_all((peer_request().repeat(999) + &last).as_bytes()));
            let answers = io::read_to_string(&stream).unwrap();
            assert_eq!(answers.matches(",62,63]").count(), 1000);
        });
    });

    for (name, to, request) in [
        ("peer requests", drain, peer_request()),
        ("scrapes", metrics, get("/metrics")),
        ("requests for the settings", metrics, get("/configz")),
        ("junk", metrics, "\0junk".repeat(100)),
        ("probes of the node", healthz, get("/healthz")),
    ] {
        site.assert_probes_pass_during(name, || site.flood(to, 500, &request));
    }
}

#[test]
fn a_node_with_fifty_pods_of_a_large_service_is_drained() {
    let site = Site::new(10);
    let mut pods = Vec::from_iter((2..52).map(|it| site.pod(it)));
    site.manifests.set_endpoints(&site.large, &pods);
    let _proxy = site.start();
    site.assert_probes_pass_during("the drain", || {
        let hooks = Vec::from_iter(pods.iter().map(|pod| {
            let (node, to) = ((**site.node()).clone(), (pod.ips[0], DRAIN_PORT).into());
            thread::spawn(move || node.get(to, "/drain?settle=1m").expect("an answer to the hook"))
        }));
        wait_for_value(site.node(), "sluice_drain_held", 50);
        for first in (0..50).step_by(10) {
            pods[first..first + 10].iter_mut().for_each(|it| *it = it.terminating());
            site.manifests.set_endpoints(&site.large, &pods);
        }
        hooks.into_iter().for_each(|hook| _ = assert_outcome(hook, "drained"));
    });
}
