//! Reads the flags of this container's daemon, for a check that is started without flags.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::{env, fs};

use sluice_config::Arguments;

use super::client;

/// The process of this container's daemon, and its arguments. Paths in them may be relative, so this
/// also enters its working directory.
pub(crate) fn from_daemon() -> Option<(i32, Arguments)> {
    let pid = client::own_daemon()?;
    let line = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let words = line.strip_suffix(&[0])?.split(|&byte| byte == 0);
    let arguments = Arguments::try_from_words(words.map(|word| OsStr::from_bytes(word).into()))?;
    env::set_current_dir(format!("/proc/{pid}/cwd")).ok()?;
    Some((pid, arguments))
}
