//! The elements of one frontend, and the edits that change them.

use ipnet::IpNet;
use sluice_model::{Backend, Destination};
use sluice_netfilter::nft::{Element, Value, Verdict};

use super::shared::SharedAddress;
use crate::layout::failover::FailoverSet;
use crate::layout::key::{FrontendKey, Packer, Scope};
use crate::layout::set::{CounterKind, RangeCopy, Set};

/// A verdict and its comment.
type CommentedVerdict = (Verdict, Option<String>);

/// The elements that have one destination in their key. Those that were read from the kernel may be
/// inconsistent with each other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FrontendElements {
    pub(crate) verdict: Option<CommentedVerdict>,
    pub(crate) record_pin: Option<CommentedVerdict>,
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
    /// For each copy, sorted.
    pub(crate) allowed_sources: [Vec<IpNet>; 2],
}

/// What is done to an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Edit {
    Add,
    Replace,
    Delete,
}

impl FrontendElements {
    /// Passes to `emit` the edits that turn `self` into `new`.
    ///
    /// A very large Service needs several commits, so the edits come in an order that can be cut
    /// anywhere: a verdict never leads to slots that are not there.
    pub(crate) fn diff(
        &self,
        new: &Self,
        to: Destination,
        mut emit: impl FnMut(Edit, &Set, Element),
    ) {
        let (keyed_by, key) = (FrontendKey::of(to), Packer::frontend(to));
        let verdict = |old: &Option<CommentedVerdict>, new: &Option<CommentedVerdict>| {
            let edit = match (old, new) {
                (Some(_), None) => Edit::Delete,
                (None, Some(_)) => Edit::Add,
                _ if old != new => Edit::Replace,
                _ => return None,
            };
            let (verdict, comment) = new.clone().or_else(|| old.clone())?;
            Some((edit, Element { value: Value::Verdict(verdict), comment, ..plain(key.clone()) }))
        };
        let mut frontend = verdict(&self.verdict, &new.verdict);
        if let Some((edit, element)) = frontend.take_if(|(edit, _)| *edit == Edit::Delete) {
            emit(edit, &Set::Frontends(keyed_by), element);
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
        self.diff_source_ranges(new, &key, &mut emit);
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
        let numbered = |&(number, backend): &(u32, Backend)| Element {
            value: Value::Bytes(Packer::backend(backend).0),
            ..plain(key.clone().number(number))
        };
        for (map, old, new) in maps.clone() {
            for item in new {
                match find(old, item.0) {
                    None => emit(Edit::Add, &map, numbered(item)),
                    Some(old) if old != item.1 => emit(Edit::Replace, &map, numbered(item)),
                    Some(_) => {}
                }
            }
        }

        if let Some((edit, element)) = verdict(&self.record_pin, &new.record_pin) {
            emit(edit, &Set::Affinity(keyed_by), element);
        }
        if let Some((edit, element)) = frontend {
            emit(edit, &Set::Frontends(keyed_by), element);
        }
        for (map, old, new) in maps {
            for item in old.iter().rev().filter(|item| find(new, item.0).is_none()) {
                emit(Edit::Delete, &map, numbered(item));
            }
        }
    }

    /// The shared addresses on which the frontend may rely.
    pub(crate) fn shared(&self, to: Destination) -> impl Iterator<Item = SharedAddress> {
        let endpoints = self.slots.iter().flatten().map(|(_, backend)| backend.address);
        (endpoints.flat_map(|it| [SharedAddress::Affinity(it), SharedAddress::Local(it)]))
            .chain([SharedAddress::ClusterIp(to.address)])
    }

    /// Old ranges are deleted before new ones are added, because the kernel refuses an overlap.
    fn diff_source_ranges(
        &self,
        new: &Self,
        key: &Packer,
        emit: &mut impl FnMut(Edit, &Set, Element),
    ) {
        if self.restricted && !new.restricted {
            emit(Edit::Delete, &Set::Restricted, plain(key.clone()));
        }
        for copy in RangeCopy::BOTH {
            let [old, new] = [self, new].map(|it| &it.allowed_sources[copy as usize]);
            for (edit, these, those) in [(Edit::Delete, old, new), (Edit::Add, new, old)] {
                for range in these.iter().filter(|range| those.binary_search(range).is_err()) {
                    let [key, key_end] =
                        [range.network(), range.broadcast()].map(|it| key.clone().address(it).0);
                    let element = Element { key, key_end, ..Element::default() };
                    emit(edit, &Set::AllowedSources(copy), element);
                }
            }
        }
        if new.restricted && !self.restricted {
            emit(Edit::Add, &Set::Restricted, plain(key.clone()));
        }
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
