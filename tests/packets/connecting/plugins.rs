//! Credentials from an `exec` plugin or an `auth-provider`.

use std::fs;

use serde_json::{Value, json};
use sluice_lab::write_atomically;

use super::Cases;

/// A user whose plugin is a shell script. `$CREDENTIAL` is an ExecCredential with this status.
fn plugin(script: &str, status: &Value) -> Value {
    const VERSION: &str = "client.authentication.k8s.io/v1";
    let credential = json!({"apiVersion": VERSION, "kind": "ExecCredential", "status": status});
    json!({"exec": {
        "apiVersion": VERSION,
        "command": "/bin/sh",
        "args": ["-c", script],
        "env": [{"name": "CREDENTIAL", "value": credential.to_string()}],
        "interactiveMode": "Never",
        "provideClusterInfo": true,
    }})
}

const PRINT: &str = r#"printf %s "$CREDENTIAL""#;

pub(super) fn check(cases: &Cases) {
    let token = cases.user()["token"].as_str().unwrap().to_owned();
    let line = format!("{token}\n");
    let read = |file| fs::read_to_string(cases.path(file)).unwrap();
    let certificate =
        |name, key| json!({"clientCertificateData": read(name), "clientKeyData": read(key)});
    let provider = |name, config| json!({"auth-provider": {"name": name, "config": config}});
    let mut unneeded = plugin("exit 1", &Value::Null);
    unneeded["client-certificate"] = "v1.crt".into();
    unneeded["client-key"] = "v1.key".into();
    let mut untrusted = certificate("other-P-256.crt", "other-P-256.key");
    untrusted["token"] = token.clone().into();
    for (case, user) in [
        ("a plugin's token with a newline", plugin(PRINT, &json!({"token": line}))),
        ("a plugin's certificate of version 1", plugin(PRINT, &certificate("v1.crt", "v1.key"))),
        ("a plugin's token beside its certificate", plugin(PRINT, &untrusted)),
        ("a plugin beside a certificate", unneeded),
        ("a provider's token with a newline", provider("oidc", json!({"id-token": line}))),
    ] {
        cases.connects(case, cases.sluice(json!({}), user));
    }
    for (user, mention) in [
        (plugin(PRINT, &json!({"token": "hunter2\nb"})), "more than one line"),
        (plugin(PRINT, &json!({"token": ["hunter2"]})), "no ExecCredential"),
        (plugin(PRINT, &json!({})), "no token or certificate"),
        (plugin("echo hunter2; echo no network >&2; exit 3", &Value::Null), "no network"),
        (provider("azure", json!({})), "exec plugin"),
    ] {
        let error = cases.fails(mention, cases.sluice(json!({}), user), mention);
        cases.expect("no secret is quoted", !error.contains("hunter2"), &error);
    }
    check_retries(cases, &token);
}

/// The plugin fails at first, and then gives a token that the server refuses.
fn check_retries(cases: &Cases, token: &str) {
    let [output, input] = ["output", "input"].map(|file| cases.path(file));
    let script = format!(r#"printf %s "$KUBERNETES_EXEC_INFO" >{input:?}; cat {output:?}"#);
    let offer = |token| write_atomically(&output, &json!({"status": {"token": token}}).to_string());
    let proxy = cases.sluice(json!({}), plugin(&script, &Value::Null)).spawn();
    proxy.wait_for_log("check that the plugin works on this node");
    offer("revoked");
    proxy.wait_for_log("answers 401");
    offer(token);
    proxy.wait_until_healthy();
    let input: Value = serde_json::from_str(&fs::read_to_string(input).unwrap()).unwrap();
    assert_eq!(input["spec"]["cluster"]["server"], format!("https://{}", cases.cluster.address()));
}
