//! How a table is read back.
//!
//! The kernel takes quadratic time to list a set, and linear time to look its elements up. So the
//! large maps are read by the keys that the other maps suggest.

use std::cmp::Reverse;

use sluice_model::{Destination, Family};
use sluice_netfilter::nft::{self, Bytes, Element, SetDump, TableDump};

use super::kernel_table::KernelTable;
use super::layout_1;
use crate::compile::elements::key_in;
use crate::layout::affinity::OWN_MAP_PREFIX;
use crate::layout::chain::Chain;
use crate::layout::dispatch::NumberKind;
use crate::layout::failover::FailoverSet;
use crate::layout::key::{FrontendKey, Scope};
use crate::layout::pin::pins;
use crate::layout::set::Set;

/// From this many elements on, looking them up is quicker than listing them.
const LOOK_UP_FROM: u32 = 30_000;
/// How many keys are looked up together.
const RUN_LENGTH: u32 = 16;
/// How many frontends one query is for.
const FRONTENDS_PER_QUERY: usize = 32;

/// Which elements of one set to read.
pub struct Query(Selection);

enum Selection {
    All(Set),
    /// These slots or pins of each frontend.
    Numbered(Set, Vec<(Destination, Vec<u32>)>),
    Layout1(&'static str, FrontendKey),
}

impl Query {
    /// The set's name.
    pub fn set(&self) -> nft::Name {
        match &self.0 {
            Selection::All(set) | Selection::Numbered(set, _) => set.name(),
            Selection::Layout1(name, _) => nft::Name::Borrowed(name),
        }
    }

    /// The keys to look up, or `None` for all elements. Each run ends at the first key that is missing.
    pub fn runs(&self) -> Option<impl Iterator<Item = Vec<Bytes>>> {
        let Selection::Numbered(set, frontends) = &self.0 else { return None };
        Some(frontends.iter().flat_map(move |(to, numbers)| {
            let runs = numbers.chunks(RUN_LENGTH as usize);
            runs.map(move |run| run.iter().map(|&number| key_in(set, *to, number).0).collect())
        }))
    }
}

/// Queries that may be answered in any order, or all at once.
pub type Queries<'a> = dyn Iterator<Item = Query> + Send + 'a;

/// Takes an element, with the query that has selected it.
type Each<'a> = dyn FnMut(&Query, Element) + Send + 'a;
type Read<'a, E> = dyn FnMut(&mut Queries<'_>, &mut Each<'_>) -> Result<(), E> + 'a;

impl KernelTable {
    /// Reads the elements of `table`. `read` passes on each element that its queries select.
    pub fn read<E>(
        family: Family,
        table: TableDump,
        mut read: impl FnMut(&mut Queries<'_>, &mut Each<'_>) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut found = Self::absent(family);
        if !is_compatible(&table, family) {
            return Ok(Self { incompatible: true, ..found });
        }
        let has_counts = table.sets.values().any(|set| set.count().is_some());
        let (mut first, mut by_key, mut last) = (Vec::new(), Vec::new(), Vec::new());
        for set in Set::known(family).filter(|set| !set.is_dynamic()) {
            let Some(count) = table.sets.get(&*set.name()).map(SetDump::count) else { continue };
            let may_be_large = count.map_or(!has_counts, |count| count >= LOOK_UP_FROM);
            match set {
                // Only the slots tell the range of such a pin.
                Set::Pinned(FrontendKey::Range, _)
                | Set::Failover(FailoverSet::Alternatives(FrontendKey::Range, _)) => last.push(set),
                Set::Backends(..) | Set::Pinned(..) if may_be_large => by_key.push((set, count)),
                _ => first.push((set, count)),
            }
        }
        // So that no long listing begins when the others have ended.
        first.sort_by_key(|&(_, count)| Reverse(count));
        let old = layout_1::MAPS.into_iter().filter(|it| table.sets.contains_key(it.0));
        let old = old.map(|(name, keyed_by)| Selection::Layout1(name, keyed_by));
        found.select(old.chain(first.into_iter().map(|it| Selection::All(it.0))), &mut read)?;

        // In this order the slots come before the pins.
        for (set, count) in by_key {
            let looked_up = match set {
                Set::Backends(keyed_by, scope) => {
                    found.look_up_slots(keyed_by, scope, &mut read)?
                }
                Set::Pinned(keyed_by, scope) => found.look_up_pins(keyed_by, scope, &mut read)?,
                _ => 0,
            };
            match count {
                Some(count) if count == looked_up => {}
                None if looked_up >= LOOK_UP_FROM => found.unlisted.push(set),
                _ => _ = found.select([Selection::All(set)].into_iter(), &mut read)?,
            }
        }
        found.select(last.into_iter().map(Selection::All), &mut read)?;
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
        let mut open =
            Vec::from_iter(self.frontends().filter(|&to| FrontendKey::of(to) == keyed_by));
        let (mut slots, mut count) = (0..RUN_LENGTH, 0);
        while !open.is_empty() {
            let numbered = |&to: &_| (to, slots.clone().collect());
            let select = |some: &[_]| {
                Selection::Numbered(
                    Set::Backends(keyed_by, scope),
                    some.iter().map(numbered).collect(),
                )
            };
            count += self.select(open.chunks(FRONTENDS_PER_QUERY).map(select), read)?;
            open.retain(|to| self.frontends[to].slots[scope as usize].len() == slots.end as usize);
            slots = slots.end..2 * slots.end;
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
            if elements.numbers[NumberKind::Recorder as usize].is_some() || !elements.has_route() {
                let backends = Vec::from_iter(elements.slots[scope as usize].iter().map(|it| it.1));
                wanted.push((to, Vec::from_iter(pins(to, &backends).into_iter().map(|it| it.0))));
            }
        }
        let select = |some: &[_]| Selection::Numbered(Set::Pinned(keyed_by, scope), some.to_vec());
        self.select(wanted.chunks(FRONTENDS_PER_QUERY).map(select), read)
    }

    /// Takes in the selected elements, and returns how many there are.
    fn select<E>(
        &mut self,
        selections: impl Iterator<Item = Selection> + Send,
        read: &mut Read<'_, E>,
    ) -> Result<u32, E> {
        let (mut queries, mut count) = (selections.map(Query).peekable(), 0);
        if queries.peek().is_none() {
            return Ok(0);
        }
        read(&mut queries, &mut |query, element| {
            count += 1;
            match query.0 {
                Selection::All(ref set) | Selection::Numbered(ref set, _) => self.add(set, element),
                Selection::Layout1(_, keyed_by) => self.add_old_route(keyed_by, element),
            }
        })?;
        Ok(count)
    }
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
