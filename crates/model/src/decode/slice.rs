//! EndpointSlices.

use std::net::IpAddr;

use bytes::Bytes;
use prost::Message;
use serde::Deserialize;

use super::annotations::WEIGHT;
use super::check::{self, Check, Fault};
use super::metadata::Metadata;
use super::text::{list, lossy, text, unchecked};
use super::{Raw, address, balancing, labels};
use crate::{
    Conditions, Endpoint, Family, Kind, Name, Object, Place, Pod, PodId, PodNames, Slice, SlicePort,
};

/// The API allows 1,000; a manifest may bring a whole Service in one slice.
const MAX_ENDPOINTS: usize = 50_000;

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub(super) struct RawSlice {
    #[prost(message, optional, tag = 1)]
    pub(super) metadata: Option<Metadata>,
    #[prost(string, optional, tag = 4)]
    address_type: Option<String>,
    #[prost(message, repeated, tag = 2)]
    #[serde(default, deserialize_with = "list")]
    endpoints: Vec<RawEndpoint>,
    #[prost(message, repeated, tag = 3)]
    #[serde(default, deserialize_with = "list")]
    ports: Vec<Port>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct RawEndpoint {
    #[prost(string, repeated, tag = 1)]
    #[serde(default, deserialize_with = "list")]
    addresses: Vec<String>,
    #[prost(message, optional, tag = 2)]
    conditions: Option<RawConditions>,
    #[prost(string, optional, tag = 6)]
    node_name: Option<String>,
    #[prost(message, optional, tag = 8)]
    hints: Option<Hints>,
    #[prost(message, optional, tag = 4)]
    target_ref: Option<Target>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct Target {
    #[prost(bytes = "bytes", tag = 3)]
    #[serde(default, deserialize_with = "unchecked")]
    name: Bytes,
    #[prost(bytes = "bytes", tag = 4)]
    #[serde(default, deserialize_with = "unchecked")]
    uid: Bytes,
}

#[derive(Clone, Copy, Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct RawConditions {
    #[prost(bool, optional, tag = 1)]
    ready: Option<bool>,
    #[prost(bool, optional, tag = 2)]
    serving: Option<bool>,
    #[prost(bool, optional, tag = 3)]
    terminating: Option<bool>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Hints {
    #[prost(message, repeated, tag = 1)]
    #[serde(default, deserialize_with = "list")]
    for_zones: Vec<Hint>,
    #[prost(message, repeated, tag = 2)]
    #[serde(default, deserialize_with = "list")]
    for_nodes: Vec<Hint>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct Hint {
    #[prost(string, optional, tag = 1)]
    name: Option<String>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct Port {
    #[prost(string, optional, tag = 1)]
    name: Option<String>,
    #[prost(string, optional, tag = 2)]
    protocol: Option<String>,
    #[prost(int64, optional, tag = 3)]
    port: Option<i64>,
}

impl Raw for RawSlice {
    const KIND: Kind = Kind::EndpointSlice;

    fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    fn validate(
        &self,
        metadata: &Metadata,
        check: &mut Check<'_>,
    ) -> Result<Option<Object>, Fault> {
        check::require_name(metadata)?;
        let namespace = check::require(
            "metadata.namespace",
            check::dns_label(metadata.namespace_or_default()),
        )?;
        let service = metadata.label(labels::SERVICE_NAME).filter(|name| !name.is_empty());
        let (Some(service), None) = (service, metadata.label(labels::HEADLESS)) else {
            return Ok(None);
        };
        let family = match text(&self.address_type) {
            Some("IPv4") => Family::V4,
            Some("IPv6") => Family::V6,
            Some("FQDN") => return Ok(None),
            Some(other) => {
                return check::require("addressType", Err(check::unknown(other, "IPv4 or IPv6")));
            }
            None => return Err(Fault("addressType is missing; set it to IPv4 or IPv6".into())),
        };
        let written = &self.endpoints;
        if written.len() > MAX_ENDPOINTS {
            return Err(Fault(format!(
                "endpoints has {} entries and the limit is {MAX_ENDPOINTS}; split the slice",
                written.len()
            )));
        }

        let (mut zone_hints, mut local_pods) = (ZoneHints::default(), Vec::new());
        let mut endpoints = Vec::with_capacity(written.len());
        let mut pod_names = Vec::with_capacity(written.len());
        for (index, raw) in written.iter().enumerate() {
            let Some(address) = raw.addresses.first() else { continue };
            let field = format_args!("endpoints[{index}]");
            let Some(address) = check.keep(field, endpoint_ip(address, family)) else { continue };
            let (zones, nodes) = (raw.hints.as_ref())
                .map(|hints| (&hints.for_zones[..], &hints.for_nodes[..]))
                .unwrap_or_default();
            let field = format_args!("endpoints[{index}].hints.forZones");
            let conditions = raw.conditions.unwrap_or_default();
            let node = place(text(&raw.node_name), check.node_name);
            let target = raw.target_ref.as_ref();
            if let (Place::Here, Some(target)) = (node, target) {
                local_pods.extend(target.pod(namespace).map(|pod| (address, pod.into())));
            }
            pod_names.push(target.map_or(&[][..], |it| &it.name));
            endpoints.push(Endpoint {
                address,
                pod: target.map(Target::id).unwrap_or_default(),
                conditions: Conditions {
                    ready: conditions.ready.unwrap_or(true),
                    serving: conditions.serving.unwrap_or(true),
                    terminating: conditions.terminating.unwrap_or(false),
                },
                node,
                node_hint: place(names(nodes), check.node_name),
                zone_hint: check.keep(field, zone_hints.index(zones)).flatten(),
            });
        }
        let annotations = metadata.annotations();
        annotations.report_unknown(Kind::EndpointSlice, check);
        Ok(Some(Object::Slice(Slice {
            service: Name::new(namespace, service),
            family,
            ports: self.ports(check).into(),
            endpoints: endpoints.into(),
            zone_hints: zone_hints.0.into(),
            local_pods: local_pods.into(),
            pod_names: PodNames::new(pod_names),
            weight: annotations.parse(WEIGHT, check, balancing::weight).unwrap_or(1),
        })))
    }
}

impl RawSlice {
    /// The first address of each endpoint, and the name of its node.
    pub(super) fn addresses(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let endpoints = self.endpoints.iter();
        endpoints.filter_map(|it| Some((it.addresses.first()?.as_str(), text(&it.node_name))))
    }

    fn ports(&self, check: &mut Check<'_>) -> Box<[SlicePort]> {
        let mut ports = Vec::with_capacity(self.ports.len());
        for (index, raw) in self.ports.iter().enumerate() {
            let Some(number) = raw.port.filter(|&number| number != 0) else { continue };
            ports.extend(check.keep(format_args!("ports[{index}]"), raw.validate(number)));
        }
        ports.into()
    }
}

impl Target {
    fn pod(&self, namespace: &str) -> Option<Pod> {
        let name = Name::new(namespace, &lossy(&self.name)?);
        Some(Pod { name, uid: lossy(&self.uid).map(Box::from) })
    }

    fn id(&self) -> PodId {
        PodId::new(lossy(&self.uid).or_else(|| lossy(&self.name)).as_deref())
    }
}

impl Port {
    fn validate(&self, number: i64) -> Result<SlicePort, String> {
        Ok(SlicePort {
            // The API server stores an omitted name as "", so only manifests have none.
            name: text(&self.name).map_or(Ok(""), check::dns_label)?.into(),
            protocol: check::protocol(text(&self.protocol))?,
            port: check::port(number)?,
        })
    }
}

fn endpoint_ip(written: &str, family: Family) -> Result<IpAddr, String> {
    let address = address::routable_ip(written)?;
    if Family::of(address) != family {
        return Err(format!("{address} is not {family}; move it to a slice of its own family"));
    }
    Ok(address)
}

fn names(hints: &[Hint]) -> impl Iterator<Item = &str> {
    hints.iter().map(|hint| text(&hint.name).unwrap_or_default())
}

fn place<'n>(nodes: impl IntoIterator<Item = &'n str>, this_node: &str) -> Place {
    let mut place = Place::Unstated;
    for node in nodes {
        if node == this_node {
            return Place::Here;
        }
        place = Place::Elsewhere;
    }
    place
}

/// The distinct lists of zones in one slice.
#[derive(Default)]
struct ZoneHints(Vec<Box<[Box<str>]>>);

impl ZoneHints {
    fn index(&mut self, zones: &[Hint]) -> Result<Option<u8>, String> {
        if zones.is_empty() {
            return Ok(None);
        }
        let known =
            self.0.iter().position(|known| known.iter().map(|zone| &**zone).eq(names(zones)));
        let index = u8::try_from(known.unwrap_or(self.0.len()))
            .map_err(|_| "the slice has over 256 different zone hints; split the slice")?;
        if known.is_none() {
            self.0.push(names(zones).map(Box::from).collect());
        }
        Ok(Some(index))
    }
}

#[cfg(test)]
mod tests;
