//! What failover saves, how soon it acts, and what it costs the daemon:
//! `cargo bench --bench failover`. Under `cargo test` it runs briefly, and its figures mean nothing.

mod cost;
mod failures;
mod timings;

use std::env;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use sluice_lab::{
    ControlPlane, Family::V4, Host, Lab, Node, Probe, Protocol::Tcp, Service, wait_for,
};

const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Makes a host drop every IP packet that arrives.
const SILENCE: &str =
    "table ip silence { chain in { type filter hook prerouting priority -400; drop; }; }";

#[derive(Clone, Copy)]
struct Size {
    /// Scales the length of each scenario and measurement.
    time: f64,
    /// How often each timing is taken.
    rounds: usize,
}

impl Size {
    fn seconds(self, seconds: f64) -> Duration {
        Duration::from_secs_f64(seconds * self.time)
    }
}

/// An API server, and a supply of nodes that have never had a rule or a conntrack entry.
struct Cluster {
    control_plane: ControlPlane,
    lab: Lab,
    next_number: AtomicU8,
}

impl Cluster {
    fn start() -> Self {
        let lab = Lab::new();
        Self { control_plane: ControlPlane::start(&lab), lab, next_number: AtomicU8::new(3) }
    }

    fn node(&self) -> Node {
        let node = self.lab.extra_node(self.number());
        self.control_plane.api.create(&node.object());
        node
    }

    fn service(&self) -> Service {
        let number = self.number();
        Service::new(&format!("web-{number}"), number.into()).protocols(&[Tcp]).only(V4)
    }

    fn number(&self) -> u8 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }
}

fn main() {
    let size = match env::args().any(|argument| argument == "--bench") {
        true => Size { time: 1.0, rounds: 5 },
        false => Size { time: 0.1, rounds: 1 },
    };
    let cluster = Cluster::start();
    failures::print(&cluster, size);
    cost::print(&cluster, size);
    drop(cluster);
    timings::print(size);
}

fn wait_until_routed(client: &Host, to: SocketAddr) {
    wait_for("the Service to answer", || client.send(Probe::new(Tcp, to)), |it| it.pod().is_some());
}

/// The median and the longest.
fn summary(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    format!("{:.1?} ({:.1?})", times[times.len() / 2], times[times.len() - 1])
}
