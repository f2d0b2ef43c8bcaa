//! A kernel that is as strict as the real one about references, and that can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use sluice_model::Family;
use sluice_netfilter::nft::{self, Bytes, Element, Expression, Operation, Value, Verdict};

use crate::layout::dispatch::NumberKind::Route;
use crate::layout::key::{FrontendKey, Packer, Scope, Unpacker};
use crate::layout::pin::pin_at;
use crate::layout::set::Set;
use crate::layout::table::table;
use crate::reconcile::kernel_table::KernelTable;
use crate::reconcile::step::Step;

type Id = (sluice_netfilter::Family, String);

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Fake {
    chains: BTreeMap<Id, Vec<Vec<Expression>>>,
    sets: BTreeMap<Id, BTreeMap<Bytes, Element>>,
}

impl Fake {
    /// Commits each operation by itself, and checks each state on the way.
    pub(super) fn apply(&mut self, step: &Step) {
        let mut replaced = BTreeSet::new();
        for (table, operation) in step.operations() {
            if let Operation::ReplaceElement(set, element) = operation {
                assert!(replaced.insert((table, set, &element.key)), "twice: {operation:?}");
            }
            self.operate(*table, operation);
            self.check_references();
            self.check_slots();
        }
    }

    /// The elements, as a new daemon would read them. It finds no chains, and writes them again.
    pub(super) fn read(&self, family: Family) -> KernelTable {
        let mut found = KernelTable::absent(family);
        for set in Set::known(family) {
            self.elements(family, &set).rev().for_each(|it| found.add(&set, it.clone()));
        }
        found.sort_elements();
        found
    }

    /// The same table with each frontend's endpoints in order. Their slots depend on history, and so
    /// does the alternative to the endpoint in slot 0, which is checked here and then left out.
    pub(super) fn canonical(&self) -> Self {
        let mut canonical = self.clone();
        for ((family, name), elements) in &mut canonical.sets {
            let Some(prefix) = name.strip_suffix("alternatives") else { continue };
            let slots = &self.sets[&(*family, format!("{prefix}backends"))];
            let family =
                if *family == sluice_netfilter::Family::Ip { Family::V4 } else { Family::V6 };
            let keyed_by = match prefix.split('-').next() {
                Some("address") => FrontendKey::Address,
                Some("nodeport") => FrontendKey::NodePort,
                _ => FrontendKey::Range,
            };
            let mut found = mem::take(elements);
            for first in slots.values().filter(|it| it.key.ends_with(&[0; 4])) {
                let unpack = |rest| Unpacker { family, rest };
                let Value::Bytes(value) = &first.value else { panic!("{first:?}") };
                let to = unpack(&first.key).frontend(keyed_by).unwrap();
                let pin = pin_at(to, unpack(value).backend(keyed_by).unwrap());
                let Some(element) = found.remove(&Packer::pinned(to, pin).0) else { continue };
                let second = slots.get(&Packer::frontend(to).number(1).0);
                assert!(second.is_none_or(|it| it.value == element.value));
                assert_ne!(first.value, element.value);
                elements.insert(first.key.clone(), Element::default());
            }
            assert!(found.is_empty(), "these are not for slot 0: {found:?}");
        }
        for (_, elements) in canonical.sets.iter_mut().filter(|(id, _)| id.1.ends_with("backends"))
        {
            let mut values: Vec<_> = (elements.values())
                .map(|it| (frontend(&it.key).to_vec(), format!("{:?}", it.value), it.value.clone()))
                .collect();
            values.sort_by(|a, b| (&a.0, &a.1).cmp(&(&b.0, &b.1)));
            elements.values_mut().zip(values).for_each(|(it, (.., value))| it.value = value);
        }
        canonical
    }

    pub(super) fn without_chains(&self) -> Self {
        let mut rest = Self { sets: self.sets.clone(), ..Self::default() };
        rest.sets.retain(|_, elements| !elements.is_empty());
        rest
    }

    fn operate(&mut self, table: nft::Table, operation: &Operation) {
        let id = |name: &str| (table.family, name.to_owned());
        let key = |element: &Element| element.key.clone();
        let done = match operation {
            Operation::AddTable => true,
            Operation::DeleteTable => false,
            Operation::AddSet(set) => {
                self.sets.entry(id(&set.name)).or_default();
                true
            }
            Operation::AddChain(name, _) => {
                self.chains.entry(id(name)).or_default();
                true
            }
            Operation::DeleteSet(name) => self.sets.remove(&id(name)).is_some(),
            Operation::DeleteChain(name) => self.chains.remove(&id(name)).is_some(),
            Operation::SetRules(name, rules) => {
                self.chains.insert(id(name), rules.clone()).is_some()
            }
            Operation::AddElement(set, new) => {
                self.sets.get_mut(&id(set)).unwrap().insert(key(new), new.clone()).is_none()
            }
            Operation::ReplaceElement(set, new) => {
                let old = self.sets.get_mut(&id(set)).unwrap().insert(key(new), new.clone());
                old.is_some_and(|old| old != *new)
            }
            Operation::DeleteElement(set, old) => {
                self.sets.get_mut(&id(set)).unwrap().remove(&key(old)).is_some()
            }
        };
        assert!(done, "refused or needless: {operation:?}");
    }

    fn check_references(&self) {
        let check = |family, verdict: &Verdict| {
            if let Verdict::Jump(chain) | Verdict::Goto(chain) = verdict {
                assert!(self.chains.contains_key(&(family, chain.to_string())), "no chain {chain}");
            }
        };
        for (&(family, _), rules) in &self.chains {
            for expression in rules.iter().flatten() {
                match expression {
                    Expression::Verdict(verdict) => check(family, verdict),
                    Expression::Member(_, _, map)
                    | Expression::Vmap(_, map)
                    | Expression::Lookup { map, .. }
                    | Expression::Update { map, .. } => {
                        assert!(self.sets.contains_key(&(family, map.to_string())), "no set {map}");
                    }
                    _ => {}
                }
            }
        }
        for (&(family, _), elements) in &self.sets {
            for element in elements.values() {
                if let Value::Verdict(verdict) = &element.value {
                    check(family, verdict);
                }
            }
        }
    }

    /// A frontend leads to a chain. If that routes it, it has slot 0, to which every draw falls back.
    fn check_slots(&self) {
        for (family, keyed_by) in
            Family::BOTH.into_iter().flat_map(|it| FrontendKey::ALL.map(|keyed_by| (it, keyed_by)))
        {
            let firsts: BTreeSet<_> = (self
                .elements(family, &Set::Backends(keyed_by, Scope::Main)))
            .filter(|it| it.key.ends_with(&[0; 4]))
            .map(|it| frontend(&it.key))
            .collect();
            let routes: BTreeMap<_, _> =
                self.elements(family, &Set::Chains(Route)).map(|it| (&it.key, &it.value)).collect();
            for element in self.elements(family, &Set::Numbers(Route, keyed_by)) {
                let Value::Bytes(number) = &element.value else { panic!("{element:?}") };
                let Some(Value::Verdict(Verdict::Jump(chain))) = routes.get(number) else {
                    panic!("no chain for {element:?}");
                };
                let is_routed = !chain.starts_with("no-");
                assert!(!is_routed || firsts.contains(&element.key[..]), "no slot for {element:?}");
            }
        }
    }

    fn elements(
        &self,
        family: Family,
        set: &Set,
    ) -> impl DoubleEndedIterator<Item = &Element> + use<'_> {
        let elements = self.sets.get(&(table(family).family, set.name().into_owned()));
        elements.into_iter().flat_map(BTreeMap::values)
    }
}

fn frontend(key_with_slot: &[u8]) -> &[u8] {
    &key_with_slot[..key_with_slot.len() - 4]
}
