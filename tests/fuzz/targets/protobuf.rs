//! One object in protobuf, as each kind. One that is ignored must say why, on one line.
#![no_main]

use sluice_model::{Content, Kind, PeerSlices, Schema};

libfuzzer_sys::fuzz_target!(|message: &[u8]| {
    PeerSlices.protobuf_object(message.to_vec().into(), "node");
    for kind in Kind::ALL {
        let (update, _) = kind.protobuf_object(message.to_vec().into(), "node");
        assert!(update.content != Content::Unreadable || !update.problems.is_empty());
        for problem in update.problems {
            assert!(!problem.to_string().contains(char::is_control), "{problem:?}");
        }
    }
});
