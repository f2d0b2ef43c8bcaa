//! The counters of `--service-metrics`: the rules that count, and how to read the result.
//!
//! Each frontend is an element of two sets whose elements have counters. A rule counts by finding it.

use sluice_model::{Destination, Family, Host};
use sluice_netfilter::nft::{self, Compare, Element};

use crate::layout::set::{FrontendKey, Set, Unpacker};
use crate::layout::statement::{Rule, Statement};
use crate::table;

/// What is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Tally {
    /// First packets, whatever becomes of them.
    New,
    /// Those of them that are rejected or dropped.
    Rejected,
}

impl Tally {
    pub(crate) const BOTH: [Self; 2] = [Self::New, Self::Rejected];
}

/// One tally of the frontends of one family and kind.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    family: Family,
    keyed_by: FrontendKey,
    /// What they count.
    pub tally: Tally,
}

impl Counters {
    /// All that a family's table has.
    pub fn of(family: Family) -> impl Iterator<Item = Self> {
        let with_key = move |keyed_by| Tally::BOTH.map(|tally| Self { family, keyed_by, tally });
        FrontendKey::BOTH.into_iter().flat_map(with_key)
    }

    /// The set that holds them.
    pub fn set(self) -> (nft::Table, nft::Name) {
        (table(self.family), Set::Counters(self.keyed_by, self.tally).name())
    }

    /// A frontend and its count. `None` for an element that we did not write.
    pub fn read(self, element: &Element) -> Option<(Destination, u64)> {
        let to = Unpacker { family: self.family, rest: &element.key }.frontend(self.keyed_by)?;
        Some((to, element.packets?))
    }
}

/// The rule that counts a new connection, if the node counts.
pub(crate) fn count_new(host: &Host, keyed_by: FrontendKey) -> Option<Rule> {
    host.service_metrics.then(|| vec![count(keyed_by, Tally::New)])
}

/// `refusal` is a rule that ends in a reject or a drop. If the node counts, a copy that also counts
/// goes first for each door by which the packet may have come. The original stays, so that a missing
/// counter lets nothing through.
pub(crate) fn count_refusal(host: &Host, keys: &[FrontendKey], refusal: Rule) -> Vec<Rule> {
    let counted = |&keyed_by| {
        let mut rule = refusal.clone();
        rule.insert(refusal.len() - 1, count(keyed_by, Tally::Rejected));
        rule
    };
    let mut rules = Vec::from_iter(keys.iter().filter(|_| host.service_metrics).map(counted));
    rules.push(refusal);
    rules
}

fn count(keyed_by: FrontendKey, tally: Tally) -> Statement {
    Statement::In(Compare::Is, Set::Counters(keyed_by, tally))
}
