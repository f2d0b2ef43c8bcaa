//! Packs steps into as few commits as the socket allows.

use std::time::{Duration, Instant};
use std::{mem, slice};

use sluice_model::Name;
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Batch, Connection, Operation, Table};
use sluice_rules::Step;

use super::drift::DriftMonitor;

/// For a batch of this many bytes, about 2,000 elements, the monitor pauses, so that the kernel
/// builds no notifications.
const LARGE_BATCH: usize = 128 * 1024;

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
    watch: DriftMonitor,
    /// Always committed before `change`.
    prepare: Queue,
    change: Queue,
    written: Written,
    refused: Option<Name>,
}

struct Queue {
    batch: Batch,
    /// Where in the batch each step starts, and the Service that it is for.
    steps: Vec<(usize, Option<Name>)>,
}

impl Queue {
    fn new(connection: &Connection) -> Self {
        Self { batch: connection.batch(), steps: Vec::new() }
    }

    fn try_extend(&mut self, service: Option<&Name>, operations: &[(Table, Operation)]) -> bool {
        let start = self.batch.size();
        let fits = self.batch.try_extend(operations);
        if fits && !operations.is_empty() {
            self.steps.push((start, service.cloned()));
        }
        fits
    }

    fn refused(&self) -> Option<Name> {
        let at = self.batch.refused_at()?;
        self.steps.iter().rfind(|(start, _)| *start <= at)?.1.clone()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    Prepare,
    Change,
}

impl Writer {
    pub(super) fn new(connection: Connection, watch: DriftMonitor) -> Self {
        let (prepare, change) = (Queue::new(&connection), Queue::new(&connection));
        Self { connection, watch, prepare, change, written: Written::default(), refused: None }
    }

    /// The Service whose operation made the last commit fail.
    pub(super) fn take_refused(&mut self) -> Option<Name> {
        self.refused.take()
    }

    /// How many commits have been tried since the last [`finish`](Self::finish).
    pub(super) fn commits(&self) -> usize {
        self.written.commits
    }

    pub(super) fn connection(&mut self) -> &mut Connection {
        &mut self.connection
    }

    /// Forgets what has not been committed.
    pub(super) fn reset(&mut self) {
        (self.prepare, self.change) = (Queue::new(&self.connection), Queue::new(&self.connection));
        self.refused = None;
        self.written = Written::default();
    }

    /// Queues a step, and commits what there is if it does not fit.
    pub(super) fn push(&mut self, step: &Step) -> Result<(), Error> {
        if step.starts_commit {
            self.commit(Lane::Change)?;
        }
        self.written.operations += step.prepare.len() + step.change.len();
        self.queue(Lane::Prepare, step.service.as_ref(), &step.prepare)?;
        self.queue(Lane::Change, step.service.as_ref(), &step.change)
    }

    /// Commits the rest.
    pub(super) fn finish(&mut self) -> Result<Written, Error> {
        self.commit(Lane::Change)?;
        Ok(mem::take(&mut self.written))
    }

    /// A step is split only if it is too large for a commit of its own.
    fn queue(
        &mut self,
        lane: Lane,
        service: Option<&Name>,
        operations: &[(Table, Operation)],
    ) -> Result<(), Error> {
        if self.lane(lane).try_extend(service, operations) {
            return Ok(());
        }
        self.commit(lane)?;
        if self.lane(lane).try_extend(service, operations) {
            return Ok(());
        }
        if operations.len() == 1 {
            return Err(nix::errno::Errno::EMSGSIZE.into());
        }
        operations
            .iter()
            .try_for_each(|operation| self.queue(lane, service, slice::from_ref(operation)))
    }

    fn commit(&mut self, up_to: Lane) -> Result<(), Error> {
        let change = (up_to == Lane::Change).then_some(&mut self.change);
        let queues = [&mut self.prepare].into_iter().chain(change);
        for queue in queues.filter(|queue| !queue.batch.is_empty()) {
            let is_large = queue.batch.size() >= LARGE_BATCH;
            if is_large {
                self.watch.pause_monitor();
            }
            let started = Instant::now();
            let result = self.connection.commit(&mut queue.batch);
            self.written.longest_commit = self.written.longest_commit.max(started.elapsed());
            self.written.commits += 1;
            match result {
                Ok(()) => self.watch.count_own_commit(),
                Err(_) => self.refused = queue.refused(),
            }
            queue.steps.clear();
            if is_large {
                self.watch.audit(&mut self.connection);
            }
            result?;
        }
        Ok(())
    }

    fn lane(&mut self, lane: Lane) -> &mut Queue {
        match lane {
            Lane::Prepare => &mut self.prepare,
            Lane::Change => &mut self.change,
        }
    }
}
