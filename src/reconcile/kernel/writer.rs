//! Commits steps to the kernel, and keeps account of the commits.

use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{mem, panic, thread};

use nix::errno::Errno;
use sluice_model::Name;
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Batch, Connection};
use sluice_rules::Step;

use super::drift::DriftMonitor;
use super::packer::{Packer, Queue};

/// For a batch of this many bytes, about 500 elements, the monitor pauses, so that the kernel builds
/// no notifications.
const LARGE_BATCH: usize = 32 * 1024;
/// How many batches may wait for the thread that commits them.
const MOST_WAITING: usize = 2;

/// What a sync has cost.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Written {
    pub(crate) operations: usize,
    pub(crate) commits: usize,
    /// How long the CNI and the kubelet may have had to wait for nftables.
    pub(crate) longest_commit: Duration,
}

/// Takes the steps of a sync, in order.
pub(super) type Push<'a> = dyn FnMut(&Step) -> Result<(), Error> + 'a;

pub(super) struct Writer {
    packer: Packer,
    committer: Committer,
}

struct Committer {
    connection: Connection,
    watch: DriftMonitor,
    written: Written,
    refused: Option<Name>,
}

impl Writer {
    pub(super) fn new(connection: Connection, watch: DriftMonitor) -> Self {
        let packer = Packer::new(|| connection.batch());
        let committer = Committer { connection, watch, written: Written::default(), refused: None };
        Self { packer, committer }
    }

    /// The Service whose operation made the last commit fail.
    pub(super) fn take_refused(&mut self) -> Option<Name> {
        self.committer.refused.take()
    }

    /// How many commits have been tried since the last [`finish`](Self::finish).
    pub(super) fn commits(&self) -> usize {
        self.committer.written.commits
    }

    pub(super) fn connection(&mut self) -> &mut Connection {
        &mut self.committer.connection
    }

    /// Forgets what has not been committed.
    pub(super) fn reset(&mut self) {
        self.packer = Packer::new(|| self.committer.connection.batch());
        (self.committer.written, self.committer.refused) = Default::default();
    }

    /// Queues a step, and may commit those before it.
    pub(super) fn push(&mut self, step: &Step) -> Result<(), Error> {
        self.packer.push(step, &mut |queue| self.committer.commit(queue))
    }

    /// The same for all the steps that `compile` makes. The kernel works on the thread that commits,
    /// and takes about as long as compiling does, so a second thread commits meanwhile. Nothing is
    /// committed after a failure.
    pub(super) fn push_many<T>(
        &mut self,
        compile: impl FnOnce(&mut Push<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Self { packer, committer } = self;
        let limit = committer.connection.batch().limit();
        let (full, waiting) = mpsc::sync_channel(MOST_WAITING);
        let (emptied, spare) = mpsc::channel();
        let commit_each = move || {
            waiting.into_iter().try_for_each(|mut queue| {
                committer.commit(&mut queue).map(|()| _ = emptied.send(queue))
            })
        };
        let mut pass_on = move |queue: &mut Queue| {
            let empty = spare.try_recv().unwrap_or_else(|_| Queue::new(Batch::new(limit)));
            full.send(mem::replace(queue, empty)).map_err(|_| Errno::ECANCELED.into())
        };
        thread::scope(move |scope| {
            let thread = thread::Builder::new().name("commit".into());
            let thread = thread.spawn_scoped(scope, commit_each)?;
            let compiled = compile(&mut |step| packer.push(step, &mut pass_on));
            drop(pass_on);
            thread.join().unwrap_or_else(|it| panic::resume_unwind(it)).and(compiled)
        })
    }

    /// Commits the rest.
    pub(super) fn flush(&mut self) -> Result<(), Error> {
        let operations = self.packer.finish(&mut |queue| self.committer.commit(queue))?;
        self.committer.written.operations += operations;
        Ok(())
    }

    /// The same, and returns the cost of all that was written since the last call.
    pub(super) fn finish(&mut self) -> Result<Written, Error> {
        self.flush()?;
        Ok(mem::take(&mut self.committer.written))
    }
}

impl Committer {
    fn commit(&mut self, queue: &mut Queue) -> Result<(), Error> {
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
        result
    }
}
