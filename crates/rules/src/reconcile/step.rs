//! The unit in which operations are handed to the kernel's writer.

use sluice_model::{Destination, Family, Name};
use sluice_netfilter::nft::{self, Element, Operation};

use crate::compile::elements::{Edit, FrontendElements};
use crate::layout::set::Set;
use crate::layout::table::table;

/// A group of operations. Steps must be committed in order, and may share a commit.
#[derive(Debug, Default)]
pub struct Step {
    /// The Service that the operations are for.
    pub service: Option<Name>,
    /// The operations that must be in an earlier commit than `change`. These are new sets, and
    /// new chains, which a packet in flight during a commit finds empty.
    pub prepare: Vec<(nft::Table, Operation)>,
    /// These operations are best committed together, but every state between them routes correctly.
    pub change: Vec<(nft::Table, Operation)>,
    /// The step may not share a commit with those before it.
    pub starts_commit: bool,
    /// The rules must have [claimed precedence](crate::Precedence) in an earlier commit.
    pub needs_precedence: bool,
}

impl Step {
    /// All its operations, in order.
    pub fn operations(&self) -> impl Iterator<Item = &(nft::Table, Operation)> {
        self.prepare.iter().chain(&self.change)
    }

    /// Adds the operations that change the elements of the frontend `to` from `old` to `new`.
    pub(super) fn write_frontend(
        &mut self,
        family: Family,
        to: Destination,
        old: &FrontendElements,
        new: &FrontendElements,
    ) {
        old.diff(new, to, |edit, set, element| self.edit(family, edit, set, element));
    }

    pub(super) fn edit(&mut self, family: Family, edit: Edit, set: &Set, element: Element) {
        let operation = match edit {
            Edit::Add => Operation::AddElement(set.name(), element),
            Edit::Replace => Operation::ReplaceElement(set.name(), element),
            Edit::Delete => Operation::DeleteElement(set.name(), element),
        };
        self.change.push((table(family), operation));
    }

    /// Passes the step to `emit`, unless it is empty, and clears it for the next use.
    pub(super) fn send<E>(
        &mut self,
        service: Option<&Name>,
        emit: &mut impl FnMut(&Self) -> Result<(), E>,
    ) -> Result<(), E> {
        if !(self.prepare.is_empty() && self.change.is_empty()) {
            self.service = service.cloned();
            emit(self)?;
            self.starts_commit = false;
        }
        self.prepare.clear();
        self.change.clear();
        Ok(())
    }
}
