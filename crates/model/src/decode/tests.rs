//! What holds for every kind, and the helpers that the other tests of decoding share.

use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};

use super::*;
use crate::Reason;

pub(super) const NODE: &str = "node-a";

pub(super) fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// If protobuf can express the object, it must give the same update, problems included.
#[track_caller]
pub(super) fn read(kind: Kind, object: &Value) -> Update {
    let update = decode_object(kind, object.to_string().as_bytes(), NODE).update;
    if let Some(message) = to_protobuf(kind, object) {
        assert_eq!(kind.protobuf_object(message.into(), NODE).0, update);
    }
    update
}

/// The fields in use. Their numbers are checked by a packet test, against a real API server.
pub(super) fn to_protobuf(kind: Kind, object: &Value) -> Option<Vec<u8>> {
    fn encode<R: Raw<T>, T>(json: &str, _: Option<T>) -> Option<Vec<u8>> {
        Some(serde_json::from_str::<R>(json).ok()?.encode_to_vec())
    }
    for_kind!(kind, encode(&object.to_string(), None::<Object>))
}

/// `base` with `patch` merged into it. A null in the patch stays a null.
pub(super) fn patched(base: Value, patch: &Value) -> Value {
    let (Value::Object(mut base), Value::Object(fields)) = (base, patch) else {
        return patch.clone();
    };
    for (key, value) in fields {
        let old = base.remove(key).unwrap_or_default();
        base.insert(key.clone(), patched(old, value));
    }
    base.into()
}

/// Each problem's message starts with the text in its place.
#[track_caller]
pub(super) fn assert_problems(update: &Update, starts: &[&str]) {
    let messages: Vec<_> = update.problems.iter().map(|problem| &problem.message).collect();
    let agree = messages.iter().zip(starts).all(|(message, start)| message.starts_with(start));
    assert!(agree && messages.len() == starts.len(), "{messages:#?} against {starts:#?}");
}

pub(super) fn service() -> Value {
    json!({
        "metadata": {"name": "web"},
        "spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 80}]},
    })
}

pub(super) fn slice() -> Value {
    json!({
        "metadata": {"name": "web-1", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv4",
        "ports": [{"port": 8080}],
        "endpoints": [{"addresses": ["10.0.0.1"]}],
    })
}

/// Services with every sort of JSON token in them, and one that cannot be read.
pub(super) fn awkward_services() -> [String; 4] {
    let noise = r#""x":[-1.5e+10,2E-3,true,false,null,{},"]},\"\\\n\u00e9\ud83d\ude00é😀"]"#;
    let spec = r#""spec":{"clusterIP":"10.96.0.1","ports":[{"port":80}]}"#;
    [
        format!(r#"{{"metadata":{{"name":"a","resourceVersion":"1"}},{noise},{spec}}}"#),
        format!(
            r#"{{"spec":{{"ports":-1.5}},{noise},"metadata":{{"name":"b","resourceVersion":"2"}}}}"#
        ),
        format!(
            r#"{{"metadata":{{"name":"\u0063","uid":"\ud83d\ude00","resourceVersion":"3"}},{spec}}}"#
        ),
        r#"{"metadata":{"name":"d","resourceVersion":"4"},"spec":{"clusterIP":"None"}}"#.into(),
    ]
}

/// `bytes` in chunks whose sizes go round `sizes`.
pub(super) fn chunks<'a>(mut bytes: &'a [u8], sizes: &[usize]) -> Vec<&'a [u8]> {
    let next = |&size: &usize| bytes.split_off(..size.min(bytes.len())).filter(|it| !it.is_empty());
    sizes.iter().cycle().map_while(next).collect()
}

#[test]
fn a_value_of_the_wrong_type_is_named_with_its_line_and_remedy() {
    for (field, message) in [
        (
            r#""ports": [{"port": "80"}]"#,
            "spec.ports[0].port cannot be read: invalid type: string \"80\", expected a whole \
             number; write it so, without quotes",
        ),
        (
            r#""ports": [{"name": 80}]"#,
            "spec.ports[0].name cannot be read: invalid type: integer `80`, expected a string; \
             put it in quotes",
        ),
        (r#""loadBalancerSourceRanges": "10.0.0.0/8""#, "spec.loadBalancerSourceRanges cannot"),
    ] {
        let json = format!("{{\"spec\": {{\n{field}}},\n\"metadata\": {{\"name\": \"web\"}}}}");
        let Decoded { update, fault_line } = decode_object(Kind::Service, json.as_bytes(), NODE);
        assert_problems(&update, &[message]);
        assert_eq!(update.key.to_string(), "Service default/web");
        assert_eq!(update.problems[0].reason, Reason::InvalidObject);
        assert_eq!((update.content, fault_line), (Content::Unreadable, Some(2)));
    }
}

#[test]
fn hostile_text_is_reported_on_one_short_line() {
    let text = format!("x\"\n}}; flush ruleset\u{1b}[2J\u{202e}{}", "é".repeat(10_000));
    let services = [
        json!({"metadata": {"name": text}}),
        json!({"metadata": {"namespace": text}}),
        json!({"metadata": {"creationTimestamp": text}}),
        json!({"spec": text}),
        json!({"spec": {"type": text}}),
        json!({"spec": {"clusterIP": text}}),
        json!({"spec": {"ports": [{"name": text, "port": 80}]}}),
        json!({"spec": {"ports": [{"port": text}]}}),
        json!({"spec": {"type": "LoadBalancer", "loadBalancerSourceRanges": [text]}}),
    ];
    let slices = [json!({"addressType": text}), json!({"endpoints": [{"addresses": [text]}]})];
    let updates = (services.iter().map(|patch| read(Kind::Service, &patched(service(), patch))))
        .chain(slices.iter().map(|patch| read(Kind::EndpointSlice, &patched(slice(), patch))));
    for update in updates {
        let [problem] = &*update.problems else { panic!("{update:?}") };
        let line = problem.to_string();
        assert!(!line.contains(['\n', '\u{1b}', '\u{202e}']), "{line}");
        assert!(problem.message.chars().count() < 300, "{line}");
    }
}
