//! From one manifest to the objects in it.

use serde::Deserialize;
use serde_json::value::RawValue;
use sluice_model::{Content, Kind, Update, decode_object};

use super::error::ParseError;
use super::yaml;

const MAX_LIST_DEPTH: usize = 8;

/// The objects in a file, in its order. One that is unreadable fails the whole file.
pub(super) fn parse(bytes: &[u8], node_name: &str) -> Result<Vec<Update>, ParseError> {
    // A byte order mark selects UTF-16, which is what a redirection in PowerShell writes.
    let (mut text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // A YAML parser may take a NUL for the end of the file, and silently lose the rest.
    let fault = if is_malformed { text.find(char::REPLACEMENT_CHARACTER) } else { text.find('\0') };
    if let Some(offset) = fault {
        let line = 1 + count_lines(&text.as_bytes()[..offset]);
        let remedy = "save the file in that encoding";
        return Err(ParseError::new(line, "this is not text in UTF-8", remedy));
    }
    // Files that have been joined bring their byte order marks along.
    if text.contains("\n\u{feff}") {
        text = text.replace("\n\u{feff}", "\n").into();
    }
    let text = text.trim_start_matches('\u{feff}');
    let mut objects = Objects { node_name, found: Vec::new() };

    // JSON is read directly, which is much faster. What only starts like it may still be YAML.
    let mut json_error = None;
    if text.trim_start().starts_with(['{', '[']) {
        let documents = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
        match documents.collect::<Result<Vec<_>, _>>() {
            Ok(documents) => {
                objects.add_each(text, 1, &documents, None, 0)?;
                return Ok(objects.found);
            }
            Err(error) => json_error = Some(error),
        }
    }
    let documents = yaml::to_json(text).map_err(|yaml_error| {
        // The parser that came further knows better what the file was meant to be.
        let json_error = json_error.filter(|error| error.line() >= yaml_error.line);
        json_error.map_or(yaml_error, |error| invalid_json(&error, 1))
    })?;
    for (json, line) in documents {
        objects.add(&json, line, None, 0)?;
    }
    Ok(objects.found)
}

fn count_lines(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte == b'\n').count()
}

fn invalid_json(error: &serde_json::Error, first_line: usize) -> ParseError {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let line = first_line + error.line().saturating_sub(1);
    let remedy = if cause.starts_with("duplicate field") {
        "remove it, or put --- between two objects"
    } else {
        "correct the manifest there"
    };
    ParseError::new(line, cause, remedy)
}

/// The fields that say how to read the rest of a document.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header<'a> {
    api_version: Option<String>,
    kind: Option<String>,
    #[serde(borrow)]
    items: Option<&'a RawValue>,
}

/// The kind that has this name, in upper or lower case.
fn known_kind(name: &str) -> Option<Kind> {
    Kind::ALL.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(name))
}

fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

struct Objects<'a> {
    node_name: &'a str,
    found: Vec<Update>,
}

impl Objects<'_> {
    /// Adds a document or an item of `list`. It starts on `line`, and keeps the file's line ends.
    fn add(
        &mut self,
        json: &str,
        line: usize,
        list: Option<&Header<'_>>,
        depth: usize,
    ) -> Result<(), ParseError> {
        let broken = |problem: &str, remedy: &str| Err(ParseError::new(line, problem, remedy));
        match json.trim_start().as_bytes() {
            b"null" => return Ok(()),
            [b'[', ..] => return self.add_list(json, line, list, depth),
            [b'{', ..] => {}
            _ => return broken("this is not a Kubernetes object", "it needs apiVersion and kind"),
        }
        let header: Header = serde_json::from_str(json).map_err(|it| invalid_json(&it, line))?;
        // The API server leaves both out of the items of a typed list, such as a ServiceList.
        let implied = list.and_then(|list| {
            let kind = list.kind.as_deref()?.strip_suffix("List").filter(|it| !it.is_empty())?;
            Some((kind, list.api_version.as_deref()))
        });
        let Some(name) = header.kind.as_deref().or(implied.map(|(kind, _)| kind)) else {
            // kubectl writes a List's kind last, so this is also how a cut-off dump looks.
            return broken("this object has no kind", "add it, or check that the file is complete");
        };
        // No API has such a kind, so it is a typing error and must not be skipped as unrelated.
        if name.is_empty() || !name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-') {
            return broken(&format!("the kind {name:?} is not valid"), "write one such as Service");
        }
        if let Some(listed) = name.strip_suffix("List") {
            let Some(items) = header.items.map(RawValue::get).filter(|it| it.starts_with('['))
            else {
                let is_ours = listed.is_empty() || known_kind(listed).is_some();
                return match header.items {
                    Some(_) if is_ours => broken("items is not a list", "make it one"),
                    _ => Ok(()),
                };
            };
            let line = line + count_lines(&json.as_bytes()[..offset(json, items)]);
            return self.add_list(items, line, Some(&header), depth);
        }

        let Some(kind) = known_kind(name) else { return Ok(()) };
        let wanted = kind.api_version();
        match header.api_version.as_deref().or(implied.and_then(|(_, version)| version)) {
            Some(version) if version == wanted => {}
            // ServiceCIDR's beta is the same as v1; that of EndpointSlice is not.
            Some("networking.k8s.io/v1beta1") if kind == Kind::ServiceCidr => {}
            // Another group's kind of the same name, such as Knative's Service.
            Some(version) if ![group(wanted), "", "core"].contains(&group(version)) => {
                return Ok(());
            }
            _ => {
                let problem = format!("this {kind} needs \"apiVersion: {wanted}\"");
                return broken(&problem, "add that line, or correct it");
            }
        }
        if name != kind.to_string() {
            let remedy = format!("write \"kind: {kind}\"");
            return broken(&format!("the kind {name:?} is unknown"), &remedy);
        }
        let decoded = decode_object(kind, json.as_bytes(), self.node_name);
        if let (Content::Unreadable, [problem, ..]) =
            (&decoded.update.content, &*decoded.update.problems)
        {
            let line = line + decoded.fault_line.unwrap_or(1).saturating_sub(1);
            // The message is one text, as an Event needs it, and its last clause is the remedy.
            let text = problem.to_string();
            let (fault, remedy) = text.rsplit_once("; ").unwrap_or((&text, "correct the object"));
            return Err(ParseError::new(line, fault, remedy));
        }
        self.found.push(decoded.update);
        Ok(())
    }

    fn add_list(
        &mut self,
        json: &str,
        line: usize,
        list: Option<&Header<'_>>,
        depth: usize,
    ) -> Result<(), ParseError> {
        if depth == MAX_LIST_DEPTH {
            let problem = format!("Lists are nested over {MAX_LIST_DEPTH} deep");
            return Err(ParseError::new(line, problem, "flatten them"));
        }
        let items: Vec<_> = serde_json::from_str(json).map_err(|it| invalid_json(&it, line))?;
        self.add_each(json, line, &items, list, depth + 1)
    }

    /// Adds `items`, which are parts of `json`.
    fn add_each(
        &mut self,
        json: &str,
        mut line: usize,
        items: &[&RawValue],
        list: Option<&Header<'_>>,
        depth: usize,
    ) -> Result<(), ParseError> {
        let mut counted = 0;
        for item in items {
            let start = offset(json, item.get());
            line += count_lines(&json.as_bytes()[counted..start]);
            counted = start;
            self.add(item.get(), line, list, depth)?;
        }
        Ok(())
    }
}

/// Where `part`, which is borrowed from `whole`, starts in it.
fn offset(whole: &str, part: &str) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

#[cfg(test)]
mod tests;
