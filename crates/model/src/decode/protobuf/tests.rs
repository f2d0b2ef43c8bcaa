use proptest::prelude::*;
use serde_json::json;

use crate::decode::MAX_OBJECT_BYTES;
use crate::decode::tests::{
    NODE, assert_problems, chunks, patched, read, seeded, service, slice, to_protobuf,
};
use crate::{
    ApiStatus, Content, Encoding, Kind, ListDecoder, ListEnd, Object, Schema, StreamError, Update,
    WatchDecoder, WatchEvent,
};

fn header(number: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(length, &mut bytes).unwrap();
    bytes
}

fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    [&header(number, value.as_ref().len()), value.as_ref()].concat()
}

fn envelope_start(kind: &str) -> Vec<u8> {
    [&b"k8s\0"[..], &field(1, [field(1, "v1"), field(2, kind)].concat())].concat()
}

fn envelope(kind: &str, raw: &[u8]) -> Vec<u8> {
    [envelope_start(kind), field(2, raw)].concat()
}

fn frame(r#type: &str, object: &[u8]) -> Vec<u8> {
    let event = [field(1, r#type), field(2, field(1, object))].concat();
    [&u32::try_from(event.len()).unwrap().to_be_bytes()[..], &event].concat()
}

/// Services at the versions 1 to 4: one that cannot be read, between others that can.
fn services() -> [(Vec<u8>, Update); 4] {
    let good = |name: &str, version: &str, spec| {
        let metadata = json!({"name": name, "resourceVersion": version});
        let object = patched(service(), &json!({"metadata": metadata, "spec": spec}));
        // Fields that are not in use follow, one of each wire type.
        let unused =
            [&[0x78, 0xff, 1, 0x7d, 1, 2, 3, 4, 0x79][..], &[0; 8], &field(15, [0xff; 200])];
        let message = [to_protobuf(Kind::Service, &object).unwrap(), unused.concat()].concat();
        (message, read(Kind::Service, &object))
    };
    let bad = [good("b", "2", json!({})).0, field(2, field(1, field(5, "http")))].concat();
    let (unreadable, _) = Kind::Service.protobuf_object(bad.clone().into(), NODE);
    [
        good("a", "1", json!({})),
        (bad, unreadable),
        good("c", "3", json!({"externalIPs": ["x"]})),
        good("d", "4", json!({"clusterIP": "None"})),
    ]
}

fn page() -> (Vec<u8>, (Vec<Update>, ListEnd)) {
    let (items, updates): (Vec<_>, Vec<_>) = services().into_iter().unzip();
    let mut list = field(1, [field(2, "42"), field(3, "next")].concat());
    list.extend([&[0x78, 0xff, 1, 0x7d, 1, 2, 3, 4, 0x79][..], &[0; 8]].concat());
    list.extend(items.iter().flat_map(|item| field(2, item)));
    let end = ListEnd { resource_version: "42".into(), continue_token: Some("next".into()) };
    (envelope("ServiceList", &list), (updates, end))
}

/// Every type of event for every Service, then a failure and half an event.
fn stream() -> (Vec<u8>, Vec<WatchEvent>) {
    let (mut bytes, mut events) = (Vec::new(), Vec::new());
    for ((message, update), version) in services().into_iter().zip(1..) {
        for (r#type, update) in [
            ("ADDED", Some(update.clone())),
            ("MODIFIED", Some(update.clone())),
            ("DELETED", Some(Update::absent(update.key))),
            ("BOOKMARK", None),
        ] {
            bytes.extend(frame(r#type, &envelope("Service", &message)));
            events
                .push(WatchEvent::Progress { update, resource_version: Some(version.to_string()) });
        }
    }
    let status = [field(2, "Failure"), field(3, "too old"), vec![6 << 3, 0x9a, 3]].concat();
    bytes.extend(frame("ERROR", &envelope("Status", &status)));
    bytes.extend([0, 0, 0, 9, 1]);
    events.push(WatchEvent::Failure(ApiStatus { code: 410, message: "too old".into() }));
    (bytes, events)
}

fn list(chunks: &[&[u8]]) -> Result<(Vec<Update>, ListEnd), StreamError> {
    let mut decoder = ListDecoder::new(Kind::Service, Encoding::Protobuf, NODE);
    let mut items = Vec::new();
    for chunk in chunks {
        decoder.push(chunk, &mut items)?;
    }
    decoder.finish(&mut items).map(|end| (items, end))
}

fn watch(chunks: &[&[u8]]) -> Result<Vec<WatchEvent>, StreamError> {
    let mut decoder = WatchDecoder::new(Kind::Service, Encoding::Protobuf, NODE);
    let mut events = Vec::new();
    for chunk in chunks {
        decoder.push(chunk);
        while let Some(event) = decoder.next_event()? {
            events.push(event);
        }
    }
    Ok(events)
}

#[test]
fn the_content_type_chooses_the_encoding() {
    for (content_type, encoding) in [
        ("application/vnd.kubernetes.protobuf", Encoding::Protobuf),
        ("Application/vnd.kubernetes.protobuf ;stream=watch", Encoding::Protobuf),
        ("application/json; charset=utf-8", Encoding::Json),
        ("", Encoding::Json),
    ] {
        assert_eq!(Encoding::of(content_type), encoding, "{content_type}");
    }
}

#[test]
fn a_value_of_the_wrong_type_is_named_with_its_object() {
    let [_, (_, update), ..] = services();
    assert_problems(&update, &["spec.ports.nodePort cannot be read: invalid wire type"]);
    assert_eq!(update.key.to_string(), "Service default/b");
    assert_eq!(update.content, Content::Unreadable);
}

#[test]
fn text_that_the_server_does_not_check_need_not_be_utf8() {
    let endpoint = [field(1, "10.0.0.2"), field(6, NODE), field(4, field(3, b"pod\xff"))];
    let annotation = [field(1, "note"), field(2, b"\xff")];
    let message = [
        to_protobuf(Kind::EndpointSlice, &slice()).unwrap(),
        field(1, field(12, annotation.concat())),
        field(2, endpoint.concat()),
    ];
    let (update, _) = Kind::EndpointSlice.protobuf_object(message.concat().into(), NODE);
    let Content::Present(Object::Slice(slice)) = update.content else { panic!("{update:?}") };
    assert_eq!(slice.local_pods[0].1.name.name(), "pod\u{fffd}");
}

#[test]
fn a_page_may_be_split_at_any_byte_but_not_end_there() {
    let (page, expected) = page();
    for cut in 0..page.len() {
        let (head, tail) = page.split_at(cut);
        assert_eq!(list(&[head, tail]).unwrap(), expected, "{cut}");
        assert!(matches!(list(&[head]), Err(StreamError::Truncated)), "{cut}");
    }
}

#[test]
fn an_item_is_decoded_as_soon_as_it_has_arrived() {
    let [(message, update), ..] = services();
    let start = [envelope_start("ServiceList"), header(2, usize::MAX), field(2, message)];
    let mut items = Vec::new();
    let mut decoder = ListDecoder::new(Kind::Service, Encoding::Protobuf, NODE);
    decoder.push(&start.concat(), &mut items).unwrap();
    assert_eq!(items, [update]);
}

#[test]
fn only_a_real_list_passes_for_an_empty_one() {
    let metadata = field(1, field(2, "1"));
    let empty = envelope("ServiceList", &metadata);
    for (bytes, is_list) in [
        (empty.clone(), true),
        ([empty.clone(), field(3, ""), field(4, "")].concat(), true),
        ([empty.clone(), field(2, &metadata)].concat(), false),
        ([empty.clone(), header(3, 1)].concat(), false),
        (envelope("ServiceList", &field(1, "")), false),
        (envelope("Status", &metadata), false),
        (envelope("EndpointSliceList", &metadata), false),
        ([&b"k9s\0"[..], &empty[4..]].concat(), false),
        (br#"{"metadata":{"resourceVersion":"1"},"items":[]}"#.into(), false),
    ] {
        let end = ListEnd { resource_version: "1".into(), continue_token: None };
        assert_eq!(list(&[&bytes]).ok(), is_list.then_some((vec![], end)), "{bytes:?}");
    }
}

#[test]
fn a_length_beyond_its_limit_fails_before_its_bytes_arrive() {
    let start = |list, item| [envelope_start("ServiceList"), header(2, list), header(2, item)];
    let too_large = list(&[&start(usize::MAX, MAX_OBJECT_BYTES + 1).concat()]);
    assert!(matches!(too_large, Err(StreamError::TooLarge)));
    for (list_length, item_length) in [(10, 9), (1, 0), (usize::MAX, usize::MAX)] {
        let outcome = list(&[&start(list_length, item_length).concat()]);
        assert!(matches!(outcome, Err(StreamError::Expected(_))), "{outcome:?}");
    }
    assert!(watch(&[&u32::try_from(MAX_OBJECT_BYTES + 1).unwrap().to_be_bytes()]).is_err());
}

#[test]
fn what_is_not_an_event_ends_the_watch() {
    let object = envelope("Service", &[]);
    for bytes in [b"<html>".into(), vec![0; 4], frame("NEW", &object), frame("ADDED", b"{}")] {
        assert!(watch(&[&bytes]).is_err(), "{bytes:?}");
    }
}

fn sizes() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![1..4_usize, 1..900_usize], 1..8)
}

/// Random bytes rarely get past the envelope, so these are put into real answers.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let edit = (any::<prop::sample::Index>(), 0..3_usize, prop::collection::vec(any::<u8>(), 0..3));
    let whole = prop::sample::select(vec![page().0, stream().0, services()[0].0.clone()]);
    (whole, prop::collection::vec(edit, 1..4)).prop_map(|(mut bytes, edits)| {
        for (index, removed, inserted) in edits {
            let start = index.index(bytes.len() - removed);
            bytes.splice(start..start + removed, inserted);
        }
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..seeded() })]

    #[test]
    fn chunks_make_no_difference(sizes in sizes()) {
        let ((page, items), (stream, events)) = (page(), stream());
        prop_assert_eq!(list(&chunks(&page, &sizes))?, items);
        prop_assert_eq!(watch(&chunks(&stream, &sizes))?, events);
    }

    #[test]
    fn any_bytes_give_one_outcome_in_any_chunks(
        bytes in prop_oneof![4 => damaged(), 1 => any::<Vec<u8>>()],
        sizes in sizes(),
    ) {
        let (whole, chunks) = ([&bytes[..]], chunks(&bytes, &sizes));
        let message = |error: StreamError| error.to_string();
        prop_assert_eq!(list(&chunks).map_err(message), list(&whole).map_err(message));
        prop_assert_eq!(watch(&chunks).map_err(message), watch(&whole).map_err(message));
        for kind in Kind::ALL {
            let (update, _) = kind.protobuf_object(bytes.clone().into(), NODE);
            prop_assert!(update.content != Content::Unreadable || update.problems.len() == 1);
        }
    }
}
