//! The settings in force: complete, and consistent with one another.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use sluice_model::{PodDetection, Routing};

use crate::given::Given;
use crate::values::NodePortEntries;

const MIN_SYNC_PERIOD: Duration = Duration::from_millis(10);
const SYNC_PERIOD: Duration = Duration::from_secs(30);
const HEALTHZ_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 10256);

/// Everything that the operator can set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The name of this machine's Node.
    pub node_name: String,
    /// Files, folders and `-` to read objects from. If there are none, they come from a cluster.
    pub manifests: Vec<PathBuf>,
    /// How to reach the API server; `None` for the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// What decides a packet's way.
    pub routing: Routing,
    /// The least time from the end of one sync to the start of the next.
    pub min_sync_period: Duration,
    /// Half the time that a change may wait before health checks fail. Never zero.
    pub sync_period: Duration,
    /// Where `/healthz` and `/livez` listen, if anywhere.
    pub healthz_address: Option<SocketAddr>,
    /// The size of the conntrack table.
    pub conntrack: Conntrack,
    /// How much to log, on the scale of Kubernetes' `-v`.
    pub verbosity: u32,
}

/// The kernel's connection tracking settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conntrack {
    /// Entries for each CPU; 0 leaves the table's size alone.
    pub max_per_core: u32,
    /// The least size, however few the CPUs.
    pub min: u32,
}

impl Default for Conntrack {
    fn default() -> Self {
        Self { max_per_core: 32_768, min: 131_072 }
    }
}

/// Values that are well formed, but cannot be used.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Two sources of objects.
    #[error(
        "--filename and --kubeconfig are both given, but objects come either from manifests or \
         from a cluster; remove one of them"
    )]
    TwoSources,
    /// Nothing to call the Node by.
    #[error("this machine has no host name; give the name of its Node with --hostname-override")]
    NoNodeName,
    /// A name that no Node can have.
    #[error(
        "--hostname-override: no Node can be called {0:?}, as a name has 1 to 253 letters, digits, \
         dots and hyphens; give the name that `kubectl get nodes` shows"
    )]
    BadNodeName(String),
    /// A sync period of zero.
    #[error("--sync-period is 0, so every change would be overdue; give a period such as 30s")]
    ZeroSyncPeriod,
    /// A rate limit that would make changes overdue.
    #[error(
        "--min-sync-period ({min:?}) is longer than --sync-period ({period:?}), so changes would \
         be held until they are overdue; lower the first or raise the second"
    )]
    PeriodsCrossed {
        /// `--min-sync-period`.
        min: Duration,
        /// `--sync-period`.
        period: Duration,
    },
}

impl Settings {
    pub(crate) fn resolve(given: &Given, host_name: &str) -> Result<Self, Error> {
        let kubeconfig = given.kubeconfig.as_ref().filter(|path| !path.is_empty());
        if kubeconfig.is_some() && !given.filename.is_empty() {
            return Err(Error::TwoSources);
        }
        let (min_sync_period, sync_period) = periods(given)?;
        Ok(Self {
            node_name: node_name(given, host_name)?,
            manifests: given.filename.clone(),
            kubeconfig: kubeconfig.map(PathBuf::from),
            routing: routing(given),
            min_sync_period,
            sync_period,
            healthz_address: given
                .healthz_bind_address
                .unwrap_or_default()
                .resolve(HEALTHZ_ADDRESS),
            conntrack: conntrack(given),
            verbosity: given.verbosity.unwrap_or(0),
        })
    }
}

/// Trimmed and in lower case, as the kubelet registers it.
fn node_name(given: &Given, host_name: &str) -> Result<String, Error> {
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

fn periods(given: &Given) -> Result<(Duration, Duration), Error> {
    let period = given.sync_period.unwrap_or(SYNC_PERIOD);
    let min = given.min_sync_period.unwrap_or(MIN_SYNC_PERIOD.min(period));
    if period.is_zero() {
        Err(Error::ZeroSyncPeriod)
    } else if min > period {
        Err(Error::PeriodsCrossed { min, period })
    } else {
        Ok((min, period))
    }
}

fn routing(given: &Given) -> Routing {
    let default = Routing::default();
    Routing {
        pod_detection: PodDetection::ClusterCidr(given.cluster_cidr.unwrap_or_default()),
        nodeport_addresses: NodePortEntries::sum(&given.nodeport_addresses)
            .unwrap_or(default.nodeport_addresses),
        ..default
    }
}

fn conntrack(given: &Given) -> Conntrack {
    let default = Conntrack::default();
    Conntrack {
        max_per_core: given.conntrack_max_per_core.unwrap_or(default.max_per_core),
        min: given.conntrack_min.unwrap_or(default.min),
    }
}
