//! How long to wait before asking a failing server again.

use std::time::Duration;

use sluice_model::Backoff;

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// Up to here an outage is probably a restart, and the server's return should be noticed quickly.
pub(super) const SHORT_OUTAGE: Duration = Duration::from_secs(30);
const SHORT_OUTAGE_CAP: Duration = Duration::from_secs(3);
const LONG_OUTAGE_CAP: Duration = Duration::from_secs(30);
/// One for a watch whose version is rejected, and one for the list that follows it.
const QUICK_RETRIES: u8 = 2;

/// The delays of one outage. They double up to a cap, and are jittered so that the nodes of a
/// cluster do not all come back together.
pub(super) struct RetryDelays {
    ceiling: Backoff,
    quick_retries: u8,
    random: fastrand::Rng,
}

impl RetryDelays {
    pub(super) fn new(random: fastrand::Rng) -> Self {
        Self {
            ceiling: Backoff::new(FIRST_DELAY, LONG_OUTAGE_CAP),
            quick_retries: QUICK_RETRIES,
            random,
        }
    }

    /// The wait after a failure, `outage` after the first. The server's `retry_after` is honoured
    /// up to half the cap, which leaves room for the jitter.
    pub(super) fn after_failure(
        &mut self,
        outage: Duration,
        retry_after: Option<Duration>,
    ) -> Duration {
        let cap = if outage < SHORT_OUTAGE { SHORT_OUTAGE_CAP } else { LONG_OUTAGE_CAP };
        let asked = retry_after.unwrap_or_default().saturating_mul(2);
        let ceiling = self.ceiling.fail_within(asked, cap);
        self.jitter(ceiling)
    }

    /// A short wait, for when the server is back but wants another request. The nodes are spread
    /// out by then. There are few of these, in case it rejects every request in that way.
    pub(super) fn quick_retry(&mut self) -> Option<Duration> {
        self.quick_retries = self.quick_retries.checked_sub(1)?;
        Some(self.jitter(FIRST_DELAY))
    }

    fn jitter(&mut self, ceiling: Duration) -> Duration {
        ceiling.mul_f64(0.5 + self.random.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests;
