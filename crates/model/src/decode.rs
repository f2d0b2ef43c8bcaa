//! From the API's JSON or protobuf to [`Update`]s.
//!
//! An object is read in two steps. Serde or prost fills a lenient struct that has the few fields in
//! use, and skips the rest; validation then turns it into the lean type. A bad value is skipped, a
//! bad object becomes [`Content::Unreadable`], and neither fails the list or the watch that brought it.
//!
//! The `tag` of a field is its number in the API's `generated.proto`. An `int32` is read as an
//! `int64`, which has the same encoding, so that a manifest's number can be reported as out of range.

mod address;
mod annotations;
mod balancing;
mod check;
mod labels;
mod list;
mod mapping;
mod metadata;
mod node;
mod peers;
mod protobuf;
mod service;
mod slice;
mod text;
mod watch;

use bytes::Bytes;
use serde::de::DeserializeOwned;

use self::check::Check;
use self::list::json::item;
pub use self::list::{ListDecoder, ListEnd};
use self::metadata::{Identity, Metadata};
pub use self::peers::{Peer, PeerSlices};
use self::protobuf::object;
use self::watch::event;
pub use self::watch::{ApiStatus, WatchDecoder, WatchEvent};
use crate::{Content, Kind, Object, Update};

/// The most that a list or a watch may send of one object. etcd stores 1.5 MiB by default.
const MAX_OBJECT_BYTES: usize = 32 << 20;

/// How the API server has written an answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// `application/json`.
    Json,
    /// `application/vnd.kubernetes.protobuf`.
    Protobuf,
}

impl Encoding {
    /// The value of a request's `Accept` header.
    pub const ACCEPT: &str = "application/vnd.kubernetes.protobuf, application/json";

    /// The encoding of an answer with this `Content-Type`. Whatever is not protobuf is tried as JSON.
    pub fn of(content_type: &str) -> Self {
        let media_type = content_type.split(';').next().unwrap_or_default().trim();
        if media_type.eq_ignore_ascii_case("application/vnd.kubernetes.protobuf") {
            Self::Protobuf
        } else {
            Self::Json
        }
    }
}

/// Why a list or a watch cannot be read any further.
#[derive(Debug, thiserror::Error)]
pub enum StreamError {
    /// It is not JSON.
    #[error("the answer is not valid JSON: {0}")]
    Syntax(#[from] serde_json::Error),
    /// It is not protobuf.
    #[error("the answer is not valid protobuf: {0}")]
    Protobuf(#[from] prost::DecodeError),
    /// It is not shaped as the API's answers are.
    #[error("the answer is not from a Kubernetes API: expected {0}")]
    Expected(&'static str),
    /// It stops in the middle.
    #[error("the answer was cut short")]
    Truncated,
    /// One object goes on beyond any real size.
    #[error("an object is larger than the limit of {} MiB", MAX_OBJECT_BYTES >> 20)]
    TooLarge,
}

/// The outcome of [`decode_object`].
#[derive(Debug)]
pub struct Decoded<T = Object> {
    /// What the object says.
    pub update: Update<T>,
    /// The line, counted from 1, of a value whose type made the object unreadable.
    pub fault_line: Option<usize>,
}

/// An object as it was written, which is validated into a `T`.
trait Raw<T = Object>: DeserializeOwned + prost::Message + Default {
    const KIND: Kind;

    fn metadata(&self) -> Option<&Metadata>;

    /// `None` if the object is no concern of a Service proxy.
    fn validate(
        &self,
        metadata: &Metadata,
        check: &mut Check<'_>,
    ) -> Result<Option<T>, check::Fault>;

    fn to_update(&self, node_name: &str) -> Update<T> {
        let none = Metadata::default();
        let metadata = self.metadata().unwrap_or(&none);
        let mut check = Check::new(Self::KIND, metadata, node_name);
        let outcome = self.validate(metadata, &mut check);
        let triggered = metadata.triggered().filter(|_| Self::KIND == Kind::EndpointSlice);
        let version = metadata.version().filter(|_| Self::KIND == Kind::EndpointSlice);
        Update { triggered, version: version.unwrap_or(0), ..check.conclude(outcome) }
    }

    /// For an object of which no more than `metadata` could be read.
    fn unreadable(metadata: &Metadata, fault: check::Fault, node_name: &str) -> Update<T> {
        let update = Check::new(Self::KIND, metadata, node_name).conclude(Err(fault));
        let is_another_node = Self::KIND == Kind::Node && metadata.name() != node_name;
        if is_another_node { Update::absent(update.key) } else { update }
    }
}

/// Calls a function that is generic over [`Raw`] with the type for a [`Kind`].
macro_rules! for_kind {
    ($kind:expr, $function:ident($($argument:expr),*)) => {
        match $kind {
            Kind::Service => $function::<$crate::decode::service::RawService, _>($($argument),*),
            Kind::EndpointSlice => $function::<$crate::decode::slice::RawSlice, _>($($argument),*),
            Kind::Node => $function::<$crate::decode::node::RawNode, _>($($argument),*),
            Kind::ServiceCidr => $function::<$crate::decode::node::RawServiceCidr, _>($($argument),*),
        }
    };
}

/// What a list or a watch holds, and which of its fields are read.
pub trait Schema: Copy {
    /// An object with those fields.
    type Object;

    /// The kind of the objects.
    fn kind(self) -> Kind;

    /// Reads the list item at the start of `bytes`, and also returns what follows it.
    fn json_item<'a>(
        self,
        bytes: &'a [u8],
        node_name: &str,
    ) -> Result<(Update<Self::Object>, &'a [u8]), StreamError>;

    /// Reads one line of a watch.
    fn json_event(
        self,
        line: &[u8],
        node_name: &str,
    ) -> Result<WatchEvent<Self::Object>, StreamError>;

    /// Reads one object, and also returns its `resourceVersion`.
    fn protobuf_object(
        self,
        bytes: Bytes,
        node_name: &str,
    ) -> (Update<Self::Object>, Option<String>);
}

/// The fields that decide the rules.
impl Schema for Kind {
    type Object = Object;

    fn kind(self) -> Kind {
        self
    }

    fn json_item<'a>(
        self,
        bytes: &'a [u8],
        node_name: &str,
    ) -> Result<(Update, &'a [u8]), StreamError> {
        for_kind!(self, item(bytes, node_name))
    }

    fn json_event(self, line: &[u8], node_name: &str) -> Result<WatchEvent, StreamError> {
        for_kind!(self, event(line, node_name))
    }

    fn protobuf_object(self, bytes: Bytes, node_name: &str) -> (Update, Option<String>) {
        for_kind!(self, object(bytes, node_name))
    }
}

/// Reads one object in JSON, as seen from the node called `node_name`. Fields that it omits get the API's
/// defaults.
pub fn decode_object(kind: Kind, json: &[u8], node_name: &str) -> Decoded {
    for_kind!(kind, decode(json, node_name))
}

fn decode<R: Raw<T>, T>(json: &[u8], node_name: &str) -> Decoded<T> {
    let error = match serde_json::from_slice::<R>(json) {
        Ok(raw) => return Decoded { update: raw.to_update(node_name), fault_line: None },
        Err(error) => error,
    };
    // Keeping track of the path is slow, so only a bad object pays for it.
    let traced =
        serde_path_to_error::deserialize::<_, R>(&mut serde_json::Deserializer::from_slice(json));
    let field = traced.err().map(|error| error.path().to_string()).filter(|path| path != ".");
    let fault = check::wrong_type(field.as_deref().unwrap_or("the object"), &error);

    let update = R::unreadable(&Identity::salvage(json), fault, node_name);
    let fault_line = matches!(update.content, Content::Unreadable).then(|| error.line());
    Decoded { update, fault_line }
}

#[cfg(test)]
mod tests;
