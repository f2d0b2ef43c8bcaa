//! Turns an object's JSON into protobuf, with the field numbers of the API's `generated.proto`.
//!
//! A field that is not listed here is dropped. A value is written as its own type demands, so a
//! value of the wrong type arrives with the wrong wire type.

use jiff::Timestamp;
use serde_json::{Value, json};

use self::Type::{IntOrString, Map, Message, Plain, Time};

/// The envelope's empty `contentEncoding` and `contentType`.
pub(super) const ENVELOPE_END: &[u8] = &[0x1a, 0, 0x22, 0];

type Fields = &'static [(u64, &'static str, Type)];

#[derive(Clone, Copy, Debug)]
enum Type {
    Plain,
    Map,
    Time,
    IntOrString,
    Message(Fields),
}

#[derive(Debug)]
pub(super) struct Resource {
    api_version: &'static str,
    pub(super) kind: &'static str,
    fields: Fields,
}

pub(super) fn resource(plural: &str) -> Option<&'static Resource> {
    Some(match plural {
        "services" => &Resource { api_version: "v1", kind: "Service", fields: SERVICE },
        "endpointslices" => {
            &Resource { api_version: "discovery.k8s.io/v1", kind: "EndpointSlice", fields: SLICE }
        }
        "nodes" => &Resource { api_version: "v1", kind: "Node", fields: NODE },
        "servicecidrs" => {
            &Resource { api_version: "networking.k8s.io/v1", kind: "ServiceCIDR", fields: CIDR }
        }
        "statuses" => &Resource { api_version: "v1", kind: "Status", fields: STATUS },
        _ => return None,
    })
}

impl Resource {
    pub(super) fn encode(&self, object: &Value) -> Vec<u8> {
        message(self.fields, object)
    }

    /// What comes before a message of `length` bytes, whose kind has this suffix.
    pub(super) fn envelope(&self, suffix: &str, length: usize) -> Vec<u8> {
        let kind = format!("{}{suffix}", self.kind);
        let r#type = [field(1, self.api_version.as_bytes()), field(2, kind.as_bytes())].concat();
        [b"k8s\0".into(), field(1, &r#type), header(2, length)].concat()
    }
}

pub(super) fn field(number: u64, value: &[u8]) -> Vec<u8> {
    [&header(number, value.len()), value].concat()
}

pub(super) fn header(number: u64, length: usize) -> Vec<u8> {
    varints([number << 3 | 2, length as u64])
}

fn varints(values: [u64; 2]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for mut value in values {
        while value >= 0x80 {
            bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        bytes.push(value as u8);
    }
    bytes
}

fn message(fields: Fields, object: &Value) -> Vec<u8> {
    let encode = |&(number, name, r#type): &(u64, &str, Type)| value(number, r#type, &object[name]);
    Vec::from_iter(fields.iter().map(encode)).concat()
}

fn value(number: u64, r#type: Type, written: &Value) -> Vec<u8> {
    let nested = |fields, object: &Value| field(number, &message(fields, object));
    match (r#type, written) {
        (_, Value::Null) => Vec::new(),
        (_, Value::Array(items)) => {
            Vec::from_iter(items.iter().map(|item| value(number, r#type, item))).concat()
        }
        (Message(fields), Value::Object(_)) => nested(fields, written),
        (Map, Value::Object(map)) => {
            let entry = |(key, value)| nested(ENTRY, &json!({"key": key, "value": value}));
            Vec::from_iter(map.iter().map(entry)).concat()
        }
        (Time, Value::String(time)) => {
            let time: Timestamp = time.parse().expect("a time in RFC 3339");
            nested(&[(1, "seconds", Plain)], &json!({"seconds": time.as_second()}))
        }
        (IntOrString, Value::String(_)) => nested(UNION, &json!({"type": 1, "string": written})),
        (IntOrString, _) => nested(UNION, &json!({"type": 0, "int": written})),
        (_, Value::Bool(flag)) => varints([number << 3, u64::from(*flag)]),
        (_, Value::Number(integer)) => {
            varints([number << 3, integer.as_i64().expect("a whole number").cast_unsigned()])
        }
        (_, Value::String(text)) => field(number, text.as_bytes()),
        (_, Value::Object(_)) => field(number, written.to_string().as_bytes()),
    }
}

const ENTRY: Fields = &[(1, "key", Plain), (2, "value", Plain)];
const UNION: Fields = &[(1, "type", Plain), (2, "int", Plain), (3, "string", Plain)];
const STATUS: Fields = &[(2, "status", Plain), (3, "message", Plain), (6, "code", Plain)];
const METADATA: Fields = &[
    (1, "name", Plain),
    (2, "generateName", Plain),
    (3, "namespace", Plain),
    (5, "uid", Plain),
    (6, "resourceVersion", Plain),
    (7, "generation", Plain),
    (8, "creationTimestamp", Time),
    (9, "deletionTimestamp", Time),
    (11, "labels", Map),
    (12, "annotations", Map),
    (13, "ownerReferences", Message(OWNER)),
    (14, "finalizers", Plain),
];
const OWNER: Fields = &[
    (1, "kind", Plain),
    (3, "name", Plain),
    (4, "uid", Plain),
    (5, "apiVersion", Plain),
    (6, "controller", Plain),
    (7, "blockOwnerDeletion", Plain),
];

const SERVICE: Fields = &[
    (1, "metadata", Message(METADATA)),
    (2, "spec", Message(SERVICE_SPEC)),
    (3, "status", Message(SERVICE_STATUS)),
];
const SERVICE_SPEC: Fields = &[
    (1, "ports", Message(SERVICE_PORT)),
    (2, "selector", Map),
    (3, "clusterIP", Plain),
    (4, "type", Plain),
    (5, "externalIPs", Plain),
    (7, "sessionAffinity", Plain),
    (8, "loadBalancerIP", Plain),
    (9, "loadBalancerSourceRanges", Plain),
    (10, "externalName", Plain),
    (11, "externalTrafficPolicy", Plain),
    (12, "healthCheckNodePort", Plain),
    (13, "publishNotReadyAddresses", Plain),
    (14, "sessionAffinityConfig", Message(AFFINITY)),
    (17, "ipFamilyPolicy", Plain),
    (18, "clusterIPs", Plain),
    (19, "ipFamilies", Plain),
    (20, "allocateLoadBalancerNodePorts", Plain),
    (21, "loadBalancerClass", Plain),
    (22, "internalTrafficPolicy", Plain),
    (23, "trafficDistribution", Plain),
];
const SERVICE_PORT: Fields = &[
    (1, "name", Plain),
    (2, "protocol", Plain),
    (3, "port", Plain),
    (4, "targetPort", IntOrString),
    (5, "nodePort", Plain),
    (6, "appProtocol", Plain),
];
const AFFINITY: Fields = &[(1, "clientIP", Message(CLIENT_IP))];
const CLIENT_IP: Fields = &[(1, "timeoutSeconds", Plain)];
const SERVICE_STATUS: Fields = &[(1, "loadBalancer", Message(LOAD_BALANCER))];
const LOAD_BALANCER: Fields = &[(1, "ingress", Message(INGRESS))];
const INGRESS: Fields = &[(1, "ip", Plain), (2, "hostname", Plain), (3, "ipMode", Plain)];

const SLICE: Fields = &[
    (1, "metadata", Message(METADATA)),
    (2, "endpoints", Message(ENDPOINT)),
    (3, "ports", Message(SLICE_PORT)),
    (4, "addressType", Plain),
];
const ENDPOINT: Fields = &[
    (1, "addresses", Plain),
    (2, "conditions", Message(CONDITIONS)),
    (3, "hostname", Plain),
    (4, "targetRef", Message(REFERENCE)),
    (6, "nodeName", Plain),
    (7, "zone", Plain),
    (8, "hints", Message(HINTS)),
];
const CONDITIONS: Fields = &[(1, "ready", Plain), (2, "serving", Plain), (3, "terminating", Plain)];
const REFERENCE: Fields =
    &[(1, "kind", Plain), (2, "namespace", Plain), (3, "name", Plain), (4, "uid", Plain)];
const HINTS: Fields = &[(1, "forZones", Message(HINT)), (2, "forNodes", Message(HINT))];
const HINT: Fields = &[(1, "name", Plain)];
const SLICE_PORT: Fields =
    &[(1, "name", Plain), (2, "protocol", Plain), (3, "port", Plain), (4, "appProtocol", Plain)];

const NODE: Fields = &[
    (1, "metadata", Message(METADATA)),
    (2, "spec", Message(NODE_SPEC)),
    (3, "status", Message(NODE_STATUS)),
];
const NODE_SPEC: Fields = &[
    (1, "podCIDR", Plain),
    (3, "providerID", Plain),
    (4, "unschedulable", Plain),
    (5, "taints", Message(TAINT)),
    (7, "podCIDRs", Plain),
];
const TAINT: Fields = &[(1, "key", Plain), (2, "value", Plain), (3, "effect", Plain)];
const NODE_STATUS: Fields = &[(5, "addresses", Message(ADDRESS))];
const ADDRESS: Fields = &[(1, "type", Plain), (2, "address", Plain)];

const CIDR: Fields = &[(1, "metadata", Message(METADATA)), (2, "spec", Message(CIDR_SPEC))];
const CIDR_SPEC: Fields = &[(1, "cidrs", Plain)];
