//! Waiting for a condition.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// How long a wait lasts before it fails. It is generous, because only a failing test pays it.
pub const DEADLINE: Duration = Duration::from_secs(30);

/// Calls `observe` until `accept` takes its value, and returns that value. After [`DEADLINE`] it
/// panics with `what` and the last value seen.
#[track_caller]
pub fn wait_for<T: Debug>(
    what: &str,
    observe: impl FnMut() -> T,
    accept: impl Fn(&T) -> bool,
) -> T {
    wait_within(DEADLINE, what, observe, accept)
}

/// Waits until `observe` gives `expected`.
#[track_caller]
pub fn wait_for_eq<T: Debug + PartialEq<E>, E: Debug>(
    what: &str,
    observe: impl FnMut() -> T,
    expected: E,
) {
    wait_for(&format!("{what} to be {expected:?}"), observe, |seen| *seen == expected);
}

/// [`wait_for`] with a limit of its own.
#[track_caller]
pub fn wait_within<T: Debug>(
    limit: Duration,
    what: &str,
    mut observe: impl FnMut() -> T,
    accept: impl Fn(&T) -> bool,
) -> T {
    let started = Instant::now();
    loop {
        let late = started.elapsed() >= limit;
        let seen = observe();
        if accept(&seen) {
            return seen;
        }
        assert!(!late, "waited {limit:?} for {what}; last saw {seen:?}");
        let (shortest, longest) = (Duration::from_millis(2), Duration::from_millis(100));
        thread::sleep((started.elapsed() / 10).clamp(shortest, longest));
    }
}
