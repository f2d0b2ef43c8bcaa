//! The contents of one family's table, and the operations that change them.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;

use sluice_model::{Destination, Family, Host, Name, Plan, Revision};
use sluice_netfilter::nft::Operation;

use super::garbage::{Garbage, Unused};
use super::kernel_table::KernelTable;
use super::numbers::Numbers;
use super::port_ranges::PortRanges;
use super::step::Step;
use crate::compile::elements::{Edit, FrontendElements};
use crate::compile::frontend::{CompiledFrontend, PortContext};
use crate::compile::shared::SharedAddress;
use crate::layout::chain::Chain;
use crate::layout::key::{FrontendKey, PortId, Scope};
use crate::layout::set::Set;
use crate::layout::table::table;

#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) family: Family,
    pub(crate) host: Arc<Host>,
    /// Boxed, since up to half of a hash table is empty.
    pub(crate) frontends: HashMap<Destination, Box<CompiledFrontend>>,
    /// The chains that frontends need, each with the number of those frontends. A chain whose count
    /// is zero stays until it is collected.
    pub(crate) chains: BTreeMap<Chain, u32>,
    /// The prefix lengths that have a set of source ranges, with the same kind of count.
    pub(crate) prefix_lengths: BTreeMap<(FrontendKey, u8), u32>,
    pub(crate) port_ranges: PortRanges,
    /// By kind.
    pub(crate) numbers: [Numbers; 3],
    /// The shared addresses, each with the number of Services that need it.
    pub(crate) shared: HashMap<SharedAddress, u32>,
    /// How many slots are full, by kind of key and scope.
    pub(super) slots: [[usize; 2]; 3],
    pub(crate) garbage: Garbage,
    /// The frontends that a take-over [preserved](KernelTable::preserve), and that no Service has claimed
    /// since.
    pub(crate) preserved: HashMap<Destination, FrontendElements>,
    /// During a take-over, what the kernel holds and no Service has claimed yet.
    pub(super) unclaimed: KernelTable,
    /// During a take-over, the new rules of chains that are in use. They are written after the
    /// elements.
    pub(super) rewrites: Vec<Operation>,
}

/// Something that a Service no longer needs. It is deleted at the end of the sync, unless another
/// Service has claimed it by then.
#[derive(Debug)]
pub(crate) enum Released {
    Frontend(Destination),
    SharedAddress(SharedAddress),
}

impl Table {
    pub(super) fn empty(family: Family, host: Arc<Host>) -> Self {
        Self {
            family,
            host,
            frontends: HashMap::new(),
            chains: BTreeMap::new(),
            prefix_lengths: BTreeMap::new(),
            port_ranges: PortRanges::default(),
            numbers: Default::default(),
            shared: HashMap::new(),
            slots: Default::default(),
            garbage: Garbage::default(),
            preserved: HashMap::new(),
            unclaimed: KernelTable::absent(family),
            rewrites: Vec::new(),
        }
    }

    /// A copy of only the state that decides which operations `revision` causes.
    pub(crate) fn subset_for(&self, revision: &Revision) -> Self {
        let mut copy = Self {
            chains: self.chains.clone(),
            prefix_lengths: self.prefix_lengths.clone(),
            numbers: self.numbers.clone(),
            slots: self.slots,
            ..Self::empty(self.family, self.host.clone())
        };
        for plan in revision.old.iter().chain(&revision.new) {
            let ports = plan.select(self.family);
            for shared in SharedAddress::of(plan, self.family, &ports) {
                copy.shared.extend(self.shared.get(&shared).map(|&users| (shared, users)));
            }
            for to in ports.iter().flat_map(|port| &port.frontends).map(|it| it.destination) {
                copy.frontends.extend(self.frontends.get(&to).map(|it| (to, it.clone())));
                copy.preserved.extend(self.preserved.get(&to).map(|it| (to, it.clone())));
                if to.is_range() {
                    self.port_ranges.copy(to.address, &mut copy.port_ranges);
                }
            }
        }
        copy
    }

    /// Rewrites the chains whose rules depend on what has changed.
    pub(crate) fn set_host(&mut self, host: &Arc<Host>, step: &mut Step) {
        let old = mem::replace(&mut self.host, host.clone());
        for chain in self.all_chains() {
            if chain.rules(host, self.family) != chain.rules(&old, self.family) {
                // Its rules also change as Services need new sets, which is an earlier commit.
                let is_early = matches!(chain, Chain::SourceRanges(..));
                let phase = if is_early { &mut step.prepare } else { &mut step.change };
                phase.push((table(self.family), self.set_rules(&chain)));
            }
        }
    }

    /// Its chains, including those that wait to be collected.
    pub(crate) fn all_chains(&self) -> impl Iterator<Item = Chain> {
        let fixed = Chain::fixed(&self.host).chain(self.all_source_ranges(|_| false));
        self.chains.keys().cloned().chain(fixed)
    }

    /// Writes what a Service has gained or changed, and returns what it has released.
    pub(crate) fn put(
        &mut self,
        name: &Name,
        old: Option<&Plan>,
        new: Option<&Plan>,
        step: &mut Step,
    ) -> Vec<Released> {
        let family = self.family;
        if [old, new].into_iter().flatten().all(|it| it.service.cluster_ips[family].is_none()) {
            return Vec::new();
        }
        let [(old_ports, old_shared), (new_ports, new_shared)] = [old, new].map(|plan| {
            let ports = plan.map(|plan| plan.select(family)).unwrap_or_default();
            let shared =
                plan.map(|plan| SharedAddress::of(plan, family, &ports)).unwrap_or_default();
            (ports, shared)
        });
        let gained = new_shared.iter().filter(|it| old_shared.binary_search(it).is_err());
        // An endpoint's clients must be pinned as soon as it can be chosen. A ClusterIP must be added
        // after its frontends, or it would refuse connections in between.
        let (before, after): (Vec<_>, _) =
            gained.partition(|it| matches!(it, SharedAddress::Affinity(_)));
        before.into_iter().for_each(|shared| self.add_shared(shared, step));
        let mut kept = Vec::new();
        for (plan, port) in new.iter().flat_map(|plan| new_ports.iter().map(move |it| (plan, it))) {
            let id = PortId::new(name, &port.port);
            let pin_map = plan.service.affinity.map(|_| self.pin_map(&id, port));
            let context = PortContext { plan, port, id, pin_map, shares: Default::default() };
            for &frontend in &port.frontends {
                let to = frontend.destination;
                let compile = |old: &_| Some(CompiledFrontend::new(&context, frontend, old));
                self.set_frontend(to, compile, step);
                if to.is_range() {
                    self.port_ranges.set(to, Some(plan));
                }
                kept.push(to);
            }
        }
        after.into_iter().for_each(|shared| self.add_shared(shared, step));

        kept.sort_unstable();
        let frontends = old_ports.iter().flat_map(|port| &port.frontends).map(|it| it.destination);
        let frontends = frontends.filter(|to| kept.binary_search(to).is_err());
        for to in frontends.clone().filter(|it| it.is_range()) {
            if self.is_owned_by(to, name) {
                self.port_ranges.set(to, None);
            }
        }
        let lost = old_shared.into_iter().filter(|it| new_shared.binary_search(it).is_err());
        frontends.map(Released::Frontend).chain(lost.map(Released::SharedAddress)).collect()
    }

    fn is_owned_by(&self, to: Destination, service: &Name) -> bool {
        self.frontends.get(&to).is_some_and(|compiled| compiled.port.service == *service)
    }

    /// Removes what the Service `name` has released.
    pub(crate) fn remove(&mut self, name: &Name, released: Released, step: &mut Step) {
        match released {
            Released::Frontend(to) => {
                if self.is_owned_by(to, name) {
                    self.set_frontend(to, |_| None, step);
                }
            }
            Released::SharedAddress(shared) => {
                if self.shared.get_mut(&shared).is_some_and(count_down) {
                    self.shared.remove(&shared);
                    let (set, element) = shared.element();
                    step.edit(self.family, Edit::Delete, &set, element);
                }
            }
        }
    }

    /// The operations that delete the garbage that is due.
    pub(crate) fn due_garbage(&self) -> impl Iterator<Item = Operation> {
        let is_due = |set: Set| self.garbage.is_due(&Unused::Set(set.name()));
        let chains =
            self.all_source_ranges(|_| false).into_iter().zip(self.all_source_ranges(is_due));
        let rewrites = chains.filter(|(old, new)| old != new).map(|(_, new)| self.set_rules(&new));
        rewrites.chain(self.garbage.operations())
    }

    /// The garbage that was due has been deleted.
    pub(crate) fn garbage_collected(&mut self) {
        self.garbage.collected();
        let is_waiting = |chain: &Chain| self.garbage.contains(&Unused::Chain(chain.name()));
        self.chains.retain(|chain, users| *users > 0 || is_waiting(chain));
        let is_waiting = |set: Set| self.garbage.contains(&Unused::Set(set.name()));
        self.prefix_lengths.retain(|&(keyed_by, length), users| {
            *users > 0 || is_waiting(Set::AllowedSources(keyed_by, length))
        });
    }

    pub(super) fn add_shared(&mut self, shared: SharedAddress, step: &mut Step) {
        if count_up(self.shared.entry(shared).or_default())
            && !self.unclaimed.shared.remove(&shared)
        {
            let (set, element) = shared.element();
            step.edit(self.family, Edit::Add, &set, element);
        }
    }

    fn set_frontend(
        &mut self,
        to: Destination,
        compile: impl FnOnce(&FrontendElements) -> Option<CompiledFrontend>,
        step: &mut Step,
    ) {
        let old = self.frontends.remove(&to);
        let elements = (old.as_ref().map(|it| it.elements(to)))
            .or_else(|| self.unclaimed.frontends.remove(&to))
            .or_else(|| self.preserved.remove(&to))
            .unwrap_or_default();
        let mut new = compile(&elements).map(Box::new);
        let unchanged =
            old.as_ref().filter(|old| new.as_ref().is_some_and(|it| it.needs_same_as(old)));
        match (&mut new, unchanged) {
            (Some(new), Some(old)) => new.numbers = old.numbers,
            (Some(new), None) => self.provide(to, new, &elements, step),
            (None, _) => {}
        }
        for scope in Scope::BOTH {
            let counts = [&old, &new].map(|it| it.as_ref().map_or(0, |it| it.slot_count(scope)));
            self.count_slots(to, scope, counts, step);
        }
        let wanted = new.as_ref().map(|it| it.elements(to)).unwrap_or_default();
        step.write_frontend(self.family, to, &elements, &wanted);
        if let Some(old) = old.as_ref().filter(|_| unchanged.is_none()) {
            self.withdraw(to, old, step);
        }
        self.frontends.extend(new.map(|compiled| (to, compiled)));
    }
}

/// Adds a user, and returns whether it is the first.
pub(super) fn count_up(users: &mut u32) -> bool {
    *users += 1;
    *users == 1
}

/// Removes a user, and returns whether it was the last.
pub(super) fn count_down(users: &mut u32) -> bool {
    *users -= 1;
    *users == 0
}
