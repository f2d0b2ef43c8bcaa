//! Collects what is wrong with one object, and checks the values that all kinds share.

use std::fmt::{self, Display};
use std::num::NonZeroU16;

use super::metadata::Metadata;
use super::text::text;
use crate::{Content, Key, Kind, Name, Problem, Protocol, Reason, Update};

/// A slice can have a thousand bad endpoints, and the first few are enough to show the fault.
const MAX_SKIP_REPORTS: usize = 8;

/// Why a whole object is refused.
pub(super) struct Fault(pub(super) String);

/// Text from an object: quoted, escaped and kept short.
pub(super) struct Quoted<'a>(pub(super) &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.char_indices().nth(80) {
            Some((end, _)) => write!(f, "{:?}...", &self.0[..end]),
            None => write!(f, "{:?}", self.0),
        }
    }
}

pub(super) struct Check<'a> {
    pub(super) node_name: &'a str,
    key: Key,
    uid: Option<&'a str>,
    problems: Vec<Problem>,
    skipped: usize,
}

impl<'a> Check<'a> {
    pub(super) fn new(kind: Kind, metadata: &'a Metadata, node_name: &'a str) -> Self {
        let namespace = match kind {
            Kind::Service | Kind::EndpointSlice => metadata.namespace_or_default(),
            Kind::Node | Kind::ServiceCidr => "",
        };
        let key = Key { kind, name: Name::new(namespace, metadata.name()) };
        Self { node_name, key, uid: text(&metadata.uid), problems: Vec::new(), skipped: 0 }
    }

    pub(super) fn report(&mut self, reason: Reason, message: String) {
        let uid = self.uid.map(Box::from);
        self.problems.push(Problem { object: self.key.clone(), uid, reason, message });
    }

    /// Reports a value that is left out. `fault` ends with the remedy.
    pub(super) fn skip(&mut self, field: impl Display, fault: impl Display) {
        self.skipped += 1;
        if self.skipped <= MAX_SKIP_REPORTS {
            self.report(Reason::InvalidField, format!("{field} is skipped: {fault}"));
        }
    }

    /// The value if it is good, and a report if not.
    pub(super) fn keep<T>(&mut self, field: impl Display, value: Result<T, String>) -> Option<T> {
        value.map_err(|fault| self.skip(field, fault)).ok()
    }

    /// The good values of a list, sorted and without repeats.
    pub(super) fn keep_each<T: Ord>(
        &mut self,
        field: &str,
        values: &[String],
        parse: fn(&str) -> Result<T, String>,
    ) -> Vec<T> {
        let mut kept: Vec<T> = (values.iter().enumerate())
            .filter_map(|(index, value)| self.keep(format_args!("{field}[{index}]"), parse(value)))
            .collect();
        kept.sort_unstable();
        kept.dedup();
        kept
    }

    pub(super) fn conclude<T>(mut self, outcome: Result<Option<T>, Fault>) -> Update<T> {
        if self.skipped > MAX_SKIP_REPORTS {
            let more = self.skipped - MAX_SKIP_REPORTS;
            let message = format!("{more} more values are skipped; correct the others to see them");
            self.report(Reason::InvalidField, message);
        }
        let content = match outcome {
            Ok(Some(object)) => Content::Present(object),
            Ok(None) => Content::Absent,
            Err(Fault(message)) => {
                self.problems.clear();
                self.report(Reason::InvalidObject, message);
                Content::Unreadable
            }
        };
        Update { key: self.key, content, problems: self.problems, triggered: None, version: 0 }
    }
}

pub(super) fn wrong_type(field: &str, error: &serde_json::Error) -> Fault {
    // The position is within a stream that the reader never sees.
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let cause = cause.replace("expected i64", "expected a whole number");
    let cause: String = cause.chars().take(200).collect();
    let remedy = match cause.rsplit_once(", expected ") {
        Some((found, "a string")) if found.contains('`') => "put it in quotes",
        Some((found, "a whole number" | "a boolean")) if found.contains('"') => {
            "write it so, without quotes"
        }
        _ => "correct it",
    };
    let field: String = field.escape_debug().take(200).collect();
    Fault(format!("{field} cannot be read: {cause}; {remedy}"))
}

/// prost names the fields that lead to the fault as `Message.field`, from the innermost on.
pub(super) fn wrong_encoding(error: &prost::DecodeError) -> Fault {
    let message = error.to_string();
    let parts = Vec::from_iter(message.split(": ").skip(1));
    let steps = parts.iter().take_while(|part| !part.contains(' '));
    let fields = Vec::from_iter(steps.map_while(|step| Some(step.split_once('.')?.1)));
    let cause = parts[fields.len()..].join(": ");
    let path = Vec::from_iter(fields.into_iter().rev().map(camel_case)).join(".");
    let field = if path.is_empty() { "the object" } else { &path };
    Fault(format!(
        "{field} cannot be read: {cause}; correct it, or the proxy or server that encodes it so"
    ))
}

fn camel_case(field: &str) -> String {
    let mut words = field.trim_start_matches("r#").split('_');
    let mut name = words.next().unwrap_or_default().to_owned();
    for (first, rest) in words.filter_map(|word| word.split_at_checked(1)) {
        name.extend([&first.to_ascii_uppercase(), rest]);
    }
    name
}

/// Names that pass go into chain names and comments as they are.
pub(super) fn dns_label(name: &str) -> Result<&str, String> {
    let allowed = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
    let dash_at_end = name.starts_with('-') || name.ends_with('-');
    if (1..=63).contains(&name.len()) && name.bytes().all(allowed) && !dash_at_end {
        return Ok(name);
    }
    Err(format!(
        "{} is not a valid name; use 1 to 63 lower-case letters, digits and inner dashes",
        Quoted(name)
    ))
}

/// The object is refused unless the value is good.
pub(super) fn require<T>(field: &str, value: Result<T, String>) -> Result<T, Fault> {
    value.map_err(|fault| Fault(format!("{field}: {fault}")))
}

pub(super) fn require_name(metadata: &Metadata) -> Result<(), Fault> {
    if metadata.name().is_empty() {
        return Err(Fault("metadata.name is missing; give the object a name".into()));
    }
    Ok(())
}

pub(super) fn port(number: i64) -> Result<NonZeroU16, String> {
    (u16::try_from(number).ok().and_then(NonZeroU16::new))
        .ok_or_else(|| format!("{number} is not a port; use 1 to 65535"))
}

pub(super) fn protocol(name: Option<&str>) -> Result<Protocol, String> {
    match name {
        None | Some("TCP") => Ok(Protocol::Tcp),
        Some("UDP") => Ok(Protocol::Udp),
        Some("SCTP") => Ok(Protocol::Sctp),
        Some(other) => Err(unknown(other, "TCP, UDP or SCTP")),
    }
}

pub(super) fn unknown(value: &str, choices: &str) -> String {
    format!("{} is unknown; use {choices}", Quoted(value))
}
