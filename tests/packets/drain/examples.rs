//! The servers in docs/examples fail no keep-alive request in a rollout.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use sluice_lab::Family::V4;
use sluice_lab::{DEADLINE, Host, Pod, Process, Signal, scratch_dir, tool, wait_for};

use super::rig::Rig;
use crate::metrics::wait_for_value;
use crate::support::build_go;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/examples");
const REQUESTS: usize = 20_000;
const REPLICAS: usize = 2;
/// The time for a close to reach a client and for its request to come back, which a veth lacks.
const ROUND_TRIP: Duration = Duration::from_millis(2);
/// Longer than a server waits after the gate's answer, so that it must wait for the connection.
const SLOW_ROUND_TRIP: Duration = Duration::from_millis(900);

#[test]
fn the_go_server_fails_no_keep_alive_request() {
    let dir = scratch_dir();
    let program = dir.path().join("server");
    build_go(format!("{EXAMPLES}/server.go").as_ref(), &program);
    assert_cures(|| Command::new(&program));
}

#[test]
fn the_python_server_fails_no_keep_alive_request() {
    assert_cures(|| {
        let mut python = tool("python3");
        python.arg(format!("{EXAMPLES}/server.py"));
        python
    });
}

/// Replaces each of a Service's pods, on two nodes, and then stops one more pod as a control.
fn assert_cures(server: impl Fn() -> Command) {
    let rig = Rig::<2>::new();
    let (web, _proxies) = (rig.service(0), rig.start());
    for (node, other) in [(0, 1), (1, 0)].map(|(a, b)| (&rig.nodes[a], &rig.nodes[b])) {
        node.route(other.pod_cidrs().net(V4), other.ip(V4));
    }
    let start = |index: usize| -> (Pod, Process) {
        let pod = rig.nodes[index % 2].pod(&format!("web-{index}"));
        pod.stop();
        let mut command = server();
        command.env("HOST_IP", pod.node().ip(V4).to_string());
        let process = pod.spawn(command);
        process.wait_for_log("listening");
        (pod, process)
    };
    let pods = Vec::from_iter((0..2 * REPLICAS).map(start));
    let mut endpoints = Vec::from_iter(pods[..REPLICAS].iter().map(|it| it.0.ready()));
    rig.apply(&web, &endpoints);
    rig.lab().settle(rig.api(), &rig.nodes);
    let client = rig.nodes[1].pod("client");

    let clients = Clients::start(&client, web.cluster_ip(V4));
    let step = REQUESTS / (2 * REPLICAS);
    for ((old, process), (new, _)) in pods.iter().zip(&pods[REPLICAS..]) {
        endpoints.push(new.ready());
        rig.apply(&web, &endpoints);
        clients.wait_for_more(step);
        // SIGTERM comes well before the slices change, so the nodes still choose the pod.
        process.signal(Signal::SIGTERM);
        wait_for_value(old.node(), "sluice_drain_held", 1);
        clients.wait_for_more(step);
        endpoints[0] = old.terminating();
        rig.apply(&web, &endpoints);
        assert!(process.wait().success());
        let log = process.log();
        assert!(log.contains(r#""outcome":"drained""#) && log.contains("with 0 conn"), "{log}");
        endpoints.remove(0);
    }
    let (answered, failures) = clients.stop();
    println!("{} of {} failed", failures.len(), answered + failures.len());
    assert!(failures.is_empty() && answered >= REQUESTS, "{answered} answered, {failures:?}");

    // The control relies on the hook alone, and then closes its connections without warning.
    let (old, process) = &pods[REPLICAS];
    rig.apply(&web, &endpoints[..1]);
    rig.lab().settle(rig.api(), &rig.nodes);
    let clients = Clients::start(&client, web.cluster_ip(V4));
    clients.wait_for_more(500);
    endpoints[0] = old.terminating();
    rig.apply(&web, &endpoints);
    assert_eq!(old.pre_stop("/drain").unwrap().json()["outcome"], "drained");
    process.kill();
    clients.wait_for_more(500);
    let (answered, failures) = clients.stop();
    println!("with the hook alone: {} of {} failed", failures.len(), answered + failures.len());
    assert!(!failures.is_empty(), "the scenario cannot see a loss");
}

/// HTTP clients that each reuse one connection for as long as they may, and never retry a request.
struct Clients {
    answered: Arc<AtomicUsize>,
    is_stopped: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Vec<io::Error>>>,
}

impl Clients {
    fn start(host: &Host, to: SocketAddr) -> Self {
        let (answered, is_stopped) = (Arc::<AtomicUsize>::default(), Arc::<AtomicBool>::default());
        let end = Instant::now() + 4 * DEADLINE;
        let start = |round_trip| {
            let (answered, is_stopped) = (answered.clone(), is_stopped.clone());
            host.netns().thread(move || {
                let (mut connection, mut failures) = (None, Vec::new());
                while !is_stopped.load(Relaxed) && Instant::now() < end && failures.len() < 100 {
                    match request(&mut connection, to, round_trip) {
                        Ok(()) => _ = answered.fetch_add(1, Relaxed),
                        Err(error) => failures.push(error),
                    }
                }
                failures
            })
        };
        let threads = [ROUND_TRIP; 24].into_iter().chain([SLOW_ROUND_TRIP; 8]).map(start).collect();
        Self { answered, is_stopped, threads }
    }

    #[track_caller]
    fn wait_for_more(&self, count: usize) {
        let target = self.answered.load(Relaxed) + count;
        wait_for("more responses", || self.answered.load(Relaxed), |&it| it >= target);
    }

    /// How many requests were answered, and why the others failed.
    fn stop(self) -> (usize, Vec<io::Error>) {
        self.is_stopped.store(true, Relaxed);
        let failures = self.threads.into_iter().flat_map(|it| it.join().unwrap()).collect();
        (self.answered.load(Relaxed), failures)
    }
}

/// As real clients do, it takes a new connection if it has seen the server close the old one.
fn request(kept: &mut Option<TcpStream>, to: SocketAddr, round_trip: Duration) -> io::Result<()> {
    let mut stream = match kept.take().filter(is_open) {
        Some(stream) => stream,
        None => TcpStream::connect_timeout(&to, DEADLINE)?,
    };
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(DEADLINE))?;
    thread::sleep(round_trip);
    stream.write_all(b"GET / HTTP/1.1\r\nHost: web\r\n\r\n")?;

    let (mut reader, mut head, mut body) = (BufReader::new(&stream), String::new(), [0; 6]);
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
    reader.read_exact(&mut body)?;
    assert!(head.starts_with("HTTP/1.1 200") && body == *b"hello\n", "{head}");
    *kept = (!head.contains("Connection: close")).then_some(stream);
    Ok(())
}

fn is_open(stream: &TcpStream) -> bool {
    let peeked = stream.set_nonblocking(true).and_then(|()| stream.peek(&mut [0]));
    peeked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
