//! What `explain` says of addresses that are no frontend, are on loopback, or are contested.

use std::{collections::BTreeSet, net::SocketAddr, thread};

use serde_json::{Value, json};
use sluice_lab::addresses::{EXTERNAL, SERVICES};
use sluice_lab::{
    DRAIN_PORT, Family, Host, Node, Outcome, Probe, Protocol, SERVICE_PORT, Service, Source,
    wait_for_eq,
};

use super::{ask, outcomes, sluice, status_in_sync};
use crate::support::{Site, patient, service_cidr};

/// The answer of an `explain` that must fail.
#[track_caller]
fn refusal(node: &Node, arguments: &[&str]) -> Value {
    let finished = sluice(node, &[&["explain", "-o", "json"], arguments].concat());
    assert_eq!(finished.status.code(), Some(1), "{finished:?}");
    let answer: Value = serde_json::from_str(&finished.stdout).expect(&finished.stderr);
    assert_eq!(answer["frontends"], json!([]));
    answer
}

/// Something must listen at `to`, so that only the rules can refuse or drop.
fn assert_verdict(node: &Node, client: &Host, to: SocketAddr, cause: &str) -> String {
    let from = client.ip(Family::of(to.ip()));
    let unmatched = &refusal(node, &[&to.to_string(), "--from", &from.to_string()])["noFrontend"];
    assert_eq!(unmatched["cause"], cause, "{unmatched}");
    let [route] = &unmatched["routes"].as_array().unwrap()[..] else { panic!("{unmatched}") };
    let met = match client.send(Probe::new(Protocol::Tcp, to).from(from)) {
        Outcome::Refused => "reject",
        Outcome::Silent => "drop",
        outcome if outcome.pod().is_some() => "pass",
        outcome => panic!("{to} from {from}: {outcome:?}"),
    };
    assert_eq!(route["verdict"], met, "{unmatched}");
    met.into()
}

#[test]
fn an_unmatched_destination_gets_the_verdict_that_is_explained() {
    const OTHER_PORT: u16 = SERVICE_PORT + 1;
    let site = Site::new();
    let (node, beyond, pod) = (site.node(), &site.lab.nodes[1], &site.pods[0]);
    let (web, held) = (Service::new("web", 1).exposed(), Service::new("held", 2));
    let labels = json!({"service.kubernetes.io/service-proxy-name": "other"});
    let delegated = Service::new("delegated", 3).with(json!({"metadata": {"labels": labels}}));
    site.manifests.apply(&[service_cidr("all", &SERVICES.to_string())]);
    for service in [&web, &held, &delegated] {
        site.manifests.apply_service(service, &[site.pods[1].ready()]);
    }
    let cluster_ips = |service: &Service| Family::ALL.map(|it| service.cluster_ip(it).ip());
    let targets = [
        (beyond, cluster_ips(&web), OTHER_PORT, "wrongPort"),
        (node, cluster_ips(&held), OTHER_PORT, "wrongPort"),
        (beyond, cluster_ips(&delegated), SERVICE_PORT, "delegated"),
        (beyond, SERVICES.pair(9), SERVICE_PORT, "unallocated"),
        (node, SERVICES.pair(10), SERVICE_PORT, "unallocated"),
        (beyond, EXTERNAL.pair(1), OTHER_PORT, "wrongExternalPort"),
        (node, EXTERNAL.pair(50), web.node_port(), "nodePortElsewhere"),
        (beyond, EXTERNAL.pair(51), web.node_port(), "nodePortElsewhere"),
        (beyond, EXTERNAL.pair(52), SERVICE_PORT, "foreign"),
    ];
    let _servers = targets.map(|(holder, ips, port, _)| {
        for ip in ips {
            holder.add_address(ip);
            if holder.name() != node.name() {
                node.route(ip.into(), holder.ip(Family::of(ip)));
            }
        }
        holder.alias("listener", ips).serve(port)
    });
    let _proxy = site.start(&["--drain-peers=default/sluice"]);
    status_in_sync(node);

    // In parallel, because each silence takes its time.
    let verdicts: BTreeSet<_> = thread::scope(|scope| {
        let checks = targets.map(|(_, ips, port, cause)| {
            let clients = [&**node, &**pod, &site.lab.client];
            let each =
                move |ip| clients.map(|it| assert_verdict(node, it, (ip, port).into(), cause));
            scope.spawn(move || ips.map(each))
        });
        checks.into_iter().flat_map(|it| it.join().unwrap()).flatten().collect()
    });
    assert_eq!(Vec::from_iter(verdicts), ["drop", "pass", "reject"]);

    let (gate, _server) = (pod.at(Family::V4, DRAIN_PORT), pod.serve(DRAIN_PORT));
    assert_eq!(assert_verdict(node, &site.pods[1], gate, "drainGate"), "pass");
    let routes = &refusal(node, &[&gate.to_string()])["noFrontend"]["routes"];
    assert_eq!([&routes[1]["client"], &routes[1]["verdict"]], ["node", "redirect"]);
    assert_eq!(node.get(gate, "/drain?timeout=0").unwrap().status, 504);

    let to = SocketAddr::new(web.cluster_ip(Family::V4).ip(), OTHER_PORT).to_string();
    let finished = sluice(node, &["explain", &to]);
    for words in ["Service default/web, which has only 80/", "From a pod     rejected;"] {
        assert!(finished.stdout.contains(words), "{finished:?}");
    }
    assert!(finished.stderr.contains("matches no frontend"), "{finished:?}");
}

#[test]
fn a_node_port_on_loopback_is_explained_as_the_relay_serves_it() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let (web, empty) =
        (Service::new("web", 1).external_local(), Service::new("empty", 2).exposed());
    site.manifests.apply_service(&web, &[one.ready(), two.unready(), far.ready()]);
    site.manifests.apply_service(&empty, &[]);
    let _proxy = site.start(&["--nodeport-addresses=localhost,primary"]);
    status_in_sync(node);

    for family in Family::ALL {
        let at = |service: &Service| SocketAddr::new(family.loopback(), service.node_port());
        for service in [&web, &empty] {
            let frontend = &ask(node, &["explain", &at(service).to_string()])["frontends"][0];
            assert_eq!(frontend["relayed"], true, "{frontend}");
            let probe = patient(Protocol::Tcp, at(service));
            let met = || BTreeSet::from_iter((0..40).map(|_| node.send(probe)));
            wait_for_eq("what was told", met, outcomes(frontend, &site.pods, node, node));
            let all = ask(node, &["explain", &format!("default/{}", service.name())]);
            assert!(all["frontends"].as_array().unwrap().contains(frontend), "{all}");
        }
        let unmatched = &refusal(node, &[&at(&web).to_string(), "--protocol=udp"])["noFrontend"];
        assert!(unmatched["reason"].as_str().unwrap().contains("only TCP"), "{unmatched}");
        let from = one.ip(family).to_string();
        let finished = sluice(node, &["explain", &at(&web).to_string(), "--from", &from]);
        assert!(finished.stderr.contains("only the node itself"), "{finished:?}");
    }
}

#[test]
fn the_winner_of_a_contested_frontend_is_named_with_its_reason() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let service = |name, number, year: u32, address: SocketAddr| {
        Service::new(name, number).protocols(&[Protocol::Tcp]).with(json!({
            "metadata": {"creationTimestamp": format!("{year}-01-01T00:00:00Z")},
            "spec": {"externalIPs": [address.ip()]},
        }))
    };
    let shared = |number| SocketAddr::new(EXTERNAL.nth(Family::V4, number), SERVICE_PORT);
    let owner = service("owner", 1, 2024, shared(1));
    let own = owner.cluster_ip(Family::V4);
    let contests = [
        (owner, service("squatter", 2, 2020, own), own, "its ClusterIP"),
        (
            service("old", 3, 2020, shared(2)),
            service("new", 4, 2024, shared(2)),
            shared(2),
            "older",
        ),
        (service("a", 5, 2020, shared(3)), service("b", 6, 2020, shared(3)), shared(3), "name"),
    ];
    for (winner, loser, ..) in &contests {
        site.manifests.apply_service(winner, &[one.ready()]);
        site.manifests.apply_service(loser, &[two.ready()]);
    }
    let _proxy = site.sluice().start();
    let problems = status_in_sync(node)["problems"].to_string();

    for (winner, loser, to, reason) in &contests {
        assert_eq!(site.lab.client.send(patient(Protocol::Tcp, *to)).pod(), Some("one"));
        let [winner, loser] = [winner, loser].map(super::full_name);
        let answer = ask(node, &["explain", &to.to_string()]);
        assert_eq!(answer["frontends"][0]["service"], winner);
        let [conflict] = &answer["conflicts"].as_array().unwrap()[..] else { panic!("{answer}") };
        assert_eq!([&conflict["winner"], &conflict["loser"]], [&json!(winner), &json!(loser)]);
        assert!(conflict["reason"].as_str().unwrap().contains(reason), "{conflict}");
        for name in [&winner, &loser] {
            assert_eq!(ask(node, &["explain", name])["conflicts"], answer["conflicts"]);
        }
        let text = sluice(node, &["explain", &loser]).success();
        assert!(text.contains(&format!("{to}/tcp goes to {winner}, not {loser}: ")), "{text}");
        assert!(problems.contains(&format!("to Service {winner};")), "{problems}");
    }
}

#[test]
fn a_target_that_is_nearly_right_is_understood_or_corrected() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1).external_local());
    let mut portless = Service::new("portless", 2).object();
    portless["spec"]["ports"] = json!([{"port": 0}]);
    site.manifests.apply_service(&web, &[site.pods[0].ready()]);
    site.manifests.apply(&[portless]);
    let _proxy = site.start(&[]);
    status_in_sync(node);

    let health = node.at(Family::V4, web.health_port()).to_string();
    let unmatched = &refusal(node, &[&health])["noFrontend"];
    assert_eq!([&unmatched["cause"], &unmatched["service"]], ["healthPort", "default/web"]);
    let mapped = format!("[::ffff:{}]:{SERVICE_PORT}", web.cluster_ip(Family::V4).ip());
    assert_eq!(ask(node, &["explain", &mapped])["frontends"][0]["service"], "default/web");
    for (target, remedy) in
        [("default/web:http", "leave the port out"), ("default/portless", "`sluice status`")]
    {
        let finished = sluice(node, &["explain", target]);
        assert!(!finished.status.success() && finished.stderr.contains(remedy), "{finished:?}");
    }
}
