//! Progress messages on standard error.

use std::{sync::LazyLock, time::Instant};

/// Prints `message` with the time since the first one.
pub fn progress(message: &str) {
    static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
    let seconds = STARTED.elapsed().as_secs();
    eprintln!("[{}:{:02}] {message}", seconds / 60, seconds % 60);
}
