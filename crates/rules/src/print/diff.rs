//! The steps of a take-over, one operation a line.

use std::collections::HashMap;
use std::io::{self, Write};
use std::sync::Arc;

use sluice_model::{Host, Name, Plan};
use sluice_netfilter::nft::{Element, Operation};

use super::text;
use crate::chain::Chain;
use crate::set::Set;
use crate::table::Table;
use crate::{Found, Ruleset, table};

impl Ruleset {
    /// Writes what would bring the tables in `found` to those for `plans`: nothing if they agree.
    pub fn write_diff<'a>(
        found: Vec<Found>,
        host: &Arc<Host>,
        plans: impl IntoIterator<Item = (&'a Name, &'a Arc<Plan>)>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut operations = Vec::new();
        let ruleset = Self::take_over(found, host, plans, |step| {
            operations.extend(step.prepare.iter().chain(&step.change).cloned());
            io::Result::Ok(())
        })?;
        ruleset.tables.iter().try_for_each(|ours| {
            let here = operations.iter().filter(|it| it.0.family == table(ours.family).family);
            write(ours, here.map(|(_, operation)| operation), out)
        })
    }
}

fn write<'a>(
    ours: &Table,
    operations: impl Iterator<Item = &'a Operation>,
    out: &mut dyn Write,
) -> io::Result<()> {
    let family = ours.family;
    let at = format!("{} {}", table(family).family, table(family).name);
    let sets: HashMap<_, _> = Set::known().into_iter().map(|it| (it.name(), it)).collect();
    let chains = ours.chains.keys().cloned().chain(Chain::fixed(&ours.host).cloned());
    let chains: HashMap<_, _> = chains.map(|it| (it.name(), it)).collect();
    let element = |set: &str, element: &Element| {
        let text = sets.get(set).map(|set| text::element(set, element, family));
        format!("element {at} {set} {{ {} }}", text.unwrap_or_default())
    };
    // Names and comments that were read from the kernel may be anyone's.
    let mut print = |line: String| writeln!(out, "{}", line.replace(char::is_control, " "));
    for operation in operations {
        print(match operation {
            Operation::AddTable => format!("+ table {at}"),
            Operation::DeleteTable => format!("- table {at}"),
            Operation::AddSet(set) => format!("+ set {at} {}", set.name),
            Operation::DeleteSet(name) => format!("- set {at} {name}"),
            Operation::AddChain(name, _) => format!("+ chain {at} {name}"),
            Operation::DeleteChain(name) => format!("- chain {at} {name}"),
            Operation::SetRules(name, _) => format!("~ rules {at} {name}"),
            Operation::AddElement(set, it) => format!("+ {}", element(set, it)),
            Operation::ReplaceElement(set, it) => format!("~ {}", element(set, it)),
            Operation::DeleteElement(set, it) => format!("- {}", element(set, it)),
        })?;
        if let Operation::SetRules(name, _) = operation
            && let Some(chain) = chains.get(name)
        {
            for rule in chain.rules(&ours.host, family) {
                let statements = rule.iter().map(|it| text::statement(it, family));
                print(format!("    {}", Vec::from_iter(statements).join(" ")))?;
            }
        }
    }
    Ok(())
}
