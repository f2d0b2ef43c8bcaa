//! A parsed file that remembers which fields were asked for. The others are the unknown ones.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::FileError;
use crate::v1alpha1::{API_VERSION, KIND};

pub(super) struct Document {
    root: Value,
    known: BTreeSet<String>,
    pub(super) warnings: Vec<String>,
}

impl Document {
    pub(super) fn parse(bytes: &[u8]) -> Result<Self, FileError> {
        // A byte order mark selects UTF-16, which is what a redirection in PowerShell writes.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let read = |policy| {
            let options = serde_saphyr::options! { duplicate_keys: policy, with_snippet: false };
            serde_saphyr::from_multiple_with_options::<Value>(&text, options)
        };
        let mut warnings = Vec::new();
        let documents = read(DuplicateKeyPolicy::Error).or_else(|error| {
            warnings.push(format!("a field is given twice, and the last counts: {error}"));
            read(DuplicateKeyPolicy::LastWins).map_err(|error| FileError::Syntax(error.to_string()))
        })?;
        // kubeadm's files hold other kinds too.
        let root = documents.into_iter().find(|it| it["kind"] == KIND).ok_or(FileError::Kind)?;
        if root["apiVersion"] != API_VERSION {
            return Err(FileError::Version(root["apiVersion"].to_string()));
        }
        Ok(Self { root, known: ["apiVersion", "kind"].map(String::from).into(), warnings })
    }

    /// The value at a dotted path, unless it is null.
    pub(super) fn value(&mut self, field: &str) -> Result<Option<&Value>, FileError> {
        self.known.insert(field.to_owned());
        let (section, name) = match field.split_once('.') {
            Some((section, name)) => match &self.root[section] {
                found @ (Value::Object(_) | Value::Null) => (found, name),
                other => return Err(invalid(section, other, "not a section; indent its fields")),
            },
            None => (&self.root, field),
        };
        Ok(section.get(name).filter(|value| !value.is_null()))
    }

    /// Reads a field as its flag would be read, unless it is empty.
    pub(super) fn get<T, E: Display>(
        &mut self,
        field: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, FileError> {
        let Some(value) = self.value(field)? else { return Ok(None) };
        let text = match value {
            Value::Array(items) => {
                items.iter().map(scalar).collect::<Option<Vec<_>>>().map(|items| items.join(","))
            }
            other => scalar(other),
        };
        match text.as_deref().map(str::trim) {
            None => Err(invalid(field, value, "not a plain value; check the indentation")),
            Some("") => Ok(None),
            Some(text) => parse(text).map(Some).map_err(|cause| invalid(field, value, cause)),
        }
    }

    /// Warns of each field that has not been asked for.
    pub(super) fn finish(mut self) -> Vec<String> {
        let sections = self.known.iter().filter_map(|field| Some(field.split_once('.')?.0));
        let sections = BTreeSet::from_iter(sections);
        let mut unknown = Vec::new();
        for (name, value) in self.root.as_object().into_iter().flatten() {
            if sections.contains(name.as_str()) {
                let fields = value.as_object().into_iter().flatten();
                let fields = fields.map(|(field, _)| format!("{name}.{field}"));
                unknown.extend(fields.filter(|field| !self.known.contains(field)));
            } else if name.contains('.') || !self.known.contains(name) {
                unknown.push(name.clone());
            }
        }
        for field in unknown {
            let names = self.known.iter().map(String::as_str).chain(sections.iter().copied());
            let remedy = match nearest(&field, names) {
                Some(name) if name == field => "write it as a field within its section".into(),
                Some(name) => format!("did you mean {name}?"),
                None => "remove it".into(),
            };
            self.warnings
                .push(format!("the field {field:?} is unknown and has no effect; {remedy}"));
        }
        self.warnings
    }
}

pub(super) fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Null => Some(String::new()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        Value::Array(_) | Value::Object(_) => None,
    }
}

fn invalid(field: &str, value: &Value, cause: impl Display) -> FileError {
    FileError::Field { field: field.into(), value: value.to_string(), cause: cause.to_string() }
}

/// The name with the nearest spelling, else one that is spelt so in another section.
fn nearest<'a>(field: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let field = field.to_lowercase();
    let leaf = |path: &str| path.rsplit('.').next().unwrap_or_default().to_owned();
    let distances = names.map(|name| {
        let lower = name.to_lowercase();
        let moved = strsim::osa_distance(&leaf(&field), &leaf(&lower)) + 1;
        let whole = strsim::osa_distance(&field, &lower);
        (whole.min(moved), whole, name)
    });
    let (distance, _, name) = distances.min()?;
    (distance <= 1 + leaf(&field).len() / 3).then_some(name)
}
