//! The body of a list or a watch, in JSON or protobuf. How it is cut into chunks must not matter.
#![no_main]

use sluice_model::{Encoding, Kind, ListDecoder, ListEnd, Update, WatchDecoder, WatchEvent};

fn list(kind: Kind, encoding: Encoding, chunks: &[&[u8]]) -> Option<(Vec<Update>, ListEnd)> {
    let (mut decoder, mut items) = (ListDecoder::new(kind, encoding, "node"), Vec::new());
    for chunk in chunks {
        decoder.push(chunk, &mut items).ok()?;
    }
    let end = decoder.finish(&mut items).ok()?;
    Some((items, end))
}

fn watch(kind: Kind, encoding: Encoding, chunks: &[&[u8]]) -> Option<Vec<WatchEvent>> {
    let (mut decoder, mut events) = (WatchDecoder::new(kind, encoding, "node"), Vec::new());
    for chunk in chunks {
        decoder.push(chunk);
        while let Some(event) = decoder.next_event().ok()? {
            events.push(event);
        }
    }
    Some(events)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [kind, size, body @ ..] = input else { return };
    let kind = Kind::ALL[usize::from(*kind) % Kind::ALL.len()];
    let chunks = Vec::from_iter(body.chunks(usize::from(*size) + 1));
    for encoding in [Encoding::Json, Encoding::Protobuf] {
        assert_eq!(list(kind, encoding, &chunks), list(kind, encoding, &[body]));
        assert_eq!(watch(kind, encoding, &chunks), watch(kind, encoding, &[body]));
    }
});
