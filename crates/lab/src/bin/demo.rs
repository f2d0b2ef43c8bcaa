//! `cargo demo`: a crash and a rollout under live traffic, through the real daemon, in private namespaces.

use std::{
    env,
    process::{Command, ExitCode},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use sluice_lab::{
    Endpoint, Family::V4, Lab, Manifests, POD_PORT, Pod, Probe, Protocol::Tcp, Response, Service,
    Source, Tally, check_privilege, wait_for,
};

const CONNECTIONS_PER_STEP: usize = 1000;
const CONNECTIONS_PER_CRASH_STEP: usize = 100;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Absent,
    Ready,
    Terminating,
    Gone,
}
use State::{Absent, Gone, Ready, Terminating};

const PODS: [&str; 3] = ["old-1", "old-2", "new-1"];
const ROLLOUT: [[State; 3]; 5] = [
    [Ready, Ready, Absent],
    [Terminating, Ready, Absent],
    [Gone, Terminating, Absent],
    [Gone, Terminating, Ready],
    [Gone, Gone, Ready],
];

impl State {
    fn endpoint(self, pod: &Pod) -> Option<Endpoint> {
        match self {
            Ready => Some(pod.ready()),
            Terminating => Some(pod.terminating()),
            Absent | Gone => None,
        }
    }

    fn cell(self, connections: usize) -> String {
        match self {
            Ready => format!("ready {connections:>10}"),
            Terminating => format!("terminating {connections:>4}"),
            Gone => "gone".into(),
            Absent => "-".into(),
        }
    }
}

fn main() -> ExitCode {
    match check_privilege().and_then(|()| build_sluice()).map(|()| crash() + roll_out()) {
        Ok(0) => ExitCode::SUCCESS,
        Ok(_) => ExitCode::FAILURE,
        Err(message) => {
            eprintln!("demo: {message}");
            ExitCode::FAILURE
        }
    }
}

/// `cargo run` builds one binary, and the demo needs two.
fn build_sluice() -> Result<(), String> {
    let Some(cargo) = env::var_os("CARGO") else { return Ok(()) };
    let mut build = Command::new(cargo);
    build.args(["build", "--package=kube-sluice", "--bin=sluice"]);
    build.args((!cfg!(debug_assertions)).then_some("--release"));
    // These describe the demo's package. Build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            build.env_remove(&name);
        }
    }
    match build.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("building sluice ended with {status}")),
        Err(error) => Err(format!("cannot run cargo to build sluice: {error}")),
    }
}

/// Returns the number of connections that failed with failover on.
fn crash() -> usize {
    println!(
        "A client makes 100 connections a second to a Service with two pods, and one crashes."
    );
    println!(
        "Its EndpointSlice still lists both as ready, as it does until the kubelet notices.\n"
    );
    print_crash_row(["failover", "web-1", "by web-1", "by web-2", "failed", "slowest"]);
    crash_with(false);
    let failed = crash_with(true);
    println!();
    failed
}

fn crash_with(has_failover: bool) -> usize {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    let pods = ["web-1", "web-2"].map(|name| node.pod(name));
    let web = Service::new("web", 1).protocols(&[Tcp]).only(V4);
    manifests.apply_service(&web, &pods.each_ref().map(Pod::ready));
    let _sluice = node.sluice(&manifests).arg(format!("--failover={has_failover}")).start();
    let probe = Probe::new(Tcp, web.cluster_ip(V4)).timeout(Duration::from_secs(5));
    let client = node.pod("client");

    let step = |state, is_up: bool| {
        let load = client.load(probe, 100);
        if is_up {
            wait_for(
                "web-1 to answer",
                || load.samples().tally(),
                |it| it.pods().contains(&"web-1"),
            );
        }
        load.wait_for_more(CONNECTIONS_PER_CRASH_STEP);
        let samples = load.stop();
        let (tally, slowest) = (samples.tally(), samples.0.iter().map(|it| it.took).max());
        let answers = |pod| tally.by_pod().get(pod).copied().unwrap_or(0).to_string();
        print_crash_row([
            if has_failover { "on" } else { "off" },
            state,
            &answers("web-1"),
            &answers("web-2"),
            &tally.failures().to_string(),
            &format!("{} ms", slowest.unwrap_or_default().as_millis()),
        ]);
        tally.failures()
    };
    let mut failed = step("running", true);
    pods[0].stop();
    failed += step("crashed", false);
    let _server = pods[0].serve(POD_PORT);
    failed + step("restarted", true)
}

fn print_crash_row([failover, state, first, second, failed, slowest]: [&str; 6]) {
    println!("{failover:<8} | {state:<9} | {first:>8} | {second:>8} | {failed:>6} | {slowest:>7}");
}

/// Returns the number of connections that failed.
fn roll_out() -> usize {
    let lab = Lab::new();
    let (client, node) = (&lab.client, &lab.nodes[0]);
    let pods = PODS.map(|name| Arc::new(node.pod(name)));
    let endpoints = |states: [State; 3]| {
        Vec::from_iter(states.iter().zip(&pods).filter_map(|(state, pod)| state.endpoint(pod)))
    };
    let web = Service::new("web", 1).external_local().protocols(&[Tcp]).only(V4);
    let manifests = Manifests::new();
    manifests.apply_service(&web, &endpoints(ROLLOUT[0]));
    let _sluice = node.sluice(&manifests).arg("--drain-peers=kube-system/sluice").start();

    let address = web.load_balancer(V4);
    println!("A client connects to {address} without pause while the pods behind it are replaced.");
    println!("Each row gives the pods' states and the connections that each then answered.");
    println!("With no ready pod a terminating one serves, and 503 turns the load balancer away.");
    println!(
        "An old pod closes its listener the moment the drain gate answers its preStop hook.\n"
    );
    print_row(PODS.map(String::from), "health port", "preStop hook", "failed");

    let traffic = client.traffic(Probe::new(Tcp, address));
    let (mut total, mut failed) = (0, 0);
    let mut hook = None;
    for states in ROLLOUT {
        if let Some(leaving) = states.iter().position(|state| *state == Terminating) {
            hook.get_or_insert_with(|| kubelet(pods[leaving].clone()));
        }
        manifests.set_endpoints(&web, &endpoints(states));
        lab.settle(&manifests, [node]);
        // The connection in progress may still have met the old rules.
        traffic.wait_for_more(1);
        // The gate holds the last pod until a ready one can take its place.
        let reply = hook.take_if(|_| states.contains(&Ready)).map(|it| it.join().expect("a hook"));
        let during_change = traffic.take();

        traffic.wait_for_more(CONNECTIONS_PER_STEP);
        let after_change = traffic.take();
        let ask = || client.get(node.at(V4, web.health_port()), "/");
        let health = wait_for("the health port", ask, Result::is_ok).expect("accepted above");

        let failures = during_change.failures() + after_change.failures();
        total += during_change.total() + after_change.total();
        failed += failures;
        let health = format!("{} ({} ready)", health.status, health.json()["localEndpoints"]);
        let gate = match reply {
            Some(reply) => release(&reply),
            None if hook.as_ref().is_some_and(|it| !it.is_finished()) => "held".into(),
            None => "-".into(),
        };
        print_row(cells(states, &after_change), &health, &gate, &failures.to_string());
    }
    let rest = traffic.stop();
    failed += rest.failures();
    println!("\n{} connections, {failed} failed.", total + rest.total());
    failed
}

/// Sends the pod's hook, and stops the pod as soon as that is answered.
fn kubelet(pod: Arc<Pod>) -> JoinHandle<Response> {
    thread::spawn(move || {
        let reply = pod.pre_stop("/drain").expect("the gate answers the hook");
        pod.stop();
        reply
    })
}

fn release(reply: &Response) -> String {
    let reply = reply.json();
    let outcome = reply["outcome"].as_str().unwrap_or_default();
    format!("{outcome} in {:.2} s", reply["waitedSeconds"].as_f64().unwrap_or_default())
}

fn cells(states: [State; 3], tally: &Tally) -> [String; 3] {
    let answers = tally.by_pod();
    std::array::from_fn(|pod| states[pod].cell(answers.get(PODS[pod]).copied().unwrap_or(0)))
}

fn print_row([first, second, third]: [String; 3], health: &str, hook: &str, failed: &str) {
    println!("{first:<16} | {second:<16} | {third:<16} | {health:<13} | {hook:<17} | {failed}");
}
