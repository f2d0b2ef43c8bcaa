//! Packs steps into batches, each of which is one commit.

use std::mem;

use nix::errno::Errno;
use sluice_model::Name;
use sluice_netfilter::Error;
use sluice_netfilter::nft::{Batch, Operation, Table};
use sluice_rules::Step;

/// A batch of this size, about 1,000 elements, takes no further step. The kernel enlarges a set only
/// between commits, and until then each insertion into a set that is too full costs an interrupt.
const ENOUGH_BYTES: usize = 64 * 1024;

/// A step that is too large for one commit is cut into parts of about that size.
const OPERATIONS_PER_PART: usize = 1024;

/// A batch, and the Services that it is for.
pub(super) struct Queue {
    pub(super) batch: Batch,
    /// Where in the batch each step starts, and the Service that it is for.
    pub(super) steps: Vec<(usize, Option<Name>)>,
}

impl Queue {
    pub(super) fn new(batch: Batch) -> Self {
        Self { batch, steps: Vec::new() }
    }

    /// The Service whose operation made the last commit fail.
    pub(super) fn refused(&self) -> Option<Name> {
        let at = self.batch.refused_at()?;
        self.steps.iter().rfind(|(start, _)| *start <= at)?.1.clone()
    }

    fn try_extend(&mut self, service: Option<&Name>, operations: &[(Table, Operation)]) -> bool {
        let start = self.batch.size();
        let fits = self.batch.try_extend(operations);
        if fits && !operations.is_empty() {
            self.steps.push((start, service.cloned()));
        }
        fits
    }
}

/// Commits a queue, and leaves an empty one in its place.
pub(super) type Commit<'a> = dyn FnMut(&mut Queue) -> Result<(), Error> + 'a;

pub(super) struct Packer {
    /// Always committed before `change`.
    prepare: Queue,
    change: Queue,
    operations: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lane {
    Prepare,
    Change,
}

impl Packer {
    pub(super) fn new(new_batch: impl Fn() -> Batch) -> Self {
        Self { prepare: Queue::new(new_batch()), change: Queue::new(new_batch()), operations: 0 }
    }

    /// Queues a step, and commits what there is if that is enough.
    pub(super) fn push(&mut self, step: &Step, commit: &mut Commit<'_>) -> Result<(), Error> {
        if step.starts_commit || self.change.batch.size() >= ENOUGH_BYTES {
            self.flush(Lane::Change, commit)?;
        }
        self.operations += step.prepare.len() + step.change.len();
        self.queue(Lane::Prepare, step.service.as_ref(), &step.prepare, commit)?;
        self.queue(Lane::Change, step.service.as_ref(), &step.change, commit)
    }

    /// Commits the rest, and returns how many operations there have been since the last call.
    pub(super) fn finish(&mut self, commit: &mut Commit<'_>) -> Result<usize, Error> {
        self.flush(Lane::Change, commit)?;
        Ok(mem::take(&mut self.operations))
    }

    /// A step is split only if it is too large for a commit of its own.
    fn queue(
        &mut self,
        lane: Lane,
        service: Option<&Name>,
        operations: &[(Table, Operation)],
        commit: &mut Commit<'_>,
    ) -> Result<(), Error> {
        if self.lane(lane).try_extend(service, operations) {
            return Ok(());
        }
        let was_empty = self.lane(lane).batch.is_empty();
        self.flush(lane, commit)?;
        if !was_empty && self.lane(lane).try_extend(service, operations) {
            return Ok(());
        }
        if operations.len() == 1 {
            return Err(Errno::EMSGSIZE.into());
        }
        let mut parts = operations.chunks(OPERATIONS_PER_PART.min(operations.len() / 2));
        parts.try_for_each(|part| {
            if self.lane(lane).batch.size() >= ENOUGH_BYTES {
                self.flush(lane, commit)?;
            }
            self.queue(lane, service, part, commit)
        })
    }

    fn flush(&mut self, up_to: Lane, commit: &mut Commit<'_>) -> Result<(), Error> {
        let change = (up_to == Lane::Change).then_some(&mut self.change);
        let queues = [&mut self.prepare].into_iter().chain(change);
        queues.filter(|queue| !queue.batch.is_empty()).try_for_each(commit)
    }

    fn lane(&mut self, lane: Lane) -> &mut Queue {
        match lane {
            Lane::Prepare => &mut self.prepare,
            Lane::Change => &mut self.change,
        }
    }
}
