use serde_json::{Value, json};

use super::*;
use crate::decode::tests::{NODE, assert_problems, patched, read, slice};
use crate::{Content, Update};

fn update(patch: &Value) -> Update {
    read(Kind::EndpointSlice, &patched(slice(), patch))
}

#[track_caller]
fn decoded(patch: Value, problems: &[&str]) -> Slice {
    let update = update(&patch);
    assert_problems(&update, problems);
    let Content::Present(Object::Slice(slice)) = update.content else { panic!("{update:?}") };
    slice
}

fn with_address(endpoint: Value) -> Value {
    patched(json!({"addresses": ["10.0.0.1"]}), &endpoint)
}

#[test]
fn slices_that_serve_no_proxy_are_ignored() {
    for patch in [
        json!({"addressType": "FQDN"}),
        json!({"metadata": {"labels": null}}),
        json!({"metadata": {"labels": {"kubernetes.io/service-name": ""}}}),
        json!({"metadata": {"labels": {"service.kubernetes.io/headless": ""}}}),
    ] {
        let update = update(&patch);
        assert_eq!((update.content, update.problems), (Content::Absent, vec![]), "{patch}");
    }
}

#[test]
fn a_slice_with_the_longest_name_belongs_to_the_service_in_its_label() {
    let name = format!("{}.b", "a".repeat(251));
    let found = decoded(json!({"metadata": {"name": name, "namespace": "shop"}}), &[]);
    assert_eq!(found.service.as_str(), "shop/web");
}

#[test]
fn each_nil_condition_has_its_own_default() {
    for (written, expected) in [
        (json!(null), (true, true, false)),
        (json!({"ready": null, "serving": null, "terminating": null}), (true, true, false)),
        (json!({"ready": false}), (false, true, false)),
        (json!({"serving": false, "terminating": true}), (true, false, true)),
    ] {
        let found =
            decoded(json!({"endpoints": [with_address(json!({"conditions": written}))]}), &[]);
        let Conditions { ready, serving, terminating } = found.endpoints[0].conditions;
        assert_eq!((ready, serving, terminating), expected, "{written}");
    }
}

#[test]
fn only_a_good_first_address_counts() {
    let endpoints = [
        json!(null),
        json!([]),
        json!(["010.0.0.1", "10.0.0.2"]),
        json!(["bad", "10.0.0.3"]),
        json!(["fd00::1"]),
        json!(["::ffff:10.0.0.4"]),
    ]
    .map(|addresses| json!({"addresses": addresses}));
    let found = decoded(json!({"endpoints": endpoints}), &["endpoints[3]", "endpoints[4]"]);
    let addresses: Vec<_> = found.endpoints.iter().map(|it| it.address.to_string()).collect();
    assert_eq!(addresses, ["10.0.0.1", "10.0.0.4"]);
}

#[test]
fn ports_without_a_number_are_ignored() {
    let ports = json!([{"name": "a"}, {"port": 0}, {"port": -1}, {"name": "", "port": 53}]);
    let found = decoded(json!({"ports": ports}), &["ports[2] is skipped"]);
    assert_eq!(found.ports.iter().map(|it| it.port.get()).collect::<Vec<_>>(), [53]);
}

#[test]
fn nodes_and_hints_are_reduced_to_what_this_node_needs() {
    let hints = |node, zone| json!({"forNodes": [{"name": node}], "forZones": [{"name": zone}]});
    let endpoints = [
        json!({}),
        json!({"nodeName": NODE, "hints": hints("other", "east")}),
        json!({"nodeName": "other", "hints": hints(NODE, "west")}),
        json!({"hints": hints("other", "east")}),
    ];
    let found = decoded(json!({"endpoints": endpoints.map(with_address)}), &[]);
    let places: Vec<_> =
        found.endpoints.iter().map(|it| (it.node, it.node_hint, it.zone_hint)).collect();
    let expected = [
        (Place::Unstated, Place::Unstated, None),
        (Place::Here, Place::Elsewhere, Some(0)),
        (Place::Elsewhere, Place::Here, Some(1)),
        (Place::Unstated, Place::Elsewhere, Some(0)),
    ];
    assert_eq!(places, expected);
    assert_eq!(found.zone_hints.concat(), ["east".into(), "west".into()]);
}

#[test]
fn many_bad_endpoints_make_few_reports() {
    let update = update(&json!({"endpoints": vec![json!({"addresses": ["bad"]}); 100]}));
    assert_eq!(update.problems.len(), 9);
    assert!(update.problems[8].message.starts_with("92 more values"));
}
