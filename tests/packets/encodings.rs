//! Protobuf and gzip bring the same objects as plain JSON.

use std::{fmt::Debug, thread};

use serde_json::{Value, json};
use sluice_lab::{
    Api, Endpoint, Family, Lab, Population, Protocol, Service, Source, StubApi, scratch_dir,
    write_atomically,
};
use sluice_model::{
    ApiStatus, Content, Encoding, Kind, ListDecoder, Object, PeerSlices, Place, PodId, Policy,
    Schema, Update, WatchDecoder, WatchEvent,
};

use crate::support::Cluster;

/// No proxy runs on this node.
const NODE: &str = "encodings";

/// Fetches `path` in both encodings, which must decode to the same value.
#[track_caller]
fn in_both<T: Debug + PartialEq>(
    api: &Api,
    path: &str,
    decode: impl Fn(Encoding, Vec<u8>) -> T,
) -> T {
    let requests = [("application/json", Encoding::Json), (Encoding::ACCEPT, Encoding::Protobuf)];
    let replies = thread::scope(|scope| {
        let fetch = |(accept, encoding)| {
            scope.spawn(move || (api.fetch(path, &[("accept", accept)]), encoding))
        };
        requests.map(fetch).map(|fetch| fetch.join().unwrap())
    });
    let [json, protobuf] = replies.map(|(reply, encoding)| {
        assert_eq!(Encoding::of(reply.headers()["content-type"].to_str().unwrap()), encoding);
        decode(encoding, reply.into_body())
    });
    assert_eq!(protobuf, json, "{path}");
    json
}

fn path(kind: Kind, name: &str) -> String {
    let root = if kind.api_version() == "v1" { "api" } else { "apis" };
    format!("/{root}/{}/{}?fieldSelector=metadata.name={name}", kind.api_version(), kind.plural())
}

#[track_caller]
fn listed<S: Schema<Object: Debug + PartialEq>>(
    api: &Api,
    schema: S,
    name: &str,
) -> Update<S::Object> {
    let mut items = in_both(api, &path(schema.kind(), name), |encoding, body| {
        let (mut decoder, mut items) = (ListDecoder::new(schema, encoding, NODE), Vec::new());
        decoder.push(&body, &mut items).unwrap();
        decoder.finish(&mut items).unwrap().resource_version.parse::<u64>().unwrap();
        items
    });
    assert!(items.len() == 1 && items[0].problems.is_empty(), "{items:?}");
    items.remove(0)
}

#[track_caller]
fn first_event<T: Debug + PartialEq>(api: &Api, path: &str, view: fn(WatchEvent) -> T) -> T {
    in_both(api, &format!("{path}&watch=true&timeoutSeconds=2"), |encoding, body| {
        let mut decoder = WatchDecoder::new(Kind::Service, encoding, NODE);
        decoder.push(&body);
        view(decoder.next_event().unwrap().expect("an event"))
    })
}

/// A wrong field number goes unnoticed unless the field is set. So the checks take the model's
/// structs apart, and a new field does not compile until it is checked here.
#[test]
fn the_real_server_gives_the_same_objects_in_protobuf_as_in_json() {
    let cluster = Cluster::shared();
    let (api, service) = (&cluster.control_plane.api, cluster.service("encodings"));
    services_agree(api, &service);
    slices_agree(api, &service);
    nodes_agree(api);
    let cidr = listed(api, Kind::ServiceCidr, "kubernetes").content;
    assert!(
        matches!(&cidr, Content::Present(Object::ServiceCidr(it)) if it.len() == 2),
        "{cidr:?}"
    );

    let tokens = in_both(api, "/api/v1/services?limit=1", |encoding, body| {
        let mut decoder = ListDecoder::new(Kind::Service, encoding, NODE);
        decoder.push(&body, &mut Vec::new()).unwrap();
        decoder.finish(&mut Vec::new()).unwrap().continue_token.is_some()
    });
    assert!(tokens, "a first page has a token");
    let refusal = in_both(api, "/api/v1/services?fieldSelector=a=b", |encoding, body| {
        ApiStatus::decode(encoding, &body.into()).unwrap()
    });
    assert!(refusal.code == 400 && refusal.message.contains("field"), "{refusal:?}");
    // Which error this brings depends on the version of etcd.
    let future = "/api/v1/services?resourceVersion=999999999&resourceVersionMatch=NotOlderThan\
                  &sendInitialEvents=true&allowWatchBookmarks=true";
    let failure = first_event(api, future, |event| match event {
        WatchEvent::Failure(status) => (status.code, status.message.is_empty()),
        event => panic!("{event:?}"),
    });
    assert!(matches!(failure, (500 | 504, false)), "{failure:?}");
    cluster.control_plane.delete_service(&service);
}

fn services_agree(api: &Api, service: &Service) {
    let service = service.clone().external_local().internal_local().affinity(77);
    let ingress = |family, mode| json!({"ip": service.load_balancer(family).ip(), "ipMode": mode});
    let ingress = [ingress(Family::V4, "VIP"), ingress(Family::V6, "Proxy")];
    let service = service.with(json!({
        "metadata": {"annotations": {
            "note": "unused",
            "sluice/split": "a=1",
            "sluice/failover": "false",
            "sluice/local-overflow": "true\n",
            "service.beta.kubernetes.io/aws-load-balancer-healthcheck-interval": "7",
        }},
        "spec": {"loadBalancerSourceRanges": ["192.0.2.0/24"]},
        "status": {"loadBalancer": {"ingress": ingress}},
    }));
    api.apply(&service.object());

    let update = listed(api, Kind::Service, service.name());
    let Content::Present(Object::Service(sluice_model::Service {
        uid: Some(_),
        created: Some(_),
        cluster_ips,
        delegated: false,
        ports,
        external_ips,
        load_balancer_ips,
        source_ranges: Some(_),
        internal_policy: Policy::Local,
        external_policy: Policy::Local,
        affinity: Some(affinity),
        health_check_port: Some(_),
        declines_failover: true,
        local_overflow: true,
        health_check: Some(_),
        balancing: Some(_),
    })) = &update.content
    else {
        panic!("{update:?}")
    };
    assert!(cluster_ips.v4.is_some() && cluster_ips.v6.is_some());
    assert!(ports.iter().all(|port| port.node_port.is_some() && !port.name.is_empty()));
    let found = (ports.len(), external_ips.len(), load_balancer_ips.len(), affinity.get());
    assert_eq!(found, (3, 2, 1, 77));

    let event = first_event(api, &path(Kind::Service, service.name()), |event| event);
    let WatchEvent::Progress { update: Some(watched), resource_version: Some(_) } = event else {
        panic!("{event:?}")
    };
    assert_eq!(watched, update);

    let label = json!({"service.kubernetes.io/service-proxy-name": ""});
    api.patch(&service.object(), &json!({"metadata": {"labels": label}}));
    let delegated = listed(api, Kind::Service, service.name()).content;
    assert!(matches!(&delegated, Content::Present(Object::Service(it)) if it.delegated));
}

fn slices_agree(api: &Api, service: &Service) {
    let ips = ["100.64.0.1", "fd00:64::1"].map(|ip| ip.parse().unwrap());
    let endpoint = Endpoint::new(ips, NODE).with(json!({
        "conditions": {"ready": false, "serving": false, "terminating": true},
        "hints": {"forZones": [{"name": "zone-1"}], "forNodes": [{"name": NODE}]},
        "targetRef": {"kind": "Pod", "namespace": "default", "name": "pod", "uid": "pod-uid"},
    }));
    let endpoints = [endpoint.clone(), endpoint.with(json!({"conditions": {"serving": true}}))];
    let mut slices = service.slices(&endpoints);
    for slice in &mut slices {
        slice["metadata"]["annotations"] =
            json!({"endpoints.kubernetes.io/last-change-trigger-time": "2025-01-01T00:00:00Z"});
        slice["metadata"]["annotations"]["sluice/weight"] = "3".into();
    }
    slices[1]["metadata"]["labels"]["service.kubernetes.io/headless"] = "".into();
    slices.iter().for_each(|slice| api.apply(slice));
    let name = |index: usize| slices[index]["metadata"]["name"].as_str().unwrap();

    let update = listed(api, Kind::EndpointSlice, name(0));
    let Update { key: _, content, problems: _, triggered: Some(_), version: 1.. } = &update else {
        panic!("{update:?}")
    };
    let Content::Present(Object::Slice(slice)) = content else { panic!("{update:?}") };
    let sluice_model::Slice {
        service: _,
        family: _,
        ports,
        endpoints,
        zone_hints,
        local_pods,
        pod_names,
        weight,
    } = slice;
    assert_eq!((pod_names, *weight), (&sluice_model::PodNames::new([&b"pod"[..]; 2]), 3));
    assert_eq!((ports.len(), zone_hints.len(), local_pods[0].1.name.name()), (3, 1, "pod"));
    let sluice_model::Endpoint { address, pod, conditions, node, node_hint, zone_hint } =
        endpoints[0];
    assert_eq!((address, pod, zone_hint), (ips[0], PodId::new(["pod-uid"]), Some(0)));
    assert_eq!((node, node_hint), (Place::Here, Place::Here));
    assert!(!conditions.ready && !conditions.serving && conditions.terminating);

    assert_eq!(listed(api, Kind::EndpointSlice, name(1)).content, Content::Absent);
    let peers = listed(api, PeerSlices, name(1)).content;
    assert_eq!(peers, Content::Present(vec![(NODE.into(), ips[1]); 2]));
}

fn nodes_agree(api: &Api) {
    let object = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": NODE,
            "labels": {"topology.kubernetes.io/zone": "zone-1"},
            "finalizers": ["lab.invalid/hold"],
        },
        "spec": {
            "podCIDRs": ["100.64.0.0/24", "fd00:64::/64"],
            "providerID": "aws:///zone-1/i-1",
            "taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}],
        },
        "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]},
    });
    let is_leaving = || {
        let update = listed(api, Kind::Node, NODE);
        let Content::Present(Object::Node(node)) = &update.content else { panic!("{update:?}") };
        let sluice_model::Node { primary_ips, pod_cidrs, zone, provider, leaving } = node;
        assert!(primary_ips.v4.is_some() && pod_cidrs.len() == 2, "{node:?}");
        assert!(zone.is_some() && provider.is_some(), "{node:?}");
        *leaving
    };
    api.create(&object);
    assert!(is_leaving());
    api.patch(&object, &json!({"spec": {"taints": Value::Null}}));
    assert!(!is_leaving());
    api.delete(&object);
    assert!(is_leaving());
    api.patch(&object, &json!({"metadata": {"finalizers": Value::Null}}));
}

#[test]
fn a_long_list_comes_compressed_unless_the_kubeconfig_forbids_that() {
    let lab = Lab::new();
    let (api, population, web) =
        (StubApi::start(&lab), Population::new(1, 1000), Service::new("z", 1));
    api.apply(&[population.service(0), population.slice(0, 0)]);
    let pod = lab.nodes[0].pod("web");
    api.apply_service(&web, &[pod.ready()]);

    let dir = scratch_dir();
    let kubeconfig = dir.path().join("kubeconfig");
    for (node, is_disabled) in lab.nodes.iter().zip([false, true]) {
        let server = format!("http://{}", api.address());
        let config = json!({
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab"}}],
            "clusters": [{"name": "lab", "cluster": {"server": server, "disable-compression": is_disabled}}],
        });
        write_atomically(&kubeconfig, &config.to_string());
        api.apply(&[node.object()]);
        let flag = format!("--kubeconfig={}", kubeconfig.display());
        let _proxy = node.sluice_without_source().arg(flag).start();
        assert_eq!(node.probe(Protocol::Tcp, web.cluster_ip(Family::V4)).pod(), Some("web"));
        assert_eq!(api.answers("Content-Encoding: gzip"), 1, "only the first node's slices");
    }
    assert!(api.answers("application/vnd.kubernetes.protobuf") >= 8);
}
