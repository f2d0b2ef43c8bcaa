//! Logs: one line for each event, on standard error.

use std::io::{self, Write};
use std::sync::OnceLock;

use sluice_config::{LogFormat, Settings};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

static STARTED: OnceLock<(LogFormat, reload::Handle<Targets, Registry>)> = OnceLock::new();

/// Starts logging. Call it once.
pub(crate) fn init(settings: &Settings) {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        // Reporting a failed write would panic, and a full disk must not stop the routing.
        .log_internal_errors(false);
    let lines = match settings.log_format {
        LogFormat::Text => lines.with_target(settings.verbosity >= 3).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let (filter, handle) = reload::Layer::new(filter(settings.verbosity));
    tracing_subscriber::registry().with(filter).with(lines).init();
    STARTED.get_or_init(|| (settings.log_format, handle));
}

pub(crate) fn set_verbosity(verbosity: u32) {
    if let Some((_, handle)) = STARTED.get() {
        // It fails only if the subscriber is gone, and ours never goes.
        _ = handle.reload(filter(verbosity));
    }
}

/// Reports the error that ends the process.
pub(crate) fn fatal(error: &anyhow::Error) {
    match STARTED.get() {
        Some((LogFormat::Json, _)) => tracing::error!("{error:#}"),
        _ => _ = writeln!(io::stderr(), "sluice: {error:#}"),
    }
}

/// Clusters commonly run with `--v=2`, so that is as quiet as 0. The libraries start out silent
/// because they log each failed request, which we report ourselves, with the remedy.
fn filter(verbosity: u32) -> Targets {
    let (ours, libraries) = match verbosity {
        0..=2 => (LevelFilter::INFO, LevelFilter::OFF),
        3..=4 => (LevelFilter::DEBUG, LevelFilter::WARN),
        5 => (LevelFilter::TRACE, LevelFilter::WARN),
        6..=7 => (LevelFilter::TRACE, LevelFilter::DEBUG),
        8.. => (LevelFilter::TRACE, LevelFilter::TRACE),
    };
    // A target matches by prefix, so "sluice" covers the workspace's other crates.
    let our_crates = [(env!("CARGO_CRATE_NAME"), ours), ("sluice", ours)];
    Targets::new().with_targets(our_crates).with_default(libraries)
}

#[cfg(test)]
mod tests {
    use tracing::Level;

    use super::*;

    #[test]
    fn each_kind_of_line_appears_from_its_verbosity_on() {
        for (target, level, from) in [
            ("sluice::health", Level::INFO, 0),
            ("sluice::health", Level::DEBUG, 3),
            ("sluice_netfilter", Level::TRACE, 5),
            ("kube_client", Level::ERROR, 3),
            ("kube_client", Level::DEBUG, 6),
            ("hyper_util", Level::TRACE, 8),
        ] {
            for verbosity in 0..=10 {
                let shown = filter(verbosity).would_enable(target, &level);
                assert_eq!(shown, verbosity >= from, "{target} {level} at -v={verbosity}");
            }
        }
    }
}
