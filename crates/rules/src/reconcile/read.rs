//! How a table is read back.
//!
//! The kernel takes quadratic time to list a set, and linear time to look its elements up. So the
//! large maps are read by the keys that the other maps suggest.

use sluice_model::{Destination, Family};
use sluice_netfilter::nft::{Bytes, Element, SetDump, TableDump};

use super::kernel_table::KernelTable;
use crate::layout::affinity::OWN_MAP_PREFIX;
use crate::layout::chain::Chain;
use crate::layout::dispatch::NumberKind;
use crate::layout::key::{FrontendKey, Packer, Scope, Unpacker};
use crate::layout::pin::pins;
use crate::layout::set::Set;

/// From this many elements on, looking them up is quicker than listing them.
const LOOK_UP_FROM: u32 = 30_000;
/// How many keys are looked up together.
const RUN_LENGTH: u32 = 16;
/// The maps in which layout 1 has its frontends.
const LAYOUT_1_FRONTENDS: [(&str, FrontendKey); 2] =
    [("addresses", FrontendKey::Address), ("nodeports", FrontendKey::NodePort)];

/// Which elements of a set to read.
pub enum Query<'a> {
    /// All of them.
    All,
    /// The elements with these keys. Each run of keys ends at the first that is missing.
    Runs(&'a mut dyn Iterator<Item = Vec<Bytes>>),
}

/// It is called with the name of a set, and passes on each element that the query selects.
type Read<'a, E> = dyn FnMut(&str, Query<'_>, &mut dyn FnMut(Element)) -> Result<(), E> + 'a;

impl KernelTable {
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
        for (name, keyed_by) in LAYOUT_1_FRONTENDS.iter().filter(|it| table.sets.contains_key(it.0))
        {
            read(name, Query::All, &mut |element| {
                if let Some(to) = (Unpacker { family, rest: &element.key }).frontend(*keyed_by) {
                    found.at(to);
                }
            })?;
        }
        let has_counts = table.sets.values().any(|set| set.count().is_some());
        // In this order the frontends come before their slots, and the slots before the pins.
        for set in Set::known(family).filter(|set| !set.is_dynamic()) {
            let Some(count) = table.sets.get(&*set.name()).map(SetDump::count) else { continue };
            let may_be_large = count.map_or(!has_counts, |count| count >= LOOK_UP_FROM);
            let looked_up = match set {
                Set::Backends(keyed_by, scope) if may_be_large => {
                    Some(found.look_up_slots(keyed_by, scope, &mut read)?)
                }
                // The thread that looks for strays could not tell the range of a pin.
                Set::Pinned(keyed_by, scope) if may_be_large && keyed_by != FrontendKey::Range => {
                    Some(found.look_up_pins(keyed_by, scope, &mut read)?)
                }
                _ => None,
            };
            match (looked_up, count) {
                (Some(_), Some(_)) if looked_up == count => {}
                (Some(LOOK_UP_FROM..), None) => found.unlisted.push(set),
                _ => read(&set.name(), Query::All, &mut |element| found.add(&set, element))?,
            }
        }
        found.sort_elements();
        Ok(Self { table, ..found })
    }

    /// Looks up each frontend's slots from 0, and returns how many there are. It misses slots after
    /// a gap or without a frontend.
    fn look_up_slots<E>(
        &mut self,
        keyed_by: FrontendKey,
        scope: Scope,
        read: &mut Read<'_, E>,
    ) -> Result<u32, E> {
        let set = Set::Backends(keyed_by, scope);
        let mut open =
            Vec::from_iter(self.frontends().filter(|&to| FrontendKey::of(to) == keyed_by));
        let (mut slots, mut count) = (0..RUN_LENGTH, 0);
        while !open.is_empty() {
            let mut runs = open.iter().map(|&to| slots.clone().map(|it| key(to, it)).collect());
            count += self.look_up(&set, &mut runs, read)?;
            open.retain(|to| self.frontends[to].slots[scope as usize].len() == slots.end as usize);
            slots = slots.end..slots.end + RUN_LENGTH;
        }
        Ok(count)
    }

    /// The same for the pins of the endpoints in those slots.
    fn look_up_pins<E>(
        &mut self,
        keyed_by: FrontendKey,
        scope: Scope,
        read: &mut Read<'_, E>,
    ) -> Result<u32, E> {
        let mut wanted = Vec::new();
        for (&to, elements) in self.frontends.iter().filter(|it| FrontendKey::of(*it.0) == keyed_by)
        {
            // Layout 1 has no numbers.
            if elements.numbers[NumberKind::Recorder as usize].is_some()
                || elements.numbers[NumberKind::Route as usize].is_none()
            {
                let backends = Vec::from_iter(elements.slots[scope as usize].iter().map(|it| it.1));
                wanted.push((to, Vec::from_iter(pins(to, &backends).into_iter().map(|it| it.0))));
            }
        }
        let mut runs = wanted.iter().flat_map(|(to, pins)| {
            pins.chunks(RUN_LENGTH as usize)
                .map(|run| run.iter().map(|&it| Packer::pinned(*to, it).0).collect())
        });
        self.look_up(&Set::Pinned(keyed_by, scope), &mut runs, read)
    }

    fn look_up<E>(
        &mut self,
        set: &Set,
        runs: &mut dyn Iterator<Item = Vec<Bytes>>,
        read: &mut Read<'_, E>,
    ) -> Result<u32, E> {
        let mut count = 0;
        read(&set.name(), Query::Runs(runs), &mut |element| {
            count += 1;
            self.add(set, element);
        })?;
        Ok(count)
    }
}

fn key(to: Destination, number: u32) -> Bytes {
    Packer::frontend(to).number(number).0
}

fn is_compatible(table: &TableDump, family: Family) -> bool {
    let is_like = |found: &SetDump, set: &Set| found.is_like(&set.declare(family));
    let sets_fit = Set::known(family)
        .all(|set| table.sets.get(&*set.name()).is_none_or(|found| is_like(found, &set)));
    let clients_fit = (table.sets.iter().filter(|(name, _)| name.starts_with(OWN_MAP_PREFIX)))
        .all(|(_, found)| found.is_like(&Set::any_clients(family)));
    let source_ranges = FrontendKey::RESTRICTABLE.map(|it| Chain::SourceRanges(it, Vec::new()));
    let hooks_fit = Chain::known().chain(source_ranges).all(|chain| {
        table.chains.get(&*chain.name()).is_none_or(|found| found.has_hook(chain.hook()))
    });
    sets_fit && clients_fit && hooks_fit
}
