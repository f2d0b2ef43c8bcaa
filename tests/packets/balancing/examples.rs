//! Runs the examples of `docs/balancing.md` against a real API server.

use serde_json::{Value, json};
use sluice_lab::Family::V4;
use sluice_lab::{Endpoint, POD_PORT, Protocol, Service, Source, merge};

use super::{assert_shares, named};
use crate::support::{Cluster, patient};

/// The object in the first YAML block that has `annotation`.
fn example(annotation: &str) -> Value {
    let blocks = include_str!("../../../docs/balancing.md").split("```yaml\n").skip(1);
    let mut texts = blocks.map(|it| it.split("```").next().unwrap());
    serde_saphyr::from_str(texts.find(|it| it.contains(annotation)).expect(annotation)).unwrap()
}

/// Writes the example Service as it is, but for a name and an address that no other test has.
fn apply(cluster: &Cluster, annotation: &str, endpoints: &[Endpoint]) -> Service {
    let (mut object, service) = (example(annotation), cluster.service("example").only(V4));
    let port = &object["spec"]["ports"][0];
    let number = |field: &str| port[field].as_u64().unwrap() as u16;
    let protocol = if port["protocol"] == "UDP" { Protocol::Udp } else { Protocol::Tcp };
    let service = service.protocols(&[]).port(
        port["name"].as_str().unwrap(),
        protocol,
        number("port"),
        number("targetPort"),
    );
    let metadata = json!({"namespace": "default", "name": service.name()});
    merge(
        &mut object,
        &json!({"metadata": metadata, "spec": {"clusterIP": service.cluster_ip(V4).ip()}}),
    );
    cluster.control_plane.apply(&[service.slices(endpoints), vec![object]].concat());
    cluster.settle();
    service
}

#[test]
fn each_example_does_what_the_manual_says() {
    let cluster = Cluster::shared();
    let node = &cluster.lab.nodes[0];
    let pods = ["web-7d4b9-a", "web-7d4b9-b", "web-canary-5f6c8-a"].map(|it| node.pod(it));
    let ([a, b, canary], all) = (pods.each_ref().map(|it| it.name()), named(&pods));
    let tally =
        |web: &Service, count| node.tally(patient(Protocol::Tcp, web.cluster_ip(V4)), count);

    let web = apply(&cluster, "sluice/split", &all);
    assert_shares(&tally(&web, 2000), &[(a, 47.5), (b, 47.5), (canary, 5.0)]);

    let web = apply(&cluster, "sluice/slow-start", &all[..1]);
    cluster.set_endpoints(&web, &all[..2]);
    let ramping = tally(&web, 400);
    assert!((10..130).contains(&ramping.by_pod()[b]), "{ramping:?}");

    let web = apply(&cluster, "sluice/balance", &all);
    assert_eq!(tally(&web, 50).pods().len(), 1);

    let _media = pods[0].serve(15_000);
    let sip = apply(&cluster, "sluice/port-ranges", &all[..1]);
    let media = (sip.cluster_ip(V4).ip(), 15_000).into();
    assert_eq!(node.send(patient(Protocol::Udp, media)).pod(), Some(a));

    let web = apply(&cluster, "sluice/split", &all[..1]);
    let mut slice = example("sluice/weight");
    let labels = json!({"kubernetes.io/service-name": web.name()});
    assert_eq!(slice["ports"][0]["port"], POD_PORT);
    merge(&mut slice, &json!({"metadata": {"namespace": "default", "labels": labels}}));
    slice["endpoints"][0]["addresses"] = json!([pods[1].ip(V4)]);
    cluster.control_plane.apply(&[slice]);
    cluster.settle();
    assert_shares(&tally(&web, 800), &[(a, 25.0), (b, 75.0)]);
}
