use proptest::prelude::*;

use super::*;
use crate::decode::tests::{NODE, awkward_services, chunks, seeded};
use crate::{Kind, decode_object};

fn read(chunks: &[&[u8]], batch: usize) -> Result<(Vec<Update>, ListEnd), StreamError> {
    let mut decoder = Decoder::with_batch(Kind::Service, NODE, batch);
    let mut items = Vec::new();
    for chunk in chunks {
        decoder.push(chunk, &mut items)?;
    }
    decoder.finish(&mut items).map(|end| (items, end))
}

/// A page, and what it holds.
fn page() -> (Vec<u8>, (Vec<Update>, ListEnd)) {
    let items = awkward_services();
    let text = format!(
        r#" {{"kind":"ServiceList", "n" : -12.5e3,"items": [ {} ],
            "metadata":{{"resourceVersion":"42","continue":"next"}}}}"#,
        items.join(" ,\n")
    );
    let updates = items.map(|item| decode_object(Kind::Service, item.as_bytes(), NODE).update);
    let end = ListEnd { resource_version: "42".into(), continue_token: Some("next".into()) };
    (text.into(), (updates.into(), end))
}

#[test]
fn a_page_may_be_split_at_any_byte_but_not_end_there() {
    let (page, expected) = page();
    for cut in 0..page.len() {
        let (head, tail) = page.split_at(cut);
        assert_eq!(read(&[head, tail], 1).unwrap(), expected, "{cut}");
        assert!(matches!(read(&[head], 1), Err(StreamError::Truncated)), "{cut}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn chunks_and_batches_make_no_difference(
        sizes in prop::collection::vec(1..200_usize, 1..8),
        batch in 1..400_usize,
    ) {
        let (page, expected) = page();
        prop_assert_eq!(read(&chunks(&page, &sizes), batch)?, expected);
    }
}

#[test]
fn only_a_real_list_passes_for_an_empty_one() {
    for (text, is_list) in [
        (r#"{"metadata":{"resourceVersion":"1","continue":""},"items":[]}"#, true),
        (r#"{"metadata":{"resourceVersion":"1"},"items":null}"#, true),
        (r#"{"metadata":{"resourceVersion":"1"},"items":{}}"#, false),
        (r#"{"metadata":{"resourceVersion":"1"},"items":[]}{"#, false),
        (r#"{"metadata":{"resourceVersion":"1"}}"#, false),
        (r#"{"kind":"Status","metadata":{},"items":[]}"#, false),
        ("{}", false),
        ("<html>", false),
    ] {
        let end = ListEnd { resource_version: "1".into(), continue_token: None };
        assert_eq!(read(&[text.as_bytes()], 1).ok(), is_list.then_some((vec![], end)), "{text}");
    }
}
