//! When the next walk may run, given what the last ones cost.

use std::time::{Duration, Instant};

use sluice_model::Backoff;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

/// A token bucket of CPU time, with a limit to the wait.
pub(super) struct Budget {
    /// Walks may take one part in so many of a core.
    parts: u32,
    /// The CPU time that they may take without a pause, after an idle time.
    burst: Duration,
    shortest_wait: Duration,
    longest_wait: Duration,
    /// When all that was spent will have been earned.
    repaid_at: Instant,
    ready_at: Instant,
    backoff: Backoff,
}

/// One budget for each kind of walk.
pub(super) struct Budgets {
    /// For UDP and SCTP, where a stale entry loses packets until it goes. The burst covers a
    /// rollout of the DNS pods even if the table is full.
    pub(super) udp: Budget,
    /// After an ejection, and for UDP while the drain gate waits. Anyone can ask the gate, so this too
    /// has a limit.
    pub(super) awaited: Budget,
    /// For TCP, where a stale entry holds up only a handshake whose retries are seconds apart.
    pub(super) tcp: Budget,
    /// For dead connections, which are promised a reset within 2 s.
    pub(super) reset: Budget,
    /// For finding the connections to unlisted endpoints. Every rollout asks for it, and seldom are
    /// there any.
    pub(super) search: Budget,
    /// For reading those connections again, for as long as they last.
    pub(super) sample: Budget,
    /// For counting open connections, which is asked for in a loop.
    pub(super) count: Budget,
}

impl Budgets {
    pub(super) fn new(now: Instant) -> Self {
        let budget = |parts, burst_millis, longest_wait_secs| Budget {
            parts,
            burst: Duration::from_millis(burst_millis),
            shortest_wait: Duration::ZERO,
            longest_wait: Duration::from_secs(longest_wait_secs),
            repaid_at: now,
            ready_at: now,
            backoff: RETRIES,
        };
        Self {
            udp: budget(200, 2000, 2),
            awaited: budget(20, 500, 2),
            tcp: budget(1000, 40, 15),
            reset: budget(200, 150, 1),
            search: budget(2000, 50, 30),
            sample: Budget { shortest_wait: Duration::from_millis(500), ..budget(200, 150, 10) },
            count: Budget { shortest_wait: Duration::from_millis(100), ..budget(9, 0, 60) },
        }
    }
}

impl Budget {
    pub(super) fn ready_at(&self) -> Instant {
        self.ready_at
    }

    /// Records a walk that has just ended.
    pub(super) fn spend(&mut self, now: Instant, cpu: Duration, succeeded: bool) {
        let credit = self.burst * self.parts;
        let debt = self.repaid_at.saturating_duration_since(now) + cpu * self.parts;
        let debt = debt.min(credit + self.longest_wait);
        self.repaid_at = now + debt;
        self.ready_at =
            self.ready_at.max(now + debt.saturating_sub(credit).max(self.shortest_wait));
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
        let mut budget = Budgets::new(Instant::now()).tcp;
        assert_eq!(waits(&mut budget, 10, true, 6), [0, 0, 0, 0, 10_000, 10_000]);
        assert_eq!(waits(&mut budget, 500, true, 2), [15_000, 15_000]);
        assert_eq!(waits(&mut budget, 1, true, 2), [1000, 1000]);
    }

    #[test]
    fn a_udp_rollout_waits_for_no_pause_even_with_a_full_table() {
        let mut budget = Budgets::new(Instant::now()).udp;
        assert_eq!(waits(&mut budget, 300, true, 8), [0, 0, 0, 0, 0, 0, 2000, 2000]);
    }

    #[test]
    fn failures_back_off_until_a_success() {
        let mut budget = Budgets::new(Instant::now()).udp;
        assert_eq!(waits(&mut budget, 0, false, 3), [100, 200, 400]);
        assert_eq!(waits(&mut budget, 0, false, 20).last(), Some(&30_000));
        assert_eq!(waits(&mut budget, 0, true, 1), [0]);
        assert_eq!(waits(&mut budget, 0, false, 1), [100]);
    }
}
