//! The command line.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;

use crate::ignored::{self, IgnoredFlags};
use crate::inspection::{InspectArgs, Inspection, Query};
use crate::partial::{PartialSettings, Switch};
use crate::{Error, Mode, Settings, file};

/// A replacement for kube-proxy: routes Service traffic on this node with nftables.
#[derive(Clone, Debug, Parser)]
// As in Go programs, the last of a repeated flag wins, and `--flag -1` is a value.
#[command(name = "sluice", args_override_self = true, allow_negative_numbers = true)]
#[command(
    after_help = "--help also lists the less common flags. Every flag of kube-proxy is accepted."
)]
#[command(after_long_help = ignored::help())]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,

    /// A KubeProxyConfiguration file, which is reloaded when it changes; flags override it
    #[arg(long, value_name = "PATH")]
    config: Option<OsString>,

    /// Print this node's ruleset and exit; needs no privilege and changes nothing
    #[arg(long, switch())]
    dry_run: Option<bool>,

    /// The output format of --dry-run: text or json [default: text]
    #[arg(short, long, value_name = "FORMAT", requires = "dry_run", hide_possible_values = true)]
    output: Option<Format>,

    /// With --dry-run: print only what would change in the live tables; needs NET_ADMIN
    #[arg(long, requires = "dry_run")]
    diff: bool,

    /// Remove sluice's tables and exit
    #[arg(long, switch())]
    cleanup: Option<bool>,

    /// Check the kernel, set its conntrack settings and exit
    #[arg(long, switch())]
    init_only: Option<bool>,

    /// Write the effective settings as a KubeProxyConfiguration and exit; - is standard output
    #[arg(long, value_name = "PATH")]
    write_config_to: Option<OsString>,

    /// Print the version and exit
    #[arg(short = 'V', long, value_name = "raw", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    version: Option<String>,

    #[command(flatten)]
    given: PartialSettings,

    #[command(flatten)]
    ignored: IgnoredFlags,

    /// Whether the program was started under kube-proxy's name, as it is after a swap of the image.
    #[arg(skip)]
    is_named_kube_proxy: bool,
}

#[derive(Clone, Debug, Subcommand)]
enum Command {
    /// Show where a new connection would go, and why; asks the daemon, or reads the manifests of -f
    Explain {
        #[command(flatten)]
        query: Query,
        #[command(flatten)]
        args: Box<InspectArgs>,
    },
    /// Show whether this node is in sync, and what needs attention; asks the daemon, or reads the manifests of -f
    Status(Box<InspectArgs>),
    /// Print a shell completion script
    Completions { shell: Shell },
    /// Ask the daemon of this container whether it is ready or live; exits with 0 if so
    Probe(Probe),
    /// Check this node, with the daemon's flags or those given; changes nothing, and exits with 1 on a failure
    Doctor(Box<Doctor>),
}

#[derive(Clone, Debug, Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
struct Doctor {
    /// The daemon's KubeProxyConfiguration
    #[arg(long, value_name = "PATH")]
    config: Option<OsString>,

    /// The output format: text or json [default: text]
    #[arg(short, long, value_name = "FORMAT", hide_possible_values = true)]
    output: Option<Format>,

    #[command(flatten)]
    given: PartialSettings,

    #[command(flatten)]
    ignored: IgnoredFlags,
}

/// A question to a running daemon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Args)]
pub struct Probe {
    /// What to ask
    #[arg(value_name = "QUESTION")]
    pub kind: ProbeKind,
    /// The daemon's process ID, if several daemons are visible
    #[arg(long)]
    pub pid: Option<i32>,
}

/// What a probe asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ProbeKind {
    /// The same check as /readyz
    Ready,
    /// The same check as /livez
    Live,
}

/// What the process is asked to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Keep the kernel's rules up to date.
    Run,
    /// Print the ruleset and exit.
    DryRun(Format),
    /// Print what would change in the live tables and exit.
    Diff(Format),
    /// Check the node and exit.
    Doctor(Format),
    /// Remove our tables and exit.
    Cleanup,
    /// Do what needs more than `NET_ADMIN`, and exit.
    InitOnly,
    /// Write the settings there and exit.
    WriteConfig(PathBuf),
    /// Ask a running daemon and exit.
    Probe(Probe),
    /// Explain a connection, or print the status, and exit.
    Inspect(Inspection),
    /// Print the version and exit.
    Version,
    /// Print this script for a shell and exit.
    Completions(Vec<u8>),
}

/// The format of a printed ruleset or answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Text; a ruleset is in the syntax of `nft -f`.
    #[default]
    Text,
    /// JSON; a ruleset is in the syntax of `nft -j -f`.
    Json,
}

/// What the operator should know about settings that are usable.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notices {
    /// The flags and fields that were set and mean nothing here.
    pub ignored: Vec<String>,
    /// Likely mistakes in the file.
    pub warnings: Vec<String>,
}

impl Arguments {
    /// Reads the process's command line. Exits after `--help` or a bad flag.
    pub fn parse() -> Self {
        Self::from_words(std::env::args_os()).unwrap_or_else(|error| error.exit())
    }

    /// Reads another process's command line. Returns `None` if this version cannot parse it.
    pub fn try_from_words(words: impl Iterator<Item = OsString>) -> Option<Self> {
        Self::from_words(words).ok()
    }

    /// Reads a command line whose first word is the program.
    pub fn from_words(words: impl Iterator<Item = OsString>) -> Result<Self, clap::Error> {
        let mut words = words.map(hyphenate).peekable();
        let is_named_kube_proxy =
            words.peek().is_some_and(|it| Path::new(it).ends_with("kube-proxy"));
        Ok(Self { is_named_kube_proxy, ..Self::try_parse_from(words)? })
    }

    /// Whether `--config` or any of the daemon's flags is given.
    pub fn has_settings(&self) -> bool {
        self.config().is_some() || *self.sources().1 != PartialSettings::default()
    }

    /// What the process is asked to do.
    pub fn action(&self) -> Result<Action, Error> {
        if let Some(Command::Probe(probe)) = self.command {
            return Ok(Action::Probe(probe));
        }
        if let Some(Command::Completions { shell }) = self.command {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Self::command(), "sluice", &mut script);
            return Ok(Action::Completions(script));
        }
        if let Some(doctor) = self.doctor() {
            return Ok(Action::Doctor(doctor.output.unwrap_or_default()));
        }
        if let Some(Command::Explain { query, args }) = &self.command {
            return Ok(Action::Inspect(args.inspection(Some(query.clone()))));
        }
        if let Some(Command::Status(args)) = &self.command {
            return Ok(Action::Inspect(args.inspection(None)));
        }
        // kube-proxy takes `--version=v1.2.3` as the version to report, and runs.
        if matches!(self.version.as_deref(), Some("true" | "raw")) {
            return Ok(Action::Version);
        }
        let on = |flag: Option<bool>| flag == Some(true);
        let format = self.output.unwrap_or_default();
        let dry_run = if self.diff { Action::Diff(format) } else { Action::DryRun(format) };
        let asked = [
            on(self.dry_run).then_some(("--dry-run", dry_run)),
            on(self.cleanup).then_some(("--cleanup", Action::Cleanup)),
            on(self.init_only).then_some(("--init-only", Action::InitOnly)),
            path(&self.write_config_to)
                .map(|to| ("--write-config-to", Action::WriteConfig(to.into()))),
        ];
        let mut asked = asked.into_iter().flatten();
        match (asked.next(), asked.next()) {
            (Some((first, _)), Some((second, _))) => Err(Error::TwoActions(first, second)),
            (only, _) => Ok(only.map_or(Action::Run, |(_, action)| action)),
        }
    }

    /// The file that `--config` names.
    pub fn config(&self) -> Option<&Path> {
        path(self.sources().0)
    }

    fn doctor(&self) -> Option<&Doctor> {
        if let Some(Command::Doctor(doctor)) = &self.command { Some(doctor) } else { None }
    }

    /// `--config` and the other flags, which follow the subcommand if it takes them.
    fn sources(&self) -> (&Option<OsString>, &PartialSettings) {
        match &self.command {
            Some(Command::Doctor(it)) => (&it.config, &it.given),
            Some(Command::Explain { args: it, .. } | Command::Status(it)) => {
                (&it.config, &it.given)
            }
            _ => (&self.config, &self.given),
        }
    }

    /// The settings of a machine called `host_name`, given the content of [`Self::config`].
    pub fn settings(
        &self,
        host_name: &str,
        config: Option<&[u8]>,
    ) -> Result<(Settings, Notices), Error> {
        let mut given = self.sources().1.clone();
        let notices = config.map(|bytes| file::fill_in(&mut given, bytes)).transpose()?;
        let mut notices = notices.unwrap_or_default();
        notices.ignored.extend_from_slice(&self.doctor().map_or(&self.ignored, |it| &it.ignored).0);
        // A command line that was written for kube-proxy counts on its default mode, which opens
        // NodePorts on every address.
        if self.is_named_kube_proxy && given.proxy_mode.flatten().is_none() {
            given.proxy_mode = Some(Some(Mode::Iptables));
        }
        let settings = Settings::resolve(&given, host_name)?;
        if settings.mode != Mode::Ipvs && given.ipvs_scheduler.is_some() {
            notices.ignored.push("--ipvs-scheduler".into());
        }
        Ok((settings, notices))
    }
}

fn path(flag: &Option<OsString>) -> Option<&Path> {
    flag.as_deref().filter(|path| !path.is_empty()).map(Path::new)
}

/// Kubernetes' programs take `--log_dir` for `--log-dir`.
fn hyphenate(argument: OsString) -> OsString {
    let Some(flag) = argument.to_str().filter(|it| it.starts_with("--")) else { return argument };
    let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
    (name.replace('_', "-") + value).into()
}

#[cfg(test)]
mod tests;
