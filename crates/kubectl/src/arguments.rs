//! The command line.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use clap::{Args, Parser, Subcommand};
use sluice_config::{Format, Query, Target};
use sluice_model::{Name, Protocol};

/// Checks a cluster before a move from kube-proxy to sluice, and asks sluice on all of its nodes.
#[derive(Debug, Parser)]
#[command(name = "kubectl-sluice", bin_name = "kubectl sluice", version)]
#[command(args_override_self = true)]
#[command(
    after_help = "The exit status is 0 if all is well, 1 if the cluster has a problem, and 2 \
                        if the question could not be answered."
)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub(crate) command: Command,

    /// The output format: text or json
    #[arg(short, long, global = true, value_name = "FORMAT")]
    #[arg(default_value = "text", hide_possible_values = true)]
    pub(crate) output: Format,

    #[command(flatten)]
    pub(crate) connection: Connection,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Show what would differ if sluice replaced kube-proxy; needs nothing installed and changes nothing
    Preflight(Swap),
    /// Show whether every node is in sync, and what needs attention
    Status(Scope),
    /// Show where each node would send a new connection, and why
    Explain {
        #[command(flatten)]
        query: ClusterQuery,
        #[command(flatten)]
        scope: Scope,
    },
    /// Check the kernel, the firewall and the connections of every node; changes nothing
    Doctor(Scope),
}

impl Command {
    /// The default of `--request-timeout`. A node's `doctor` may itself wait 30 s for its lists.
    pub(crate) fn timeout(&self) -> Duration {
        Duration::from_secs(if matches!(self, Self::Doctor(_)) { 45 } else { 20 })
    }
}

/// kubectl's own flags.
#[derive(Debug, Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// The kubeconfig file [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, global = true, value_name = "PATH")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) context: Option<String>,
    /// The kubeconfig's cluster to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) cluster: Option<String>,
    /// The kubeconfig's user to use
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) user: Option<String>,
    /// For explain, the namespace of the Service; otherwise that of kube-proxy or sluice
    #[arg(short, long, global = true, value_name = "NAME", value_parser = object_name)]
    pub(crate) namespace: Option<String>,
    /// The API server's address, in place of the kubeconfig's
    #[arg(short, long, global = true, value_name = "URL")]
    pub(crate) server: Option<http::Uri>,
    /// The user to impersonate
    #[arg(long = "as", global = true, value_name = "USER")]
    pub(crate) as_user: Option<String>,
    /// A group to impersonate; repeatable
    #[arg(long, global = true, value_name = "GROUP")]
    pub(crate) as_group: Vec<String>,
    /// How long to wait for each answer of the API server or of a node; 0 is for ever [default: 20s, or 45s
    /// for doctor]
    #[arg(long, global = true, value_name = "DURATION", value_parser = timeout)]
    pub(crate) request_timeout: Option<Duration>,
}

/// The change that `preflight` checks.
#[derive(Debug, Args)]
pub(crate) struct Swap {
    /// kube-proxy's DaemonSet
    #[arg(long, value_name = "NAME", default_value = "kube-proxy", value_parser = object_name)]
    pub(crate) daemonset: String,
    /// sluice's image, for the command that is printed at the end
    #[arg(long, default_value = "IMAGE", hide_default_value = true)]
    pub(crate) image: String,
}

/// Which nodes to ask.
#[derive(Debug, Args)]
pub(crate) struct Scope {
    /// Ask only these nodes [default: all]
    #[arg(long = "node", value_name = "NAME[,NAME]", value_delimiter = ',')]
    pub(crate) nodes: Vec<String>,
    /// The namespace of sluice's pods [default: all that you may list, or else kube-system]
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    pub(crate) proxy_namespace: Option<String>,
    /// The labels of sluice's pods [default: those of sluice's manifests and of kube-proxy]
    #[arg(short = 'l', long, value_name = "SELECTOR")]
    pub(crate) selector: Option<String>,
    /// How many nodes to ask at a time [default: 64, or 8 for doctor]
    #[arg(long, value_name = "COUNT")]
    pub(crate) parallel: Option<NonZeroUsize>,
}

/// The connections to explain.
#[derive(Debug, Args)]
pub(crate) struct ClusterQuery {
    /// SERVICE, NAMESPACE/SERVICE or ADDRESS:PORT
    target: String,
    /// The client's address [default: each kind of client]
    #[arg(long, value_name = "ADDRESS")]
    from: Option<IpAddr>,
    /// The client's port, which decides the endpoint under flow-hash
    #[arg(long, value_name = "PORT", requires = "from")]
    from_port: Option<u16>,
    /// The protocol: tcp, udp or sctp [default: tcp for an address, all for a Service]
    #[arg(long, value_parser = Query::parse_protocol)]
    protocol: Option<Protocol>,
}

impl ClusterQuery {
    /// The arguments of `sluice` on a node. Those that were not given stay out, since an older node
    /// may not know them.
    pub(crate) fn words(&self, namespace: &str) -> anyhow::Result<Vec<String>> {
        let text = &self.target;
        let target = if text.contains(['/', ':', '.']) {
            text.parse().map_err(|cause| anyhow!("cannot explain {text:?}: {cause}"))?
        } else {
            Target::Service(Name::new(namespace, text))
        };
        if let Target::Service(name) = &target {
            (object_name(name.namespace()).and(object_name(name.name())))
                .map_err(|cause| anyhow!("cannot explain {text:?}: {cause}"))?;
        }
        let mut words = vec!["explain".to_owned(), target.to_string()];
        words.extend(self.from.map(|it| format!("--from={it}")));
        words.extend(self.from_port.map(|it| format!("--from-port={it}")));
        words.extend(self.protocol.map(|it| format!("--protocol={it}")));
        Ok(words)
    }
}

/// Such a name becomes part of a URL or of a command line.
fn object_name(name: &str) -> Result<String, &'static str> {
    let inner = |it: char| it.is_ascii_alphanumeric() || ".-".contains(it);
    (name.starts_with(|it: char| it.is_ascii_alphanumeric()) && name.chars().all(inner))
        .then(|| name.to_owned())
        .ok_or("a name has letters, digits, dots and hyphens, and begins with a letter or a digit")
}

/// As in kubectl, a bare number means seconds.
fn timeout(text: &str) -> Result<Duration, sluice_config::InvalidDuration> {
    let given = text.parse().map(Duration::from_secs);
    let given = given.or_else(|_| sluice_config::parse_duration(text))?;
    Ok(if given.is_zero() { Duration::MAX } else { given })
}
