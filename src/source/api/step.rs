//! Which request a reflector makes next.
//!
//! After etcd has been restored from a snapshot, the API server accepts a watch from a version that
//! etcd has not reached, and sends nothing on it. So a watch that was interrupted is resumed only
//! after a check of etcd's revision. That revision may have passed ours again by then, but a restore
//! stops every API server, so a reflector that has found none running lists again in any case.

use super::failure::Failure;
use super::request::Freshness;

#[derive(Debug, PartialEq)]
pub(super) enum Step {
    List(Freshness),
    Watch { from: String },
    CheckRevision { from: String, was_server_down: bool },
}

impl Step {
    /// Follows a watch that has reached `from`, and has ended before its time.
    pub(super) fn after_interruption(from: String, failure: Option<&Failure>) -> Self {
        match failure {
            Some(Failure::Regressed { .. }) => Self::List(Freshness::Latest),
            Some(failure) if failure.needs_relist() => Self::List(Freshness::NotOlderThan(from)),
            // A whole restore fits into the time that it takes to notice silence.
            Some(Failure::Silent(_)) => Self::CheckRevision { from, was_server_down: true },
            _ => Self::CheckRevision { from, was_server_down: false },
        }
    }

    /// Follows [`Self::CheckRevision`].
    pub(super) fn after_check(
        from: String,
        was_server_down: bool,
        failure: Option<&Failure>,
    ) -> Self {
        match failure {
            None if was_server_down => Self::List(Freshness::NotOlderThan(from)),
            None => Self::Watch { from },
            Some(failure) if failure.needs_relist() => Self::List(Freshness::Latest),
            Some(failure) => {
                let was_server_down = was_server_down || failure.is_server_down();
                Self::CheckRevision { from, was_server_down }
            }
        }
    }
}

/// Fails if the server's `current` version is below the one `seen`. Only numbers can be compared.
pub(super) fn check_order(seen: &str, current: &str) -> Result<(), Failure> {
    match (seen.parse(), current.parse()) {
        (Ok(seen), Ok(current)) if current < seen => Err(Failure::Regressed { seen, current }),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sluice_model::ApiStatus;

    use super::*;

    fn refused(code: u16) -> Failure {
        Failure::Refused { status: ApiStatus { code, message: String::new() }, retry_after: None }
    }

    fn check(was_server_down: bool) -> Step {
        Step::CheckRevision { from: "200".into(), was_server_down }
    }

    #[test]
    fn only_a_lower_number_is_a_regression() {
        assert!(check_order("200", "99").is_err());
        for (seen, current) in [("200", "200"), ("99", "200"), ("200", ""), ("b", "a")] {
            assert!(check_order(seen, current).is_ok(), "{seen} {current}");
        }
    }

    #[test]
    fn an_interrupted_watch_is_never_resumed_unchecked() {
        for (failure, next) in [
            (None, check(false)),
            (Some(Failure::Closed), check(false)),
            (Some(Failure::Silent(Duration::from_secs(85))), check(true)),
            (Some(refused(410)), Step::List(Freshness::NotOlderThan("200".into()))),
            (check_order("200", "7").err(), Step::List(Freshness::Latest)),
        ] {
            assert_eq!(Step::after_interruption("200".into(), failure.as_ref()), next);
        }
    }

    #[test]
    fn a_check_leads_to_a_list_if_etcd_may_have_been_restored() {
        for (was_server_down, failure, next) in [
            (false, None, Step::Watch { from: "200".into() }),
            (true, None, Step::List(Freshness::NotOlderThan("200".into()))),
            (false, check_order("200", "7").err(), Step::List(Freshness::Latest)),
            (false, Some(refused(429)), check(false)),
            (false, Some(refused(503)), check(true)),
            (true, Some(refused(429)), check(true)),
        ] {
            assert_eq!(Step::after_check("200".into(), was_server_down, failure.as_ref()), next);
        }
    }
}
