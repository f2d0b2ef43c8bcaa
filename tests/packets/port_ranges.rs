//! `sluice/port-ranges`, alone and with the other features.

use std::net::SocketAddr;
use std::time::Duration;

use serde_json::json;
use sluice_lab::Family::{V4, V6};
use sluice_lab::addresses::LAN;
use sluice_lab::{
    Backend, Family, Host, Outcome, POD_PORT, Pod, Probe, Protocol, Service, Source, wait_for,
};

use crate::failover::{tcp, wait_for_ejected};
use crate::inspect::ask;
use crate::metrics::wait_for_value;
use crate::support::{Site, Tables, patient};

/// Inside the usual range, and at both of its ends.
const PORTS: [u16; 3] = [9050, 9000, 9099];
const PORT: u16 = PORTS[0];

fn ranged(name: &str, number: u16) -> Service {
    Service::new(name, number)
        .annotated("sluice/port-ranges", "9000-9099/TCP,9000-9099/UDP,9000-9099/SCTP")
}

/// Each pod answers on each of the ports with its name and that port.
fn serve(pods: &[Pod], ports: &[u16]) -> Vec<Backend> {
    let serve =
        |pod: &Pod, port| pod.alias(&format!("{}:{port}", pod.name()), pod.ips()).serve(port);
    pods.iter().flat_map(|pod| ports.iter().map(move |&port| serve(pod, port))).collect()
}

fn at(frontend: SocketAddr, port: u16) -> SocketAddr {
    SocketAddr::new(frontend.ip(), port)
}

fn answer(host: &Host, protocol: Protocol, to: SocketAddr) -> String {
    let outcome = host.send(patient(protocol, to));
    outcome.pod().map_or_else(|| format!("{outcome:?}"), str::to_owned)
}

fn brief(protocol: Protocol, to: SocketAddr) -> Probe {
    Probe::new(protocol, to).timeout(Duration::from_millis(200))
}

#[test]
fn each_port_goes_to_the_same_port_of_an_endpoint_and_declared_ports_win() {
    let site = Site::new();
    let (client, outside, far) = (&site.pods[0], &site.lab.client, &site.pods[2..]);
    let _servers = serve(far, &[9000, 9001, 9050, 9099, 9100]);
    let web = ranged("web", 1).exposed().port("declared", Protocol::Tcp, 9001, POD_PORT);
    site.manifests.apply_service(&web, &[far[0].ready()]);
    let _proxy = site.start(&["--service-metrics"]);

    for family in Family::ALL {
        let inside = [&**client, site.node()].map(|it| (it, web.cluster_ip(family)));
        let external = [web.external_ip(family), web.load_balancer(family)].map(|it| (outside, it));
        for (host, frontend) in inside.into_iter().chain(external) {
            for (protocol, port) in Protocol::ALL.into_iter().zip(PORTS) {
                assert_eq!(answer(host, protocol, at(frontend, port)), format!("far:{port}"));
            }
            assert_eq!(answer(host, Protocol::Tcp, at(frontend, 9001)), "far");
            assert_eq!(answer(host, Protocol::Udp, at(frontend, 9001)), "far:9001");
        }
        assert_eq!(answer(client, Protocol::Tcp, at(web.cluster_ip(family), 9100)), "Refused");
    }
    let series = r#"sluice_service_connections_total{port="9000-9099",protocol="TCP",service_name="web",service_namespace="default"}"#;
    wait_for_value(site.node(), series, 8);
    let explained =
        |port| ask(site.node(), &["explain", &at(web.cluster_ip(V4), port).to_string()]);
    assert_eq!(explained(PORT)["frontends"][0]["lastPort"], 9099);
    assert_eq!(explained(9001)["frontends"].as_array().unwrap().len(), 1);

    site.apply(&web.slices(&[]));
    assert_eq!(answer(outside, Protocol::Tcp, at(web.load_balancer(V6), PORT)), "Refused");
}

#[test]
fn policies_source_ranges_and_the_terminating_fallback_apply() {
    let site = Site::new();
    let ([one, _, far], outside) = (&site.pods, &site.lab.client);
    let _servers = serve(&site.pods, &[PORT]);
    let stranger = LAN.nth(V4, 100);
    outside.add_address(stranger);
    let allowed = json!({"spec": {"loadBalancerSourceRanges": [format!("{}/32", outside.ip(V4))]}});
    let web = ranged("web", 1).external_local().internal_local().with(allowed);
    site.manifests.apply_service(&web, &[one.terminating(), far.ready()]);
    let _proxy = site.start(&[]);

    let (balancer, cluster_ip) = (at(web.load_balancer(V4), PORT), at(web.cluster_ip(V4), PORT));
    let admitted = patient(Protocol::Tcp, balancer).from(outside.ip(V4));
    assert_eq!(outside.send(admitted), Outcome::answered("one:9050", outside.ip(V4)));
    assert_eq!(outside.send(brief(Protocol::Tcp, balancer).from(stranger)), Outcome::Silent);
    assert_eq!(answer(one, Protocol::Udp, cluster_ip), "one:9050", "a pod reaches itself");

    site.apply(&web.slices(&[far.ready()]));
    assert_eq!(outside.send(brief(Protocol::Tcp, balancer).from(outside.ip(V4))), Outcome::Silent);
    assert_eq!(one.send(brief(Protocol::Tcp, cluster_ip)), Outcome::Silent);
    site.apply(&web.slices(&[]));
    assert_eq!(outside.send(admitted), Outcome::Refused);
    assert_eq!(outside.send(brief(Protocol::Tcp, balancer).from(stranger)), Outcome::Silent);
}

#[test]
fn affinity_and_hashing_keep_a_client_on_one_pod_for_the_whole_range() {
    let site = Site::new();
    let (node, ready) = (site.node(), site.pods.each_ref().map(Pod::ready));
    let _servers = serve(&site.pods, &PORTS);
    let sticky = ranged("sticky", 1).affinity(600);
    let hashed = ranged("hashed", 2).annotated("sluice/balance", "source-hash");
    site.manifests.apply(&[sticky.objects(&ready), hashed.objects(&ready)].concat());
    let pod = |web: &Service, protocol, family| {
        let ports = PORTS.iter().cycle().take(15);
        let answers = ports.map(|&port| answer(node, protocol, at(web.cluster_ip(family), port)));
        let mut pods =
            Vec::from_iter(answers.map(|it| it.split_once(':').expect(&it).0.to_owned()));
        pods.dedup();
        assert_eq!(pods.len(), 1, "{pods:?}");
        pods.remove(0)
    };
    let pinned = || [(Protocol::Tcp, V4), (Protocol::Udp, V6)].map(|it| pod(&sticky, it.0, it.1));

    let proxy = site.start(&[]);
    assert_eq!(pod(&hashed, Protocol::Udp, V6), answer(node, Protocol::Tcp, hashed.cluster_ip(V6)));
    let before = pinned();
    drop(proxy);
    let proxy = site.start(&[]);
    assert!(proxy.wait_for_log("the rules are in force").contains("operations=0 "));
    assert_eq!(pinned(), before);

    let others = site.pods.iter().filter(|it| it.name() != before[0]).map(Pod::ready);
    site.apply(&sticky.slices(&Vec::from_iter(others)));
    assert_ne!(pinned()[0], before[0]);
}

#[test]
fn an_overlap_is_a_conflict_that_costs_the_loser_only_those_ports() {
    let site = Site::new();
    let ([one, two, far], outside) = (&site.pods, &site.lab.client);
    let _servers = serve(&site.pods, &[9000, 9050, 9051, 9150]);
    let shared = Service::new("any", 9).external_ip(V4);
    let claim = |service: Service, day: u8| {
        let created = format!("2025-01-0{day}T00:00:00Z");
        service.with(json!({"metadata": {"creationTimestamp": created}, "spec": {"externalIPs": [shared.ip()]}}))
    };
    let single = |name, number, port| {
        Service::new(name, number).protocols(&[]).port("p", Protocol::Tcp, port, POD_PORT)
    };
    let oldest = claim(single("oldest", 1, 9050), 1);
    let old = claim(ranged("old", 2), 2);
    let young = claim(single("young", 3, 9000).annotated("sluice/port-ranges", "9051-9199"), 3);
    let objects =
        [(&oldest, far), (&old, one), (&young, two)].map(|(it, pod)| it.objects(&[pod.ready()]));
    site.manifests.apply(&objects.concat());
    let proxy = site.start(&[]);

    let answers =
        || [9000, 9050, 9051, 9150].map(|port| answer(outside, Protocol::Tcp, at(shared, port)));
    assert_eq!(answers(), ["one:9000", "far", "one:9051", "two:9150"]);
    proxy.wait_for_log(&format!(
        "default/young: {}:9051-9099/tcp goes to Service default/old",
        shared.ip()
    ));
    proxy.wait_for_log(&format!(
        "default/old: {}:9050/tcp goes to Service default/oldest",
        shared.ip()
    ));
    let conflicts = &ask(site.node(), &["explain", &at(shared, 9060).to_string()])["conflicts"];
    assert!(
        conflicts[0]["loser"] == "default/young" && conflicts[0]["lastPort"] == 9099,
        "{conflicts}"
    );

    site.manifests.delete_service(&old);
    site.apply(&[]);
    assert_eq!(answers(), ["two", "far", "two:9051", "two:9150"]);
    Tables::compiled(site.sluice()).wait_until_alone(site.node());
}

#[test]
fn udp_flows_outlast_an_edit_of_their_range_and_leave_with_their_endpoint() {
    let site = Site::new();
    let (node, ready) = (site.node(), site.pods.each_ref().map(Pod::ready));
    let _servers = serve(&site.pods, &[PORT]);
    let web = ranged("web", 1);
    site.manifests.apply_service(&web, &ready);
    let _proxy = site.start(&[]);
    let to = at(web.cluster_ip(V4), PORT);
    let mut flows = Vec::from_iter((0..30).map(|_| node.open(patient(Protocol::Udp, to)).unwrap()));
    let mut pods =
        || Vec::from_iter(flows.iter_mut().map(|it| it.exchange().pod().map(str::to_owned)));
    let before = pods();
    assert!(before.iter().all(Option::is_some), "{before:?}");

    let traffic = node.traffic(patient(Protocol::Tcp, to));
    for last in 9100..9110 {
        let ranges = format!("9000-{last}/TCP,9000-{last}/UDP");
        site.apply(&[web.clone().annotated("sluice/port-ranges", &ranges).object()]);
    }
    let tally = traffic.stop();
    assert_eq!(tally.failures(), 0, "{tally:?}");
    site.apply(&web.slices(&ready[1..]));
    // A reply is lost if its flow is deleted while it is on its way.
    let stays = |pod: &Option<String>| pod.as_ref().is_some_and(|it| it != "one:9050");
    let after = wait_for("the flows to move", pods, |it| it.iter().all(stays));
    for (old, new) in before.iter().zip(&after).filter(|(old, _)| stays(old)) {
        assert_eq!(old, new);
    }
}

#[test]
fn a_failed_attempt_is_retried_and_ejects_nothing() {
    let site = Site::new();
    let node = site.node();
    let _servers = serve(&site.pods[..2], &[PORT]);
    let web = ranged("web", 1);
    site.manifests.apply_service(&web, &[site.pods[0].ready(), site.pods[1].ready()]);
    let _proxy = site.start(&[]);
    // Each pod in turn, since the one in slot 0 has an alternative of its own.
    for (failing, other) in [(&site.pods[0], "two:9050"), (&site.pods[1], "one:9050")] {
        for (family, fault) in [(V6, "reject with tcp reset"), (V4, "reject"), (V4, "drop")] {
            failing.nft(&format!(
                "table inet fault {{ chain in {{ type filter hook input priority 0; tcp dport {PORT} {fault}; }}; }}"
            ));
            let probe = tcp(at(web.cluster_ip(family), PORT)).timeout(Duration::from_secs(10));
            std::thread::scope(|scope| {
                let attempts = Vec::from_iter((0..12).map(|_| scope.spawn(|| node.send(probe))));
                for attempt in attempts {
                    assert_eq!(attempt.join().unwrap().pod(), Some(other), "{fault}");
                }
            });
            failing.nft("delete table inet fault");
        }
    }
    assert_eq!(ask(node, &["status"])["ejected"], json!([]));
    assert_eq!(node.send(tcp(at(web.cluster_ip(V4), PORT + 1))), Outcome::Refused);
}

#[test]
fn a_range_avoids_an_endpoint_that_a_declared_port_cannot_reach() {
    let site = Site::new();
    let (node, [one, two, _], web) = (site.node(), &site.pods, ranged("web", 1));
    let _servers = serve(&site.pods[..2], &[PORT]);
    site.manifests.apply_service(&web, &[one.ready(), two.ready()]);
    let _proxy = site.start(&[]);
    crate::failover::fail(one, "drop");
    let load = node.load(tcp(web.cluster_ip(V4)), 50);
    wait_for_ejected(node, "unanswered", 1);
    load.stop();
    let tally = node.tally(patient(Protocol::Udp, at(web.cluster_ip(V4), PORT)), 40);
    assert_eq!(tally.pods(), ["two:9050"]);
}

/// Each declared port cuts the range, and a rule for each part would not fit in one commit.
#[test]
fn a_range_in_thousands_of_parts_routes_and_holds_up_no_other_service() {
    let site = Site::new();
    let (node, one, plain) = (site.node(), &site.pods[0], Service::new("plain", 2));
    let ports = [1, 20_001, 20_511, 20_513, 23_001, 25_999, 65_535];
    let _servers = serve(&site.pods[..1], &ports);
    let declared =
        (20_000..26_000).step_by(2).map(|it| json!({"name": format!("p{it}"), "port": it}));
    let web = (Service::new("cut", 1).only(V4).annotated("sluice/port-ranges", "1-65535,1-9/UDP"))
        .with(json!({"spec": {"ports": Vec::from_iter(declared)}}));
    let proxy = site.sluice().start();
    site.apply(&[web.objects(&[one.ready()]), plain.objects(&[one.ready()])].concat());

    let to = |port| at(web.cluster_ip(V4), port);
    assert_eq!(answer(node, Protocol::Tcp, plain.cluster_ip(V4)), "one");
    for port in ports {
        assert_eq!(answer(node, Protocol::Tcp, to(port)), format!("one:{port}"));
    }
    assert_eq!(answer(node, Protocol::Udp, to(1)), "one:1");
    assert_eq!(answer(node, Protocol::Udp, to(20_001)), "Refused");

    drop(proxy);
    let proxy = site.sluice().start();
    assert!(proxy.wait_for_log("the rules are in force").contains("operations=0 "));
    site.manifests.delete_service(&web);
    site.apply(&[]);
    Tables::compiled(site.sluice()).wait_until_alone(node);
}
