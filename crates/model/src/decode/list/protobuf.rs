//! Reads a list in protobuf.
//!
//! A list is one message inside an envelope, and prost would need all of it at once. So this splits
//! those two messages into their fields, and gives prost one item at a time. No length from the wire
//! is ever allocated: the buffer grows only with the bytes that arrive.

use bytes::{Buf, BytesMut};
use prost::Message;

use super::{ListEnd, ListMetadata, NOT_A_LIST};
use crate::Update;
use crate::decode::protobuf::{MAGIC, NO_MAGIC};
use crate::decode::{MAX_OBJECT_BYTES, Schema, StreamError};

const MAX_VARINT_BYTES: usize = 10;

// A field's key is its number and its wire type.
const VARINT: usize = 0;
const FIXED_64: usize = 1;
const DELIMITED: usize = 2;
const FIXED_32: usize = 5;
const ENVELOPE_TYPE: usize = 1 << 3 | DELIMITED;
const ENVELOPE_RAW: usize = 2 << 3 | DELIMITED;
const LIST_METADATA: usize = 1 << 3 | DELIMITED;
const LIST_ITEM: usize = 2 << 3 | DELIMITED;

#[derive(Debug)]
pub(super) struct Decoder<'a, S> {
    schema: S,
    node_name: &'a str,
    buffer: BytesMut,
    position: Position,
    r#type: TypeMeta,
    metadata: ListMetadata,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Position {
    Start,
    BeforeList,
    InList { remaining: usize },
    AfterList,
}

#[derive(Message)]
struct TypeMeta {
    #[prost(string, tag = 2)]
    kind: String,
}

impl<'a, S: Schema> Decoder<'a, S> {
    pub(super) fn new(schema: S, node_name: &'a str) -> Self {
        let (buffer, r#type, metadata) = Default::default();
        Self { schema, node_name, buffer, position: Position::Start, r#type, metadata }
    }

    pub(super) fn push(
        &mut self,
        chunk: &[u8],
        items: &mut Vec<Update<S::Object>>,
    ) -> Result<(), StreamError> {
        self.buffer.extend_from_slice(chunk);
        loop {
            match self.step(items) {
                Ok(position) => self.position = position,
                Err(StreamError::Truncated) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) fn finish(self) -> Result<ListEnd, StreamError> {
        if self.position != Position::AfterList || !self.buffer.is_empty() {
            return Err(StreamError::Truncated);
        }
        self.metadata.end()
    }

    /// Takes one piece. If the piece is cut short, nothing changes.
    fn step(&mut self, items: &mut Vec<Update<S::Object>>) -> Result<Position, StreamError> {
        match self.position {
            Position::Start => self.magic(),
            Position::BeforeList => self.field_before_list(),
            Position::InList { remaining: 0 } => Ok(Position::AfterList),
            Position::InList { remaining } => self.field_in_list(remaining, items),
            Position::AfterList => match Field::peek(&self.buffer)? {
                Field { key: ENVELOPE_RAW, .. } => Err(NOT_A_LIST),
                field => field.take(&mut self.buffer).map(|_| Position::AfterList),
            },
        }
    }

    fn magic(&mut self) -> Result<Position, StreamError> {
        if self.buffer.get(..MAGIC.len()).ok_or(StreamError::Truncated)? != MAGIC {
            return Err(NO_MAGIC);
        }
        self.buffer.advance(MAGIC.len());
        Ok(Position::BeforeList)
    }

    fn field_before_list(&mut self) -> Result<Position, StreamError> {
        let field = Field::peek(&self.buffer)?;
        if field.key == ENVELOPE_RAW {
            // Fields have no names, so only the kind tells a list from any other message.
            if self.r#type.kind != format!("{}List", self.schema.kind()) {
                return Err(NOT_A_LIST);
            }
            self.buffer.advance(field.header);
            return Ok(Position::InList { remaining: field.length });
        }
        let value = field.take(&mut self.buffer)?;
        if field.key == ENVELOPE_TYPE {
            self.r#type.merge(value)?;
        }
        Ok(Position::BeforeList)
    }

    fn field_in_list(
        &mut self,
        remaining: usize,
        items: &mut Vec<Update<S::Object>>,
    ) -> Result<Position, StreamError> {
        let field = Field::peek(&self.buffer)?;
        let remaining = (remaining.checked_sub(field.header))
            .and_then(|remaining| remaining.checked_sub(field.length))
            .ok_or(StreamError::Expected("items that end within their list"))?;
        let value = field.take(&mut self.buffer)?.freeze();
        match field.key {
            LIST_METADATA => self.metadata.merge(value)?,
            LIST_ITEM => items.push(self.schema.protobuf_object(value, self.node_name).0),
            _ => {}
        }
        Ok(Position::InList { remaining })
    }
}

/// The start of a field.
#[derive(Clone, Copy)]
struct Field {
    key: usize,
    /// The bytes of its key and its length. A varint's value counts among them.
    header: usize,
    /// The bytes that follow those.
    length: usize,
}

impl Field {
    fn peek(bytes: &[u8]) -> Result<Self, StreamError> {
        let mut rest = bytes;
        let key = varint(&mut rest)?;
        let length = match key & 7 {
            VARINT => varint(&mut rest).map(|_| 0)?,
            FIXED_64 => 8,
            DELIMITED => varint(&mut rest)?,
            FIXED_32 => 4,
            _ => return Err(StreamError::Expected("a field of a protobuf message")),
        };
        Ok(Self { key, header: bytes.len() - rest.len(), length })
    }

    /// Removes the field from the start of `buffer`, and returns its value.
    fn take(self, buffer: &mut BytesMut) -> Result<BytesMut, StreamError> {
        if self.length > MAX_OBJECT_BYTES {
            return Err(StreamError::TooLarge);
        }
        if buffer.len() < self.header + self.length {
            return Err(StreamError::Truncated);
        }
        buffer.advance(self.header);
        Ok(buffer.split_to(self.length))
    }
}

fn varint(bytes: &mut &[u8]) -> Result<usize, StreamError> {
    let may_be_cut = bytes.len() < MAX_VARINT_BYTES;
    prost::decode_length_delimiter(bytes)
        .map_err(|error| if may_be_cut { StreamError::Truncated } else { error.into() })
}
