use serde_json::{Value, json};

use super::*;
use crate::Content;
use crate::decode::tests::{NODE, assert_problems, patched, read};

#[track_caller]
fn decoded(patch: Value) -> Node {
    let update = read(Kind::Node, &patched(json!({"metadata": {"name": NODE}}), &patch));
    let Content::Present(Object::Node(node)) = update.content else { panic!("{update:?}") };
    node
}

#[test]
fn other_nodes_are_ignored_even_if_unreadable() {
    for spec in [json!({}), json!({"taints": 1})] {
        let update = read(Kind::Node, &json!({"metadata": {"name": "other"}, "spec": spec}));
        assert_eq!((update.content, update.problems), (Content::Absent, vec![]));
    }
}

#[test]
fn internal_addresses_come_before_external_ones() {
    let addresses = [
        ("Hostname", NODE),
        ("ExternalIP", "192.0.2.1"),
        ("ExternalIP", "2001:db8::1"),
        ("InternalIP", "bad"),
        ("InternalIP", "10.0.0.1"),
        ("InternalIP", "10.0.0.2"),
    ]
    .map(|(r#type, address)| json!({"type": r#type, "address": address}));
    let expected = PerFamily { v4: "10.0.0.1".parse().ok(), v6: "2001:db8::1".parse().ok() };
    assert_eq!(decoded(json!({"status": {"addresses": addresses}})).primary_ips, expected);
}

#[test]
fn the_list_of_pod_ranges_comes_before_the_single_one() {
    for (listed, expected) in [(json!(null), "10.1.0.0/24"), (json!(["fd00::/64"]), "fd00::/64")] {
        let node = decoded(json!({"spec": {"podCIDR": "10.1.0.0/24", "podCIDRs": listed}}));
        assert_eq!(node.pod_cidrs, [expected.parse().unwrap()]);
    }
}

#[test]
fn deletion_and_the_autoscalers_taint_mean_leaving() {
    for (patch, leaving) in [
        (json!({"spec": {"taints": [{"key": "node.kubernetes.io/unschedulable"}]}}), false),
        (json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler"}]}}), true),
        (json!({"metadata": {"deletionTimestamp": "2025-01-01T00:00:00Z"}}), true),
    ] {
        assert_eq!(decoded(patch).leaving, leaving);
    }
}

#[test]
fn a_service_cidr_keeps_its_good_ranges() {
    let object = json!({"metadata": {"name": "main"}, "spec": {"cidrs": ["bad", "10.96.0.1/12"]}});
    let update = read(Kind::ServiceCidr, &object);
    assert_problems(&update, &["spec.cidrs[0] is skipped"]);
    assert_eq!(update.key.to_string(), "ServiceCIDR main");
    let ranges = vec!["10.96.0.0/12".parse().unwrap()];
    assert_eq!(update.content, Content::Present(Object::ServiceCidr(ranges)));
}
