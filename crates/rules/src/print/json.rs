//! The ruleset as libnftables JSON, with one command to a line.

use std::io::{self, Write};

use nftables::expr::{self, Elem, NamedExpression as Named};
use nftables::schema::{self, NfCmd, NfListObject as Object};
use nftables::stmt::JumpTarget;
use nftables::types::{NfChainPolicy, NfChainType, NfFamily, NfHook};
use serde_json::{Value, json};
use sluice_model::Family;
use sluice_netfilter::nft::{self, Element, HookKind, HookPoint, Verdict};

use super::listing::{Listing, constants};
use super::syntax::json::{Json, constant, expression, rule};
use crate::layout::chain::Chain;
use crate::layout::field::Field;
use crate::layout::key::Data;
use crate::layout::set::Set;
use crate::layout::statement::concat;
use crate::layout::table::table;
use crate::reconcile::ruleset::Ruleset;

impl Ruleset {
    /// Writes the commands for `nft -j -f` that replace our tables by these.
    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        write_list("nftables", self.tables.iter().flat_map(|it| commands(&Listing::of(it))), out)
    }
}

/// Writes an object whose only member is the list `name`.
pub(super) fn write_list(
    name: &str,
    items: impl Iterator<Item = Value>,
    out: &mut dyn Write,
) -> io::Result<()> {
    write!(out, r#"{{"{name}":["#)?;
    for (index, item) in items.enumerate() {
        write!(out, "{}\n{item}", if index == 0 { "" } else { "," })?;
    }
    writeln!(out, "\n]}}")
}

fn commands(listing: &Listing) -> Vec<Value> {
    let (ours, name) = (listing.family, table(listing.family).name);
    let family = if ours == Family::V4 { NfFamily::IP } else { NfFamily::IP6 };
    let whole = || Object::Table(schema::Table { family, name: name.into(), handle: None });
    let mut commands = [NfCmd::Add(whole()), NfCmd::Delete(whole()), NfCmd::Add(whole())]
        .map(|it| json!(it))
        .to_vec();
    commands.extend(listing.chains.iter().map(|(chain, _)| add_chain(chain, family, name)));
    for (set, elements) in &listing.sets {
        commands.push(add_set(set, ours));
        if !elements.is_empty() {
            let elem = elements.iter().map(|it| element(set, it, ours)).collect();
            let elements = schema::Element { family, table: name.into(), name: set.name(), elem };
            commands.push(json!(NfCmd::Add(Object::Element(elements))));
        }
    }
    for (chain, rules) in &listing.chains {
        commands.extend(rules.iter().map(|statements| {
            // The `nftables` crate's schema has no rule that changes a map.
            let (chain, expr) = (chain.name(), rule(statements, ours));
            json!({ "add": { "rule": { "family": family, "table": name, "chain": chain, "expr": expr } } })
        }));
    }
    commands
}

fn add_chain(chain: &Chain, family: NfFamily, table: &str) -> Value {
    let hook = chain.hook();
    json!(NfCmd::Add(Object::Chain(schema::Chain {
        family,
        table: table.into(),
        name: chain.name(),
        _type: hook.map(|hook| match hook.kind {
            HookKind::Nat => NfChainType::NAT,
            HookKind::Filter => NfChainType::Filter,
        }),
        hook: hook.map(|hook| match hook.point {
            HookPoint::Prerouting => NfHook::Prerouting,
            HookPoint::Input => NfHook::Input,
            HookPoint::Output => NfHook::Output,
            HookPoint::Postrouting => NfHook::Postrouting,
        }),
        prio: hook.map(|hook| hook.priority),
        policy: hook.map(|_| NfChainPolicy::Accept),
        ..Default::default()
    })))
}

/// The `nftables` crate's schema has no `typeof`, no counters, and no type for verdicts or pins.
fn add_set(set: &Set, family: Family) -> Value {
    let describe = |fields: &[Field]| match fields {
        _ if set.needs_typeof() => json!({ "typeof": expression(&concat(fields), family) }),
        &[field] => json!(field.data_type.info(family).name),
        _ => fields.iter().map(|&field| field.data_type.info(family).name).collect(),
    };
    let mut object = json!({
        "family": table(family).family.to_string(),
        "table": table(family).name,
        "name": set.name(),
        "type": describe(&set.key()),
    });
    if let Some(size) = set.size() {
        object["size"] = json!(size);
    }
    if set.is_dynamic() {
        object["flags"] = json!(["timeout", "dynamic"]);
    }
    if set.has_counters() {
        object["stmt"] = json!([{ "counter": null }]);
    }
    object["map"] = match set.data() {
        Data::Nothing => return json!({ "add": { "set": object } }),
        Data::Verdict => json!("verdict"),
        Data::Fields(fields) => describe(fields),
    };
    json!({ "add": { "map": object } })
}

pub(super) fn element(set: &Set, element: &Element, family: Family) -> Json {
    let fields = |fields: &[Field], bytes: &[u8]| {
        let parts = Vec::from_iter(constants(fields, family, bytes).iter().map(constant));
        <[_; 1]>::try_from(parts).map_or_else(|it| Json::Named(Named::Concat(it)), |[only]| only)
    };
    let mut key = fields(&set.key(), &element.key);
    if let Some(comment) = element.comment.clone() {
        let comment = Some(comment.into());
        key = Json::Named(Named::Elem(Elem { val: key.into(), comment, ..Elem::default() }));
    }
    let value = match (&element.value, set.data()) {
        (nft::Value::Verdict(verdict), _) => Json::Verdict(match verdict.clone() {
            Verdict::Jump(target) => expr::Verdict::Jump(JumpTarget { target }),
            Verdict::Goto(target) => expr::Verdict::Goto(JumpTarget { target }),
            _ => expr::Verdict::Drop,
        }),
        (nft::Value::Bytes(bytes), Data::Fields(data)) => fields(data, bytes),
        _ => return key,
    };
    Json::List(vec![key, value])
}
