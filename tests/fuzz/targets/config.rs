//! A `--config` file. What `--write-config-to` makes of a usable one must be usable too.
#![no_main]

use std::sync::LazyLock;

use clap::Parser;
use sluice_config::Arguments;

static NO_FLAGS: LazyLock<Arguments> = LazyLock::new(|| Arguments::parse_from(["sluice"]));

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Ok((settings, _)) = NO_FLAGS.settings("node", Some(file)) {
        let written = settings.to_yaml().unwrap();
        NO_FLAGS.settings("node", Some(written.as_bytes())).expect(&written);
    }
});
