//! One object, as each kind. One that is ignored must say why, on one line.
#![no_main]

use sluice_model::{Content, Kind, decode_object};

libfuzzer_sys::fuzz_target!(|json: &[u8]| {
    for kind in Kind::ALL {
        let update = decode_object(kind, json, "node").update;
        assert!(update.content != Content::Unreadable || !update.problems.is_empty());
        for problem in update.problems {
            assert!(!problem.to_string().contains(char::is_control), "{problem:?}");
        }
    }
});
