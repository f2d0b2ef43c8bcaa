//! The command line.

use clap::{Parser, ValueEnum};

use crate::given::Given;
use crate::{Error, Settings, values};

/// A replacement for kube-proxy: routes Service traffic on this node with nftables.
#[derive(Clone, Debug, Parser)]
// As in Go programs, the last of a repeated flag wins, and `--flag -1` is a value.
#[command(name = "sluice", version, args_override_self = true, allow_negative_numbers = true)]
pub struct Arguments {
    /// Print this node's ruleset and exit; needs no privilege and changes nothing
    #[arg(
        long,
        value_name = "BOOL",
        value_parser = values::boolean,
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "true"
    )]
    dry_run: Option<bool>,

    /// The form in which --dry-run prints [default: text]
    #[arg(short, long, value_name = "FORMAT", requires = "dry_run")]
    output: Option<Format>,

    #[command(flatten)]
    given: Given,
}

/// What the process is asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Keep the kernel's rules up to date.
    Run,
    /// Print the ruleset and exit.
    DryRun(Format),
}

/// How a ruleset is printed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// For `nft -f`.
    #[default]
    Text,
    /// For `nft -j -f`.
    Json,
}

impl Arguments {
    /// Reads the process's command line. Exits after `--help`, `--version` or a bad flag.
    pub fn parse() -> Self {
        <Self as Parser>::parse()
    }

    /// What the process is asked to do.
    pub fn action(&self) -> Action {
        if self.dry_run == Some(true) {
            Action::DryRun(self.output.unwrap_or_default())
        } else {
            Action::Run
        }
    }

    /// The settings of a machine called `host_name`.
    pub fn settings(&self, host_name: &str) -> Result<Settings, Error> {
        Settings::resolve(&self.given, host_name)
    }
}

#[cfg(test)]
mod tests;
