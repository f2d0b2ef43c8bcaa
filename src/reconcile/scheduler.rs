//! When to sync: `--min-sync-period`, and the retries after a failure. It reads no clock.

use std::time::{Duration, Instant};

use sluice_model::Backoff;

const RETRIES: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(10));
/// An unused chain goes after one to two of these.
const GARBAGE_PERIOD: Duration = Duration::from_millis(500);
const GARBAGE_RETRIES: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(300));

/// What the sync thread is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    /// Sync, and then call [`SyncScheduler::synced`].
    Sync,
    /// Collect, and then call [`SyncScheduler::collected`].
    CollectGarbage,
    /// There is work, but it must wait until then.
    Hold(Instant),
    /// Wait for a change, at most until then, and call [`SyncScheduler::changed`] if one comes.
    AwaitChange(Option<Instant>),
}

#[derive(Debug)]
pub(super) struct SyncScheduler {
    min_period: Duration,
    has_work: bool,
    /// The next sync need not wait for `min_period`.
    is_urgent: bool,
    last_ended: Option<Instant>,
    backoff: Backoff,
    collect_at: Option<Instant>,
    garbage_backoff: Backoff,
}

impl SyncScheduler {
    pub(super) fn new(min_period: Duration) -> Self {
        Self {
            min_period,
            has_work: false,
            is_urgent: false,
            last_ended: None,
            backoff: RETRIES,
            collect_at: None,
            garbage_backoff: GARBAGE_RETRIES,
        }
    }

    pub(super) fn set_min_period(&mut self, min_period: Duration) {
        self.min_period = min_period;
    }

    pub(super) fn changed(&mut self) {
        self.has_work = true;
    }

    /// Lets the changes that wait go ahead of `--min-sync-period`, once.
    pub(super) fn hurry(&mut self) {
        (self.has_work, self.is_urgent) = (true, true);
    }

    pub(super) fn synced(&mut self, now: Instant, succeeded: bool) {
        self.last_ended = Some(now);
        (self.has_work, self.is_urgent) = (!succeeded, false);
        match succeeded {
            true => self.backoff.reset(),
            false => _ = self.backoff.fail(),
        }
    }

    pub(super) fn collected(&mut self, now: Instant, succeeded: bool) {
        match succeeded {
            true => self.garbage_backoff.reset(),
            false => self.collect_at = Some(now + self.garbage_backoff.fail()),
        }
    }

    pub(super) fn is_retrying(&self) -> bool {
        !self.backoff.wait().is_zero()
    }

    pub(super) fn next(&mut self, now: Instant, has_garbage: bool) -> Next {
        self.collect_at = has_garbage.then(|| self.collect_at.unwrap_or(now + GARBAGE_PERIOD));
        // A new change does not cut a backoff short: after a failure a sync reads the whole table.
        let period = if self.is_urgent { Duration::ZERO } else { self.min_period };
        let earliest = self.last_ended.map(|ended| ended + period.max(self.backoff.wait()));
        let sync_at = self.has_work.then(|| earliest.unwrap_or(now));
        if sync_at.is_some_and(|at| at <= now) {
            Next::Sync
        } else if self.collect_at.take_if(|at| *at <= now).is_some() {
            Next::CollectGarbage
        } else if let Some(at) = sync_at {
            Next::Hold(self.collect_at.map_or(at, |collect_at| collect_at.min(at)))
        } else {
            Next::AwaitChange(self.collect_at)
        }
    }
}

#[cfg(test)]
mod tests;
