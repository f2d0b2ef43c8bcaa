//! Reads a watch: one event on each line.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::metadata::{Identity, Metadata};
use super::text::{Text, text};
use super::{MAX_OBJECT_BYTES, Raw, Schema, StreamError, decode};
use crate::{Kind, Object, Update};

/// What the buffer shrinks to after a large event.
const IDLE_BYTES: usize = 64 << 10;

/// One event of a watch.
#[derive(Debug, PartialEq, Eq)]
pub enum WatchEvent<T = Object> {
    /// The watch has moved on.
    Progress {
        /// An object that was added, changed or deleted; `None` for a bookmark.
        update: Option<Update<T>>,
        /// The version to resume from.
        resource_version: Option<String>,
    },
    /// The server gives up the watch.
    Failure(ApiStatus),
}

/// The API's `Status` object, which describes a failure.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct ApiStatus {
    /// The HTTP status code.
    pub code: u16,
    /// The server's message.
    pub message: String,
}

/// Call [`push`](Self::push) with each chunk, then [`next_event`](Self::next_event) until it has
/// no more.
#[derive(Debug)]
pub struct WatchDecoder<'a, S = Kind> {
    schema: S,
    node_name: &'a str,
    buffer: Vec<u8>,
    /// Where the next event starts.
    start: usize,
    /// There is no line end between `start` and here.
    searched: usize,
}

#[derive(Deserialize)]
struct Envelope<'a, T> {
    #[serde(borrow)]
    r#type: Text<'a>,
    object: T,
}

impl<'a, S: Schema> WatchDecoder<'a, S> {
    /// A decoder for a watch, as seen from the node called `node_name`.
    pub fn new(schema: S, node_name: &'a str) -> Self {
        Self { schema, node_name, buffer: Vec::new(), start: 0, searched: 0 }
    }

    /// Takes the next bytes.
    pub fn push(&mut self, chunk: &[u8]) {
        if self.start > 0 {
            self.buffer.drain(..self.start);
            self.buffer.shrink_to(IDLE_BYTES);
            self.searched -= self.start;
            self.start = 0;
        }
        self.buffer.extend_from_slice(chunk);
    }

    /// The next event that has arrived in full.
    pub fn next_event(&mut self) -> Result<Option<WatchEvent<S::Object>>, StreamError> {
        while let Some(offset) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
            self.searched += offset + 1;
            let line = self.buffer[self.start..self.searched].trim_ascii();
            self.start = self.searched;
            if !line.is_empty() {
                return self.schema.event(line, self.node_name).map(Some);
            }
        }
        self.searched = self.buffer.len();
        if self.searched - self.start > MAX_OBJECT_BYTES {
            return Err(StreamError::TooLarge);
        }
        Ok(None)
    }
}

pub(super) fn event<'a, T: Raw<'a>>(
    line: &'a [u8],
    node_name: &str,
) -> Result<WatchEvent<T::Object>, StreamError> {
    if let Ok(Envelope::<T> { r#type, object }) = serde_json::from_slice(line)
        && &*r#type != "ERROR"
    {
        return progress(&r#type, object.to_update(node_name), object.metadata());
    }
    let Envelope::<&RawValue> { r#type, object } = serde_json::from_slice(line)?;
    let object = object.get().as_bytes();
    if &*r#type == "ERROR" {
        return Ok(WatchEvent::Failure(serde_json::from_slice(object)?));
    }
    progress(&r#type, decode::<T>(object, node_name).update, Some(&Identity::salvage(object)))
}

fn progress<T>(
    r#type: &str,
    update: Update<T>,
    metadata: Option<&Metadata<'_>>,
) -> Result<WatchEvent<T>, StreamError> {
    let update = match r#type {
        "ADDED" | "MODIFIED" => Some(update),
        "DELETED" => Some(Update { version: update.version, ..Update::absent(update.key) }),
        "BOOKMARK" => None,
        _ => return Err(StreamError::Expected("a known type of watch event")),
    };
    let version = metadata.and_then(|metadata| text(&metadata.resource_version));
    Ok(WatchEvent::Progress { update, resource_version: version.map(str::to_owned) })
}

#[cfg(test)]
mod tests;
