//! Services, EndpointSlices and the choice of endpoints. No socket, no clock and no nftables.

#![cfg_attr(not(test), deny(clippy::disallowed_methods, clippy::disallowed_types))]

mod address_clause;
mod backoff;
mod balancing;
mod claims;
mod cloud;
mod cluster;
mod commit;
mod decode;
mod destination;
mod distribution;
pub mod explain;
mod frontend_index;
mod health;
mod host;
mod jhash;
mod name;
mod net;
mod objects;
mod path;
mod plan;
mod planner;
mod pod_names;
mod problem;
mod select;
mod stale_flows;
mod usage;

pub use address_clause::{AddressAction, AddressClause, Addresses, Stage};
pub use backoff::Backoff;
pub use balancing::{Balance, Balancing, SplitGroup, Weighting};
pub use cloud::{CloudProvider, HealthCheckAnnotations};
pub use cluster::{
    Changes, Cluster, Content, Listing, ResourceVersions, SliceVersions, Snapshot, Update,
};
pub use commit::{Commit, Origin, SelectedPlan, ServiceChange};
pub use decode::{
    ApiStatus, Decoded, Encoding, ListDecoder, ListEnd, Peer, PeerSlices, Schema, StreamError,
    WatchDecoder, WatchEvent, decode_object,
};
pub use destination::Destination;
pub use distribution::{Distribution, hashing};
pub use frontend_index::FrontendIndex;
pub use health::{Ejection, FailureCause, Health, PortHealth, PortKey};
pub use host::{
    Host, InterfaceName, MarkBit, NodePortAddresses, NodePortScope, PodDetection, PodMatch,
    Routing, Stack,
};
pub use jhash::{jhash, jhash_below};
pub use name::{Key, Kind, Name};
pub use net::{Family, PerFamily, Protocol};
pub use objects::{
    Conditions, Endpoint, Node, Object, Place, Pod, PodId, Policy, Service, ServicePort, Slice,
    SlicePort, SlicePorts,
};
pub use path::{Clause, Clients, TrafficPath, Verdict};
pub use plan::{Frontend, FrontendKind, HealthCheck, Plan, PortPlan, ready_local};
pub use planner::{Planner, Ramp, Revision};
pub use pod_names::PodNames;
pub use problem::{Problem, Reason};
pub use select::{Backend, Basis, Candidate, Selection};
pub use stale_flows::{
    ConnectionId, ConnectionSample, Delivery, Epoch, Flow, PacketCounts, RemovedEndpoints, Resets,
    SilentEndpoints, StaleFlows, Sweep, UnlistedEndpoints,
};
pub use usage::{EndpointPorts, EndpointUsage, LocalEndpoint};
