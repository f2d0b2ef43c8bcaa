//! The parts of libnftables JSON that the `nftables` crate's schema lacks.

use nftables::expr::Expression;
use nftables::schema::{NfCmd, NfListObject, Rule};
use serde_json::{Value, json};
use sluice_model::Family;

use super::json::key;
use super::type_name;
use crate::layout::set::{Data, Set};
use crate::layout::statement::Field;
use crate::table;

/// The schema has no `typeof`, no counters, and no type for verdicts or pins.
pub(super) fn add_set(set: &Set, family: Family) -> Value {
    let describe = |fields: &[Field]| match fields {
        _ if set.needs_typeof() => json!({ "typeof": key(fields, family) }),
        &[field] => json!(type_name(field, family)),
        _ => fields.iter().map(|&field| type_name(field, family)).collect(),
    };
    let mut object = json!({
        "family": table(family).family.to_string(),
        "table": table(family).name,
        "name": set.name(),
        "type": describe(&set.key()),
    });
    if set.has_intervals() {
        object["flags"] = json!(["interval"]);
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

/// The schema has no statement that changes a map.
pub(super) fn change_map(
    operation: &str,
    map: &Set,
    key: &Expression<'_>,
    data: &Expression<'_>,
) -> Value {
    json!({ "map": { "op": operation, "elem": key, "data": data, "map": format!("@{}", map.name()) } })
}

/// And so it has no rule that holds one.
pub(super) fn add_rule(rule: Rule<'_>, statements: Vec<Value>) -> Value {
    let mut command = json!(NfCmd::Add(NfListObject::Rule(rule)));
    command["add"]["rule"]["expr"] = statements.into();
    command
}
