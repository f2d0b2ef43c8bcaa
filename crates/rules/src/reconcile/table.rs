//! The contents of one family's table, and the operations that change them.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;

use sluice_model::{Destination, Family, Host, Name, Plan, Revision};
use sluice_netfilter::nft::Operation;

use super::garbage::{Garbage, Unused};
use super::kernel_table::KernelTable;
use super::step::Step;
use crate::compile::elements::{Edit, FrontendElements};
use crate::compile::frontend::CompiledFrontend;
use crate::compile::shared::SharedAddress;
use crate::layout::chain::Chain;
use crate::layout::key::{FrontendKey, PortId, Scope};
use crate::layout::netlink::lower;
use crate::layout::set::Set;
use crate::layout::slots::SizeClass;
use crate::layout::table::table;

/// For each rule that is added, the kernel checks every element of the map that the rule reads: 2 s
/// for a picker at 500,000 slots. So a map that reaches this size gets the pickers of all classes.
const MANY_SLOTS: usize = 1024;

#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) family: Family,
    pub(crate) host: Arc<Host>,
    pub(crate) frontends: HashMap<Destination, CompiledFrontend>,
    /// The chains that frontends need, each with the number of those frontends. A chain whose count
    /// is zero stays until it is collected.
    pub(crate) chains: BTreeMap<Chain, u32>,
    /// The maps of clients, with the same kind of count.
    pub(crate) clients: BTreeMap<Arc<PortId>, u32>,
    /// The shared addresses, each with the number of Services that need it.
    pub(crate) shared: HashMap<SharedAddress, u32>,
    /// How many slots are full, by kind of key and scope.
    slots: [[usize; 2]; 2],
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
            clients: BTreeMap::new(),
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
        let mut copy = Self { slots: self.slots, ..Self::empty(self.family, self.host.clone()) };
        for plan in revision.old.iter().chain(&revision.new) {
            let ports = plan.select(self.family);
            for shared in SharedAddress::of(plan, self.family, &ports) {
                copy.shared.extend(self.shared.get(&shared).map(|&users| (shared, users)));
            }
            for port in &ports {
                let id = PortId::new(&revision.name, &port.port);
                copy.clients.extend(self.clients.get(&id).map(|&users| (id.clone(), users)));
                for &frontend in &port.frontends {
                    let to = frontend.destination;
                    copy.frontends.extend(self.frontends.get(&to).map(|it| (to, it.clone())));
                    copy.preserved.extend(self.preserved.get(&to).map(|it| (to, it.clone())));
                    let empty = FrontendElements::default();
                    let needed =
                        CompiledFrontend::new(plan, (&id, port), frontend, &empty).chains();
                    let pickers = Scope::BOTH.map(|it| usual_pickers(FrontendKey::of(to), it));
                    for chain in needed.into_iter().chain(pickers.into_iter().flatten()) {
                        copy.chains.extend(self.chains.get(&chain).map(|&users| (chain, users)));
                    }
                }
            }
        }
        copy
    }

    /// Rewrites the chains whose rules depend on what has changed.
    pub(crate) fn set_host(&mut self, host: &Arc<Host>, step: &mut Step) {
        let old = mem::replace(&mut self.host, host.clone());
        for chain in self.chains.keys().cloned().chain(Chain::fixed(host)) {
            let rules = chain.rules(host, self.family);
            if rules != chain.rules(&old, self.family) {
                let rewrite = Operation::SetRules(chain.name(), lower(&rules, self.family));
                step.change.push((table(self.family), rewrite));
            }
        }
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
            for &frontend in &port.frontends {
                let to = frontend.destination;
                let compile =
                    |old: &_| Some(CompiledFrontend::new(plan, (&id, port), frontend, old));
                self.set_frontend(to, compile, step);
                kept.push(to);
            }
        }
        after.into_iter().for_each(|shared| self.add_shared(shared, step));

        kept.sort_unstable();
        let frontends = old_ports.iter().flat_map(|port| &port.frontends).map(|it| it.destination);
        let lost = old_shared.into_iter().filter(|it| new_shared.binary_search(it).is_err());
        (frontends.filter(|to| kept.binary_search(to).is_err()).map(Released::Frontend))
            .chain(lost.map(Released::SharedAddress))
            .collect()
    }

    /// Removes what the Service `name` has released.
    pub(crate) fn remove(&mut self, name: &Name, released: Released, step: &mut Step) {
        match released {
            Released::Frontend(to) => {
                if self.frontends.get(&to).is_some_and(|compiled| compiled.port.service == *name) {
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

    /// The garbage that was due has been deleted.
    pub(crate) fn garbage_collected(&mut self) {
        self.garbage.collected();
        let is_waiting = |chain: &Chain| self.garbage.contains(&Unused::Chain(chain.name()));
        self.chains.retain(|chain, users| *users > 0 || is_waiting(chain));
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
        let elements = (old.as_ref().map(CompiledFrontend::elements))
            .or_else(|| self.unclaimed.frontends.remove(&to))
            .or_else(|| self.preserved.remove(&to))
            .unwrap_or_default();
        let new = compile(&elements);
        let [had, needs] =
            [&old, &new].map(|it| it.as_ref().map(CompiledFrontend::chains).unwrap_or_default());
        if had != needs {
            needs.into_iter().for_each(|chain| self.acquire(chain, step));
            had.iter().for_each(|chain| self.release(chain));
        }
        for scope in Scope::BOTH {
            let counts = [&old, &new].map(|it| it.as_ref().map_or(0, |it| it.slot_count(scope)));
            self.count_slots(to, scope, counts, step);
        }
        let wanted = new.as_ref().map(CompiledFrontend::elements).unwrap_or_default();
        step.write_frontend(self.family, to, &elements, &wanted);
        self.frontends.extend(new.map(|compiled| (to, compiled)));
    }

    fn count_slots(
        &mut self,
        to: Destination,
        scope: Scope,
        [had, has]: [usize; 2],
        step: &mut Step,
    ) {
        let keyed_by = FrontendKey::of(to);
        let count = &mut self.slots[keyed_by as usize][scope as usize];
        let before = mem::replace(count, *count - had + has);
        let pickers = usual_pickers(keyed_by, scope);
        match (before >= MANY_SLOTS, *count >= MANY_SLOTS) {
            (false, true) => pickers.for_each(|chain| self.acquire(chain, step)),
            (true, false) => pickers.for_each(|chain| self.release(&chain)),
            _ => {}
        }
    }

    fn acquire(&mut self, chain: Chain, step: &mut Step) {
        if let Chain::RecordPin(port, _) = &chain
            && count_up(self.clients.entry(port.clone()).or_default())
        {
            let set = Set::Clients(port.clone()).declare(self.family);
            self.garbage.cancel(&Unused::Set(set.name.clone()));
            // Declaring a map again gives it the new size and keeps its elements, from Linux 6.5 on.
            if self.unclaimed.table.sets.remove(&*set.name).is_none_or(|it| it.size() != set.size) {
                step.prepare.push((table(self.family), Operation::AddSet(set)));
            }
        }
        let exists = self.chains.contains_key(&chain);
        if count_up(self.chains.entry(chain.clone()).or_default()) {
            self.garbage.cancel(&Unused::Chain(chain.name()));
        }
        if !exists {
            self.ensure_chain(&chain, step);
        }
    }

    fn release(&mut self, chain: &Chain) {
        if let Chain::RecordPin(port, _) = chain
            && self.clients.get_mut(port).is_some_and(count_down)
        {
            self.clients.remove(port);
            self.garbage.add(Unused::Set(Set::Clients(port.clone()).name()));
        }
        if self.chains.get_mut(chain).is_some_and(count_down) {
            self.garbage.add(Unused::Chain(chain.name()));
        }
    }

    pub(super) fn ensure_chain(&mut self, chain: &Chain, step: &mut Step) {
        let (name, hook) = (chain.name(), chain.hook());
        let rules = lower(&chain.rules(&self.host, self.family), self.family);
        match self.unclaimed.table.chains.remove(&*name) {
            Some(found) if found.has_rules(&rules) => {}
            Some(_) => self.rewrites.push(Operation::SetRules(name, rules)),
            None => {
                let made =
                    [Operation::AddChain(name.clone(), hook), Operation::SetRules(name, rules)];
                let phase = if hook.is_some() { &mut step.change } else { &mut step.prepare };
                phase.extend(made.map(|it| (table(self.family), it)));
            }
        }
    }
}

fn usual_pickers(keyed_by: FrontendKey, scope: Scope) -> impl Iterator<Item = Chain> {
    SizeClass::usual().map(move |class| Chain::Pick(keyed_by, scope, class))
}

/// Adds a user, and returns whether it is the first.
pub(super) fn count_up(users: &mut u32) -> bool {
    *users += 1;
    *users == 1
}

/// Removes a user, and returns whether it was the last.
fn count_down(users: &mut u32) -> bool {
    *users -= 1;
    *users == 0
}
