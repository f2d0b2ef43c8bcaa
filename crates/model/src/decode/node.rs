//! The objects that describe where sluice runs: its Node, and the cluster's ServiceCIDRs.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

use super::check::{self, Check, Fault};
use super::metadata::Metadata;
use super::text::{Text, items, text};
use super::{Raw, address};
use crate::{CloudProvider, Family, Kind, Node, Object, PerFamily};

const AUTOSCALER_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub(super) struct RawNode<'a> {
    #[serde(borrow)]
    metadata: Option<Metadata<'a>>,
    spec: Option<Spec<'a>>,
    status: Option<Status<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(expecting = "a mapping")]
struct Spec<'a> {
    #[serde(borrow, rename = "podCIDR")]
    pod_cidr: Option<Text<'a>>,
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Option<Vec<Text<'a>>>,
    #[serde(rename = "providerID")]
    provider_id: Option<Text<'a>>,
    taints: Option<Vec<Taint<'a>>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct Taint<'a> {
    #[serde(borrow)]
    key: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct Status<'a> {
    #[serde(borrow)]
    addresses: Option<Vec<Address<'a>>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct Address<'a> {
    #[serde(borrow)]
    r#type: Option<Text<'a>>,
    address: Option<Text<'a>>,
}

impl<'a> Raw<'a> for RawNode<'a> {
    const KIND: Kind = Kind::Node;
    type Object = Object;

    fn metadata(&self) -> Option<&Metadata<'a>> {
        self.metadata.as_ref()
    }

    fn validate(
        &self,
        metadata: &Metadata<'_>,
        check: &mut Check<'_>,
    ) -> Result<Option<Object>, Fault> {
        if metadata.name() != check.node_name {
            return Ok(None);
        }
        let none = Spec::default();
        let spec = self.spec.as_ref().unwrap_or(&none);
        let tainted =
            items(&spec.taints).iter().any(|taint| text(&taint.key) == Some(AUTOSCALER_TAINT));
        Ok(Some(Object::Node(Node {
            primary_ips: self.primary_ips(check),
            pod_cidrs: spec.pod_cidrs(check),
            zone: metadata.labels.as_ref().and_then(|labels| text(&labels.zone)).map(Box::from),
            provider: text(&spec.provider_id).and_then(CloudProvider::of),
            leaving: tainted || text(&metadata.deletion_timestamp).is_some(),
        })))
    }
}

impl RawNode<'_> {
    fn primary_ips(&self, check: &mut Check<'_>) -> PerFamily<Option<IpAddr>> {
        let written = self.status.as_ref().map(|status| items(&status.addresses));
        let mut primary = PerFamily::<Option<IpAddr>>::default();
        for wanted in ["InternalIP", "ExternalIP"] {
            for (index, entry) in written.unwrap_or_default().iter().enumerate() {
                if text(&entry.r#type) != Some(wanted) {
                    continue;
                }
                let address = address::ip(text(&entry.address).unwrap_or_default());
                let field = format_args!("status.addresses[{index}]");
                if let Some(address) = check.keep(field, address) {
                    primary[Family::of(address)].get_or_insert(address);
                }
            }
        }
        primary
    }
}

impl Spec<'_> {
    fn pod_cidrs(&self, check: &mut Check<'_>) -> Vec<IpNet> {
        match (items(&self.pod_cidrs), text(&self.pod_cidr)) {
            ([], Some(only)) => Vec::from_iter(check.keep("spec.podCIDR", address::range(only))),
            (listed, _) => check.keep_each("spec.podCIDRs", listed, address::range),
        }
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
pub(super) struct RawServiceCidr<'a> {
    #[serde(borrow)]
    metadata: Option<Metadata<'a>>,
    spec: Option<ServiceCidrSpec<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct ServiceCidrSpec<'a> {
    #[serde(borrow)]
    cidrs: Option<Vec<Text<'a>>>,
}

impl<'a> Raw<'a> for RawServiceCidr<'a> {
    const KIND: Kind = Kind::ServiceCidr;
    type Object = Object;

    fn metadata(&self) -> Option<&Metadata<'a>> {
        self.metadata.as_ref()
    }

    fn validate(
        &self,
        metadata: &Metadata<'_>,
        check: &mut Check<'_>,
    ) -> Result<Option<Object>, Fault> {
        check::require_name(metadata)?;
        let written = self.spec.as_ref().map(|spec| items(&spec.cidrs)).unwrap_or_default();
        Ok(Some(Object::ServiceCidr(check.keep_each("spec.cidrs", written, address::range))))
    }
}

#[cfg(test)]
mod tests;
