//! The chain of each address that has [port ranges](crate::layout::port_ranges).
//!
//! Several Services can have ranges on one address, so its chain is written after all their frontends.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::mem;
use std::net::IpAddr;

use sluice_model::{Destination, Plan};
use sluice_netfilter::nft::{self, Element, Value, Verdict};

use super::step::Step;
use super::table::Table;
use crate::compile::elements::Edit;
use crate::layout::chain::Chain;
use crate::layout::key::Packer;
use crate::layout::port_ranges::{RangeList, RangePart};
use crate::layout::set::Set;

#[derive(Debug, Default)]
pub(crate) struct PortRanges {
    /// The ports that each range serves, by address.
    wanted: HashMap<IpAddr, BTreeMap<Destination, Vec<RangePart>>>,
    written: HashMap<IpAddr, RangeList>,
    changed: BTreeSet<IpAddr>,
    /// The elements of an address that has preserved ranges, as the take-over found them.
    preserved: HashMap<IpAddr, FoundList>,
}

/// What the kernel has for one address.
#[derive(Clone, Debug, Default)]
pub(crate) struct FoundList {
    pub(super) is_listed: bool,
    pub(super) chain: Option<nft::Name>,
}

impl PortRanges {
    /// `plan` has the range `to`, or with `None` no plan has it.
    pub(super) fn set(&mut self, to: Destination, plan: Option<&Plan>) {
        let ranges = self.wanted.entry(to.address).or_default();
        let parts = plan.map(|it| it.served(to).map(|it| RangePart::new(to, it.ports())).collect());
        if ranges.get(&to) != parts.as_ref() {
            self.changed.insert(to.address);
        }
        match parts {
            Some(parts) => ranges.insert(to, parts),
            None => ranges.remove(&to),
        };
    }

    /// Adds to `copy` what this has for `address`.
    pub(super) fn copy(&self, address: IpAddr, copy: &mut Self) {
        copy.wanted.extend(self.wanted.get(&address).map(|it| (address, it.clone())));
        copy.written.extend(self.written.get(&address).map(|it| (address, it.clone())));
        copy.preserved.extend(self.preserved.get(&address).map(|it| (address, it.clone())));
    }

    /// The elements of all addresses, sorted.
    pub(crate) fn elements(&self) -> impl Iterator<Item = (Set, Element)> {
        BTreeMap::from_iter(&self.written).into_iter().flat_map(|(&address, list)| {
            [listed(address), leading_to(address, list.chain_name().into())]
        })
    }
}

impl Table {
    /// Leads each address whose ranges have changed to its new chain.
    pub(super) fn write_port_ranges(&mut self, step: &mut Step) {
        for address in mem::take(&mut self.port_ranges.changed) {
            let ranges = &mut self.port_ranges;
            let parts = ranges.wanted.get(&address).into_iter().flat_map(BTreeMap::values);
            let new = Some(RangeList::new(parts.flatten().cloned().collect()))
                .filter(|it| !it.parts.is_empty());
            let old = match &new {
                Some(new) => ranges.written.insert(address, new.clone()),
                None => ranges.wanted.remove(&address).and(ranges.written.remove(&address)),
            };
            let found = match &old {
                Some(old) => FoundList { is_listed: true, chain: Some(old.chain_name().into()) },
                None => (self.unclaimed.range_lists.remove(&address))
                    .or_else(|| ranges.preserved.remove(&address))
                    .unwrap_or_default(),
            };
            new.iter().flat_map(chains).for_each(|chain| self.acquire(chain, step));
            self.lead(address, found, new.map(|it| it.chain_name().into()), step);
            old.iter().flat_map(chains).for_each(|chain| self.release(&chain));
        }
    }

    /// At the end of a take-over, removes the addresses that no Service has claimed.
    pub(super) fn remove_unclaimed_ranges(&mut self, step: &mut Step) {
        let kept = self.unclaimed.preserved.iter().filter(|it| it.is_range());
        let kept = BTreeSet::from_iter(kept.map(|it| it.address));
        for (address, found) in mem::take(&mut self.unclaimed.range_lists) {
            match kept.contains(&address) {
                true => _ = self.port_ranges.preserved.insert(address, found),
                false => self.lead(address, found, None, step),
            }
        }
    }

    fn lead(&self, address: IpAddr, old: FoundList, new: Option<nft::Name>, step: &mut Step) {
        let mut edit = |edit, (set, element)| step.edit(self.family, edit, &set, element);
        let is_listed = new.is_some();
        match (old.chain, new) {
            (None, Some(new)) => edit(Edit::Add, leading_to(address, new)),
            (Some(old), None) => edit(Edit::Delete, leading_to(address, old)),
            (Some(old), Some(new)) if old != new => edit(Edit::Replace, leading_to(address, new)),
            _ => {}
        }
        if old.is_listed != is_listed {
            edit(if is_listed { Edit::Add } else { Edit::Delete }, listed(address));
        }
    }
}

/// Each after those that it calls.
fn chains(list: &RangeList) -> impl Iterator<Item = Chain> {
    list.sections().chain([list.clone()]).map(Chain::Ranges)
}

fn listed(address: IpAddr) -> (Set, Element) {
    (
        Set::RangeAddresses,
        Element { key: Packer::default().address(address).0, ..Element::default() },
    )
}

fn leading_to(address: IpAddr, chain: nft::Name) -> (Set, Element) {
    (Set::RangeLists, Element { value: Value::Verdict(Verdict::Goto(chain)), ..listed(address).1 })
}
