//! The labels that are in use.

use std::fmt;

use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};

use super::text::{Entry, Text};

pub(super) const SERVICE_NAME: &str = "kubernetes.io/service-name";
pub(super) const ZONE: &str = "topology.kubernetes.io/zone";
pub(super) const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
pub(super) const HEADLESS: &str = "service.kubernetes.io/headless";

/// Keeps only the labels in use, so a manifest may have a value of any type in the others.
pub(super) fn deserialize<'de, D: Deserializer<'de>>(labels: D) -> Result<Vec<Entry>, D::Error> {
    labels.deserialize_option(Entries)
}

struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = Vec<Entry>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a mapping")
    }

    fn visit_none<E>(self) -> Result<Self::Value, E> {
        Ok(Vec::new())
    }

    fn visit_some<D: Deserializer<'de>>(self, map: D) -> Result<Self::Value, D::Error> {
        map.deserialize_map(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut kept = Vec::new();
        while let Some(Text(key)) = map.next_key()? {
            let value = match &*key {
                SERVICE_NAME | ZONE => map.next_value()?,
                // These count whatever their value, null included.
                PROXY_NAME | HEADLESS => map.next_value().map(|IgnoredAny| Some(String::new()))?,
                _ => map.next_value().map(|IgnoredAny| None)?,
            };
            kept.extend(
                value.map(|value| Entry { key: key.into_owned().into(), value: value.into() }),
            );
        }
        Ok(kept)
    }
}
