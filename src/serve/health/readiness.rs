//! `/readyz`: whether this instance could be left alone with the node.

use std::fmt::Write;
use std::sync::Arc;

use ::http::StatusCode;
use tokio_util::sync::CancellationToken;

use crate::http::{self, Response};
use crate::state::store::Inbox;

#[derive(Clone, Default)]
pub(crate) struct Readiness {
    pub(crate) inbox: Arc<Inbox>,
    /// Cancelled when a shutdown begins.
    pub(crate) leaving: CancellationToken,
}

impl Readiness {
    /// In the form of the API server's `/readyz?verbose`.
    pub(super) fn answer(&self, has_synced: bool) -> Response {
        let listed = has_synced || self.inbox.edit(|cluster| cluster.is_complete());
        let checks = [
            ("lists", listed, "the objects have not all been read"),
            ("first-sync", has_synced, "this instance has not put its rules in force"),
            ("shutdown", !self.leaving.is_cancelled(), "this instance is shutting down"),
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
}
