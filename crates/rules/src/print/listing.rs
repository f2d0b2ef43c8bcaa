//! A table in the order in which it is printed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sluice_model::Family;
use sluice_netfilter::nft::Element;

use crate::compile::elements::FrontendElements;
use crate::layout::chain::Chain;
use crate::layout::dispatch::NumberKind;
use crate::layout::field::{DataType, Field};
use crate::layout::key::Unpacker;
use crate::layout::set::Set;
use crate::layout::statement::{Constant, Rule};
use crate::reconcile::numbers;
use crate::reconcile::table::Table;

/// A table in a fixed order. Its elements are the bytes that the kernel would get.
pub(super) struct Listing {
    pub(super) family: Family,
    pub(super) sets: BTreeMap<Set, Vec<Element>>,
    /// Each before those that it calls.
    pub(super) chains: Vec<(Chain, Vec<Rule>)>,
}

impl Listing {
    pub(super) fn of(table: &Table) -> Self {
        let in_use = table.prefix_lengths.iter().filter(|(_, users)| **users > 0);
        let in_use =
            Vec::from_iter(in_use.map(|(&(key, length), _)| Set::AllowedSources(key, length)));
        let used = table.chains.iter().filter(|(_, users)| **users > 0).map(|(chain, _)| chain);
        let fixed =
            Chain::fixed(&table.host).chain(table.all_source_ranges(|it| !in_use.contains(&it)));
        let mut chains: Vec<_> = used.cloned().chain(fixed).collect();
        let clients = chains.iter().filter_map(|chain| match chain {
            Chain::LoadPin(map) => Some(Set::Clients(map.clone())),
            _ => None,
        });
        let on_demand = clients.chain(in_use);
        let mut sets: BTreeMap<_, Vec<_>> =
            Set::fixed(&table.host).chain(on_demand).map(|set| (set, Vec::new())).collect();
        let mut add = |set: &Set, element| sets.entry(set.clone()).or_default().push(element);
        for (&to, compiled) in BTreeMap::from_iter(&table.frontends) {
            FrontendElements::default()
                .diff(&compiled.elements(to), to, |_, set, element| add(set, element));
        }
        for shared in BTreeMap::from_iter(&table.shared).into_keys() {
            let (set, element) = shared.element();
            add(&set, element);
        }
        table.port_ranges.elements().for_each(|(set, element)| add(&set, element));
        for kind in NumberKind::CHAINS {
            for (number, name) in BTreeMap::from_iter(table.numbers[kind as usize].iter()) {
                let element = numbers::element(kind, number.get(), name.clone());
                element.into_iter().for_each(|it| add(&Set::Chains(kind), it));
            }
        }
        chains.sort_by_key(|chain| {
            (chain.hook().map_or(u8::MAX, |it| it.point as u8), Reverse(chain.clone()))
        });
        let with_rules = |chain: Chain| {
            let rules = chain.rules(&table.host, table.family);
            (chain, rules)
        };
        Self { family: table.family, sets, chains: chains.into_iter().map(with_rules).collect() }
    }
}

/// Decodes the key or the value of an element.
pub(super) fn constants(fields: &[Field], family: Family, bytes: &[u8]) -> Vec<Constant> {
    let mut from = Unpacker { family, rest: bytes };
    let read = |field: &Field| match field.data_type {
        DataType::Address => from.address().map(|it| Constant::Prefix(it.into())),
        DataType::InetProto => from.protocol().map(Constant::Protocol),
        DataType::InetService => from.port().map(|it| Constant::Number(it.into())),
        DataType::Byte => from.octet().map(|it| Constant::Number(it.into())),
        _ => from.number().map(Constant::Number),
    };
    fields.iter().map_while(read).collect()
}
