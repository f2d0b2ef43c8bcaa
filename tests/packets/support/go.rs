//! Builds the Go programs that tests run.

use std::path::Path;

use parking_lot::Mutex;
use sluice_lab::tool;

/// Builds take turns and share a cache, because compiling the standard library keeps every core busy.
pub(crate) fn build_go(source: &Path, program: &Path) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let mut build = tool("go");
    build.args(["build", "-p=1", "-o"]).args([program, source]);
    build.env("GOCACHE", concat!(env!("CARGO_TARGET_TMPDIR"), "/go")).env("GOPROXY", "off");
    let built = build.output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
}
