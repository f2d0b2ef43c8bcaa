//! The policy Local: when the drain gate lets a node's last endpoint go, and the symptoms of a load
//! balancer that ignores the health port.

use std::time::Duration;

use serde_json::{Value, json};
use sluice_lab::Family::{V4, V6};
use sluice_lab::{Endpoint, Family, Pod, Probe, Protocol, Service, Source, wait_for, wait_for_eq};

use crate::metrics::{Scrape, wait_for_value};
use crate::support::{Cluster, Site, Tables};

const GATE: &str = "--drain-peers=default/sluice";

/// The reference ties its IPv6 endpoint to a hook that comes by IPv4.
fn ending(pod: &Pod) -> Endpoint {
    let reference = json!({"kind": "Pod", "namespace": "default", "name": pod.name()});
    pod.terminating().with(json!({"targetRef": reference}))
}

fn hook(pod: &Pod, timeout: &str) -> Value {
    let ask = || pod.pre_stop(&format!("/drain?timeout={timeout}")).ok();
    wait_for("the gate", ask, Option::is_some).unwrap().json()
}

/// Does `step` again and again, until `reason` is what holds `pod`.
#[track_caller]
fn until_held_by(pod: &Pod, reason: &str, step: impl Fn()) {
    let blockers = || {
        step();
        hook(pod, "25ms")["heldBy"].to_string()
    };
    wait_for(reason, blockers, |it| it.contains(reason));
}

fn probe(site: &Site, service: &Service) -> u16 {
    let ask = || site.lab.client.get(site.node().at(V4, service.health_port()), "/").ok();
    wait_for("the health port", ask, Option::is_some).unwrap().status
}

#[test]
fn the_last_local_endpoint_waits_for_its_probers_and_then_for_quiet() {
    let site = Site::new();
    let (node, client, [pod, _, far]) = (site.node(), &site.lab.client, &site.pods);
    let flags = [GATE, "--drain-unprobed-wait=1h"];
    let _proxy = site.start(&flags);
    let web = Service::new("web", 1).external_local();
    site.lab.send_outside_traffic_to(node);
    site.apply(&web.objects(&[ending(pod), far.ready()]));
    let tables = Tables::compiled(site.sluice().args(flags));

    // Neither quiet nor the node's own probes prove anything.
    let own = || node.get(node.at(V4, web.health_port()), "/").ok();
    wait_for("the health port", own, Option::is_some);
    until_held_by(pod, "--drain-unprobed-wait", || ());
    assert_eq!(probe(&site, &web), 503);
    until_held_by(pod, &format!("{} has not seen", client.ip(V4)), || ());

    for to in [web.load_balancer(V6), node.at(V4, web.node_port())] {
        until_held_by(pod, "new connections still arrive", || {
            probe(&site, &web);
            assert_eq!(client.probe(Protocol::Tcp, to).pod(), Some("one"));
        });
        let outcome = || {
            probe(&site, &web);
            // These go to the ready endpoint.
            assert_eq!(node.probe(Protocol::Tcp, to).pod(), Some("far"));
            hook(pod, "25ms")["outcome"].clone()
        };
        wait_for_eq("the outcome", outcome, "drained");
    }
    tables.assert_in_force(node);
    wait_for_value(node, "sluice_repairs_total", 0);
}

#[test]
fn a_passing_health_port_holds_and_so_does_a_short_history() {
    let site = Site::new();
    let [pod, other, far] = &site.pods;
    let web = Service::new("web", 1).external_local().port("admin", Protocol::Tcp, 81, 8081);
    site.manifests.apply_service(&web, &[ending(pod), far.ready()]);
    let _proxy = site.start(&[GATE, "--drain-unprobed-wait=1h"]);
    until_held_by(pod, "has not run long enough", || assert_eq!(probe(&site, &web), 503));

    let mut admin_only = web.slice("admin-only", V4, &[other.ready()]);
    admin_only["ports"].as_array_mut().unwrap().retain(|port| port["name"] == "admin");
    site.apply(&[admin_only]);
    until_held_by(pod, "its health port passes", || assert_eq!(probe(&site, &web), 200));
}

#[test]
fn where_nothing_probes_it_waits_a_fixed_period_and_for_quiet() {
    let site = Site::new();
    let (node, [pod, other, far]) = (site.node(), &site.pods);
    let web = Service::new("web", 1).internal_local();
    site.manifests.apply_service(&web, &[ending(pod), far.ready()]);
    let _proxy = site.start(&[GATE, "--drain-unprobed-wait=300ms"]);
    let fallback =
        |policy| format!(r#"sluice_fallback_ports{{ip_family="IPv4",traffic_policy="{policy}"}}"#);
    wait_for_value(
        node,
        &fallback("Local"),
        web.object()["spec"]["ports"].as_array().unwrap().len() as _,
    );
    wait_for_value(node, &fallback("Cluster"), 0);

    let release = hook(pod, "10s");
    assert_eq!(release["outcome"], "unconfirmed");
    assert!(release["waitedSeconds"].as_f64() >= Some(0.3), "{release}");

    let traffic = other.traffic(Probe::new(Protocol::Tcp, web.cluster_ip(V6)));
    traffic.wait_for_more(1);
    let arriving = "Service default/web has a Local policy, and new connections still arrive";
    wait_for_eq("the blockers", || hook(pod, "400ms")["heldBy"].clone(), json!([arriving]));
    site.apply(&web.objects(&[ending(pod), other.ready(), far.ready()]));
    assert_eq!(hook(pod, "10s")["outcome"], "drained");
    wait_for_value(node, &fallback("Local"), 0);
}

#[test]
fn late_connections_are_reported_once_an_episode() {
    let site = Site::new();
    let (node, client, [pod, _, far]) = (site.node(), &site.lab.client, &site.pods);
    let proxy = site.start(&["--late-connection-after=200ms"]);
    let (web, calm) =
        (Service::new("web", 1).external_local(), Service::new("calm", 2).external_local());
    site.lab.send_outside_traffic_to(node);
    let episodes = r#"sluice_load_balancer_episodes_total{reason="LateConnections"}"#;
    let showing = r#"sluice_load_balancer_signs{reason="LateConnections"}"#;

    for (episode, family) in (1..).zip(Family::ALL) {
        site.apply(&[&web, &calm].map(|it| it.objects(&[pod.ready(), far.ready()])).concat());
        wait_for_value(node, showing, 0);
        assert_eq!(client.probe(Protocol::Tcp, calm.load_balancer(family)).pod(), Some("one"));
        site.apply(&[&web, &calm].map(|it| it.objects(&[ending(pod), far.ready()])).concat());
        let count = || {
            probe(&site, &calm);
            node.probe(Protocol::Tcp, calm.load_balancer(family));
            client.probe(Protocol::Tcp, web.load_balancer(family));
            Scrape::of(node).value(showing)
        };
        wait_for_eq(showing, count, Some(1.0));
        wait_for_value(node, episodes, episode);
        let source = client.ip(family);
        proxy
            .wait_for_log(&format!("default/web: outside connections, such as one from {source},"));
    }
    assert!(!proxy.log().contains("default/calm: outside"));
}

#[test]
fn connections_to_a_node_that_never_passed_become_an_event() {
    let cluster = Cluster::shared();
    let (api, client, [a, b]) =
        (&cluster.control_plane.api, &cluster.lab.client, &cluster.lab.nodes);
    let (web, pod) = (cluster.service("unheeded").external_local(), b.pod("far"));
    cluster.apply(&web, &[pod.ready()]);
    assert_eq!(client.probe(Protocol::Tcp, b.at(V4, web.node_port())).pod(), Some("far"));
    let dropped = Probe::new(Protocol::Tcp, a.at(V4, web.node_port()));
    assert_eq!(client.send(dropped.timeout(Duration::from_millis(50))).pod(), None);

    let selector = format!("involvedObject.name={},reason=NonReadyRequests", web.name());
    let list = || api.get(&format!("/api/v1/events?fieldSelector={selector}"))["items"].clone();
    let events = wait_for("the Event", list, |it| !it[0].is_null());
    assert_eq!([&events[0]["type"], &events[0]["reportingInstance"]], ["Warning", a.name()]);
    let message = events[0]["message"].as_str().unwrap();
    assert!(message.contains(&client.ip(V4).to_string()) && events[1].is_null(), "{events}");
}
