//! What the lists of Services and slices cost when nobody inflates or decodes them.

use std::{thread, time::Instant};

use sluice_lab::{ControlPlane, Process, measure::samples::Samples};
use sluice_model::Encoding;

const ROUNDS: usize = 15;
const PROTOBUF: (&str, &str) = ("accept", Encoding::ACCEPT);
const GZIP: (&str, &str) = ("accept-encoding", "gzip");
const ENCODINGS: [(&str, &[(&str, &str)]); 3] = [
    ("JSON", &[("accept", "application/json")]),
    ("Protobuf", &[PROTOBUF]),
    ("Protobuf with gzip", &[PROTOBUF, GZIP]),
];
/// The requests of sluice's first start.
const PATHS: [&str; 2] = [
    "/api/v1/services?resourceVersion=0&limit=500",
    "/apis/discovery.k8s.io/v1/endpointslices?resourceVersion=0&limit=500\
     &labelSelector=%21service.kubernetes.io%2Fheadless",
];

/// Medians, for both lists fetched at once.
pub(crate) struct Listing {
    pub(crate) encoding: &'static str,
    pub(crate) seconds: f64,
    pub(crate) server_seconds: f64,
    pub(crate) bytes: f64,
}

/// The encodings take turns, since a machine's speed can drift.
pub(crate) fn measure(cluster: &ControlPlane) -> [Listing; 3] {
    let round = |_| ENCODINGS.map(|(_, headers)| fetch(cluster, headers));
    let rounds = Vec::from_iter((0..ROUNDS).map(round));
    std::array::from_fn(|index| {
        let median =
            |column: usize| Samples::new(rounds.iter().map(|it| it[index][column])).median();
        let [seconds, server_seconds, bytes] = [0, 1, 2].map(median);
        Listing { encoding: ENCODINGS[index].0, seconds, server_seconds, bytes }
    })
}

/// The seconds to fetch them once as sluice asks for them. No start can be quicker.
pub(crate) fn floor(cluster: &ControlPlane) -> f64 {
    fetch(cluster, &[PROTOBUF, GZIP])[0]
}

/// The seconds, the server's seconds of CPU time, and the bytes.
fn fetch(cluster: &ControlPlane, headers: &[(&str, &str)]) -> [f64; 3] {
    let server_time = || cluster.with_api_server(Process::cpu_time);
    let (before, started) = (server_time(), Instant::now());
    let replies = thread::scope(|scope| {
        let fetches = PATHS.map(|path| scope.spawn(move || cluster.api.fetch(path, headers)));
        fetches.map(|fetch| fetch.join().expect("list the objects"))
    });
    let (took, used) = (started.elapsed(), server_time() - before);
    assert!(replies.iter().all(|reply| reply.status() == 200), "a list was refused");
    let bytes: usize = replies.iter().map(|reply| reply.body().len()).sum();
    [took.as_secs_f64(), used.as_secs_f64(), bytes as f64]
}
