//! Reads a list in JSON.
//!
//! Items are parsed straight from the buffer, with no first pass to find where they end. The one
//! that the buffer cuts short is parsed again later, which batching makes rare.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{ListEnd, ListMetadata, NOT_A_LIST};
use crate::Update;
use crate::decode::text::Text;
use crate::decode::{MAX_OBJECT_BYTES, Raw, Schema, StreamError, decode};

const BATCH_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(super) struct Decoder<'a, S> {
    buffer: Vec<u8>,
    batch_bytes: usize,
    /// How full the buffer must be for the next attempt.
    threshold: usize,
    parser: Parser<'a, S>,
}

#[derive(Debug)]
struct Parser<'a, S> {
    schema: S,
    node_name: &'a str,
    expecting: Expecting,
    has_items: bool,
    metadata: ListMetadata,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Expecting {
    Start,
    Member,
    AfterMember,
    FirstItem,
    Item,
    AfterItem,
    Nothing,
}

impl<'a, S: Schema> Decoder<'a, S> {
    pub(super) fn new(schema: S, node_name: &'a str) -> Self {
        Self::with_batch(schema, node_name, BATCH_BYTES)
    }

    fn with_batch(schema: S, node_name: &'a str, batch_bytes: usize) -> Self {
        let (expecting, metadata) = (Expecting::Start, ListMetadata::default());
        let parser = Parser { schema, node_name, expecting, has_items: false, metadata };
        Self { buffer: Vec::new(), batch_bytes, threshold: batch_bytes, parser }
    }

    /// Takes the next bytes, and adds to `items` once a batch is full.
    pub(super) fn push(
        &mut self,
        chunk: &[u8],
        items: &mut Vec<Update<S::Object>>,
    ) -> Result<(), StreamError> {
        self.buffer.extend_from_slice(chunk);
        if self.buffer.len() < self.threshold {
            return Ok(());
        }
        self.parse(items)?;
        if self.buffer.len() > MAX_OBJECT_BYTES {
            return Err(StreamError::TooLarge);
        }
        // Doubling keeps the repeated attempts at one huge item linear.
        self.threshold = (2 * self.buffer.len()).clamp(self.batch_bytes, MAX_OBJECT_BYTES + 1);
        Ok(())
    }

    pub(super) fn finish(
        mut self,
        items: &mut Vec<Update<S::Object>>,
    ) -> Result<ListEnd, StreamError> {
        self.parse(items)?;
        let Parser { expecting, has_items, metadata, .. } = self.parser;
        if expecting != Expecting::Nothing {
            return Err(StreamError::Truncated);
        }
        if !has_items {
            return Err(NOT_A_LIST);
        }
        metadata.end()
    }

    fn parse(&mut self, items: &mut Vec<Update<S::Object>>) -> Result<(), StreamError> {
        let mut rest = self.buffer.trim_ascii_start();
        loop {
            match self.parser.step(rest, items) {
                Ok(after) => rest = after.trim_ascii_start(),
                Err(StreamError::Truncated) => break,
                Err(error) => return Err(error),
            }
        }
        self.buffer.drain(..self.buffer.len() - rest.len());
        Ok(())
    }
}

impl<S: Schema> Parser<'_, S> {
    /// Takes one piece and returns what follows it. If the piece is cut short, nothing changes.
    fn step<'b>(
        &mut self,
        bytes: &'b [u8],
        items: &mut Vec<Update<S::Object>>,
    ) -> Result<&'b [u8], StreamError> {
        let (next, rest) = match (self.expecting, bytes) {
            (_, []) => return Err(StreamError::Truncated),
            (Expecting::Start, [b'{', rest @ ..]) => (Expecting::Member, rest),
            (Expecting::Member, [b'"', ..]) => self.member(bytes)?,
            (Expecting::AfterMember, [b',', rest @ ..]) => (Expecting::Member, rest),
            (Expecting::AfterMember, [b'}', rest @ ..]) => (Expecting::Nothing, rest),
            (Expecting::FirstItem | Expecting::AfterItem, [b']', rest @ ..]) => {
                (Expecting::AfterMember, rest)
            }
            (Expecting::FirstItem | Expecting::Item, _) => {
                let (update, rest) = self.schema.json_item(bytes, self.node_name)?;
                items.push(update);
                (Expecting::AfterItem, rest)
            }
            (Expecting::AfterItem, [b',', rest @ ..]) => (Expecting::Item, rest),
            _ => return Err(StreamError::Expected("a list in JSON")),
        };
        self.expecting = next;
        Ok(rest)
    }

    fn member<'b>(&mut self, bytes: &'b [u8]) -> Result<(Expecting, &'b [u8]), StreamError> {
        let (Text(key), rest) = value(bytes)?;
        let rest = match rest.trim_ascii_start() {
            [] => return Err(StreamError::Truncated),
            [b':', rest @ ..] => rest.trim_ascii_start(),
            _ => return Err(StreamError::Expected("a colon")),
        };
        let rest = match (&*key, rest) {
            ("items", [b'[', rest @ ..]) => {
                self.has_items = true;
                return Ok((Expecting::FirstItem, rest));
            }
            ("items", _) => {
                let ((), rest) = value(rest)?;
                self.has_items = true;
                rest
            }
            ("metadata", _) => {
                let (metadata, rest) = value(rest)?;
                self.metadata = metadata;
                rest
            }
            _ => value::<IgnoredAny>(rest)?.1,
        };
        Ok((Expecting::AfterMember, rest))
    }
}

pub(in crate::decode) fn item<'a, R: Raw<T>, T>(
    bytes: &'a [u8],
    node_name: &str,
) -> Result<(Update<T>, &'a [u8]), StreamError> {
    match value::<R>(bytes) {
        Ok((raw, rest)) => Ok((raw.to_update(node_name), rest)),
        Err(StreamError::Truncated) => Err(StreamError::Truncated),
        Err(_) => {
            let (IgnoredAny, rest) = value(bytes)?;
            Ok((decode::<R, T>(&bytes[..bytes.len() - rest.len()], node_name).update, rest))
        }
    }
}

/// The value at the start of `bytes`, and what follows it.
fn value<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8]), StreamError> {
    // Serde reports a number that stops at its sign, point or exponent as invalid, not as cut.
    let whole = bytes.iter().rposition(|byte| !b"+-.eE".contains(byte)).map_or(0, |last| last + 1);
    let mut values = serde_json::Deserializer::from_slice(&bytes[..whole]).into_iter();
    match values.next() {
        // A number at the very end may have more digits to come.
        Some(Ok(value)) if values.byte_offset() < whole => {
            Ok((value, &bytes[values.byte_offset()..]))
        }
        Some(Err(error)) if !error.is_eof() => Err(error.into()),
        _ => Err(StreamError::Truncated),
    }
}

#[cfg(test)]
mod tests;
