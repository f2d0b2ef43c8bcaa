//! One family's table: what it holds, and the operations that keep it so.

use std::collections::{BTreeMap, HashMap};
use std::mem;
use std::sync::Arc;

use sluice_model::{Destination, Family, Host, Name, Plan, Revision};
use sluice_netfilter::nft::{Element, Operation};

use crate::compile::entry::{Entry, Listed, PortId};
use crate::compile::held::{Edit, Held};
use crate::layout::chain::Chain;
use crate::layout::set::{Door, Scope, Set, Twin};
use crate::layout::slots::Class;
use crate::layout::statement::lower;
use crate::reconcile::garbage::{Garbage, Unused};
use crate::{Found, Step, table};

/// For each rule that is added, the kernel checks every element of the map that the rule reads: 2 s
/// for a picker at 500,000 slots. So a map that reaches this size gets the pickers of all classes.
const MANY_SLOTS: usize = 1024;

#[derive(Debug)]
pub(crate) struct Table {
    pub(crate) family: Family,
    pub(crate) host: Arc<Host>,
    pub(crate) entries: HashMap<Destination, Entry>,
    /// The chains that frontends need, each with the number of those frontends. One that has none
    /// stays until it is collected.
    pub(crate) chains: BTreeMap<Chain, u32>,
    /// The same for the maps of clients.
    pub(crate) clients: BTreeMap<Arc<PortId>, u32>,
    /// Each with the number of Services that list it.
    pub(crate) listed: HashMap<Listed, u32>,
    /// How many slots are full, by door and scope.
    slots: [[usize; 2]; 2],
    pub(crate) garbage: Garbage,
    /// The frontends that were [spared](Found::spare), and that no Service has claimed since.
    pub(crate) spared: HashMap<Destination, Held>,
    /// While taking over: what the kernel has, and no Service has asked for yet.
    unclaimed: Found,
    /// While taking over: new rules for chains that are in use. They wait for their elements.
    rewrites: Vec<Operation>,
}

/// What a Service has given up. It goes at the end of a sync, unless another has taken it by then.
#[derive(Debug)]
pub(crate) enum Dropped {
    Frontend(Destination),
    Listed(Listed),
}

impl Table {
    /// Begins to take over `found`. Every Service is then to be [put](Self::put).
    pub(crate) fn adopt(mut found: Found, host: Arc<Host>, step: &mut Step) -> Self {
        let family = found.family;
        let prepare = &mut step.prepare;
        if found.unusable {
            prepare.push((table(family), Operation::DeleteTable));
        }
        if found.table.chains.is_empty() || found.table.dormant {
            prepare.push((table(family), Operation::AddTable));
        }
        for set in Set::fixed(&host) {
            if found.table.sets.remove(&*set.name()).is_none() {
                prepare.push((table(family), Operation::AddSet(set.declare(family))));
            }
        }
        for (set, element) in mem::take(&mut found.foreign) {
            step.edit(family, Edit::Delete, &set, element);
        }
        Self { unclaimed: found, ..Self::empty(family, host) }
    }

    fn empty(family: Family, host: Arc<Host>) -> Self {
        Self {
            family,
            host,
            entries: HashMap::new(),
            chains: BTreeMap::new(),
            clients: BTreeMap::new(),
            listed: HashMap::new(),
            slots: Default::default(),
            garbage: Garbage::default(),
            spared: HashMap::new(),
            unclaimed: Found::nothing(family),
            rewrites: Vec::new(),
        }
    }

    /// A copy of only the state that decides which operations `revision` causes.
    pub(crate) fn excerpt(&self, revision: &Revision) -> Self {
        let mut copy = Self { slots: self.slots, ..Self::empty(self.family, self.host.clone()) };
        for plan in revision.old.iter().chain(&revision.new) {
            let ports = plan.select(self.family);
            for listed in Listed::of(plan, self.family, &ports) {
                copy.listed.extend(self.listed.get(&listed).map(|&users| (listed, users)));
            }
            for port in &ports {
                let id = PortId::new(&revision.name, &port.port);
                copy.clients.extend(self.clients.get(&id).map(|&users| (id.clone(), users)));
                for &frontend in &port.frontends {
                    let to = frontend.destination;
                    copy.entries.extend(self.entries.get(&to).map(|it| (to, it.clone())));
                    copy.spared.extend(self.spared.get(&to).map(|it| (to, it.clone())));
                    let entry = Entry::new(plan, (&id, port), frontend, &Held::default());
                    let pickers = Scope::BOTH.map(|scope| usual_pickers(Door::of(to), scope));
                    for chain in entry.chains().into_iter().chain(pickers.into_iter().flatten()) {
                        copy.chains.extend(self.chains.get(&chain).map(|&users| (chain, users)));
                    }
                }
            }
        }
        copy
    }

    /// Removes the elements that no Service has asked for.
    pub(crate) fn sweep(&mut self, step: &mut Step) {
        let Found { frontends, spared, listed, .. } = &mut self.unclaimed;
        self.spared = frontends.extract_if(|to, _| spared.contains(to)).collect();
        for needed in self.spared.iter().flat_map(|(&to, held)| held.listed(to)) {
            if listed.remove(&needed) || self.listed.contains_key(&needed) {
                count_up(self.listed.entry(needed).or_default());
            }
        }
        for listed in mem::take(&mut self.unclaimed.listed) {
            let (set, element) = listed.element();
            step.edit(self.family, Edit::Delete, &set, element);
        }
        for (to, held) in mem::take(&mut self.unclaimed.frontends) {
            self.write(to, &held, &Held::default(), step);
        }
    }

    /// Puts the rules in force. A new table sees no packet before this.
    pub(crate) fn hook_in(&mut self, step: &mut Step) {
        for chain in Chain::fixed(&self.host) {
            self.provide(chain, step);
        }
        step.change.extend(self.rewrites.drain(..).map(|it| (table(self.family), it)));
    }

    /// Ends the take-over. What is left of another layout stops seeing packets, and is garbage.
    pub(crate) fn retire(&mut self, step: &mut Step) {
        let left = mem::replace(&mut self.unclaimed, Found::nothing(self.family)).table;
        for (name, chain) in left.chains {
            if chain.is_hooked() {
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

    /// Rewrites the chains whose rules depend on what has changed.
    pub(crate) fn set_host(&mut self, host: &Arc<Host>, step: &mut Step) {
        let old = mem::replace(&mut self.host, host.clone());
        for chain in self.chains.keys().chain(&Chain::FIXED) {
            let rules = chain.rules(host, self.family);
            if rules != chain.rules(&old, self.family) {
                let rewrite = Operation::SetRules(chain.name(), lower(&rules, self.family));
                step.change.push((table(self.family), rewrite));
            }
        }
    }

    /// Writes what a Service has gained or changed, and returns what it has given up.
    pub(crate) fn put(
        &mut self,
        name: &Name,
        old: Option<&Plan>,
        new: Option<&Plan>,
        step: &mut Step,
    ) -> Vec<Dropped> {
        let family = self.family;
        let [(old_ports, old_listed), (new_ports, new_listed)] = [old, new].map(|plan| {
            let ports = plan.map(|plan| plan.select(family)).unwrap_or_default();
            let listed = plan.map(|plan| Listed::of(plan, family, &ports)).unwrap_or_default();
            (ports, listed)
        });
        let gained = new_listed.iter().filter(|it| old_listed.binary_search(it).is_err());
        // A hairpin must be known before its endpoint is chosen. A ClusterIP that is known before
        // its frontends would refuse connections.
        let (before, after): (Vec<_>, _) = gained.partition(|it| matches!(it, Listed::Hairpin(_)));
        before.into_iter().for_each(|listed| self.list(listed, step));
        let mut kept = Vec::new();
        for (plan, port) in new.iter().flat_map(|plan| new_ports.iter().map(move |it| (plan, it))) {
            let id = PortId::new(name, &port.port);
            for &frontend in &port.frontends {
                let to = frontend.destination;
                self.set_entry(
                    to,
                    |held| Some(Entry::new(plan, (&id, port), frontend, held)),
                    step,
                );
                kept.push(to);
            }
        }
        after.into_iter().for_each(|listed| self.list(listed, step));

        kept.sort_unstable();
        let frontends = old_ports.iter().flat_map(|port| &port.frontends).map(|it| it.destination);
        let lost = old_listed.into_iter().filter(|it| new_listed.binary_search(it).is_err());
        (frontends.filter(|to| kept.binary_search(to).is_err()).map(Dropped::Frontend))
            .chain(lost.map(Dropped::Listed))
            .collect()
    }

    /// Removes what the Service `name` has given up.
    pub(crate) fn remove(&mut self, name: &Name, dropped: Dropped, step: &mut Step) {
        match dropped {
            Dropped::Frontend(to) => {
                if self.entries.get(&to).is_some_and(|entry| entry.port.service == *name) {
                    self.set_entry(to, |_| None, step);
                }
            }
            Dropped::Listed(listed) => {
                if self.listed.get_mut(&listed).is_some_and(count_down) {
                    self.listed.remove(&listed);
                    let (set, element) = listed.element();
                    step.edit(self.family, Edit::Delete, &set, element);
                }
            }
        }
    }

    /// The operations that remove what was already unused at the last call.
    pub(crate) fn collect_garbage(&mut self) -> Vec<Operation> {
        let operations = self.garbage.collect();
        let is_waiting = |chain: &Chain| self.garbage.contains(&Unused::Chain(chain.name()));
        self.chains.retain(|chain, users| *users > 0 || is_waiting(chain));
        operations
    }

    fn list(&mut self, listed: Listed, step: &mut Step) {
        if count_up(self.listed.entry(listed).or_default())
            && !self.unclaimed.listed.remove(&listed)
        {
            let (set, element) = listed.element();
            step.edit(self.family, Edit::Add, &set, element);
        }
    }

    fn set_entry(
        &mut self,
        to: Destination,
        compile: impl FnOnce(&Held) -> Option<Entry>,
        step: &mut Step,
    ) {
        let old = self.entries.remove(&to);
        let held = old.as_ref().map(Entry::held).or_else(|| self.unclaimed.frontends.remove(&to));
        let held = held.or_else(|| self.spared.remove(&to)).unwrap_or_default();
        let new = compile(&held);
        let [had, needs] =
            [&old, &new].map(|it| it.as_ref().map(Entry::chains).unwrap_or_default());
        if had != needs {
            needs.into_iter().for_each(|chain| self.acquire(chain, step));
            had.iter().for_each(|chain| self.release(chain));
        }
        for scope in Scope::BOTH {
            let [had, has] =
                [&old, &new].map(|it| it.as_ref().map_or(0, |it| it.slot_count(scope)));
            self.count_slots(Door::of(to), scope, had, has, step);
        }
        self.write(to, &held, &new.as_ref().map(Entry::held).unwrap_or_default(), step);
        self.entries.extend(new.map(|entry| (to, entry)));
    }

    fn count_slots(&mut self, door: Door, scope: Scope, had: usize, has: usize, step: &mut Step) {
        let count = &mut self.slots[door as usize][scope as usize];
        let before = mem::replace(count, *count - had + has);
        let pickers = usual_pickers(door, scope);
        match (before >= MANY_SLOTS, *count >= MANY_SLOTS) {
            (false, true) => pickers.for_each(|chain| self.acquire(chain, step)),
            (true, false) => pickers.for_each(|chain| self.release(&chain)),
            _ => {}
        }
    }

    fn write(&self, to: Destination, old: &Held, new: &Held, step: &mut Step) {
        old.diff(new, to, |edit, set, element| step.edit(self.family, edit, set, element));
    }

    fn acquire(&mut self, chain: Chain, step: &mut Step) {
        if let Chain::Remember(port, _) = &chain
            && count_up(self.clients.entry(port.clone()).or_default())
        {
            let set = Set::Clients(port.clone()).declare(self.family);
            self.garbage.rescue(&Unused::Set(set.name.clone()));
            if self.unclaimed.table.sets.remove(&*set.name).is_none() {
                step.prepare.push((table(self.family), Operation::AddSet(set)));
            }
        }
        let exists = self.chains.contains_key(&chain);
        if count_up(self.chains.entry(chain.clone()).or_default()) {
            self.garbage.rescue(&Unused::Chain(chain.name()));
        }
        if !exists {
            self.provide(&chain, step);
        }
    }

    fn release(&mut self, chain: &Chain) {
        if let Chain::Remember(port, _) = chain
            && self.clients.get_mut(port).is_some_and(count_down)
        {
            self.clients.remove(port);
            self.garbage.add(Unused::Set(Set::Clients(port.clone()).name()));
        }
        if self.chains.get_mut(chain).is_some_and(count_down) {
            self.garbage.add(Unused::Chain(chain.name()));
        }
    }

    fn provide(&mut self, chain: &Chain, step: &mut Step) {
        let (name, hook) = (chain.name(), chain.hook());
        let rules = lower(&chain.rules(&self.host, self.family), self.family);
        match self.unclaimed.table.chains.remove(&*name) {
            Some(found) if found.has_rules(&rules) => {}
            Some(_) => self.rewrites.push(Operation::SetRules(name, rules)),
            None => {
                let made =
                    [Operation::AddChain(name.clone(), hook), Operation::SetRules(name, rules)];
                let lane = if hook.is_some() { &mut step.change } else { &mut step.prepare };
                lane.extend(made.map(|it| (table(self.family), it)));
            }
        }
    }
}

impl Step {
    fn edit(&mut self, family: Family, edit: Edit, set: &Set, element: Element) {
        let operation = match edit {
            Edit::Add => Operation::AddElement(set.name(), element),
            Edit::Replace => Operation::ReplaceElement(set.name(), element),
            Edit::Delete => Operation::DeleteElement(set.name(), element),
        };
        let is_early = *set == Set::AllowedSources(Twin::Early);
        let lane = if is_early { &mut self.prepare } else { &mut self.change };
        lane.push((table(family), operation));
    }
}

fn usual_pickers(door: Door, scope: Scope) -> impl Iterator<Item = Chain> {
    Class::usual().map(move |class| Chain::Pick(door, scope, class))
}

/// Whether this is the first user.
fn count_up(users: &mut u32) -> bool {
    *users += 1;
    *users == 1
}

/// Whether this was the last user.
fn count_down(users: &mut u32) -> bool {
    *users -= 1;
    *users == 0
}
