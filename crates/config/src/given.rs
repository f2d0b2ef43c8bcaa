//! Settings as the operator gave them. Nothing here has a default, so that "not given" can be told
//! from "given the default value".

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use crate::duration;
use crate::values::{self, ClusterCidrs, ListenAddress, NodePortEntries};

#[derive(Clone, Debug, Default, Args)]
pub(crate) struct Given {
    /// Read objects from a manifest, a folder of them or - (standard input) instead of a cluster,
    /// and follow edits; repeatable
    #[arg(short, long, value_name = "PATH", help_heading = "Source")]
    pub(crate) filename: Vec<PathBuf>,

    /// How to reach the API server [default: the pod's service account]
    #[arg(long, value_name = "PATH", help_heading = "Source")]
    pub(crate) kubeconfig: Option<OsString>,

    /// The name of this machine's Node [default: the host name]
    #[arg(long, value_name = "NAME", help_heading = "Source")]
    pub(crate) hostname_override: Option<String>,

    /// The range of pod addresses, at most one for each family; traffic to a ClusterIP from
    /// elsewhere is masqueraded
    #[arg(long, value_name = "CIDR[,CIDR]", help_heading = "Routing")]
    #[arg(value_parser = values::cluster_cidrs)]
    pub(crate) cluster_cidr: Option<ClusterCidrs>,

    /// Where NodePorts are open: any of primary, all, localhost and CIDRs, separated by commas
    /// [default: primary]
    #[arg(long, value_name = "LIST", help_heading = "Routing")]
    #[arg(value_parser = values::nodeport_entries)]
    pub(crate) nodeport_addresses: Vec<NodePortEntries>,

    /// The least time between two writes to the kernel; changes merge meanwhile [default: 10ms]
    #[arg(long, visible_alias = "iptables-min-sync-period", help_heading = "Sync")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) min_sync_period: Option<Duration>,

    /// Health checks fail once a change has waited twice this long [default: 30s]
    #[arg(long, visible_alias = "iptables-sync-period", help_heading = "Sync")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) sync_period: Option<Duration>,

    /// Raise the size of the conntrack table to this many entries for each CPU; 0 leaves it alone
    /// [default: 32768]
    #[arg(long, value_name = "COUNT", value_parser = values::count, help_heading = "Kernel")]
    pub(crate) conntrack_max_per_core: Option<u32>,

    /// The least size to raise it to, however few the CPUs [default: 131072]
    #[arg(long, value_name = "COUNT", value_parser = values::count, help_heading = "Kernel")]
    pub(crate) conntrack_min: Option<u32>,

    /// Where /healthz and /livez listen, or "off" [default: 0.0.0.0:10256]
    #[arg(long, value_name = "IP[:PORT]", help_heading = "Monitoring")]
    #[arg(value_parser = values::listen_address)]
    pub(crate) healthz_bind_address: Option<ListenAddress>,

    /// How much to log: 3 adds each change, 5 every detail, 6 and up the libraries too [default: 0]
    #[arg(short = 'v', long = "v", value_name = "LEVEL", help_heading = "Monitoring")]
    #[arg(value_parser = values::count)]
    pub(crate) verbosity: Option<u32>,
}
