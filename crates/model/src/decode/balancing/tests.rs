use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::decode::tests::{patched, read, seeded, service, slice};
use crate::{Content, Kind, Object};

/// The object, and the messages of its problems.
fn annotated(kind: Kind, annotations: Value) -> (Object, Vec<String>) {
    let base = if kind == Kind::Service { service() } else { slice() };
    let update = read(kind, &patched(base, &json!({"metadata": {"annotations": annotations}})));
    let Content::Present(object) = update.content else { panic!("{update:?}") };
    (object, update.problems.into_iter().map(|it| it.message).collect())
}

fn kind_of(key: &str) -> Kind {
    if key.eq_ignore_ascii_case("sluice/weight") { Kind::EndpointSlice } else { Kind::Service }
}

#[test]
fn spaces_and_letter_case_make_no_difference() {
    for (key, clean, typed) in [
        ("sluice/split", "a-=5,b=0.5", &[" B = 0.50 % , A- = 5%, ", "a-=5\r\nb=.5\n"][..]),
        ("sluice/slow-start", "90s", &[" 90 S", "1m30s", "1.5m"]),
        ("sluice/balance", "source-hash", &["Source-Hash ", "SourceHash", "source_hash"]),
        ("sluice/port-ranges", "1-9/TCP,1-1/UDP", &["1 / udp, 1 - 9", "1-9/tcp\n1/Udp\n"]),
        ("sluice/weight", "3", &[" 3 ", "03"]),
    ] {
        let kind = kind_of(key);
        let expected = annotated(kind, json!({key: clean}));
        assert!(expected.1.is_empty() && expected != annotated(kind, json!({})), "{expected:?}");
        assert_eq!(annotated(kind, json!({key.to_uppercase(): clean})), expected);
        for value in typed {
            assert_eq!(annotated(kind, json!({key: value})), expected, "{value:?}");
        }
    }
}

#[test]
fn a_bad_value_counts_as_absent_and_its_report_has_the_fault_and_an_example() {
    let many = |item: fn(u16) -> String| Vec::from_iter((1..100).map(item)).join(",");
    let (groups, ranges) = (many(|it| format!("a{it}=0")), many(|it| it.to_string()));
    for (key, value, fault) in [
        ("sluice/split", "web-canary-", "is not of the form PREFIX=PERCENT"),
        ("sluice/split", "=5", "no pod's name begins with \"\""),
        ("sluice/split", "web*=5", "no pod's name begins with \"web*\""),
        ("sluice/split", "a=5,b=nan", "is neither 0 nor a percentage"),
        ("sluice/split", "a=-1", "is neither 0 nor a percentage"),
        ("sluice/split", "a=60,b=41", "add up to 101"),
        ("sluice/split", "a=1,A=2", "is given twice"),
        ("sluice/split", &groups, "the limit of 32 groups"),
        ("sluice/slow-start", "30", "with its unit"),
        ("sluice/slow-start", "-1s", "is not a duration"),
        ("sluice/slow-start", "25h", "up to 24h"),
        ("sluice/balance", "round-robin", "use random, source-hash or flow-hash"),
        ("sluice/port-ranges", "9-8/UDP", "ends before it begins"),
        ("sluice/port-ranges", "0-8/UDP", "from 1 to 65535"),
        ("sluice/port-ranges", "1-65536", "from 1 to 65535"),
        ("sluice/port-ranges", "1-8/ICMP", "use TCP, UDP or SCTP"),
        ("sluice/port-ranges", "1-8/UDP,8-9/UDP", "1-8 and 8-9 overlap"),
        ("sluice/port-ranges", &ranges, "the limit of 64 ranges"),
        ("sluice/weight", "1.5", "from 0 to 1000"),
        ("sluice/weight", "1001", "from 0 to 1000"),
    ] {
        let (object, problems) = annotated(kind_of(key), json!({key: value}));
        assert_eq!(object, annotated(kind_of(key), json!({})).0);
        let [problem] = &problems[..] else { panic!("{value:?}: {problems:?}") };
        assert!(problem.starts_with(&format!("metadata.annotations[{key}] is skipped: ")));
        let (found, example) = problem.split_once(&format!("; for example {key}: ")).unwrap();
        assert!(found.contains(fault), "{problem}");
        assert_eq!(annotated(kind_of(key), json!({key: example.trim_matches('"')})).1, [""; 0]);
    }
}

#[test]
fn an_unknown_key_gets_the_nearest_real_one() {
    for (kind, key, hint) in [
        (Kind::Service, "sluice/slowstart", "the nearest is sluice/slow-start: \"30s\""),
        (Kind::Service, "sluice/port-range", "the nearest is sluice/port-ranges"),
        (Kind::Service, "sluice/failvoer", "the nearest is sluice/failover"),
        (Kind::Service, "sluice/weight", "move it to the EndpointSlice"),
        (Kind::EndpointSlice, "sluice/wieght", "the nearest is sluice/weight"),
        (Kind::EndpointSlice, "sluice/split", "move it to the Service"),
    ] {
        let problems = annotated(kind, json!({key: "1"})).1;
        assert!(
            matches!(&problems[..], [it] if it.contains(key) && it.contains(hint)),
            "{problems:?}"
        );
    }
}

#[test]
fn the_longest_prefix_is_tried_first() {
    let groups = split("web-=10,web-canary-=5,web-c=1").unwrap();
    assert!(groups.iter().map(|it| &*it.prefix).eq(["web-canary-", "web-c", "web-"]));
}

#[test]
fn a_service_with_too_many_frontends_is_not_hashed() {
    let ips = Vec::from_iter((0..2000).map(|it| format!("10.1.{}.{}", it / 250, it % 250)));
    let annotations = json!({"sluice/balance": "source-hash"});
    let patch = json!({"metadata": {"annotations": annotations}, "spec": {"externalIPs": ips}});
    let update = read(Kind::Service, &patched(service(), &patch));
    assert!(update.problems[0].message.contains("are 2001, and this annotation allows 2000"));
    assert!(
        matches!(update.content, Content::Present(Object::Service(it)) if it.balancing.is_none())
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_value_costs_a_service_its_routing_or_breaks_a_line(text in "[-a0-9=,/%.sé\"\n ]{0,16}") {
        let keys = ["split", "slow-start", "balance", "port-ranges", &text];
        let all = keys.into_iter().map(|key| (format!("sluice/{key}"), json!(text)));
        let (_, problems) = annotated(Kind::Service, Value::Object(all.collect()));
        prop_assert!(problems.iter().all(|it| !it.contains('\n')), "{problems:?}");
    }
}
