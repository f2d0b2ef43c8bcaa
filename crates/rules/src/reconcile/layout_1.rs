//! The frontends of a table of layout 1, which led straight to their chains.

use std::mem;

use sluice_model::{Destination, Name};
use sluice_netfilter::nft::{self, Element, Value, Verdict};

use super::kernel_table::KernelTable;
use super::step::Step;
use super::table::Table;
use crate::compile::elements::FrontendElements;
use crate::compile::frontend::comment_names;
use crate::layout::dispatch::NumberKind;
use crate::layout::key::{FrontendKey, Scope, Unpacker};

/// The maps in which they are.
pub(super) const MAPS: [(&str, FrontendKey); 2] =
    [("addresses", FrontendKey::Address), ("nodeports", FrontendKey::NodePort)];

/// An element of those maps.
#[derive(Debug)]
pub(super) struct OldRoute {
    to: Destination,
    chain: nft::Name,
    comment: String,
}

impl KernelTable {
    pub(super) fn add_old_route(&mut self, keyed_by: FrontendKey, element: Element) {
        let mut key = Unpacker { family: self.family, rest: &element.key };
        let Some(to) = key.frontend(keyed_by) else { return };
        self.at(to);
        if let (Value::Verdict(Verdict::Jump(chain)), Some(comment)) =
            (element.value, element.comment)
        {
            self.old_routes.push(OldRoute { to, chain, comment });
        }
    }

    /// The frontends of `service` that have endpoints, and that only layout 1 leads to.
    pub(super) fn old_frontends_of(&self, service: &Name) -> impl Iterator<Item = Destination> {
        let named = self.old_routes.iter().filter(|it| comment_names(&it.comment, service));
        named.map(|it| it.to).filter(|to| {
            let elements = &self.frontends[to];
            !elements.has_route() && !elements.slots[Scope::Main as usize].is_empty()
        })
    }
}

impl Table {
    /// Leads each preserved frontend to its old chain by a number, since the new rules do not read the
    /// old maps. A chain that has been rewritten finds no source ranges for it, and admits nobody.
    pub(super) fn number_old_routes(&mut self, step: &mut Step) {
        for OldRoute { to, chain, comment } in mem::take(&mut self.unclaimed.old_routes) {
            let Some(old) = self.preserved.get(&to).filter(|it| !it.has_route()).cloned() else {
                continue;
            };
            let mut new = FrontendElements { comment: Some(comment), ..old.clone() };
            let number = self.number(NumberKind::Route, chain, &old, step);
            new.numbers[NumberKind::Route as usize] = Some(number.get());
            step.write_frontend(self.family, to, &old, &new);
            self.preserved.insert(to, new);
        }
    }
}
