//! EndpointSlices.

use std::fmt;
use std::net::IpAddr;

use serde::de::{IgnoredAny, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::check::{self, Check, Fault};
use super::metadata::Metadata;
use super::text::{Text, items, text};
use super::{Raw, address};
use crate::{
    Conditions, Endpoint, Family, Kind, Name, Object, Place, Pod, PodId, Slice, SlicePort,
};

/// The API allows 1,000; a manifest may bring a whole Service in one slice.
const MAX_ENDPOINTS: usize = 50_000;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
pub(super) struct RawSlice<'a> {
    #[serde(borrow)]
    metadata: Option<Metadata<'a>>,
    address_type: Option<Text<'a>>,
    endpoints: Option<Vec<RawEndpoint<'a>>>,
    ports: Option<Vec<Port<'a>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct RawEndpoint<'a> {
    #[serde(borrow)]
    addresses: Option<First<'a>>,
    conditions: Option<RawConditions>,
    node_name: Option<Text<'a>>,
    hints: Option<Hints<'a>>,
    target_ref: Option<Target<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct Target<'a> {
    #[serde(borrow)]
    name: Option<Text<'a>>,
    uid: Option<Text<'a>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(expecting = "a mapping")]
struct RawConditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Hints<'a> {
    #[serde(borrow)]
    for_zones: Option<Vec<Hint<'a>>>,
    for_nodes: Option<Vec<Hint<'a>>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct Hint<'a> {
    #[serde(borrow)]
    name: Option<Text<'a>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a mapping")]
struct Port<'a> {
    #[serde(borrow)]
    name: Option<Text<'a>>,
    protocol: Option<Text<'a>>,
    port: Option<i64>,
}

/// The first string of a list, which spares an allocation for each endpoint.
struct First<'a>(Option<Text<'a>>);

impl<'de: 'a, 'a> Deserialize<'de> for First<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct List;

        impl<'de> Visitor<'de> for List {
            type Value = First<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of addresses")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<First<'de>, A::Error> {
                let first = list.next_element()?;
                while first.is_some() && list.next_element::<IgnoredAny>()?.is_some() {}
                Ok(First(first))
            }
        }

        deserializer.deserialize_seq(List)
    }
}

impl<'a> Raw<'a> for RawSlice<'a> {
    const KIND: Kind = Kind::EndpointSlice;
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
        let namespace =
            check::require("metadata.namespace", check::dns_label(metadata.namespace()))?;
        let labels = metadata.labels.as_ref().filter(|labels| !labels.headless);
        let Some(service) = labels.and_then(|labels| text(&labels.service_name)) else {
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
        let written = items(&self.endpoints);
        if written.len() > MAX_ENDPOINTS {
            return Err(Fault(format!(
                "endpoints has {} entries and the limit is {MAX_ENDPOINTS}; split the slice",
                written.len()
            )));
        }

        let (mut zone_hints, mut local_pods) = (ZoneHints::default(), Vec::new());
        let mut endpoints = Vec::with_capacity(written.len());
        for (index, raw) in written.iter().enumerate() {
            let Some(First(Some(address))) = &raw.addresses else { continue };
            let field = format_args!("endpoints[{index}]");
            let Some(address) = check.keep(field, endpoint_ip(address, family)) else { continue };
            let (zones, nodes) = (raw.hints.as_ref())
                .map(|hints| (items(&hints.for_zones), items(&hints.for_nodes)))
                .unwrap_or_default();
            let field = format_args!("endpoints[{index}].hints.forZones");
            let conditions = raw.conditions.unwrap_or_default();
            let node = place(text(&raw.node_name), check.node_name);
            if let (Place::Here, Some(Target { name: Some(name), uid })) = (node, &raw.target_ref) {
                let pod = Pod { name: Name::new(namespace, name), uid: text(uid).map(Box::from) };
                local_pods.push((address, pod.into()));
            }
            endpoints.push(Endpoint {
                address,
                pod: raw
                    .target_ref
                    .as_ref()
                    .map_or(PodId::default(), |it| PodId::new(text(&it.uid).or(text(&it.name)))),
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
        Ok(Some(Object::Slice(Slice {
            service: Name::new(namespace, service),
            family,
            ports: self.ports(check),
            endpoints: endpoints.into(),
            zone_hints: zone_hints.0.into(),
            local_pods: local_pods.into(),
        })))
    }
}

impl RawSlice<'_> {
    /// The first address of each endpoint, and the name of its node.
    pub(super) fn addresses(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        let endpoints = items(&self.endpoints).iter();
        endpoints.filter_map(|it| Some((text(&it.addresses.as_ref()?.0)?, text(&it.node_name))))
    }

    fn ports(&self, check: &mut Check<'_>) -> Box<[SlicePort]> {
        let mut ports = Vec::with_capacity(items(&self.ports).len());
        for (index, raw) in items(&self.ports).iter().enumerate() {
            let Some(number) = raw.port.filter(|&number| number != 0) else { continue };
            ports.extend(check.keep(format_args!("ports[{index}]"), raw.validate(number)));
        }
        ports.into()
    }
}

impl Port<'_> {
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

fn names<'h>(hints: &'h [Hint<'_>]) -> impl Iterator<Item = &'h str> {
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
    fn index(&mut self, zones: &[Hint<'_>]) -> Result<Option<u8>, String> {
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
