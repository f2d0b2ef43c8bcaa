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
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A node with the rules that a proxy has left, and a Service on it that leads to all its pods.
pub(crate) struct Datapath {
    pub(crate) prober: Prober,
    pub(crate) service: SocketAddr,
    pub(crate) _node: Node,
}

/// One value for each round.
#[derive(Default)]
pub(crate) struct Connections {
    /// The median time of a handshake through the Service, in seconds.
    pub(crate) round_trip: Vec<f64>,
    /// The same for handshakes straight to the pods, which shows what the rules cost other traffic.
    pub(crate) direct_round_trip: Vec<f64>,
    /// Connections a second, made one after another from one thread.
    pub(crate) per_second: Vec<f64>,
}

/// Connects over each datapath for about `time`. They alternate in short rounds, because the
/// machine's speed drifts by more than the rules differ.
pub(crate) fn measure(datapaths: &[&Datapath], time: Duration) -> Vec<Connections> {
    let mut all = Vec::from_iter(datapaths.iter().map(|_| Connections::default()));
    for first in 0..ROUNDS as usize {
        for index in (0..datapaths.len()).map(|offset| (first + offset) % datapaths.len()) {
            let Datapath { prober, service, .. } = datapaths[index];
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
        let arrival = client.connect(address, CONNECT_TIMEOUT);
        let arrival = arrival.unwrap_or_else(|| panic!("{address} has stopped answering"));
        round_trips.push(arrival.round_trip.as_secs_f64());
        if started.elapsed() >= time {
            break;
        }
    }
    let per_second = round_trips.len() as f64 / started.elapsed().as_secs_f64();
    Round { round_trip: Samples::new(round_trips).median(), per_second }
}
