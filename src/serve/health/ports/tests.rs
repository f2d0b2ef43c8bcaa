use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::thread;

use sluice_lab::Family::{V4, V6};
use sluice_lab::{DEADLINE, Lab, wait_for_eq};
use sluice_model::{HealthCheck, Host, NodePortAddresses, Routing};
use socket2::{Domain, Socket, Type};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::*;
use crate::node::interfaces;
use crate::serve::health::checks::Check;

const PORT: u16 = 31000;

/// Health ports in the namespace of a lab node.
struct Served {
    health: Arc<Health>,
    failures: mpsc::Receiver<Failure>,
    _stop: DropGuard,
    lab: Lab,
}

impl Served {
    fn new() -> Self {
        let lab = Lab::new();
        let health = Health::new(crate::serve::health::Status::default, &Family::BOTH, drop);
        let (report, failures) = mpsc::channel();
        let stop = CancellationToken::new();
        let ports = Ports::new(health.clone(), Server::new(Arc::default()), move |it| {
            drop(report.send(it))
        });
        let work = stop.clone().run_until_cancelled_owned(async {
            ports.run(interfaces::follow().await.unwrap()).await;
        });
        lab.nodes[0].netns().thread(|| tokio::runtime::Runtime::new().unwrap().block_on(work));
        Self { health, failures, _stop: stop.drop_guard(), lab }
    }

    fn node(&self) -> &sluice_lab::Host {
        &self.lab.nodes[0]
    }

    /// `name=count`, or `closed`.
    fn ask(&self, address: SocketAddr) -> String {
        ask(self.node(), address)
    }

    #[track_caller]
    fn expect(&self, address: SocketAddr, answer: &str) {
        wait_for_eq(&format!("the answer of {address}"), || self.ask(address), answer);
    }

    fn failure(&self) -> String {
        self.failures.recv_timeout(DEADLINE).unwrap().to_string()
    }
}

fn ask(from: &sluice_lab::Host, address: SocketAddr) -> String {
    from.get(address, "/").map_or("closed".into(), |response| {
        let Ok(body) = serde_json::from_str::<serde_json::Value>(&response.body) else {
            return response.body;
        };
        format!("{}={}", body["service"]["name"].as_str().unwrap(), body["localEndpoints"])
    })
}

/// With no range, NodePorts are open everywhere.
fn host(ranges: &[&str]) -> Host {
    let ranges = ranges.iter().map(|range| range.parse().unwrap()).collect();
    let nodeport_addresses = NodePortAddresses { ranges, ..NodePortAddresses::default() };
    Host::new(&Routing { nodeport_addresses, ..Routing::default() }, None, &[])
}

fn check(name: &str, port: u16, v4: Option<u32>, v6: Option<u32>) -> (Name, Option<Check>) {
    let answer = HealthCheck { port: port.try_into().unwrap(), ready_local: PerFamily { v4, v6 } };
    (Name::new("default", name), Some(Check { answer, balancer_ips: Box::default() }))
}

fn gone(name: &str) -> (Name, Option<Check>) {
    (Name::new("default", name), None)
}

#[test]
fn a_port_follows_its_service_in_each_family() {
    let it = Served::new();
    let [v4, v6] = [V4, V6].map(|family| it.node().at(family, PORT));
    it.health.commit(&host(&[]), [check("web", PORT, Some(1), Some(2))]);
    it.expect(v4, "web=1");
    it.expect(v6, "web=2");

    it.health.commit(&host(&[]), [check("web", PORT, Some(0), None)]);
    assert_eq!(it.ask(v4), "web=0");
    it.expect(v6, "closed");

    it.health.commit(&host(&[]), [check("api", PORT, Some(3), None), gone("web")]);
    assert_eq!(it.ask(v4), "api=3");

    it.health.commit(&host(&[]), [check("api", PORT + 1, Some(3), None)]);
    it.expect(it.node().at(V4, PORT + 1), "api=3");
    it.expect(v4, "closed");
    assert!(it.failures.try_recv().is_err());
}

#[test]
fn a_new_count_gives_the_listeners_no_work() {
    let health = Health::new(crate::serve::health::Status::default, &Family::BOTH, drop);
    let mut checks = health.checks.lock();
    checks.commit(&host(&[]), vec![check("a", 1, Some(1), None), check("b", 2, Some(1), None)]);
    assert_eq!(checks.take_unsettled(), [1, 2].into());
    assert!(!checks.commit(&host(&[]), vec![check("a", 1, Some(0), None), gone("unknown")]));
    assert!(checks.commit(&host(&[]), vec![gone("b")]));
    assert_eq!(checks.take_unsettled(), [2].into());
}

#[test]
fn the_first_commit_replaces_the_checks_from_the_kernel_for_good() {
    let mut checks = crate::serve::health::Checks::default();
    let found = || {
        let found = [check("kept", 1, Some(1), None), check("deleted", 2, Some(1), None)];
        found.into_iter().map(|(name, check)| (name, check.unwrap())).collect()
    };
    assert!(checks.adopt(&host(&[]), found()));
    assert_eq!(checks.take_unsettled(), [1, 2].into());
    checks.commit(&host(&[]), vec![check("kept", 1, Some(3), None)]);
    assert_eq!(checks.take_unsettled(), [2].into());
    assert!(!checks.adopt(&host(&[]), found()));
    let counts = [1, 2].map(|port| checks.claimants(port, Family::V4).next().map(|it| it.1));
    assert_eq!(counts, [Some(3), None]);
}

#[test]
fn a_port_follows_the_addresses_in_scope() {
    let it = Served::new();
    let scope = host(&["192.0.2.0/24", "2001:db8:1::/64"]);
    it.health.commit(&scope, [check("web", PORT, Some(1), Some(1))]);
    for (family, ip) in [(V4, "192.0.2.1"), (V6, "2001:db8:1::1")] {
        let ip = ip.parse().unwrap();
        let address = SocketAddr::new(ip, PORT);
        it.node().add_address(ip);
        it.expect(address, "web=1");
        assert_eq!(it.ask(it.node().at(family, PORT)), "closed");

        it.node().remove_address(ip);
        let wildcard = SocketAddr::new(family.unspecified(), PORT);
        let can_bind = || {
            let socket = Socket::new(Domain::for_address(wildcard), Type::STREAM, None).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket.bind(&wildcard.into()).is_ok()
        };
        wait_for_eq("the port is free", || it.node().netns().run(can_bind), true);
    }
}

#[test]
fn a_port_follows_its_balancers_address_and_opens_no_other() {
    let it = Served::new();
    it.node().iproute("route add local 203.0.113.0/24 dev eth0");
    let [one, two] = [1, 2].map(|host| SocketAddr::from(([203, 0, 113, host], PORT)));
    for (open, closed) in [(one, two), (two, one)] {
        let (name, check) = check("web", PORT, Some(1), None);
        let balancer_ips = [open.ip(), V4.unspecified()].into();
        let check = check.map(|check| Check { balancer_ips, ..check });
        it.health.commit(&host(&["192.0.2.0/24"]), [(name, check)]);
        it.expect(open, "web=1");
        it.expect(closed, "closed");
    }
}

#[test]
fn an_address_that_stays_in_scope_answers_throughout() {
    let it = Served::new();
    let (everywhere, narrow) = (host(&[]), host(&[&format!("{}/32", it.node().ip(V4))]));
    let (stays, leaves) = (it.node().at(V4, PORT), SocketAddr::new(V4.loopback(), PORT));
    it.health.commit(&everywhere, [check("web", PORT, Some(1), None)]);
    it.expect(stays, "web=1");

    let (client, done) = (&it.lab.client, AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..20_000).take_while(|_| !done.load(Ordering::Relaxed)) {
                assert_eq!(ask(client, stays), "web=1");
            }
        });
        for (host, answer) in [(&narrow, "closed"), (&everywhere, "web=1"), (&narrow, "closed")] {
            it.health.commit(host, []);
            it.expect(leaves, answer);
        }
        done.store(true, Ordering::Relaxed);
    });
    assert!(it.failures.try_recv().is_err());
}

#[test]
fn a_taken_port_is_reported_once_retried_and_holds_up_nothing() {
    let it = Served::new();
    let taken = it.node().at(V4, PORT);
    let squatter = it.node().netns().run(|| TcpListener::bind(taken)).unwrap();
    let web = check("web", PORT, Some(1), Some(1));
    it.health.commit(&host(&[]), [web, check("api", PORT + 1, Some(1), None)]);
    let failure = it.failure();
    assert!(failure.contains("default/web") && failure.contains("0.0.0.0:31000"), "{failure}");
    it.expect(it.node().at(V6, PORT), "web=1");
    it.expect(it.node().at(V4, PORT + 1), "api=1");

    // Makes the port fail a second time.
    it.health.commit(&host(&[]), [check("web", PORT, Some(1), None)]);
    it.expect(it.node().at(V6, PORT), "closed");

    drop(squatter);
    it.expect(taken, "web=1");
    assert!(it.failures.try_recv().is_err());
}

#[test]
fn of_two_services_with_one_port_the_first_keeps_it() {
    let it = Served::new();
    let address = it.node().at(V4, PORT);
    let checks = [check("old", PORT, Some(1), None), check("new", PORT, Some(2), None)];
    it.health.commit(&host(&[]), checks);
    let failure = it.failure();
    assert!(failure.starts_with("Service default/new") && failure.contains("default/old"));
    assert_eq!(it.ask(address), "old=1");

    it.health.commit(&host(&[]), [gone("old")]);
    assert_eq!(it.ask(address), "new=2");
}
