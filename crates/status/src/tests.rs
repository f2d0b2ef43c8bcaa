use serde_json::{from_value, json, to_value};

use crate::ToText;
use crate::doctor::{Check, Report};
use crate::explain::{Explanation, Verdict};
use crate::failover::Ejection;

#[test]
fn an_explanation_from_a_newer_node_is_read_and_printed() {
    let known = json!({
        "frontends": [],
        "noFrontend": {
            "address": "10.96.0.1:80", "protocol": "tcp", "cause": "portRange", "service": null,
            "reason": "in a range",
            "routes": [
                {"client": "pod", "verdict": "reject", "reason": "one"},
                {"client": "gateway", "verdict": "mirror", "reason": "two"},
            ],
        },
        "conflicts": [],
        "outdated": false,
    });
    let mut sent = known.clone();
    sent["noFrontend"]["newField"] = json!(1);

    let read: Explanation = from_value(sent).unwrap();
    assert_eq!(read.no_frontend.as_ref().unwrap().routes[0].verdict, Verdict::Reject);
    assert_eq!(to_value(&read).unwrap(), known);
    assert_eq!(
        read.to_text(false),
        "No frontend    10.96.0.1:80/tcp: in a range\n\
         From a pod     rejected; one\n\
         gateway        mirror; two\n"
    );
}

#[test]
fn a_report_from_a_newer_node_is_read_and_printed() {
    let sent = json!({"findings": [
        {"check": "gateways", "status": "notice", "message": "off"},
        {"check": "kernel", "status": "failure", "message": "too old", "remedy": "upgrade it"},
    ]});
    let read: Report = from_value(sent.clone()).unwrap();
    assert_eq!((read.failures(), to_value(&read).unwrap()), (1, sent));
    assert_eq!(
        Vec::from_iter(read.to_text(false).lines()),
        [
            "notice   gateways    off",
            "failure  kernel      too old",
            "                     remedy: upgrade it",
        ]
    );
}

#[test]
fn text_from_outside_cannot_control_the_terminal() {
    let hostile = "\x1b[2J\r\n";
    let report = Report { findings: vec![Check::Other(hostile.into()).warning(hostile, hostile)] };
    let route = json!({"client": hostile, "verdict": hostile, "reason": hostile});
    let explanation: Explanation = from_value(json!({"noFrontend": {
        "address": "10.96.0.1:80", "protocol": hostile, "cause": hostile, "reason": hostile,
        "routes": [route],
    }}))
    .unwrap();
    for text in [report.to_text(false), explanation.to_text(false)] {
        assert_eq!(String::from_iter(text.matches(char::is_control)), "\n\n");
    }
}

#[test]
fn an_ejection_says_why_and_until_when() {
    let text = |not_before, until| {
        let since = "2026-01-01T10:00:00.25Z";
        let sent =
            json!({"cause": "refused", "since": since, "notBefore": not_before, "until": until});
        from_value::<Ejection>(sent).unwrap().to_string()
    };
    assert_eq!(
        text(None, None),
        "refused since 2026-01-01T10:00:00Z; a trial connection is under way"
    );
    assert_eq!(
        text(Some("2026-01-01T10:00:10Z"), Some("2026-01-01T10:01:00Z")),
        "refused since 2026-01-01T10:00:00Z; has failed repeatedly, so stays out until \
         2026-01-01T10:00:10Z at least; next trial at 2026-01-01T10:01:00Z"
    );
}
