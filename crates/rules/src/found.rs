//! What a table holds when sluice takes it over.

use std::collections::{HashMap, HashSet};

use sluice_model::{Destination, Family};
use sluice_netfilter::nft::{Element, FoundSet, FoundTable, Value};

use crate::chain::Chain;
use crate::entry::Listed;
use crate::held::Held;
use crate::set::{CLIENTS, Door, Set, Unpacker, prefix};

/// One family's table, as read from the kernel.
#[derive(Debug)]
pub struct Found {
    pub(crate) family: Family,
    pub(crate) table: FoundTable,
    /// Something has one of our names but not its type, so the table must be made anew.
    pub(crate) unusable: bool,
    pub(crate) frontends: HashMap<Destination, Held>,
    pub(crate) listed: HashSet<Listed>,
    /// Elements of a form that we never write.
    pub(crate) foreign: Vec<(Set, Element)>,
}

impl Found {
    /// No table.
    pub fn nothing(family: Family) -> Self {
        Self {
            family,
            table: FoundTable::default(),
            unusable: false,
            frontends: HashMap::new(),
            listed: HashSet::new(),
            foreign: Vec::new(),
        }
    }

    /// Takes in `table`, and has `read_elements` pass on the elements of each set that matters.
    pub fn read<E>(
        family: Family,
        table: FoundTable,
        mut read_elements: impl FnMut(&str, &mut dyn FnMut(Element)) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut found = Self::nothing(family);
        if !is_usable(&table, family) {
            return Ok(Self { unusable: true, ..found });
        }
        for set in Set::fixed().iter().filter(|set| table.sets.contains_key(&*set.name())) {
            read_elements(&set.name(), &mut |element| found.add(set, element))?;
        }
        found.settle();
        Ok(Self { table, ..found })
    }

    pub(crate) fn add(&mut self, set: &Set, element: Element) {
        if self.sort_in(set, &element).is_none() {
            let foreign = (set.clone(), element);
            if !self.foreign.contains(&foreign) {
                self.foreign.push(foreign);
            }
        }
    }

    /// The kernel lists elements in no order, and now and then one twice.
    pub(crate) fn settle(&mut self) {
        for held in self.frontends.values_mut() {
            for items in held.slots.iter_mut().chain(&mut held.pins) {
                items.sort_unstable();
                items.dedup_by_key(|item| item.0);
            }
            held.allowed_sources.sort_unstable();
            held.allowed_sources.dedup();
        }
    }

    fn sort_in(&mut self, set: &Set, element: &Element) -> Option<()> {
        let family = self.family;
        let unpack = |rest| Unpacker { family, rest };
        let mut key = unpack(&element.key);
        match (set, &element.value) {
            (&Set::Frontends(door), Value::Verdict(verdict)) => {
                self.at(key.frontend(door)?).verdict =
                    Some((verdict.clone(), element.comment.clone()));
            }
            (&Set::Affinity(door), Value::Verdict(verdict)) => {
                self.at(key.frontend(door)?).remember =
                    Some((verdict.clone(), element.comment.clone()));
            }
            (&(Set::Backends(door, scope) | Set::Pinned(door, scope)), Value::Bytes(value)) => {
                let (to, item) = (key.frontend(door)?, (key.number()?, unpack(value).backend()?));
                let held = self.at(to);
                let map =
                    if matches!(set, Set::Pinned(..)) { &mut held.pins } else { &mut held.slots };
                map[scope as usize].push(item);
            }
            (Set::Restricted, _) => self.at(key.frontend(Door::Address)?).restricted = true,
            (Set::AllowedSources, _) => {
                let mut end = unpack(&element.key_end);
                let to = key
                    .frontend(Door::Address)
                    .filter(|&to| end.frontend(Door::Address) == Some(to))?;
                let range = prefix(key.address()?, end.address()?)?;
                self.at(to).allowed_sources.push(range);
            }
            (Set::ClusterIps, _) => self.list(Listed::ClusterIp(key.address()?)),
            (Set::DelegatedIps, _) => self.list(Listed::Delegated(key.address()?)),
            (Set::Hairpins, _) => {
                self.list(Listed::Hairpin(key.address().filter(|&it| key.address() == Some(it))?));
            }
            _ => return None,
        }
        Some(())
    }

    fn at(&mut self, destination: Destination) -> &mut Held {
        self.frontends.entry(destination).or_default()
    }

    fn list(&mut self, listed: Listed) {
        self.listed.insert(listed);
    }
}

fn is_usable(table: &FoundTable, family: Family) -> bool {
    let is_like = |found: &FoundSet, set: &Set| found.is_like(&set.declare(family));
    let sets_fit = (Set::fixed().iter())
        .all(|set| table.sets.get(&*set.name()).is_none_or(|found| is_like(found, set)));
    let clients_fit = (table.sets.iter().filter(|(name, _)| name.starts_with(CLIENTS)))
        .all(|(_, found)| found.is_like(&Set::any_clients(family)));
    let hooks_fit = Chain::FIXED.iter().all(|chain| {
        table.chains.get(&*chain.name()).is_none_or(|found| found.has_hook(chain.hook()))
    });
    sets_fit && clients_fit && hooks_fit
}
