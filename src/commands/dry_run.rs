//! `--dry-run`: prints the ruleset that the daemon would write.

use anyhow::Context;
use sluice_config::{Format, Settings};
use sluice_model::{Family, Planner};
use sluice_rules::{Diff, Ruleset};
use tracing::warn;

use super::objects::{self, Planned};
use super::output::print_with;
use crate::reconcile::kernel::Kernel;

pub(crate) async fn run(settings: &Settings, format: Format) -> anyhow::Result<()> {
    let planner = plan(settings).await?;
    let ruleset = Ruleset::new(&Family::BOTH, planner.host(), planner.plans());
    print_with(|out| match format {
        Format::Text => ruleset.write_text(out),
        Format::Json => ruleset.write_json(out),
    })
}

/// `--diff`: prints only what differs from the live tables.
pub(crate) async fn diff(settings: &Settings, format: Format) -> anyhow::Result<()> {
    let mut kernel = Kernel::open().context("--diff reads the live tables")?;
    let planner = plan(settings).await?;
    let found = kernel.read().context("cannot read the live tables")?;
    let diff = Diff::new(found, planner.host(), planner.plans());
    print_with(|out| match format {
        Format::Text => diff.write_text(out),
        Format::Json => diff.write_json(out),
    })
}

async fn plan(settings: &Settings) -> anyhow::Result<Planner> {
    let Planned { planner, problems, conflicts } = objects::plan(settings).await?;
    problems.iter().chain(&conflicts).for_each(|problem| warn!("{problem}"));
    Ok(planner)
}
