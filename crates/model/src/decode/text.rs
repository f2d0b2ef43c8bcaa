//! The pieces that raw objects are made of.

use std::borrow::Cow;
use std::ops::Deref;

use serde::Deserialize;

/// A string that is borrowed unless it has escapes. Serde never borrows a bare `Cow` inside an
/// `Option` or a `Vec`.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// To the API, a string that is missing, null or empty is unset.
pub(super) fn text<'t>(field: &'t Option<Text<'_>>) -> Option<&'t str> {
    field.as_deref().filter(|text| !text.is_empty())
}

/// To the API, a list that is missing or null is empty.
pub(super) fn items<T>(field: &Option<Vec<T>>) -> &[T] {
    field.as_deref().unwrap_or_default()
}
