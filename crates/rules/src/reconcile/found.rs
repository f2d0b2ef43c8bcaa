//! What a table holds when sluice takes it over.

use std::collections::{HashMap, HashSet};

use sluice_model::{Destination, Family, Name};
use sluice_netfilter::nft::{Bytes, Element, FoundSet, FoundTable, Value};

use crate::compile::entry::{self, Listed};
use crate::compile::held::Held;
use crate::layout::chain::Chain;
use crate::layout::set::{CLIENTS, Door, Packer, Scope, Set, Unpacker, prefix};

/// From this many elements on, looking them up is quicker than listing them.
const MANY: u32 = 30_000;
/// How many of a frontend's slots are looked up together.
const RUN: u32 = 16;

/// Which elements of a set to read.
pub enum Query<'a> {
    /// All of them.
    All,
    /// Those with these keys; of each run, only those before the first that is missing.
    Runs(&'a mut dyn Iterator<Item = Vec<Bytes>>),
}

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
    /// The frontends that stay although no plan has them.
    pub(crate) spared: HashSet<Destination>,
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
            spared: HashSet::new(),
        }
    }

    /// Takes in `table`, and has `read` pass on the elements of the named set that a query asks for.
    pub fn read<E>(
        family: Family,
        table: FoundTable,
        mut read: impl FnMut(&str, Query<'_>, &mut dyn FnMut(Element)) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut found = Self::nothing(family);
        if !is_usable(&table, family) {
            return Ok(Self { unusable: true, ..found });
        }
        // The frontends come first in this order.
        for set in Set::known().into_iter().filter(|set| !set.is_dynamic()) {
            let Some(count) = table.sets.get(&*set.name()).map(FoundSet::count) else { continue };
            let complete = match (&set, count) {
                (&Set::Backends(door, scope), Some(count @ MANY..)) => {
                    found.read_slots(door, scope, &mut read)? == count
                }
                _ => false,
            };
            if !complete {
                read(&set.name(), Query::All, &mut |element| found.add(&set, element))?;
            }
        }
        found.settle();
        Ok(Self { table, ..found })
    }

    /// Has a take-over leave the frontends of `service` as they are, unless a plan claims them. They
    /// stay until the next take-over, and so does all garbage, since they may lead to it.
    pub fn spare(&mut self, service: &Name) {
        let is_ours =
            |held: &Held| matches!(&held.verdict, Some((_, Some(it))) if entry::names(it, service));
        self.spared.extend(self.frontends.iter().filter(|it| is_ours(it.1)).map(|it| *it.0));
    }

    /// Looks up each frontend's slots from 0, and returns how many there are. Unlike a listing that
    /// takes linear time, but it finds only what is where it belongs.
    fn read_slots<E>(
        &mut self,
        door: Door,
        scope: Scope,
        read: &mut impl FnMut(&str, Query<'_>, &mut dyn FnMut(Element)) -> Result<(), E>,
    ) -> Result<u32, E> {
        let set = Set::Backends(door, scope);
        let mut open =
            Vec::from_iter(self.frontends.keys().copied().filter(|&to| Door::of(to) == door));
        let (mut slots, mut count) = (0..RUN, 0);
        while !open.is_empty() {
            let run = |&to| slots.clone().map(|slot| Packer::frontend(to).number(slot).0).collect();
            read(&set.name(), Query::Runs(&mut open.iter().map(run)), &mut |element| {
                count += 1;
                self.add(&set, element);
            })?;
            open.retain(|to| self.frontends[to].slots[scope as usize].len() == slots.end as usize);
            slots = slots.end..slots.end + RUN;
        }
        Ok(count)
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
            for ranges in &mut held.allowed_sources {
                ranges.sort_unstable();
                ranges.dedup();
            }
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
            (&Set::Counters(door, tally), _) => {
                self.at(key.frontend(door)?).counted[tally as usize] = true;
            }
            (Set::Restricted, _) => self.at(key.frontend(Door::Address)?).restricted = true,
            (&Set::AllowedSources(twin), _) => {
                let mut end = unpack(&element.key_end);
                let to = key
                    .frontend(Door::Address)
                    .filter(|&to| end.frontend(Door::Address) == Some(to))?;
                let range = prefix(key.address()?, end.address()?)?;
                self.at(to).allowed_sources[twin as usize].push(range);
            }
            (Set::ClusterIps, _) => self.list(Listed::ClusterIp(key.address()?)),
            (Set::DelegatedIps, _) => self.list(Listed::Delegated(key.address()?)),
            (Set::LocalEndpoints, _) => self.list(Listed::Local(key.address()?)),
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
    let sets_fit = (Set::known().iter())
        .all(|set| table.sets.get(&*set.name()).is_none_or(|found| is_like(found, set)));
    let clients_fit = (table.sets.iter().filter(|(name, _)| name.starts_with(CLIENTS)))
        .all(|(_, found)| found.is_like(&Set::any_clients(family)));
    let hooks_fit = Chain::FIXED.iter().chain(&Chain::RESETS).all(|chain| {
        table.chains.get(&*chain.name()).is_none_or(|found| found.has_hook(chain.hook()))
    });
    sets_fit && clients_fit && hooks_fit
}
