//! sluice: a replacement for kube-proxy.

mod conntrack;
mod daemon;
mod dry_run;
mod events;
mod health;
mod http;
mod inbox;
mod interfaces;
mod kernel;
mod logging;
mod metrics;
mod relay;
mod source;
mod sync;
mod sysctl;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use sluice_config::{Action, Arguments};

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "sluice: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let host_name = nix::unistd::gethostname().unwrap_or_default();
    let settings = arguments.settings(&host_name.to_string_lossy())?;
    logging::init(&settings);
    // The default is a thread for each CPU, and a node may have hundreds.
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .context("cannot start threads")?;
    let result = match arguments.action() {
        Action::Run => runtime.block_on(daemon::run(settings)),
        Action::DryRun(format) => runtime.block_on(dry_run::run(&settings, format)),
    };
    // A source may be blocked on standard input.
    runtime.shutdown_background();
    result
}
