//! The phases in which a table that was read from the kernel becomes the one that the plans need.

use std::collections::HashSet;
use std::mem;
use std::num::NonZeroU32;
use std::sync::Arc;

use sluice_model::Host;
use sluice_netfilter::nft::Operation;

use super::garbage::Unused;
use super::kernel_table::KernelTable;
use super::numbers;
use super::step::Step;
use super::table::{Table, count_up};
use crate::compile::elements::{Edit, FrontendElements};
use crate::compile::shared::SharedAddress;
use crate::layout::chain::Chain;
use crate::layout::dispatch::NumberKind;
use crate::layout::set::Set;
use crate::layout::table::table;

impl Table {
    /// Begins to take over `found`. The caller must then [put](Self::put) every Service.
    pub(crate) fn begin_take_over(
        mut found: KernelTable,
        host: Arc<Host>,
        step: &mut Step,
    ) -> Self {
        let family = found.family;
        let prepare = &mut step.prepare;
        if found.incompatible {
            prepare.push((table(family), Operation::DeleteTable));
        }
        if found.table.chains.is_empty() || found.table.dormant {
            prepare.push((table(family), Operation::AddTable));
        }
        // For each message, the kernel compares the names of a table's sets in their order of creation.
        let (busy, others): (Vec<_>, Vec<_>) = Set::fixed(&host).partition(Set::has_every_service);
        for set in busy.into_iter().chain(others) {
            if found.table.sets.remove(&*set.name()).is_none() {
                prepare.push((table(family), Operation::AddSet(set.declare(family))));
            }
        }
        for (set, element) in mem::take(&mut found.unrecognised) {
            step.edit(family, Edit::Delete, &set, element);
        }
        let mut ours = Self::empty(family, host);
        ours.unclaimed = found;
        (0..=u8::MAX).for_each(|it| ours.add_shared(SharedAddress::EqualOctets(it), step));
        ours.reserve_numbers();
        // The sets of source ranges stay in force until every Service has claimed its own.
        for set in Set::known(family) {
            if let Set::AllowedSources(keyed_by, length) = set
                && ours.unclaimed.table.sets.remove(&*set.name()).is_some()
            {
                ours.prefix_lengths.insert((keyed_by, length), 0);
                ours.garbage.add(Unused::Set(set.name()));
            }
        }
        let called = Chain::fixed(&ours.host).filter(Chain::is_called_by_services);
        for chain in called.chain(ours.all_source_ranges(|_| false)) {
            ours.ensure_chain(&chain, step);
        }
        ours
    }

    /// Removes the elements that no Service has claimed.
    pub(crate) fn remove_unclaimed(&mut self, step: &mut Step) {
        // A packet in flight can still carry the ID of a range that no Service has any longer.
        step.starts_commit |= self.unclaimed.frontends.keys().any(|to| to.is_range());
        self.remove_unclaimed_ranges(step);
        let KernelTable { frontends, preserved, shared, .. } = &mut self.unclaimed;
        self.preserved = frontends.extract_if(|to, _| preserved.contains(to)).collect();
        for needed in self.preserved.iter().flat_map(|(&to, elements)| elements.shared(to)) {
            if shared.remove(&needed) || self.shared.contains_key(&needed) {
                count_up(self.shared.entry(needed).or_default());
            }
        }
        for shared in mem::take(&mut self.unclaimed.shared) {
            let (set, element) = shared.element();
            step.edit(self.family, Edit::Delete, &set, element);
        }
        for (to, elements) in mem::take(&mut self.unclaimed.frontends) {
            step.write_frontend(self.family, to, &elements, &FrontendElements::default());
        }
        self.number_old_routes(step);
        self.remove_unclaimed_numbers(step);
    }

    /// A preserved frontend counts as a user of its numbers.
    fn remove_unclaimed_numbers(&mut self, step: &mut Step) {
        let mut kept = HashSet::new();
        for elements in self.preserved.values() {
            let numbers = NumberKind::ALL.into_iter().zip(elements.numbers);
            kept.extend(numbers.filter_map(|(kind, number)| Some((kind, number?))));
        }
        for (kind, numbers) in NumberKind::ALL.into_iter().zip(&mut self.numbers) {
            numbers.reserved.retain(|number| kept.contains(&(kind, number.get())));
            let shared = numbers.iter().filter(|(number, _)| kept.contains(&(kind, number.get())));
            for (number, name) in Vec::from_iter(shared.map(|(it, name)| (it, name.clone()))) {
                numbers.hold(name, number);
            }
        }
        for ((kind, name), number) in mem::take(&mut self.unclaimed.chain_numbers) {
            if let Some(number) = NonZeroU32::new(number).filter(|_| kept.contains(&(kind, number)))
            {
                self.numbers[kind as usize].hold(name, number);
            } else if let Some(element) = numbers::element(kind, number, name) {
                step.edit(self.family, Edit::Delete, &Set::Chains(kind), element);
            }
        }
    }

    /// Adds the fixed chains. A new table sees no packet before this.
    pub(crate) fn install_fixed_chains(&mut self, step: &mut Step) {
        for chain in Chain::fixed(&self.host).filter(|it| !it.is_called_by_services()) {
            self.ensure_chain(&chain, step);
        }
    }

    /// Writes the rules that differ. A packet can find a new base chain still empty during its
    /// commit, so the old ones must route until that is over.
    pub(crate) fn rewrite_chains(&mut self, step: &mut Step) {
        step.starts_commit = true;
        step.change.extend(self.rewrites.drain(..).map(|it| (table(self.family), it)));
    }

    /// Ends the take-over. Unknown base chains are deleted at once, so that they see no more
    /// packets. Other unknown chains and sets are left to garbage collection.
    pub(crate) fn finish_take_over(&mut self, step: &mut Step) {
        let left = mem::replace(&mut self.unclaimed, KernelTable::absent(self.family)).table;
        for (name, chain) in left.chains {
            if chain.is_hooked() {
                // The new rules may have taken this chain for kube-proxy's, and given way to it.
                step.needs_precedence = true;
                let gone = [
                    Operation::SetRules(name.clone().into(), Vec::new()),
                    Operation::DeleteChain(name.into()),
                ];
                step.change.extend(gone.map(|it| (table(self.family), it)));
            } else {
                self.garbage.add(Unused::Chain(name.into()));
            }
        }
        left.sets.into_keys().for_each(|name| self.garbage.add(Unused::Set(name.into())));
    }
}
