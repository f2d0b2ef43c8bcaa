//! The connection attempts that wait for an endpoint, and when each is given to another.
//!
//! A repeated SYN follows its conntrack entry to the same endpoint, and no rule can delete that.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use sluice_model::FailureCause;

use crate::{Attempt, PortId};

/// So many unanswered attempts are followed at once. Others wait until their endpoint is ejected.
pub const MAX_ATTEMPTS: usize = 16_384;
/// An attempt is taken from one endpoint only once in this time, so that a handshake which is very
/// slow everywhere does complete.
const MEMORY: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(crate) struct StalledAttempts {
    /// With the port, until the attempt is due. After that only to be forgotten.
    timers: BTreeMap<(Instant, Attempt), Option<(PortId, FailureCause)>>,
    due_at: HashMap<Attempt, Instant>,
}

impl StalledAttempts {
    /// The earliest time that is given for an attempt counts.
    pub(crate) fn add(
        &mut self,
        attempt: Attempt,
        port: &PortId,
        at: Instant,
        cause: FailureCause,
    ) {
        match self.due_at.get(&attempt) {
            None if !self.is_full() => {}
            Some(&earlier) if at < earlier && self.timers[&(earlier, attempt)].is_some() => {
                self.timers.remove(&(earlier, attempt));
            }
            _ => return,
        }
        self.set(attempt, Some((port.clone(), cause)), at);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.due_at.len() >= MAX_ATTEMPTS
    }

    pub(crate) fn pop_due(&mut self, now: Instant) -> Option<(PortId, Attempt, FailureCause)> {
        while let Some(timer) = self.timers.first_entry().filter(|it| it.key().0 <= now) {
            let ((_, attempt), port) = timer.remove_entry();
            match port {
                Some((port, cause)) => {
                    self.set(attempt, None, now + MEMORY);
                    return Some((port, attempt, cause));
                }
                None => _ = self.due_at.remove(&attempt),
            }
        }
        None
    }

    pub(crate) fn next(&self) -> Option<Instant> {
        self.timers.keys().next().map(|(at, _)| *at)
    }

    fn set(&mut self, attempt: Attempt, port: Option<(PortId, FailureCause)>, at: Instant) {
        self.timers.insert((at, attempt), port);
        self.due_at.insert(attempt, at);
    }
}
