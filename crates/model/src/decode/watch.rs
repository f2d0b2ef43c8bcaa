//! Reads a watch. In JSON each event is a line, and in protobuf it follows its length.

use bytes::{Buf, Bytes, BytesMut};
use prost::Message;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::metadata::{Identity, Metadata};
use super::text::{Text, lossy, text};
use super::{Encoding, MAX_OBJECT_BYTES, Raw, Schema, StreamError, decode, protobuf};
use crate::{Kind, Object, Update};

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

#[derive(Message)]
struct ProtobufStatus {
    #[prost(bytes = "bytes", tag = 3)]
    message: Bytes,
    #[prost(int32, tag = 6)]
    code: i32,
}

impl ApiStatus {
    /// Reads the body of a refusal, or the object of an `ERROR` event.
    pub fn decode(encoding: Encoding, bytes: &Bytes) -> Result<Self, StreamError> {
        match encoding {
            Encoding::Json => Ok(serde_json::from_slice(bytes)?),
            Encoding::Protobuf => {
                let status = ProtobufStatus::decode(protobuf::open(bytes)?)?;
                let message = lossy(&status.message).unwrap_or_default().into_owned();
                Ok(Self { code: status.code.try_into().unwrap_or_default(), message })
            }
        }
    }
}

/// Call [`push`](Self::push) with each chunk, then [`next_event`](Self::next_event) until it has
/// no more.
#[derive(Debug)]
pub struct WatchDecoder<'a, S = Kind> {
    schema: S,
    encoding: Encoding,
    node_name: &'a str,
    buffer: BytesMut,
    /// In JSON, there is no line end before here.
    searched: usize,
}

#[derive(Deserialize)]
struct JsonEvent<'a, T> {
    #[serde(borrow)]
    r#type: Text<'a>,
    object: T,
}

#[derive(Message)]
struct ProtobufEvent {
    #[prost(string, tag = 1)]
    r#type: String,
    #[prost(message, required, tag = 2)]
    object: RawExtension,
}

#[derive(Message)]
struct RawExtension {
    #[prost(bytes = "bytes", tag = 1)]
    raw: Bytes,
}

impl<'a, S: Schema> WatchDecoder<'a, S> {
    /// A decoder for a watch, as seen from the node called `node_name`.
    pub fn new(schema: S, encoding: Encoding, node_name: &'a str) -> Self {
        Self { schema, encoding, node_name, buffer: BytesMut::new(), searched: 0 }
    }

    /// Takes the next bytes.
    pub fn push(&mut self, chunk: &[u8]) {
        if self.buffer.is_empty() {
            // This frees the room that a large event took.
            self.buffer = chunk.into();
        } else {
            self.buffer.extend_from_slice(chunk);
        }
    }

    /// The next event that has arrived in full.
    pub fn next_event(&mut self) -> Result<Option<WatchEvent<S::Object>>, StreamError> {
        match self.encoding {
            Encoding::Json => self.next_line(),
            Encoding::Protobuf => self.next_frame(),
        }
    }

    fn next_line(&mut self) -> Result<Option<WatchEvent<S::Object>>, StreamError> {
        while let Some(offset) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
            let line = self.buffer.split_to(self.searched + offset + 1);
            self.searched = 0;
            if !line.trim_ascii().is_empty() {
                return self.schema.json_event(line.trim_ascii(), self.node_name).map(Some);
            }
        }
        self.searched = self.buffer.len();
        if self.searched > MAX_OBJECT_BYTES {
            return Err(StreamError::TooLarge);
        }
        Ok(None)
    }

    fn next_frame(&mut self) -> Result<Option<WatchEvent<S::Object>>, StreamError> {
        let Some((prefix, rest)) = self.buffer.split_first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*prefix) as usize;
        if length > MAX_OBJECT_BYTES {
            // Text reads as such a length too.
            return Err(StreamError::Expected(
                "an event in protobuf, within the limit on its size",
            ));
        }
        if rest.len() < length {
            return Ok(None);
        }
        self.buffer.advance(size_of::<u32>());
        let ProtobufEvent { r#type, object } =
            ProtobufEvent::decode(self.buffer.split_to(length).freeze())?;
        if r#type == "ERROR" {
            return Ok(Some(WatchEvent::Failure(ApiStatus::decode(self.encoding, &object.raw)?)));
        }
        let (update, version) =
            self.schema.protobuf_object(protobuf::open(&object.raw)?, self.node_name);
        progress(&r#type, update, version).map(Some)
    }
}

pub(super) fn event<R: Raw<T>, T>(
    line: &[u8],
    node_name: &str,
) -> Result<WatchEvent<T>, StreamError> {
    let version = |metadata: &Metadata| text(&metadata.resource_version).map(str::to_owned);
    if let Ok(JsonEvent::<R> { r#type: Text(r#type), object }) = serde_json::from_slice(line)
        && r#type != "ERROR"
    {
        return progress(&r#type, object.to_update(node_name), object.metadata().and_then(version));
    }
    let JsonEvent::<&RawValue> { r#type: Text(r#type), object } = serde_json::from_slice(line)?;
    let object = object.get().as_bytes();
    if r#type == "ERROR" {
        return Ok(WatchEvent::Failure(serde_json::from_slice(object)?));
    }
    let update = decode::<R, T>(object, node_name).update;
    progress(&r#type, update, version(&Identity::salvage(object)))
}

fn progress<T>(
    r#type: &str,
    update: Update<T>,
    resource_version: Option<String>,
) -> Result<WatchEvent<T>, StreamError> {
    let update = match r#type {
        "ADDED" | "MODIFIED" => Some(update),
        "DELETED" => Some(Update { version: update.version, ..Update::absent(update.key) }),
        "BOOKMARK" => None,
        _ => return Err(StreamError::Expected("a known type of watch event")),
    };
    Ok(WatchEvent::Progress { update, resource_version })
}

#[cfg(test)]
mod tests;
