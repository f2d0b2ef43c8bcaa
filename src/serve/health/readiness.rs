//! `/readyz`: whether this instance could be left alone with the node.

use std::fmt::Write;

use ::http::StatusCode;

use super::Status;
use crate::http::{self, Response};

/// In the form of the API server's `/readyz?verbose`.
pub(super) fn answer(status: &Status, is_leaving: bool) -> Response {
    let has_synced = status.last_sync.is_some();
    let checks = [
        ("lists", has_synced || status.has_listed, "the objects have not all been read"),
        ("first-sync", has_synced, "this instance has not put its rules in force"),
        ("shutdown", !is_leaving, "this instance is shutting down"),
    ];
    let mut body = String::new();
    for (name, passes, cause) in checks {
        _ = match passes {
            true => writeln!(body, "[+]{name} ok"),
            false => writeln!(body, "[-]{name} failed: {cause}"),
        };
    }
    match checks.iter().all(|(_, passes, _)| *passes) {
        true => http::text(StatusCode::OK, body + "readyz check passed\n"),
        false => http::text(StatusCode::SERVICE_UNAVAILABLE, body + "readyz check failed\n"),
    }
}
