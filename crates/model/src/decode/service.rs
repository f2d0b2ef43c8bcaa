//! Services.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::num::{NonZeroU16, NonZeroU32};

use ipnet::IpNet;
use prost::Message;
use serde::Deserialize;

use super::annotations::{FAILOVER, LOCAL_OVERFLOW, PORT_RANGES};
use super::check::{self, Check, Fault, Quoted};
use super::metadata::Metadata;
use super::text::{list, text};
use super::{Raw, address, balancing, labels};
use crate::{Family, Kind, Object, PerFamily, Policy, Reason, Service, ServicePort};

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;
const MAX_AFFINITY_SECONDS: u32 = 86_400;
/// Ports times addresses. The API bounds neither, and an object that fits in etcd could ask every
/// node for a billion.
const MAX_FRONTENDS: usize = 200_000;

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
pub(super) struct RawService {
    #[prost(message, optional, tag = 1)]
    metadata: Option<Metadata>,
    #[prost(message, optional, tag = 2)]
    spec: Option<Spec>,
    #[prost(message, optional, tag = 3)]
    status: Option<Status>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Spec {
    #[prost(string, optional, tag = 4)]
    r#type: Option<String>,
    #[prost(string, optional, tag = 3)]
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<String>,
    #[prost(string, repeated, tag = 18)]
    #[serde(rename = "clusterIPs", default, deserialize_with = "list")]
    cluster_ips: Vec<String>,
    #[prost(message, repeated, tag = 1)]
    #[serde(default, deserialize_with = "list")]
    ports: Vec<Port>,
    #[prost(string, repeated, tag = 5)]
    #[serde(rename = "externalIPs", default, deserialize_with = "list")]
    external_ips: Vec<String>,
    #[prost(string, repeated, tag = 9)]
    #[serde(default, deserialize_with = "list")]
    load_balancer_source_ranges: Vec<String>,
    #[prost(string, optional, tag = 22)]
    internal_traffic_policy: Option<String>,
    #[prost(string, optional, tag = 11)]
    external_traffic_policy: Option<String>,
    #[prost(int64, optional, tag = 12)]
    health_check_node_port: Option<i64>,
    #[prost(string, optional, tag = 7)]
    session_affinity: Option<String>,
    #[prost(message, optional, tag = 14)]
    session_affinity_config: Option<AffinityConfig>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Port {
    #[prost(string, optional, tag = 1)]
    name: Option<String>,
    #[prost(string, optional, tag = 2)]
    protocol: Option<String>,
    #[prost(int64, optional, tag = 3)]
    port: Option<i64>,
    #[prost(int64, optional, tag = 5)]
    node_port: Option<i64>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct AffinityConfig {
    #[prost(message, optional, tag = 1)]
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIpConfig>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct ClientIpConfig {
    #[prost(int64, optional, tag = 1)]
    timeout_seconds: Option<i64>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Status {
    #[prost(message, optional, tag = 1)]
    load_balancer: Option<LoadBalancer>,
}

#[derive(Deserialize, Message)]
#[serde(expecting = "a mapping")]
struct LoadBalancer {
    #[prost(message, repeated, tag = 1)]
    #[serde(default, deserialize_with = "list")]
    ingress: Vec<Ingress>,
}

#[derive(Deserialize, Message)]
#[serde(rename_all = "camelCase", expecting = "a mapping")]
struct Ingress {
    #[prost(string, optional, tag = 1)]
    ip: Option<String>,
    #[prost(string, optional, tag = 3)]
    ip_mode: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Type {
    ClusterIp,
    NodePort,
    LoadBalancer,
}

impl Raw for RawService {
    const KIND: Kind = Kind::Service;

    fn metadata(&self) -> Option<&Metadata> {
        self.metadata.as_ref()
    }

    fn validate(
        &self,
        metadata: &Metadata,
        check: &mut Check<'_>,
    ) -> Result<Option<Object>, Fault> {
        check::require_name(metadata)?;
        check::require("metadata.name", check::dns_label(metadata.name()))?;
        check::require("metadata.namespace", check::dns_label(metadata.namespace_or_default()))?;
        let none = Spec::default();
        let spec = self.spec.as_ref().unwrap_or(&none);
        let r#type = match text(&spec.r#type) {
            None | Some("ClusterIP") => Type::ClusterIp,
            Some("NodePort") => Type::NodePort,
            Some("LoadBalancer") => Type::LoadBalancer,
            Some("ExternalName") => return Ok(None),
            Some(other) => {
                let choices = "ClusterIP, NodePort, LoadBalancer or ExternalName";
                check.skip("spec.type", check::unknown(other, choices));
                Type::ClusterIp
            }
        };
        let Some(cluster_ips) = spec.cluster_ips(check)? else { return Ok(None) };
        let mut service = Service { cluster_ips, ..Service::default() };
        if metadata.label(labels::PROXY_NAME).is_some() {
            return Ok(Some(Object::Service(Service { delegated: true, ..service })));
        }

        service.uid = text(&metadata.uid).map(Box::from);
        service.created = (metadata.creation_timestamp.as_ref())
            .and_then(|time| check.keep("metadata.creationTimestamp", time.validate()?));
        service.ports = spec.ports(r#type, check);
        service.affinity = spec.affinity(check);
        let annotations = metadata.annotations();
        service.declines_failover = annotations.switch(FAILOVER, check) == Some(false);
        service.local_overflow = annotations.switch(LOCAL_OVERFLOW, check) == Some(true);
        let external_ips = &spec.external_ips;
        service.external_ips =
            check.keep_each("spec.externalIPs", external_ips, address::routable_ip).into();
        service.internal_policy =
            policy("spec.internalTrafficPolicy", &spec.internal_traffic_policy, check);
        if r#type != Type::ClusterIp || !external_ips.is_empty() {
            service.external_policy =
                policy("spec.externalTrafficPolicy", &spec.external_traffic_policy, check);
        }
        if r#type == Type::LoadBalancer {
            service.load_balancer_ips = self.load_balancer_ips(check);
            service.source_ranges = spec.source_ranges(&service.load_balancer_ips, check);
            if service.external_policy == Policy::Local {
                service.health_check_port = (spec.health_check_node_port.filter(|&port| port != 0))
                    .and_then(|port| check.keep("spec.healthCheckNodePort", check::port(port)));
                service.health_check = annotations.health_check(check);
            }
        }
        require_bounded(&service)?;
        let ranges = annotations.parse(PORT_RANGES, check, |text| {
            let ports = service.ports.iter().cloned().chain(balancing::port_ranges(text)?);
            let wider = Service { ports: ports.collect(), ..service.clone() };
            match wider.size() <= MAX_FRONTENDS {
                true => Ok(wider.ports),
                false => Err(format!("ports and ranges times addresses are over {MAX_FRONTENDS}")),
            }
        });
        service.ports = ranges.unwrap_or(service.ports);
        service.balancing = balancing::read(&annotations, &service, check);
        annotations.report_unknown(Kind::Service, check);
        Ok(Some(Object::Service(service)))
    }
}

fn require_bounded(service: &Service) -> Result<(), Fault> {
    let ports = service.ports.len();
    let addresses = 1 + service.external_ips.len() + service.load_balancer_ips.len();
    if service.size() > MAX_FRONTENDS {
        return Err(Fault(format!(
            "spec.ports has {ports} entries for each of {addresses} addresses, and the limit is \
             {MAX_FRONTENDS} in all; split the Service"
        )));
    }
    Ok(())
}

impl RawService {
    fn load_balancer_ips(&self, check: &mut Check<'_>) -> Box<[IpAddr]> {
        let status = self.status.as_ref().and_then(|status| status.load_balancer.as_ref());
        let mut addresses = BTreeSet::new();
        for (index, ingress) in status.iter().flat_map(|status| &status.ingress).enumerate() {
            let Some(ip) = text(&ingress.ip) else { continue };
            let address = match text(&ingress.ip_mode) {
                None | Some("VIP") => address::virtual_ip(ip),
                Some("Proxy") => continue,
                Some(other) => Err(format!("ipMode {}", check::unknown(other, "VIP or Proxy"))),
            };
            let field = format_args!("status.loadBalancer.ingress[{index}]");
            addresses.extend(check.keep(field, address));
        }
        addresses.into_iter().collect()
    }
}

impl Spec {
    fn cluster_ips(
        &self,
        check: &mut Check<'_>,
    ) -> Result<Option<PerFamily<Option<IpAddr>>>, Fault> {
        let listed = &self.cluster_ips;
        let first = listed.first().map(|first| &**first).filter(|first| !first.is_empty());
        let written = match text(&self.cluster_ip).or(first) {
            Some("None") => return Ok(None),
            Some(written) => written,
            // The API server would have allocated one, so this is a manifest.
            None => {
                let message = "spec.clusterIP is not set, so the Service is skipped; only an API \
                               server allocates addresses, so write one into the manifest";
                check.report(Reason::InvalidField, message.into());
                return Ok(None);
            }
        };
        let primary = check::require("spec.clusterIP", address::virtual_ip(written))?;
        if let Some(first) = first
            && first != written
            && address::ip(first) != Ok(primary)
        {
            return Err(Fault(format!(
                "spec.clusterIPs[0] is {} but spec.clusterIP is {primary}; make them the same",
                Quoted(first)
            )));
        }

        let mut addresses = PerFamily::<Option<IpAddr>>::default();
        addresses[Family::of(primary)] = Some(primary);
        for (index, written) in listed.iter().enumerate().skip(1) {
            let field = format_args!("spec.clusterIPs[{index}]");
            let Some(address) = check.keep(field, address::virtual_ip(written)) else { continue };
            match &mut addresses[Family::of(address)] {
                Some(_) => check.skip(field, "its family already has an address; remove it"),
                vacant => *vacant = Some(address),
            }
        }
        Ok(Some(addresses))
    }

    fn ports(&self, r#type: Type, check: &mut Check<'_>) -> Box<[ServicePort]> {
        let written = &self.ports;
        if written.is_empty() {
            let message = "spec.ports is empty, so nothing is routed; add a port";
            check.report(Reason::InvalidField, message.into());
        }
        let mut ports = Vec::with_capacity(written.len());
        let (mut names, mut numbers) = (BTreeSet::new(), BTreeSet::new());
        let mut node_ports = BTreeSet::new();
        for (index, raw) in written.iter().enumerate() {
            let field = format_args!("spec.ports[{index}]");
            let Some(mut port) = check.keep(field, raw.validate()) else { continue };
            let name = text(&raw.name).unwrap_or_default();
            if names.contains(name) {
                check.skip(field, format_args!("the name {name:?} is taken; give it its own"));
                continue;
            }
            if !numbers.insert((port.protocol, port.port)) {
                check.skip(field, "an earlier port has its number and protocol; remove one");
                continue;
            }
            names.insert(name);

            let field = format_args!("spec.ports[{index}].nodePort");
            port.node_port = check.keep(field, raw.validate_node_port(r#type)).flatten();
            if port.node_port.is_some_and(|number| !node_ports.insert((port.protocol, number))) {
                check.skip(field, "an earlier port has it; give each its own");
                port.node_port = None;
            }
            ports.push(port);
        }
        ports.into()
    }

    fn affinity(&self, check: &mut Check<'_>) -> Option<NonZeroU32> {
        match text(&self.session_affinity) {
            None | Some("None") => return None,
            Some("ClientIP") => {}
            Some(other) => {
                check.skip("spec.sessionAffinity", check::unknown(other, "ClientIP or None"));
                return None;
            }
        }
        let config = self.session_affinity_config.as_ref();
        let written = config.and_then(|config| config.client_ip.as_ref()?.timeout_seconds);
        let seconds = written.and_then(|written| {
            let seconds = (u32::try_from(written).ok())
                .filter(|seconds| (1..=MAX_AFFINITY_SECONDS).contains(seconds))
                .ok_or_else(|| {
                    format!("{written} is out of range; use 1 to {MAX_AFFINITY_SECONDS}")
                });
            check.keep("spec.sessionAffinityConfig.clientIP.timeoutSeconds", seconds)
        });
        NonZeroU32::new(seconds.unwrap_or(DEFAULT_AFFINITY_SECONDS))
    }

    fn source_ranges(&self, guarded: &[IpAddr], check: &mut Check<'_>) -> Option<Box<[IpNet]>> {
        const FIELD: &str = "spec.loadBalancerSourceRanges";
        let written = &self.load_balancer_source_ranges;
        if written.is_empty() {
            return None;
        }
        let ranges = check.keep_each(FIELD, written, address::range);
        for family in Family::BOTH {
            if guarded.iter().any(|&address| Family::of(address) == family)
                && !ranges.iter().any(|range| Family::of_range(range) == family)
            {
                let message = format!(
                    "{FIELD} has no usable {family} range, so the load balancer's {family} \
                     addresses are closed to everyone; add an {family} range"
                );
                check.report(Reason::NoUsableSourceRange, message);
            }
        }
        Some(ranges.into())
    }
}

impl Port {
    fn validate(&self) -> Result<ServicePort, String> {
        Ok(ServicePort::new(
            text(&self.name).map_or(Ok(""), check::dns_label)?,
            check::protocol(text(&self.protocol))?,
            check::port(self.port.ok_or("it has no number; set port")?)?,
        ))
    }

    fn validate_node_port(&self, r#type: Type) -> Result<Option<NonZeroU16>, String> {
        match (r#type, self.node_port.filter(|&number| number != 0)) {
            // A LoadBalancer may do without, by allocateLoadBalancerNodePorts.
            (Type::ClusterIp, _) | (Type::LoadBalancer, None) => Ok(None),
            (Type::NodePort, None) => {
                Err("only an API server allocates node ports; write one into the manifest".into())
            }
            (_, Some(number)) => check::port(number).map(Some),
        }
    }
}

fn policy(field: &str, written: &Option<String>, check: &mut Check<'_>) -> Policy {
    match text(written) {
        None | Some("Cluster") => Policy::Cluster,
        Some("Local") => Policy::Local,
        Some(other) => {
            check.skip(field, check::unknown(other, "Cluster or Local"));
            Policy::Cluster
        }
    }
}

#[cfg(test)]
mod tests;
