//! The labels that are in use.

use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess};

use super::mapping::{Entries, Filter};
use super::text::Entry;

pub(super) const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub(super) const ZONE: &str = "topology.kubernetes.io/zone";
pub(super) const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
pub(super) const HEADLESS: &str = "service.kubernetes.io/headless";

/// Keeps only the labels in use, so a manifest may have a value of any type in the others.
pub(super) fn deserialize<'de, D: Deserializer<'de>>(labels: D) -> Result<Vec<Entry>, D::Error> {
    labels.deserialize_option(Entries(InUse))
}

struct InUse;

impl Filter for InUse {
    fn value<'de, A: MapAccess<'de>>(
        &self,
        key: &str,
        map: &mut A,
    ) -> Result<Option<String>, A::Error> {
        match key {
            SERVICE_NAME | ZONE => map.next_value(),
            // These count whatever their value, null included.
            PROXY_NAME | HEADLESS => map.next_value().map(|IgnoredAny| Some(String::new())),
            _ => map.next_value().map(|IgnoredAny| None),
        }
    }
}
