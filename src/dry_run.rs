//! `--dry-run`: prints the ruleset that the daemon would write.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use anyhow::Context;
use sluice_config::{Format, Settings};
use sluice_model::{Changes, Family, Planner};
use sluice_rules::Ruleset;
use tracing::warn;

use crate::inbox::Inbox;
use crate::source::Source;

pub(crate) async fn run(settings: &Settings, format: Format) -> anyhow::Result<()> {
    let inbox = Arc::new(Inbox::default());
    Source::open(settings).await?.read_once(&inbox).await?;
    let Changes { services, node, service_cidrs, mut problems, .. } = inbox.take();
    let mut planner = Planner::new(&settings.routing);
    planner.update(&settings.routing, node.as_ref(), &service_cidrs, services, &mut problems);
    problems.iter().for_each(|problem| warn!("{problem}"));

    let ruleset = Ruleset::new(&Family::BOTH, planner.host(), planner.plans());
    let mut out = BufWriter::new(io::stdout().lock());
    let written = match format {
        Format::Text => ruleset.write_text(&mut out),
        Format::Json => ruleset.write_json(&mut out),
    };
    match written.and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("cannot write the ruleset"),
    }
}
