use serde_json::{Value, json};
use sluice_status::status::Status;

use super::*;
use crate::api::Output;

const NOW: &str = "2030-01-01T00:01:00Z";

fn printed(stdout: &str, stderr: &str, failure: Option<&str>) -> Reply<Status> {
    Reply::of(Output {
        stdout: stdout.into(),
        stderr: stderr.into(),
        failure: failure.map(Into::into),
    })
}

/// As the first release prints it.
fn status(node: usize) -> Value {
    json!({
        "daemon": {
            "inSync": true, "lastSync": format!("2030-01-01T00:00:{node:02}Z"),
            "refusedServices": 0, "heldGates": 0,
        },
        "services": 3, "ports": 3, "endpoints": 9,
        "onFallback": [], "withoutEndpoints": [], "problems": [],
    })
}

fn survey(answers: &[Value]) -> Survey<Status> {
    let replies = answers.iter().enumerate().map(|(index, answer)| NodeReply {
        node: format!("node-{index}"),
        pod: None,
        reply: printed(&answer.to_string(), "", None),
    });
    Survey::new(replies.collect(), Vec::new(), NOW.parse().unwrap())
}

fn fall_behind(status: &mut Value, since: &str) {
    status["daemon"]["inSync"] = false.into();
    status["daemon"]["behindSince"] = since.into();
}

#[test]
fn equal_answers_are_folded_and_the_others_are_named() {
    let mut answers = Vec::from_iter((0..50).map(status));
    fall_behind(&mut answers[7], "2030-01-01T00:00:19Z");
    answers[9]["ejected"] = json!([{
        "service": "shop/web", "port": 80, "protocol": "tcp", "address": "10.244.3.4:8080",
        "ejection": {"cause": "ofANewerVersion", "since": NOW},
    }]);
    answers[11]["ofANewerVersion"] = true.into();
    let survey = survey(&answers);
    assert_eq!(
        survey.summary,
        "48 nodes agree; node-7 is 41 s behind; node-9 has ejected 10.244.3.4"
    );
    assert_eq!(survey.exit, Exit::Bad);
    assert!(json!(survey).to_string().contains(r#""ofANewerVersion":true"#));
}

#[test]
fn a_change_under_way_is_no_failure() {
    for since in ["2030-01-01T00:00:59Z", "2030-01-01T00:02:00Z"] {
        let mut answer = status(0);
        fall_behind(&mut answer, since);
        assert_eq!(survey(&[answer]).exit, Exit::Good, "{since}");
    }
}

#[test]
fn an_unreadable_answer_fails_only_its_own_node() {
    let mut answers = Vec::from_iter((0..4).map(status));
    answers[2]["services"] = json!({"routed": 3});
    answers[3]["services"] = 4.into();
    assert_eq!(
        survey(&answers).summary,
        "2 nodes agree; node-2 reports an error; node-3 has another answer"
    );
}

#[test]
fn a_missing_program_means_kube_proxy_in_the_words_of_any_runtime() {
    let runc = r#"OCI runtime exec failed: exec: "/usr/bin/sluice": stat /usr/bin/sluice: no such file or directory"#;
    let crun = "executable file `/usr/bin/sluice` not found in $PATH";
    for reply in [printed("", "", Some(runc)), printed("", crun, Some("exit code 1"))] {
        assert!(matches!(reply, Reply::KubeProxy), "{reply:?}");
    }
    let reply = printed("", "", Some("container not found"));
    assert!(matches!(reply, Reply::Unanswered { .. }), "{reply:?}");
}

#[test]
fn an_error_is_told_from_the_usage_and_cannot_control_the_terminal() {
    let stderr = "error: unexpected argument '\x1b[2J'\n\nUsage: sluice explain\n";
    let reply = NodeReply { node: "old".into(), pod: None, reply: printed("", stderr, Some("2")) };
    let text = Survey::new(vec![reply], Vec::new(), NOW.parse().unwrap()).to_text(false);
    assert!(text.starts_with("old: unexpected argument '\u{fffd}[2J'\n"), "{text}");
}
