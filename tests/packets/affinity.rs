//! ClientIP session affinity.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use serde_json::json;
use sluice_lab::{
    Family, Frontend, Host, Lab, Manifests, Node, Pod, Probe, Protocol, Service, Source,
    addresses::CLIENTS, wait_for,
};
use sluice_netfilter::nft::{Connection, Element, Operation, Value};

use crate::doctor::assert_finds;
use crate::metrics::wait_for_value;
use crate::support::{Cluster, Site, Tables, patient};

const HOURS: u32 = 10_800;
/// So many that, by chance alone, they never all do the same.
const CROWD: u32 = 32;

/// Outside clients, each with an address of its own.
struct Crowd<'a> {
    host: &'a Host,
    node: &'a Node,
    family: Family,
    protocol: Protocol,
}

impl<'a> Crowd<'a> {
    fn new(lab: &'a Lab, family: Family, protocol: Protocol) -> Self {
        Self { host: &lab.client, node: &lab.nodes[0], family, protocol }
    }

    fn probes(&self, service: &Service, frontend: Frontend) -> impl Iterator<Item = Probe> {
        let probe = patient(self.protocol, service.address(frontend, self.family, self.node));
        (1..=CROWD).map(move |client| probe.from(CLIENTS.nth(self.family, client)))
    }

    /// The pod that answers each client's next connection.
    #[track_caller]
    fn visit(&self, service: &Service, frontend: Frontend) -> Vec<String> {
        let answer = |probe| {
            let outcome = self.host.send(probe);
            outcome.pod().unwrap_or_else(|| panic!("{probe}: {outcome:?}")).to_owned()
        };
        self.probes(service, frontend).map(answer).collect()
    }

    /// The pod of each client, which must be the same on each visit and through each frontend.
    #[track_caller]
    fn pins(&self, service: &Service, frontends: &[Frontend]) -> Vec<String> {
        let pins = self.visit(service, frontends[0]);
        for &frontend in frontends.iter().chain(frontends) {
            let (family, protocol) = (self.family, self.protocol);
            assert_eq!(self.visit(service, frontend), pins, "{frontend:?} {family:?} {protocol:?}");
        }
        pins
    }
}

fn distinct(pins: &[String]) -> Vec<&str> {
    Vec::from_iter(BTreeSet::from_iter(pins.iter().map(String::as_str)))
}

fn three_pods(lab: &Lab) -> [Pod; 3] {
    let [a, b] = &lab.nodes;
    [a.pod("one"), a.pod("two"), b.pod("remote")]
}

#[test]
fn a_client_keeps_its_pod_through_every_frontend() {
    let cluster = Cluster::shared();
    let pods = three_pods(&cluster.lab);
    let endpoints = pods.each_ref().map(Pod::ready);
    let plain = cluster.service("sticky").exposed();
    let sticky = plain.clone().affinity(HOURS);

    cluster.apply(&sticky, &endpoints);
    for family in Family::ALL {
        for protocol in Protocol::ALL {
            let pins = Crowd::new(&cluster.lab, family, protocol).pins(&sticky, &Frontend::ALL);
            assert!(distinct(&pins).len() > 1, "all clients share one pod: {pins:?}");
        }
    }

    cluster.apply(&plain, &endpoints);
    for family in Family::ALL {
        let crowd = Crowd::new(&cluster.lab, family, Protocol::Tcp);
        let visit = || crowd.visit(&plain, Frontend::ClusterIp);
        assert_ne!(visit(), visit(), "affinity is off, yet every client stays");
    }
}

#[test]
fn each_service_has_its_own_timeout_which_each_connection_restarts() {
    const TIMEOUT: Duration = Duration::from_secs(4);
    const BEYOND: Duration = Duration::from_millis(4500);
    let cluster = Cluster::shared();
    let pods = three_pods(&cluster.lab);
    let [idle, busy, long] = [TIMEOUT.as_secs() as u32, TIMEOUT.as_secs() as u32, HOURS]
        .map(|seconds| cluster.service("timeout").affinity(seconds));
    for service in [&idle, &busy, &long] {
        cluster.apply(service, &pods.each_ref().map(Pod::ready));
    }
    let crowds = Family::ALL.map(|family| Crowd::new(&cluster.lab, family, Protocol::Tcp));
    let visit = |service| crowds.each_ref().map(|crowd| crowd.visit(service, Frontend::ClusterIp));

    let (idle_pins, long_pins, busy_pins) = (visit(&idle), visit(&long), visit(&busy));
    let started = Instant::now();
    while started.elapsed() < BEYOND {
        thread::sleep(TIMEOUT / 16);
        assert_eq!(visit(&busy), busy_pins);
    }

    assert_eq!(visit(&long), long_pins);
    for (before, after) in idle_pins.iter().zip(&visit(&idle)) {
        assert_ne!(before, after, "no pin expired");
    }
}

#[test]
fn a_client_leaves_an_endpoint_that_is_out_of_use_and_sticks_to_the_next() {
    let cluster = Cluster::shared();
    let [one, two, remote] = three_pods(&cluster.lab);
    let web = cluster.service("moving").exposed().affinity(HOURS);
    let crowds = Family::ALL.map(|family| Crowd::new(&cluster.lab, family, Protocol::Tcp));
    let pins = || crowds.each_ref().map(|crowd| crowd.pins(&web, &Frontend::ALL)).concat();

    cluster.apply(&web, &[one.ready(), two.ready(), remote.ready()]);
    let first = pins();
    assert_eq!(distinct(&first), ["one", "remote", "two"]);

    cluster.set_endpoints(&web, &[one.terminating(), two.ready(), remote.ready()]);
    let second = pins();
    assert_eq!(distinct(&second), ["remote", "two"]);
    for (before, after) in first.iter().zip(&second).filter(|(before, _)| *before != "one") {
        assert_eq!(before, after, "a client moved although its pod stayed");
    }

    cluster.set_endpoints(&web, &[one.ready(), two.ready(), remote.ready()]);
    assert_eq!(pins(), second, "a client went back to its old pod");

    cluster.set_endpoints(&web, &[one.terminating(), two.terminating(), remote.terminating()]);
    assert_eq!(pins(), second, "a client moved although its pod is the fallback");

    cluster.set_endpoints(&web, &[one.ready()]);
    assert_eq!(distinct(&pins()), ["one"]);
}

#[test]
fn a_pin_that_is_being_refreshed_does_not_outlive_its_endpoint() {
    let cluster = Cluster::shared();
    let (client, pods) = (&cluster.lab.client, three_pods(&cluster.lab));
    let web = cluster.service("racing").affinity(HOURS);
    cluster.apply(&web, &[pods[0].ready()]);

    let probes = Family::ALL.map(|family| patient(Protocol::Tcp, web.cluster_ip(family)));
    let traffic = probes.map(|probe| client.traffic(probe));
    for pod in pods.iter().cycle().skip(1).take(12) {
        cluster.set_endpoints(&web, &[pod.ready()]);
        for probe in probes {
            assert_eq!(client.tally(probe, 5).by_pod(), [(pod.name(), 5)].into(), "{probe}");
        }
    }
    for tally in traffic.map(|traffic| traffic.stop()) {
        assert_eq!(tally.failures(), 0, "{tally:?}");
    }
}

#[test]
fn a_pin_to_another_node_does_not_break_the_local_policy() {
    let cluster = Cluster::shared();
    let pods = three_pods(&cluster.lab);
    let web = cluster.service("scoped").external_local().affinity(HOURS);
    cluster.apply(&web, &pods.each_ref().map(Pod::ready));

    for family in Family::ALL {
        let crowd = Crowd::new(&cluster.lab, family, Protocol::Tcp);
        let anywhere = crowd.pins(&web, &[Frontend::ClusterIp]);
        let local = crowd.pins(&web, &Frontend::EXTERNAL);
        assert!(!distinct(&local).contains(&"remote"), "{local:?}");
        for (before, after) in anywhere.iter().zip(&local).filter(|(pod, _)| *pod != "remote") {
            assert_eq!(before, after, "a client moved although its pod is local");
        }
    }
}

/// Only the first 128 ports of a family get a map of their own.
#[test]
fn ports_that_share_a_map_keep_their_clients_apart_and_through_a_restart() {
    let site = Site::new();
    let (node, endpoints) = (site.node(), site.pods.each_ref().map(Pod::ready));
    let ports = Vec::from_iter((1..=128).map(|it| json!({"name": format!("p{it}"), "port": it})));
    let first = Service::new("first", 1).affinity(HOURS).with(json!({"spec": {"ports": ports}}));
    let [web, api] = [("web", 2), ("zoo", 3)].map(|(name, it)| Service::new(name, it).exposed());
    let [web, api] = [web.affinity(HOURS), api.affinity(HOURS + 1)];
    for service in [&first, &web, &api] {
        site.manifests.apply_service(service, &endpoints);
    }
    site.lab.send_service_traffic_to(&web, node);
    site.lab.send_service_traffic_to(&api, node);
    let pins = |service| {
        let crowds = Family::ALL.map(|it| Protocol::ALL.map(|by| Crowd::new(&site.lab, it, by)));
        Vec::from_iter(crowds.iter().flatten().flat_map(|it| it.pins(service, &Frontend::EXTERNAL)))
    };

    let proxy = site.sluice().start();
    Tables::compiled(site.sluice()).assert_in_force(node);
    assert!(!node.nft("list maps").contains("clients/default/web"));
    let before = [&web, &api].map(pins);
    assert_ne!(before[0], before[1], "two Services share their clients' pins");
    drop(proxy);

    // There would now be room for maps of their own.
    site.manifests.apply_service(&Service::new("first", 1), &endpoints);
    let _proxy = site.sluice().start();
    assert_eq!([&web, &api].map(pins), before);

    site.manifests.apply_service(&web, &endpoints[1..]);
    let crowd = Crowd::new(&site.lab, Family::V4, Protocol::Tcp);
    let visit = || crowd.visit(&web, Frontend::LoadBalancer);
    wait_for("no client at the old pod", visit, |pods| !distinct(pods).contains(&"one"));
    assert_eq!(visit(), visit());
    assert_eq!(pins(&api), before[1]);
}

#[test]
fn a_million_pins_outlast_a_restart_and_a_full_map_is_reported_and_stops_no_traffic() {
    const ROOM: u32 = 1 << 20;
    const FULL: &str = "sluice_affinity_full_frontends";
    let (lab, manifests) = (Lab::new(), Manifests::new());
    let node = &lab.nodes[0];
    let pods = three_pods(&lab);
    let web = Service::new("web", 1).affinity(HOURS);
    manifests.apply_service(&web, &pods.each_ref().map(Pod::ready));
    let crowd = Crowd::new(&lab, Family::V4, Protocol::Tcp);

    let first = node.sluice(&manifests).start();
    let pins = crowd.pins(&web, &[Frontend::ClusterIp]);
    drop(first);
    add_strangers(node, "clients/default/web/tcp/80", ROOM - CROWD - 1);
    let _second = node.sluice(&manifests).start();
    assert_eq!(crowd.pins(&web, &[Frontend::ClusterIp]), pins);
    let last = pods[0].tally(patient(Protocol::Tcp, web.cluster_ip(Family::V4)), 30);
    assert_eq!((last.failures(), last.pods().len()), (0, 1), "{last:?}");
    wait_for_value(node, FULL, 0);

    let newcomer = patient(Protocol::Tcp, web.cluster_ip(Family::V4));
    let tally = lab.client.tally(newcomer, 100);
    assert_eq!((tally.failures(), tally.pods().len()), (0, 3), "{tally:?}");
    wait_for_value(node, FULL, 1);
    let frontend = web.cluster_ip(Family::V4).to_string();
    assert_finds(node, &manifests, &[], "affinity", &["warning: ", &frontend, "1048576 clients"]);
}

/// Pins so many clients that never connect. `nft` would take minutes.
fn add_strangers(node: &Host, map: &'static str, count: u32) {
    let mut kernel = node.netns().run(Connection::open).unwrap();
    let add = |number: u32| {
        let (key, pin) = ((0xac10_0000 + number).to_be_bytes(), 1_u32.to_ne_bytes());
        let (key, value) = (key.into_iter().collect(), Value::Bytes(pin.into_iter().collect()));
        let element = Element { key, value, ..Element::default() };
        (sluice_rules::table(sluice_model::Family::V4), Operation::AddElement(map.into(), element))
    };
    for first in (0..count).step_by(4000) {
        let mut batch = kernel.batch();
        assert!(batch.try_extend(&Vec::from_iter((first..count.min(first + 4000)).map(add))));
        kernel.commit(&mut batch).unwrap();
    }
}
