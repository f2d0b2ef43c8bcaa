//! How long to wait before asking a failing server again.

use std::time::Duration;

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// Up to here an outage is probably a restart, and the server's return should be noticed quickly.
pub(super) const SHORT_OUTAGE: Duration = Duration::from_secs(30);
const SHORT_OUTAGE_CAP: Duration = Duration::from_secs(3);
const LONG_OUTAGE_CAP: Duration = Duration::from_secs(30);

/// The delays of one outage. They double up to a cap, and are jittered so that the nodes of a
/// cluster do not all come back together.
pub(super) struct Backoff {
    ceiling: Duration,
    random: fastrand::Rng,
}

impl Backoff {
    pub(super) fn new(random: fastrand::Rng) -> Self {
        Self { ceiling: FIRST_DELAY, random }
    }

    /// The wait after a failure, `outage` after the first. The server's `retry_after` is honoured
    /// up to half the cap, which leaves room for the jitter.
    pub(super) fn delay(&mut self, outage: Duration, retry_after: Option<Duration>) -> Duration {
        let cap = if outage < SHORT_OUTAGE { SHORT_OUTAGE_CAP } else { LONG_OUTAGE_CAP };
        let asked = retry_after.unwrap_or_default().saturating_mul(2);
        let ceiling = self.ceiling.max(asked).min(cap);
        self.ceiling = ceiling * 2;
        ceiling.mul_f64(0.5 + self.random.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests;
