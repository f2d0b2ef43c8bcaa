//! Logs: one line for each event, on standard error.

mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::panic::{self, PanicHookInfo};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use anyhow::Context;
use sluice_config::{LogFormat, Settings};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use self::queue::LogQueue;

/// How long the end of the process waits for the reader of its last lines.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

static STARTED: OnceLock<(LogFormat, reload::Handle<Targets, Registry>)> = OnceLock::new();
static QUEUE: OnceLock<LogQueue> = OnceLock::new();

/// Starts logging. Call it once.
pub(crate) fn init(settings: &Settings) {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(output)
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

/// From now on, logging never waits: a thread writes the lines, and some are dropped if it falls
/// behind. This is for the daemon. Other commands do wait, as their reader may be a pager.
pub(crate) fn write_in_background() -> anyhow::Result<()> {
    // `io::stderr` has a lock, which a blocked write would hold against every other user.
    let stderr = io::stderr().as_fd().try_clone_to_owned();
    let stderr = File::from(stderr.context("cannot duplicate standard error")?);
    let write = move || QUEUE.wait().write_to(&stderr);
    thread::Builder::new().name("log".into()).spawn(write).context("cannot start a thread")?;
    QUEUE.get_or_init(LogQueue::default);
    // The default hook writes to standard error itself, so a crashed thread might never end.
    panic::set_hook(Box::new(report_panic));
    Ok(())
}

/// Gives the waiting lines a limited time to be written. Call it before an exit or an exec.
pub(crate) fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.wait_until_written(FLUSH_LIMIT);
    }
}

pub(crate) fn dropped_lines() -> u64 {
    QUEUE.get().map_or(0, LogQueue::dropped)
}

fn output() -> Box<dyn Write> {
    match QUEUE.get() {
        Some(queue) => Box::new(queue),
        None => Box::new(io::stderr()),
    }
}

fn report_panic(panic: &PanicHookInfo<'_>) {
    let (thread, backtrace) = (thread::current(), Backtrace::capture());
    let mut text = format!("thread '{}' {panic}\n", thread.name().unwrap_or("<unnamed>"));
    if backtrace.status() == BacktraceStatus::Captured {
        text += &backtrace.to_string();
    }
    _ = output().write_all(text.as_bytes());
    // A panic of the main thread ends the process without another flush.
    flush();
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
        _ => _ = output().write_all(format!("sluice: {error:#}\n").as_bytes()),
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
