//! What a proxy's start costs the API server.

use std::{
    fs,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use sluice_lab::ControlPlane;

const SAMPLE_PERIOD: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(crate) struct ServerLoad {
    pub(crate) cpu_time: Duration,
    /// What its host has sent to the nodes, with the headers of TLS, TCP and IP.
    pub(crate) bytes: u64,
}

pub(crate) struct Meter<'a> {
    cluster: &'a ControlPlane,
    before: ServerLoad,
}

fn sample(cluster: &ControlPlane) -> ServerLoad {
    cluster.with_api_server(|server| ServerLoad {
        bytes: bytes_sent(server.id()),
        cpu_time: server.cpu_time(),
    })
}

impl<'a> Meter<'a> {
    pub(crate) fn start(cluster: &'a ControlPlane) -> Self {
        Self { cluster, before: sample(cluster) }
    }

    /// Runs `start`, and gives the server's CPU time until it had sent 99% of the bytes. kube-proxy
    /// starts for long after it has its lists, and even an idle server uses CPU time.
    pub(crate) fn during<T>(self, start: impl FnOnce() -> T) -> (T, ServerLoad) {
        let Self { cluster, before } = self;
        let (starting, started) = mpsc::channel::<()>();
        let (result, mut samples) = thread::scope(|scope| {
            let sampler = scope.spawn(move || {
                let mut samples = Vec::new();
                while started.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    samples.push(sample(cluster));
                }
                samples
            });
            let result = start();
            drop(starting);
            (result, sampler.join().expect("sample the API server"))
        });
        samples.push(sample(cluster));
        let bytes = samples[samples.len() - 1].bytes - before.bytes;
        let listed = samples.partition_point(|it| it.bytes - before.bytes < bytes - bytes / 100);
        (result, ServerLoad { cpu_time: samples[listed].cpu_time - before.cpu_time, bytes })
    }
}

/// On every interface of the process's namespace but loopback, which etcd and the benchmark use.
fn bytes_sent(pid: u32) -> u64 {
    let table = fs::read_to_string(format!("/proc/{pid}/net/dev")).expect("read the counters");
    let interfaces = table.lines().filter_map(|line| line.trim_start().split_once(':'));
    let sent = |counters: &str| counters.split_whitespace().nth(8)?.parse::<u64>().ok();
    interfaces.filter(|it| it.0 != "lo").map(|it| sent(it.1).expect("a number of bytes")).sum()
}
