//! What the rules cost a new connection.

use std::{
    net::SocketAddr,
    time::{Duration, Instant},
};

use crate::{prober::Client, samples::Samples};

const ROUNDS: u32 = 31;
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Connections {
    /// Each round's median, in seconds.
    pub(crate) round_trip: Paired,
    /// One after another, from one thread.
    pub(crate) per_second: Paired,
}

/// One sample for each round.
pub(crate) struct Paired {
    pub(crate) service: Samples,
    pub(crate) direct: Samples,
    /// The first over the second. Unlike them it does not drift with the machine from turn to turn.
    pub(crate) ratio: Samples,
}

/// Connects to `service`, and straight to its `pods`, in alternate rounds for about `time` each.
pub(crate) fn measure(
    client: &Client,
    service: SocketAddr,
    pods: &[SocketAddr],
    time: Duration,
) -> Connections {
    let pair = |_| [&[service], pods].map(|path| round(client, path, time / ROUNDS));
    let rounds = Vec::from_iter((0..ROUNDS).map(pair));
    let paired = |of: fn(&Round) -> f64| Paired {
        service: Samples::new(rounds.iter().map(|[service, _]| of(service))),
        direct: Samples::new(rounds.iter().map(|[_, direct]| of(direct))),
        ratio: Samples::new(rounds.iter().map(|[service, direct]| of(service) / of(direct))),
    };
    Connections { round_trip: paired(|it| it.round_trip), per_second: paired(|it| it.per_second) }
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
