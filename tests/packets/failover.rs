//! Failover: retrying failed connection attempts, and ejecting the endpoints that fail them.

mod clients;
mod ejection;
mod handover;
mod harmless;
mod matrix;
mod operators;
mod own_frontend;
mod rescue;
mod reused_ports;
mod rollout;

use std::net::SocketAddr;
use std::time::Duration;

use sluice_lab::{Host, POD_PORT, Probe, Protocol, Samples};

use crate::metrics::{Scrape, wait_for_value};

/// A client that gives up after 5 s.
pub(crate) fn tcp(to: SocketAddr) -> Probe {
    Probe::new(Protocol::Tcp, to).timeout(Duration::from_secs(5))
}

/// Spares the connections that are open when a fault begins, which no proxy could save.
const SPARE_OPEN: &str = "tcp flags & syn == 0 accept";

/// Makes the server on `pod` fail as `statement` says, such as `drop` or `reject`, until [`mend`].
pub(crate) fn fail(pod: &Host, statement: &str) {
    pod.nft(&format!(
        "table inet fault {{ chain in {{ type filter hook input priority 0; {SPARE_OPEN}; th dport {POD_PORT} {statement}; }}; }}"
    ));
}

pub(crate) fn mend(pod: &Host) {
    pod.nft("delete table inet fault");
}

/// Makes `client` repeat a SYN only after 1, 3 and 7 s. Before Linux 6.5, which lacks the setting,
/// every client does.
fn use_exponential_syn_timers(client: &Host) {
    _ = client.netns().run(|| std::fs::write("/proc/sys/net/ipv4/tcp_syn_linear_timeouts", "0"));
}

/// The value of `sluice_failover_NAME` for one cause.
fn metric(node: &Host, name: &str, cause: &str) -> f64 {
    Scrape::of(node)
        .value(&format!(r#"sluice_failover_{name}{{cause="{cause}"}}"#))
        .expect("a metric")
}

#[track_caller]
pub(crate) fn wait_for_ejected(node: &Host, cause: &str, count: u32) {
    wait_for_value(
        node,
        &format!(r#"sluice_failover_ejected_endpoints{{cause="{cause}"}}"#),
        count,
    );
}

#[track_caller]
fn assert_none_failed(samples: &Samples) {
    let failed = Vec::from_iter(samples.0.iter().filter(|it| it.outcome.pod().is_none()));
    assert!(failed.is_empty(), "{} of {} failed: {failed:?}", failed.len(), samples.0.len());
}
