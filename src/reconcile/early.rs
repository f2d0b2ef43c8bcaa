//! What the sync thread does while the first lists arrive, so that the first sync has less to do.
//!
//! It reads the tables back. If there are none, it writes the Services that have arrived into new
//! tables, which no packet meets until the first sync adds their base chains.

use tracing::debug;

use super::Reconciler;

impl Reconciler {
    /// A failure costs only time, since the first sync then reads the tables itself.
    pub(super) fn work_during_lists(&mut self) {
        if let Err(error) = self.try_work_during_lists() {
            debug!("leaving the tables to the first sync: {error}");
        }
    }

    fn try_work_during_lists(&mut self) -> Result<(), sluice_netfilter::Error> {
        // Another instance's commits would outdate the reading.
        if self.lease.early_permit().is_none() {
            return Ok(());
        }
        self.kernel.read_early()?;
        while self.kernel.can_write_early()
            && let Some(changes) = self.store.take_early()
        {
            let settings = self.settings.borrow().clone();
            let revisions = self.plan(changes, &settings);
            self.backlog.add(revisions.clone());
            let Some(_permit) = self.lease.early_permit() else { break };
            self.kernel.write_early(self.planner.host(), &revisions)?;
            debug!(services = revisions.len(), "wrote Services ahead of the first sync");
        }
        Ok(())
    }
}
