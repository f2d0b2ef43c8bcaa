//! Packs steps into as few commits as the socket allows.

use std::time::{Duration, Instant};
use std::{mem, slice};

use sluice_netfilter::Error;
use sluice_netfilter::nft::{Batch, Connection, Operation, Table};
use sluice_rules::Step;

/// What a sync has cost.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Written {
    pub(crate) operations: usize,
    pub(crate) commits: usize,
    /// How long the CNI and the kubelet may have had to wait for nftables.
    pub(crate) longest_commit: Duration,
}

pub(super) struct Writer {
    connection: Connection,
    /// Always committed before `change`.
    prepare: Batch,
    change: Batch,
    written: Written,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    Prepare,
    Change,
}

impl Writer {
    pub(super) fn new(connection: Connection) -> Self {
        let (prepare, change) = (connection.batch(), connection.batch());
        Self { connection, prepare, change, written: Written::default() }
    }

    pub(super) fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    /// Forgets what has not been committed.
    pub(super) fn reset(&mut self) {
        (self.prepare, self.change) = (self.connection.batch(), self.connection.batch());
        self.written = Written::default();
    }

    /// Queues a step, and commits what there is if it does not fit.
    pub(super) fn push(&mut self, step: &Step) -> Result<(), Error> {
        if step.apart {
            self.commit(Lane::Change)?;
        }
        self.written.operations += step.prepare.len() + step.change.len();
        self.queue(Lane::Prepare, &step.prepare)?;
        self.queue(Lane::Change, &step.change)
    }

    /// Commits the rest.
    pub(super) fn finish(&mut self) -> Result<Written, Error> {
        self.commit(Lane::Change)?;
        Ok(mem::take(&mut self.written))
    }

    /// A step is split only if it is too large for a commit of its own.
    fn queue(&mut self, lane: Lane, operations: &[(Table, Operation)]) -> Result<(), Error> {
        if self.batch(lane).try_extend(operations) {
            return Ok(());
        }
        self.commit(lane)?;
        if self.batch(lane).try_extend(operations) {
            return Ok(());
        }
        if operations.len() == 1 {
            return Err(nix::errno::Errno::EMSGSIZE.into());
        }
        operations.iter().try_for_each(|operation| self.queue(lane, slice::from_ref(operation)))
    }

    fn commit(&mut self, up_to: Lane) -> Result<(), Error> {
        let change = (up_to == Lane::Change).then_some(&mut self.change);
        for batch in [&mut self.prepare].into_iter().chain(change) {
            self.written.commits += usize::from(!batch.is_empty());
            let started = Instant::now();
            self.connection.commit(batch)?;
            self.written.longest_commit = self.written.longest_commit.max(started.elapsed());
        }
        Ok(())
    }

    fn batch(&mut self, lane: Lane) -> &mut Batch {
        match lane {
            Lane::Prepare => &mut self.prepare,
            Lane::Change => &mut self.change,
        }
    }
}
