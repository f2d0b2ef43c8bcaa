//! The settings as a `KubeProxyConfiguration`.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::{Value, json};
use sluice_model::{NodePortAddresses, PodDetection};

use crate::duration::print;
use crate::values::DetectLocal;
use crate::{Mode, Settings};

pub(crate) const API_VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
pub(crate) const KIND: &str = "KubeProxyConfiguration";

impl Settings {
    /// [`Self::to_v1alpha1`] as a file.
    pub fn to_yaml(&self) -> Result<String, impl std::error::Error + Send + Sync + use<>> {
        serde_saphyr::to_string(&self.to_v1alpha1())
    }

    /// The `KubeProxyConfiguration` in force, without the fields that mean nothing here.
    pub fn to_v1alpha1(&self) -> Value {
        let Self { routing, conntrack, .. } = self;
        let (mut cluster_cidrs, mut bridge, mut prefix) = (Vec::new(), "", "");
        let detect_local = match &routing.pod_detection {
            PodDetection::ClusterCidr(ranges) => {
                cluster_cidrs
                    .extend([ranges.v4, ranges.v6].iter().flatten().map(|it| it.to_string()));
                DetectLocal::ClusterCidr
            }
            PodDetection::NodeCidr => DetectLocal::NodeCidr,
            PodDetection::BridgeInterface(name) => {
                bridge = name.as_str();
                DetectLocal::BridgeInterface
            }
            PodDetection::InterfaceNamePrefix(name) => {
                prefix = name.as_str();
                DetectLocal::InterfaceNamePrefix
            }
        };
        let listen =
            |address: Option<SocketAddr>| address.map_or("off".into(), |it| it.to_string());
        let kubeconfig = self.kubeconfig.as_ref().map(|path| path.to_string_lossy());
        let mut config = json!({
            "apiVersion": API_VERSION,
            "kind": KIND,
            "mode": self.mode.name(),
            // The file may be meant for all nodes.
            "hostnameOverride": if self.overrides_host_name { &self.node_name } else { "" },
            "clientConnection": { "kubeconfig": kubeconfig.unwrap_or_default() },
            "bindAddress": routing.node_ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()),
            "healthzBindAddress": listen(self.healthz_address),
            "metricsBindAddress": listen(self.metrics_address),
            "bindAddressHardFail": self.bind_hard_fail,
            "clusterCIDR": cluster_cidrs.join(","),
            "detectLocalMode": detect_local.name(),
            "detectLocal": { "bridgeInterface": bridge, "interfaceNamePrefix": prefix },
            "nodePortAddresses": nodeport_entries(&routing.nodeport_addresses, self.mode),
            "oomScoreAdj": self.oom_score_adj,
            "conntrack": {
                "maxPerCore": conntrack.max_per_core,
                "min": conntrack.min,
                "tcpEstablishedTimeout": print(conntrack.tcp_established),
                "tcpCloseWaitTimeout": print(conntrack.tcp_close_wait),
                "tcpBeLiberal": conntrack.tcp_be_liberal,
                "udpTimeout": print(conntrack.udp),
                "udpStreamTimeout": print(conntrack.udp_stream),
            },
            "logging": { "verbosity": self.verbosity, "format": self.log_format.name() },
        });
        let section = &mut config[self.mode.name()];
        section["syncPeriod"] = print(self.sync_period).into();
        section["minSyncPeriod"] = print(self.min_sync_period).into();
        let section = &mut config[self.mode.masquerade_section()];
        section["masqueradeAll"] = routing.masquerade_all.into();
        section["masqueradeBit"] = routing.masquerade_bit.position().into();
        if self.mode == Mode::Iptables {
            let NodePortAddresses { localhost, ranges, .. } = &routing.nodeport_addresses;
            let named = ranges.iter().any(|range| range.addr().is_loopback());
            section["localhostNodePorts"] = (*localhost || named).into();
        }
        if !self.ipvs_exclude_cidrs.is_empty() {
            config["ipvs"]["excludeCIDRs"] = json!(self.ipvs_exclude_cidrs);
        }
        if let Some(scheduler) = &self.ipvs_scheduler {
            config["ipvs"]["scheduler"] = json!(scheduler);
        }
        config
    }
}

impl Mode {
    /// The ipvs mode has no masquerade settings of its own.
    pub(crate) fn masquerade_section(self) -> &'static str {
        if self == Self::Ipvs { Self::Iptables.name() } else { self.name() }
    }
}

/// `None` for the default of the older modes, which kube-proxy has no words for.
fn nodeport_entries(addresses: &NodePortAddresses, mode: Mode) -> Option<Vec<String>> {
    let &NodePortAddresses { primary, all, localhost, ref ranges } = addresses;
    let implied = mode == Mode::Iptables || (mode == Mode::Ipvs && !localhost);
    if implied && all && !primary && ranges.is_empty() {
        return None;
    }
    let words = [(primary, "primary"), (all, "all"), (localhost, "localhost")];
    let words = words.into_iter().filter(|(on, _)| *on).map(|(_, word)| word.to_owned());
    Some(words.chain(ranges.iter().map(ToString::to_string)).collect())
}
