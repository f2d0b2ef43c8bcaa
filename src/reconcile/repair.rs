//! When to audit the tables, and when to read them back. It reads no clock.

use std::time::{Duration, Instant};

use sluice_model::Backoff;

const SHORTEST_AUDIT_PERIOD: Duration = Duration::from_millis(100);
/// So many repairs in a row are made at once. A firewall that reloads may flush several times.
const FREE_REPAIRS: u32 = 5;
const REPEATED_REPAIRS: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
/// If no further repair is needed for this long, the next is made at once again.
const STREAK_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct RepairSchedule {
    last_audit: Option<Instant>,
    last_repair: Option<Instant>,
    /// How many repairs have followed one another within the [`STREAK_TIMEOUT`].
    streak: u32,
    backoff: Backoff,
}

impl RepairSchedule {
    pub(super) fn new() -> Self {
        Self { last_audit: None, last_repair: None, streak: 0, backoff: REPEATED_REPAIRS }
    }

    pub(super) fn audit_at(&self, now: Instant, period: Duration) -> Option<Instant> {
        let period = period.max(SHORTEST_AUDIT_PERIOD);
        self.last_audit.map_or(Some(now), |last| last.checked_add(period))
    }

    pub(super) fn audited(&mut self, now: Instant) {
        self.last_audit = Some(now);
    }

    pub(super) fn repair_at(&self, now: Instant) -> Instant {
        self.last_repair.map_or(now, |last| last + self.wait())
    }

    /// The tables have been read back because of drift. That costs as much if they were intact.
    pub(super) fn repaired(&mut self, now: Instant) {
        let in_a_row =
            self.last_repair.replace(now).is_some_and(|last| now - last < STREAK_TIMEOUT);
        self.streak = if in_a_row { self.streak.saturating_add(1) } else { 1 };
        match self.streak < FREE_REPAIRS {
            true => self.backoff.reset(),
            false => _ = self.backoff.fail(),
        }
    }

    /// The least time from the last repair to the next.
    pub(super) fn wait(&self) -> Duration {
        self.backoff.wait()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_repairs_slow_down_to_a_cap_until_they_stop() {
        let (mut repairs, mut now) = (RepairSchedule::new(), Instant::now());
        let waits = Vec::from_iter((0..100).map(|_| {
            let wait = repairs.repair_at(now) - now;
            now += wait;
            repairs.repaired(now);
            wait.as_millis()
        }));
        assert_eq!(waits[..11], [0, 0, 0, 0, 0, 500, 1000, 2000, 4000, 8000, 10_000]);
        assert_eq!(waits[99], 10_000);
        repairs.repaired(now + STREAK_TIMEOUT);
        assert_eq!(repairs.wait(), Duration::ZERO);
    }
}
