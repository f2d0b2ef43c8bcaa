//! The contents of a table as they were read from the kernel.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use sluice_model::{Backend, Destination, Family, Name};
use sluice_netfilter::nft::{self, Element, TableDump, Value, Verdict};

use super::layout_1::OldRoute;
use super::port_ranges::FoundList;
use crate::compile::elements::FrontendElements;
use crate::compile::frontend::comment_names;
use crate::compile::shared::SharedAddress;
use crate::layout::dispatch::NumberKind;
use crate::layout::failover::FailoverSet;
use crate::layout::key::{FrontendKey, Unpacker};
use crate::layout::port_ranges::range_pin;
use crate::layout::set::Set;

/// One family's table, as read from the kernel.
#[derive(Debug)]
pub struct KernelTable {
    pub(crate) family: Family,
    pub(crate) table: TableDump,
    /// A set or a chain has one of our names but another type, so the table must be recreated.
    pub(crate) incompatible: bool,
    pub(crate) frontends: HashMap<Destination, FrontendElements>,
    pub(crate) shared: HashSet<SharedAddress>,
    /// The port ranges among the frontends, by address.
    pub(super) ranges: HashMap<IpAddr, BTreeSet<Destination>>,
    pub(super) range_lists: BTreeMap<IpAddr, FoundList>,
    /// The number that leads to each chain.
    pub(crate) chain_numbers: BTreeMap<(NumberKind, nft::Name), u32>,
    /// The maps that were read by key, and may have elements that were not found.
    pub(crate) unlisted: Vec<Set>,
    /// Elements of a form that we never write.
    pub(crate) unrecognised: Vec<(Set, Element)>,
    /// The frontends that are kept although no plan has them.
    pub(crate) preserved: HashSet<Destination>,
    pub(super) old_routes: Vec<OldRoute>,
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
            ranges: HashMap::new(),
            range_lists: BTreeMap::new(),
            chain_numbers: BTreeMap::new(),
            unlisted: Vec::new(),
            unrecognised: Vec::new(),
            preserved: HashSet::new(),
            old_routes: Vec::new(),
        }
    }

    /// Whether the kernel has no such table, or one with nothing in it.
    pub fn is_absent(&self) -> bool {
        !self.incompatible && self.table.chains.is_empty() && self.table.sets.is_empty()
    }

    /// The frontends that have any element in it.
    pub fn frontends(&self) -> impl Iterator<Item = Destination> {
        self.frontends.keys().copied()
    }

    /// Makes a take-over leave the frontends of `service` as they are, unless a plan claims them.
    /// They stay until the next take-over. So do all unused chains and sets, which they may refer
    /// to.
    pub fn preserve(&mut self, service: &Name) {
        // Such a table was never in force, and may hold any part of the Service.
        if !self.table.is_hooked() {
            return;
        }
        let old = Vec::from_iter(self.old_frontends_of(service));
        self.preserved.extend(old);
        for (&to, elements) in &self.frontends {
            if elements.comment.as_ref().is_some_and(|it| comment_names(it, service)) {
                self.preserved.insert(to);
            }
        }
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
            elements.allowed_sources.sort_unstable();
            elements.allowed_sources.dedup();
        }
    }

    fn classify(&mut self, set: &Set, element: &Element) -> Option<()> {
        let family = self.family;
        let unpack = |rest| Unpacker { family, rest };
        let mut key = unpack(&element.key);
        match (set, &element.value) {
            (&Set::Numbers(kind, keyed_by), Value::Bytes(value)) => {
                let elements = self.at(key.frontend(keyed_by)?);
                elements.numbers[kind as usize] = Some(unpack(value).number()?);
                if kind == NumberKind::Route {
                    elements.comment = element.comment.clone();
                }
            }
            (&Set::Chains(kind), Value::Verdict(verdict)) => {
                let (Verdict::Jump(name) | Verdict::Goto(name)) = verdict else { return None };
                kind.verdict(name.clone()).filter(|it| it == verdict)?;
                let number = key.number()?;
                let first = self.chain_numbers.entry((kind, name.clone())).or_insert(number);
                (*first == number).then_some(())?;
            }
            (
                &(Set::Backends(keyed_by, scope)
                | Set::Pinned(keyed_by, scope)
                | Set::Failover(FailoverSet::Alternatives(keyed_by, scope))),
                Value::Bytes(value),
            ) => {
                let backend = unpack(value).backend(keyed_by)?;
                let (to, number) = match set {
                    _ if keyed_by != FrontendKey::Range => (key.frontend(keyed_by)?, key.number()?),
                    Set::Backends(..) => (key.frontend(keyed_by)?, key.number()?),
                    Set::Pinned(..) => self.range_of_pin(key, |_| Some(backend))?,
                    // The only alternative of a range is to the endpoint in slot 0.
                    _ => self.range_of_pin(key, |it| {
                        let first = it.slots[scope as usize].iter().find(|slot| slot.0 == 0);
                        first.map(|slot| slot.1)
                    })?,
                };
                let elements = self.at(to);
                let map = match set {
                    Set::Backends(..) => &mut elements.slots,
                    Set::Pinned(..) => &mut elements.pins,
                    _ => &mut elements.alternatives,
                };
                map[scope as usize].push((number, backend));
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
            (Set::Failover(FailoverSet::OwnFrontends), _) => {
                self.add_shared(SharedAddress::OwnFrontend(key.frontend(FrontendKey::Address)?))
            }
            (Set::RangeAddresses, _) => {
                self.range_lists.entry(key.address()?).or_default().is_listed = true;
            }
            (Set::RangeLists, Value::Verdict(Verdict::Goto(chain))) => {
                self.range_lists.entry(key.address()?).or_default().chain = Some(chain.clone());
            }
            (&Set::Restricted(keyed_by), _) => self.at(key.frontend(keyed_by)?).restricted = true,
            (&Set::AllowedSources(keyed_by, length), _) => {
                let to = key.frontend(keyed_by)?;
                let range =
                    IpNet::new(key.address()?, length).ok().filter(|it| *it == it.trunc())?;
                self.at(to).allowed_sources.push(range);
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

    /// The range to which the key of a pin belongs, and the pin. The key has no ID, so the ranges of
    /// its address are tried, each with the endpoint that `pinned` expects the pin to stand for.
    fn range_of_pin(
        &self,
        mut key: Unpacker<'_>,
        pinned: impl Fn(&FrontendElements) -> Option<Backend>,
    ) -> Option<(Destination, u32)> {
        let (address, protocol, pin) = (key.address()?, key.protocol()?, key.number()?);
        let has_pin = |to| pinned(&self.frontends[&to]).is_some_and(|it| range_pin(to, it) == pin);
        let mut ranges = self.ranges.get(&address)?.iter().copied();
        Some((ranges.find(|&to| to.protocol == protocol && has_pin(to))?, pin))
    }

    pub(super) fn at(&mut self, destination: Destination) -> &mut FrontendElements {
        if destination.is_range() {
            self.ranges.entry(destination.address).or_default().insert(destination);
        }
        self.frontends.entry(destination).or_default()
    }

    fn add_shared(&mut self, shared: SharedAddress) {
        self.shared.insert(shared);
    }
}
