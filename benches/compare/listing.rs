//! What the lists of Services and slices cost when nobody inflates or decodes them.

use std::{thread, time::Instant};

use sluice_lab::{ControlPlane, Process, measure::samples::Samples};
use sluice_model::Encoding;

const ROUNDS: usize = 15;
const PROTOBUF: (&str, &str) = ("accept", Encoding::ACCEPT);
const GZIP: (&str, &str) = ("accept-encoding", "gzip");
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

pub(crate) fn measure(cluster: &ControlPlane) -> [Listing; 3] {
    let medians = |(encoding, headers): (_, &[_])| {
        let rounds = Vec::from_iter((0..ROUNDS).map(|_| fetch(cluster, headers)));
        let [seconds, server_seconds, bytes] =
            [0, 1, 2].map(|column| Samples::new(rounds.iter().map(|it| it[column])).median());
        Listing { encoding, seconds, server_seconds, bytes }
    };
    let json = ("accept", "application/json");
    [("JSON", &[json][..]), ("Protobuf", &[PROTOBUF]), ("Protobuf with gzip", &[PROTOBUF, GZIP])]
        .map(medians)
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
