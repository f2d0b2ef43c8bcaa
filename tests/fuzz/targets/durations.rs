//! A duration in Go's syntax, which must survive being printed.
#![no_main]

#[path = "../../../crates/config/src/duration.rs"]
mod duration;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(parsed) = duration::parse(text) {
        assert_eq!(duration::parse(&duration::print(parsed)), Ok(parsed));
    }
});
