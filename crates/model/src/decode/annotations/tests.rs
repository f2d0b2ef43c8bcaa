use serde_json::{Value, json};

use super::TRIGGER_TIME;
use crate::decode::tests::{assert_problems, patched, read, service};
use crate::{Content, Kind, Object, Service};

const INTERVAL: &str = "service.beta.kubernetes.io/aws-load-balancer-healthcheck-interval";

/// A Service under the policy Local. No annotation may cost it its routing.
#[track_caller]
fn annotated(annotations: Value, problems: &[&str]) -> Service {
    let patch = json!({
        "metadata": {"annotations": annotations},
        "spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local"},
    });
    let update = read(Kind::Service, &patched(service(), &patch));
    assert_problems(&update, problems);
    let Content::Present(Object::Service(service)) = update.content else { panic!("{update:?}") };
    service
}

#[test]
fn a_switch_is_read_with_or_without_quotes_and_in_any_case() {
    let switches = |value: Value| {
        let both = json!({"sluice/local-overflow": value, "sluice/failover": value});
        let service = annotated(both, &[]);
        (service.local_overflow, service.declines_failover)
    };
    for on in [json!("true"), json!(true), json!("True"), json!(" TRUE ")] {
        assert_eq!(switches(on), (true, false));
    }
    for off in [json!("false"), json!(false), json!("False")] {
        assert_eq!(switches(off), (false, true));
    }
    assert_eq!(switches(Value::Null), (false, false));
}

#[test]
fn a_bad_switch_is_reported_and_keeps_its_default() {
    for value in [json!("yes"), json!(""), json!(1), json!(["true"]), json!({"a": true})] {
        let problem = "metadata.annotations[sluice/local-overflow] is skipped: ";
        assert!(!annotated(json!({"sluice/local-overflow": value}), &[problem]).local_overflow);
    }
}

#[test]
fn a_number_is_read_with_or_without_quotes() {
    for (value, number) in [(json!("1"), 1), (json!(30), 30), (json!(" 300 "), 300)] {
        let check = annotated(json!({INTERVAL: value}), &[]).health_check.unwrap();
        assert_eq!(check.aws.interval, Some(number));
    }
}

#[test]
fn a_bad_number_is_reported_and_keeps_its_default() {
    let problem = format!("metadata.annotations[{INTERVAL}] is skipped: ");
    for value in ["0", "301", "-5", "10s", "2.5", "", "99999999999999999999"] {
        let message = format!("{problem}{value:?} is not a number from 1 to 300");
        assert_eq!(annotated(json!({INTERVAL: value}), &[&message]).health_check, None);
    }
}

#[test]
fn a_key_for_a_port_must_name_a_port() {
    let port = format!("\n\u{1b}[2J{}", "é".repeat(10_000));
    let key = format!("service.beta.kubernetes.io/port_{port}_health-probe_interval");
    assert_eq!(annotated(json!({key: "x"}), &[]).health_check, None);
}

#[test]
fn other_annotations_change_nothing_whatever_they_hold() {
    let others = json!({
        "note": {"sluice/local-overflow": "true"},
        "not-sluice/local-overflow": "true",
        "aws-load-balancer-healthcheck-interval": "x",
        "service.beta.kubernetes.io/aws-load-balancer-type": ["nlb"],
        TRIGGER_TIME: 5,
    });
    assert_eq!(annotated(others, &[]), annotated(Value::Null, &[]));
}
