//! Where the settings come from: the command line, and a file that may change.

mod reload;

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, anyhow};
use sluice_config::{Arguments, Remarks, Settings};
use tracing::{info, warn};

pub(crate) use self::reload::follow;

pub(crate) struct Configuration {
    arguments: Arguments,
    host_name: String,
    /// The file as it was last read, usable or not.
    content: Option<Vec<u8>>,
    /// The remarks that have been logged already.
    reported: Remarks,
}

impl Configuration {
    pub(crate) fn read(arguments: Arguments) -> anyhow::Result<Self> {
        let host_name = nix::unistd::gethostname().unwrap_or_default();
        let host_name = host_name.to_string_lossy().into_owned();
        let read = |path| fs::read(path).map_err(|error| unreadable(path, &error));
        let content = arguments.config().map(read).transpose()?;
        Ok(Self { arguments, host_name, content, reported: Remarks::default() })
    }

    pub(crate) fn settings(&self) -> anyhow::Result<(Settings, Remarks)> {
        let result = self.arguments.settings(&self.host_name, self.content.as_deref());
        match self.arguments.config() {
            Some(path) => result.with_context(|| format!("--config {}", path.display())),
            None => Ok(result?),
        }
    }

    /// Logs the remarks that are new.
    pub(crate) fn report(&mut self, remarks: Remarks) {
        if !remarks.ignored.is_empty() && remarks.ignored != self.reported.ignored {
            info!("these settings mean nothing to sluice: {}", remarks.ignored.join(", "));
        }
        for warning in remarks.warnings.iter().filter(|it| !self.reported.warnings.contains(it)) {
            warn!("--config: {warning}");
        }
        self.reported = remarks;
    }
}

fn unreadable(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot read --config {}: {error}; check the path and its permissions", path.display())
}
