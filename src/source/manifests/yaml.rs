//! Converts YAML to JSON, so that one decoder serves files and the API.
//!
//! Each value stays on the line that it had, so a line of the JSON is a line of the file.

use std::{fmt, iter};

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::budget::BudgetBreach;
use serde_saphyr::{
    DuplicateKeyPolicy, Error, MessageFormatter, NonFiniteFloatPolicy, Span, Spanned,
};

use super::error::ParseError;

const MAX_DEPTH: usize = 100;
/// The stack that [`to_json`] needs. A debug build takes up to 40 KiB for each level of nesting.
pub(super) const STACK_BYTES: usize = 8 << 20;
/// Aliases may expand to this much, and to this many times the file's size on top.
const ALIAS_BYTES: usize = 16 << 20;
const ALIAS_FACTOR: usize = 16;
/// What each value counts for in that limit.
const VALUE_BYTES: usize = 16;
/// Stands for a scalar such as `n` or `1.10`, which is more likely a name than the boolean or the
/// fraction that YAML makes of it. The file's own text replaces it. JSON never holds a raw NUL.
const VERBATIM: &str = "\0";

/// Each document as JSON, with the line on which it starts.
pub(super) fn to_json(yaml: &str) -> Result<Vec<(String, usize)>, ParseError> {
    let bytes = yaml.len().saturating_mul(ALIAS_FACTOR).saturating_add(ALIAS_BYTES);
    let (values, any) = (bytes / VALUE_BYTES, usize::MAX);
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_total_scalar_bytes: bytes,
            max_recorded_anchor_bytes: bytes,
            max_recorded_anchor_events: values,
            enforce_alias_anchor_ratio: false,
            // The size of the file and the limits on aliases bound all of these.
            max_aliases: any,
            max_anchors: any,
            max_documents: any,
            max_events: any,
            max_merge_keys: any,
            max_nodes: any,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: values },
        // This passes both on, and the decoder refuses a repeat of a field that it uses.
        duplicate_keys: DuplicateKeyPolicy::LastWins,
        // kubectl reads YAML 1.1.
        legacy_octal_numbers: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        ignore_binary_tag_for_string: true,
        emit_comments: false,
        with_snippet: false,
    };
    let documents: Vec<Spanned<Json>> =
        serde_saphyr::from_multiple_with_options(yaml, options).map_err(|it| describe(&it))?;
    let finish = |document| {
        let mut json = Json::default();
        json.push("", document);
        (json.resolve(yaml), json.first_line)
    };
    Ok(documents.into_iter().map(finish).collect())
}

fn describe(error: &Error) -> ParseError {
    let line = error.location().map_or(1, |at| at.line().max(1) as usize);
    let (problem, remedy) = match error {
        Error::AliasError { error, .. } => return ParseError { line, ..describe(error) },
        Error::Budget { breach: BudgetBreach::Depth { .. }, .. } => {
            (format!("values are nested over {MAX_DEPTH} deep"), "flatten them")
        }
        Error::Budget { .. } | Error::AliasReplayLimitExceeded { .. } => (
            format!("aliases expand to over {ALIAS_FACTOR} times the file's size"),
            "write the values out",
        ),
        _ => {
            let problem = serde_saphyr::UserMessageFormatter.format_message(error);
            (problem.into(), "correct the YAML there")
        }
    };
    ParseError::new(line, problem, remedy)
}

/// A value as JSON text. No tree is built, so a large List takes little memory.
#[derive(Default)]
struct Json {
    text: String,
    /// The lines of the file on which `text` starts and ends; 0 for a scalar or an empty collection.
    first_line: usize,
    last_line: usize,
    /// Where in the file each [`VERBATIM`] of `text` was written.
    verbatim: Vec<Span>,
}

impl Json {
    fn scalar(value: impl Into<Value>) -> Self {
        Self { text: value.into().to_string(), ..Self::default() }
    }

    /// Appends a value on its own line, after `separator` unless it is the first.
    fn push(&mut self, separator: &str, Spanned { mut value, referenced, defined }: Spanned<Self>) {
        let is_letter = matches!(&*value.text, "true" | "false") && defined.span().len() == 1;
        if is_letter || value.text == VERBATIM {
            (value.text, value.verbatim) = (VERBATIM.into(), vec![defined.span()]);
        }
        self.verbatim.append(&mut value.verbatim);
        let line = if value.first_line > 0 { value.first_line } else { referenced.line() as usize };
        if self.first_line == 0 {
            (self.first_line, self.last_line) = (line, line);
        } else {
            self.text.push_str(separator);
        }
        if line < self.last_line {
            // Merged keys come after the mapping's own keys, wherever they were written.
            return self.text.extend(value.text.split('\n'));
        }
        self.text.extend(iter::repeat_n('\n', line - self.last_line));
        self.text.push_str(&value.text);
        self.last_line = line.max(value.last_line);
    }

    /// The text, with each [`VERBATIM`] replaced.
    fn resolve(&self, yaml: &str) -> String {
        let scalars = self.verbatim.iter().map(|span| {
            let (start, length) = (span.byte_offset().unwrap_or(0), span.byte_len().unwrap_or(0));
            let text = yaml.get(start as usize..(start + length) as usize).unwrap_or_default();
            // As for kubectl, `80.0` is a whole number.
            let whole = text.trim_end_matches('0').strip_suffix('.').unwrap_or(text).parse::<i64>();
            whole.map_or_else(|_| Value::from(text), Value::from).to_string()
        });
        let parts = self.text.split(VERBATIM).zip(scalars.chain([String::new()]));
        parts.fold(String::new(), |json, (part, scalar)| json + part + &scalar)
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Json {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(Self::scalar(()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Self, E> {
        Ok(Self::scalar(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Self, E> {
        Ok(Self::scalar(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Self, E> {
        Ok(Self::scalar(value))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(Self { text: VERBATIM.into(), ..self })
    }

    fn visit_str<E>(self, value: &str) -> Result<Self, E> {
        Ok(Self::scalar(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        self.text.push('[');
        while let Some(item) = items.next_element()? {
            self.push(",", item);
        }
        self.text.push(']');
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        self.text.push('{');
        while let Some(mut key) = entries.next_key::<Spanned<Self>>()? {
            if key.value.text.starts_with(['{', '[']) {
                return Err(de::Error::custom("this key is not text, as in an unfilled template"));
            } else if !key.value.text.starts_with('"') {
                key.value = Self::scalar(key.value.text);
            }
            self.push(",", key);
            self.push(":", entries.next_value()?);
        }
        self.text.push('}');
        Ok(self)
    }
}
