//! The objects that describe where sluice runs: its Node, and the cluster's ServiceCIDRs.

use std::net::IpAddr;

use bytes::Bytes;
use ipnet::IpNet;
use prost::Message;
use serde::Deserialize;

use super::check::{self, Check, Fault};
use super::metadata::Metadata;
use super::text::{list, lossy, text, unchecked};
use super::{Raw, address, labels};
use crate::{CloudProvider, Family, Kind, Node, Object, PerFamily};

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
pub(super) struct RawNode {
    #[prost(message, optional, tag = 1)]
    metadata: Option<Metadata>,
    #[prost(message, optional, tag = 2)]
    spec: Option<Spec>,
    #[prost(message, optional, tag = 3)]
    status: Option<Status>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct Spec {
    #[prost(string, optional, tag = 1)]
    #[serde(rename = "podCIDR")]
    pod_cidr: Option<String>,
    #[prost(string, repeated, tag = 7)]
    #[serde(rename = "podCIDRs", default, deserialize_with = "list")]
    pod_cidrs: Vec<String>,
    #[prost(bytes = "bytes", tag = 3)]
    #[serde(rename = "providerID", default, deserialize_with = "unchecked")]
    provider_id: Bytes,
    #[prost(message, repeated, tag = 5)]
    #[serde(default, deserialize_with = "list")]
    taints: Vec<Taint>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct Taint {
    #[prost(string, optional, tag = 1)]
    key: Option<String>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct Status {
    #[prost(message, repeated, tag = 5)]
    #[serde(default, deserialize_with = "list")]
    addresses: Vec<Address>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct Address {
    #[prost(bytes = "bytes", tag = 1)]
    #[serde(default, deserialize_with = "unchecked")]
    r#type: Bytes,
    #[prost(bytes = "bytes", tag = 2)]
    #[serde(default, deserialize_with = "unchecked")]
    address: Bytes,
}

impl Raw for RawNode {
    const KIND: Kind = Kind::Node;

    fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    fn validate(
        &self,
        metadata: &Metadata,
        check: &mut Check<'_>,
    ) -> Result<Option<Object>, Fault> {
        if metadata.name() != check.node_name {
            return Ok(None);
        }
        let none = Spec::default();
        let spec = self.spec.as_ref().unwrap_or(&none);
        let tainted = spec.taints.iter().any(|taint| text(&taint.key) == Some(AUTOSCALER_TAINT));
        Ok(Some(Object::Node(Node {
            primary_ips: self.primary_ips(check),
            pod_cidrs: spec.pod_cidrs(check),
            zone: metadata.label(labels::ZONE).filter(|zone| !zone.is_empty()).map(Box::from),
            provider: lossy(&spec.provider_id).and_then(|id| CloudProvider::of(&id)),
            leaving: tainted || metadata.is_being_deleted(),
        })))
    }
}

impl RawNode {
    fn primary_ips(&self, check: &mut Check<'_>) -> PerFamily<Option<IpAddr>> {
        let written = self.status.as_ref().map(|status| &status.addresses[..]);
        let mut primary = PerFamily::<Option<IpAddr>>::default();
        for wanted in ["InternalIP", "ExternalIP"] {
            for (index, entry) in written.unwrap_or_default().iter().enumerate() {
                if entry.r#type != wanted {
                    continue;
                }
                let address = address::ip(&lossy(&entry.address).unwrap_or_default());
                let field = format_args!("status.addresses[{index}]");
                if let Some(address) = check.keep(field, address) {
                    primary[Family::of(address)].get_or_insert(address);
                }
            }
        }
        primary
    }
}

impl Spec {
    fn pod_cidrs(&self, check: &mut Check<'_>) -> Vec<IpNet> {
        match (&self.pod_cidrs[..], text(&self.pod_cidr)) {
            ([], Some(only)) => Vec::from_iter(check.keep("spec.podCIDR", address::range(only))),
            (listed, _) => check.keep_each("spec.podCIDRs", listed, address::range),
        }
    }
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
pub(super) struct RawServiceCidr {
    #[prost(message, optional, tag = 1)]
    metadata: Option<Metadata>,
    #[prost(message, optional, tag = 2)]
    spec: Option<ServiceCidrSpec>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct ServiceCidrSpec {
    #[prost(string, repeated, tag = 1)]
    #[serde(default, deserialize_with = "list")]
    cidrs: Vec<String>,
}

impl Raw for RawServiceCidr {
    const KIND: Kind = Kind::ServiceCidr;

    fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    fn validate(
        &self,
        metadata: &Metadata,
        check: &mut Check<'_>,
    ) -> Result<Option<Object>, Fault> {
        check::require_name(metadata)?;
        let written = self.spec.as_ref().map(|spec| &spec.cidrs[..]).unwrap_or_default();
        Ok(Some(Object::ServiceCidr(check.keep_each("spec.cidrs", written, address::range))))
    }
}

#[cfg(test)]
mod tests;
