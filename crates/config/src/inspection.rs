//! The arguments of `explain` and `status`.

use std::ffi::OsString;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use clap::Args;
use sluice_model::{Name, Protocol};

use crate::Format;
use crate::partial::PartialSettings;

/// A request for `explain` or `status`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Inspection {
    /// What to explain; `None` asks for the status.
    pub query: Option<Query>,
    /// How to print the answer.
    pub output: Format,
    /// The process ID of the daemon to ask.
    pub pid: Option<i32>,
}

/// The connections to explain.
#[derive(Clone, Debug, PartialEq, Eq, Args)]
pub struct Query {
    /// ADDRESS:PORT, or NAMESPACE/SERVICE for all of its frontends
    pub target: Target,
    /// The client's address [default: each kind of client]
    #[arg(long, value_name = "ADDRESS")]
    pub from: Option<IpAddr>,
    /// The client's port, which decides the endpoint under flow-hash
    #[arg(long, value_name = "PORT", requires = "from")]
    pub from_port: Option<u16>,
    /// The protocol: tcp, udp or sctp [default: tcp for an address, all for a Service]
    #[arg(long, value_parser = Query::parse_protocol)]
    pub protocol: Option<Protocol>,
}

impl Query {
    /// A protocol's name, in either case.
    pub fn parse_protocol(name: &str) -> Result<Protocol, &'static str> {
        let is_named = |it: &Protocol| it.to_string().eq_ignore_ascii_case(name);
        Protocol::ALL.into_iter().find(is_named).ok_or("expected tcp, udp or sctp")
    }
}

/// What a client connects to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// One frontend.
    Address(SocketAddr),
    /// All frontends of a Service.
    Service(Name),
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split_once('/') {
            Some((_, name)) if name.contains(':') => {
                Err("leave the port out: NAMESPACE/SERVICE shows all, and ADDRESS:PORT one")
            }
            Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() => {
                Ok(Self::Service(Name::new(namespace, name)))
            }
            _ => (text.parse().map(Self::Address))
                .or(Err("expected ADDRESS:PORT, [IPV6-ADDRESS]:PORT or NAMESPACE/SERVICE")),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(address) => address.fmt(f),
            Self::Service(name) => name.fmt(f),
        }
    }
}

/// The flags that both commands have.
#[derive(Clone, Debug, Args)]
pub(crate) struct InspectArgs {
    /// The output format: text or json
    #[arg(short, long, value_name = "FORMAT", default_value = "text", hide_possible_values = true)]
    output: Format,
    /// The daemon's process ID, if several daemons are visible
    #[arg(long)]
    pid: Option<i32>,
    /// A KubeProxyConfiguration, for use with -f
    #[arg(long, value_name = "PATH")]
    pub(crate) config: Option<OsString>,
    #[command(flatten)]
    pub(crate) given: PartialSettings,
}

impl InspectArgs {
    pub(crate) fn inspection(&self, query: Option<Query>) -> Inspection {
        Inspection { query, output: self.output, pid: self.pid }
    }
}
