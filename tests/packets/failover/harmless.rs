//! Failover must not make anything worse than it is without it.
//!
//! Cases that share a lab have a Service and a target port each, so that one's evidence says
//! nothing of another.

mod clients;
mod neighbours;
mod refusals;
mod scale;
mod slow;
mod switches;
mod udp;
mod wire;

use std::time::{Duration, Instant};
use std::{panic, thread};

use sluice_lab::{Backend, Endpoint, Host, Load, Pod, Protocol, SERVICE_PORT, Service, tool};

use super::{SPARE_OPEN, metric};

const RESET: &str = "meta l4proto tcp reject with tcp reset";
const ICMP: &str = "reject with icmpx port-unreachable";
const CAUSES: [&str; 3] = ["refused", "unreachable", "unanswered"];
/// Longer than any ejection takes.
const OBSERVATION: Duration = Duration::from_secs(6);

/// A Service whose pods answer on a port that no other Service uses.
struct Case {
    service: Service,
    port: u16,
    endpoints: Vec<Endpoint>,
    _servers: Vec<Backend>,
}

impl Case {
    fn new(number: u16, pods: &[&Pod]) -> Self {
        let port = 9000 + number;
        let service = (Service::new(&format!("case-{number}"), number).protocols(&[]))
            .port("tcp", Protocol::Tcp, SERVICE_PORT, port)
            .port("udp", Protocol::Udp, SERVICE_PORT, port);
        let endpoints = pods.iter().map(|it| it.ready()).collect();
        Self { service, port, endpoints, _servers: pods.iter().map(|it| it.serve(port)).collect() }
    }

    fn with(self, change: impl FnOnce(Service) -> Service) -> Self {
        Self { service: change(self.service), ..self }
    }

    fn objects(&self) -> Vec<serde_json::Value> {
        self.service.objects(&self.endpoints)
    }

    /// Applies `statement` to what `host` gets or forwards for this Service's pods.
    fn filter(&self, host: &Host, hook: &str, statement: &str) {
        let port = self.port;
        host.nft(&format!(
            "table inet case{port} {{ chain {hook} {{ type filter hook {hook} priority 0; {SPARE_OPEN}; th dport {port} {statement}; }}; }}"
        ));
    }

    fn unfilter(&self, host: &Host) {
        host.nft(&format!("delete table inet case{}", self.port));
    }
}

/// Runs the cases at the same time, since each spends most of its time waiting.
fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, run: impl Fn(T) + Sync) {
    thread::scope(|scope| {
        let threads = Vec::from_iter(cases.into_iter().map(|case| scope.spawn(|| run(case))));
        threads.into_iter().for_each(|it| it.join().unwrap_or_else(|it| panic::resume_unwind(it)));
    });
}

/// Lets `load` run for long enough that a wrong ejection would have happened.
fn observe(load: &Load) {
    let began = Instant::now();
    while began.elapsed() < OBSERVATION {
        load.wait_for_more(1);
    }
}

fn total(node: &Host, name: &str) -> f64 {
    CAUSES.iter().map(|cause| metric(node, name, cause)).sum()
}

#[track_caller]
fn assert_none_ejected(proxy: &sluice_lab::Proxy, node: &Host) {
    let log = proxy.log();
    let ejections = Vec::from_iter(log.lines().filter(|it| it.contains("gets no new connections")));
    assert_eq!(total(node, "ejections_total"), 0.0, "{ejections:#?}");
}

#[track_caller]
fn ip(host: &Host, arguments: &str) {
    let mut ip = tool("ip");
    ip.args(arguments.split(' '));
    host.run(ip, "").success();
}
