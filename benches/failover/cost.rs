//! The daemon's CPU time and the lag of its syncs, when it is idle and under a flood of refusals.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use sluice_lab::{DEADLINE, Family::V4, Host, Pod, Probe, Process, Protocol::Tcp, Service, Source};
use socket2::{Domain, Socket, Type};

use crate::{Cluster, Size, summary, wait_until_routed};

const ATTEMPTS_A_SECOND: u32 = 10_000;
/// Longer than the default min-sync-period, so that no change waits for that.
const PAUSE_BETWEEN_CHANGES: Duration = Duration::from_millis(50);

pub(crate) fn print(cluster: &Cluster, size: Size) {
    let (node, control_plane) = (cluster.node(), &cluster.control_plane);
    let (refusing, changing) = (cluster.service(), cluster.service());
    // With every endpoint refusing, an ejection does not end the refusals.
    let stopped = ["stopped-1", "stopped-2"].map(|name| node.pod(name));
    stopped.iter().for_each(Pod::stop);
    control_plane.apply_service(&refusing, &stopped.each_ref().map(Pod::ready));
    let mut pods = ["one", "two"].map(|name| node.pod(name));
    control_plane.apply_service(&changing, &[pods[0].ready()]);
    let proxy = node.sluice(control_plane).start();
    let (client, flooder) = (node.pod("client"), node.pod("flooder"));
    wait_until_routed(&client, changing.cluster_ip(V4));
    // The daemon tidies up after its first sync.
    thread::sleep(size.seconds(3.0));

    println!(
        "\n| Refused attempts a second | CPU, of one core | Lag of a change: median (longest) |"
    );
    println!("|---|---|---|");
    let window = size.seconds(10.0);
    for per_second in [0, ATTEMPTS_A_SECOND] {
        let to = refusing.cluster_ip(V4);
        let flood = flooder.netns().thread(move || flood(to, per_second, 2 * window));
        let cpu = 100.0 * cpu_share(&proxy, window);
        let mut lags = Vec::new();
        while lags.is_empty() || !flood.is_finished() {
            pods.swap(0, 1);
            lags.push(time_change(cluster, &changing, &pods[0], &client));
            thread::sleep(PAUSE_BETWEEN_CHANGES);
        }
        let achieved = flood.join().expect("the flood");
        println!("| {achieved:.0} | {cpu:.2}% | {} |", summary(lags));
    }
}

fn cpu_share(proxy: &Process, window: Duration) -> f64 {
    let (started, before) = (Instant::now(), proxy.cpu_time());
    thread::sleep(window);
    (proxy.cpu_time() - before).div_duration_f64(started.elapsed())
}

/// From just before the API request until a new connection reaches `pod`.
fn time_change(cluster: &Cluster, service: &Service, pod: &Pod, client: &Host) -> Duration {
    let (probe, started) = (Probe::new(Tcp, service.cluster_ip(V4)), Instant::now());
    cluster.control_plane.set_endpoints(service, &[pod.ready()]);
    while client.send(probe).pod() != Some(pod.name()) {
        assert!(started.elapsed() < DEADLINE, "the Service never followed its slice");
        thread::sleep(Duration::from_micros(200));
    }
    started.elapsed()
}

/// Starts connections for `time` without awaiting their outcome, and returns the rate achieved.
fn flood(to: SocketAddr, per_second: u32, time: Duration) -> f64 {
    let (started, mut sent) = (Instant::now(), 0.0);
    while started.elapsed() < time {
        if sent + 1.0 > started.elapsed().as_secs_f64() * f64::from(per_second) {
            thread::sleep(Duration::from_millis(1));
            continue;
        }
        let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None);
        _ = socket.expect("make a socket").connect(&to.into());
        sent += 1.0;
    }
    sent / time.as_secs_f64()
}
