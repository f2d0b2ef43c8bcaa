//! The strings and lists that raw objects are made of.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Deserializer};

/// To the API, a string that is missing, null or empty is unset.
pub(super) fn text(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

/// To the API, a list that is null is empty.
pub(super) fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    list: D,
) -> Result<Vec<T>, D::Error> {
    Option::deserialize(list).map(Option::unwrap_or_default)
}

/// A string that the API server does not check. In protobuf it need not be UTF-8, so its field is
/// [`Bytes`], which prost also fills without a copy. Read it with [`lossy`].
pub(super) fn unchecked<'de, D: Deserializer<'de>>(string: D) -> Result<Bytes, D::Error> {
    Option::<String>::deserialize(string).map(|string| string.unwrap_or_default().into())
}

/// As [`text`]. What is not UTF-8 is replaced, as the API server does in JSON.
pub(super) fn lossy(field: &Bytes) -> Option<Cow<'_, str>> {
    // The strict check is several times as fast.
    let text = str::from_utf8(field).map_or_else(|_| String::from_utf8_lossy(field), Cow::from);
    Some(text).filter(|text| !text.is_empty())
}

/// An entry of a map of strings. In protobuf it refers to the bytes that were received, so an
/// entry that is not in use is never copied.
#[derive(prost::Message)]
pub(super) struct Entry {
    #[prost(bytes = "bytes", tag = 1)]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    pub(super) value: Bytes,
}

impl Entry {
    /// No value in use may hold anything but ASCII, so one that is not UTF-8 is replaced whole.
    pub(super) fn value(&self) -> &str {
        str::from_utf8(&self.value).unwrap_or("\u{fffd}")
    }
}

/// A key in JSON, borrowed unless it has escapes. Serde never borrows a bare `Cow`.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Text<'a>(#[serde(borrow)] pub(super) Cow<'a, str>);
