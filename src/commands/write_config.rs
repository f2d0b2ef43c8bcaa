//! `--write-config-to`: writes the settings as a `KubeProxyConfiguration`.

use std::fs;
use std::path::Path;

use anyhow::Context;
use sluice_config::Settings;

use super::output;

pub(crate) fn run(settings: &Settings, path: &Path) -> anyhow::Result<()> {
    let text = settings.to_yaml()?;
    if path == Path::new("-") {
        return output::print(text);
    }
    fs::write(path, text)
        .with_context(|| format!("--write-config-to: cannot write {}", path.display()))
}
