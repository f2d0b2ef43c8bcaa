//! What the rules cost a new connection.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use sluice_lab::{Node, POD_PORT};

use crate::{
    prober::{Client, Prober},
    samples::Samples,
};

const ROUNDS: u32 = 101;
const PATIENCE: Duration = Duration::from_secs(5);

/// A node with the rules that a proxy has left, and a Service on it that leads to all its pods.
pub(crate) struct Path {
    pub(crate) prober: Prober,
    pub(crate) service: SocketAddr,
    pub(crate) _node: Node,
}

/// One value for each round.
#[derive(Default)]
pub(crate) struct Connections {
    /// The median, in seconds.
    pub(crate) round_trip: Vec<f64>,
    /// The same straight to the pods: what the rules cost other traffic.
    pub(crate) direct_round_trip: Vec<f64>,
    /// One after another, from one thread.
    pub(crate) per_second: Vec<f64>,
}

/// Connects over each path for about `time`. The paths alternate in short rounds, because the
/// machine's speed drifts by more than the rules differ.
pub(crate) fn measure(paths: &[&Path], time: Duration) -> Vec<Connections> {
    let mut all = Vec::from_iter(paths.iter().map(|_| Connections::default()));
    for first in 0..ROUNDS as usize {
        for index in (0..paths.len()).map(|offset| (first + offset) % paths.len()) {
            let Path { prober, service, .. } = paths[index];
            let pods = Vec::from_iter(prober.pods().into_iter().map(|it| (it, POD_PORT).into()));
            let [service, direct] = prober
                .run(|client| [&[*service], &pods[..]].map(|to| round(&client, to, time / ROUNDS)));
            all[index].round_trip.push(service.round_trip);
            all[index].per_second.push(service.per_second);
            all[index].direct_round_trip.push(direct.round_trip);
        }
    }
    all
}

struct Round {
    round_trip: f64,
    per_second: f64,
}

fn round(client: &Client, addresses: &[SocketAddr], time: Duration) -> Round {
    let (started, mut round_trips) = (Instant::now(), Vec::new());
    for &address in addresses.iter().cycle() {
        let arrival = client.connect(address, PATIENCE);
        let arrival = arrival.unwrap_or_else(|| panic!("{address} has stopped answering"));
        round_trips.push(arrival.round_trip.as_secs_f64());
        if started.elapsed() >= time {
            break;
        }
    }
    let per_second = round_trips.len() as f64 / started.elapsed().as_secs_f64();
    Round { round_trip: Samples::new(round_trips).median(), per_second }
}
