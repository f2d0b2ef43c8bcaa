//! The parts of `metadata` that are in use.

use jiff::Timestamp;
use prost::Message;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::annotations::{self, Annotations, TRIGGER_TIME};
use super::check::Quoted;
use super::labels;
use super::text::{Entry, text};

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub(super) struct Metadata {
    #[prost(string, optional, tag = 1)]
    name: Option<String>,
    #[prost(string, optional, tag = 3)]
    namespace: Option<String>,
    #[prost(string, optional, tag = 5)]
    pub(super) uid: Option<String>,
    #[prost(string, optional, tag = 6)]
    pub(super) resource_version: Option<String>,
    #[prost(message, optional, tag = 8)]
    pub(super) creation_timestamp: Option<Time>,
    #[prost(message, optional, tag = 9)]
    deletion_timestamp: Option<Time>,
    #[prost(message, repeated, tag = 11)]
    #[serde(default, deserialize_with = "labels::deserialize")]
    labels: Vec<Entry>,
    #[prost(message, repeated, tag = 12)]
    #[serde(default, deserialize_with = "annotations::deserialize")]
    annotations: Vec<Entry>,
}

impl Metadata {
    pub(super) fn namespace_or_default(&self) -> &str {
        text(&self.namespace).unwrap_or("default")
    }

    pub(super) fn version(&self) -> Option<u64> {
        text(&self.resource_version)?.parse().ok()
    }

    pub(super) fn is_being_deleted(&self) -> bool {
        self.deletion_timestamp.as_ref().and_then(Time::validate).is_some()
    }

    /// `key` is one of those in [`labels`].
    pub(super) fn label(&self, key: &str) -> Option<&str> {
        self.labels.iter().find(|entry| entry.key == key).map(Entry::value)
    }

    pub(super) fn annotations(&self) -> Annotations<'_> {
        Annotations(&self.annotations)
    }

    /// It only feeds a metric, so a bad value is not worth a report.
    pub(super) fn triggered(&self) -> Option<Timestamp> {
        self.annotations().get(TRIGGER_TIME)?.parse().ok()
    }
}

/// Whole seconds in protobuf, and a string in JSON.
#[derive(Deserialize, Message)]
#[serde(from = "String")]
pub(super) struct Time {
    #[prost(int64, optional, tag = 1)]
    seconds: Option<i64>,
    /// prost needs a number for every field, so this has the highest, which the API does not use.
    #[prost(string, optional, tag = 536_870_911)]
    written: Option<String>,
}

impl From<String> for Time {
    fn from(written: String) -> Self {
        Self { seconds: None, written: Some(written) }
    }
}

impl Time {
    /// `None` if it is unset.
    pub(super) fn validate(&self) -> Option<Result<Timestamp, String>> {
        let fault = |time: &str| format!("{} is not a time; write it as in RFC 3339", Quoted(time));
        Some(match self.seconds {
            Some(seconds) => {
                Timestamp::from_second(seconds).map_err(|_| fault(&seconds.to_string()))
            }
            None => text(&self.written)?.parse().map_err(|_| fault(self.written())),
        })
    }
}

/// What says which object in JSON this is, read so that no other field's fault can hide it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Identity<'a> {
    #[serde(borrow)]
    name: Option<&'a RawValue>,
    namespace: Option<&'a RawValue>,
    uid: Option<&'a RawValue>,
    resource_version: Option<&'a RawValue>,
}

impl<'a> Identity<'a> {
    pub(super) fn salvage(object: &'a [u8]) -> Metadata {
        #[derive(Deserialize)]
        struct Object<'a> {
            #[serde(borrow)]
            metadata: Identity<'a>,
        }

        let found = serde_json::from_slice(object).map(|Object { metadata }| metadata);
        let found = found.unwrap_or_default();
        let string = |value: Option<&'a RawValue>| serde_json::from_str(value?.get()).ok();
        Metadata {
            name: string(found.name),
            namespace: string(found.namespace),
            uid: string(found.uid),
            resource_version: string(found.resource_version),
            ..Metadata::default()
        }
    }
}
