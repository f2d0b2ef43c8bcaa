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
    /// up to the cap.
    pub(super) fn delay(&mut self, outage: Duration, retry_after: Option<Duration>) -> Duration {
        let cap = if outage < SHORT_OUTAGE { SHORT_OUTAGE_CAP } else { LONG_OUTAGE_CAP };
        let asked = retry_after.unwrap_or_default().saturating_mul(2);
        let ceiling = self.ceiling.max(asked).min(cap);
        self.ceiling = ceiling * 2;
        ceiling.mul_f64(0.5 + self.random.f64() / 2.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each delay of an outage, with the time at which it starts.
    fn outage(seed: u64) -> Vec<(Duration, Duration)> {
        let mut backoff = Backoff::new(fastrand::Rng::with_seed(seed));
        let mut now = Duration::ZERO;
        let step = |_| {
            let delay = backoff.delay(now, None);
            now += delay;
            (now - delay, delay)
        };
        (0..40).map(step).collect()
    }

    #[test]
    fn delays_grow_but_stay_short_in_a_short_outage() {
        for seed in 0..100 {
            let delays = outage(seed);
            assert!(delays[0].1 <= FIRST_DELAY);
            assert!(delays[..5].is_sorted_by_key(|(_, delay)| delay));
            for &(start, delay) in &delays {
                assert!(delay.as_secs_f64() <= if start.as_secs() < 30 { 3.0 } else { 30.0 });
            }
            assert!(delays[39].1.as_secs() >= 15);
        }
    }

    #[test]
    fn nodes_do_not_retry_in_step() {
        assert_ne!(outage(1), outage(2));
    }

    #[test]
    fn retry_after_is_honoured_up_to_the_cap() {
        let delay = |asked| {
            let mut backoff = Backoff::new(fastrand::Rng::with_seed(0));
            backoff.delay(Duration::ZERO, Some(Duration::from_secs(asked)))
        };
        assert!(delay(1) >= Duration::from_secs(1));
        assert!(delay(u64::MAX) <= SHORT_OUTAGE_CAP);
    }
}
