//! The body of a list or a watch. How it is cut into chunks must not matter.
#![no_main]

use sluice_model::{Kind, ListDecoder, ListEnd, Update, WatchDecoder, WatchEvent};

fn list(kind: Kind, chunks: &[&[u8]]) -> Option<(Vec<Update>, ListEnd)> {
    let (mut decoder, mut items) = (ListDecoder::new(kind, "node"), Vec::new());
    for chunk in chunks {
        decoder.push(chunk, &mut items).ok()?;
    }
    let end = decoder.finish(&mut items).ok()?;
    Some((items, end))
}

fn watch(kind: Kind, chunks: &[&[u8]]) -> Option<Vec<WatchEvent>> {
    let (mut decoder, mut events) = (WatchDecoder::new(kind, "node"), Vec::new());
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
    assert_eq!(list(kind, &chunks), list(kind, &[body]));
    assert_eq!(watch(kind, &chunks), watch(kind, &[body]));
});
