//! The two versions of sluice that are compared.

use std::{env, path::PathBuf, process::Command};

use serde_json::Value;
use sluice_lab::{Finished, Host, Proxy, sluice_binary};

/// A version of sluice.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Release {
    /// The earlier release.
    Old,
    /// The working tree.
    New,
}

/// The folder with the earlier release's sources and its binary.
pub(crate) fn old_folder() -> PathBuf {
    let folder = env::var_os("SLUICE_OLD_RELEASE");
    folder.expect("SLUICE_OLD_RELEASE is not set; run these tests with tests/compat/run").into()
}

impl Release {
    pub(crate) fn binary(self) -> PathBuf {
        match self {
            Self::Old => old_folder().join("sluice"),
            Self::New => sluice_binary(),
        }
    }

    /// Runs one command to its end.
    pub(crate) fn run(self, host: &Host, arguments: &[&str]) -> Finished {
        let mut command = Command::new(self.binary());
        command.args(arguments);
        host.run(command, "")
    }
}

/// A running daemon of either version.
pub(crate) struct Daemon {
    pub(crate) release: Release,
    pub(crate) node: Host,
    pub(crate) process: Proxy,
}

impl Daemon {
    /// Runs a subcommand of the daemon's own version against it, as `kubectl exec` would.
    pub(crate) fn exec(&self, arguments: &[&str]) -> Finished {
        self.process.assert_running();
        let pid = format!("--pid={}", self.process.id());
        self.release.run(&self.node, &[arguments, &[&pid]].concat())
    }

    /// The `daemon` object of `sluice status`.
    #[track_caller]
    pub(crate) fn status(&self) -> Value {
        let output = self.exec(&["status", "--output=json"]).success();
        serde_json::from_str::<Value>(&output).expect("JSON from status")["daemon"].take()
    }
}
