use serde_json::{Value, json};

use super::*;
use crate::decode::tests::{assert_problems, patched, read, service};
use crate::{Content, Protocol, Update};

fn update(patch: &Value) -> Update {
    read(Kind::Service, &patched(service(), patch))
}

#[track_caller]
fn decoded(patch: Value, problems: &[&str]) -> Service {
    let update = update(&patch);
    assert_problems(&update, problems);
    let Content::Present(Object::Service(service)) = update.content else { panic!("{update:?}") };
    service
}

fn joined<T: ToString>(values: impl IntoIterator<Item = T>) -> String {
    values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(" ")
}

#[test]
fn omitted_null_and_empty_fields_get_the_defaults() {
    let port = NonZeroU16::new(80).unwrap();
    let plain = Service {
        cluster_ips: PerFamily { v4: Some([10, 96, 0, 1].into()), v6: None },
        ports: [ServicePort {
            name: "".into(),
            protocol: Protocol::Tcp,
            port,
            last_port: None,
            node_port: None,
        }]
        .into(),
        ..Service::default()
    };
    for patch in [
        json!({}),
        json!({"metadata": {"creationTimestamp": null, "labels": null}, "status": null}),
        json!({"spec": {"type": "", "internalTrafficPolicy": null, "externalIPs": null}}),
        json!({"spec": {"clusterIP": null, "clusterIPs": ["010.96.0.1"]}}),
        // Left over from another type.
        json!({
            "spec": {"ports": [{"port": 80, "nodePort": 30000}], "loadBalancerSourceRanges": ["x"]},
            "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}},
        }),
    ] {
        assert_eq!(decoded(patch, &[]), plain);
    }
}

#[test]
fn services_without_an_address_are_ignored() {
    for (spec, problems) in [
        (json!({"clusterIP": "None"}), &[][..]),
        (json!({"clusterIP": null, "clusterIPs": ["None"]}), &[]),
        (json!({"type": "ExternalName"}), &[]),
        (json!({"clusterIP": ""}), &["spec.clusterIP is not set"]),
    ] {
        let update = update(&json!({"spec": spec}));
        assert_eq!(update.content, Content::Absent, "{spec}");
        assert_problems(&update, problems);
    }
}

#[test]
fn another_proxys_service_keeps_only_its_addresses() {
    for value in [json!("other"), json!(""), json!(null)] {
        let labels = json!({"service.kubernetes.io/service-proxy-name": value});
        let found = decoded(json!({"metadata": {"labels": labels}}), &[]);
        assert!(found.delegated && found.ports.is_empty() && found.cluster_ips.v4.is_some());
    }
}

#[test]
fn the_longest_legal_names_are_kept_whole() {
    let name = "a".repeat(63);
    let patch = json!({
        "metadata": {"name": name, "namespace": name},
        "spec": {"ports": [{"name": name, "port": 65535}]},
    });
    assert_eq!(update(&patch).key.name.as_str(), format!("{name}/{name}"));
    assert_eq!(*decoded(patch, &[]).ports[0].name, name);
}

#[test]
fn a_bad_name_or_cluster_ip_refuses_the_service() {
    for (patch, problem) in [
        (json!({"metadata": null}), "metadata.name is missing"),
        (json!({"metadata": {"name": "a".repeat(64)}}), "metadata.name: "),
        (json!({"metadata": {"name": "web-"}}), "metadata.name: "),
        (json!({"metadata": {"namespace": "a/b"}}), "metadata.namespace: "),
        (json!({"spec": {"clusterIP": "127.0.0.1"}}), "spec.clusterIP: 127.0.0.1 is a loopback"),
        (json!({"spec": {"clusterIPs": ["10.96.0.2"]}}), "spec.clusterIPs[0] is \"10.96.0.2\""),
    ] {
        let update = update(&patch);
        assert_eq!(update.content, Content::Unreadable, "{patch}");
        assert_problems(&update, &[problem]);
    }
}

#[test]
fn bad_addresses_are_skipped_one_by_one() {
    let spec = json!({
        "clusterIPs": ["10.96.0.1", "fd00::1", "10.96.0.2"],
        "externalIPs": ["192.0.2.2", "bad", "192.0.2.01", "::ffff:192.0.2.2"],
    });
    let found = decoded(json!({"spec": spec}), &["spec.clusterIPs[2]", "spec.externalIPs[1]"]);
    let PerFamily { v4, v6 } = found.cluster_ips;
    assert_eq!(joined(v4.into_iter().chain(v6)), "10.96.0.1 fd00::1");
    assert_eq!(joined(found.external_ips), "192.0.2.1 192.0.2.2");
}

#[test]
fn bad_and_repeated_ports_are_skipped_one_by_one() {
    let ports = json!([
        {"name": "a", "port": 53, "nodePort": 30053},
        {"name": "b", "port": 53, "nodePort": 30053, "protocol": "UDP"},
        {"name": "a", "port": 54},
        {"name": "c", "port": 53},
        {"name": "d", "port": 65536},
        {"name": "e", "port": 55, "protocol": "tcp"},
        {"name": "f", "port": 56, "nodePort": 30053},
        {"name": "g", "port": 57, "protocol": "SCTP"},
    ]);
    let problems = ["2] is", "3] is", "4] is", "5] is", "6].nodePort", "7].nodePort"]
        .map(|field| format!("spec.ports[{field}"));
    let patch = json!({"spec": {"type": "NodePort", "ports": ports}});
    let found = decoded(patch, &problems.each_ref().map(String::as_str));
    let ports = found
        .ports
        .iter()
        .map(|it| format!("{}:{}/{}:{}", it.name, it.port, it.protocol, joined(it.node_port)));
    assert_eq!(joined(ports), "a:53/tcp:30053 b:53/udp:30053 f:56/tcp: g:57/sctp:");
}

#[test]
fn only_ingress_in_vip_mode_is_routed() {
    let ingress = json!([
        {"ip": "192.0.2.1"},
        {"ip": "192.0.2.2", "ipMode": "VIP"},
        {"ip": "192.0.2.3", "ipMode": "Proxy"},
        {"hostname": "lb.example"},
        {"ip": "192.0.2.4", "ipMode": "Other"},
    ]);
    let patch =
        json!({"spec": {"type": "LoadBalancer"}, "status": {"loadBalancer": {"ingress": ingress}}});
    let found = decoded(patch, &["status.loadBalancer.ingress[4] is skipped: ipMode"]);
    assert_eq!(joined(found.load_balancer_ips), "192.0.2.1 192.0.2.2");
}

#[test]
fn source_ranges_never_fail_open() {
    const SKIPPED: &str = "spec.loadBalancerSourceRanges[0] is skipped";
    const CLOSED: &str = "spec.loadBalancerSourceRanges has no usable IPv4 range";
    for (written, kept, problems) in [
        (json!(null), None, &[][..]),
        (json!([]), None, &[]),
        (json!([" 10.1.2.3/8 "]), Some("10.0.0.0/8"), &[]),
        (json!(["bad", "10.0.0.0/8"]), Some("10.0.0.0/8"), &[SKIPPED]),
        (json!(["10.0.0.1"]), Some(""), &[SKIPPED, CLOSED]),
        (json!([""]), Some(""), &[SKIPPED, CLOSED]),
        (json!(["fd00::/8"]), Some("fd00::/8"), &[CLOSED]),
    ] {
        let patch = json!({
            "spec": {"type": "LoadBalancer", "loadBalancerSourceRanges": written},
            "status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}},
        });
        assert_eq!(decoded(patch, problems).source_ranges.map(joined).as_deref(), kept);
    }
}

#[test]
fn the_external_policy_counts_only_with_an_external_frontend() {
    for (spec, policy, health_check_port) in [
        (json!({}), Policy::Cluster, None),
        (json!({"externalIPs": ["192.0.2.1"]}), Policy::Local, None),
        (json!({"type": "NodePort", "ports": [{"port": 1, "nodePort": 2}]}), Policy::Local, None),
        (json!({"type": "LoadBalancer"}), Policy::Local, NonZeroU16::new(32000)),
        (json!({"type": "LoadBalancer", "externalTrafficPolicy": null}), Policy::Cluster, None),
    ] {
        let local = json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 32000});
        let found = decoded(json!({"spec": patched(local, &spec)}), &[]);
        assert_eq!((found.external_policy, found.health_check_port), (policy, health_check_port));
    }
}

#[test]
fn affinity_has_its_own_timeout_or_three_hours() {
    for (affinity, written, seconds, problems) in [
        ("None", json!(5), 0, &[][..]),
        ("ClientIP", json!(null), 10_800, &[]),
        ("ClientIP", json!(86_400), 86_400, &[]),
        ("ClientIP", json!(0), 10_800, &["spec.sessionAffinityConfig"]),
    ] {
        let config = json!({"clientIP": {"timeoutSeconds": written}});
        let patch = json!({"spec": {"sessionAffinity": affinity, "sessionAffinityConfig": config}});
        assert_eq!(decoded(patch, problems).affinity, NonZeroU32::new(seconds));
    }
}

#[test]
fn ports_times_addresses_are_limited() {
    let with_ports = |count: u16| {
        let ports = (1..=count).map(|port| json!({"name": format!("p{port}"), "port": port}));
        let ips = (1..500).map(|n| format!("198.18.{}.{}", n / 256, n % 256));
        json!({"spec": {"ports": Vec::from_iter(ports), "externalIPs": Vec::from_iter(ips)}})
    };
    assert_eq!(decoded(with_ports(400), &[]).ports.len(), 400);
    let refused = update(&with_ports(401));
    assert_eq!(refused.content, Content::Unreadable);
    assert!(refused.problems[0].message.contains("401 entries for each of 500 addresses"));
}
