//! The operations of a take-over, one to a line.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, Write};
use std::sync::Arc;

use serde_json::{Value, json};
use sluice_model::{Family, Host, Name, Plan};
use sluice_netfilter::nft::{self, Element, Operation};

use super::{json, syntax, text};
use crate::layout::set::Set;
use crate::layout::statement::Rule;
use crate::layout::table::table;
use crate::reconcile::kernel_table::KernelTable;
use crate::reconcile::ruleset::Ruleset;

/// The changes that would bring the kernel's tables to those that some plans need.
#[derive(Debug)]
pub struct Diff {
    ruleset: Ruleset,
    operations: Vec<(nft::Table, Operation)>,
    sets: HashMap<nft::Name, Set>,
}

impl Diff {
    /// Compares the tables in `found` with those for `plans`.
    pub fn new<'a>(
        found: Vec<KernelTable>,
        host: &Arc<Host>,
        plans: impl IntoIterator<Item = (&'a Name, &'a Arc<Plan>)>,
    ) -> Self {
        let mut operations = Vec::new();
        let Ok(ruleset) = Ruleset::take_over(found, host, plans, |step| {
            operations.extend(step.operations().cloned());
            Ok::<_, Infallible>(())
        });
        let sets =
            Family::BOTH.into_iter().flat_map(Set::known).map(|it| (it.name(), it)).collect();
        Self { ruleset, operations, sets }
    }

    /// Writes a line for each change, and nothing if the tables agree.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        self.changes().try_for_each(|change| change.write_text(out))
    }

    /// Writes `{"changes": [...]}`, with elements and rules in libnftables JSON.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        json::write_list("changes", self.changes().map(|change| change.to_json()), out)
    }

    fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.ruleset.tables.iter().flat_map(move |ours| {
            let (family, host, sets) = (ours.family, &ours.host, &self.sets);
            let chains: HashMap<_, _> = ours.all_chains().map(|it| (it.name(), it)).collect();
            let operations = self.operations.iter().filter(move |it| it.0 == table(family));
            operations.map(move |(_, operation)| {
                use {Action::*, Operation::*};
                let (action, object) = match operation {
                    AddTable => (Add, Object::Table),
                    DeleteTable => (Remove, Object::Table),
                    AddSet(set) => (Add, Object::Set(&set.name)),
                    DeleteSet(name) => (Remove, Object::Set(name)),
                    AddChain(name, _) => (Add, Object::Chain(name)),
                    DeleteChain(name) => (Remove, Object::Chain(name)),
                    SetRules(name, _) => {
                        let rules = chains.get(name).map(|chain| chain.rules(host, family));
                        (Replace, Object::Rules(name, rules.unwrap_or_default()))
                    }
                    AddElement(set, it) => (Add, Object::Element(set, sets.get(set), it)),
                    ReplaceElement(set, it) => (Replace, Object::Element(set, sets.get(set), it)),
                    DeleteElement(set, it) => (Remove, Object::Element(set, sets.get(set), it)),
                };
                Change { family, action, object }
            })
        })
    }
}

struct Change<'a> {
    family: Family,
    action: Action,
    object: Object<'a>,
}

#[derive(Clone, Copy)]
enum Action {
    Add,
    Remove,
    Replace,
}

enum Object<'a> {
    Table,
    Set(&'a str),
    Chain(&'a str),
    Rules(&'a str, Vec<Rule>),
    /// The name of the element's set, that set if we know its layout, and the element.
    Element(&'a str, Option<&'a Set>, &'a Element),
}

impl Object<'_> {
    /// The kind of the object, and the name of its set or chain.
    fn title(&self) -> (&'static str, Option<&str>) {
        match *self {
            Self::Table => ("table", None),
            Self::Set(name) => ("set", Some(name)),
            Self::Chain(name) => ("chain", Some(name)),
            Self::Rules(name, _) => ("rules", Some(name)),
            Self::Element(name, ..) => ("element", Some(name)),
        }
    }
}

impl Change<'_> {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        // Any program may have written the names and comments that were read from the kernel.
        let mut print = |line: String| writeln!(out, "{}", line.replace(char::is_control, " "));
        let (family, (kind, name)) = (self.family, self.object.title());
        let sign = match self.action {
            Action::Add => '+',
            Action::Remove => '-',
            Action::Replace => '~',
        };
        let mut line = format!("{sign} {kind} {} {}", table(family).family, table(family).name);
        line.extend(name.into_iter().flat_map(|name| [" ", name]));
        if let Object::Element(_, set, element) = self.object {
            let text = set.map(|set| text::element(set, element, family));
            line += &format!(" {{ {} }}", text.unwrap_or_default());
        }
        print(line)?;
        if let Object::Rules(_, rules) = &self.object {
            for rule in rules {
                print(format!("    {}", syntax::text::rule(rule, family)))?;
            }
        }
        Ok(())
    }

    fn to_json(&self) -> Value {
        let (family, (kind, name)) = (self.family, self.object.title());
        let action = match self.action {
            Action::Add => "add",
            Action::Remove => "remove",
            Action::Replace => "replace",
        };
        let mut change = json!({
            "action": action,
            "kind": kind,
            "family": table(family).family.to_string(),
            "table": table(family).name,
            "name": name,
        });
        match &self.object {
            Object::Element(_, set, element) => {
                change["element"] = json!(set.map(|set| json::element(set, element, family)));
            }
            Object::Rules(_, rules) => {
                change["rules"] = rules.iter().map(|it| syntax::json::rule(it, family)).collect();
            }
            Object::Table | Object::Set(_) | Object::Chain(_) => {}
        }
        change
    }
}
