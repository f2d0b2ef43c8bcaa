//! Rewrites YAML as JSON, one document at a time, so that one decoder serves files and the API.
//!
//! It works on the parser's events and builds no tree. Each value stays on the line that it had,
//! so a position in the JSON is a position in the file.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::iter;

use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag};

use super::parse::Broken;

const MAX_DEPTH: usize = 100;
/// Anchors and aliases may copy this much, and this many times the file's size on top.
const COPY_BYTES: usize = 16 << 20;
const COPY_FACTOR: usize = 16;

pub(super) struct Documents<'a> {
    parser: Parser<'a, StrInput<'a>>,
    json: String,
    /// The line of the last event.
    line: usize,
    /// The line that `json` has reached.
    written_line: usize,
    /// The JSON of each anchored value, on one line.
    anchors: HashMap<usize, String>,
    copy_allowance: usize,
}

impl<'a> Documents<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            parser: Parser::new_from_str(text),
            json: String::new(),
            line: 1,
            written_line: 1,
            anchors: HashMap::new(),
            copy_allowance: text.len().saturating_mul(COPY_FACTOR).saturating_add(COPY_BYTES),
        }
    }

    /// The next document, and the line on which it starts.
    pub(super) fn next(&mut self) -> Result<Option<(&str, usize)>, Broken> {
        loop {
            match self.event()? {
                Event::StreamEnd => return Ok(None),
                Event::StreamStart | Event::DocumentStart(..) | Event::DocumentEnd => {}
                root => {
                    let first_line = self.line;
                    self.written_line = first_line;
                    self.json.clear();
                    self.anchors.clear();
                    self.value(root, 0)?;
                    return Ok(Some((&self.json, first_line)));
                }
            }
        }
    }

    fn event(&mut self) -> Result<Event<'a>, Broken> {
        loop {
            match self.parser.next_event() {
                None => return Ok(Event::StreamEnd),
                Some(Ok((Event::Comment(..), _))) => {}
                Some(Ok((event, span))) => {
                    self.line = span.start.line();
                    return Ok(event);
                }
                Some(Err(error)) => {
                    let cause = format!("{}; correct the YAML there", error.info());
                    return Err(Broken { line: error.marker().line(), cause });
                }
            }
        }
    }

    fn broken(&self, cause: impl Into<String>) -> Broken {
        Broken { line: self.line, cause: cause.into() }
    }

    fn catch_up(&mut self) {
        self.json.extend(iter::repeat_n('\n', self.line.saturating_sub(self.written_line)));
        self.written_line = self.written_line.max(self.line);
    }

    fn charge(&mut self, bytes: usize) -> Result<(), Broken> {
        self.copy_allowance = self.copy_allowance.checked_sub(bytes).ok_or_else(|| {
            self.broken(format!(
                "aliases expand to over {COPY_FACTOR} times the file's size; write the values out"
            ))
        })?;
        Ok(())
    }

    fn value(&mut self, event: Event<'a>, depth: usize) -> Result<(), Broken> {
        if depth > MAX_DEPTH {
            return Err(
                self.broken(format!("values are nested over {MAX_DEPTH} deep; flatten them"))
            );
        }
        self.catch_up();
        let (start, anchor) = (self.json.len(), event.anchor_id());
        match event {
            Event::Scalar(text, style, _, tag) => self.scalar(&text, style, tag.as_deref()),
            Event::SequenceStart(..) => self.sequence(depth)?,
            Event::MappingStart(..) => self.mapping(depth)?,
            Event::Alias(anchor) => {
                let Some(size) = self.anchors.get(&anchor).map(String::len) else {
                    return Err(self.broken("this alias has no complete anchor in its document"));
                };
                self.charge(size)?;
                self.json.push_str(&self.anchors[&anchor]);
            }
            _ => return Err(self.broken("a value is missing; correct the YAML there")),
        }
        if let Some(anchor) = anchor {
            self.charge(self.json.len() - start)?;
            self.anchors.insert(anchor, self.json[start..].replace('\n', ""));
        }
        Ok(())
    }

    fn sequence(&mut self, depth: usize) -> Result<(), Broken> {
        self.json.push('[');
        let empty = self.json.len();
        loop {
            let event = self.event()?;
            if matches!(event, Event::SequenceEnd) {
                self.json.push(']');
                return Ok(());
            }
            self.separate(empty);
            self.value(event, depth + 1)?;
        }
    }

    fn mapping(&mut self, depth: usize) -> Result<(), Broken> {
        let start = self.json.len();
        self.json.push('{');
        let mut merged = Vec::new();
        loop {
            match self.event()? {
                Event::MappingEnd => break,
                Event::Scalar(key, ScalarStyle::Plain, ..) if key == "<<" => {
                    let (end, written_line) = (self.json.len(), self.written_line);
                    let event = self.event()?;
                    self.value(event, depth + 1)?;
                    merged.push(self.json.split_off(end).replace('\n', ""));
                    self.written_line = written_line;
                    continue;
                }
                Event::Scalar(key, _, anchor, _) => {
                    self.separate(start + 1);
                    self.catch_up();
                    let key_start = self.json.len();
                    self.string(&key);
                    if anchor != 0 {
                        self.anchors.insert(anchor, self.json[key_start..].to_owned());
                    }
                }
                Event::Alias(anchor)
                    if self.anchors.get(&anchor).is_some_and(|key| key.starts_with('"')) =>
                {
                    self.separate(start + 1);
                    self.value(Event::Alias(anchor), depth + 1)?;
                }
                _ => return Err(self.broken("this key is not text; is a template left unfilled?")),
            }
            self.json.push(':');
            let event = self.event()?;
            self.value(event, depth + 1)?;
        }
        self.json.push('}');
        if merged.is_empty() { Ok(()) } else { self.merge(start, &merged) }
    }

    /// Adds to the mapping at `start` the keys that it lacks, from the values of its `<<` keys.
    fn merge(&mut self, start: usize, sources: &[String]) -> Result<(), Broken> {
        type Entries<'j> = BTreeMap<String, &'j RawValue>;
        let line = self.line;
        let broken = |_| Broken { line, cause: "<< takes a mapping or a list of mappings".into() };
        let own: BTreeMap<String, IgnoredAny> =
            serde_json::from_str(&self.json[start..]).map_err(broken)?;
        let mut taken: HashSet<_> = own.into_keys().collect();
        self.json.pop();
        for source in sources {
            let mappings = serde_json::from_str::<Entries>(source).map(|only| vec![only]);
            let mappings = mappings.or_else(|_| serde_json::from_str(source)).map_err(broken)?;
            for (key, value) in mappings.into_iter().flatten() {
                if !taken.contains(&key) {
                    self.separate(start + 1);
                    self.string(&key);
                    self.json.extend([":", value.get()]);
                    taken.insert(key);
                }
            }
        }
        self.json.push('}');
        Ok(())
    }

    /// Writes a comma, unless the collection whose content starts at `empty` has none yet.
    fn separate(&mut self, empty: usize) {
        if self.json.len() > empty {
            self.json.push(',');
        }
    }

    /// Plain scalars have the types of YAML 1.1, as they do for kubectl.
    fn scalar(&mut self, text: &str, style: ScalarStyle, tag: Option<&Tag>) {
        let is_typed = match tag.and_then(Tag::core_suffix) {
            Some(name) => matches!(name, "int" | "float" | "bool" | "null"),
            None => style == ScalarStyle::Plain,
        };
        match text {
            _ if !is_typed => self.string(text),
            "" | "~" | "null" | "Null" | "NULL" => self.json.push_str("null"),
            "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => {
                self.json.push_str("true");
            }
            "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
                self.json.push_str("false");
            }
            _ => match whole_number(text) {
                Some(number) => self.json.push_str(&number.to_string()),
                // No field in use is a fraction, so one may as well be text.
                None => self.string(text),
            },
        }
    }

    fn string(&mut self, text: &str) {
        if text.bytes().any(|byte| byte < b' ' || byte == b'"' || byte == b'\\') {
            self.json.push_str(&serde_json::Value::from(text).to_string());
        } else {
            self.json.extend(["\"", text, "\""]);
        }
    }
}

fn whole_number(text: &str) -> Option<i64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    if !unsigned.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let (digits, radix) = match unsigned.split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => (whole, 10),
        Some(_) => return None,
        None => match unsigned.as_bytes() {
            [b'0', b'x', ..] => (&unsigned[2..], 16),
            [b'0', b'o', ..] => (&unsigned[2..], 8),
            [b'0', ..] if !unsigned.contains(['8', '9']) => (unsigned, 8),
            _ => (unsigned, 10),
        },
    };
    let number = i64::try_from(u64::from_str_radix(&digits.replace('_', ""), radix).ok()?).ok()?;
    Some(if text.starts_with('-') { -number } else { number })
}
