//! A manifest. Its parser is part of the binary, so its files are compiled in here.
#![no_main]
#![allow(dead_code)]

#[path = "../../../src/source/manifests"]
mod manifests {
    mod error;
    mod parse;
    mod yaml;

    pub fn read(bytes: &[u8]) {
        if let Err(error) = parse::parse(bytes, "node") {
            let is_explained = !error.problem.is_empty() && !error.remedy.is_empty();
            assert!(error.line > 0 && is_explained, "{error:?}");
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| manifests::read(bytes));
