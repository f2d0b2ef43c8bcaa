//! Single objects in protobuf, and the envelope that the API puts around each answer.

use bytes::Bytes;
use prost::Message;

use super::metadata::Metadata;
use super::text::text;
use super::{Raw, StreamError, check};
use crate::Update;

/// Comes before an [`Envelope`].
pub(super) const MAGIC: &[u8] = b"k8s\0";
pub(super) const NO_MAGIC: StreamError =
    StreamError::Expected("protobuf that starts with \"k8s\", as its Content-Type says");

/// The API's `runtime.Unknown`.
#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", tag = 2)]
    raw: Bytes,
}

/// The message in an envelope.
pub(super) fn open(enveloped: &Bytes) -> Result<Bytes, StreamError> {
    let envelope = enveloped.strip_prefix(MAGIC).ok_or(NO_MAGIC)?;
    Ok(Envelope::decode(enveloped.slice_ref(envelope))?.raw)
}

/// The object, and its `resourceVersion`.
pub(super) fn object<R: Raw<T>, T>(bytes: Bytes, node_name: &str) -> (Update<T>, Option<String>) {
    // A merge keeps what it has read before a fault, and an object starts with its name.
    let (mut raw, none) = (R::default(), Metadata::default());
    let outcome = raw.merge(bytes);
    let metadata = raw.metadata().unwrap_or(&none);
    let update = match outcome {
        Ok(()) => raw.to_update(node_name),
        Err(error) => R::unreadable(metadata, check::wrong_encoding(&error), node_name),
    };
    (update, text(&metadata.resource_version).map(str::to_owned))
}

#[cfg(test)]
mod tests;
