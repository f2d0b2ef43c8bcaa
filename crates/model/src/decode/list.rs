//! Reads the body of a list as it arrives.

pub(super) mod json;
mod protobuf;

use prost::Message;
use serde::Deserialize;

use super::{Encoding, Schema, StreamError};
use crate::{Kind, Update};

/// Some other answer, taken for an empty list, would remove every rule.
const NOT_A_LIST: StreamError =
    StreamError::Expected("a list of the kind that was asked for, with a resourceVersion");

/// Where a list leaves off.
#[derive(Debug, PartialEq, Eq)]
pub struct ListEnd {
    /// The version to watch from.
    pub resource_version: String,
    /// Asks for the next page, if there is one.
    pub continue_token: Option<String>,
}

/// Call [`push`](Self::push) with each chunk of one page, then [`finish`](Self::finish). It holds
/// only the bytes that it has not decoded yet, however long the list is.
#[derive(Debug)]
pub struct ListDecoder<'a, S = Kind>(Decoder<'a, S>);

#[derive(Debug)]
enum Decoder<'a, S> {
    Json(json::Decoder<'a, S>),
    Protobuf(protobuf::Decoder<'a, S>),
}

impl<'a, S: Schema> ListDecoder<'a, S> {
    /// A decoder for a list, as seen from the node called `node_name`.
    pub fn new(schema: S, encoding: Encoding, node_name: &'a str) -> Self {
        Self(match encoding {
            Encoding::Json => Decoder::Json(json::Decoder::new(schema, node_name)),
            Encoding::Protobuf => Decoder::Protobuf(protobuf::Decoder::new(schema, node_name)),
        })
    }

    /// Takes the next bytes, and may add to `items`.
    pub fn push(
        &mut self,
        chunk: &[u8],
        items: &mut Vec<Update<S::Object>>,
    ) -> Result<(), StreamError> {
        match &mut self.0 {
            Decoder::Json(decoder) => decoder.push(chunk, items),
            Decoder::Protobuf(decoder) => decoder.push(chunk, items),
        }
    }

    /// Adds the last items. Only if this succeeds were the items the whole page.
    pub fn finish(self, items: &mut Vec<Update<S::Object>>) -> Result<ListEnd, StreamError> {
        match self.0 {
            Decoder::Json(decoder) => decoder.finish(items),
            Decoder::Protobuf(decoder) => decoder.finish(),
        }
    }
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase")]
struct ListMetadata {
    #[prost(string, optional, tag = 2)]
    resource_version: Option<String>,
    #[prost(string, optional, tag = 3)]
    #[serde(rename = "continue")]
    continue_token: Option<String>,
}

impl ListMetadata {
    fn end(self) -> Result<ListEnd, StreamError> {
        let is_set = |text: &String| !text.is_empty();
        let resource_version = self.resource_version.filter(is_set).ok_or(NOT_A_LIST)?;
        Ok(ListEnd { resource_version, continue_token: self.continue_token.filter(is_set) })
    }
}
