//! The chains, sets and numbers that a table has only while some frontend needs them.

use std::mem;
use std::num::NonZeroU32;
use std::sync::Arc;

use sluice_model::{Destination, PortPlan};
use sluice_netfilter::nft::{self, Operation};

use super::garbage::Unused;
use super::numbers;
use super::step::Step;
use super::table::{Table, count_down, count_up};
use crate::compile::elements::{Edit, FrontendElements};
use crate::compile::frontend::CompiledFrontend;
use crate::layout::affinity::{MAX_OWN_MAPS, OWN_MAP_PREFIX, PinMap};
use crate::layout::chain::Chain;
use crate::layout::dispatch::NumberKind;
use crate::layout::key::{FrontendKey, PortId, Scope};
use crate::layout::netlink::lower;
use crate::layout::set::Set;
use crate::layout::slots::Picker;
use crate::layout::table::table;

/// For each rule that is added, the kernel checks every element of the map that the rule reads: 2 s
/// for a picker at 500,000 slots. So a map that reaches this size gets the pickers of all classes.
const MANY_SLOTS: usize = 1024;

impl Table {
    /// The map for the clients of a port with session affinity. A port stays in the one that it has.
    pub(super) fn pin_map(&self, id: &Arc<PortId>, port: &PortPlan) -> PinMap {
        if port.port.last_port.is_some() {
            return PinMap::Ranges;
        }
        let own = PinMap::Own(id.clone());
        let found = &self.unclaimed;
        if self.chains.contains_key(&Chain::LoadPin(own.clone()))
            || found.table.sets.contains_key(&*own.name())
        {
            return own;
        }
        let mut elements =
            port.frontends.iter().filter_map(|it| found.frontends.get(&it.destination));
        let is_shared = self.numbers[NumberKind::Port as usize].contains(&id.identifier())
            || elements.any(|it| it.numbers[NumberKind::Port as usize].is_some());
        let first = Chain::LoadPin(PinMap::Own(PortId::placeholder()));
        let claimed = self.chains.range(first..Chain::LoadPin(PinMap::Shared)).map(drop);
        let unclaimed = found.table.sets.keys().filter(|it| it.starts_with(OWN_MAP_PREFIX));
        let is_full = || claimed.chain(unclaimed.map(drop)).nth(MAX_OWN_MAPS - 1).is_some();
        if is_shared || is_full() { PinMap::Shared } else { own }
    }

    /// Adds what `new` needs and gives it its numbers. `found` is what the kernel has for it.
    pub(super) fn provide(
        &mut self,
        to: Destination,
        new: &mut CompiledFrontend,
        found: &FrontendElements,
        step: &mut Step,
    ) {
        new.prefix_lengths()
            .for_each(|length| self.acquire_prefix_length(FrontendKey::of(to), length, step));
        new.chains().into_iter().for_each(|chain| self.acquire(chain, step));
        new.numbers =
            NumberKind::ALL.map(|kind| Some(self.number(kind, new.named(kind)?, found, step)));
    }

    /// Adds a user of the number of `name`, for a frontend of which the kernel has `found`.
    pub(super) fn number(
        &mut self,
        kind: NumberKind,
        name: nft::Name,
        found: &FrontendElements,
        step: &mut Step,
    ) -> NonZeroU32 {
        let listed = self.unclaimed.chain_numbers.get(&(kind, name.clone())).copied();
        let seen = if kind == NumberKind::Port { found.numbers[kind as usize] } else { listed };
        let (number, is_new) = self.numbers[kind as usize].acquire(name.clone(), seen);
        if is_new && listed == Some(number.get()) {
            self.unclaimed.chain_numbers.remove(&(kind, name));
        } else if is_new && let Some(element) = numbers::element(kind, number.get(), name) {
            step.edit(self.family, Edit::Add, &Set::Chains(kind), element);
        }
        number
    }

    /// The opposite, once the elements of `old` have been replaced.
    ///
    /// A packet that has just read a number which goes finds no chain, and looks its frontend up again.
    pub(super) fn withdraw(&mut self, to: Destination, old: &CompiledFrontend, step: &mut Step) {
        for kind in NumberKind::ALL {
            if let Some(name) = old.named(kind)
                && let Some(number) = self.numbers[kind as usize].release(&name)
                && let Some(element) = numbers::element(kind, number.get(), name)
            {
                step.edit(self.family, Edit::Delete, &Set::Chains(kind), element);
            }
        }
        old.chains().iter().for_each(|chain| self.release(chain));
        let keyed_by = FrontendKey::of(to);
        for length in old.prefix_lengths() {
            if self.prefix_lengths.get_mut(&(keyed_by, length)).is_some_and(count_down) {
                self.garbage.add(Unused::Set(Set::AllowedSources(keyed_by, length).name()));
            }
        }
    }

    /// Keeps the numbers that the kernel's table has from going to other names.
    pub(super) fn reserve_numbers(&mut self) {
        let found = &self.unclaimed;
        let ports = found.frontends.values().filter_map(|it| it.numbers[NumberKind::Port as usize]);
        let chains = found.chain_numbers.iter().map(|((kind, _), &number)| (*kind, number));
        for (kind, number) in ports.map(|it| (NumberKind::Port, it)).chain(chains) {
            self.numbers[kind as usize].reserved.extend(NonZeroU32::new(number));
        }
    }

    pub(super) fn count_slots(
        &mut self,
        to: Destination,
        scope: Scope,
        [had, has]: [usize; 2],
        step: &mut Step,
    ) {
        let keyed_by = FrontendKey::of(to);
        let count = &mut self.slots[keyed_by as usize][scope as usize];
        let before = mem::replace(count, *count - had + has);
        let pickers = Picker::usual().flat_map(|it| Chain::Pick(keyed_by, scope, it).with_draws());
        match (before >= MANY_SLOTS, *count >= MANY_SLOTS) {
            (false, true) => pickers.for_each(|chain| self.acquire(chain, step)),
            (true, false) => pickers.for_each(|chain| self.release(&chain)),
            _ => {}
        }
    }

    /// The chains that read the sets of source ranges, but for the sets that are dropped.
    pub(crate) fn all_source_ranges(&self, is_dropped: impl Fn(Set) -> bool) -> [Chain; 2] {
        FrontendKey::RESTRICTABLE.map(|keyed_by| self.source_ranges(keyed_by, &is_dropped))
    }

    fn source_ranges(&self, keyed_by: FrontendKey, is_dropped: impl Fn(Set) -> bool) -> Chain {
        let lengths = self.prefix_lengths.keys().filter(|it| it.0 == keyed_by).map(|it| it.1);
        let kept = lengths.filter(|&length| !is_dropped(Set::AllowedSources(keyed_by, length)));
        Chain::SourceRanges(keyed_by, kept.collect())
    }

    /// The operation that gives `chain` its rules.
    pub(super) fn set_rules(&self, chain: &Chain) -> Operation {
        Operation::SetRules(chain.name(), lower(&chain.rules(&self.host, self.family), self.family))
    }

    pub(super) fn ensure_chain(&mut self, chain: &Chain, step: &mut Step) {
        let (name, hook) = (chain.name(), chain.hook());
        let rules = lower(&chain.rules(&self.host, self.family), self.family);
        match self.unclaimed.table.chains.remove(&*name) {
            Some(found) if found.has_rules(&rules) => {}
            // Its rules can change again before the take-over ends.
            Some(_) if matches!(chain, Chain::SourceRanges(..)) => {
                step.prepare.push((table(self.family), Operation::SetRules(name, rules)));
            }
            Some(_) => self.rewrites.push(Operation::SetRules(name, rules)),
            None => {
                let made =
                    [Operation::AddChain(name.clone(), hook), Operation::SetRules(name, rules)];
                let phase = if hook.is_some() { &mut step.change } else { &mut step.prepare };
                phase.extend(made.map(|it| (table(self.family), it)));
            }
        }
    }

    fn acquire_prefix_length(&mut self, keyed_by: FrontendKey, length: u8, step: &mut Step) {
        let exists = self.prefix_lengths.contains_key(&(keyed_by, length));
        let set = Set::AllowedSources(keyed_by, length);
        if count_up(self.prefix_lengths.entry((keyed_by, length)).or_default()) {
            self.garbage.cancel(&Unused::Set(set.name()));
        }
        if !exists {
            let add = Operation::AddSet(set.declare(self.family));
            let rewrite = self.set_rules(&self.source_ranges(keyed_by, |_| false));
            step.prepare.extend([add, rewrite].map(|it| (table(self.family), it)));
        }
    }

    pub(super) fn acquire(&mut self, chain: Chain, step: &mut Step) {
        let exists = self.chains.contains_key(&chain);
        if count_up(self.chains.entry(chain.clone()).or_default()) {
            garbage_of(&chain).for_each(|it| self.garbage.cancel(&it));
        }
        if exists {
            return;
        }
        if let Chain::LoadPin(map) = &chain {
            let set = Set::Clients(map.clone()).declare(self.family);
            // Declaring a map again gives it the new size and keeps its elements, from Linux 6.5 on.
            if self.unclaimed.table.sets.remove(&*set.name).is_none_or(|it| it.size() != set.size) {
                step.prepare.push((table(self.family), Operation::AddSet(set)));
            }
        }
        self.ensure_chain(&chain, step);
    }

    pub(super) fn release(&mut self, chain: &Chain) {
        if self.chains.get_mut(chain).is_some_and(count_down) {
            garbage_of(chain).for_each(|it| self.garbage.add(it));
        }
    }
}

/// What goes when `chain` is no longer needed.
fn garbage_of(chain: &Chain) -> impl Iterator<Item = Unused> + use<> {
    let map = if let Chain::LoadPin(map) = chain { Some(Unused::Set(map.name())) } else { None };
    map.into_iter().chain([Unused::Chain(chain.name())])
}
