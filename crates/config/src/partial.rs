//! Settings as the operator gave them. Nothing here has a default, so that "not given" can be told
//! from "given the default value".

use std::ffi::OsString;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use sluice_model::{InterfaceName, MarkBit, Name};

use crate::values::{self, ClusterCidrs, DetectLocal, ListenAddress, NodePortEntries, OrEmpty};
use crate::{LogFormat, Mode, duration};

/// Makes a flag boolean as Go does: `--flag` or `--flag=false`, but not `--flag false`.
pub(crate) trait Switch {
    fn switch(self) -> Self;
}

impl Switch for clap::Arg {
    fn switch(self) -> Self {
        (self.value_name("BOOL").value_parser(values::boolean))
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Args)]
pub(crate) struct PartialSettings {
    /// Read objects from a manifest, a folder of them or - (standard input) instead of a cluster,
    /// and reload them when they change; repeatable
    #[arg(short, long, help_heading = "Source")]
    #[arg(value_name = "PATH")]
    pub(crate) filename: Vec<PathBuf>,

    /// The kubeconfig file for the API server [default: the pod's service account]
    #[arg(long, help_heading = "Source")]
    #[arg(value_name = "PATH")]
    pub(crate) kubeconfig: Option<OsString>,

    /// The API server's address, in place of the kubeconfig's
    #[arg(long, help_heading = "Source")]
    #[arg(value_name = "URL", value_parser = values::or_empty(values::server))]
    pub(crate) master: Option<OrEmpty<http::Uri>>,

    /// The name of this machine's Node [default: the host name]
    #[arg(long, help_heading = "Source")]
    #[arg(value_name = "NAME")]
    pub(crate) hostname_override: Option<String>,

    /// The kube-proxy mode whose defaults apply (the rules are always nftables): iptables, ipvs or nftables [default: nftables,
    /// or iptables with --config]
    #[arg(long, help_heading = "Routing")]
    #[arg(value_name = "MODE", value_parser = values::or_empty(values::mode))]
    pub(crate) proxy_mode: Option<OrEmpty<Mode>>,

    /// The range of pod addresses, at most one for each family; traffic to a ClusterIP from
    /// elsewhere is masqueraded
    #[arg(long, help_heading = "Routing")]
    #[arg(value_name = "CIDR[,CIDR]", value_parser = values::cluster_cidrs)]
    pub(crate) cluster_cidr: Option<ClusterCidrs>,

    /// How traffic from pods is detected: ClusterCIDR, NodeCIDR, BridgeInterface or
    /// InterfaceNamePrefix [default: ClusterCIDR]
    #[arg(long, help_heading = "Routing")]
    #[arg(value_name = "MODE", value_parser = values::or_empty(values::detect_local))]
    pub(crate) detect_local_mode: Option<OrEmpty<DetectLocal>>,

    /// The pods' bridge, for --detect-local-mode=BridgeInterface
    #[arg(long, help_heading = "Routing", hide_short_help = true)]
    #[arg(value_name = "NAME", value_parser = values::or_empty(values::interface))]
    pub(crate) pod_bridge_interface: Option<OrEmpty<InterfaceName>>,

    /// The prefix of the pods' interface names, for --detect-local-mode=InterfaceNamePrefix
    #[arg(long, help_heading = "Routing", hide_short_help = true)]
    #[arg(value_name = "PREFIX", value_parser = values::or_empty(values::interface))]
    pub(crate) pod_interface_name_prefix: Option<OrEmpty<InterfaceName>>,

    /// Where NodePorts are open: any of primary, all, localhost and CIDRs, separated by commas
    /// [default: primary, or the default of --proxy-mode]
    #[arg(long, help_heading = "Routing")]
    #[arg(value_name = "LIST", value_parser = values::nodeport_entries)]
    pub(crate) nodeport_addresses: Vec<NodePortEntries>,

    /// Whether the iptables mode opens NodePorts on loopback [default: true]
    #[arg(long, help_heading = "Routing", hide_short_help = true)]
    #[arg(switch())]
    pub(crate) iptables_localhost_nodeports: Option<bool>,

    /// The address to use as the Node's primary address; nothing is bound to it
    #[arg(long, help_heading = "Routing", hide_short_help = true)]
    #[arg(value_name = "IP", value_parser = values::or_empty(values::ip))]
    pub(crate) bind_address: Option<OrEmpty<IpAddr>>,

    /// In the ipvs mode, sh and mh make source hashing the default; every other scheduler is replaced
    /// by a random choice
    #[arg(long, help_heading = "Routing", hide_short_help = true)]
    #[arg(value_name = "NAME")]
    pub(crate) ipvs_scheduler: Option<String>,

    /// Masquerade all traffic to ClusterIPs
    #[arg(long, help_heading = "Routing")]
    #[arg(switch())]
    pub(crate) masquerade_all: Option<bool>,

    /// The bit of the packet mark that asks for masquerade [default: 14]
    #[arg(long = "iptables-masquerade-bit", help_heading = "Routing", hide_short_help = true)]
    #[arg(value_name = "BIT", value_parser = values::mark_bit)]
    pub(crate) masquerade_bit: Option<MarkBit>,

    /// The minimum time between two writes to the kernel; changes in between are batched [default: 10ms]
    #[arg(long, visible_alias = "iptables-min-sync-period", help_heading = "Sync")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) min_sync_period: Option<Duration>,

    /// Health checks fail once a change has waited twice this long [default: 30s]
    #[arg(long, visible_alias = "iptables-sync-period", help_heading = "Sync")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) sync_period: Option<Duration>,

    /// --min-sync-period, in the ipvs mode only
    #[arg(long, help_heading = "Sync", hide_short_help = true)]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) ipvs_min_sync_period: Option<Duration>,

    /// --sync-period, in the ipvs mode only
    #[arg(long, help_heading = "Sync", hide_short_help = true)]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) ipvs_sync_period: Option<Duration>,

    /// Where other programs have IPVS virtual servers, which a migration from the ipvs mode leaves alone
    #[arg(long, help_heading = "Kernel", hide_short_help = true)]
    #[arg(value_name = "CIDR[,CIDR]")]
    pub(crate) ipvs_exclude_cidrs: Vec<String>,

    /// Raise the size of the conntrack table to this many entries for each CPU; 0 keeps the kernel's setting
    /// [default: 32768]
    #[arg(long, help_heading = "Kernel")]
    #[arg(value_name = "COUNT", value_parser = values::count)]
    pub(crate) conntrack_max_per_core: Option<u32>,

    /// The minimum size to raise the conntrack table to, whatever the number of CPUs [default: 131072]
    #[arg(long, help_heading = "Kernel", hide_short_help = true)]
    #[arg(value_name = "COUNT", value_parser = values::count)]
    pub(crate) conntrack_min: Option<u32>,

    /// How long an idle TCP connection is tracked; 0 keeps the kernel's setting [default: 24h]
    #[arg(long, help_heading = "Kernel", hide_short_help = true)]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) conntrack_tcp_timeout_established: Option<Duration>,

    /// How long a half-closed TCP connection is tracked [default: 1h]
    #[arg(long, help_heading = "Kernel", hide_short_help = true)]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) conntrack_tcp_timeout_close_wait: Option<Duration>,

    /// How long an unanswered UDP flow is tracked [default: 0]
    #[arg(long, help_heading = "Kernel", hide_short_help = true)]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) conntrack_udp_timeout: Option<Duration>,

    /// How long an answered UDP flow is tracked [default: 0]
    #[arg(long, help_heading = "Kernel", hide_short_help = true)]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) conntrack_udp_timeout_stream: Option<Duration>,

    /// Track TCP packets that are outside the window
    #[arg(long, help_heading = "Kernel", hide_short_help = true)]
    #[arg(switch())]
    pub(crate) conntrack_tcp_be_liberal: Option<bool>,

    /// This process's OOM score adjustment [default: -999]
    #[arg(long, help_heading = "Kernel", hide_short_help = true)]
    #[arg(value_name = "SCORE", value_parser = values::oom_score)]
    pub(crate) oom_score_adj: Option<i16>,

    /// Where /healthz, /livez and /readyz listen, or "off" [default: 0.0.0.0:10256]
    #[arg(long, help_heading = "Monitoring")]
    #[arg(value_name = "IP[:PORT]", value_parser = values::listen_address)]
    pub(crate) healthz_bind_address: Option<ListenAddress>,

    /// Where /metrics listens, or "off" [default: 127.0.0.1:10249]
    #[arg(long, help_heading = "Monitoring")]
    #[arg(value_name = "IP[:PORT]", value_parser = values::listen_address)]
    pub(crate) metrics_bind_address: Option<ListenAddress>,

    /// The port of a --healthz-bind-address that has none; 0 is off
    #[arg(long, help_heading = "Monitoring", hide_short_help = true)]
    #[arg(value_name = "PORT")]
    pub(crate) healthz_port: Option<u16>,

    /// The port of a --metrics-bind-address that has none; 0 is off
    #[arg(long, help_heading = "Monitoring", hide_short_help = true)]
    #[arg(value_name = "PORT")]
    pub(crate) metrics_port: Option<u16>,

    /// Exit if the health or metrics address cannot be bound, instead of trying again
    #[arg(long, help_heading = "Monitoring", hide_short_help = true)]
    #[arg(switch())]
    pub(crate) bind_address_hard_fail: Option<bool>,

    /// Turn on the drain gate, which holds a pod's preStop hook until no node routes to the pod.
    /// The value is the headless Service that selects sluice's pods
    #[arg(long, help_heading = "Drain gate")]
    #[arg(value_name = "NAMESPACE/SERVICE", value_parser = values::service_name)]
    pub(crate) drain_peers: Option<Name>,

    /// The drain gate's port, for preStop hooks and other nodes; the same on every node [default: 10266]
    #[arg(long, value_name = "PORT", help_heading = "Drain gate")]
    pub(crate) drain_port: Option<NonZeroU16>,

    /// How long a preStop hook is held under a Local traffic policy if no load balancer probes
    /// the node [default: 15s]
    #[arg(long, help_heading = "Drain gate")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) drain_unprobed_wait: Option<Duration>,

    /// Warn if outside connections still arrive this long after a health check port began to fail [default: 24s]
    #[arg(long, help_heading = "Monitoring", hide_short_help = true)]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) late_connection_after: Option<Duration>,

    /// Retry a failed TCP connection attempt on another endpoint, and stop choosing endpoints that fail [default: true]
    #[arg(long, help_heading = "Routing")]
    #[arg(switch())]
    pub(crate) failover: Option<bool>,

    /// Reset open TCP connections to an endpoint once it has left its Service's slices
    #[arg(long, help_heading = "Drain gate")]
    #[arg(switch())]
    pub(crate) reset_dead_flows: Option<bool>,

    /// After SIGTERM or SIGINT, how long to go on syncing and answering probes [default: 0s]
    #[arg(long, help_heading = "Shutdown")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) shutdown_delay: Option<Duration>,

    /// After --shutdown-delay, how long open requests and relayed connections get to finish [default: 30s]
    #[arg(long, help_heading = "Shutdown")]
    #[arg(value_name = "DURATION", value_parser = duration::parse, allow_hyphen_values = true)]
    pub(crate) shutdown_timeout: Option<Duration>,

    /// Count new and rejected connections for each Service port, and serve that in /metrics
    #[arg(long, help_heading = "Monitoring")]
    #[arg(switch())]
    pub(crate) service_metrics: Option<bool>,

    /// How much to log: 3 adds each change, 5 every detail, 6 and up the libraries too [default: 0]
    #[arg(short = 'v', long = "v", help_heading = "Monitoring")]
    #[arg(value_name = "LEVEL", value_parser = values::count)]
    pub(crate) verbosity: Option<u32>,

    /// The log format: text or json [default: text]
    #[arg(long, help_heading = "Monitoring")]
    #[arg(value_name = "FORMAT", value_parser = values::or_empty(values::log_format))]
    pub(crate) logging_format: Option<OrEmpty<LogFormat>>,

    /// The servers' default addresses are IPv6 ones, as a file's IPv6 `bindAddress` asks.
    #[arg(skip)]
    pub(crate) listens_on_ipv6: bool,
}
