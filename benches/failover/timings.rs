//! How soon a failing endpoint is ejected, and how soon it gets connections after it has recovered.

use std::thread;
use std::time::{Duration, Instant};

use sluice_lab::Protocol::{self, Tcp, Udp};
use sluice_lab::{
    DEADLINE, Family::V4, Host, Lab, Manifests, POD_PORT, Probe, Service, Source, wait_for,
};

use crate::{CLIENT_TIMEOUT, SILENCE, Size, summary};

const PER_SECOND: u32 = 100;
const SLOW: Duration = Duration::from_millis(250);
const METRICS_PORT: u16 = 10249;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Crash,
    Silence,
}

struct Timing {
    ejection: Duration,
    recovery: Duration,
    slow: usize,
    failed: usize,
}

pub(crate) fn print(size: Size) {
    println!(
        "\nOne of two pods fails, at {PER_SECOND} connections a second. Rounds: {}.",
        size.rounds
    );
    println!("Times are the median (and the longest). Counts are those of the worst round.\n");
    println!("| Fault | Time to ejection | Time to return | Answered after {SLOW:?} | Failed |");
    println!("|---|---|---|---|---|");
    for (name, protocol, fault) in [
        ("TCP, crash", Tcp, Fault::Crash),
        ("TCP, silence", Tcp, Fault::Silence),
        ("UDP, crash", Udp, Fault::Crash),
        ("UDP, silence", Udp, Fault::Silence),
    ] {
        let rounds = Vec::from_iter((0..size.rounds).map(|_| measure(protocol, fault)));
        let times = |of: fn(&Timing) -> Duration| summary(rounds.iter().map(of).collect());
        let most = |of: fn(&Timing) -> usize| rounds.iter().map(of).max().unwrap_or(0);
        let (ejection, recovery) = (times(|it| it.ejection), times(|it| it.recovery));
        let (slow, failed) = (most(|it| it.slow), most(|it| it.failed));
        println!("| {name} | {ejection} | {recovery} | {slow} | {failed} |");
    }
}

fn measure(protocol: Protocol, fault: Fault) -> Timing {
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    let [failing, other, client] = ["failing", "other", "client"].map(|name| node.pod(name));
    let web = Service::new("web", 1).protocols(&[protocol]).only(V4);
    manifests.apply_service(&web, &[failing.ready(), other.ready()]);
    let _proxy = node.sluice(&manifests).start();
    let probe = Probe::new(protocol, web.cluster_ip(V4));
    // No datagram is sent twice, so a longer wait would save none.
    let probe = if protocol == Tcp { probe.timeout(CLIENT_TIMEOUT) } else { probe };
    let load = client.load(probe, PER_SECOND);
    load.wait_for_more(50);

    match fault {
        Fault::Crash => failing.stop(),
        Fault::Silence => _ = failing.nft(SILENCE),
    }
    let ejection = time_to_ejection(node);
    load.wait_for_more(100);

    let _server = (fault == Fault::Crash).then(|| failing.serve(POD_PORT));
    if fault == Fault::Silence {
        failing.nft("flush ruleset");
    }
    let recovered = Instant::now();
    let first_answer = || {
        let samples = load.samples().since(recovered).0;
        samples.iter().find(|it| it.outcome.pod() == Some("failing")).map(|it| it.started)
    };
    let returned = wait_for("the pod to return", first_answer, Option::is_some);
    let samples = load.stop();
    Timing {
        ejection,
        recovery: returned.expect("accepted above") - recovered,
        slow: samples.slower_than(SLOW).iter().filter(|it| it.outcome.pod().is_some()).count(),
        failed: samples.tally().failures(),
    }
}

/// The gauge changes once the ejection is in the kernel.
fn time_to_ejection(node: &Host) -> Duration {
    let started = Instant::now();
    let is_ejection =
        |line: &str| line.starts_with("sluice_failover_ejected_endpoints") && line.ends_with(" 1");
    loop {
        let metrics = node.get((V4.loopback(), METRICS_PORT).into(), "/metrics");
        if metrics.expect("read the metrics").body.lines().any(is_ejection) {
            return started.elapsed();
        }
        assert!(started.elapsed() < DEADLINE, "the pod was not ejected");
        thread::sleep(Duration::from_millis(2).max(started.elapsed() / 100));
    }
}
