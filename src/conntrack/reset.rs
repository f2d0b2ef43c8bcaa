//! Marks the connections to endpoints that are gone, so that the rules reset them.
//!
//! Deleting the entry would not do. The next packet might be dropped, leave the node untranslated,
//! or count as invalid, and its sender would go on waiting.

use std::time::{Duration, Instant};

use sluice_model::{Family, Protocol, RemovedEndpoints};
use sluice_netfilter::Error;
use sluice_netfilter::conntrack::{Connection, Filter};
use sluice_rules::DEAD_FLOW_MARK;
use tracing::{debug, warn};

use super::{Sweeper, cpu_time, describe, walk};

/// An endpoint that moves from one slice to another can be in neither for a moment.
const GRACE: Duration = Duration::from_millis(500);
/// While walks fail, older departures are forgotten, which bounds the memory.
const GIVE_UP: Duration = Duration::from_secs(60);

impl Sweeper {
    pub(super) fn reset_at(&self) -> Option<Instant> {
        self.dead.since().map(|since| (since + GRACE).max(self.resetting.ready_at()))
    }

    pub(super) fn reset(&mut self) {
        // The instance that writes now has not seen these endpoints go, so this needs no permit.
        let (now, cpu_before) = (Instant::now(), cpu_time());
        let Some(by) = now.checked_sub(GRACE) else { return };
        self.dead.postpone_listed(|name| self.store.read(|cluster| cluster.snapshot(name)), now);
        if self.dead.since().is_none_or(|since| since > by) {
            return;
        }
        let families = Vec::from_iter(Family::BOTH.into_iter().filter(|&it| self.dead.has(it)));
        let result: Result<usize, _> = families.into_iter().map(|it| self.mark(it, by)).sum();
        let cpu = cpu_time().saturating_sub(cpu_before);
        self.resetting.spend(Instant::now(), cpu, result.is_ok());
        match result {
            Ok(marked) => {
                self.dead.clear(by);
                debug!(marked, ?cpu, "marked dead connections");
            }
            Err(error) => {
                now.checked_sub(GIVE_UP).into_iter().for_each(|by| self.dead.clear(by));
                warn!("cannot mark dead connections, and will try again: {error}");
            }
        }
    }

    fn mark(&mut self, family: Family, by: Instant) -> Result<usize, Error> {
        let own = self.addresses.borrow().clone();
        let is_dead = |dead: &RemovedEndpoints, flow: &_| {
            describe(flow).is_some_and(|it| dead.is_dead(&it, &own, by))
        };
        let (family, protocol) = (Some(walk::family(family)), Some(Protocol::Tcp.number()));
        let (mut editor, mut marked) = (Connection::open()?, 0);
        Connection::open()?.list(Filter { family, protocol, only_unanswered: false }, |flow| {
            if flow.open && is_dead(&self.dead, flow) {
                // Since it was listed, its endpoint may have come back.
                self.catch_up();
                if is_dead(&self.dead, flow) {
                    marked += usize::from(editor.mark(flow, DEAD_FLOW_MARK)?);
                }
            }
            Ok(())
        })?;
        Ok(marked)
    }
}
