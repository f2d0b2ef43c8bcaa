//! The entry point for `tests/fuzz`.

use super::Flow;
use super::flow::TUPLE_ORIG;
use crate::wire::{Attributes, Writer, messages};

/// Reads `datagram` as a dump, and checks that the request to delete each flow names a tuple.
pub fn read(datagram: &[u8]) {
    for flow in messages(datagram).flatten().filter_map(|it| Flow::read(it.attributes())) {
        let mut key = Writer::default();
        flow.write_key(&mut key);
        assert!(Attributes(&key.bytes).raw(TUPLE_ORIG).is_some_and(|tuple| !tuple.is_empty()));
    }
}
