//! The parts of `metadata` that are in use.

use jiff::Timestamp;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::annotations::{Annotations, TRIGGER_TIME};
use super::text::{Text, text};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub(super) struct Metadata<'a> {
    #[serde(borrow)]
    name: Option<Text<'a>>,
    namespace: Option<Text<'a>>,
    pub(super) uid: Option<Text<'a>>,
    pub(super) resource_version: Option<Text<'a>>,
    pub(super) creation_timestamp: Option<Text<'a>>,
    pub(super) deletion_timestamp: Option<Text<'a>>,
    pub(super) labels: Option<Labels<'a>>,
    pub(super) annotations: Option<Annotations<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub(super) struct Labels<'a> {
    #[serde(borrow, rename = "kubernetes.io/service-name")]
    pub(super) service_name: Option<Text<'a>>,
    #[serde(rename = "topology.kubernetes.io/zone")]
    pub(super) zone: Option<Text<'a>>,
    #[serde(rename = "service.kubernetes.io/service-proxy-name")]
    #[serde(default, deserialize_with = "present")]
    pub(super) delegated: bool,
    #[serde(rename = "service.kubernetes.io/headless")]
    #[serde(default, deserialize_with = "present")]
    pub(super) headless: bool,
}

/// These labels count whatever their value, null included.
fn present<'de, D: Deserializer<'de>>(value: D) -> Result<bool, D::Error> {
    IgnoredAny::deserialize(value).map(|_| true)
}

impl Metadata<'_> {
    pub(super) fn name(&self) -> &str {
        text(&self.name).unwrap_or_default()
    }

    pub(super) fn namespace(&self) -> &str {
        text(&self.namespace).unwrap_or("default")
    }

    pub(super) fn version(&self) -> Option<u64> {
        text(&self.resource_version)?.parse().ok()
    }

    /// It only feeds a metric, so a bad value is not worth a report.
    pub(super) fn triggered(&self) -> Option<Timestamp> {
        self.annotations.as_ref()?.get(TRIGGER_TIME)?.parse().ok()
    }
}

/// What says which object this is, read so that no other field's fault can hide it.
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
    pub(super) fn salvage(object: &'a [u8]) -> Metadata<'a> {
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
