//! Where the settings come from: the command line, and a file that may change.

mod reload;

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, anyhow};
use sluice_config::{Arguments, Notices, Settings};
use tracing::{info, warn};

pub(crate) use self::reload::follow;

pub(crate) struct Configuration {
    arguments: Arguments,
    host_name: String,
    /// The file as it was last read, usable or not.
    content: Option<Vec<u8>>,
    /// The notices that have been logged already.
    reported: Notices,
}

impl Configuration {
    pub(crate) fn read(arguments: Arguments) -> anyhow::Result<Self> {
        let host_name = nix::unistd::gethostname().unwrap_or_default();
        let host_name = host_name.to_string_lossy().into_owned();
        let read = |path| fs::read(path).map_err(|error| unreadable(path, &error));
        let content = arguments.config().map(read).transpose()?;
        Ok(Self { arguments, host_name, content, reported: Notices::default() })
    }

    pub(crate) fn settings(&self) -> anyhow::Result<(Settings, Notices)> {
        let result = self.arguments.settings(&self.host_name, self.content.as_deref());
        match self.arguments.config() {
            Some(path) => result.with_context(|| format!("--config {}", path.display())),
            None => Ok(result?),
        }
    }

    /// Logs the notices that are new.
    pub(crate) fn report(&mut self, notices: Notices) {
        if !notices.ignored.is_empty() && notices.ignored != self.reported.ignored {
            info!("these settings mean nothing to sluice: {}", notices.ignored.join(", "));
        }
        for warning in notices.warnings.iter().filter(|it| !self.reported.warnings.contains(it)) {
            warn!("--config: {warning}");
        }
        self.reported = notices;
    }
}

fn unreadable(path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow!("cannot read --config {}: {error}; check the path and its permissions", path.display())
}
