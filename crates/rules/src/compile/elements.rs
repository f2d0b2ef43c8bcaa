//! The elements of one frontend, and the edits that change them.

use ipnet::IpNet;
use sluice_model::{Backend, Destination};
use sluice_netfilter::nft::{Element, Value};

use super::shared::SharedAddress;
use crate::layout::dispatch::NumberKind;
use crate::layout::failover::FailoverSet;
use crate::layout::key::{FrontendKey, Packer, Scope};
use crate::layout::set::{CounterKind, Set};

/// The elements that have one destination in their key. Those that were read from the kernel may be
/// inconsistent with each other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FrontendElements {
    /// For each kind of number, the frontend's.
    pub(crate) numbers: [Option<u32>; 3],
    /// The comment on its route.
    pub(crate) comment: Option<String>,
    /// For each scope, sorted by slot.
    pub(crate) slots: [Vec<(u32, Backend)>; 2],
    /// For each scope, sorted by pin.
    pub(crate) pins: [Vec<(u32, Backend)>; 2],
    /// For each scope, sorted by the pin of the endpoint that has failed.
    pub(crate) alternatives: [Vec<(u32, Backend)>; 2],
    pub(crate) has_failover: bool,
    /// For each kind of counter, whether the frontend has one.
    pub(crate) counted: [bool; 2],
    pub(crate) restricted: bool,
    /// Sorted.
    pub(crate) allowed_sources: Vec<IpNet>,
}

/// What is done to an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Edit {
    Add,
    Replace,
    Delete,
}

impl FrontendElements {
    pub(crate) fn has_route(&self) -> bool {
        self.numbers[NumberKind::Route as usize].is_some()
    }

    /// Passes to `emit` the edits that turn `self` into `new`.
    ///
    /// A very large Service needs several commits, so the edits come in an order that can be cut
    /// anywhere: a route never leads to slots that are not there, and no slot is
    /// without its restriction.
    pub(crate) fn diff(
        &self,
        new: &Self,
        to: Destination,
        mut emit: impl FnMut(Edit, &Set, Element),
    ) {
        let (keyed_by, key) = (FrontendKey::of(to), Packer::frontend(to));
        let number = |kind: NumberKind| {
            let [old, new] = [self, new].map(|it| {
                let comment = it.comment.as_ref().filter(|_| kind == NumberKind::Route);
                it.numbers[kind as usize].map(|number| (number, comment))
            });
            let edit = match (old, new) {
                (Some(_), None) => Edit::Delete,
                (None, Some(_)) => Edit::Add,
                _ if old != new => Edit::Replace,
                _ => return None,
            };
            let (number, comment) = new.or(old)?;
            let value = Value::Bytes(Packer::default().number(number).0);
            let element = Element { value, comment: comment.cloned(), ..plain(key.clone()) };
            Some((edit, Set::Numbers(kind, keyed_by), element))
        };
        let mut route = number(NumberKind::Route);
        if let Some((edit, map, element)) = route.take_if(|(edit, ..)| *edit == Edit::Delete) {
            emit(edit, &map, element);
        }

        for kind in CounterKind::BOTH {
            let [had, has] = [self, new].map(|it| it.counted[kind as usize]);
            if had != has {
                let edit = if has { Edit::Add } else { Edit::Delete };
                emit(edit, &Set::Counters(keyed_by, kind), plain(key.clone()));
            }
        }
        if self.has_failover != new.has_failover {
            let edit = if new.has_failover { Edit::Add } else { Edit::Delete };
            emit(edit, &Set::Failover(FailoverSet::Frontends(keyed_by)), plain(key.clone()));
        }
        new.ranges_missing_from(self, to).for_each(|(set, it)| emit(Edit::Add, &set, it));
        if new.restricted && !self.restricted {
            emit(Edit::Add, &Set::Restricted(keyed_by), plain(key.clone()));
        }
        // Ranges that go are deleted before a new Service's endpoints can be reached through them.
        let mut old_ranges = self.ranges_missing_from(new, to);
        if new.restricted {
            old_ranges.by_ref().for_each(|(set, it)| emit(Edit::Delete, &set, it));
        }
        let maps = Scope::BOTH.into_iter().enumerate().flat_map(|(index, scope)| {
            [
                (Set::Backends(keyed_by, scope), &self.slots[index], &new.slots[index]),
                (Set::Pinned(keyed_by, scope), &self.pins[index], &new.pins[index]),
                (
                    Set::Failover(FailoverSet::Alternatives(keyed_by, scope)),
                    &self.alternatives[index],
                    &new.alternatives[index],
                ),
            ]
        });
        let numbered = |map: &Set, &(number, backend): &(u32, Backend)| Element {
            value: Value::Bytes(Packer::backend(backend).0),
            ..plain(key_in(map, to, number))
        };
        for (map, old, new) in maps.clone() {
            for item in new {
                match find(old, item.0) {
                    None => emit(Edit::Add, &map, numbered(&map, item)),
                    Some(old) if old != item.1 => emit(Edit::Replace, &map, numbered(&map, item)),
                    Some(_) => {}
                }
            }
        }

        let numbers = [number(NumberKind::Port), number(NumberKind::Recorder), route];
        numbers.into_iter().flatten().for_each(|(edit, map, element)| emit(edit, &map, element));
        for (map, old, new) in maps {
            for item in old.iter().rev().filter(|item| find(new, item.0).is_none()) {
                emit(Edit::Delete, &map, numbered(&map, item));
            }
        }
        if self.restricted && !new.restricted {
            emit(Edit::Delete, &Set::Restricted(keyed_by), plain(key.clone()));
        }
        old_ranges.for_each(|(set, it)| emit(Edit::Delete, &set, it));
    }

    /// The shared addresses on which the frontend may rely.
    pub(crate) fn shared(&self, to: Destination) -> impl Iterator<Item = SharedAddress> {
        let endpoints = self.slots.iter().flatten().map(|(_, backend)| backend.address);
        (endpoints.flat_map(|it| [SharedAddress::Affinity(it), SharedAddress::Local(it)]))
            .chain([SharedAddress::ClusterIp(to.address)])
    }

    fn ranges_missing_from(
        &self,
        other: &Self,
        to: Destination,
    ) -> impl Iterator<Item = (Set, Element)> {
        let ranges = self.allowed_sources.iter();
        ranges.filter(|it| other.allowed_sources.binary_search(it).is_err()).map(move |range| {
            let set = Set::AllowedSources(FrontendKey::of(to), range.prefix_len());
            (set, plain(Packer::frontend(to).address(range.network())))
        })
    }
}

/// The key of the slot or the pin `number` of the frontend `to`.
pub(crate) fn key_in(map: &Set, to: Destination, number: u32) -> Packer {
    match map {
        Set::Backends(..) => Packer::frontend(to).number(number),
        _ => Packer::pinned(to, number),
    }
}

fn plain(key: Packer) -> Element {
    Element { key: key.0, ..Element::default() }
}

fn find(items: &[(u32, Backend)], number: u32) -> Option<Backend> {
    // Slots are dense, so the number is nearly always the index.
    let direct = items.get(number as usize).filter(|item| item.0 == number);
    let searched = || Some(&items[items.binary_search_by_key(&number, |item| item.0).ok()?]);
    direct.or_else(searched).map(|item| item.1)
}
