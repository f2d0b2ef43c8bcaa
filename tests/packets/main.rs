//! sluice as a black box: real objects in, real packets out.
//!
//! All topics share one binary, so that they link once and share one control plane.

mod affinity;
mod api_server;
mod bad_objects;
mod balancers;
mod balancing;
mod churn;
mod configuration;
mod connecting;
mod conntrack;
mod controller;
mod convergence;
mod deploy;
mod differential;
mod doctor;
mod drain;
mod dry_run;
mod encodings;
mod errors;
mod etcd;
mod events;
mod failover;
mod firewall;
mod first_lists;
mod flows;
mod frontends;
mod handover;
mod health_ports;
mod inspect;
mod limits;
mod logging;
mod loopback;
mod manifests;
mod masquerade;
mod metrics;
mod migration;
mod node_changes;
mod node_ports;
mod outages;
mod policies;
mod port_ranges;
mod repair;
mod restart;
mod rollout;
mod selection;
mod service_metrics;
mod shutdown;
mod soak;
mod source_ranges;
mod stray;
mod support;
mod untidy;
mod vanished;

/// Tests start in the order of their names. This one waits for 90 s, so it must be the first.
#[test]
fn a_silence_is_noticed_like_other_outages() {
    outages::a_silent_server_is_given_up();
}
