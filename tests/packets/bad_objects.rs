//! Objects that are wrong, extreme or at odds with one another hold up no other.

use serde_json::{Value, json};
use sluice_lab::{
    Family, Frontend, Lab, POD_PORT, Protocol, SERVICE_PORT, Service, Source, StubApi, wait_for,
};

use crate::{
    metrics::wait_for_value,
    support::{Cluster, Expect::Masqueraded, assert_routes, patient},
};

const UNREADABLE: &str = r#"sluice_objects_with_problems{reason="InvalidObject"}"#;
const CONFLICTS: &str = r#"sluice_objects_with_problems{reason="AddressConflict"}"#;

/// The Events of one reason, as their type and the name of their object, sorted.
fn events(api: &StubApi, reason: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let events = api.posted().into_iter().filter(|event| event["reason"] == reason);
    let mut events =
        Vec::from_iter(events.map(|it| text(&it["type"]) + " " + &text(&it["regarding"]["name"])));
    events.sort();
    events
}

#[test]
fn an_undecodable_object_is_ignored_and_reported_once() {
    let lab = Lab::new();
    serve_undecodable_objects(&lab, &StubApi::start(&lab), "spec.ports.port");
}

#[test]
fn a_server_that_knows_only_json_is_followed_in_the_same_way() {
    let lab = Lab::new();
    let api = StubApi::start(&lab);
    api.answer_in_json();
    serve_undecodable_objects(&lab, &api, "spec.ports[0].port");
}

/// A real API server would store none of these, so the stub serves them.
fn serve_undecodable_objects(lab: &Lab, api: &StubApi, bad_field: &str) {
    let node = &lab.nodes[0];
    let [old, new] = ["old", "new"].map(|name| node.pod(name));
    let [listed, spoilt, good] =
        [("listed", 1), ("spoilt", 2), ("good", 3)].map(|(name, n)| Service::new(name, n));
    let spoil = |service: &Service, ports| service.clone().with(json!({"spec": {"ports": ports}}));
    let pod = |service: &Service| {
        node.probe(Protocol::Tcp, service.cluster_ip(Family::V4)).pod().map(String::from)
    };
    api.apply(&[node.object()]);
    for service in [&spoil(&listed, json!(80)), &spoilt, &good] {
        api.apply_service(service, &[old.ready()]);
    }
    let proxy = node.sluice(api).start();
    wait_for_value(node, UNREADABLE, 1);
    let traffic = node.traffic(patient(Protocol::Tcp, spoilt.cluster_ip(Family::V4)));

    // By a watch, then bad in another way, then by a list.
    let mut slice = spoilt.slices(&[new.ready()]).remove(0);
    slice["endpoints"][0]["conditions"]["ready"] = "yes".into();
    api.apply(&[slice, spoil(&spoilt, json!([{"port": "http"}])).object()]);
    lab.settle(api, [node]);
    api.apply(&[spoil(&spoilt, json!([7])).object()]);
    lab.settle(api, [node]);
    api.expire_watches();
    api.set_endpoints(&good, &[new.ready()]);
    lab.settle(api, [node]);

    assert_eq!((pod(&good), pod(&listed)), (Some("new".into()), None));
    wait_for_value(node, UNREADABLE, 3);
    proxy.wait_for_log(&format!("Service default/spoilt: {bad_field} cannot be read"));
    proxy.wait_until_healthy();
    wait_for_value(node, r#"sluice_events_total{outcome="limited"}"#, 1);
    let sent = wait_for("Events", || events(api, "InvalidObject"), |sent| sent.len() >= 3);
    assert_eq!(sent, ["Warning listed", "Warning spoilt", "Warning spoilt-ipv4"]);
    let tally = traffic.stop();
    assert_eq!((tally.failures(), tally.pods()), (0, vec!["old"]));

    api.apply_service(&spoilt, &[new.ready()]);
    api.delete_service(&listed);
    lab.settle(api, [node]);
    assert_eq!(pod(&spoilt), Some("new".into()));
    wait_for_value(node, UNREADABLE, 0);
}

/// The real API server is the judge of what is legal.
#[test]
fn the_longest_names_work_and_stay_apart() {
    let cluster = Cluster::shared();
    let node = &cluster.lab.nodes[0];
    let namespace = "n".repeat(63);
    let metadata = json!({"name": namespace});
    let api = &cluster.control_plane.api;
    api.create(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));

    // The names differ in their last letter alone.
    let services = [('a', false), ('b', true), ('c', true)].map(|(last, sticky)| {
        let name = format!("{}{last}", "s".repeat(62));
        let mut service = cluster.service("long").protocols(&[]).exposed();
        for protocol in Protocol::ALL {
            let port = format!("{:p>63}", protocol.name().to_lowercase());
            service = service.port(&port, protocol, SERVICE_PORT, POD_PORT);
        }
        service = service.with(json!({"metadata": {"namespace": namespace, "name": name}}));
        let service = if sticky { service.affinity(86_400) } else { service };
        let pod = node.pod(&format!("long-{last}"));
        for family in Family::ALL {
            let slice_name = format!("{:e>253}", format!("{last}{}", family.pick(4, 6)));
            let mut slice = service.slice(&slice_name, family, &[pod.ready()]);
            slice["metadata"]["labels"]["kubernetes.io/service-name"] = json!(name);
            api.apply(&slice);
        }
        api.apply(&service.object());
        (service, pod)
    });
    cluster.settle();
    for (service, pod) in &services {
        assert_routes(node, service, &[(node, &Frontend::ALL, Masqueraded(&[pod]))]);
    }
}

#[test]
fn a_contested_address_goes_to_a_cluster_ip_and_then_by_age_on_every_node() {
    let lab = Lab::new();
    let (api, [a, b]) = (StubApi::start(&lab), &lab.nodes);
    api.apply(&[a.object(), b.object()]);
    let address = Service::new("owner", 1).cluster_ip(Family::V4);
    // In the order of precedence, which is not that of their names.
    let rivals = [("owner", 1, 2024), ("older", 2, 2020), ("newer", 3, 2022)];
    let rivals = rivals.map(|(name, number, year)| {
        let wanted = Vec::from_iter((name != "owner").then_some(address.ip()));
        let service = Service::new(name, number).with(json!({
            "metadata": {"creationTimestamp": format!("{year}-01-01T00:00:00Z")},
            "spec": {"externalIPs": wanted},
        }));
        (service, a.pod(name))
    });
    let assert_winner = |name: &str| {
        lab.settle(&api, &lab.nodes);
        for node in &lab.nodes {
            assert_eq!(node.tally(patient(Protocol::Tcp, address), 16).pods(), [name]);
        }
    };

    // One node sees them come one by one, the weakest first. The other finds them all in a list.
    let _early = a.sluice(&api).start();
    for (service, pod) in rivals.iter().rev() {
        api.apply_service(service, &[pod.ready()]);
        lab.settle(&api, [a]);
    }
    let _late = b.sluice(&api).start();
    assert_winner("owner");
    for (service, pod) in &rivals {
        assert_eq!(b.probe(Protocol::Tcp, service.cluster_ip(Family::V4)).pod(), Some(pod.name()));
    }
    wait_for_value(b, CONFLICTS, 2);
    let both =
        |sent: &Vec<String>| ["Warning newer", "Warning older"].map(|it| sent.contains(&it.into()));
    wait_for("Events", || events(&api, "AddressConflict"), |sent| both(sent) == [true; 2]);

    let traffic = b.traffic(patient(Protocol::Tcp, address));
    for [(winner, _), (successor, _)] in rivals.array_windows() {
        traffic.wait_for_more(10);
        api.delete(&[winner.object()]);
        assert_winner(successor.name());
    }
    traffic.wait_for_more(10);
    let tally = traffic.stop();
    assert_eq!((tally.failures(), tally.pods()), (0, vec!["newer", "older", "owner"]));
    wait_for_value(b, CONFLICTS, 0);
}
