//! A manifest. Its parser is part of the binary, so its files are compiled in here.
#![no_main]
#![allow(dead_code)]

#[path = "../../../src/source/manifests"]
mod manifests {
    mod parse;
    mod yaml;

    /// What `parse` needs for reading files, which this does not do.
    mod inputs {
        pub const STDIN: &str = "-";

        pub fn unreadable(_: &std::path::Path, _: &std::io::Error) -> anyhow::Error {
            unreachable!()
        }
    }

    pub fn read(bytes: &[u8]) {
        if let Err(broken) = parse::parse(bytes, "node") {
            assert!(broken.line > 0 && !broken.cause.is_empty(), "{broken:?}");
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| manifests::read(bytes));
