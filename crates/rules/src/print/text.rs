//! The ruleset as a script for `nft -f`.

use std::io::{self, Write};

use sluice_model::Family;
use sluice_netfilter::nft::{Element, Value};

use super::listing::{Listing, constants};
use super::syntax::text::{self, join};
use crate::layout::field::Field;
use crate::layout::key::Data;
use crate::layout::set::Set;
use crate::layout::table::table;
use crate::reconcile::ruleset::Ruleset;

impl Ruleset {
    /// Writes a script for `nft -f` that replaces our tables by these.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        self.tables.iter().try_for_each(|table| write(&Listing::of(table), out))
    }
}

fn write(listing: &Listing, out: &mut dyn Write) -> io::Result<()> {
    let family = listing.family;
    let name = format!("{} {}", table(family).family, table(family).name);
    writeln!(out, "add table {name}\ndelete table {name}\ntable {name} {{")?;
    for (chain, rules) in &listing.chains {
        writeln!(out, "\tchain {} {{", chain.name())?;
        if let Some(hook) = chain.hook() {
            let (kind, point, priority) = (hook.kind.name(), hook.point.name(), hook.priority);
            writeln!(out, "\t\ttype {kind} hook {point} priority {priority}; policy accept;")?;
        }
        for rule in rules {
            writeln!(out, "\t\t{}", text::rule(rule, family))?;
        }
        writeln!(out, "\t}}\n")?;
    }
    for (index, (set, elements)) in listing.sets.iter().enumerate() {
        let gap = if index == 0 { "" } else { "\n" };
        let kind = if set.data() == Data::Nothing { "set" } else { "map" };
        writeln!(out, "{gap}\t{kind} {} {{\n\t\t{}", set.name(), set_type(set, family))?;
        if let Some(size) = set.size() {
            writeln!(out, "\t\tsize {size}")?;
        }
        if set.is_dynamic() {
            writeln!(out, "\t\tflags dynamic,timeout")?;
        }
        if set.has_counters() {
            writeln!(out, "\t\tcounter")?;
        }
        if !elements.is_empty() {
            writeln!(out, "\t\telements = {{")?;
            for item in elements {
                writeln!(out, "\t\t\t{},", element(set, item, family))?;
            }
            writeln!(out, "\t\t}}")?;
        }
        writeln!(out, "\t}}")?;
    }
    writeln!(out, "}}")
}

fn set_type(set: &Set, family: Family) -> String {
    let describe = |fields: &[Field]| match set.needs_typeof() {
        true => join(fields.iter().map(|it| text::field(it, family)), " . "),
        false => join(fields.iter().map(|it| it.data_type.info(family).name), " . "),
    };
    let keyword = if set.needs_typeof() { "typeof" } else { "type" };
    let key = describe(&set.key());
    match set.data() {
        Data::Nothing => format!("{keyword} {key}"),
        Data::Verdict => format!("{keyword} {key} : verdict"),
        Data::Fields(fields) => format!("{keyword} {key} : {}", describe(fields)),
    }
}

pub(super) fn element(set: &Set, element: &Element, family: Family) -> String {
    let decode = |fields: &[Field], bytes: &[u8]| {
        join(constants(fields, family, bytes).iter().map(text::constant), " . ")
    };
    let mut key = decode(&set.key(), &element.key);
    if let Some(comment) = &element.comment {
        key += &format!(" comment \"{comment}\"");
    }
    match (&element.value, set.data()) {
        (Value::Verdict(verdict), _) => format!("{key} : {}", text::verdict(verdict)),
        (Value::Bytes(bytes), Data::Fields(data)) => {
            format!("{key} : {}", decode(data, bytes))
        }
        _ => key,
    }
}
