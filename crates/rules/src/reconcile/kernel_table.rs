//! The contents of a table as they were read from the kernel.

use std::collections::{HashMap, HashSet};

use sluice_model::{Destination, Family, Name};
use sluice_netfilter::nft::{Bytes, Element, SetDump, TableDump, Value};

use crate::compile::elements::FrontendElements;
use crate::compile::frontend::comment_names;
use crate::compile::shared::SharedAddress;
use crate::layout::chain::Chain;
use crate::layout::failover::FailoverSet;
use crate::layout::key::{FrontendKey, Packer, Scope, Unpacker, prefix};
use crate::layout::set::{CLIENTS, Set};

/// From this many elements on, looking them up is quicker than listing them.
const LOOK_UP_FROM: u32 = 30_000;
/// How many of a frontend's slots are looked up together.
const RUN_LENGTH: u32 = 16;

/// Which elements of a set to read.
pub enum Query<'a> {
    /// All of them.
    All,
    /// The elements with these keys. Each run of keys ends at the first that is missing.
    Runs(&'a mut dyn Iterator<Item = Vec<Bytes>>),
}

/// One family's table, as read from the kernel.
#[derive(Debug)]
pub struct KernelTable {
    pub(crate) family: Family,
    pub(crate) table: TableDump,
    /// A set or a chain has one of our names but another type, so the table must be recreated.
    pub(crate) incompatible: bool,
    pub(crate) frontends: HashMap<Destination, FrontendElements>,
    pub(crate) shared: HashSet<SharedAddress>,
    /// Elements of a form that we never write.
    pub(crate) unrecognised: Vec<(Set, Element)>,
    /// The frontends that are kept although no plan has them.
    pub(crate) preserved: HashSet<Destination>,
}

impl KernelTable {
    /// The state of a kernel that has no such table.
    pub fn absent(family: Family) -> Self {
        Self {
            family,
            table: TableDump::default(),
            incompatible: false,
            frontends: HashMap::new(),
            shared: HashSet::new(),
            unrecognised: Vec::new(),
            preserved: HashSet::new(),
        }
    }

    /// Reads the elements of `table`. `read` is called with the name of a set and a query, and
    /// passes on each element that the query selects.
    pub fn read<E>(
        family: Family,
        table: TableDump,
        mut read: impl FnMut(&str, Query<'_>, &mut dyn FnMut(Element)) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut found = Self::absent(family);
        if !is_compatible(&table, family) {
            return Ok(Self { incompatible: true, ..found });
        }
        // The maps of frontends come first in this order, which `read_slots` relies on.
        for set in Set::known().into_iter().filter(|set| !set.is_dynamic()) {
            let Some(count) = table.sets.get(&*set.name()).map(SetDump::count) else { continue };
            let complete = match (&set, count) {
                (&Set::Backends(keyed_by, scope), Some(count @ LOOK_UP_FROM..)) => {
                    found.read_slots(keyed_by, scope, &mut read)? == count
                }
                _ => false,
            };
            if !complete {
                read(&set.name(), Query::All, &mut |element| found.add(&set, element))?;
            }
        }
        found.sort_elements();
        Ok(Self { table, ..found })
    }

    /// The frontends that have any element in it.
    pub fn frontends(&self) -> impl Iterator<Item = Destination> {
        self.frontends.keys().copied()
    }

    /// Makes a take-over leave the frontends of `service` as they are, unless a plan claims them.
    /// They stay until the next take-over. So do all unused chains and sets, which they may refer
    /// to.
    pub fn preserve(&mut self, service: &Name) {
        for (&to, elements) in &self.frontends {
            if matches!(&elements.verdict, Some((_, Some(it))) if comment_names(it, service)) {
                self.preserved.insert(to);
            }
        }
    }

    /// Looks up each frontend's slots from 0, and returns how many there are. This takes linear
    /// time, where a listing takes quadratic time, but it misses slots after a gap or without a
    /// frontend.
    fn read_slots<E>(
        &mut self,
        keyed_by: FrontendKey,
        scope: Scope,
        read: &mut impl FnMut(&str, Query<'_>, &mut dyn FnMut(Element)) -> Result<(), E>,
    ) -> Result<u32, E> {
        let set = Set::Backends(keyed_by, scope);
        let mut open = Vec::from_iter(
            self.frontends.keys().copied().filter(|&to| FrontendKey::of(to) == keyed_by),
        );
        let (mut slots, mut count) = (0..RUN_LENGTH, 0);
        while !open.is_empty() {
            let run = |&to| slots.clone().map(|slot| Packer::frontend(to).number(slot).0).collect();
            read(&set.name(), Query::Runs(&mut open.iter().map(run)), &mut |element| {
                count += 1;
                self.add(&set, element);
            })?;
            open.retain(|to| self.frontends[to].slots[scope as usize].len() == slots.end as usize);
            slots = slots.end..slots.end + RUN_LENGTH;
        }
        Ok(count)
    }

    pub(crate) fn add(&mut self, set: &Set, element: Element) {
        if self.classify(set, &element).is_none() {
            let unrecognised = (set.clone(), element);
            if !self.unrecognised.contains(&unrecognised) {
                self.unrecognised.push(unrecognised);
            }
        }
    }

    /// The kernel lists elements in no order, and a slot may have been both looked up and listed.
    pub(crate) fn sort_elements(&mut self) {
        for elements in self.frontends.values_mut() {
            for items in elements
                .slots
                .iter_mut()
                .chain(&mut elements.pins)
                .chain(&mut elements.alternatives)
            {
                items.sort_unstable();
                items.dedup_by_key(|item| item.0);
            }
            for ranges in &mut elements.allowed_sources {
                ranges.sort_unstable();
                ranges.dedup();
            }
        }
    }

    fn classify(&mut self, set: &Set, element: &Element) -> Option<()> {
        let family = self.family;
        let unpack = |rest| Unpacker { family, rest };
        let mut key = unpack(&element.key);
        match (set, &element.value) {
            (&Set::Frontends(keyed_by), Value::Verdict(verdict)) => {
                self.at(key.frontend(keyed_by)?).verdict =
                    Some((verdict.clone(), element.comment.clone()));
            }
            (&Set::Affinity(keyed_by), Value::Verdict(verdict)) => {
                self.at(key.frontend(keyed_by)?).record_pin =
                    Some((verdict.clone(), element.comment.clone()));
            }
            (
                &(Set::Backends(keyed_by, scope)
                | Set::Pinned(keyed_by, scope)
                | Set::Failover(FailoverSet::Alternatives(keyed_by, scope))),
                Value::Bytes(value),
            ) => {
                let (to, item) =
                    (key.frontend(keyed_by)?, (key.number()?, unpack(value).backend()?));
                let elements = self.at(to);
                let map = match set {
                    Set::Backends(..) => &mut elements.slots,
                    Set::Pinned(..) => &mut elements.pins,
                    _ => &mut elements.alternatives,
                };
                map[scope as usize].push(item);
            }
            (&Set::Counters(keyed_by, kind), _) => {
                self.at(key.frontend(keyed_by)?).counted[kind as usize] = true;
            }
            (&Set::Failover(FailoverSet::Frontends(keyed_by)), _) => {
                self.at(key.frontend(keyed_by)?).has_failover = true
            }
            (Set::Failover(FailoverSet::OnTrial), _) => {
                self.add_shared(SharedAddress::OnTrial(key.frontend(FrontendKey::Address)?))
            }
            (Set::Restricted, _) => self.at(key.frontend(FrontendKey::Address)?).restricted = true,
            (&Set::AllowedSources(copy), _) => {
                let mut end = unpack(&element.key_end);
                let to = key
                    .frontend(FrontendKey::Address)
                    .filter(|&to| end.frontend(FrontendKey::Address) == Some(to))?;
                let range = prefix(key.address()?, end.address()?)?;
                self.at(to).allowed_sources[copy as usize].push(range);
            }
            (Set::ClusterIps, _) => self.add_shared(SharedAddress::ClusterIp(key.address()?)),
            (Set::DelegatedIps, _) => self.add_shared(SharedAddress::Delegated(key.address()?)),
            (Set::LocalEndpoints, _) => self.add_shared(SharedAddress::Local(key.address()?)),
            (Set::HealthChecks, _) => {
                let (address, port, ready_local) = (key.address()?, key.port()?, key.port()?);
                self.add_shared(SharedAddress::HealthCheck { address, port, ready_local });
            }
            (Set::PrimaryIp, _) => self.add_shared(SharedAddress::PrimaryIp(key.address()?)),
            (Set::AffinityEndpoints, _) => self.add_shared(SharedAddress::Affinity(key.address()?)),
            (Set::EqualOctets, _) => {
                let octet = key.octet().filter(|&it| key.octet() == Some(it))?;
                self.add_shared(SharedAddress::EqualOctets(octet));
            }
            _ => return None,
        }
        Some(())
    }

    fn at(&mut self, destination: Destination) -> &mut FrontendElements {
        self.frontends.entry(destination).or_default()
    }

    fn add_shared(&mut self, shared: SharedAddress) {
        self.shared.insert(shared);
    }
}

fn is_compatible(table: &TableDump, family: Family) -> bool {
    let is_like = |found: &SetDump, set: &Set| found.is_like(&set.declare(family));
    let sets_fit = (Set::known().iter())
        .all(|set| table.sets.get(&*set.name()).is_none_or(|found| is_like(found, set)));
    let clients_fit = (table.sets.iter().filter(|(name, _)| name.starts_with(CLIENTS)))
        .all(|(_, found)| found.is_like(&Set::any_clients(family)));
    let hooks_fit = Chain::known().all(|chain| {
        table.chains.get(&*chain.name()).is_none_or(|found| found.has_hook(chain.hook()))
    });
    sets_fit && clients_fit && hooks_fit
}
