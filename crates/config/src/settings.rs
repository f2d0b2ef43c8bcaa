//! The settings in force: complete, and consistent with one another.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;
use sluice_model::{Balance, InterfaceName, Name, NodePortAddresses, PodDetection, Routing};

use crate::partial::PartialSettings;
use crate::values::{self, DetectLocal, NodePortEntries, OrEmpty};

const MIN_SYNC_PERIOD: Duration = Duration::from_millis(10);
const SYNC_PERIOD: Duration = Duration::from_secs(30);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);
const HEALTHZ_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;
const DRAIN_PORT: NonZeroU16 = NonZeroU16::new(10266).unwrap();
const DRAIN_UNPROBED_WAIT: Duration = Duration::from_secs(15);
/// 80% of the default grace period.
const LATE_CONNECTION_AFTER: Duration = Duration::from_secs(24);
const OOM_SCORE_ADJ: i16 = -999;

/// Everything that the operator can set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The name of this machine's Node.
    pub node_name: String,
    /// Whether `node_name` was given, rather than taken from the host name.
    pub overrides_host_name: bool,
    /// Files, folders and `-` to read objects from. If there are none, they come from a cluster.
    pub manifests: Vec<PathBuf>,
    /// How to reach the API server; `None` for the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// The API server's address, in place of the kubeconfig's.
    pub master: Option<http::Uri>,
    /// The mode of kube-proxy whose defaults are kept. The rules are nftables in all of them.
    pub mode: Mode,
    /// The settings that the rules depend on.
    pub routing: Routing,
    /// The least time from the end of one sync to the start of the next.
    pub min_sync_period: Duration,
    /// Half the time that a change may wait before health checks fail. Never zero.
    pub sync_period: Duration,
    /// Where `/healthz` and `/livez` listen, if anywhere.
    pub healthz_address: Option<SocketAddr>,
    /// Where `/metrics` listens, if anywhere.
    pub metrics_address: Option<SocketAddr>,
    /// Exit if the health or metrics address cannot be bound.
    pub bind_hard_fail: bool,
    /// How long the ports stay open after a signal.
    pub shutdown_delay: Duration,
    /// How long open connections get to finish after `shutdown_delay`.
    pub shutdown_timeout: Duration,
    /// The headless Service of the drain gate's peers. The gate's port is in `routing`.
    pub drain_peers: Option<Name>,
    /// How long the gate waits under a Local policy, where nothing probes.
    pub drain_unprobed_wait: Duration,
    /// How long a load balancer may take to react to a failing health port.
    pub late_connection_after: Duration,
    /// This process's `oom_score_adj`.
    pub oom_score_adj: i16,
    /// The kernel's connection tracking.
    pub conntrack: Conntrack,
    /// Where other programs have IPVS virtual servers.
    pub ipvs_exclude_cidrs: Vec<IpNet>,
    /// In the ipvs mode, the scheduler if one is given.
    pub ipvs_scheduler: Option<String>,
    /// How much to log, on the scale of Kubernetes' `-v`.
    pub verbosity: u32,
    /// The form of a log line.
    pub log_format: LogFormat,
}

/// One of kube-proxy's modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// NodePorts are on all addresses, and on loopback.
    Iptables,
    /// NodePorts are on all addresses.
    Ipvs,
    /// NodePorts are on the primary addresses.
    Nftables,
}

impl Mode {
    pub(crate) const ALL: [Self; 3] = [Self::Iptables, Self::Ipvs, Self::Nftables];

    /// Its name, which is also that of its section in a file.
    pub fn name(self) -> &'static str {
        match self {
            Self::Iptables => "iptables",
            Self::Ipvs => "ipvs",
            Self::Nftables => "nftables",
        }
    }
}

/// The form of a log line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    /// For people.
    Text,
    /// One object a line.
    Json,
}

impl LogFormat {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Json => "json",
        }
    }
}

/// The kernel's connection tracking settings. A timeout of zero is left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conntrack {
    /// Entries for each CPU; 0 leaves the table's size alone.
    pub max_per_core: u32,
    /// The least size, however few the CPUs.
    pub min: u32,
    /// How long an idle TCP connection is tracked.
    pub tcp_established: Duration,
    /// How long a half-closed TCP connection is tracked.
    pub tcp_close_wait: Duration,
    /// How long an unanswered UDP flow is tracked.
    pub udp: Duration,
    /// How long an answered UDP flow is tracked.
    pub udp_stream: Duration,
    /// Track TCP packets outside the window; `false` leaves that alone.
    pub tcp_be_liberal: bool,
}

impl Default for Conntrack {
    fn default() -> Self {
        Self {
            max_per_core: 32_768,
            min: 131_072,
            tcp_established: Duration::from_hours(24),
            tcp_close_wait: Duration::from_hours(1),
            udp: Duration::ZERO,
            udp_stream: Duration::ZERO,
            tcp_be_liberal: false,
        }
    }
}

/// Why there are no usable settings.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A bad `--config` file.
    #[error(transparent)]
    File(#[from] crate::FileError),
    /// Two flags each name an action.
    #[error(
        "{0} and {1} are both given, but sluice can do only one of them in a run; remove one of them"
    )]
    TwoActions(&'static str, &'static str),
    /// Two sources of objects.
    #[error(
        "--filename is given with --kubeconfig or --master, but objects come either from manifests \
         or from a cluster; remove one of them"
    )]
    TwoSources,
    /// Neither a flag nor the host gives a name for the Node.
    #[error("this machine has no host name; give the name of its Node with --hostname-override")]
    NoNodeName,
    /// A name that no Node can have.
    #[error(
        "--hostname-override (hostnameOverride): no Node can be called {0:?}, as a name has 1 to 253 \
         letters, digits, dots and hyphens; give the name that `kubectl get nodes` shows"
    )]
    BadNodeName(String),
    /// A pod detection mode that lacks its argument.
    #[error("--detect-local-mode (detectLocalMode) is {mode}, which needs a name; give {needs}")]
    NoInterface {
        /// The detection mode.
        mode: &'static str,
        /// The flag and field that it needs.
        needs: &'static str,
    },
    /// An excluded range that is none.
    #[error("--ipvs-exclude-cidrs (ipvs.excludeCIDRs): {0}")]
    ExcludedRange(String),
    /// A sync period of zero.
    #[error("--sync-period is 0, so every change would be overdue; give a period such as 30s")]
    ZeroSyncPeriod,
    /// A rate limit that would make changes overdue.
    #[error(
        "--min-sync-period (minSyncPeriod) is {min:?} and --sync-period (syncPeriod) only \
         {period:?}, so changes would be held until they are overdue; lower the first or raise the \
         second"
    )]
    PeriodsCrossed {
        /// `--min-sync-period`.
        min: Duration,
        /// `--sync-period`.
        period: Duration,
    },
}

impl Settings {
    /// In the ipvs mode, says what is used in place of a scheduler that does not hash.
    pub fn replaced_scheduler(&self) -> Option<String> {
        let name = self.ipvs_scheduler.as_deref().unwrap_or("rr");
        (self.mode == Mode::Ipvs && self.routing.balance == Balance::Random).then(|| {
            format!(
                "the IPVS scheduler {name:?} is replaced by a random choice among the endpoints"
            )
        })
    }

    pub(crate) fn resolve(given: &PartialSettings, host_name: &str) -> Result<Self, Error> {
        let kubeconfig = given.kubeconfig.as_ref().filter(|path| !path.is_empty());
        let master = given.master.clone().flatten();
        let mode = given.proxy_mode.flatten().unwrap_or(Mode::Nftables);
        if (kubeconfig.is_some() || master.is_some()) && !given.filename.is_empty() {
            return Err(Error::TwoSources);
        }
        let (min_sync_period, sync_period) = periods(given, mode)?;
        let (any, loopback): (IpAddr, IpAddr) = match given.listens_on_ipv6 {
            false => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
            true => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        };
        let healthz = SocketAddr::new(any, given.healthz_port.unwrap_or(HEALTHZ_PORT));
        let metrics = SocketAddr::new(loopback, given.metrics_port.unwrap_or(METRICS_PORT));
        Ok(Self {
            node_name: node_name(given, host_name)?,
            overrides_host_name: given.hostname_override.as_ref().is_some_and(|it| !it.is_empty()),
            manifests: given.filename.clone(),
            kubeconfig: kubeconfig.map(PathBuf::from),
            master,
            mode,
            routing: routing(given, mode)?,
            min_sync_period,
            sync_period,
            healthz_address: given.healthz_bind_address.unwrap_or_default().resolve(healthz),
            metrics_address: given.metrics_bind_address.unwrap_or_default().resolve(metrics),
            bind_hard_fail: given.bind_address_hard_fail.unwrap_or(false),
            drain_peers: given.drain_peers.clone(),
            drain_unprobed_wait: given.drain_unprobed_wait.unwrap_or(DRAIN_UNPROBED_WAIT),
            late_connection_after: given.late_connection_after.unwrap_or(LATE_CONNECTION_AFTER),
            shutdown_delay: given.shutdown_delay.unwrap_or_default(),
            shutdown_timeout: given.shutdown_timeout.unwrap_or(SHUTDOWN_TIMEOUT),
            oom_score_adj: given.oom_score_adj.unwrap_or(OOM_SCORE_ADJ),
            conntrack: conntrack(given),
            ipvs_exclude_cidrs: ipvs_exclude_cidrs(given, mode)?,
            ipvs_scheduler: ipvs_scheduler(given, mode),
            verbosity: given.verbosity.unwrap_or(0),
            log_format: given.logging_format.flatten().unwrap_or(LogFormat::Text),
        })
    }
}

/// Trimmed and in lower case, as the kubelet registers it.
fn node_name(given: &PartialSettings, host_name: &str) -> Result<String, Error> {
    let Some(name) = given.hostname_override.as_ref().filter(|name| !name.is_empty()) else {
        let name = host_name.trim().to_lowercase();
        return if name.is_empty() { Err(Error::NoNodeName) } else { Ok(name) };
    };
    // Catches an unexpanded `$(NODE_NAME)`, under which no endpoint would ever be local.
    let trimmed = name.trim();
    let legal = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    if (1..=253).contains(&trimmed.len()) && trimmed.bytes().all(legal) {
        Ok(trimmed.to_ascii_lowercase())
    } else {
        Err(Error::BadNodeName(name.clone()))
    }
}

fn periods(given: &PartialSettings, mode: Mode) -> Result<(Duration, Duration), Error> {
    let if_ipvs = |period: Option<Duration>| period.filter(|_| mode == Mode::Ipvs);
    let period = if_ipvs(given.ipvs_sync_period).or(given.sync_period).unwrap_or(SYNC_PERIOD);
    let min = if_ipvs(given.ipvs_min_sync_period)
        .or(given.min_sync_period)
        .unwrap_or(MIN_SYNC_PERIOD.min(period));
    if period.is_zero() {
        Err(Error::ZeroSyncPeriod)
    } else if min > period {
        Err(Error::PeriodsCrossed { min, period })
    } else {
        Ok((min, period))
    }
}

/// As in kube-proxy, a bad entry is an error in the ipvs mode only.
fn ipvs_exclude_cidrs(given: &PartialSettings, mode: Mode) -> Result<Vec<IpNet>, Error> {
    let ranges = given.ipvs_exclude_cidrs.iter().flat_map(|it| values::items(it)).map(values::cidr);
    let checked = ranges.filter(|it| it.is_ok() || mode == Mode::Ipvs);
    checked.collect::<Result<_, _>>().map_err(|cause| Error::ExcludedRange(cause.to_string()))
}

fn ipvs_scheduler(given: &PartialSettings, mode: Mode) -> Option<String> {
    let name = given.ipvs_scheduler.as_ref()?.trim();
    (mode == Mode::Ipvs && !name.is_empty()).then(|| name.to_ascii_lowercase())
}

fn routing(given: &PartialSettings, mode: Mode) -> Result<Routing, Error> {
    let default = Routing::default();
    let hashes = matches!(ipvs_scheduler(given, mode).as_deref(), Some("sh" | "mh"));
    Ok(Routing {
        pod_detection: pod_detection(given)?,
        nodeport_addresses: nodeport_addresses(given, mode),
        node_ip: given.bind_address.flatten().filter(|ip| !ip.is_unspecified()),
        // In the other modes real hosts could have such addresses, and some clusters rely on that.
        drops_unallocated: mode == Mode::Nftables,
        replaces_ipvs: mode == Mode::Ipvs,
        masquerade_all: given.masquerade_all.unwrap_or(default.masquerade_all),
        masquerade_bit: given.masquerade_bit.unwrap_or(default.masquerade_bit),
        drain_port: given.drain_peers.as_ref().map(|_| given.drain_port.unwrap_or(DRAIN_PORT)),
        reset_dead_flows: given.reset_dead_flows.unwrap_or(default.reset_dead_flows),
        failover: given.failover.unwrap_or(default.failover),
        balance: if hashes { Balance::SourceHash } else { default.balance },
        service_metrics: given.service_metrics.unwrap_or(default.service_metrics),
    })
}

fn pod_detection(given: &PartialSettings) -> Result<PodDetection, Error> {
    let mode = given.detect_local_mode.flatten().unwrap_or(DetectLocal::ClusterCidr);
    let name = |name: &Option<OrEmpty<InterfaceName>>, needs| {
        name.clone().flatten().ok_or(Error::NoInterface { mode: mode.name(), needs })
    };
    Ok(match mode {
        DetectLocal::ClusterCidr => {
            PodDetection::ClusterCidr(given.cluster_cidr.unwrap_or_default())
        }
        DetectLocal::NodeCidr => PodDetection::NodeCidr,
        DetectLocal::BridgeInterface => PodDetection::BridgeInterface(name(
            &given.pod_bridge_interface,
            "--pod-bridge-interface (detectLocal.bridgeInterface)",
        )?),
        DetectLocal::InterfaceNamePrefix => PodDetection::InterfaceNamePrefix(name(
            &given.pod_interface_name_prefix,
            "--pod-interface-name-prefix (detectLocal.interfaceNamePrefix)",
        )?),
    })
}

fn nodeport_addresses(given: &PartialSettings, mode: Mode) -> NodePortAddresses {
    let on_loopback = mode == Mode::Iptables && given.iptables_localhost_nodeports != Some(false);
    let Some(mut addresses) = NodePortEntries::sum(&given.nodeport_addresses) else {
        let primary = mode == Mode::Nftables;
        return NodePortAddresses {
            primary,
            all: !primary,
            localhost: on_loopback,
            ranges: vec![],
        };
    };
    // In the iptables mode a wide range such as 0.0.0.0/0 takes in loopback too.
    let localhost = IpAddr::from(Ipv4Addr::LOCALHOST);
    let ranges = &mut addresses.ranges;
    let covered = ranges.iter().any(|range| range.contains(&localhost));
    if on_loopback && covered && !ranges.contains(&localhost.into()) {
        ranges.push(localhost.into());
    }
    addresses
}

fn conntrack(given: &PartialSettings) -> Conntrack {
    let default = Conntrack::default();
    Conntrack {
        max_per_core: given.conntrack_max_per_core.unwrap_or(default.max_per_core),
        min: given.conntrack_min.unwrap_or(default.min),
        tcp_established: given.conntrack_tcp_timeout_established.unwrap_or(default.tcp_established),
        tcp_close_wait: given.conntrack_tcp_timeout_close_wait.unwrap_or(default.tcp_close_wait),
        udp: given.conntrack_udp_timeout.unwrap_or(default.udp),
        udp_stream: given.conntrack_udp_timeout_stream.unwrap_or(default.udp_stream),
        tcp_be_liberal: given.conntrack_tcp_be_liberal.unwrap_or(default.tcp_be_liberal),
    }
}
