//! `kubectl sluice`: checks a cluster before a move to sluice, and asks all of its nodes afterwards.
//!
//! It runs on the operator's machine, which may be macOS or Windows, and reaches the cluster only
//! through the API server.

mod api;
mod arguments;
mod preflight;
mod survey;
mod words;

use std::env;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use serde::Serialize;
use sluice_config::Format;
use sluice_status::doctor::Report;
use sluice_status::explain::Explanation;
use sluice_status::status::Status;
use sluice_status::{ToText, printable};

use crate::api::Api;
use crate::arguments::{Arguments, Command};

/// The exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Exit {
    Good = 0,
    /// The cluster has a problem.
    Bad = 1,
    /// The question could not be answered. A bad flag gives this status too.
    Unknown = 2,
}

trait Outcome: Serialize + ToText {
    fn exit(&self) -> Exit;
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let exit = run(Arguments::parse()).await.unwrap_or_else(|error| {
        eprintln!("kubectl sluice: {}", printable(format!("{error:#}")));
        Exit::Unknown
    });
    ExitCode::from(exit as u8)
}

async fn run(Arguments { command, connection, output }: Arguments) -> anyhow::Result<Exit> {
    let timeout = connection.request_timeout.unwrap_or(command.timeout());
    let api = Api::connect(&connection, timeout).await?;
    let namespace = connection.namespace.as_deref();
    match command {
        Command::Preflight(swap) => print(&preflight::run(&api, &connection, &swap).await, output),
        Command::Status(scope) => {
            let question = ["status".to_owned()];
            print(&survey::run::<Status>(&api, &scope, namespace, &question).await?, output)
        }
        Command::Doctor(scope) => {
            let question = ["doctor".to_owned()];
            print(&survey::run::<Report>(&api, &scope, namespace, &question).await?, output)
        }
        Command::Explain { query, scope } => {
            // Here `--namespace` is the Service's, as in `kubectl get service`.
            let question = query.words(namespace.unwrap_or(api.default_namespace()))?;
            print(&survey::run::<Explanation>(&api, &scope, None, &question).await?, output)
        }
    }
}

fn print(outcome: &impl Outcome, format: Format) -> anyhow::Result<Exit> {
    let coloured =
        io::stdout().is_terminal() && env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
    let text = match format {
        Format::Text => outcome.to_text(coloured),
        Format::Json => serde_json::to_string_pretty(outcome)? + "\n",
    };
    match io::stdout().write_all(text.as_bytes()) {
        // A reader that stops early, such as `head`, is no error.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        other => other.context("cannot write to standard output")?,
    }
    Ok(outcome.exit())
}
