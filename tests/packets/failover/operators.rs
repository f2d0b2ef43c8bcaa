//! What an operator sees of failover: `explain`, `status`, `doctor`, metrics and Events. And the
//! loopback relay, which retries by itself.

use std::net::{Ipv4Addr, SocketAddr};

use jiff::Timestamp;
use serde_json::{Value, json};
use sluice_lab::Family::V4;
use sluice_lab::Protocol::Tcp;
use sluice_lab::{ControlPlane, Host, Lab, POD_PORT, Pod, Service, Source, wait_for, wait_for_eq};
use sluice_rules::{LOG_GROUP, RECORDS_PER_SET};

use super::{fail, mend, metric, tcp, wait_for_ejected};
use crate::doctor::assert_finds;
use crate::events::{uid, wait_for_events};
use crate::inspect::{ask, sluice};
use crate::metrics::Scrape;
use crate::support::Site;

const REFUSE: &str = "meta l4proto tcp reject with tcp reset";

fn without_failover(service: Service) -> Service {
    service.with(json!({"metadata": {"annotations": {"sluice/failover": "false"}}}))
}

/// What `explain` says of `pod` as an endpoint of `to`.
fn explain_endpoint(node: &Host, to: SocketAddr, pod: &Pod) -> Value {
    let answer = ask(node, &["explain", &to.to_string()]);
    let endpoints = answer["frontends"][0]["routes"][0]["endpoints"].as_array().unwrap();
    endpoints.iter().find(|it| it["address"] == pod.at(V4, POD_PORT).to_string()).unwrap().clone()
}

#[track_caller]
fn assert_prints(node: &Host, arguments: &[&str], phrases: &[&str]) {
    let text = sluice(node, arguments).success();
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}

#[test]
fn explain_status_and_the_metrics_follow_an_ejection() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let web = Service::new("web", 1).protocols(&[Tcp]).only(V4);
    site.manifests.apply_service(&web, &[one.ready(), two.terminating()]);
    let _proxy = site.start(&[]);
    let (to, client) = (web.cluster_ip(V4), node.pod("client"));
    let counts = || ["ejections_total", "ejected_endpoints"].map(|it| metric(node, it, "refused"));
    assert_eq!((counts(), metric(node, "rescues_total", "refused")), ([0.0, 0.0], 0.0));

    let before = Timestamp::now();
    fail(one, REFUSE);
    let _load = client.load(tcp(to), 20);
    wait_for_ejected(node, "refused", 1);
    assert_eq!(counts(), [1.0, 1.0]);
    wait_for("a rescue", || metric(node, "rescues_total", "refused"), |&it| it >= 1.0);

    let ejected =
        wait_for("status", || ask(node, &["status"])["ejected"][0].take(), Value::is_object);
    let address = one.at(V4, POD_PORT);
    assert_eq!(
        ["service", "port", "protocol", "address"].map(|it| ejected[it].clone()),
        [json!("default/web"), json!(to.port()), json!("tcp"), json!(address)]
    );
    let [first, second] = [one, two].map(|pod| explain_endpoint(node, to, pod));
    for ejection in [&ejected["ejection"], &first["ejection"]] {
        let time = |name: &str| ejection[name].as_str().unwrap().parse::<Timestamp>().unwrap();
        let times = [before, time("since"), Timestamp::now(), time("until")];
        assert!(times.is_sorted() && ejection["cause"] == "refused", "{ejection}");
    }
    assert_eq!([&first["used"], &second["used"]], [false, true]);
    assert_prints(node, &["status"], &["Failover       on", &format!("{address}  refused since")]);
    let explain = ["explain", "default/web"];
    let phrases = [
        "1 ready; 1 of them ejected",
        "ejected, because it refuses connections",
        "next trial at",
        "still serving; used because the preferred endpoints are ejected",
    ];
    assert_prints(node, &explain, &phrases);

    fail(two, REFUSE);
    let is_last_resort = |it: &Value| it["used"] == true && it["ejection"].is_object();
    wait_for("both to be ejected", || explain_endpoint(node, to, one), is_last_resort);
    assert_prints(node, &explain, &["used although it is ejected, because all the others are too"]);

    [one, two].into_iter().for_each(|pod| mend(pod));
    wait_for_eq("the ejections", || ask(node, &["status"])["ejected"].take(), json!([]));
    let healthy = json!({"address": address, "used": true, "percent": 100.0, "reason": "ready", "ejection": null});
    wait_for_eq("the endpoint", || explain_endpoint(node, to, one), healthy);
    wait_for_ejected(node, "refused", 0);
}

#[test]
fn explain_and_dry_run_show_where_failover_is_off() {
    let site = Site::new();
    let (node, [one, two, _]) = (site.node(), &site.pods);
    let (web, plain) = (Service::new("web", 1), without_failover(Service::new("plain", 2)));
    for service in [&web, &plain] {
        site.manifests.apply_service(service, &[one.ready(), two.ready()]);
    }
    let state = |name, protocol| {
        ask(node, &["explain", name, "--protocol", protocol])["frontends"][0]["failover"].take()
    };
    let proxy = site.start(&[]);
    assert_eq!(
        [state("default/web", "udp"), state("default/web", "sctp"), state("default/plain", "tcp")],
        ["on", "offForProtocol", "offForService"]
    );
    assert_prints(node, &["explain", "default/plain"], &["Failover       off for this Service"]);
    drop(proxy);

    let _proxy = site.start(&["--failover=false"]);
    assert_eq!(state("default/web", "tcp"), "offForNode");
    assert_prints(node, &["status"], &["Failover       off on this node"]);
    assert_finds(node, &site.manifests, &["--failover=false"], "failover", &["ok:", "is off"]);

    // `Site::start` has shown that the printed rules are those in the kernel.
    let rules = |flag| site.sluice().args(["--dry-run", flag]).run("").success();
    let (on, off) = (rules("--failover=true"), rules("--failover=false"));
    for words in ["failover-prerouting", "tcp ackseq set 1", &format!("log group {LOG_GROUP}")] {
        assert!(on.contains(words) && !off.contains(words), "{words}");
    }
}

#[test]
fn doctor_and_status_name_a_log_group_that_is_taken() {
    let site = Site::new();
    let node = site.node();
    let squatter = node.netns().run(|| sluice_netfilter::log::listen(LOG_GROUP)).unwrap();
    let _proxy = site.start(&[]);
    let problem = || ask(node, &["status"])["daemon"]["failoverProblem"].take();
    wait_for("the problem", problem, Value::is_object);
    assert_prints(node, &["status"], &["Failover       failover ejects no endpoint"]);
    let words = ["warning: failover ejects no endpoint", "=> if another program", "group 21356"];
    assert_finds(node, &site.manifests, &[], "failover", &words);

    drop(squatter);
    wait_for("the problem to end", problem, Value::is_null);
    assert_finds(node, &site.manifests, &[], "failover", &["ok: nothing keeps"]);
}

#[test]
fn doctor_names_a_full_set() {
    let site = Site::new();
    let node = site.node();
    // The rules stay, and no daemon takes the test's elements for damage.
    drop(site.start(&[]));
    let clients = (0..RECORDS_PER_SET as u32).map(|it| Ipv4Addr::from_bits(0x0a00_0000 + it));
    let elements =
        Vec::from_iter(clients.map(|it| format!("10.96.0.1 . tcp . 80 . {it} timeout 1h")));
    // In a user namespace a batch must fit the default socket buffer.
    for batch in elements.chunks(4000) {
        node.nft(&format!("add element ip sluice failover-served {{ {} }}", batch.join(", ")));
    }
    let words = ["warning: the set failover-served in ip sluice holds", "of at most 65535"];
    assert_finds(node, &site.manifests, &[], "failover", &words);
}

#[test]
fn two_nodes_that_eject_one_endpoint_make_one_event() {
    let lab = Lab::new();
    let cluster = ControlPlane::start(&lab);
    let [one, two] = ["one", "two"].map(|name| lab.nodes[0].pod(name));
    let web = Service::new("web", 1).protocols(&[Tcp]).only(V4);
    cluster.apply_service(&web, &[one.ready(), two.ready()]);
    let _proxies = lab.nodes.each_ref().map(|node| node.sluice(&cluster).start());
    lab.settle(&cluster, &lab.nodes);

    one.stop();
    let _loads = lab.nodes.each_ref().map(|node| node.load(tcp(web.cluster_ip(V4)), 20));
    lab.nodes.iter().for_each(|node| wait_for_ejected(node, "refused", 1));
    let duplicates = |node| Scrape::of(node).value(r#"sluice_events_total{outcome="duplicate"}"#);
    let sum = || lab.nodes.iter().filter_map(|it| duplicates(it)).sum::<f64>();
    wait_for_eq("the second node's Event to be refused", sum, 1.0);

    let events = wait_for_events(&cluster, &uid(&cluster, &web), "EndpointEjected", 1);
    assert_eq!(events[0]["type"], "Warning");
    let words = format!("{}/tcp refuses connections", one.at(V4, POD_PORT));
    assert!(events[0]["message"].as_str().unwrap().contains(&words), "{events:?}");
}

#[test]
fn the_loopback_relay_turns_to_the_endpoint_that_works() {
    let site = Site::new();
    let (node, [one, two, far]) = (site.node(), &site.pods);
    let (web, plain) = (Service::new("web", 1), without_failover(Service::new("plain", 2)));
    let [web, plain] = [web, plain].map(Service::exposed);
    for service in [&web, &plain] {
        site.manifests.apply_service(service, &[one.ready(), two.ready(), far.ready()]);
    }
    let _proxy = site.start(&["--nodeport-addresses=localhost"]);
    let [web, plain] = [web, plain].map(|it| tcp((V4.loopback(), it.node_port()).into()));
    for probe in [web, plain] {
        wait_for("the relay", || node.send(probe), |it| it.pod().is_some());
    }

    for fault in [REFUSE, "reject with icmpx host-unreachable", "drop"] {
        [one, two].into_iter().for_each(|pod| fail(pod, fault));
        let load = node.load(web, 20);
        load.wait_for_more(20);
        let tally = load.stop().tally();
        assert_eq!((tally.failures(), tally.pods()), (0, vec!["far"]), "{fault}: {tally:?}");
        [one, two].into_iter().for_each(|pod| mend(pod));
    }

    one.stop();
    assert!(node.tally(plain, 60).failures() > 0);
    [two, far].into_iter().for_each(Pod::stop);
    assert_eq!(node.tally(web, 5).failures(), 5);
}

#[test]
fn the_loopback_relay_moves_its_pin_once() {
    let site = Site::new();
    let (node, web) = (site.node(), Service::new("web", 1).exposed().affinity(600));
    site.manifests.apply_service(&web, &site.pods.each_ref().map(Pod::ready));
    let _proxy = site.start(&["--nodeport-addresses=localhost"]);
    let probe = tcp((V4.loopback(), web.node_port()).into());
    let first = wait_for("the relay", || node.send(probe), |it| it.pod().is_some());
    let pinned = site.pods.iter().find(|it| Some(it.name()) == first.pod()).unwrap();

    fail(pinned, REFUSE);
    let second = node.send(probe);
    mend(pinned);
    assert!(second.pod().is_some() && second.pod() != first.pod(), "{second:?}");
    assert_eq!(node.tally(probe, 20).pods(), [second.pod().unwrap()]);
}
