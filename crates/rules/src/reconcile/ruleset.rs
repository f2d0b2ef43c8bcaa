//! The tables of all families, kept in step with the plans.

use std::convert::Infallible;
use std::sync::Arc;

use sluice_model::{Destination, Family, Host, Name, Plan, Revision};
use sluice_netfilter::nft::{self, Operation};

use super::kernel_table::KernelTable;
use super::step::Step;
use super::table::{Released, Table};
use crate::layout::table::table;

/// What the kernel holds once every [`Step`] so far has been committed.
///
/// If a step fails, the ruleset no longer describes the kernel. The caller must then read the
/// kernel and take the tables over again.
#[derive(Debug)]
pub struct Ruleset {
    pub(crate) tables: Vec<Table>,
}

impl Ruleset {
    /// The ruleset for `plans` on a node that has none yet.
    pub fn new<'a>(
        families: &[Family],
        host: &Arc<Host>,
        plans: impl IntoIterator<Item = (&'a Name, &'a Arc<Plan>)>,
    ) -> Self {
        let found = families.iter().copied().map(KernelTable::absent).collect();
        let Ok(ruleset) = Self::take_over(found, host, plans, |_| Ok::<_, Infallible>(()));
        ruleset
    }

    /// Passes to `emit` the steps that lead from the tables in `found` to those for `plans`.
    /// Whatever is already correct stays untouched, and so do the clients' pins.
    pub fn take_over<'a, E>(
        found: Vec<KernelTable>,
        host: &Arc<Host>,
        plans: impl IntoIterator<Item = (&'a Name, &'a Arc<Plan>)>,
        mut emit: impl FnMut(&Step) -> Result<(), E>,
    ) -> Result<Self, E> {
        let (mut ruleset, mut step) = (Self::begin(found, host, &mut emit)?, Step::default());
        for (name, plan) in plans {
            for table in &mut ruleset.tables {
                table.put(name, None, Some(plan), &mut step);
            }
            step.send(Some(name), &mut emit)?;
        }
        ruleset.finish(&mut emit)
    }

    /// The part of a take-over that comes before the Services.
    pub(super) fn begin<E>(
        found: Vec<KernelTable>,
        host: &Arc<Host>,
        emit: &mut impl FnMut(&Step) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut step = Step::default();
        let begin = |found| Table::begin_take_over(found, host.clone(), &mut step);
        let tables = found.into_iter().map(begin).collect();
        step.send(None, emit)?;
        Ok(Self { tables })
    }

    /// The part that comes after them. It leads packets to a new table.
    pub(super) fn finish<E>(
        mut self,
        emit: &mut impl FnMut(&Step) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut step = Step::default();
        for phase in [
            Table::write_port_ranges,
            Table::remove_unclaimed,
            Table::install_fixed_chains,
            Table::rewrite_chains,
        ] {
            self.tables.iter_mut().for_each(|table| phase(table, &mut step));
            step.send(None, emit)?;
        }
        // New base chains are committed before old ones are deleted. In a single commit, a packet
        // could pass the new chain while it is still empty, and the old one after it has gone.
        step.starts_commit = true;
        self.tables.iter_mut().for_each(|table| table.finish_take_over(&mut step));
        step.send(None, emit)?;
        Ok(self)
    }

    /// Passes to `emit` the steps for these changes. No other Service is looked at.
    pub fn update<E>(
        &mut self,
        host: &Arc<Host>,
        revisions: &[Revision],
        mut emit: impl FnMut(&Step) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut step = Step::default();
        for table in self.tables.iter_mut().filter(|table| table.host != *host) {
            table.set_host(host, &mut step);
        }
        step.send(None, &mut emit)?;
        // Removals come last, so that a frontend can pass from one Service to another.
        let mut removals = Vec::new();
        for Revision { name, old, new } in revisions {
            for (index, table) in self.tables.iter_mut().enumerate() {
                let released = table.put(name, old.as_deref(), new.as_deref(), &mut step);
                removals.extend((!released.is_empty()).then_some((name, index, released)));
            }
            step.send(Some(name), &mut emit)?;
        }
        self.tables.iter_mut().for_each(|table| table.write_port_ranges(&mut step));
        step.send(None, &mut emit)?;
        // A packet in flight can still carry the ID of a range that has just been edited.
        let is_range = |it: &Released| matches!(it, Released::Frontend(to) if to.is_range());
        step.starts_commit = removals.iter().flat_map(|it| &it.2).any(is_range);
        for (name, index, released) in removals {
            released.into_iter().for_each(|it| self.tables[index].remove(name, it, &mut step));
            step.send(Some(name), &mut emit)?;
        }
        Ok(())
    }

    /// The operations, in order, that [`update`](Self::update) would write for this one Service
    /// under the node's present settings. The ruleset stays as it is, and the other Services'
    /// elements are not looked at.
    pub fn preview(&self, revision: &Revision) -> Vec<(nft::Table, Operation)> {
        let Some(first) = self.tables.first() else { return Vec::new() };
        let mut copy =
            Self { tables: self.tables.iter().map(|it| it.subset_for(revision)).collect() };
        let mut operations = Vec::new();
        let Ok(()) = copy.update(&first.host, std::slice::from_ref(revision), |step| {
            operations.extend(step.operations().cloned());
            Ok::<_, Infallible>(())
        });
        operations
    }

    /// Whether the tables have the frontend `to`, for a plan or because it is preserved.
    pub fn has_frontend(&self, to: Destination) -> bool {
        self.tables
            .iter()
            .any(|it| it.frontends.contains_key(&to) || it.preserved.contains_key(&to))
    }

    /// Whether there are chains or sets that nothing needs.
    pub fn has_garbage(&self) -> bool {
        self.tables.iter().all(|table| table.preserved.is_empty())
            && self.tables.iter().any(|table| !table.garbage.is_empty())
    }

    /// Passes to `commit` the step that removes the chains and sets that were already unused at the
    /// last call. If that fails, they stay due.
    pub fn collect_garbage<E>(
        &mut self,
        commit: impl FnOnce(&Step) -> Result<(), E>,
    ) -> Result<(), E> {
        let due = |ours: &Table| {
            let family = ours.family;
            Vec::from_iter(ours.due_garbage().map(|operation| (table(family), operation)))
        };
        commit(&Step { change: self.tables.iter().flat_map(due).collect(), ..Step::default() })?;
        self.tables.iter_mut().for_each(Table::garbage_collected);
        Ok(())
    }
}

#[cfg(test)]
mod fake;
#[cfg(test)]
mod tests;
