use std::time::Duration;

use futures_util::FutureExt;
use http_body_util::BodyExt;
use sluice_model::Node;

use super::super::status::is_eligible;
use super::Question::{Healthz, Livez};
use super::*;

const PERIOD: Duration = Duration::from_secs(30);

fn body(response: Response) -> String {
    let bytes = response.into_body().collect().now_or_never().unwrap().unwrap().to_bytes();
    String::from_utf8(bytes.into()).unwrap()
}

fn answer(question: Question, status: &Status, now: Instant) -> Response {
    node_answer(question, status, &Family::BOTH, now, "2030-01-01T00:00:09.5Z".parse().unwrap())
}

fn codes(status: &Status, now: Instant) -> [u16; 2] {
    [Healthz, Livez].map(|question| answer(question, status, now).status().as_u16())
}

fn synced(node_eligible: bool) -> Status {
    let last_sync = Some("2030-01-01T00:00:01.25Z".parse().unwrap());
    Status { sync_period: PERIOD, last_sync, node_eligible, ..Status::default() }
}

#[test]
fn a_node_without_rules_is_alive_but_gets_no_traffic() {
    let (status, now) = (Status { last_sync: None, ..synced(true) }, Instant::now());
    assert_eq!(codes(&status, now), [503, 200]);
    assert_eq!(
        body(answer(Healthz, &status, now)),
        r#"{"lastUpdated":"0001-01-01T00:00:00Z","currentTime":"2030-01-01T00:00:09.5Z","nodeEligible":true,"healthy":false,"status":{}}"#
    );
}

#[test]
fn found_rules_get_traffic_until_the_node_is_known_to_be_leaving_or_absent() {
    for (awaits_node, healthz) in [(true, 200), (false, 503)] {
        let status = Status { last_sync: None, awaits_node, ..synced(false) }.with_found_rules();
        assert_eq!(codes(&status, Instant::now()), [healthz, 200]);
    }
}

#[test]
fn both_fail_once_the_oldest_change_has_waited_two_periods() {
    let (mut status, start) = (synced(true), Instant::now());
    assert_eq!(codes(&status, start + 100 * PERIOD), [200, 200]);
    status.waiting_since = Some(start);
    assert_eq!(codes(&status, start + 2 * PERIOD - Duration::from_nanos(1)), [200, 200]);
    assert_eq!(codes(&status, start + 2 * PERIOD), [503, 503]);
    status.waiting_since = None;
    assert_eq!(codes(&status, start + 2 * PERIOD), [200, 200]);
}

#[test]
fn the_node_object_affects_only_healthz() {
    let (staying, leaving) = (Node::default(), Node { leaving: true, ..Node::default() });
    for (needs_node, node, healthz) in [
        (true, None, 503),
        (true, Some(&staying), 200),
        (true, Some(&leaving), 503),
        (false, None, 200),
        (false, Some(&leaving), 503),
    ] {
        let status = synced(is_eligible(node, needs_node));
        assert_eq!(codes(&status, Instant::now()), [healthz, 200], "{needs_node} {node:?}");
    }
}

#[test]
fn node_bodies_are_those_of_kube_proxy() {
    let family = r#"{"lastUpdated":"2030-01-01T00:00:01.25Z","healthy":true}"#;
    let rest = format!(r#""healthy":true,"status":{{"IPv4":{family},"IPv6":{family}}}"#);
    let (status, now) = (synced(false), Instant::now());
    assert_eq!(
        body(answer(Healthz, &status, now)),
        format!(
            r#"{{"lastUpdated":"2030-01-01T00:00:01.25Z","currentTime":"2030-01-01T00:00:09.5Z","nodeEligible":false,{rest}}}"#
        )
    );
    assert_eq!(
        body(answer(Livez, &status, now)),
        format!(
            r#"{{"lastUpdated":"2030-01-01T00:00:09.5Z","currentTime":"2030-01-01T00:00:09.5Z",{rest}}}"#
        )
    );
}

#[test]
fn a_service_passes_with_an_endpoint_and_a_working_proxy() {
    for (endpoints, keeps_up, code) in [(2, true, 200), (0, true, 503), (2, false, 503)] {
        let response = service_answer(&Name::new("shop", "web"), endpoints, keeps_up);
        assert_eq!(response.status(), code);
        assert_eq!(response.headers()["X-Load-Balancing-Endpoint-Weight"], endpoints.to_string());
        assert_eq!(response.headers()["Content-Type"], "application/json");
        assert_eq!(
            body(response),
            format!(
                "{{\n\t\"service\": {{\n\t\t\"namespace\": \"shop\",\n\t\t\"name\": \"web\"\n\t}},\n\
                 \t\"localEndpoints\": {endpoints},\n\t\"serviceProxyHealthy\": {keeps_up}\n}}"
            )
        );
    }
}

#[test]
fn a_name_stays_text() {
    let name = "\",\n\"localEndpoints\": 9\\";
    let text = body(service_answer(&Name::new("shop", name), 0, true));
    assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["service"]["name"], name);
}
