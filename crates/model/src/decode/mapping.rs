//! Reads labels or annotations from JSON, and keeps only those in use.

use std::fmt;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};

use super::text::{Entry, Text};

/// Decides which entries of a mapping are kept.
pub(super) trait Filter {
    /// Consumes the value of `key`, and returns it if it is in use.
    fn value<'de, A: MapAccess<'de>>(
        &self,
        key: &str,
        map: &mut A,
    ) -> Result<Option<String>, A::Error>;
}

pub(super) struct Entries<F>(pub(super) F);

impl<'de, F: Filter> Visitor<'de> for Entries<F> {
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
            if let Some(value) = self.0.value(&key, &mut map)? {
                kept.push(Entry { key: key.into_owned().into(), value: value.into() });
            }
        }
        Ok(kept)
    }
}
