//! New tables that are filled before all Services are known.

use std::collections::HashMap;
use std::sync::Arc;

use sluice_model::{Family, Host, Name, Plan, Revision};

use super::kernel_table::KernelTable;
use super::ruleset::Ruleset;
use super::step::Step;

/// Tables without base chains. No packet meets them, so they may lack Services, or hold one with
/// only some of its endpoints.
#[derive(Debug)]
pub struct Unhooked {
    ruleset: Ruleset,
    host: Arc<Host>,
    plans: HashMap<Name, Arc<Plan>>,
}

impl Unhooked {
    /// Passes to `emit` the steps that create the tables on a node that has none.
    pub fn create<E>(
        families: &[Family],
        host: &Arc<Host>,
        mut emit: impl FnMut(&Step) -> Result<(), E>,
    ) -> Result<Self, E> {
        let absent = families.iter().copied().map(KernelTable::absent).collect();
        let ruleset = Ruleset::begin(absent, host, &mut emit)?;
        Ok(Self { ruleset, host: host.clone(), plans: HashMap::new() })
    }

    /// What they were created for. They are of no use with other settings.
    pub fn host(&self) -> &Arc<Host> {
        &self.host
    }

    /// As [`Ruleset::update`].
    pub fn update<E>(
        &mut self,
        revisions: &[Revision],
        emit: impl FnMut(&Step) -> Result<(), E>,
    ) -> Result<(), E> {
        for Revision { name, new, .. } in revisions {
            match new {
                Some(new) => self.plans.insert(name.clone(), new.clone()),
                None => self.plans.remove(name),
            };
        }
        self.ruleset.update(&self.host, revisions, emit)
    }

    /// Passes to `emit` the steps that bring the tables to `plans`, and then add the base chains.
    pub fn hook<'a, E>(
        self,
        plans: impl IntoIterator<Item = (&'a Name, &'a Arc<Plan>)>,
        mut emit: impl FnMut(&Step) -> Result<(), E>,
    ) -> Result<Ruleset, E> {
        let Self { mut ruleset, host, plans: mut written } = self;
        let revise = |(name, new): (&Name, &Arc<Plan>)| {
            let old = written.remove(name);
            let revision =
                || Revision { name: name.clone(), old: old.clone(), new: Some(new.clone()) };
            (old.as_ref() != Some(new)).then(revision)
        };
        let mut revisions = Vec::from_iter(plans.into_iter().filter_map(revise));
        let gone =
            written.into_iter().map(|(name, old)| Revision { name, old: Some(old), new: None });
        revisions.extend(gone);
        ruleset.update(&host, &revisions, &mut emit)?;
        ruleset.finish(&mut emit)
    }
}
