//! `token` and `tokenFile`.

use std::fs;

use serde_json::json;

use super::Cases;

pub(super) fn check(cases: &Cases) {
    let token = cases.user()["token"].as_str().unwrap().to_owned();
    let line = format!("{token}\n");
    for (file, content) in [("exact", &*token), ("line", &line), ("wrong", "x"), ("blank", "\n")] {
        fs::write(cases.path(file), content).unwrap();
    }
    for user in [
        json!({"tokenFile": "line"}),
        json!({"tokenFile": "exact", "token": "outdated"}),
        json!({"tokenFile": "exact", "token": ""}),
        json!({"tokenFile": "missing", "token": token}),
        json!({"tokenFile": "blank", "token": token}),
        json!({"token": line}),
        json!({"token": token, "tokenFile": "", "client-certificate": "", "client-key-data": ""}),
    ] {
        cases.connects(&user.to_string(), cases.sluice(json!({}), user));
    }
    for (user, mention) in [
        (json!({"tokenFile": "wrong", "token": token}), "401"),
        (json!({"tokenFile": "missing"}), "cannot read the token file"),
        (json!({"tokenFile": "blank"}), "is empty"),
        (json!({"token": "a\nb"}), "more than one line"),
    ] {
        cases.fails(&user.to_string(), cases.sluice(json!({}), user), mention);
    }
}
