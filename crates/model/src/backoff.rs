//! A wait that doubles with each failure in a row. It reads no clock.

use std::time::Duration;

/// The wait before the next attempt.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    wait: Duration,
}

impl Backoff {
    /// Starts at `first`, and doubles up to `longest`.
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, wait: Duration::ZERO }
    }

    /// The wait after the last failure; zero if there has been none.
    pub fn wait(&self) -> Duration {
        self.wait
    }

    /// Counts a failure, and returns the wait after it.
    pub fn fail(&mut self) -> Duration {
        self.fail_within(Duration::ZERO, self.longest)
    }

    /// The same, with further bounds for this once. The next wait doubles the one returned.
    pub fn fail_within(&mut self, least: Duration, most: Duration) -> Duration {
        self.wait = (self.wait * 2).max(self.first).max(least).min(most).min(self.longest);
        self.wait
    }

    /// Counts a success.
    pub fn reset(&mut self) {
        self.wait = Duration::ZERO;
    }
}
