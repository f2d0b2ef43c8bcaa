//! Keeps up traffic and health checks while instances start and stop, and counts what fails.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sluice_lab::Family::{V4, V6};
use sluice_lab::{
    DEADLINE, Finished, HEALTHZ_PORT, Host, Lab, Protocol, Proxy, Service, Traffic, sluice_binary,
    wait_for,
};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::patient;

/// Runs `sluice probe` against one of the daemons on `node`.
pub(crate) fn probe(node: &Host, daemon: &Proxy, question: &str) -> Finished {
    let mut command = Command::new(sluice_binary());
    command.args(["probe", question, &format!("--pid={}", daemon.id())]);
    node.run(command, "")
}

/// Watches a Service with the external policy Local on the first node, and that node's own ports.
pub(crate) struct AvailabilityMonitor {
    traffic: [Traffic; 2],
    /// How many probes passed, under "200", and how many ended in each other way.
    answers: Arc<Mutex<BTreeMap<String, usize>>>,
    prober: JoinHandle<()>,
    stop: DropGuard,
}

impl AvailabilityMonitor {
    /// The daemon must have NodePorts on loopback.
    pub(crate) fn start(lab: &Lab, service: &Service) -> Self {
        let node = Host::clone(&lab.nodes[0]);
        let relayed = SocketAddr::new(V4.loopback(), service.node_port());
        let targets = [
            node.at(V4, HEALTHZ_PORT),
            node.at(V6, HEALTHZ_PORT),
            node.at(V4, service.health_port()),
            node.at(V6, service.health_port()),
            SocketAddr::new(V4.loopback(), 10249),
        ];
        let ask = |node: &Host, to| match node.get(to, "/healthz") {
            Ok(reply) if reply.status == 200 => "200".to_owned(),
            other => format!("{to}: {:?}", other.map(|it| it.status)),
        };
        for to in targets {
            wait_for("a port to open", || ask(&node, to), |it| it == "200");
        }
        wait_for("the relay", || node.probe(Protocol::Tcp, relayed), |it| it.pod().is_some());

        let traffic =
            [service.cluster_ip(V4), relayed].map(|to| node.traffic(patient(Protocol::Tcp, to)));
        let (answers, stop) = (Arc::<Mutex<BTreeMap<_, _>>>::default(), CancellationToken::new());
        let (shared, stopped, end) = (answers.clone(), stop.clone(), Instant::now() + 4 * DEADLINE);
        let prober = thread::spawn(move || {
            let goes_on = |_: &_| !stopped.is_cancelled() && Instant::now() < end;
            for to in targets.into_iter().cycle().take_while(goes_on) {
                let answer = ask(&node, to);
                *shared.lock().entry(answer).or_default() += 1;
                thread::sleep(Duration::from_micros(200));
            }
        });
        let monitor = Self { traffic, answers, prober, stop: stop.drop_guard() };
        monitor.wait_for_more();
        monitor
    }

    pub(crate) fn wait_for_more(&self) {
        let total = || self.answers.lock().values().sum::<usize>();
        let goal = total() + 50;
        self.traffic.iter().for_each(|it| it.wait_for_more(50));
        wait_for("more probes", total, |&it| it >= goal);
    }

    #[track_caller]
    pub(crate) fn assert_nothing_failed(self) {
        self.wait_for_more();
        drop(self.stop);
        self.prober.join().unwrap();
        for tally in self.traffic.map(Traffic::stop) {
            assert_eq!(tally.failures(), 0, "{tally:?}");
        }
        let answers = self.answers.lock();
        assert_eq!(Vec::from_iter(answers.keys()), ["200"], "{answers:?}");
    }
}
