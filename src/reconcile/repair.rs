//! When to audit the tables, and when to read them back. It reads no clock.

use std::time::{Duration, Instant};

use sluice_model::Backoff;

const SHORTEST_AUDIT_PERIOD: Duration = Duration::from_millis(100);
/// So many repairs in a row are made at once. A firewall that reloads may flush several times.
const FREE_REPAIRS: u32 = 5;
const FIGHT: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(10));
/// A repair that lasts this long ends a fight.
const PEACE: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(super) struct RepairSchedule {
    last_audit: Option<Instant>,
    last_repair: Option<Instant>,
    /// How many repairs have followed one another without peace between them.
    streak: u32,
    backoff: Backoff,
}

impl RepairSchedule {
    pub(super) fn new() -> Self {
        Self { last_audit: None, last_repair: None, streak: 0, backoff: FIGHT }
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

    /// The tables have been read back on suspicion, which costs as much if they were whole.
    pub(super) fn repaired(&mut self, now: Instant) {
        let in_a_row = self.last_repair.replace(now).is_some_and(|last| now - last < PEACE);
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
    fn a_fight_slows_down_to_a_cap_and_peace_ends_it() {
        let (mut repairs, mut now) = (RepairSchedule::new(), Instant::now());
        let waits = Vec::from_iter((0..100).map(|_| {
            let wait = repairs.repair_at(now) - now;
            now += wait;
            repairs.repaired(now);
            wait.as_millis()
        }));
        assert_eq!(waits[..11], [0, 0, 0, 0, 0, 500, 1000, 2000, 4000, 8000, 10_000]);
        assert_eq!(waits[99], 10_000);
        repairs.repaired(now + PEACE);
        assert_eq!(repairs.wait(), Duration::ZERO);
    }
}
