use proptest::prelude::*;

use super::*;
use crate::decode::tests::{NODE, awkward_services, chunks, seeded};
use crate::decode_object;

fn read(chunks: &[&[u8]]) -> Result<Vec<WatchEvent>, StreamError> {
    let mut decoder = WatchDecoder::new(Kind::Service, Encoding::Json, NODE);
    let mut events = Vec::new();
    for chunk in chunks {
        decoder.push(chunk);
        while let Some(event) = decoder.next_event()? {
            events.push(event);
        }
    }
    Ok(events)
}

/// Every type of event for every awkward object, then a failure and half an event.
fn stream() -> (Vec<u8>, Vec<WatchEvent>) {
    let (mut text, mut events) = (String::new(), Vec::new());
    for (object, version) in awkward_services().iter().zip(1..) {
        let update = decode_object(Kind::Service, object.as_bytes(), NODE).update;
        for (r#type, update) in [
            ("ADDED", Some(update.clone())),
            ("MODIFIED", Some(update.clone())),
            ("DELETED", Some(Update::absent(update.key))),
            ("BOOKMARK", None),
        ] {
            text += &format!("{{\"type\":\"{type}\",\"object\":{object}}}\r\n\n");
            events
                .push(WatchEvent::Progress { update, resource_version: Some(version.to_string()) });
        }
    }
    text += r#"{"type":"ERROR","object":{"status":"Failure","message":"too old","code":410}}"#;
    text += "\n{\"type\":";
    events.push(WatchEvent::Failure(ApiStatus { code: 410, message: "too old".into() }));
    (text.into(), events)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn chunks_make_no_difference(
        sizes in prop::collection::vec(prop_oneof![1..4_usize, 1..900_usize], 1..8),
    ) {
        let (stream, expected) = stream();
        prop_assert_eq!(read(&chunks(&stream, &sizes))?, expected);
    }
}

#[test]
fn what_is_not_an_event_ends_the_watch() {
    for line in ["<html>", "{}", r#"{"type":"ADDED"}"#, r#"{"type":"NEW","object":{}}"#] {
        assert!(read(&[line.as_bytes(), b"\n"]).is_err(), "{line}");
    }
    assert!(matches!(read(&[&vec![b' '; MAX_OBJECT_BYTES + 1]]), Err(StreamError::TooLarge)));
}
