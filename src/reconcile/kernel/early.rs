//! The tables [ahead of the first sync](crate::reconcile::early). What is known of them holds for as
//! long as nobody else may have changed them.

use std::sync::Arc;

use sluice_model::{Host, Revision};
use sluice_netfilter::Error;
use sluice_rules::{KernelTable, Unhooked};
use tracing::debug;

use super::Kernel;

pub(super) enum Early {
    Read(Vec<KernelTable>),
    Written(Unhooked),
}

impl Kernel {
    pub(crate) fn read_early(&mut self) -> Result<(), Error> {
        self.has_stayed();
        self.early = Some(Early::Read(self.read()?));
        debug!("read the tables ahead of the first sync");
        Ok(())
    }

    /// Whether the tables are absent, or have only what [`write_early`](Self::write_early) has written.
    pub(crate) fn can_write_early(&self) -> bool {
        match &self.early {
            _ if self.has_drift() => false,
            Some(Early::Read(found)) => found.iter().all(KernelTable::is_absent),
            Some(Early::Written(_)) => true,
            None => false,
        }
    }

    /// The revisions of all calls must follow each other.
    pub(crate) fn write_early(
        &mut self,
        host: &Arc<Host>,
        revisions: &[Revision],
    ) -> Result<(), Error> {
        self.audit();
        let can_write = self.can_write_early();
        let mut tables = match self.early.take().filter(|_| can_write) {
            Some(Early::Read(_)) => {
                Unhooked::create(&self.families, host, |it| self.writer.push(it))?
            }
            Some(Early::Written(tables)) if tables.host() == host => tables,
            _ => return Ok(()),
        };
        self.writer.push_many(|push| tables.update(revisions, push))?;
        self.writer.flush()?;
        self.early = Some(Early::Written(tables));
        Ok(())
    }

    pub(crate) fn discard_early_work(&mut self) {
        self.early = None;
    }

    /// What a sync under `host` finds in the kernel.
    pub(super) fn find(&mut self, host: &Arc<Host>) -> Result<Early, Error> {
        let has_stayed = self.has_stayed();
        match self.early.take().filter(|_| has_stayed) {
            Some(Early::Written(tables)) if tables.host() == host => Ok(Early::Written(tables)),
            Some(Early::Read(found)) => Ok(Early::Read(found)),
            _ => {
                self.writer.reset();
                self.read().map(Early::Read).inspect(|_| debug!("read the tables back"))
            }
        }
    }

    /// Whether nobody else can have changed the tables since the last call.
    fn has_stayed(&mut self) -> bool {
        self.audit();
        let drift = self.watch.take_drift();
        let has_stayed = drift.is_none();
        self.drift = drift.or(self.drift.take());
        has_stayed
    }
}
