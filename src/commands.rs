//! The command line: runs the daemon, or one of the commands that do one thing and exit.

mod cleanup;
mod client;
mod daemon_args;
mod doctor;
mod dry_run;
mod init_only;
mod inspect;
mod objects;
mod output;
mod probe;
mod write_config;

use std::process::ExitCode;

use anyhow::Context;
use sluice_config::{Action, Arguments};
use tracing::info;

use crate::daemon;
use crate::node::memory;
use crate::settings::Configuration;
use crate::telemetry::logging;

/// Runs what the command line asks for.
pub fn main() -> ExitCode {
    memory::configure();
    let code = match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            logging::fatal(&error);
            ExitCode::FAILURE
        }
    };
    logging::flush();
    code
}

fn run(arguments: Arguments) -> anyhow::Result<()> {
    let action = arguments.action()?;
    let is_check = matches!(action, Action::Doctor(_) | Action::Diff(_));
    let inherited =
        (is_check && !arguments.has_settings()).then(daemon_args::from_daemon).flatten();
    let (daemon_pid, arguments) =
        inherited.map_or((None, arguments), |(pid, its)| (Some(pid), its));
    let start = || {
        let mut configuration = Configuration::read(arguments)?;
        let (settings, notices) = configuration.settings()?;
        logging::init(&settings);
        if let Some(pid) = daemon_pid {
            info!("checking with the flags of the daemon, process {pid}");
        }
        configuration.report(notices);
        anyhow::Ok((settings, configuration))
    };
    match action {
        Action::Run => {
            logging::write_in_background()?;
            let (settings, configuration) = start()?;
            block_on(daemon::run(settings, configuration))
        }
        Action::DryRun(format) => block_on(dry_run::run(&start()?.0, format)),
        Action::Diff(format) => block_on(dry_run::diff(&start()?.0, format)),
        Action::Doctor(format) => block_on(doctor::run(&start()?.0, format)),
        Action::Cleanup => start().and_then(|_| cleanup::run()),
        Action::InitOnly => init_only::run(&start()?.0),
        Action::WriteConfig(path) => write_config::run(&start()?.0, &path),
        Action::Inspect(inspection) => block_on(inspect::run(&start()?.0, inspection)),
        Action::Probe(probe) => block_on(probe::run(probe)),
        Action::Version => output::print(concat!("sluice ", env!("CARGO_PKG_VERSION"), "\n")),
        Action::Completions(script) => output::print(script),
    }
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    // A second worker would be woken for each event, only to find nothing to do.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .context("cannot start threads")?;
    let result = runtime.block_on(work);
    // A source may be blocked on standard input.
    runtime.shutdown_background();
    result
}
