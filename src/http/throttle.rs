//! A rate limit for warnings that every connection could cause.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Lets one warning through in each interval.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    const INTERVAL: Duration = Duration::from_secs(60);

    /// Whether to log the warning this time.
    pub(crate) fn admits(&self) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= Self::INTERVAL);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
