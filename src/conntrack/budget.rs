//! When the next sweep may run, given what the last ones cost.

use std::time::{Duration, Instant};

use sluice_model::Backoff;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

/// A token bucket of CPU time, with a limit to the wait.
pub(super) struct Budget {
    /// Sweeps may take one part in so many of a core.
    parts: u32,
    /// The CPU time that they may take without a pause, after a quiet spell.
    burst: Duration,
    longest_wait: Duration,
    /// When all that was spent will have been earned.
    repaid_at: Instant,
    ready_at: Instant,
    backoff: Backoff,
}

impl Budget {
    /// For UDP and SCTP, where a wrong entry loses packets until it goes.
    pub(super) fn urgent(now: Instant) -> Self {
        Self::new(now, 200, Duration::from_millis(150), Duration::from_secs(2))
    }

    /// For TCP, where it holds up only a handshake whose retries are seconds apart.
    pub(super) fn patient(now: Instant) -> Self {
        Self::new(now, 1000, Duration::from_millis(40), Duration::from_secs(15))
    }

    /// For UDP while the drain gate waits. Anyone can ask the gate, so this too has a limit.
    pub(super) fn hurried(now: Instant) -> Self {
        Self::new(now, 20, Duration::from_millis(500), Duration::from_secs(2))
    }

    /// For dead connections, which are promised a reset within 2 s.
    pub(super) fn resetting(now: Instant) -> Self {
        Self::new(now, 200, Duration::from_millis(150), Duration::from_secs(1))
    }

    fn new(now: Instant, parts: u32, burst: Duration, longest_wait: Duration) -> Self {
        Self { parts, burst, longest_wait, repaid_at: now, ready_at: now, backoff: RETRIES }
    }

    pub(super) fn ready_at(&self) -> Instant {
        self.ready_at
    }

    /// Records a sweep that has just ended.
    pub(super) fn spend(&mut self, now: Instant, cpu: Duration, succeeded: bool) {
        let credit = self.burst * self.parts;
        let debt = self.repaid_at.saturating_duration_since(now) + cpu * self.parts;
        let debt = debt.min(credit + self.longest_wait);
        self.repaid_at = now + debt;
        self.ready_at = self.ready_at.max(now + debt.saturating_sub(credit));
        if succeeded {
            self.backoff.reset();
        } else {
            self.ready_at = self.ready_at.max(now + self.backoff.fail());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The waits, in milliseconds, between sweeps that each start as early as they may.
    fn waits(budget: &mut Budget, cpu_millis: u64, succeeded: bool, count: usize) -> Vec<u128> {
        let wait = |_| {
            let now = budget.ready_at();
            budget.spend(now, Duration::from_millis(cpu_millis), succeeded);
            (budget.ready_at() - now).as_millis()
        };
        (0..count).map(wait).collect()
    }

    #[test]
    fn a_burst_is_free_and_then_the_wait_follows_the_cost_up_to_a_limit() {
        let mut budget = Budget::patient(Instant::now());
        assert_eq!(waits(&mut budget, 10, true, 6), [0, 0, 0, 0, 10_000, 10_000]);
        assert_eq!(waits(&mut budget, 500, true, 2), [15_000, 15_000]);
        assert_eq!(waits(&mut budget, 1, true, 2), [1000, 1000]);
    }

    #[test]
    fn failures_back_off_until_a_success() {
        let mut budget = Budget::urgent(Instant::now());
        assert_eq!(waits(&mut budget, 0, false, 3), [100, 200, 400]);
        assert_eq!(waits(&mut budget, 0, false, 20).last(), Some(&30_000));
        assert_eq!(waits(&mut budget, 0, true, 1), [0]);
        assert_eq!(waits(&mut budget, 0, false, 1), [100]);
    }
}
