//! The ruleset for people and programs to read.

mod diff;
mod gaps;
mod json;
mod text;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use sluice_model::{Family, Protocol};
use sluice_netfilter::nft::{Element, HookPoint};

use crate::Ruleset;
use crate::compile::elements::FrontendElements;
use crate::layout::chain::Chain;
use crate::layout::set::{Set, Unpacker, prefix};
use crate::layout::statement::{Field, Rule};
use crate::reconcile::table::Table;

impl Ruleset {
    /// Writes a script for `nft -f` that replaces our tables by these.
    pub fn write_text(&self, out: &mut dyn io::Write) -> io::Result<()> {
        self.tables.iter().try_for_each(|table| text::write(&Listing::of(table), out))
    }

    /// Writes the same as libnftables JSON.
    pub fn write_json(&self, out: &mut dyn io::Write) -> io::Result<()> {
        json::write(self.tables.iter().map(Listing::of), out)
    }
}

/// A table in a fixed order. Its elements are the bytes that the kernel would get.
struct Listing {
    family: Family,
    sets: BTreeMap<Set, Vec<Element>>,
    /// Each before those that it calls.
    chains: Vec<(Chain, Vec<Rule>)>,
}

impl Listing {
    fn of(table: &Table) -> Self {
        let clients = table.clients.keys().cloned().map(Set::Clients);
        let mut sets: BTreeMap<_, Vec<_>> =
            Set::fixed(&table.host).chain(clients).map(|set| (set, Vec::new())).collect();
        let mut add = |set: &Set, element| sets.entry(set.clone()).or_default().push(element);
        for (&to, compiled) in BTreeMap::from_iter(&table.frontends) {
            FrontendElements::default()
                .diff(&compiled.elements(), to, |_, set, element| add(set, element));
        }
        for shared in BTreeMap::from_iter(&table.shared).into_keys() {
            let (set, element) = shared.element();
            add(&set, element);
        }
        let used = table.chains.iter().filter(|(_, users)| **users > 0).map(|(chain, _)| chain);
        let mut chains: Vec<_> = used.cloned().chain(Chain::fixed(&table.host).cloned()).collect();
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

/// One field of an element.
enum Literal {
    Address(IpAddr),
    Range(IpNet),
    Protocol(Protocol),
    Number(u32),
}

impl Literal {
    /// The fields in `bytes`. With `end`, those that differ there are ranges.
    fn read(fields: &[Field], family: Family, bytes: &[u8], end: &[u8]) -> Vec<Self> {
        let [mut first, mut last] = [bytes, end].map(|rest| Unpacker { family, rest });
        let read = |field: &Field, from: &mut Unpacker<'_>| match field {
            Field::Source | Field::Destination | Field::OriginalDestination => {
                from.address().map(Self::Address)
            }
            Field::Protocol | Field::ConnectionProtocol => from.protocol().map(Self::Protocol),
            Field::Port | Field::OriginalPort => from.port().map(|it| Self::Number(it.into())),
            Field::Slot(_) | Field::Pin => from.number().map(Self::Number),
        };
        let both = |field| match (read(field, &mut first)?, read(field, &mut last)) {
            (Self::Address(first), Some(Self::Address(last))) if first != last => {
                prefix(first, last).map(Self::Range)
            }
            (literal, _) => Some(literal),
        };
        fields.iter().map_while(both).collect()
    }
}

fn type_name(field: Field, family: Family) -> &'static str {
    match (field, family) {
        (Field::Source | Field::Destination | Field::OriginalDestination, Family::V4) => {
            "ipv4_addr"
        }
        (Field::Source | Field::Destination | Field::OriginalDestination, Family::V6) => {
            "ipv6_addr"
        }
        (Field::Protocol | Field::ConnectionProtocol, _) => "inet_proto",
        (Field::Port | Field::OriginalPort, _) => "inet_service",
        (Field::Slot(_), _) => "integer",
        (Field::Pin, _) => "classid",
    }
}

fn hook_name(point: HookPoint) -> &'static str {
    match point {
        HookPoint::Prerouting => "prerouting",
        HookPoint::Input => "input",
        HookPoint::Output => "output",
        HookPoint::Postrouting => "postrouting",
    }
}
