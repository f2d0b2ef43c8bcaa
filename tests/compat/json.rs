//! Takes JSON documents apart, so that they can be compared field by field.

use std::collections::BTreeSet;

use serde_json::Value;

/// These fields hold libnftables JSON, whose content follows the table's layout.
const OPAQUE: [&str; 3] = ["nftables", "element", "rules"];

/// The path of every field, such as `.routes[].verdict`, and again with its type unless it is null.
pub(crate) fn fields(document: &Value) -> BTreeSet<String> {
    let mut fields = BTreeSet::new();
    collect_fields("", document, &mut fields);
    fields
}

fn collect_fields(path: &str, value: &Value, fields: &mut BTreeSet<String>) {
    fields.insert(path.into());
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| collect_fields(&format!("{path}[]"), item, fields));
            "array"
        }
        Value::Object(object) => {
            for (key, value) in object {
                let value = if OPAQUE.contains(&key.as_str()) { &Value::Null } else { value };
                collect_fields(&format!("{path}.{key}"), value, fields);
            }
            "object"
        }
    };
    fields.insert(format!("{path} ({kind})"));
}

/// The JSON pointer and the value of everything that is not an object.
pub(crate) fn leaves(value: &Value) -> Vec<(String, &Value)> {
    let Value::Object(object) = value else { return vec![(String::new(), value)] };
    let children = object.iter().flat_map(|(key, child)| {
        leaves(child).into_iter().map(move |(pointer, leaf)| (format!("/{key}{pointer}"), leaf))
    });
    children.collect()
}
