//! Events, as a real API server stores them from a user with kube-proxy's role.

use std::net::{SocketAddr, TcpListener};

use serde_json::{Value, json};
use sluice_lab::{ControlPlane, Family, Lab, Service, Source, wait_for, wait_for_eq};

use crate::{metrics::Scrape, support::Cluster};

/// Waits for `count` Events of a reason, which it finds as `kubectl describe` does.
#[track_caller]
pub(crate) fn wait_for_events(
    cluster: &ControlPlane,
    uid: &str,
    reason: &str,
    count: usize,
) -> Vec<Value> {
    let path = format!("/api/v1/events?fieldSelector=involvedObject.uid={uid},reason={reason}");
    let list = || cluster.api.get(&path)["items"].as_array().unwrap().clone();
    wait_for(reason, list, |events| events.len() == count)
}

pub(crate) fn uid(cluster: &ControlPlane, service: &Service) -> String {
    let stored =
        cluster.api.get(&format!("/api/v1/namespaces/default/services/{}", service.name()));
    stored["metadata"]["uid"].as_str().unwrap().into()
}

#[test]
fn what_all_nodes_see_is_one_event_however_often_it_recurs() {
    let lab = Lab::new();
    let cluster = ControlPlane::start(&lab);
    let _proxies = lab.nodes.each_ref().map(|node| node.sluice(&cluster).start());
    let wait_for_outcome = |outcome: &str, count: f64| {
        let series = format!(r#"sluice_events_total{{outcome="{outcome}"}}"#);
        let sum = || lab.nodes.iter().filter_map(|it| Scrape::of(it).value(&series)).sum::<f64>();
        wait_for_eq(&series, sum, count);
    };
    let web = Service::new(&"w".repeat(63), 1).exposed();
    let set_ranges = |ranges: Value| {
        cluster.api.patch(&web.object(), &json!({"spec": {"loadBalancerSourceRanges": ranges}}));
    };
    cluster.apply_service(&web, &[]);

    set_ranges(json!(["10.0.0.0/8"]));
    wait_for_outcome("duplicate", 1.0);
    set_ranges(json!(["10.0.0.0/8", "::/0"]));
    set_ranges(json!(["fd00::/8"]));
    wait_for_outcome("limited", 2.0);

    let events = wait_for_events(&cluster, &uid(&cluster, &web), "NoUsableSourceRange", 1);
    assert_eq!(events[0]["type"], "Warning");
    assert!(events[0]["message"].as_str().unwrap().contains("add an IPv6 range"), "{events:?}");
}

#[test]
fn in_a_large_cluster_a_node_leaves_most_events_to_others() {
    let lab = Lab::new();
    let (cluster, node) = (ControlPlane::start(&lab), &lab.nodes[0]);
    for number in lab.nodes.len()..200 {
        let metadata = json!({"name": format!("other-{number}")});
        cluster.api.create(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}));
    }
    for number in 1..=20 {
        let ranges = json!({"spec": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}});
        let closed = Service::new(&format!("closed-{number}"), number).exposed().with(ranges);
        cluster.api.apply(&closed.object());
    }

    let proxy = node.sluice(&cluster).arg("--v=4").start();
    proxy.wait_for_log("the cluster has 200 nodes");
    // Its share is one in twenty.
    let left = || Scrape::of(node).value(r#"sluice_events_total{outcome="left_to_others"}"#);
    wait_for("Events left to others", left, |&count| count >= Some(10.0));
}

#[test]
fn a_node_reports_its_own_start_and_a_health_port_that_is_taken() {
    let cluster = Cluster::shared();
    let (control_plane, node) = (&cluster.control_plane, &cluster.lab.nodes[1]);
    let started = wait_for_events(control_plane, node.name(), "Starting", 1);
    assert_eq!(started[0]["type"], "Normal");

    let web = cluster.service("squatted").external_local();
    let address = SocketAddr::new(Family::V4.unspecified(), web.health_port());
    let _squatter = node.netns().run(|| TcpListener::bind(address)).unwrap();
    cluster.apply(&web, &[]);

    let uid = uid(control_plane, &web);
    let failed = wait_for_events(control_plane, &uid, "FailedToStartServiceHealthcheck", 1);
    assert_eq!(failed[0]["type"], "Warning");
    assert_eq!(failed[0]["reportingInstance"], node.name());
}
