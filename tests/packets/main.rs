//! sluice as a black box: real objects in, real packets out.
//!
//! All topics share one binary, so that they link once and share one control plane.

mod affinity;
mod api_server;
mod churn;
mod configuration;
mod conntrack;
mod controller;
mod convergence;
mod differential;
mod dry_run;
mod errors;
mod events;
mod frontends;
mod health_ports;
mod loopback;
mod manifests;
mod masquerade;
mod metrics;
mod node_changes;
mod node_ports;
mod policies;
mod selection;
mod source_ranges;
mod stray;
mod support;
